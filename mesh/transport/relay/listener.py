"""The relay's server side: each request stream becomes a call on an endpoint."""

import asyncio
import math
import re
from pathlib import Path
from time import monotonic
from typing import cast

from mesh.errors import Code
from mesh.transport import wire
from mesh.transport.address import BACKLOG, Address, bind
from mesh.transport.calls import Endpoint, Head, Listener, Metadata, Request, Status
from mesh.transport.relay.call import PREFIX, ZLIB_FORMATS, Call, log
from mesh.transport.relay.compression import encode
from mesh.transport.relay.fields import TOO_LARGE, Fields
from mesh.transport.relay.frames import Error
from mesh.transport.relay.link import Link
from mesh.transport.tls import ServerTls

HANDSHAKE_TIMEOUT_S = 10.0
PONG_TIMEOUT_S = 1.0
UNSENT_BYTES = 256 * 2**20  # of responses, per connection

_GRPC = encode([("content-type", "application/grpc")])
_RESPONSE = b"\x88" + _GRPC  # ":status: 200" is entry 8 of HPACK's static table
_OK = encode([("grpc-status", "0")])
_TIMEOUT = re.compile(r"[0-9]{1,9}[HMSmun]")
_UNITS_S = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}


async def listen(
    address: Address, endpoint: Endpoint, tls: ServerTls | None, reuse_port: bool, limit: int
) -> Listener:
    context = tls.context(["h2"]) if tls else None
    bound, address = await bind(address, reuse_port)
    listener = RelayListener(address)
    loop = asyncio.get_running_loop()
    serve = loop.create_unix_server if address.path else loop.create_server
    listener.server = await serve(
        lambda: ServerLink(listener, endpoint, limit),
        sock=bound,
        backlog=BACKLOG,
        ssl=context,
        ssl_handshake_timeout=HANDSHAKE_TIMEOUT_S if tls else None,
    )
    return listener


class RelayListener:
    server: asyncio.AbstractServer

    def __init__(self, address: Address) -> None:
        self.address = str(address)
        self.links: set[ServerLink] = set()
        self.closing = False
        self._path = address.path

    async def close(self, grace_s: float) -> None:
        if not self.closing:
            self.closing = True
            self.server.close()
            if self._path:
                Path(self._path).unlink(missing_ok=True)
            for link in self.links:
                link.shut_down()
        if not self.links:
            return
        closed = [link.closed for link in self.links]
        try:
            await asyncio.wait(closed, timeout=grace_s)
        finally:
            for link in list(self.links):
                link.abort("the listener closed")
        await asyncio.wait(closed)


class ServerLink(Link):
    def __init__(self, listener: RelayListener, endpoint: Endpoint, limit: int) -> None:
        super().__init__(False, limit)
        self.endpoint = endpoint
        self._listener = listener
        # One timer serves every deadline, so a call that ends in time costs no timer of its own.
        self._alarm: asyncio.TimerHandle | None = None
        self.alarm_at = math.inf

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._listener.links.add(self)
        self.set_alarm(monotonic() + HANDSHAKE_TIMEOUT_S)
        if self._listener.closing:
            self.abort("the listener closed")

    def connection_lost(self, error: Exception | None) -> None:
        self._listener.links.discard(self)
        if self._alarm is not None:
            self._alarm.cancel()
        super().connection_lost(error)

    def shut_down(self) -> None:
        self.announce_shutdown()
        self.loop.call_later(PONG_TIMEOUT_S, self.on_pong)

    def on_pong(self) -> None:
        if self._listener.closing and not self.retired:
            self.retire()

    def on_stream(self) -> "ServerCall":
        return ServerCall(self.max_message_bytes)

    def set_alarm(self, at: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self.alarm_at = at
        self._alarm = self.loop.call_later(max(at - monotonic(), 0) + 0.001, self._expire)

    def _expire(self) -> None:
        if not self.ready:
            self.abort("the peer never began")
        now, self.alarm_at = monotonic(), math.inf
        calls = cast("dict[int, ServerCall]", self.streams)
        for call in [call for call in calls.values() if call.deadline <= now]:
            call.expire()
        if (
            soonest := min((each.deadline for each in calls.values()), default=math.inf)
        ) < math.inf:
            self.set_alarm(soonest)


class ServerCall(Call):
    """The `Reply` that an endpoint is given."""

    __slots__ = ("_answering", "_begun", "_promised_bytes", "_request", "deadline")

    def __init__(self, limit: int) -> None:
        Call.__init__(self, limit)
        self.deadline = math.inf
        self._request: Request | None = None
        self._begun = False
        self._answering = False
        self._promised_bytes: int | None = None  # what is left of a content-length

    # From the endpoint

    def headers(self, metadata: Metadata) -> None:
        if self.connection is None or self.over or self._answering:
            return
        block = _RESPONSE + encode(wire.sendable(metadata)) if metadata else _RESPONSE
        if metadata and len(block) > self.connection.peer_header_bytes:
            self.fail(wire.HEADERS_TOO_LARGE)
        else:
            self._answering = True
            self.connection.send_headers(self.id, block, 0)

    def send(self, message: bytes) -> None:
        if self.connection is None or self.over:
            return
        if len(message) > self.limit:
            self.fail(wire.too_large(len(message), self.limit))
        elif self.connection.queued_bytes > UNSENT_BYTES:
            self.fail(Status(Code.RESOURCE_EXHAUSTED, "the caller reads its responses too slowly"))
        else:
            if not self._answering:
                self.headers(())
            self.write(PREFIX.pack(0, len(message)), message)

    def finish(self, status: Status) -> None:
        if self.connection is None or self.over:
            return
        block = _OK
        if status.code or status.message or status.trailers:
            block = _trailers(status)
            if len(block) > self.connection.peer_header_bytes:
                block = _trailers(wire.HEADERS_TOO_LARGE)
        self.over, self._request = True, None
        self.write_end(block if self._answering else _RESPONSE + block)

    # From the peer

    def on_headers(self, fields: Fields) -> None:
        link = cast("ServerLink", self.connection)
        if self._begun:
            if fields.has_pseudo or not self.got_end:
                link.reject(self, Error.PROTOCOL_ERROR)
                return
        else:
            self._begun = True
            if (head := self._read_head(link, fields)) is None:
                return
            try:
                self._request = link.endpoint.open(head, self)
            except Exception:
                self.crash()
        if self.got_end:
            self.on_data(b"")

    def on_data(self, data: bytes | memoryview) -> None:
        if self._promised_bytes is not None and self.connection is not None:
            self._promised_bytes -= len(data)
            if self._promised_bytes < 0 or (self.got_end and self._promised_bytes):
                self.connection.reject(self, Error.PROTOCOL_ERROR)
        Call.on_data(self, data)

    def on_message(self, message: bytes) -> None:
        if self._request is not None:
            self._request.send(message)

    def on_end(self, whole: bool) -> None:
        if not whole:
            self.fail(Status(Code.INTERNAL, "the request ended within a message"))
        elif self._request is not None:
            self._request.end()

    def on_congestion(self, congested: bool) -> None:
        try:
            if self._request is not None:
                self._request.hold(congested)
        except Exception:
            self.crash()

    def on_reset(self, code: int) -> None:
        self._cancel(self._request)

    def on_lost(self, cause: str, begun: bool) -> None:
        self._cancel(self._request)

    def fail(self, status: Status) -> None:
        request = self._request
        self.finish(status)
        self._cancel(request)

    def expire(self) -> None:
        if self.queued_bytes:  # trailers would wait behind data that the peer is not reading
            self.reset(Error.CANCEL)
        self.fail(wire.EXPIRED)

    def _cancel(self, request: Request | None) -> None:
        self.over, self._request = True, None
        try:
            if request is not None:
                request.cancel()
        except Exception:
            log.exception("a call's handler failed")

    def _read_head(self, link: ServerLink, fields: Fields) -> Head | None:
        """Answers the request itself if it is no gRPC call that we can take."""
        control = fields.control
        path, length = control.get(":path"), control.get("content-length")
        timeout = control.get("grpc-timeout")
        self.encoding = encoding = control.get("grpc-encoding")
        if fields is TOO_LARGE:
            self.finish(wire.HEADERS_TOO_LARGE)
        elif not (path and ":method" in control and ":scheme" in control) or not (
            length is None or (length.isdecimal() and len(length) < 20)
        ):
            link.reject(self, Error.PROTOCOL_ERROR)
        elif control[":method"] != "POST":
            self._turn_away("405", Code.INTERNAL, "gRPC calls use POST", ("allow", "POST"))
        elif not control.get("content-type", "").startswith("application/grpc"):
            self._turn_away("415", Code.INTERNAL, "this port serves only gRPC")
        elif encoding and encoding != "identity" and encoding not in ZLIB_FORMATS:
            accepted = ("grpc-accept-encoding", "identity,deflate,gzip")
            self._turn_away("200", Code.UNIMPLEMENTED, f"cannot decompress {encoding}", accepted)
        elif timeout is not None and not _TIMEOUT.fullmatch(timeout):
            self.finish(Status(Code.INTERNAL, f"{timeout!r} is not a valid grpc-timeout"))
        else:
            if length is not None:
                self._promised_bytes = int(length)
            if timeout is None:
                return Head(path, fields.metadata)
            self.deadline = link.heard_at + int(timeout[:-1]) * _UNITS_S[timeout[-1]]
            if self.deadline < link.alarm_at:
                link.set_alarm(self.deadline)
            return Head(path, fields.metadata, self.deadline)
        return None

    def _turn_away(self, http: str, code: Code, message: str, *extra: tuple[str, str]) -> None:
        self.over = True
        start = encode([(":status", http), *extra]) + _GRPC
        self.write_end(start + _trailers(Status(code, message)))


def _trailers(status: Status) -> bytes:
    fields = [("grpc-status", str(int(status.code)))]
    if status.message:
        fields.append(("grpc-message", wire.percent_coded(wire.shortened(status.message))))
    return encode(fields + wire.sendable(status.trailers))
