"""Keeps a link to a working etcd member, and sends calls over it.

One task dials every endpoint, keeps the first link that serves a linearizable read, and repeats
that read as a heartbeat (etcd hangs up on clients whose HTTP/2 pings are this frequent). Whoever
sees the link fail drops it, and the search starts again. So calls go only to a member that has
just shown it has a quorum, and a call that is still waiting for one has surely not been sent.
"""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Coroutine
from typing import Any

import grpc
import structlog
from aetcd import rpc

from mesh.errors import MeshError
from mesh.store.etcd_link import Link, read_secrets
from mesh.store.location import Credentials, EtcdLocation
from mesh.store.protocol import Compacted, LeaseExpired, Rejected, Unavailable

log = structlog.get_logger()

CALL_TIMEOUT_S = 3.0
_MEMBER_TIMEOUT_S = 1.5  # leaves a read the time to try another member
_MIN_TIMEOUT_S = 0.5  # a healthy link must not be blamed for a call that had no time left
_DIAL_TIMEOUT_S = 2.0
_HEARTBEAT_S = 1.0
_REDIAL_S = 0.25
_RELOGIN_S = 2.0  # checking a password costs etcd a bcrypt

# etcd's clients tell its errors apart by their text, which it keeps stable.
_VERDICTS: dict[str, type[Compacted | LeaseExpired | Rejected]] = {
    "required revision has been compacted": Compacted,
    "required revision is a future revision": Compacted,
    "requested lease not found": LeaseExpired,
    "too many operations in txn request": Rejected,
    "duplicate key given in txn request": Rejected,
    "request is too large": Rejected,
    "received message larger than max": Rejected,
    "too large lease TTL": Rejected,
}
# Another link may do better, and a write that failed like this was surely not applied.
_NOT_APPLIED = (
    "failed to connect to all addresses",
    "etcdserver: no leader",
    "invalid auth token",
    "user name is empty",
    "revision of auth store is old",
    "revision in header is old",
)
# The link is fine, and trying again at once would not help.
_REFUSALS = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.RESOURCE_EXHAUSTED)


class Client:
    def __init__(self, location: EtcdLocation, credentials: Credentials) -> None:
        self.incarnation = 0  # goes up whenever the store turns out to have been replaced
        self._location = location
        self._credentials = credentials
        self._cluster_id = 0
        self._revision = 0  # the highest that this incarnation has shown us
        self._link: Link | None = None
        self._settled = asyncio.Event()  # there is a link, or there will never be one
        self._closed = False
        self._problems = dict.fromkeys(location.endpoints, "no answer")
        self._tasks: set[asyncio.Task[None]] = set()
        self._links: set[Link] = set()
        self._spawn(self._stay_connected())

    async def call(self, request: Any, *, repeatable: bool = True) -> Any:
        """Sends `request`, again if need be, unless a second arrival could do harm."""
        deadline = time.monotonic() + CALL_TIMEOUT_S
        while time.monotonic() < deadline:
            link = self._usable_link() or await self._wait_for_link(deadline - time.monotonic())
            timeout_s = max(deadline - time.monotonic(), _MIN_TIMEOUT_S)
            if repeatable and len(self._location.endpoints) > 1:
                timeout_s = min(timeout_s, _MEMBER_TIMEOUT_S)
            try:
                reply = await link.send(request, timeout_s)
            except grpc.aio.AioRpcError as error:
                problem = _describe(error)
                for text, verdict in _VERDICTS.items():
                    if text in problem:
                        raise verdict(f"etcd answered: {text}") from None
                if error.code() in _REFUSALS:
                    raise Unavailable(f"etcd at {link.endpoint} refused: {problem}") from None
            except asyncio.CancelledError:
                if not _ended_by_us(link):
                    raise
                problem = "the connection was closed"
            else:
                if not link.dropped.done():
                    self._revision = max(self._revision, reply.header.revision)
                return reply
            self._drop(link, problem)
            if not repeatable and not any(text in problem for text in _NOT_APPLIED):
                raise Unavailable(
                    f"etcd at {link.endpoint} did not confirm a write, which may have landed:"
                    f" {problem}"
                )
        raise self._unavailable()

    async def watch(self, request: Any, incarnation: int) -> AsyncGenerator[Any, None]:
        """The replies to a watch, until its link fails or the store is not `incarnation`."""
        link = self._usable_link() or await self._wait_for_link(None)
        if self.incarnation != incarnation:
            return
        stream = link.send(rpc.WatchRequest(create_request=request))

        def cancel(_: object) -> None:
            stream.cancel()

        link.dropped.add_done_callback(cancel)
        try:
            while (reply := await stream.read()) is not grpc.aio.EOF:
                if reply.canceled and not reply.compact_revision:
                    # This is how an expired token shows.
                    self._drop(link, f"a watch was refused: {reply.cancel_reason}")
                    await asyncio.sleep(_REDIAL_S)
                    return
                self._revision = max(self._revision, reply.header.revision)
                yield reply
                if link.dropped.done():
                    return
            self._drop(link, "a watch was ended")
        except grpc.aio.AioRpcError as error:
            self._drop(link, _describe(error))
        except asyncio.CancelledError:
            if not _ended_by_us(link):
                raise
        finally:
            link.dropped.remove_done_callback(cancel)
            stream.cancel()

    def check_open(self) -> None:
        if self._closed:
            raise Unavailable("the store is closed")

    async def close(self) -> None:
        self._closed = True
        self._link = None
        self._settled.set()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for link in list(self._links):
            await self._hang_up(link)

    def _usable_link(self) -> Link | None:
        if self._link and not self._link.connected():
            self._drop(self._link, "the connection was lost")
        return self._link

    async def _wait_for_link(self, timeout_s: float | None) -> Link:
        try:
            async with asyncio.timeout(timeout_s):
                while not (link := self._usable_link()):
                    self.check_open()
                    await self._settled.wait()
        except TimeoutError:
            raise self._unavailable() from None
        return link

    def _unavailable(self) -> Unavailable:
        problems = "; ".join(f"{at}: {problem}" for at, problem in self._problems.items())
        return Unavailable(f"etcd is unavailable ({problems})")

    def _drop(self, link: Link, problem: str) -> None:
        if link is not self._link:
            return
        log.warning("lost the connection to etcd", endpoint=link.endpoint, problem=problem)
        self._problems[link.endpoint] = problem
        self._link = None
        self._settled.clear()
        link.dropped.set_result(None)
        # Writes in flight may yet get their answers.
        self._spawn(self._hang_up(link, after_s=CALL_TIMEOUT_S))

    async def _hang_up(self, link: Link, after_s: float = 0) -> None:
        await asyncio.sleep(after_s)
        if not link.dropped.done():
            link.dropped.set_result(None)
        await link.channel.close(None)
        self._links.discard(link)

    async def _stay_connected(self) -> None:
        link = await self._search()
        while True:
            self._link = link
            self._settled.set()
            while True:
                await asyncio.wait([link.dropped], timeout=_HEARTBEAT_S)
                if link.dropped.done():
                    break
                try:
                    await self._probe(link, _MEMBER_TIMEOUT_S)
                except grpc.aio.AioRpcError as error:
                    self._drop(link, _describe(error))
            await asyncio.sleep(random.uniform(0, 0.05))  # a fleet should not redial in step
            link = await self._search()
            log.info("reconnected to etcd", endpoint=link.endpoint)

    async def _search(self) -> Link:
        found: asyncio.Future[Link] = asyncio.get_running_loop().create_future()
        endpoints = self._location.endpoints
        dials = [self._spawn(self._dial(endpoint, found)) for endpoint in endpoints]
        try:
            return await found
        finally:
            for dial in dials:
                dial.cancel()

    async def _dial(self, endpoint: str, found: asyncio.Future[Link]) -> None:
        while not found.done():
            link = None
            try:
                tls, password = await asyncio.to_thread(
                    read_secrets, self._credentials, self._location.tls
                )
                link = Link(endpoint, tls)
                self._links.add(link)
                if self._credentials.user:
                    await link.log_in(self._credentials.user, password, _DIAL_TIMEOUT_S)
                await self._probe(link, _DIAL_TIMEOUT_S)
                if not found.done():
                    found.set_result(link)
                    link = None
                return
            except grpc.aio.AioRpcError as error:
                self._problems[endpoint] = _describe(error)
                refused = error.code() in (grpc.StatusCode.INVALID_ARGUMENT, *_REFUSALS)
            except MeshError as error:  # such as files caught halfway through a rotation
                self._problems[endpoint] = error.message
                refused = False
            finally:
                if link and not self._closed:
                    self._spawn(self._hang_up(link))
            await asyncio.sleep(_RELOGIN_S if refused else _REDIAL_S)

    async def _probe(self, link: Link, timeout_s: float) -> None:
        """A linearizable read, which cannot show the same store at an earlier revision."""
        floor, incarnation = self._revision, self.incarnation
        request = rpc.RangeRequest(key=self._location.root.encode(), count_only=True)
        header = (await link.send(request, timeout_s)).header
        if incarnation != self.incarnation:
            return
        if header.revision < floor or self._cluster_id not in (0, header.cluster_id):
            log.warning("etcd was replaced", old_revision=floor, revision=header.revision)
            self.incarnation += 1
            self._revision = 0
            self._drop(link, "the store was replaced")
        self._cluster_id = header.cluster_id
        self._revision = max(self._revision, header.revision)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _describe(error: grpc.aio.AioRpcError) -> str:
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return "no answer in time"
    return error.details() or error.code().name


def _ended_by_us(link: Link) -> bool:
    """grpc raises CancelledError for a cancelled call, just as for a cancelled task."""
    task = asyncio.current_task()
    return link.dropped.done() and task is not None and not task.cancelling()
