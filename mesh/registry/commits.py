"""Group commit: drafts that arrive while a transaction is in flight go out together as the next.

A lone draft waits for nothing. If a group fails, each member is sent alone to learn its own fate.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from mesh.core.draft import Draft
from mesh.registry.tasks import Errands
from mesh.store import Outcome, Unavailable

_Waiting = tuple[Draft, asyncio.Future[Outcome]]


class Commits:
    def __init__(self, send: Callable[[Draft], Awaitable[Outcome]]) -> None:
        self.errands = Errands()
        self._send = send
        self._waiting: deque[_Waiting] = deque()
        self._busy = False

    def add(self, draft: Draft) -> Awaitable[Outcome]:
        outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._waiting.append((draft, outcome))
        if not self._busy:
            self._busy = True
            self.errands.start(self._run())
        return outcome

    async def _run(self) -> None:
        try:
            while self._waiting:
                await self._commit(*self._next_group())
        finally:
            self._busy = False

    def _next_group(self) -> tuple[Draft, list[_Waiting]]:
        first, _ = waiting = self._waiting.popleft()
        joint, group = Draft(first.view, first.now), [waiting]
        joint.absorb(first)
        while self._waiting and joint.absorb(self._waiting[0][0]):
            group.append(self._waiting.popleft())
        return joint, group

    async def _commit(self, joint: Draft, group: list[_Waiting]) -> None:
        result: Outcome | Exception
        try:
            result = await self._send(joint)
        except Exception as error:
            result = error
        if isinstance(result, Unavailable):
            # Those behind would each wait out the same outage in turn.
            group += self._waiting
            self._waiting.clear()
        elif len(group) > 1 and (isinstance(result, Exception) or not result.succeeded):
            await asyncio.gather(*(self._commit(each[0], [each]) for each in group))
            return
        for _, outcome in group:
            if outcome.done():
                continue  # its caller gave up
            if isinstance(result, Exception):
                outcome.set_exception(result)
            else:
                outcome.set_result(result)
