"""Steady callers, for showing that something failed no request."""

import threading
from collections import Counter

from tests.support import wait_for


class Traffic:
    """Calls `call()` from several threads for as long as the block runs.

    `answers` counts what it returns, and `failures` holds what it raised. A block that ends
    normally makes some more calls, and then, if `strict`, asserts that none ever failed.
    """

    def __init__(self, call, callers=2, pause_s=0.005, strict=True):
        self.answers, self.failures = Counter(), []
        self._call, self._pause_s, self._strict = call, pause_s, strict
        self._stop, self._lock = threading.Event(), threading.Lock()
        self._threads = [threading.Thread(target=self._run) for _ in range(callers)]

    @property
    def count(self):
        with self._lock:
            return self.answers.total() + len(self.failures)

    def flows(self, calls=20):
        """Waits for that many more calls to end."""
        goal = self.count + calls
        wait_for(lambda: self.count >= goal)

    def _run(self):
        while not self._stop.wait(self._pause_s):
            try:
                answer = self._call()
            except Exception as error:
                self.failures.append(error)
            else:
                with self._lock:
                    self.answers[answer] += 1

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.flows()
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.flows()
        finally:
            self._stop.set()
            for thread in self._threads:
                thread.join()
        if self._strict and kind is None:
            assert not self.failures, f"{len(self.failures)} failed: {self.failures[0]}"


def answering_pid(server, name, **options):
    """A call for `Traffic` that tells which scripted model server answered."""
    return lambda: server.infer(name, **options).parameters["pid"].int64_param
