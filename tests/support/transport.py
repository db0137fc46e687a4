"""Both parties to a call, as recorders that also check the rules of `mesh.transport.calls`."""

import asyncio
from contextlib import AsyncExitStack

from mesh.transport import Head, Status, Transport
from tests.support import until

METHOD = "/test.Service/Method"


class Caller:
    """Opens a call, and is its `Reply`."""

    def __init__(self, endpoint, *messages, head=None, end=True):
        self.metadata, self.messages, self.status = None, [], None
        self.held, self.cancelled, self.broken_rules = False, False, []
        self._inside = True
        self.request = endpoint.open(head or Head(METHOD), self)
        for message in messages:
            self.request.send(message)
        if end:
            self.request.end()
        self._inside = False

    def cancel(self):
        self.cancelled = True
        self.request.cancel()

    async def finished(self):
        await until(lambda: self.status)
        assert not self.broken_rules
        return self.status

    def headers(self, metadata):
        self._check("headers", self.metadata is None and not self.messages)
        self.metadata = metadata

    def send(self, message):
        self._check("send", type(message) is bytes)
        self.messages.append(message)

    def finish(self, status):
        self._check("finish", True)
        self.status = status

    def hold(self, held):
        self.held = held

    def _check(self, event, fine):
        if not fine or self._inside or self.cancelled or self.status:
            self.broken_rules.append(event)


class Served:
    """A `Request` that waits for the test to answer it."""

    def __init__(self, head, reply):
        self.head, self.reply = head, reply
        self.messages, self.ended, self.cancelled, self.held = [], False, False, False

    def send(self, message):
        self.messages.append(message)

    def end(self):
        self.ended = True

    def cancel(self):
        self.cancelled = True

    def hold(self, held):
        self.held = held

    def answer(self, message=b"answer"):
        self.reply.send(message)
        self.reply.finish(Status())


class Echoed(Served):
    def send(self, message):
        asyncio.get_running_loop().call_soon(self.reply.send, message)

    def end(self):
        asyncio.get_running_loop().call_soon(self.reply.finish, Status())


class Service:
    """An endpoint that keeps its calls."""

    def __init__(self, kind=Served):
        self.kind, self.calls = kind, []

    def open(self, head, reply):
        self.calls.append(self.kind(head, reply))
        return self.calls[-1]

    async def call(self, index=0):
        await until(lambda: len(self.calls) > index)
        return self.calls[index]


class Network(AsyncExitStack):
    """Makes listeners and channels, and closes them."""

    def __init__(self, client="relay", server="relay"):
        super().__init__()
        self.client, self.server = client, server

    async def listen(self, endpoint, address="127.0.0.1:0", limit=2**24, **options):
        listener = await Transport(self.server, limit).listen(address, endpoint, **options)
        self.push_async_callback(listener.close, 0)
        return listener

    def connect(self, address, limit=2**24, **options):
        channel = Transport(self.client, limit).connect(address, **options)
        self.push_async_callback(channel.close)
        return channel

    async def channel_to(self, endpoint):
        return self.connect((await self.listen(endpoint)).address)
