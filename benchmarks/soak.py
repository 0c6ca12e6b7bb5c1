"""Mixes every part of jplace on eight threads, with injected failures and tight limits.

Every value is checked, and threads, live arrays, caches and resident memory must end where they
began. The seed fixes each thread's choices; how the threads interleave is up to the machine.

    python -m benchmarks.soak --seconds=600
"""

import argparse
import collections
import contextlib
import ctypes
import faulthandler
import gc
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import psutil

import jplace

THREADS, LAYERS, LAYER_SIZE = 8, 12, 100_000
BUDGET = 5 * 4 * LAYER_SIZE
SIZES = (1, 256, 100_000, 300_000)
MOST_GROWTH = 64 << 20
increment = jax.jit(lambda x: x + 1)


class InjectedError(Exception):
    pass


def check(array: Any, value: float) -> None:
    found = jplace.to_numpy(array)
    if not (found == value).all():
        raise AssertionError(f"Expected {value}, found {np.unique(found)[:5]}")


def sometimes_fail(x: Any, fail: bool) -> Any:
    if fail:
        raise InjectedError
    return increment(x)


class Soak:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.places = jplace.places()
        self.devices = [place for place in self.places if place.memory_kind == "device"]
        self.pool = jplace.DeviceContextPool.instance()
        stack.callback(self.pool.shutdown)
        self.engine = stack.enter_context(jplace.create_engine(max_pending=32))
        self.counter = self.engine.new_variable(0)
        self.store = stack.enter_context(jplace.OffloadStore("gpu:0", BUDGET, host_budget="2MiB"))
        self.store.update((n, np.full(LAYER_SIZE, n, np.float32)) for n in range(LAYERS))

    def transfers(self, rng: random.Random, source: np.ndarray, value: float) -> None:
        target = rng.choice([*self.places, jplace.PreferredMemory("gpu")])
        future = jplace.copy_async(source, rng.choice(self.places))
        placed = jplace.put(source, target)
        source[:] = -1
        check(jplace.copy(placed, rng.choice(self.places)), value)
        targets = {"a": rng.choice(self.places), "b": target}
        pair = jplace.copy({"a": placed, "b": future.result()}, targets)
        check(jplace.put(pair, rng.choice(self.places), donate=True)["b"], value)
        check(jplace.put(placed, rng.choice(self.places), dtype=np.float16), value)

    def contexts(self, rng: random.Random, source: np.ndarray, value: float) -> None:
        for result in self.pool.map(increment, [source] * 3):
            check(result, value + 1)
        future = self.pool.get(rng.choice(self.places)).submit(
            sometimes_fail, source, rng.random() < 0.2
        )
        source[:] = -1
        check(future.result(), value + 1)

    def pipeline(self, rng: random.Random, source: np.ndarray, value: float) -> None:
        var, steps = self.engine.new_variable(source), rng.randint(1, 6)
        source[:] = -1
        for _ in range(steps):
            place, out = rng.choice(self.devices), rng.choice([var, None])
            var = self.engine.compute(
                sometimes_fail, var, rng.random() < 0.05, place=place, out=out
            )
        check(self.engine.wait_for_var(var), value + steps)

    def counting(self, *_: Any) -> None:
        self.engine.compute(lambda n: n + 1, self.counter, out=self.counter, place="cpu")

    def offload(self, rng: random.Random, *_: Any) -> None:
        names = rng.sample(range(LAYERS), 4)
        self.store[names[0]] = np.full(LAYER_SIZE, names[0], np.float32)
        with contextlib.closing(self.store.stream(names)) as stream:
            for name, weights in zip(names[: rng.randint(1, 4)], stream, strict=False):
                check(increment(weights), name + 1)
        with self.store.resident(*names[:2]) as pair:
            check(pair[1], names[1])
        self.store.evict(*names[: rng.randrange(3)])
        self.store.budget = rng.choice([BUDGET, BUDGET * 4 // 5])
        if self.store.stats().peak_resident_bytes > BUDGET:
            raise AssertionError("The store passed its budget.")

    def prefetching(self, rng: random.Random, source: np.ndarray, value: float) -> None:
        def loader(fail_at: int) -> Any:
            for n in range(5):
                source[:] = value + n
                if n == fail_at:
                    raise InjectedError
                yield source

        with jplace.prefetch(loader(rng.randrange(20)), rng.choice(self.places)) as batches:
            for n, batch in zip(range(rng.randint(1, 6)), batches, strict=False):
                check(batch, value + n)

    def reports(self, rng: random.Random, source: np.ndarray, value: float) -> None:
        place = rng.choice(self.places)
        with jplace.track_memory(place):
            placed = jplace.copy(source, place)
            if jplace.memory_report(place).places[0].stats.in_use_bytes < placed.nbytes:
                raise AssertionError("A report missed a live array.")
        with jplace.memory_limit(
            place, rng.choice(["1MiB", "4MiB"])
        ):  # Hits the other threads too.
            self.transfers(rng, source, value)

    def work(self, seed: int, deadline: float) -> collections.Counter[str]:
        rng, tally = random.Random(seed), collections.Counter[str]()
        jobs = [
            "transfers",
            "contexts",
            "pipeline",
            "counting",
            "offload",
            "prefetching",
            "reports",
        ]
        while time.monotonic() < deadline:
            job, value = rng.choice(jobs), rng.randrange(1000)
            try:
                getattr(self, job)(rng, np.full(rng.choice(SIZES), value, np.float32), value)
                tally[job] += 1
            except (InjectedError, jplace.OutOfMemoryError) as error:
                tally[type(error).__name__] += 1
        return tally


def run(seconds: float, seed: int) -> collections.Counter[str]:
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(THREADS) as threads:
        soak, deadline = Soak(stack), time.monotonic() + seconds
        tallies = threads.map(lambda n: soak.work(seed * THREADS + n, deadline), range(THREADS))
        tally = sum(tallies, collections.Counter[str]())
        if soak.engine.wait_for_var(soak.counter) != tally["counting"]:
            raise AssertionError("The engine lost an update.")
    return tally


def footprint() -> tuple[dict[str, int], int]:
    """What must be exactly as it was, and the resident memory."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join(10)
    for place in jplace.places():
        jplace.synchronize(place)
    gc.collect()
    jplace.empty_cache()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Memory that malloc only keeps is no leak.
    exact = {
        "threads": threading.active_count(),
        "live arrays": len({id(a) for backend in (None, "cpu") for a in jax.live_arrays(backend)}),
        "cached bytes": jplace.empty_cache(),
    }
    memory = psutil.Process().memory_info()
    # Without the pages of libraries: the kernel drops those at will, which could hide a leak.
    return exact, memory.rss - getattr(memory, "shared", 0)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description="Soaks jplace.")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpu", action="store_true", help="use real GPUs, not virtual ones")
    options = parser.parse_args()
    faulthandler.dump_traceback_later(
        options.seconds + 150, exit=True
    )  # A hang fails, with stacks.
    warnings.simplefilter("ignore", jplace.FallbackWarning)
    if not options.gpu:
        jplace.configure(virtual_gpus=2, virtual_gpu_memory="32MiB")

    for place in jplace.places():  # Compiled programs stay, so they are made before the baseline.
        for size in SIZES if place.memory_kind == "device" else ():
            with jplace.place_guard(place):
                increment(placed := jplace.put(np.ones(size, np.float32)))
                jplace.put(placed, dtype=np.float16)
                del placed
    run(3, options.seed + 1)
    before, resident = footprint()
    tally = run(options.seconds, options.seed)
    after, resident_after = footprint()
    growth = resident_after - resident
    print(dict(tally), f"before: {before}", f"after:  {after}", sep="\n")
    print(f"resident memory grew by {growth / 2**20:.1f} MiB")
    if after != before or growth > MOST_GROWTH:
        raise SystemExit("Something leaked.")
    print("No wrong value, hang or leak.")


if __name__ == "__main__":
    main()
