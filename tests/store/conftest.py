import uuid

import pytest

from mesh.store import open_store
from tests.support.etcd import Etcd


@pytest.fixture(scope="session")
def shared_etcd():
    with Etcd() as etcd:
        yield etcd


@pytest.fixture(params=["sqlite", "etcd"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite://{tmp_path}/mesh.db"
    # The longest prefix allowed, so that the size limit is tested at its tightest.
    return request.getfixturevalue("shared_etcd").url(uuid.uuid4().hex.ljust(100, "x"))


@pytest.fixture
async def connect():
    """`open_store`, with everything closed after the test."""
    stores = []

    async def connect(*args):
        stores.append(await open_store(*args))
        return stores[-1]

    yield connect
    for store in stores:
        await store.close()


@pytest.fixture
async def store(url, connect):
    return await connect(url)
