"""How a runtime's container becomes a command."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from mesh.errors import MeshError
from mesh.local.commands import plan
from mesh.resources import parse
from tests.support.model_servers import stock_runtime


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as short:
        yield Path(short)


@pytest.fixture
def programs(tmp_path):
    for name in ("mlserver", "tritonserver", "python", "serve"):
        (tmp_path / name).touch(0o755)
    return tmp_path


def custom(*others, spec=(), **container):
    containers = [{"name": "server", "image": "example/server", **container}, *others]
    return parse(
        {
            "apiVersion": "serving.kserve.io/v1alpha1",
            "kind": "ServingRuntime",
            "metadata": {"name": "custom"},
            "spec": {"multiModel": True, "containers": containers, **dict(spec)},
        }
    )


def stock(server_type, programs, **container):
    manifest = stock_runtime(server_type, ["any"], programs, MLSERVER_HOST="0.0.0.0", OWN="kept")
    manifest["spec"]["containers"][0] |= container
    return parse(manifest)


def test_an_mlserver_image_becomes_the_installed_program_on_ports_of_its_own(programs, folder):
    command = plan(stock("mlserver", programs, workingDir="/only/in/the/image"), folder)
    repository = folder / "models/_mlserver_models"
    assert command.argv == (str(programs / "mlserver"), "start", str(repository))
    assert repository.is_dir()
    env = command.env
    assert command.data_address == f"{env['MLSERVER_HOST']}:{env['MLSERVER_GRPC_PORT']}"
    assert command.management_address == command.data_address != "127.0.0.1:8001"
    assert (env["MLSERVER_HOST"], env["MLSERVER_HTTP_PORT"]) == ("127.0.0.1", "0")
    assert (env["OWN"], command.exclusive, command.cwd) == ("kept", False, None)


@pytest.mark.parametrize("path", ["$(MLSERVER_MODELS_DIR)", "/models/_mlserver_models"])
def test_an_mlserver_command_is_remapped_too(programs, folder, path):
    command = plan(stock("mlserver", programs, command=["serve"], args=[path]), folder)
    assert command.argv == (str(programs / "serve"), str(folder / "models/_mlserver_models"))


@pytest.mark.parametrize(
    ("container", "kept"),
    [
        ({}, []),
        ({"args": ["tritonserver", "--model-store=/mnt", "--log-verbose=1"]}, ["--log-verbose=1"]),
        (
            {
                "command": ["/bin/sh"],
                "args": ["-c", 'exec tritonserver "--model-repository=/models/_triton_models"'],
            },
            [],
        ),
    ],
)
def test_a_triton_image_becomes_the_installed_program(programs, folder, container, kept):
    command = plan(stock("triton", programs, **container), folder)
    repository = f"--model-repository={folder}/models/_triton_models"
    assert list(command.argv[: len(kept) + 2]) == [
        str(programs / "tritonserver"),
        *kept,
        repository,
    ]
    assert f"--grpc-port={command.data_address.removeprefix('127.0.0.1:')}" in command.argv


def test_references_expand_as_in_kubernetes_and_nothing_else_does(programs, folder, monkeypatch):
    monkeypatch.setenv("SECRET", "inherited")
    env = [
        {"name": "A", "value": "a $(B)"},
        {"name": "B", "value": "$(A)!"},
        {"name": "SECRET", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}},
    ]
    args = ["$(B)", "$$(A)", "$(UNSET)", "$A; `x` *", "$(SECRET)", "$(MESH_RUNTIME_ENDPOINT)"]
    command = plan(
        custom(command=["./serve"], args=args, env=env, workingDir=str(programs)), folder
    )
    socket = f"unix:{folder}/runtime.sock"
    assert command.argv[0] == str(programs / "serve")
    assert command.argv[1:] == ("a $(B)!", "$(A)", "$(UNSET)", "$A; `x` *", "inherited", socket)
    assert (command.management_address, command.data_address) == (socket, socket)
    assert (command.cwd, command.exclusive) == (str(programs), False)


def test_fixed_endpoints_allow_one_pod(folder):
    spec = {"grpcEndpoint": "port:9001", "grpcDataEndpoint": "unix:/run/data.sock"}
    command = plan(custom(command=["python"], spec=spec), folder)
    assert command.management_address == "127.0.0.1:9001"
    assert (command.data_address, command.exclusive) == ("unix:/run/data.sock", True)


def test_the_built_in_server_is_this_installation_and_inherits_no_settings(folder, monkeypatch):
    monkeypatch.setenv("MESH_TOKEN", "secret")
    monkeypatch.setenv("MESH_CAPACITY", "1")
    container = {
        "command": ["mesh", "runtime"],
        "resources": {"limits": {"memory": "2Gi"}, "requests": {"memory": "1Gi"}},
        "spec": {"grpcEndpoint": "port:8085"},
    }
    command = plan(custom(**container), folder)
    assert (command.argv[0], *command.argv[-3:]) == (sys.executable, "-m", "mesh", "runtime")
    assert {name: text for name, text in command.env.items() if name.startswith("MESH_")} == {
        "MESH_CAPACITY": "2Gi",
        "MESH_RUNTIME_ENDPOINT": f"unix:{folder}/runtime.sock",
    }
    assert not command.exclusive

    own = [{"name": "MESH_CAPACITY", "value": "5Mi"}]
    command = plan(custom(**container, env=own, args=["--runtime-endpoint=port:8085"]), folder)
    assert (command.env["MESH_CAPACITY"], command.exclusive) == ("5Mi", True)


def test_python_is_this_interpreter_unless_another_was_chosen(programs, folder, monkeypatch):
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.setenv("PATH", str(programs))
    assert plan(custom(command=["python"]), folder).argv == (sys.executable,)

    path = [{"name": "PATH", "value": f"{programs}{os.pathsep}/bin"}]
    assert plan(custom(command=["python"], env=path), folder).argv == (str(programs / "python"),)
    monkeypatch.setenv("VIRTUAL_ENV", str(programs))
    assert plan(custom(command=["python"]), folder).argv == (str(programs / "python"),)


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        (stock("mlserver", "/nowhere"), "pip install mlserver"),
        (stock("triton", "/nowhere"), "Install Triton"),
        (stock("ovms", None), "adapter is not built in"),
        (custom(), "give the container a `command`"),
        (custom(command=["no-such-program"]), "`no-such-program` is not installed"),
        (custom(command=["python"], workingDir="/nowhere"), "workingDir /nowhere"),
        (custom(command=["python", "\0"]), "NUL"),
        (custom({"name": "b", "command": ["b"]}, command=["a"]), "2 containers"),
    ],
)
def test_what_cannot_run_says_what_to_do(folder, spec, advice):
    with pytest.raises(MeshError, match=advice):
        plan(spec, folder)


def test_a_folder_too_long_for_a_socket_is_named(folder):
    with pytest.raises(MeshError, match="too long for a Unix socket"):
        plan(custom(command=["python"]), folder / ("x" * 100))
