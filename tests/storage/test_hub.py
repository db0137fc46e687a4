import json

import pytest
from aiohttp import web

from mesh.errors import Code
from tests.support.storage import Blobs


@pytest.fixture
async def hub(pod, serve):
    """Like the real one, it sends downloads on to another host."""
    files = Blobs({"onnx/model.onnx": b"model", "onnx/__init__.py": b"", "onnx2": b"sibling"})
    network = await serve(files)

    async def handle(request):
        if request.raw_path.startswith("/api/models/org/name/revision/refs%2Fpr%2F1?"):
            listed = [{"rfilename": key, "size": len(data)} for key, data in files.objects.items()]
            return web.json_response({"sha": hub.commit, "siblings": listed})
        name = request.path.removeprefix(f"/org/name/resolve/{hub.commit}/")
        return web.Response(status=302, headers={"Location": f"{network.url}/{name}"})

    hub = await serve(handle)
    hub.commit, hub.files, hub.network = "c1", files, network
    place = {"endpoint": hub.url, "repo": "org/name", "revision": "refs/pr/1"}
    pod.entry("default", {"type": "hf", "token": "hush", **place})
    return hub


async def test_a_repo_a_folder_or_a_file_is_fetched_and_the_token_stays_home(pod, hub):
    assert await pod.read("") == hub.files.objects
    assert await pod.read("onnx") == {"model.onnx": b"model", "__init__.py": b""}
    assert await pod.read("onnx/model.onnx") == b"model"
    assert {request.headers["Authorization"] for request in hub.requests} == {"Bearer hush"}
    assert not any("Authorization" in request.headers for request in hub.network.requests)


async def test_a_moved_revision_is_fetched_again(pod, hub):
    assert await pod.read("onnx2") == await pod.read("onnx2") == b"sibling"
    assert hub.files.downloads == ["onnx2"]
    hub.commit, hub.files.objects["onnx2"] = "c2", b"changed"
    assert await pod.read("onnx2") == b"changed"


async def test_bad_names_are_refused(pod, hub):
    assert "nothing is stored at hf://org/name:refs/pr/1/onn" in (await pod.refusal("onn")).message
    assert "is not owner/name" in (await pod.refusal("", repo="../../api")).message
    hub.files.objects["../../../escaped"] = b"x"
    assert "leaves its folder" in (await pod.refusal("")).message


@pytest.mark.slow
async def test_a_folder_and_a_file_of_a_real_model(pod):
    place = {"type": "hf", "repo": "sentence-transformers/all-MiniLM-L6-v2"}
    folder = await pod.read("1_Pooling", **place)
    assert json.loads(folder["config.json"])["word_embedding_dimension"] == 384
    assert json.loads(await pod.read("config.json", **place))["model_type"] == "bert"
    assert (await pod.refusal("absent", **place)).code is Code.NOT_FOUND
