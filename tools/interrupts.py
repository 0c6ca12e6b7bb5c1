"""Sends real signals into jplace's calls at seeded random moments, and checks what is left.

After each, and with its traceback kept as a notebook keeps it, another thread makes the same call
and checks values and counts. In the end no thread, array or reserved byte may be left over.

    python -m tools.interrupts --signals=5000
"""

import argparse
import contextlib
import faulthandler
import gc
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

import jplace
from tools.interrupted_calls import SUBJECTS, TIMEOUT, Subject, filled, is_interrupt

_TIMED_CALLS = 5


def interrupt(call: Callable[[], object], after: float) -> BaseException | None:
    """Repeats `call` until a signal comes. None if it came in a finalizer, which drops it."""
    armed = [True]

    def handler(*_: object) -> None:
        armed.clear()
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, after)
        while armed:
            call()
    except BaseException as error:
        if armed or not is_interrupt(error):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise
        return error
    return None


@contextlib.contextmanager
def quiet_about_dropped_interrupts() -> Iterator[None]:
    """Any other error in a finalizer is a fault."""
    others: list[str] = []

    def hook(failure: Any) -> None:
        if failure.exc_type is not KeyboardInterrupt:
            others.append(f"{failure.exc_value!r} in {failure.object!r}")

    before, sys.unraisablehook = sys.unraisablehook, hook
    try:
        yield
    finally:
        sys.unraisablehook = before
    if others:
        raise AssertionError(f"A finalizer failed: {others[0]}")


def join(thread: threading.Thread, timeout: float) -> None:
    """An interrupted call may have left it still starting, when `Thread.join` raises."""
    deadline = time.monotonic() + timeout
    while not thread.is_alive() and thread in threading.enumerate() and time.monotonic() < deadline:
        time.sleep(0.001)
    thread.join(timeout)


def leftovers() -> dict[str, int]:
    """Threads and live arrays, once all that is over has had time to go."""
    jplace.DeviceContextPool.instance().shutdown()
    gc.collect()
    for thread in threading.enumerate():
        if thread.name.startswith("jplace"):
            join(thread, TIMEOUT)
    gc.collect()
    threads = sum(thread.name.startswith("jplace") for thread in threading.enumerate())
    arrays = {id(array) for backend in (None, "cpu") for array in jax.live_arrays(backend)}
    return {"threads": threads, "live arrays": len(arrays)}


def require_all_room() -> None:
    """A reservation that was left behind would take some."""
    for place in ("gpu:0", "cpu:1"):
        jplace.synchronize(place)
        stats = jplace.memory_stats(place)
        held = stats.in_use_bytes if stats.source == "allocator" else 0
        with jplace.memory_limit(place, held + 1024):
            jplace.copy(filled(0, 256), place)


def _duration(subject: Subject) -> float:
    subject.check()
    began = time.perf_counter()
    for _ in range(_TIMED_CALLS):
        subject.call()
    return (time.perf_counter() - began) / _TIMED_CALLS


def run(name: str, signals: int, rng: random.Random) -> int:
    """Gives how many of the signals Python dropped."""
    dropped, settings = 0, jax.config.values
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as other:
        subject = SUBJECTS[name](stack)
        duration = _duration(subject)
        for n in range(signals):
            faulthandler.dump_traceback_later(TIMEOUT, exit=True)  # A hang fails, with stacks.
            error = interrupt(subject.call, rng.uniform(1e-5, 1.5 * duration))
            dropped += error is None
            try:
                if jax.config.values != settings:
                    raise AssertionError("JAX's settings have changed.")
                other.submit(subject.check).result()
            except BaseException as fault:
                fault.add_note(f"After signal {n} in {name}.")
                raise fault from error
    return dropped


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.interrupts", description=__doc__)
    parser.add_argument("calls", nargs="*", help=f"any of {', '.join(SUBJECTS)}; all by default")
    parser.add_argument("--signals", type=int, default=5000, help="for each call")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpu", action="store_true", help="use XLA's GPU client, not virtual GPUs")
    options = parser.parse_args()
    if unknown := set(options.calls) - SUBJECTS.keys():
        parser.error(f"{min(unknown)!r} is none of {', '.join(SUBJECTS)}")
    jplace.configure(cpu_devices=2, virtual_gpus=0 if options.gpu else 1, preallocate=False)
    for name in options.calls or SUBJECTS:
        rng = random.Random(f"{name} {options.seed}")
        run(name, 0, rng)  # Compiled programs stay, so they are made before the baseline.
        before = leftovers()
        with quiet_about_dropped_interrupts():
            dropped = run(name, options.signals, rng)
            after = leftovers()
        if after != before:
            raise SystemExit(f"{name} leaked: {before} before, {after} after.")
        require_all_room()
        print(f"{name}: works after {options.signals} signals; {dropped} came in finalizers")
        sys.stdout.flush()
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
