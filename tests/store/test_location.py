from pathlib import Path

import pytest

from mesh.errors import Code, MeshError
from mesh.store import Credentials, open_store
from mesh.store.location import EtcdLocation, locate
from tests.support import free_port
from tests.support.pki import Authority


@pytest.mark.parametrize(
    ("url", "location"),
    [
        ("etcd://one:1", EtcdLocation(("one:1",), "/mesh/", False)),
        ("etcd://one/", EtcdLocation(("one:2379",), "/mesh/", False)),
        ("etcds://one:1,[::1]:2/a/b/", EtcdLocation(("one:1", "[::1]:2"), "/a/b/", True)),
        ("sqlite:///my data/100%?.db", Path("/my data/100%?.db")),
        ("sqlite:////data/mesh.db", Path("/data/mesh.db")),
    ],
)
def test_urls_are_understood(url, location):
    assert locate(url, Credentials()) == location


@pytest.mark.parametrize(
    ("url", "credentials", "cause"),
    [
        ("", {}, "must look like"),
        ("redis://me:hunter2@one", {}, "must look like"),
        ("etcd://me:hunter2@one:1", {}, "password file"),
        ("etcd://one:1?password=hunter2", {}, "no query"),
        ("etcd://", {}, "endpoint 1"),
        ("etcd://one:1,two:hunter2", {}, "endpoint 2"),
        ("etcd://one:65536", {}, "endpoint 1"),
        ("etcd://one:1,etcd://two:2", {}, "scheme once"),
        ("etcd://one:1/a\n", {}, "line break"),
        ("etcd://one:1/" + "x" * 101, {}, "longer than 100"),
        ("sqlite://mesh.db", {}, "absolute path"),
        ("etcd://one:1", {"ca": "ca.crt"}, "etcds://"),
        ("etcds://one:1", {"cert": "me.crt"}, "together"),
        ("etcd://one:1", {"user": "me"}, "together"),
        ("sqlite:///mesh.db", {"user": "me", "password_file": "secret"}, "no login"),
    ],
)
def test_mistakes_are_named_without_quoting_secrets(url, credentials, cause):
    with pytest.raises(MeshError, match=cause) as caught:
        locate(url, Credentials(**credentials))
    assert caught.value.code == Code.INVALID_ARGUMENT
    assert "hunter2" not in caught.value.message


async def test_unusable_files_are_reported_on_opening(tmp_path):
    authority = Authority(tmp_path)
    (cert, key), (_, other_key) = authority.issue("one"), authority.issue("other")
    for credentials, cause in [
        (Credentials(ca=tmp_path / "missing"), "CA file cannot be read: No such file"),
        (Credentials(ca=key), "holds no PEM certificate"),
        (Credentials(cert=cert, key=other_key), "not a matching"),
        (Credentials(user="me", password_file="hunter2"), "password file cannot be read"),
    ]:
        with pytest.raises(MeshError, match=cause) as caught:
            await open_store(f"etcds://127.0.0.1:{free_port()}", credentials)
        assert "hunter2" not in caught.value.message
