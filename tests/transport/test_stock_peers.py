"""Both kinds between stock clients and a stock server, as management calls are served."""

import asyncio
import json
import random
from contextlib import asynccontextmanager

import grpc
import pytest
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from mesh.errors import Code
from mesh.transport import Fault, Head, ServerTls, Status, call_unary
from tests.support import tool, until
from tests.support.http2 import framed
from tests.support.pki import Authority
from tests.support.transport import METHOD, Caller, Echoed, Network, Service

GRPC_HEADERS = ["-H", "content-type: application/grpc", "-H", "te: trailers"]


@pytest.fixture(params=["relay", "grpcio"])
async def net(request):
    async with Network(request.param, request.param) as network:
        yield network


@asynccontextmanager
async def stock_server(path, **options):
    async def echo(request, context):
        await context.send_initial_metadata([("seen", dict(context.invocation_metadata())["k"])])
        context.set_trailing_metadata([("raw-bin", b"\0\xff")])
        return request

    async def fail(request, context):
        await context.abort(grpc.StatusCode.NOT_FOUND, "no «iris» ")

    async def count(request, context):
        for number in range(int(request)):
            yield b"%d" % number

    server = grpc.aio.server(**options)
    methods = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo),
        "Fail": grpc.unary_unary_rpc_method_handler(fail),
        "Count": grpc.unary_stream_rpc_method_handler(count),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    reflection.enable_server_reflection([health.SERVICE_NAME], server)
    server.add_insecure_port(f"unix:{path}/s")
    await server.start()
    try:
        yield f"unix:{path}/s"
    finally:
        await server.stop(None)


async def run(*command):
    process = await asyncio.create_subprocess_exec(*map(str, command), stdout=-1, stderr=-1)
    out, errors = await process.communicate()
    assert process.returncode == 0, errors
    return out


@pytest.mark.parametrize("compression", grpc.Compression)
async def test_grpcio_on_both_sides(net, compression, tmp_path):
    async with stock_server(tmp_path, compression=compression) as address:
        listener = await net.listen(net.connect(address))
        async with grpc.aio.insecure_channel(listener.address, compression=compression) as channel:
            for n, message in enumerate([b"", b"a" * 2**21, random.Random(0).randbytes(2**21)]):
                metadata = [("k", f"v{n}")]
                call = channel.unary_unary("/test/Echo")(message, metadata=metadata, timeout=60 + n)
                assert await call == message
                assert list(await call.initial_metadata()) == [("seen", f"v{n}")]
                assert list(await call.trailing_metadata()) == [("raw-bin", b"\0\xff")]
            numbers = [int(each) async for each in channel.unary_stream("/test/Count")(b"200")]
            assert numbers == list(range(200))
            failed = channel.unary_unary("/test/Fail")(b"")
            assert await failed.code() == grpc.StatusCode.NOT_FOUND
            assert await failed.details() == "no «iris» "
            absent = channel.unary_unary("/test/Absent")(b"")
            assert await absent.code() == grpc.StatusCode.UNIMPLEMENTED


async def test_calls_wait_for_room_on_a_stock_server_with_a_stream_limit(relay, tmp_path):
    async with stock_server(tmp_path, options=[("grpc.max_concurrent_streams", 2)]) as address:
        channel, head = relay.connect(address), Head("/test/Echo", (("k", "v"),))
        answers = await asyncio.gather(*(call_unary(channel, head, b"x") for _ in range(200)))
    # grpcio frees a stream's place a moment after it ends the stream, so it may refuse a few.
    assert all(each.message == b"x" or each.status.fault == Fault.UNSENT for each in answers)
    assert sum(each.message == b"x" for each in answers) > 100


async def test_a_stock_server_that_stops_breaks_its_calls(net, tmp_path):
    async with stock_server(tmp_path) as address:
        watch = Caller(net.connect(address), b"", head=Head("/grpc.health.v1.Health/Watch"))
        await until(lambda: watch.messages)
    assert (await watch.finished()).fault


@pytest.mark.parametrize("letter", ["x", "模", "%"])
async def test_a_long_status_message_is_cut_to_what_grpcio_accepts(net, letter):
    service = Service()
    async with grpc.aio.insecure_channel((await net.listen(service)).address) as channel:
        call = channel.unary_unary(METHOD)(b"")
        (await service.call()).reply.finish(Status(Code.INTERNAL, letter * 100_000))
        assert await call.code() == grpc.StatusCode.INTERNAL
        assert (await call.details()).endswith(letter * 400 + "...")


async def test_nghttp_with_padding_continuation_and_small_windows(relay, tmp_path):
    body = framed(random.Random(0).randbytes(600_000))
    (tmp_path / "body").write_bytes(body)
    url = f"http://{(await relay.listen(Service(Echoed))).address}{METHOD}"
    odd = ["--padding=200", "--continuation", "-w", 12, "-W", 16, "--header-table-size=0"]
    assert await run("nghttp", *odd, *GRPC_HEADERS, "-d", tmp_path / "body", url) == body


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_h2load_through_a_hop(relay, scheme, tmp_path):
    (tmp_path / "body").write_bytes(framed(bytes(95)))
    tls = ServerTls(*Authority(tmp_path).issue("server")) if scheme == "https" else None
    listener = await relay.listen(await relay.channel_to(Service(Echoed)), tls=tls)
    load = ["-n", 2000, "-c", 4, "-m", 32, "-d", tmp_path / "body", *GRPC_HEADERS]
    report = await run("h2load", *load, f"{scheme}://{listener.address}{METHOD}")
    assert b"2000 succeeded" in report and b"(200000) data" in report


@pytest.mark.slow
async def test_grpcurl_reflects_and_calls_over_mutual_tls(net, tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue("both")
    async with stock_server(tmp_path) as address:
        listener = await net.listen(net.connect(address), tls=ServerTls(cert, key, authority.ca))
        grpcurl = [tool("conda/bin/grpcurl"), "-cacert", authority.ca, "-cert", cert, "-key", key]
        assert await run(*grpcurl, listener.address, "list") == b"grpc.health.v1.Health\n"
        answer = await run(*grpcurl, listener.address, "grpc.health.v1.Health/Check")
        assert json.loads(answer) == {"status": "SERVING"}
