import asyncio
import shutil
import ssl

import pytest
from structlog.testing import capture_logs

from mesh.errors import MeshError
from mesh.transport import ClientTls, Fault, ServerTls, Status
from tests.support import free_port
from tests.support.pki import Authority
from tests.support.transport import Caller, Echoed, Service


@pytest.fixture
def old(tmp_path):
    return Authority(tmp_path / "old")


@pytest.fixture
def new(tmp_path):
    return Authority(tmp_path / "new")


async def admitted(net, listener, *files, **options):
    """Whether a new connection carries a call."""
    caller = Caller(net.connect(listener.address, tls=ClientTls(*files, **options)), bytes(2**20))
    status = await caller.finished()
    assert caller.messages == [bytes(2**20)] or status.fault == Fault.UNSENT
    return status == Status()


async def test_the_client_checks_the_authority_and_the_name(net, old, new):
    listener = await net.listen(Service(Echoed), tls=ServerTls(*old.issue("agent")))
    assert await admitted(net, listener, old.ca)
    assert await admitted(net, listener, old.ca, server_name="agent")
    assert not await admitted(net, listener, old.ca, server_name="other")
    assert not await admitted(net, listener, new.ca)
    assert not await admitted(net, listener)
    assert (await Caller(net.connect(listener.address)).finished()).fault == Fault.UNSENT


async def test_tls_works_on_a_unix_socket(net, old, tmp_path):
    tls = ServerTls(*old.issue("agent"))
    listener = await net.listen(Service(Echoed), f"unix:{tmp_path}/s", tls=tls)
    assert await admitted(net, listener, old.ca)


async def test_mutual_tls_admits_only_the_authoritys_clients(net, old, new):
    listener = await net.listen(Service(Echoed), tls=ServerTls(*old.issue("agent"), old.ca))
    assert await admitted(net, listener, old.ca, *old.issue("gateway"))
    assert not await admitted(net, listener, old.ca, *new.issue("gateway"))
    assert not await admitted(net, listener, old.ca)


async def test_an_optional_certificate_may_be_left_out(net, old):
    tls = ServerTls(*old.issue("server"), old.ca, "optional")
    listener = await net.listen(Service(Echoed), tls=tls)
    assert await admitted(net, listener, old.ca)
    assert await admitted(net, listener, old.ca, *old.issue("client"))


async def test_a_servers_pair_rotates_only_once_it_is_whole(net, old, new):
    (cert, key), (new_cert, new_key) = old.issue("server"), new.issue("server")
    listener = await net.listen(Service(Echoed), tls=ServerTls(cert, key))
    running = Caller(net.connect(listener.address, tls=ClientTls(old.ca)), end=False)
    assert await admitted(net, listener, old.ca)
    with capture_logs() as logs:
        shutil.copy(new_cert, cert)
        assert await admitted(net, listener, old.ca)
        assert await admitted(net, listener, old.ca)
        key.unlink()
        assert await admitted(net, listener, old.ca)
    assert [entry["log_level"] for entry in logs] == ["warning", "warning"]
    shutil.copy(new_key, key)
    assert await admitted(net, listener, new.ca)
    assert not await admitted(net, listener, old.ca)
    running.request.end()
    assert await running.finished() == Status()


async def test_a_removed_authority_is_trusted_no_more(net, old, new, tmp_path):
    bundle = tmp_path / "bundle.crt"
    bundle.write_bytes(old.ca.read_bytes() + new.ca.read_bytes())
    listener = await net.listen(Service(Echoed), tls=ServerTls(*old.issue("agent"), bundle))
    assert await admitted(net, listener, old.ca, *old.issue("gateway"))
    shutil.copy(new.ca, bundle)
    assert not await admitted(net, listener, old.ca, *old.issue("gateway"))
    assert await admitted(net, listener, old.ca, *new.issue("gateway"))


async def test_a_channel_reconnects_with_its_new_files(net, old, new):
    address, files = f"127.0.0.1:{free_port()}", (old.ca, *old.issue("gateway"))
    channel = net.connect(address, tls=ClientTls(*files))
    await net.listen(Service(Echoed), address, tls=ServerTls(*new.issue("agent"), new.ca))
    assert (await Caller(channel).finished()).fault == Fault.UNSENT
    for source, target in zip((new.ca, *new.issue("gateway")), files, strict=True):
        shutil.copy(source, target)
    assert await Caller(channel).finished() == Status()


async def test_closing_a_tls_listener_lets_a_large_answer_through(net, old):
    service = Service()
    listener = await net.listen(service, tls=ServerTls(*old.issue("agent")))
    caller = Caller(net.connect(listener.address, tls=ClientTls(old.ca)))
    (await service.call()).answer(bytes(2**23))
    await listener.close(60)
    assert (await caller.finished(), caller.messages) == (Status(), [bytes(2**23)])


@pytest.mark.parametrize(("offer", "served"), [(["http/1.1", "h2"], True), (["http/1.1"], False)])
async def test_the_relay_serves_only_clients_that_agree_on_h2(relay, old, offer, served):
    listener = await relay.listen(Service(), tls=ServerTls(*old.issue("server")))
    context = ssl.create_default_context(cafile=old.ca)
    context.set_alpn_protocols(offer)
    reader, writer = await asyncio.open_connection(*listener.address.split(":"), ssl=context)
    [first] = await asyncio.gather(reader.read(9), return_exceptions=True)
    assert (isinstance(first, bytes) and len(first) == 9) == served
    writer.close()


async def test_a_context_rotates_under_any_asyncio_server(old, new):
    files = old.issue("server")
    context = ServerTls(*files).context(["http/1.1"])
    async with await asyncio.start_server(lambda _, w: w.close(), "127.0.0.1", 0, ssl=context) as s:
        for source, target in zip(new.issue("server"), files, strict=True):
            shutil.copy(source, target)
        client = ClientTls(new.ca).context(["h2", "http/1.1"])
        _, writer = await asyncio.open_connection(*s.sockets[0].getsockname(), ssl=client)
        assert writer.get_extra_info("ssl_object").selected_alpn_protocol() == "http/1.1"
        writer.close()


def test_bad_files_are_named_at_the_start(old, tmp_path):
    (cert, key), (_, other_key) = old.issue("one"), old.issue("other")
    with pytest.raises(MeshError, match=r"cannot read the TLS file .*absent: No such file"):
        ServerTls(cert, tmp_path / "absent")
    with pytest.raises(MeshError, match=r"one\.crt and .*other\.key are not"):
        ServerTls(cert, other_key)
    with pytest.raises(MeshError, match=r"one\.key holds no PEM certificates"):
        ClientTls(ca=key)
    with pytest.raises(MeshError, match="go together"):
        ClientTls(cert=cert)
