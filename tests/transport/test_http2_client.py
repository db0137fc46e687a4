"""The relay's channel against RFC 9113 and gRPC's mapping of it, frame by frame."""

import asyncio

import pytest

from mesh.errors import Code
from mesh.transport import Fault, Head, Status, call_unary
from mesh.transport.relay.frames import Error
from tests.support import until
from tests.support.http2 import (
    DATA,
    GOAWAY,
    HEADERS,
    PUSH,
    RESPONSE,
    RST,
    client_wire,
    frame,
    framed,
    setting,
    settle,
)
from tests.support.transport import METHOD, Caller, Echoed, Service

OK = [("grpc-status", "0")]


@pytest.mark.parametrize(
    ("error", "code", "fault"),
    [
        (Error.REFUSED_STREAM, Code.UNAVAILABLE, Fault.UNSENT),
        (Error.CANCEL, Code.CANCELLED, None),
        (Error.ENHANCE_YOUR_CALM, Code.RESOURCE_EXHAUSTED, None),
        (Error.NO_ERROR, Code.INTERNAL, None),
        (12345, Code.INTERNAL, None),
    ],
)
async def test_resets_become_statuses(error, code, fault):
    wire = client_wire()
    caller = Caller(wire.channel)
    wire.feed(frame(RST, 0, 1, error.to_bytes(4)))
    status = await caller.finished()
    assert (status.code, status.fault) == (code, fault)


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ([[(":status", "103")], RESPONSE, framed(b"x"), OK], Code.OK),
        ([[*RESPONSE, ("grpc-status", "5"), ("grpc-message", "%zz%ff ")]], Code.NOT_FOUND),
        ([[(":status", "503")], b"<html>"], Code.UNAVAILABLE),
        ([[(":status", "404")]], Code.UNIMPLEMENTED),
        ([[(":status", "200"), ("content-type", "text/html")], b"<html>"], Code.UNKNOWN),
        ([RESPONSE, [("grpc-status", "99")]], Code.UNKNOWN),
        ([RESPONSE, [("other", "x")]], Code.UNKNOWN),
        ([RESPONSE], Code.INTERNAL),
        ([RESPONSE, framed(b"x")], Code.INTERNAL),
        ([RESPONSE, framed(b"x")[:-1], OK], Code.INTERNAL),
        ([RESPONSE, framed(b"x")[:-1], [("grpc-status", "4")]], Code.DEADLINE_EXCEEDED),
        ([RESPONSE, RESPONSE + OK], Code.INTERNAL),
        ([RESPONSE, [("Upper", "x"), *OK]], Code.INTERNAL),
        ([framed(b"x"), RESPONSE + OK], Code.INTERNAL),
        ([OK], Code.INTERNAL),
    ],
)
@pytest.mark.parametrize("end", [True, False])
async def test_odd_responses_become_statuses(script, code, end):
    wire = client_wire()
    caller = Caller(wire.channel, end=end)
    for position, part in enumerate(script, 1):
        last = position == len(script)
        is_data = isinstance(part, bytes)
        wire.feed(frame(DATA, last, 1, part) if is_data else wire.headers(1, part, last))
    assert (await caller.finished()).code == code
    assert not (wire.link.streams or wire.ended)


@pytest.mark.parametrize("data", [frame(PUSH, 4, 1, bytes(4)), setting(2, 1), frame(HEADERS, 4, 2)])
async def test_a_server_may_not_push(data):
    wire = client_wire()
    caller = Caller(wire.channel)
    wire.feed(data)
    assert (await caller.finished()).fault == Fault.BROKEN
    assert [each.error_code for each in await wire.frames(GOAWAY)] == [Error.PROTOCOL_ERROR]


async def test_goaway_spares_the_streams_up_to_its_last_id():
    wire = client_wire()
    kept, dropped = Caller(wire.channel), Caller(wire.channel)
    wire.feed(frame(GOAWAY, 0, 0, (1).to_bytes(4) + bytes(4)))
    assert (await dropped.finished()).fault == Fault.UNSENT
    wire.feed(wire.headers(1, RESPONSE + OK, end=True))
    assert await kept.finished() == Status()
    assert wire.ended


async def test_a_held_response_outlives_its_connection():
    wire = client_wire()
    caller = Caller(wire.channel)
    caller.request.hold(True)
    wire.feed(wire.headers(1, RESPONSE), frame(DATA, 0, 1, framed(b"x")), wire.headers(1, OK, True))
    wire.abort()
    await settle()
    caller.request.hold(False)
    assert (await caller.finished(), caller.messages) == (Status(), [b"x"])


async def test_calls_over_the_peers_limit_wait_in_a_bounded_queue(monkeypatch):
    monkeypatch.setattr("mesh.transport.relay.channel.MAX_WAITING_CALLS", 2)
    wire = client_wire()
    wire.feed(setting(3, 1))
    callers = [Caller(wire.channel, b"%d" % n) for n in range(4)]
    assert (await callers[3].finished()).code == Code.RESOURCE_EXHAUSTED
    assert [each.data for each in await wire.frames(DATA)] == [framed(b"0")]
    callers[1].cancel()
    wire.feed(wire.headers(1, RESPONSE + OK, end=True))
    assert b"".join(each.data for each in await wire.frames(DATA)) == framed(b"2")
    await wire.channel.close()


async def test_long_calls_spill_onto_a_bounded_number_of_connections(relay, monkeypatch):
    monkeypatch.setattr("mesh.transport.relay.connection.MAX_STREAMS", 2)
    service = Service()
    listener = await relay.listen(service)
    channel = relay.connect(listener.address)
    callers = [Caller(channel) for _ in range(17)]
    await service.call(15)
    assert (len(listener.links), len(service.calls)) == (8, 16)
    callers[0].cancel()
    (await service.call(16)).answer()
    assert await callers[16].finished() == Status()


async def test_running_out_of_stream_ids_moves_to_a_new_connection(relay):
    listener = await relay.listen(Service(Echoed))
    channel = relay.connect(listener.address)
    await Caller(channel).finished()
    [old] = channel.links
    old.last_id = 2**31 - 5
    answers = await asyncio.gather(*(call_unary(channel, Head(METHOD), b"x") for _ in range(5)))
    assert [answer.message for answer in answers] == [b"x"] * 5
    assert old.last_id == 2**31 - 1
    await until(lambda: old.closed.done() and len(listener.links) == 1)
