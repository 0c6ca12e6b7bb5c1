"""A lock that can be waited on, and state that is repaired after an interrupt."""

import _thread
import functools
import math
import queue
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jplace._base.errors import JplaceError

_RECHECK_S = 0.25  # Waiters poll: an interrupt can come between a change and its notification.
_Method = TypeVar("_Method", bound=Callable[..., Any])
Predicate = Callable[[], object]


class Monitor(_thread.RLock):  # type: ignore[misc]
    """Replaces `threading.Condition`, whose `with` is Python code that an interrupt leaves locked.

    Reentrant, since dropping a value can run a finalizer that calls back.
    """

    # RLock's private methods, which `threading.Condition` uses too.
    _acquire_restore: Callable[[Any], None]
    _release_save: Callable[[], Any]
    _is_owned: Callable[[], bool]

    def __init__(self) -> None:
        self.sleepers: dict[queue.SimpleQueue[None], Predicate] = {}

    def wait(self, until: Predicate, timeout: float = math.inf) -> None:
        """Gives up the lock until a wake-up. It may return early, so call it in a loop."""
        alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self.sleepers[alarm] = until
            if not until():
                self.call_unlocked(alarm.get, True, max(0, min(timeout, _RECHECK_S)))
        except queue.Empty:
            pass
        finally:
            self.sleepers.pop(alarm, None)

    def wait_for(self, done: Predicate, timeout: float | None = None) -> bool:
        """False if the time ran out first."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not done():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self.wait(done, left)
        return True

    def notify(self) -> None:
        """Wakes the sleepers whose condition holds. The caller has the lock."""
        for alarm, until in self.sleepers.copy().items():
            if until():
                self.sleepers.pop(alarm, None)
                alarm.put(None)

    def notify_all(self) -> None:
        """Needs no lock, so a finalizer may call it."""
        for alarm in self.sleepers.copy():
            alarm.put(None)

    def call_unlocked(self, fn: Callable[..., object], *args: Any) -> None:
        saved: list[Any] = []
        try:
            saved.extend(map(Monitor._release_save, [self]))  # type: ignore[arg-type]  # One step.
            fn(*args)
        finally:
            if saved:
                self._acquire_restore(saved[0])

    def call_if_free(self, fn: Callable[[], object]) -> None:
        """Calls `fn` under the lock if no thread holds it, this one included.

        For finalizers, which must not wait, nor re-enter a change that they have interrupted.
        """
        taken: list[bool] = []
        try:
            if not self._is_owned():
                taken.extend(filter(None, map(self.acquire, [False])))  # One step.
            if taken:
                fn()
        finally:
            if taken:
                self.release()


class Event:
    """`threading.Event`, on a `Monitor`."""

    def __init__(self) -> None:
        self.is_set = False
        self._monitor = Monitor()

    def set(self, *_: object) -> None:
        self.is_set = True
        self._monitor.notify_all()

    def wait(self, timeout: float | None = None) -> bool:
        with self._monitor:
            return self._monitor.wait_for(lambda: self.is_set, timeout)


class Repairable:
    """State that only `@change` methods modify. `_repair` recomputes the derived part of it."""

    def __init__(self, lock: Monitor) -> None:
        self.lock = lock
        self._needs_repair = False

    def _repair(self) -> None:
        raise NotImplementedError

    def repair_if_needed(self) -> None:
        """The caller has the lock."""
        if self._needs_repair:
            self._repair()
            self._needs_repair = False
            self.lock.notify_all()


def change(method: _Method) -> _Method:
    """Runs a `Repairable`'s method under its lock, and repairs what it leaves half done.

    The method may raise a `JplaceError` only where the state is consistent: no repair follows one.
    """

    @functools.wraps(method)
    def changed(self: Repairable, *args: Any) -> Any:
        with self.lock:
            try:
                if self._needs_repair:  # A second interrupt has cut the last repair short.
                    self.repair_if_needed()
                return method(self, *args)
            except JplaceError:
                raise
            except BaseException:
                self._needs_repair = True
                self.repair_if_needed()
                raise

    return cast(_Method, changed)
