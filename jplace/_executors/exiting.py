"""The end of the process. A thread that is inside JAX as the interpreter goes down crashes it."""

import atexit
import contextlib
import ctypes
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable

import psutil

from jplace._backend import devices
from jplace._backend.jax import buffers
from jplace._base.lifetime import threads
from jplace._base.lifetime.threads import Worker, WorkerOwner

_GRACE_S = 5.0  # How long an exit waits for a running job that was told to stop.
_QUIET_S = 0.25
_QUIET_SHARE = 0.05  # Of one core. Less than that is no computation.
_BEFORE_QUEUES_CLOSE = 100

after_work: list[Callable[[], None]] = []  # What reports the errors that nobody has seen.
_raised_at: dict[int, float] = {}  # By thread.


class ExitingError(SystemExit):
    """Raised in a job that outlasts the exit's grace period, as soon as it is back in Python."""

    def __init__(self) -> None:
        super().__init__("The process is exiting.")
        _raised_at.setdefault(threading.get_ident(), time.monotonic())


class _NeverRaisedError(SystemExit):
    """For a job that catches every error: constructing this one blocks the job's thread forever."""

    def __init__(self) -> None:
        for worker in filter(Worker.is_current, threads.running.copy()):
            del threads.running[worker]
        threading.Event().wait()


class _OwnError(BaseException):
    """What `_raise_in` raises in its caller."""


def _owners() -> list[WorkerOwner]:
    return list(dict.fromkeys(threads.running.copy().values()))


def _say(text: str, waited_for: Iterable[WorkerOwner]) -> None:
    with contextlib.suppress(OSError, ValueError):  # Nobody is listening.
        print(text.format(", ".join(each.name for each in waited_for)), file=sys.stderr)


def _finish_queued_work() -> None:
    began, told, settled = time.monotonic(), False, None
    while owners := _owners():
        busy = [owner for owner in owners if owner.has_work()]
        # A job can hand work to a lane that was just found idle, so check twice in a row.
        progress = None if busy else [owner.finished for owner in owners]
        if progress is not None and progress == settled:
            return
        settled = progress
        if busy and not told and time.monotonic() - began > _GRACE_S:
            told = True
            _say("jplace: exit waits for {}. Ctrl-C drops it.", busy)
        time.sleep(0.002)


def _stop_workers(patience: float) -> bool:
    """Cancels all work, and returns whether every worker ended within `patience` seconds."""
    deadline, stopped = time.monotonic() + patience, set[WorkerOwner]()
    while (workers := threads.running.copy()) or threads.helpers:
        for owner in set(workers.values()) - stopped:  # A job can start further lanes.
            stopped.add(owner)
            owner.stop(cancel=True)
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    for thread in threading.enumerate():  # A thread's last step frees its JAX thread-local state.
        if thread.name.startswith(threads.PREFIX) and thread.is_alive():
            thread.join(_QUIET_S)
    return True


def _raise_in(ident: int, error: type[BaseException]) -> None:
    """Raises `error` asynchronously in the thread `ident`.

    Until some thread receives such an error, Python 3.11 spins at each call that a debugger or
    coverage traces, and a blocked thread never receives its own. So the caller receives one too.
    """
    idents = map(ctypes.c_ulong, (ident, threading.get_ident()))
    errors = map(ctypes.py_object, (error, _OwnError))
    with contextlib.suppress(_OwnError):  # One call, so that no traced one comes between the two.
        list(map(ctypes.pythonapi.PyThreadState_SetAsyncExc, idents, errors))


def _get_workers_out_of_jax() -> None:
    """Raises `ExitingError` in each worker, and waits until none can be inside JAX.

    A worker that is blocked outside JAX is harmless: the pending error keeps it from re-entering.
    """
    began, told, asked = time.monotonic(), False, set()
    while True:
        idents = [each.ident for w in threads.running.copy() if (each := w.thread) and each.ident]
        for ident in idents:
            if ident not in asked:
                asked.add(ident)
                _raise_in(ident, ExitingError)
            elif ident in _raised_at and time.monotonic() > _raised_at[ident] + _GRACE_S:
                del _raised_at[ident]
                _raise_in(ident, _NeverRaisedError)
        before = _processor_time()
        if _stop_workers(_QUIET_S):
            return
        is_computing = _processor_time() - before > _QUIET_SHARE * _QUIET_S
        if not (is_computing or any(map(_may_enter_jax, idents)) or buffers.has_pending()):
            return
        if not told and time.monotonic() - began > 4 * _QUIET_S:
            told = True
            _say("jplace: exit waits for {} to leave JAX. Ctrl-C ends the process.", _owners())


def _may_enter_jax(ident: int) -> bool:
    """Whether the thread has caught its `ExitingError`, or has a JAX function on its stack."""
    if (frame := sys._current_frames().get(ident)) is None:
        return False
    if ident in _raised_at:
        return True
    modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
    return any(name.partition(".")[0] in ("jax", "jaxlib") for name in modules)


def _processor_time() -> float:
    """CPU time of the workers and XLA's threads: no frame or array shows a running program."""
    ours = {worker.thread for worker in threads.running.copy()}
    others = {thread.native_id for thread in threading.enumerate() if thread not in ours}
    found = psutil.Process().threads()
    return float(sum(each.user_time + each.system_time for each in found if each.id not in others))


def _report() -> None:
    for report in after_work:
        report()


@atexit.register  # After JAX's own handlers, so it runs before them.
def _at_exit() -> None:
    """A normal exit finishes the work that can run; one on an uncaught error drops it."""
    if devices.forked():
        return
    if not hasattr(sys, "last_value") or hasattr(sys, "ps1"):
        with contextlib.suppress(KeyboardInterrupt):
            _finish_queued_work()
    with contextlib.suppress(KeyboardInterrupt):
        _stop_workers(_GRACE_S)
    try:
        if not _stop_workers(0):
            _get_workers_out_of_jax()
        _report()
    except KeyboardInterrupt:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(128 + signal.SIGINT)


def _in_worker_process() -> None:
    """Exit handling for a process forked by `multiprocessing`, which skips `atexit` handlers."""
    if multiprocessing.parent_process() is None or devices.forked():
        return
    with contextlib.suppress(KeyboardInterrupt):
        _finish_queued_work()
    _report()
    me = threading.current_thread()
    if others := [each for each in threading.enumerate() if not each.daemon and each is not me]:
        with contextlib.suppress(RuntimeError):  # No thread starts during exit.
            threading.Thread(target=_after_threads, args=(others,)).start()


def _after_threads(others: list[threading.Thread]) -> None:
    """The process also waits for these non-daemon threads, which may queue more work."""
    for thread in others:
        thread.join()
    _finish_queued_work()
    _report()


def _register(_: object = None) -> None:
    multiprocessing.util.Finalize(None, _in_worker_process, exitpriority=_BEFORE_QUEUES_CLOSE)


_register()
multiprocessing.util.register_after_fork(_register, _register)  # A fork clears the finalizers.
