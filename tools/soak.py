"""Mixes every part of jplace on eight threads, with failures, tight limits and Ctrl-C.

Every value is checked, and threads, live arrays, caches and resident memory must end where they
began. The seed fixes each thread's choices; how the threads interleave is up to the machine.

    python -m tools.soak --seconds=600
    python -m tests.cuda_standin -m tools.soak --seconds=600 --gpu
"""

import argparse
import collections
import contextlib
import ctypes
import faulthandler
import functools
import gc
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import jplace
from tools.host_memory import anonymous_bytes
from tools.interrupts import interrupt, join, quiet_about_dropped_interrupts

THREADS, LAYERS, LAYER_SIZE = 8, 12, 100_000
BUDGET = 5 * 4 * LAYER_SIZE
SIZES = (1, 256, 100_000, 300_000)
MOST_GROWTH = 64 << 20
POOL = 128 << 20
WIDTH = 256
JOBS = "transfers contexts pipeline counting storing offloading prefetching reports".split()  # noqa: SIM905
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


def forward(weights: list[Any], x: Any) -> tuple[Any, Any]:
    for weight in weights:
        x = (weight * x).sum(axis=1) + 1
    return x, weights[0] + x


def offloaded_model() -> tuple[Any, list[np.ndarray]]:
    """Made once, since a new one would compile again, and XLA keeps some of what that takes."""
    weights = [np.full((WIDTH, WIDTH), 1 / WIDTH, np.float32) for _ in range(6)]
    for weight in weights[1:]:
        weight.flags.writeable = False
    model = jplace.offload(forward, "gpu:0", budget="1200KiB")
    model(weights, np.ones(WIDTH, np.float32))
    return model, weights


class Soak:
    def __init__(self, stack: contextlib.ExitStack, model: Any, weights: list[np.ndarray]) -> None:
        self.model, self.weights = model, weights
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

    def storing(self, rng: random.Random, *_: Any) -> None:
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

    def offloading(self, _: random.Random, __: np.ndarray, value: float) -> None:
        x, large = self.model(self.weights, np.full(WIDTH, value, np.float32))
        check(x, value + len(self.weights))
        check(large, value + len(self.weights) + 1 / WIDTH)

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

    def one_job(self, rng: random.Random, tally: collections.Counter[str]) -> None:
        job, value = rng.choice(JOBS), rng.randrange(1000)
        try:
            getattr(self, job)(rng, np.full(rng.choice(SIZES), value, np.float32), value)
            tally[job] += 1
        except (InjectedError, jplace.OutOfMemoryError) as error:
            tally[type(error).__name__] += 1

    def work(self, seed: int, deadline: float) -> collections.Counter[str]:
        rng, tally = random.Random(seed), collections.Counter[str]()
        while time.monotonic() < deadline:
            self.one_job(rng, tally)
        return tally

    def work_interrupted(self, seed: int, deadline: float) -> collections.Counter[str]:
        """On the main thread, which alone gets signals."""
        rng, tally = random.Random(seed), collections.Counter[str]()
        settings = jax.config.values
        while time.monotonic() < deadline:
            interrupt(functools.partial(self.one_job, rng, tally), rng.uniform(1e-5, 0.05))
            tally["interrupts"] += 1
            if jax.config.values != settings:
                raise AssertionError("An interrupt has changed JAX's settings.")
        return tally

    def finish(self, tally: collections.Counter[str]) -> None:
        try:
            self.engine.wait_for_all()
        except* (InjectedError, jplace.OutOfMemoryError):
            pass  # Those of pipelines that were interrupted before their wait.
        count = self.engine.wait_for_var(self.counter)
        if (
            count != self.counter.version
            or not 0 <= count - tally["counting"] <= tally["interrupts"]
        ):
            raise AssertionError("The engine lost an update.")
        self.store.close()
        if self.store.stats().resident_bytes:
            raise AssertionError("A lease was lost.")


def run(seconds: float, seed: int, *model: Any) -> collections.Counter[str]:
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(THREADS - 1) as threads:
        soak, deadline = Soak(stack, *model), time.monotonic() + seconds
        seeds = range(seed * THREADS, (seed + 1) * THREADS)
        tallies = threads.map(lambda each: soak.work(each, deadline), seeds[1:])
        with quiet_about_dropped_interrupts():
            tally = sum(tallies, soak.work_interrupted(seeds[0], deadline))
        soak.finish(tally)
        soak.offloading(random.Random(), np.empty(0), 1)  # A failure leaves less resident.
    return tally


def footprint() -> tuple[dict[str, int], int]:
    """What must be exactly as it was, and the resident memory."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            join(thread, 10)
    for place in jplace.places():
        jplace.synchronize(place)
    gc.collect()
    jplace.empty_cache()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Memory that malloc only keeps is no leak.
    jplace.memory_report()  # JAX lists an array twice once a report has seen it.
    exact = {
        "threads": threading.active_count(),
        "live arrays": len({id(a) for backend in (None, "cpu") for a in jax.live_arrays(backend)}),
        "cached bytes": jplace.empty_cache(),
    }
    return exact, anonymous_bytes()


def touch_xlas_pools() -> None:
    """They never shrink, and the stand-in's cards are host memory too. So a page that XLA uses for
    the first time would pass for a leak."""
    mib = np.ones(1 << 18, np.float32)
    for place in jplace.places():
        if place.type is not jplace.AllocationType.CPU:
            count = (POOL >> 20) - 4 if place.memory_kind == "device" else 30
            jax.block_until_ready(jax.device_put([mib] * count, place.sharding))


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.soak", description="Soaks jplace.")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpu", action="store_true", help="use XLA's GPU client, not virtual GPUs")
    options = parser.parse_args()
    faulthandler.enable()
    faulthandler.dump_traceback_later(
        options.seconds + 150, exit=True
    )  # A hang fails, with stacks.
    warnings.simplefilter("ignore", jplace.FallbackWarning)
    if not options.gpu:
        jplace.configure(virtual_gpus=2, virtual_gpu_memory="32MiB")
    else:
        jplace.configure(gpu_memory_limit=POOL)
        touch_xlas_pools()

    for place in jplace.places():  # Compiled programs stay, so they are made before the baseline.
        for size in SIZES if place.memory_kind == "device" else ():
            with jplace.place_guard(place):
                increment(placed := jplace.put(np.ones(size, np.float32)))
                jplace.put(placed, dtype=np.float16)
                del placed
    model = offloaded_model()
    str(jplace.memory_report())  # Rich's own lazy imports would not survive an interrupt.
    run(3, options.seed + 1, *model)
    before, resident = footprint()
    tally = run(options.seconds, options.seed, *model)
    after, resident_after = footprint()
    growth = resident_after - resident
    print(dict(tally), f"before: {before}", f"after:  {after}", sep="\n")
    print(f"resident memory grew by {growth / 2**20:.1f} MiB")
    if after != before or growth > MOST_GROWTH:
        raise SystemExit("Something leaked.")
    print("No wrong value, hang or leak.")


if __name__ == "__main__":
    main()
