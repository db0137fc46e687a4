import errno
from email.utils import formatdate
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.storage import LONG_AGO, Blobs, contents, pack, write


@pytest.fixture
async def blobs(pod, serve):
    blobs = Blobs({name: name.encode() * 10_000 for name in "abc"})
    blobs.objects["m.zip"] = pack(".zip", {"code.py": b"pass", "sub/w": b"1", "empty": None})
    pod.entry("default", {"type": "http", "url": (await serve(blobs)).url})
    return blobs


async def test_a_reload_skips_the_download_until_the_object_changes(pod, blobs):
    assert await pod.read("a") == await pod.read("a", id="other") == blobs.objects["a"]
    assert blobs.downloads == ["a"]
    blobs.objects["a"] = b"z" * 10_000
    assert await pod.read("a") == await pod.read("a") == b"z" * 10_000
    assert blobs.downloads == ["a", "a"]
    del blobs.objects["a"]
    assert "404" in (await pod.refusal("a")).message


async def test_the_model_released_longest_ago_makes_room(make_pod, blobs):
    pod = make_pod(cache_bytes=25_000)
    for name in "abacab":
        await pod.read(name)
        assert sum(map(len, contents(pod.settings.cache_dir).values())) <= 25_000
    assert blobs.downloads == list("abcb")


async def test_a_model_larger_than_the_cache_is_not_kept(make_pod, blobs):
    pod = make_pod(cache_bytes=9_999)
    assert await pod.read("a") == await pod.read("a")
    assert blobs.downloads == ["a", "a"]


@pytest.mark.parametrize(
    ("path", "headers", "downloads"),
    [
        ("m", {}, 2),
        ("latest", {"Last-Modified": LONG_AGO}, 2),
        ("m", {"Last-Modified": LONG_AGO}, 1),
        ("m", dict.fromkeys(["Last-Modified", "Date"], formatdate(0, usegmt=True)), 2),
    ],
)
async def test_only_a_sound_validator_allows_reuse(pod, serve, path, headers, downloads):
    sent = []

    async def handle(request):
        if request.path == "/latest":
            return web.Response(status=302, headers={"Location": "/m"})
        if "If-Modified-Since" in request.headers:
            return web.Response(status=304)
        sent.append(b"%d" % len(sent))
        return web.Response(body=sent[-1], headers=headers)

    url = (await serve(handle)).url
    for _ in range(2):
        assert await pod.read(path, type="http", url=url) == sent[-1]
    assert len(sent) == downloads


async def test_a_model_that_writes_to_its_files_affects_no_other_load(pod, blobs):
    first, second = await pod.fetch("a", id="first"), await pod.fetch("a", id="second")
    Path(first.path).write_bytes(b"x" * 10_000)
    await pod.storage.release("first")
    assert contents(second.path) == await pod.read("a") == blobs.objects["a"]


async def test_a_write_after_release_is_noticed_too(pod, blobs):
    with Path((await pod.fetch("a")).path).open("r+b") as file:
        await pod.storage.release("m")
        file.write(b"x")
    assert await pod.read("a") == blobs.objects["a"]


@pytest.mark.parametrize("same_filesystem", [True, False])
async def test_a_folder_comes_back_as_downloaded(pod, blobs, same_filesystem, monkeypatch):
    rename = Path.rename

    def rename_within_a_mount(source, target):
        cache = pod.settings.cache_dir
        if source.is_relative_to(cache) != target.is_relative_to(cache):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(source, target)

    if not same_filesystem:
        monkeypatch.setattr(Path, "rename", rename_within_a_mount)
    write(Path((await pod.fetch("m.zip")).path), {"__pycache__/code.pyc": b"added"})
    await pod.storage.release("m")
    fetched = await pod.fetch("m.zip")
    assert (contents(fetched.path), fetched.disk_bytes) == ({"code.py": b"pass", "sub/w": b"1"}, 5)
    assert Path(fetched.path, "empty").is_dir()
    assert blobs.downloads == ["m.zip"]


async def test_a_restart_clears_the_cache_and_losing_it_is_harmless(pod, make_pod, blobs):
    await pod.read("a")
    write(pod.settings.cache_dir, {".theirs/x": b"1"})
    await make_pod().storage.reset()
    assert contents(pod.settings.cache_dir) == {".theirs/x": b"1"}
    assert await pod.read("a") == blobs.objects["a"]


async def test_an_unusable_cache_folder_only_costs_downloads(make_pod, blobs, tmp_path):
    pod = make_pod(cache_dir=write(tmp_path, {"file": b""}) / "file/cache")
    await pod.storage.reset()
    assert await pod.read("a") == await pod.read("a") == blobs.objects["a"]
    assert list(pod.settings.models_dir.iterdir()) == []
