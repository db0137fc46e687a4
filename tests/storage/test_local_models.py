"""Keys, entries, and models on mounted disks."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from mesh.errors import Code
from mesh.storage import disk
from tests.support import until
from tests.support.storage import contents, pack, write


async def test_a_file_is_linked_and_the_key_rewritten(pod):
    write(pod.files, {"iris.joblib": b"12345", "s/iris.joblib": b"{}"})
    key = {
        "storage_params": {"type": "file"},
        "model_type": {"name": "sklearn"},
        "schema_path": str(pod.files / "s/iris.joblib"),
    }
    fetched = await pod.storage.fetch("iris", str(pod.files / "iris.joblib"), json.dumps(key))

    folder = pod.settings.models_dir / "iris"
    assert (fetched.path, fetched.disk_bytes) == (str(folder / "iris.joblib"), 5)
    assert Path(fetched.path).readlink() == pod.files / "iris.joblib"
    assert json.loads(fetched.key) == {
        "model_type": {"name": "sklearn"},
        "schema_path": str(folder / "_schema.json"),
        "disk_size_bytes": 5,
    }
    assert contents(folder / "_schema.json") == b"{}"


@pytest.mark.parametrize(
    ("key", "expected"), [("", '{"disk_size_bytes":1}'), ("opaque", "opaque"), ("[1]", "[1]")]
)
async def test_any_key_will_do_for_an_absolute_path(pod, key, expected):
    write(pod.files, {"m": b"1"})
    assert (await pod.storage.fetch("m", str(pod.files / "m"), key)).key == expected


async def test_a_model_counts_at_its_real_size_through_symlinks(pod):
    with (pod.files / "blob").open("wb") as file:
        file.truncate(100_000_000)
    folder = write(pod.files / "snapshot", {"config": b"123"})
    (folder / "weights").symlink_to("../blob")
    (folder / "loop").symlink_to(".")
    (folder / "dangling").symlink_to("gone")
    (pod.files / "current").symlink_to("snapshot")

    assert (await pod.fetch(folder / "weights", id="a")).disk_bytes == 100_000_000
    assert (await pod.fetch(pod.files / "current", id="b")).disk_bytes == 100_000_003


async def test_files_are_confined_to_their_roots(pod, make_pod, tmp_path):
    outside = write(tmp_path / "files-private", {"secret": b"x"})
    (pod.files / "link").symlink_to(outside)
    (write(pod.files / "model", {"ok": b"x"}) / "nested").symlink_to(outside / "secret")
    inside = pod.files / "model/ok"

    for path in ("../files-private/secret", "../absent", "link/secret", "model"):
        assert (await pod.refusal(pod.files / path)).code is Code.PERMISSION_DENIED
    assert (await pod.refusal(inside, schema=f"{outside}/secret")).code is Code.PERMISSION_DENIED
    assert "--file-root" in (await make_pod(file_roots=()).refusal(inside)).message
    assert await make_pod(file_roots=(Path("/"),)).read(pod.files / "link") == {"secret": b"x"}


async def test_a_claim_is_linked_and_cannot_be_left(pod):
    claims = write(pod.settings.pvc_dir, {"ours/a/m": b"12", "theirs/m": b"x"})
    (claims / "ours/link").symlink_to("../theirs")
    pod.entry("volume", {"type": "pvc", "name": "ours"})

    assert await pod.read("a/m", "volume") == b"12"
    assert (await pod.refusal("link/m", "volume")).code is Code.PERMISSION_DENIED
    assert "leaves its folder" in (await pod.refusal("../theirs/m", "volume")).message
    for name in ("..", "absent", "ours/../theirs"):
        assert "is not mounted" in (await pod.refusal("m", type="pvc", name=name)).message
    (claims / "ours/link").unlink()
    assert (await pod.fetch("", "volume")).path.endswith("/m/_model")


async def test_entries_are_chosen_by_key_then_type_and_reread(pod):
    write(pod.settings.pvc_dir, {f"{name}/m": name.encode() for name in "abc"})
    pod.entry("default", {"type": "pvc", "name": "a"})
    pod.entry("default_pvc", {"type": "pvc", "name": "b"})
    assert await pod.read("/m") == b"a"
    assert await pod.read("m", type="pvc") == b"b"
    assert await pod.read("m", "default", type="pvc") == b"a"
    pod.entry("default", {"type": "pvc", "name": "c"})
    assert await pod.read("m") == b"c"


async def test_mistakes_are_named(pod):
    (pod.config / "broken").write_text('{"secret_access_key": "hush"')
    write(pod.files, {"entry": b'{"type": "file"}'})
    os.mkfifo(pod.files / "pipe")

    async def message(*args, **parameters):
        return (await pod.refusal(*args, **parameters)).message

    assert await message("relative") == "Predictor Storage field missing"
    for key in ("k", "../files/entry"):
        assert await message("m", key) == (
            f"Did not find storage config for key {key}: Storage secretKey not found: {key}"
        )
    assert await message(pod.files / "absent") == (
        f"Failed to pull model from storage due to error: '{pod.files}/absent' does not exist"
    )
    assert await message("m", "broken") == "the storage config for key broken is not a JSON object"
    assert "unknown storage type 'ftp'" in await message("m", type="ftp")
    assert "needs 'bucket'" in await message("m", type="s3")
    assert "must be strings" in await message("m", type=["s3"])
    assert "'storage_key' in the model's key must be a string" in await message("m", 7)
    assert "not an absolute path" in await message("/a\0b")
    assert "neither a file nor a folder" in await message(pod.files / "pipe")


@pytest.mark.parametrize("model_id", ["..", "../files", "_x", "é/\n" * 128])
async def test_release_removes_the_link_and_not_the_model(pod, model_id):
    write(pod.files, {"m/weights": b"1"})
    fetched = await pod.fetch(pod.files / "m", id=model_id)
    assert Path(fetched.path).parents[1] == pod.settings.models_dir
    await pod.storage.release(model_id)
    await pod.storage.release(model_id)
    assert list(pod.settings.models_dir.iterdir()) == []
    assert contents(pod.files) == {"m/weights": b"1"}


async def test_only_what_storage_made_is_ever_removed(pod, make_pod):
    write(pod.files, {"m": b"1"})
    theirs = {"_adapter/x": b"1", "notes/x": b"2", "readme": b"3"}
    write(pod.settings.models_dir, theirs)
    await pod.fetch(pod.files / "m")

    with pytest.raises(Exception, match="is in the way"):
        await pod.fetch(pod.files / "m", id="notes")
    await pod.storage.release("notes")
    await make_pod().storage.reset()
    assert contents(pod.settings.models_dir) == theirs


async def test_other_users_can_read_models_whatever_the_umask(pod):
    write(pod.files, {"m.tar": pack(".tar", {"a/b/c": b"1", "d": b"2"})})
    previous = os.umask(0o077)
    try:
        model = Path((await pod.fetch(pod.files / "m.tar")).path)
    finally:
        os.umask(previous)
    for path in (*model.parents[:2], model, *model.rglob("*")):
        assert path.stat().st_mode & 0o777 == (0o755 if path.is_dir() else 0o644)


async def test_work_that_a_cancellation_overtakes_leaves_nothing(pod, monkeypatch):
    write(pod.files, {"m": b"1"})
    entered, proceed, claim = threading.Event(), threading.Event(), disk.claim
    monkeypatch.setattr(disk, "claim", lambda f: (entered.set(), proceed.wait(60), claim(f)))
    task = asyncio.create_task(pod.fetch(pod.files / "m"))
    await until(entered.is_set)
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0)
    assert not task.done()
    proceed.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert list(pod.settings.models_dir.iterdir()) == []


def test_client_libraries_are_not_imported_until_needed():
    script = "import sys, mesh.storage; print({'aiohttp', 'obstore'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
