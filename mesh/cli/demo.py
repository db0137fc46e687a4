"""`mesh demo`: the main story on real models, against a real `mesh up` in a temporary folder."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from mesh.client import Client
from mesh.errors import Code, MeshError

ISVC = "InferenceService"
_PATIENCE_S = 120


@click.command()
def demo() -> None:
    """Train two models, serve them, and delete a runtime before its service."""
    with tempfile.TemporaryDirectory(prefix="mesh-demo-") as name:
        folder, story = Path(name), _Story()
        story.chapter("Train two models and start a mesh")
        with _mesh_up(folder) as (client, url):
            samples = _train(folder)
            story.say(f"scikit-learn models for iris and wine; the mesh is at {url}")

            story.chapter("Serve one on the built-in runtime")
            client.apply(_service("iris", folder))
            client.wait(ISVC, "iris", timeout_s=_PATIENCE_S)
            story.say("iris is Loaded")
            story.say(_predict(url, "iris", *samples["iris"]))

            story.chapter("Declare a second runtime, and a service on it")
            client.apply(_runtime("second"), _service("wine", folder, runtime="second"))
            story.say(f"wine is {_state(client, 'wine', expect='RuntimeUnhealthy')}")
            pod = _ready_pod(client, "second")
            story.say(f"pod {pod} is ready")
            client.wait(ISVC, "wine", timeout_s=_PATIENCE_S)
            story.say("wine is Loaded")
            story.say(_predict(url, "wine", *samples["wine"]))

            story.chapter("Delete the runtime before its service")
            client.delete("ServingRuntime", "second")
            client.wait_deleted("Pod", pod, timeout_s=_PATIENCE_S)
            state = _state(client, "wine", expect="RuntimeNotRecognized")
            story.say(f"the runtime and its pod are gone; wine is {state}")
            for kind, name in ((ISVC, "wine"), (ISVC, "iris"), ("ServingRuntime", "mesh-builtin")):
                client.delete(kind, name)
                story.say(f"deleted {kind} {name}")
            left = {
                kind: len(client.list(kind)) for kind in ("ServingRuntime", ISVC, "VModel", "Model")
            }
            _check(not any(left.values()), f"the registry is not empty: {left}")
            story.say(
                "the registry is empty: " + ", ".join(f"{n} {kind}s" for kind, n in left.items())
            )
    click.echo("\nNext: run `mesh up`, and `mesh apply -f` a manifest of your own.")


class _Story:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def chapter(self, title: str) -> None:
        click.secho(f"\n{title}", bold=True)

    def say(self, line: str) -> None:
        """With the time since the line before."""
        now = time.monotonic()
        click.echo(f"{click.style(f'{(now - self._last) * 1000:7.0f} ms', dim=True)}  {line}")
        self._last = now


@contextlib.contextmanager
def _mesh_up(folder: Path) -> Iterator[tuple[Client, str]]:
    ports = [f"--{name}-port=0" for name in ("grpc", "http", "metrics")]
    argv = [sys.executable, "-P", "-m", "mesh", "up", f"--data-dir={folder}/data", *ports]
    # The user's settings could point it at a real store.
    env = {name: value for name, value in os.environ.items() if not name.startswith("MESH_")}
    with subprocess.Popen([*argv, "--log-format=json"], env=env, stderr=subprocess.PIPE) as mesh:
        try:
            assert mesh.stderr
            line = b""
            for line in mesh.stderr:
                if b'"event": "serving"' in line:
                    break
            else:
                _check(False, f"`mesh up` did not start: {line.decode(errors='replace')}")
            serving = json.loads(line)
            with Client(serving["grpc"]) as client:
                yield client, serving["http"]
        finally:
            mesh.terminate()
            mesh.communicate()


def _train(folder: Path) -> dict[str, tuple[list[float], str]]:
    """Returns a row for each model, and what scikit-learn itself makes of it."""
    import joblib
    from sklearn.datasets import load_iris, load_wine
    from sklearn.ensemble import RandomForestClassifier

    samples = {}
    for name, data in (("iris", load_iris()), ("wine", load_wine())):
        model = RandomForestClassifier(20, random_state=0)
        model.fit(data.data, data.target_names[data.target])
        joblib.dump(model, folder / f"{name}.joblib")
        samples[name] = (data.data[-1].tolist(), str(model.predict(data.data[-1:])[0]))
    return samples


def _manifest(version: str, kind: str, name: str, spec: dict[str, Any]) -> dict[str, Any]:
    api = f"serving.kserve.io/{version}"
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": spec}


def _service(name: str, folder: Path, **model: Any) -> dict[str, Any]:
    model |= {
        "modelFormat": {"name": "sklearn"},
        "storageUri": (folder / f"{name}.joblib").as_uri(),
    }
    return _manifest("v1beta1", ISVC, name, {"predictor": {"model": model}})


def _runtime(name: str) -> dict[str, Any]:
    container = {"name": "server", "image": "mesh", "command": ["mesh", "runtime"]}
    spec = {
        "multiModel": True,
        "supportedModelFormats": [{"name": "sklearn"}],
        "containers": [container],
    }
    return _manifest("v1alpha1", "ServingRuntime", name, spec)


def _state(client: Client, name: str, expect: str) -> str:
    status = client.get(ISVC, name)["status"]["modelStatus"]
    failure = status.get("lastFailureInfo", {})
    _check(failure.get("reason") == expect, f"{name} should be {expect}, and is {status}")
    return f"{status['states']['activeModelState']}, {failure['reason']}: {failure['message']}"


def _ready_pod(client: Client, runtime: str) -> str:
    changes = client.watch("Pod")
    pod = next(
        each.name for each in changes if each.object and each.object["spec"]["runtime"] == runtime
    )
    client.wait("Pod", pod, timeout_s=_PATIENCE_S)
    return pod


def _predict(url: str, name: str, row: list[float], expected: str) -> str:
    body = {"inputs": [{"name": "x", "datatype": "FP64", "shape": [1, len(row)], "data": row}]}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/v2/models/{name}/infer", json.dumps(body).encode()) as response:
        [answer] = json.load(response)["outputs"][0]["data"]
    _check(answer == expected, f"{name} predicted {answer}, and scikit-learn {expected}")
    return f"POST /v2/models/{name}/infer predicts {answer}, as scikit-learn does"


def _check(holds: bool, otherwise: str) -> None:
    if not holds:
        raise MeshError(Code.INTERNAL, otherwise)
