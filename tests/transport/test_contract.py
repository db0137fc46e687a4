"""What both kinds of transport promise, in every pairing."""

import asyncio
import random
import signal
import socket
import subprocess
import sys
from time import monotonic

import pytest
from structlog.testing import capture_logs

from mesh.errors import Code, MeshError
from mesh.transport import Fault, Head, Status, call_unary, refuse
from tests.support import ROOT, free_port, until
from tests.support.transport import METHOD, Caller, Echoed, Served, Service


async def echoes(channel, message=b"hello"):
    answer = await call_unary(channel, Head(METHOD), message)
    assert answer.status == Status()
    return answer.message == message


async def test_a_call_carries_its_head_messages_headers_and_trailers(net):
    service = Service()
    metadata = (("a", "1"), ("raw-bin", "AAEC"), ("a", "2 3"), ("empty", ""))
    if net.server == "relay":  # a grpcio server keeps this one to itself
        metadata += (("grpc-trace-bin", "AAEC"),)
    head = Head(METHOD, metadata, monotonic() + 100)
    caller = Caller(await net.channel_to(service), b"one", b"", b"three", head=head)
    call = await service.call()
    await until(lambda: call.ended)
    assert call.messages == [b"one", b"", b"three"]
    assert call.head.method == METHOD
    assert sorted(call.head.metadata) == sorted(metadata)
    assert call.head.deadline == pytest.approx(head.deadline, abs=10)

    call.reply.headers((("h", "v"),))
    await until(lambda: caller.metadata)
    call.reply.send(b"answer")
    status = Status(Code.NOT_FOUND, " no 模型\n100% ", (("grpc-status-details-bin", "/+8"),))
    call.reply.finish(status)
    assert await caller.finished() == status
    assert (caller.metadata, caller.messages) == ((("h", "v"),), [b"answer"])
    assert not call.cancelled


async def test_messages_of_any_size_arrive_whole_through_a_forwarding_hop(net):
    channel = await net.channel_to(await net.channel_to(Service(Echoed)))
    sizes = [0, 1, 16_379, 16_380, 65_536, 262_144, 300_000, 4 * 2**20, 7]
    messages = [random.Random(size).randbytes(size) for size in sizes]
    caller = Caller(channel, *messages)
    assert all(await asyncio.gather(*(echoes(channel, message) for message in messages)))
    assert await caller.finished() == Status()
    assert caller.messages == messages


async def test_a_stream_answers_before_the_request_ends(net):
    caller = Caller(await net.channel_to(Service(Echoed)), end=False)
    for count in range(1, 4):
        caller.request.send(b"ping")
        await until(lambda count=count: len(caller.messages) == count)
    caller.request.end()
    assert await caller.finished() == Status()


async def test_more_calls_than_one_connection_takes_all_finish(net):
    channel = await net.channel_to(Service(Echoed))
    assert all(await asyncio.gather(*(echoes(channel, b"%d" % n) for n in range(1100))))


async def test_an_early_refusal_keeps_its_status_while_the_caller_still_sends(net):
    status = Status(Code.UNAUTHENTICATED, "no token")

    class Refuser:
        def open(self, head, reply):
            return refuse(reply, status)

    channel = await net.channel_to(Refuser())
    for size in [1, 2**20] * 10:
        caller = Caller(channel, bytes(size), bytes(size))
        assert await caller.finished() == status
        assert caller.metadata is None


async def test_a_fault_does_not_cross_the_wire(net):
    answer = await call_unary(
        await net.channel_to(net.connect(f"127.0.0.1:{free_port()}")), Head(METHOD), b""
    )
    assert (answer.status.code, answer.status.fault) == (Code.UNAVAILABLE, None)


async def test_cancelling_reaches_the_endpoint_and_is_not_an_end(net):
    service = Service()
    channel = await net.channel_to(service)
    for index in range(10):
        caller = Caller(channel, b"part", end=False)
        call = await service.call(index)
        await until(lambda call=call: call.messages)
        caller.cancel()
        call.reply.send(b"late")
        await until(lambda call=call: call.cancelled)
        assert not caller.broken_rules
    # grpcio's two reports of a cancellation come from threads that race.
    assert sum(call.ended for call in service.calls) <= (5 if net.server == "grpcio" else 0)


async def test_the_listener_enforces_deadlines(net):
    service = Service()
    channel = await net.channel_to(service)
    patient = Caller(channel, b"", head=Head(METHOD, (), monotonic() + 1e9))
    await service.call()
    hasty = [Caller(channel, head=Head(METHOD, (), monotonic() + s)) for s in (0.3, 0.1, -1)]
    for caller in hasty:
        assert (await caller.finished()).code == Code.DEADLINE_EXCEEDED
    await until(lambda: all(call.cancelled for call in service.calls[1:]))
    service.calls[0].answer()
    assert await patient.finished() == Status()


@pytest.mark.parametrize("strict", ["listener", "channel"])
@pytest.mark.parametrize("large", ["request", "response"])
async def test_a_message_over_the_limit_is_refused_with_both_sizes(net, strict, large):
    class Sized(Served):
        def send(self, message):
            asyncio.get_running_loop().call_soon(self.answer, bytes(int(message)))

    listener = await net.listen(Service(Sized), limit=1000 if strict == "listener" else 9000)
    channel = net.connect(listener.address, limit=1000 if strict == "channel" else 9000)
    message = b"1".ljust(1001) if large == "request" else b"1001"
    status = (await call_unary(channel, Head(METHOD), message)).status
    assert status.code == Code.RESOURCE_EXHAUSTED
    assert "1001" in status.message and "1000" in status.message
    assert (await call_unary(channel, Head(METHOD), b"1000".ljust(1000))).message == bytes(1000)


async def test_illegal_metadata_is_dropped_or_escaped(net):
    illegal = (
        (":path", "/other"),
        ("Upper", "x"),
        ("sp ace", "x"),
        ("", "x"),
        ("grpc-status", "0"),
        ("grpc-timeout", "1n"),
        ("connection", "close"),
        ("bad-bin", "not base64!"),
        ("text", " é\r\n\0\ud800 "),
    )
    legal = (("text", "%C3%A9%0D%0A%00?"),)
    service = Service()
    caller = Caller(await net.channel_to(service), head=Head(METHOD, illegal))
    call = await service.call()
    call.reply.headers(illegal)
    await until(lambda: caller.metadata)
    call.reply.finish(Status(Code.ABORTED, "\ud800", illegal))
    assert await caller.finished() == Status(Code.ABORTED, "?", legal)
    assert call.head == Head(METHOD, legal)
    assert caller.metadata == legal


async def test_large_metadata_passes_and_too_much_fails_only_its_call(net):
    service = Service(Echoed)
    channel = await net.channel_to(service)
    bystander = Caller(channel, end=False)
    await service.call()
    large = (("large", "x" * 40_000),)
    assert await Caller(channel, head=Head(METHOD, large)).finished() == Status()
    assert service.calls[1].head.metadata == large
    status = await Caller(channel, head=Head(METHOD, large * 2)).finished()
    assert status.code == Code.RESOURCE_EXHAUSTED
    bystander.request.end()
    assert await bystander.finished() == Status()


@pytest.mark.parametrize("side", ["caller", "endpoint"])
async def test_holding_stops_the_sender_and_loses_nothing(net, side):
    service = Service()
    channel = await net.channel_to(await net.channel_to(service))
    caller = Caller(channel, end=False)
    call = await service.call()
    source, sink = (call, caller) if side == "caller" else (caller, call)
    send = call.reply.send if side == "caller" else caller.request.send
    hold = caller.request.hold if side == "caller" else call.reply.hold

    hold(True)
    sent, stalled = [], 0
    while stalled < 20:
        if source.held:
            stalled += 1
            await asyncio.sleep(0.005)
        else:
            stalled = 0
            sent.append(len(sent).to_bytes(4) * 10_000)
            send(sent[-1])
            assert len(sent) < 200, "8 MB went into a held call"
    assert not sink.messages

    other = Caller(channel)
    (await service.call(1)).answer()
    assert await other.finished() == Status()

    hold(False)
    await until(lambda: len(sink.messages) == len(sent) and not source.held)
    assert sink.messages == sent


async def test_the_status_waits_behind_held_messages(net):
    service = Service()
    channel = await net.channel_to(service)
    caller = Caller(channel)
    caller.request.hold(True)
    (await service.call()).answer(b"kept")
    later = Caller(channel)
    (await service.call(1)).answer()
    await later.finished()
    assert caller.status is None
    caller.request.hold(False)
    assert await caller.finished() == Status()
    assert caller.messages == [b"kept"]


@pytest.mark.parametrize("callback", ["__init__", "send", "end"])
async def test_an_endpoint_that_raises_fails_only_that_call(net, callback):
    service = Service(Echoed)
    channel = await net.channel_to(service)
    bystander = Caller(channel, end=False)
    await service.call()
    service.kind = type("Faulty", (Served,), {callback: lambda *_: 1 / 0})
    with capture_logs() as logs:
        assert (await Caller(channel, b"x").finished()).code == Code.INTERNAL
    assert [entry["log_level"] for entry in logs] == ["error"]
    bystander.request.end()
    assert await bystander.finished() == Status()


@pytest.mark.parametrize("callback", ["headers", "send"])
async def test_a_reply_that_raises_fails_only_that_call(net, callback):
    service = Service(Echoed)
    channel = await net.channel_to(service)
    bystander = Caller(channel, end=False)
    await service.call()
    faulty = type("Faulty", (Caller,), {callback: lambda *_: 1 / 0})
    with capture_logs() as logs:
        assert (await faulty(channel, b"x", end=False).finished()).code == Code.INTERNAL
    assert [entry["log_level"] for entry in logs] == ["error"]
    await until(lambda: service.calls[1].cancelled)
    bystander.request.end()
    assert await bystander.finished() == Status()


@pytest.mark.parametrize("family", ["tcp", "unix"])
async def test_calls_are_unsent_while_the_peer_is_away_and_work_once_it_is_back(
    net, family, tmp_path
):
    address = f"127.0.0.1:{free_port()}" if family == "tcp" else f"unix:{tmp_path}/s"
    channel = net.connect(address)
    for _ in range(2):
        for _ in range(3):
            status = await Caller(channel, b"x").finished()
            assert (status.code, status.fault) == (Code.UNAVAILABLE, Fault.UNSENT)
            assert address in status.message
        listener = await net.listen(Service(Echoed), address)
        assert listener.address == address
        assert await echoes(channel)
        await listener.close(30)


async def test_calls_to_a_port_that_never_speaks_are_unsent(net, monkeypatch):
    monkeypatch.setattr("mesh.transport.wire.CONNECT_TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        channel = net.connect(f"127.0.0.1:{mute.getsockname()[1]}")
        assert (await Caller(channel, b"x").finished()).fault == Fault.UNSENT


@pytest.mark.parametrize("family", ["tcp", "unix"])
async def test_an_address_in_use_is_named(net, family, tmp_path):
    first = await net.listen(
        Service(Echoed), "localhost:0" if family == "tcp" else f"unix:{tmp_path}/s"
    )
    with pytest.raises(MeshError, match=f"{first.address}: address already in use"):
        await net.listen(Service(), first.address)
    assert await echoes(net.connect(first.address))


async def test_listeners_share_a_port_when_told_to(net):
    first = await net.listen(Service(), reuse_port=True)
    await net.listen(Service(Echoed), first.address, reuse_port=True)
    await first.close(0)
    assert await echoes(net.connect(first.address))


async def test_closing_a_listener_lets_calls_finish(net):
    service = Service()
    listener = await net.listen(service)
    channel = net.connect(listener.address)
    caller = Caller(channel, b"x")
    call = await service.call()
    service.kind = Echoed
    closing = asyncio.create_task(listener.close(60))
    while not (status := await Caller(channel, b"x").finished()).code:
        pass
    # A grpcio server drops the calls that arrive as it stops, in a way that proves less.
    assert status.fault == Fault.UNSENT or (status.fault and net.server == "grpcio")
    assert not closing.done()
    call.answer(bytes(2**22))
    assert await caller.finished() == Status()
    assert caller.messages == [bytes(2**22)]
    await closing


async def test_calls_that_outlast_the_grace_are_cancelled_and_broken(net):
    service = Service()
    listener = await net.listen(service)
    caller = Caller(net.connect(listener.address), b"x")
    call = await service.call()
    await listener.close(0.05)
    assert (await caller.finished()).fault == Fault.BROKEN
    await until(lambda: call.cancelled)


async def test_closing_a_channel_ends_its_calls(net):
    service = Service()
    channel = await net.channel_to(service)
    caller = Caller(channel, b"x")
    call = await service.call()
    await channel.close()
    assert (await caller.finished()).fault == Fault.BROKEN
    assert (await Caller(channel).finished()).fault == Fault.UNSENT
    await until(lambda: call.cancelled)


async def test_pings_keep_a_quiet_call_alive(net):
    service = Service()
    listener = await net.listen(service)
    channel = net.connect(listener.address, keepalive_s=0.25)
    status = await Caller(channel, head=Head(METHOD, (), monotonic() + 1.3)).finished()
    assert status.code == Code.DEADLINE_EXCEEDED


SERVER = """
import asyncio
from mesh.transport import Transport
from tests.support.transport import Echoed, Service

async def main():
    print((await Transport().listen("127.0.0.1:0", Service(Echoed))).address, flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.mark.parametrize("net", ["relay-relay", "grpcio-relay"], indirect=True)
@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
async def test_calls_to_a_paused_or_killed_peer_are_broken(net, fate):
    with subprocess.Popen([sys.executable, "-c", SERVER], stdout=-1, text=True, cwd=ROOT) as peer:
        try:
            channel = net.connect(peer.stdout.readline().strip(), keepalive_s=0.4)
            caller = Caller(channel, b"x", end=False)
            await until(lambda: caller.messages)
            peer.send_signal(fate)
            status = await caller.finished()
            assert (status.code, status.fault) == (Code.UNAVAILABLE, Fault.BROKEN)
        finally:
            peer.kill()
