import pytest
import uvloop

from tests.support.transport import Network


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(params=["relay-relay", "grpcio-grpcio", "relay-grpcio", "grpcio-relay"])
async def net(request):
    """Every pairing of a channel's kind with a listener's."""
    async with Network(*request.param.split("-")) as network:
        yield network


@pytest.fixture
async def relay():
    async with Network() as network:
        yield network
