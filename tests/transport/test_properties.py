"""The relay against the `h2` and `hpack` libraries on generated input, and against a fuzzer."""

import asyncio
import random
import zlib

import h2.config
import h2.connection
import h2.events
import hpack
import pytest
from h2.settings import SettingCodes
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from mesh.transport import Head, Status
from mesh.transport.relay.compression import NO_TABLE, Decoder, encode
from mesh.transport.relay.fields import REQUEST_PSEUDO, FieldReader
from mesh.transport.relay.frames import Violation
from tests.support.http2 import (
    CONTINUATION,
    DATA,
    GOAWAY,
    HEADERS,
    PING,
    PREFACE,
    REQUEST,
    RESPONSE,
    RST,
    client_wire,
    frame,
    framed,
    server_wire,
    setting,
    settle,
    window,
)
from tests.support.transport import METHOD, Caller, Echoed, Service

texts = st.sampled_from([b"a", b":path", b"x" * 127, b"y" * 3000]) | st.binary(max_size=20)
field_lists = st.lists(st.tuples(texts, texts, st.booleans()), max_size=8)


def latin(fields):
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value, *_ in fields]


@settings(max_examples=50)
@given(st.lists(st.tuples(field_lists, st.booleans(), st.none() | st.integers(0, 4096))))
def test_we_decode_what_hpack_encodes(blocks):
    theirs, ours = hpack.Encoder(), Decoder()
    for fields, huffman, table_size in blocks:
        if table_size is not None:
            theirs.header_table_size = table_size
        assert ours.decode(theirs.encode(fields, huffman))[0] == latin(fields)


@given(field_lists)
def test_hpack_decodes_what_we_encode_even_without_a_table(fields):
    theirs = hpack.Decoder()
    theirs.max_allowed_table_size = 0
    assert latin(theirs.decode(NO_TABLE + encode(latin(fields)), raw=True)) == latin(fields)


def test_we_agree_with_hpack_on_damaged_blocks():
    rng, outcomes = random.Random(1), set()
    good = hpack.Encoder().encode(REQUEST * 2) + encode(REQUEST)
    for _ in range(2000):
        block = damaged(good, rng)
        try:
            expected = latin(hpack.Decoder().decode(block, raw=True))
        except hpack.HPACKError:
            with pytest.raises(Violation):
                Decoder().decode(block)
            outcomes.add("refused")
        else:
            assert Decoder().decode(block)[0] == expected
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=20), st.sampled_from([0, 330, 4096]))
def test_caches_never_change_what_a_block_means(requests, table_size):
    theirs, ours = hpack.Encoder(), FieldReader(REQUEST_PSEUDO)
    theirs.header_table_size = table_size
    for path, value, secret in requests:
        control = dict(REQUEST) | {":path": f"/{path}"}
        fields = [(*field, secret == 2) for field in control.items()]
        read = ours.read(theirs.encode([*fields, ("id", str(value), secret > 0)]))
        assert (read.control, read.metadata) == (control, (("id", str(value)),))


class H2Peer:
    """Trades bytes with the relay in random pieces, changing its settings as it goes."""

    def __init__(self, wire, is_client, rng):
        self.wire, self.rng = wire, rng
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(is_client, "utf-8"))
        self.h2.initiate_connection()
        self.unsent, self.received, self.headers, self.ended = {}, {}, {}, set()
        self._unacknowledged = 1

    async def exchange(self):
        rng, data = self.rng, self.h2.data_to_send()
        while data:
            size = rng.choice([1, 8, 100, 5000, 100_000])
            self.wire.feed(data[:size])
            data = data[size:]
        await settle()
        for event in self._events(self.wire.take()):
            assert not isinstance(event, h2.events.StreamReset | h2.events.ConnectionTerminated)
            if isinstance(event, h2.events.DataReceived):
                self.received.setdefault(event.stream_id, bytearray()).extend(event.data)
                self._return_window(event)
            elif isinstance(event, h2.events.StreamEnded):
                self.ended.add(event.stream_id)
            elif isinstance(event, h2.events.SettingsAcknowledged):
                self._unacknowledged -= 1
            elif hasattr(event, "headers"):
                self.headers.setdefault(event.stream_id, []).extend(event.headers)
        if not self._unacknowledged and rng.random() < 0.3:
            self._unacknowledged += 1
            self.h2.update_settings(
                {
                    SettingCodes.INITIAL_WINDOW_SIZE: rng.choice([2**16, 2**17, 2**20]),
                    SettingCodes.MAX_FRAME_SIZE: self.h2.max_inbound_frame_size + 1000,
                    SettingCodes.HEADER_TABLE_SIZE: rng.choice([0, 100, 4096]),
                }
            )

    def _events(self, data):
        # Frame by frame, because h2 applies an acknowledged frame size only to its next input.
        events = []
        while data:
            size = len(PREFACE) if data.startswith(PREFACE) else 9 + int.from_bytes(data[:3])
            events += self.h2.receive_data(data[:size])
            data = data[size:]
        return events

    def _return_window(self, event):
        if size := event.flow_controlled_length:
            self.h2.increment_flow_control_window(size)
            stream = self.h2.streams.get(event.stream_id)
            if stream and stream.open:
                self.h2.increment_flow_control_window(size, event.stream_id)

    def send_some(self, end):
        for stream, data in list(self.unsent.items()):
            padding = self.rng.choice([None, 0, 255])
            room = min(self.h2.local_flow_control_window(stream), self.h2.max_outbound_frame_size)
            size = min(room - 256, self.rng.choice([3, 1000, 2**20, 2**20]))
            if size > 0:
                self.h2.send_data(stream, data[:size], pad_length=padding)
                self.unsent[stream] = data[size:]
            if not self.unsent[stream]:
                del self.unsent[stream]
                end(stream)


sizes = st.sampled_from([16_379, 65_531, 262_140, 262_144, 600_000]) | st.integers(0, 300)
values = st.sampled_from(["a", "b c", "x" * 200, "~" * 18_000])
metadatas = st.lists(st.tuples(st.sampled_from(["a", "b-c"]), values), max_size=3).map(tuple)
calls = st.lists(st.tuples(metadatas, st.lists(sizes, max_size=3)), min_size=1, max_size=4)


def conversation(calls, seed):
    rng = random.Random(seed)
    return rng, {
        2 * n + 1: (metadata, [rng.randbytes(size) for size in sizes])
        for n, (metadata, sizes) in enumerate(calls)
    }


@settings(max_examples=15)
@given(calls, st.integers())
def test_h2_as_the_client_gets_its_messages_back(calls, seed):
    async def run():
        rng, streams = conversation(calls, seed)
        peer = H2Peer(server_wire(Service(Echoed), greet=False), True, rng)
        for stream, (metadata, messages) in streams.items():
            peer.h2.send_headers(stream, [*REQUEST, *metadata])
            peer.unsent[stream] = b"".join(map(framed, messages))
        for _ in range(2000):
            await peer.exchange()
            if len(peer.ended) == len(streams):
                break
            rng.choice(peer.wire.calls).reply.hold(rng.random() < 0.3)
            peer.send_some(peer.h2.end_stream)
        for call, (stream, (metadata, messages)) in zip(
            peer.wire.calls, streams.items(), strict=True
        ):
            assert call.head == Head(METHOD, metadata)
            assert peer.received.get(stream, b"") == b"".join(map(framed, messages))
            assert peer.headers[stream] == [*RESPONSE, ("grpc-status", "0")]
        assert_no_books_left_open(peer.wire.link)

    asyncio.run(run())


@settings(max_examples=15)
@given(calls, st.integers())
def test_h2_as_the_server_echoes_our_calls(calls, seed):
    async def run():
        rng, streams = conversation(calls, seed)
        peer = H2Peer(client_wire(greet=False), False, rng)
        await peer.exchange()
        callers = [
            Caller(peer.wire.channel, *messages, head=Head(METHOD, metadata))
            for metadata, messages in streams.values()
        ]
        for _ in range(2000):
            await peer.exchange()
            if all(caller.status for caller in callers):
                break
            rng.choice(callers).request.hold(rng.random() < 0.3)
            while peer.ended:
                stream = peer.ended.pop()
                peer.h2.send_headers(stream, RESPONSE + peer.headers[stream][len(REQUEST) :])
                peer.unsent[stream] = bytes(peer.received.get(stream, b""))
            peer.send_some(lambda n: peer.h2.send_headers(n, [("grpc-status", "0")], True))
        for caller, sent in zip(callers, streams.values(), strict=True):
            assert (caller.metadata, caller.messages) == sent
            assert caller.status == Status() and not caller.broken_rules
        assert_no_books_left_open(peer.wire.link)

    asyncio.run(run())


def assert_no_books_left_open(link):
    assert not (link.streams or link.queued_bytes or link.reserved_bytes or link.starved)


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 5])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
    return bytes(data)


def fuzzed_frames(rng, first_fields):
    """Frames that are mostly sensible, so that the odd ones find streams in every state."""
    extras = [("grpc-timeout", "1S"), ("grpc-encoding", "deflate"), ("content-length", "6")]
    for stream in (1, 3, 5):
        block = encode(first_fields + rng.sample(extras, rng.randint(0, 2)))
        yield frame(HEADERS, 0, stream, block[:9]) + frame(CONTINUATION, 4, stream, block[9:])
    for _ in range(20):
        stream, end = rng.choice([1, 3, 5]), rng.random() < 0.2
        body = rng.choice([framed(b"x"), framed(zlib.compress(b"x"), 1), b"\0\0\7\0\0", b"\0"])
        yield rng.choice(
            [
                *[frame(DATA, end, stream, body)] * 4,
                frame(DATA, 8, stream, b"\1" + body + b"\0"),
                frame(HEADERS, 4 | end, stream, encode([("grpc-status", "0")])),
                frame(RST, 0, stream, rng.randrange(14).to_bytes(4)),
                frame(PING, end, 0, bytes(8)),
                frame(GOAWAY, 0, 0, stream.to_bytes(4) + bytes(4)),
                window(rng.choice([0, stream]), rng.choice([1, 2**20, 2**30])),
                setting(rng.choice([1, 3, 4, 6]), rng.choice([0, 1, 2**20])),
            ]
        )


@pytest.mark.parametrize("role", ["server", "client"])
@pytest.mark.parametrize("rounds", [500, pytest.param(15_000, marks=pytest.mark.slow)])
async def test_no_input_crashes_the_relay_or_leaks_a_call(role, rounds):
    survived = 0
    for seed in range(rounds):
        rng, callers = random.Random(seed), []
        if role == "server":
            wire = server_wire(Service(Echoed), greet=False)
            wire.feed(PREFACE, setting(3, 100))
        else:
            wire = client_wire()
            callers = [Caller(wire.channel, bytes(size), end=size < 9) for size in (1, 9, 300_000)]
        with capture_logs() as logs:
            for data in fuzzed_frames(rng, REQUEST if role == "server" else RESPONSE):
                data = damaged(data, rng) if rng.random() < 0.06 else data
                cut = rng.randrange(len(data) + 1)
                wire.feed(data[:cut])
                wire.feed(data[cut:])
                if rng.random() < 0.2:
                    await asyncio.sleep(0)
            survived += not wire.ended
            await wire.frames()  # whatever came in, what went out parses
            wire.abort()
            await settle()
        assert not [entry for entry in logs if entry["log_level"] == "error"], seed
        assert all(caller.status and not caller.broken_rules for caller in callers), seed
        assert_no_books_left_open(wire.link)
    assert 0 < survived < rounds
