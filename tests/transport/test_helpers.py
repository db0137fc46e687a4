import asyncio
from time import monotonic

import pytest

from mesh.errors import Code, MeshError
from mesh.transport import Answer, Head, Status, call_unary, refuse
from mesh.transport.address import Address
from tests.support.http2 import settle
from tests.support.transport import METHOD, Caller, Service


async def test_a_refusal_comes_on_a_later_turn_unless_cancelled():
    class Refuser:
        def open(self, head, reply):
            return refuse(reply, Status(Code.NOT_FOUND))

    cancelled, refused = Caller(Refuser(), b"x"), Caller(Refuser(), b"x")
    cancelled.cancel()
    assert await refused.finished() == Status(Code.NOT_FOUND)
    assert cancelled.status is None


@pytest.mark.parametrize(
    ("messages", "code", "expected"),
    [
        ([b"a"], Code.OK, (Code.OK, b"a")),
        ([b"a"], Code.ABORTED, (Code.ABORTED, b"")),
        ([], Code.OK, (Code.INTERNAL, b"")),
        ([b"a", b"b"], Code.OK, (Code.INTERNAL, b"")),
    ],
)
async def test_a_unary_call_takes_exactly_one_message(messages, code, expected):
    service = Service()
    calling = asyncio.create_task(call_unary(service, Head(METHOD), b"question"))
    call = await service.call()
    assert (call.messages, call.ended) == ([b"question"], True)
    call.reply.headers((("h", "v"),))
    for message in messages:
        call.reply.send(message)
    call.reply.finish(Status(code))
    answer = await calling
    assert (answer.status.code, answer.message) == expected
    assert answer.headers == (("h", "v"),)


async def test_a_unary_call_is_cancelled_with_its_task_or_at_its_deadline():
    service = Service()
    calling = asyncio.create_task(call_unary(service, Head(METHOD), b""))
    await settle()
    calling.cancel()
    answer = await call_unary(service, Head(METHOD, (), monotonic() + 0.01), b"")
    assert answer == Answer(Status(Code.DEADLINE_EXCEEDED, "the deadline passed"))
    assert [call.cancelled for call in service.calls] == [True, True]


@pytest.mark.parametrize("text", ["host:1", "[::1]:0", "unix:/a:b", "unix:relative"])
def test_addresses_read_back_as_written(text):
    assert str(Address.parse(text)) == text


@pytest.mark.parametrize("text", ["", "host", ":1", "host:", "host:65536", "::1:80", "unix:"])
def test_bad_addresses_are_refused(text):
    with pytest.raises(MeshError, match="is not an address"):
        Address.parse(text)
