"""jplace's threads. An interrupt in `Thread.start` can block the new thread for good, and one in
`Thread.join` marks a running thread as ended.

They are daemons, which the exit handler stops: any other thread would keep an idle program alive.
"""

import _thread
import contextlib
import importlib
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from jplace._base.lifetime.monitor import Event

_T = TypeVar("_T")
PREFIX = "jplace "
_PATIENCE_S = 10.0


class WorkerOwner(Protocol):
    """What the exit handler needs from an object that owns workers."""

    name: str
    finished: int  # Grows with each job.

    def has_work(self) -> bool:
        """Whether a normal exit should wait for it."""

    def stop(self, *, cancel: bool) -> None: ...


running: dict["Worker", WorkerOwner] = {}
helpers: set[int] = set()  # Other threads that may be inside JAX, and end by themselves.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=running.clear)
    os.register_at_fork(after_in_child=helpers.clear)


def call_on_new_thread(fn: Callable[[], _T], otherwise: Callable[[], _T] | None = None) -> _T:
    """Calls `fn` on a new thread, out of reach of Ctrl-C. It finishes even if the wait does not.

    After `_PATIENCE_S`, `otherwise` supplies the result: a finalizer on the new thread may be
    waiting for a lock that this thread holds.
    """
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def call() -> None:
        try:
            outcomes.put((fn(), None))
        except BaseException as error:
            outcomes.put((None, error))

    _thread.start_new_thread(call, ())
    try:
        result, error = outcomes.get(timeout=None if otherwise is None else _PATIENCE_S)
    except queue.Empty:
        assert otherwise is not None
        return otherwise()
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


def may_be_interrupted() -> bool:
    return threading.get_ident() == threading.main_thread().ident


_imported: set[str] = set()


def import_off_main_thread(*names: str) -> None:
    """Call it before a lazy import. Ctrl-C inside an import can leave Python's import lock held,
    which would hang every other thread at its next import."""

    def load() -> None:
        for name in names:
            importlib.import_module(name)
        _imported.update(names)

    if may_be_interrupted() and not _imported.issuperset(names):
        with contextlib.suppress(RuntimeError):  # No thread starts during exit.
            call_on_new_thread(load, load)


class Worker:
    def __init__(self, name: str) -> None:
        self.name = PREFIX + name
        self.thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._ended = Event()

    def start(self, owner: WorkerOwner, work: Callable[[], None]) -> None:
        """Safe to repeat."""

        def start() -> None:
            with self._starting:
                if self.thread is None:
                    self._start(owner, work)

        if self.thread is not None:
            return
        if may_be_interrupted():
            # If the wait times out, the thread starts later.
            call_on_new_thread(start, lambda: None)
        else:
            start()

    def _start(self, owner: WorkerOwner, work: Callable[[], None]) -> None:
        running[self] = owner
        self.thread = threading.Thread(None, self._run, self.name, (work,), daemon=True)
        try:
            self.thread.start()
        except BaseException:
            self.thread = None
            del running[self]
            raise

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            running.pop(self, None)
            self._ended.set()

    def is_current(self) -> bool:
        return self.thread is threading.current_thread()

    def join(self, timeout: float | None = None) -> bool:
        """Waits for the thread to end, unless it is this one, and says whether it has."""
        with self._starting:
            thread = self.thread
        if thread is None:
            return True
        if self.is_current() or not self._ended.wait(timeout):
            return False
        thread.join()
        return True
