"""The calls that `tools.interrupts` interrupts, and what must hold after each interrupt."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jplace

TIMEOUT = 60
SIZE = 1024
NBYTES = 4 * SIZE
LAYERS = 4
increment = jax.jit(lambda x: x + 1)


def expect(found: Any, wanted: Any) -> None:
    if not np.all(np.asarray(jplace.to_numpy(found)) == wanted):
        raise AssertionError(f"Expected {wanted}, found {found}")


def is_interrupt(error: BaseException) -> bool:
    """JAX's caches turn one into a ValueError that quotes it."""
    return isinstance(error, KeyboardInterrupt) or "KeyboardInterrupt" in str(error)


def filled(value: float, size: int = SIZE) -> np.ndarray:
    return np.full(size, value, np.float32)


class Subject:
    """One object, used through all the interrupts. What it has open goes on `stack`."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.stack = stack

    def call(self) -> None:
        """What is interrupted."""
        raise NotImplementedError

    def check(self) -> None:
        """Runs on another thread, which a lock that was left held would stop."""
        self.call()


class Put(Subject):
    def call(self) -> None:
        with jplace.place_guard("gpu:0"), jplace.memory_limit("gpu:0", "1GiB"):
            expect(jplace.put(filled(1)), 1)
            expect(jplace.put([filled(2, 1 << 16)], "cpu:1")[0], 2)

    def check(self) -> None:
        if jplace.memory_stats("gpu:0").limit_bytes == 1 << 30:
            raise AssertionError("A limit has outlived its block.")
        self.call()


class CopyAsync(Subject):
    def call(self) -> None:
        expect(jplace.copy_async(filled(3), "gpu:0").result(TIMEOUT), 3)


class Submit(Subject):
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.context = jplace.DeviceContextPool.instance().get("gpu:0")

    def call(self) -> None:
        expect(self.context.submit(increment, filled(4)).result(TIMEOUT), 5)
        self.context.compute_stream.synchronize(TIMEOUT)


class NewStream(Submit):
    """Each starts a thread, and ends it."""

    def call(self) -> None:
        stream = jplace.Stream("gpu:0")
        stream.wait_for(self.context.submit(int))
        first, second = stream.submit(int, 1), stream.submit(int, 2)
        expect(first.result(TIMEOUT), 1)
        stream.shutdown(cancel_futures=True)
        expect(second.done(), True)


class Prefetch(Subject):
    def __init__(self, stack: contextlib.ExitStack) -> None:
        loader = map(filled, itertools.count())
        self.batches = stack.enter_context(jplace.prefetch(loader, "gpu:0"))
        self.taken: list[Any] = []
        self.count = 0

    def call(self) -> None:
        # One call into C, so that this function itself can lose no item.
        self.taken.extend(itertools.islice(self.batches, 2))

    def check(self) -> None:
        self.call()
        for batch in self.taken:
            expect(batch, self.count)
            self.count += 1
        self.taken.clear()


class Resident(Subject):
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.store = stack.enter_context(jplace.OffloadStore("gpu:0", 2 * NBYTES))
        self.store.update((n, filled(n)) for n in range(LAYERS))

    def call(self) -> None:
        for names in ((0, 1), (1, 2)):
            with self.store.resident(*names) as pair:
                expect(increment(pair[1]), names[1] + 1)

    def check(self) -> None:
        for names in ((0, 1), (2, 3)):  # Each needs the whole budget.
            with self.store.resident(*names) as pair:
                expect(pair[0], names[0])
        stats = self.store.stats()
        expect([stats.resident_bytes, stats.peak_resident_bytes], 2 * NBYTES)
        expect(stats.host_bytes, LAYERS * NBYTES)
        self.call()


class Stream(Resident):
    def call(self) -> None:
        for n, layer in enumerate(self.store.stream(range(3))):
            expect(increment(layer), n + 1)


class Update(Resident):
    def call(self) -> None:
        self.store.update({0: filled(0), 1: filled(1)})
        self.store.evict(2)
        self.store.budget = 2 * NBYTES


class Compute(Subject):
    kind = "per_device"

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.engine = stack.enter_context(jplace.create_engine(self.kind, max_pending=4))
        self.source = self.engine.new_variable(filled(6))
        self.count = self.engine.new_variable(0)

    def call(self) -> None:
        engine = self.engine
        first = engine.compute(increment, self.source, place="gpu:0")
        second = engine.compute(increment, first, place="cpu:1")
        engine.compute(lambda n: n + 1, self.count, out=self.count, place="cpu")
        expect(engine.wait_for_var(second, timeout=TIMEOUT), 8)

    def check(self) -> None:
        self.call()
        self.engine.wait_for_all(timeout=TIMEOUT)
        expect(self.engine.wait_for_var(self.count), self.count.version)


class NaiveCompute(Compute):
    """Its operations run on the interrupted thread, and one that is interrupted has failed."""

    kind = "naive"

    def check(self) -> None:
        try:
            self.engine.wait_for_all(timeout=TIMEOUT)
        except BaseException as error:
            if not is_interrupt(error):
                raise
        self.engine.reset(self.count, self.count.version + 1)
        super().check()


class Offloaded(Subject):
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.weights = [np.full((128, 128), 1 / 128, np.float32) for _ in range(3)]
        for weight in self.weights[:2]:
            weight.flags.writeable = False  # These may stay on the device.
        self.model = stack.enter_context(jplace.offload(self.forward, "gpu:0", budget="400KiB"))

    @staticmethod
    def forward(weights: list[Any], x: Any) -> tuple[Any, Any]:
        for weight in weights:
            x = (weight * x).sum(axis=1) + 1
        return x, weights[2] + x

    def call(self) -> None:
        x, large = self.model(self.weights, filled(1, 128))
        expect(x, 4)
        expect(large, 4 + 1 / 128)


class SharedDevice(Subject):
    """Two functions and a store that hand one copy to and fro, and a table of experts."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.store = stack.enter_context(jplace.OffloadStore("gpu:0", "128KiB"))
        self.store["w"] = np.full((128, 128), 1 / 128, np.float32)
        self.experts = jplace.copy(np.full((8, 64, 64), 1 / 64, np.float32), "cpu")
        self.dense = stack.enter_context(jplace.offload(self.product, "gpu:0", budget="400KiB"))
        self.sparse = stack.enter_context(jplace.offload(self.mixture, "gpu:0", budget="96KiB"))
        self.count = 0

    @staticmethod
    def product(weight: Any, x: Any) -> Any:
        return weight @ x

    @staticmethod
    def mixture(experts: Any, ids: Any, x: Any) -> Any:
        return (experts[ids] @ x).mean(0)

    def call(self) -> None:
        self.count += 1
        ids = np.array([self.count % 8, 3 * self.count % 8], np.int32)
        expect(self.sparse(self.experts, ids, filled(2, 64)), 2)
        expect(self.dense(self.store["w"], filled(3, 128)), 3)
        with self.store.resident("w") as weight:
            expect(weight, 1 / 128)


class Track(Subject):
    def call(self) -> None:
        with jplace.track_memory("cpu:1") as outer, jplace.explain_oom():
            with jplace.track_memory("cpu:1") as inner:
                kept = jplace.copy(filled(1), "cpu:1")
            expect(min(inner.peak_bytes, outer.peak_bytes) <= kept.nbytes, True)


class Usage(Subject):
    """On XLA's GPU client it asks NVML."""

    def call(self) -> None:
        available, total = jplace.memory_usage("gpu:0")
        expect(0 < (available or 0) <= (total or 0), True)


SUBJECTS: dict[str, Callable[[contextlib.ExitStack], Subject]] = {
    "put": Put,
    "copy_async": CopyAsync,
    "submit": Submit,
    "new stream": NewStream,
    "prefetch": Prefetch,
    "resident": Resident,
    "stream": Stream,
    "update": Update,
    "compute": Compute,
    "naive compute": NaiveCompute,
    "offload": Offloaded,
    "shared device": SharedDevice,
    "track_memory": Track,
    "memory_usage": Usage,
}
