"""Fake time, and tasks that are generators: they yield seconds to sleep, or a signal to await."""

import heapq
from collections import deque
from itertools import count

from mesh.store.protocol import Unavailable


class Signal:
    def __init__(self):
        self.waiters = []

    def fire(self):
        waiters, self.waiters = self.waiters, []
        for task, turn in waiters:
            if task.turn == turn:
                task.resume_in(0)


class Task:
    def __init__(self, clock, work, owner):
        self.clock, self.work, self.owner = clock, work, owner
        self.turn = 0  # a wake-up that was meant for an earlier turn is ignored

    def cancel(self):
        self.turn = -1

    def resume_in(self, delay_s):
        clock = self.clock
        heapq.heappush(clock.due, (clock.now + delay_s, next(clock.order), self, self.turn))

    def step(self):
        self.turn += 1
        wait = next(self.work, None)
        if wait is None or self.turn < 0:
            return
        if isinstance(wait, tuple):
            signal, timeout_s = wait
            signal.waiters.append((self, self.turn))
            if timeout_s is not None:
                self.resume_in(timeout_s)
        else:
            self.resume_in(wait)


class Clock:
    def __init__(self):
        self.now = 1000.0
        self.steps = 0
        self.due = []
        self.order = count()
        self.story = deque(maxlen=5000)

    def log(self, who, what):
        self.story.append((self.now, who, what))

    def start(self, work, owner=None, after_s=0):
        """The task ends when its owner is no longer `alive`."""
        task = Task(self, work, owner)
        task.resume_in(after_s)
        return task

    def later(self, delay_s, call, owner=None):
        def work():
            call()
            yield None

        return self.start(work(), owner, delay_s)

    def until(self, signal, condition, timeout_s=None):
        """Returns whether the condition came true in time."""
        deadline = None if timeout_s is None else self.now + timeout_s
        while not condition():
            if deadline is not None and self.now >= deadline - 1e-9:
                return False
            yield signal, deadline and deadline - self.now
        return True

    def run(self, seconds, after_step):
        end = self.now + seconds
        while self.due and self.due[0][0] <= end:
            self.now, _, task, turn = heapq.heappop(self.due)
            if task.turn == turn and (task.owner is None or task.owner.alive):
                self.steps += 1
                task.step()
                after_step()
        self.now = end


class WorkQueue:
    """As `mesh.registry.queue`: repeats merge, and an `add` cancels the key's timer."""

    def __init__(self, clock, owner, handle, delay_s):
        self._clock, self._owner, self._handle, self._delay_s = clock, owner, handle, delay_s
        self._dirty, self._running, self.timers = set(), set(), {}

    @property
    def idle(self):
        return not self._dirty and not self._running

    def add(self, key):
        if key in self.timers:
            self.timers.pop(key)[1].cancel()
        if key not in self._dirty:
            self._dirty.add(key)
            if key not in self._running:
                self._clock.start(self._work(key), self._owner, self._delay_s())

    def add_after(self, key, delay_s):
        if key in self.timers:
            self.timers[key][1].cancel()
        timer = self._clock.later(delay_s, lambda: self.add(key), self._owner)
        self.timers[key] = (self._clock.now + delay_s, timer)

    def _work(self, key):
        self._running.add(key)
        while key in self._dirty:
            self._dirty.remove(key)
            try:
                yield from self._handle(key)
            except Unavailable:
                self.add_after(key, 1)
        self._running.remove(key)
