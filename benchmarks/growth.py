"""CPU time at ten times the size, for work that a sweep at each step would make quadratic."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np

import jplace
from benchmarks.pairs import interleave, report

LEAF = np.ones(4, np.float32)
# Sets up for a size, and gives the work to be timed.
Case = Callable[[int], contextlib.AbstractContextManager[Callable[[], None]]]


@contextlib.contextmanager
def deleted_arrays(count: int) -> Iterator[Callable[[], None]]:
    """Were deleted arrays counted, each transfer would look like a new peak, and be sampled."""
    kept, larger = jplace.put([LEAF] * count, "gpu:0"), np.ones(1000, np.float32)

    def work() -> None:
        with jplace.track_memory("gpu:0"):
            for _ in range(count // 10):
                kept.append(jplace.put(larger, "gpu:0"))
                kept[-1].delete()

    yield work


@contextlib.contextmanager
def nested_blocks(count: int) -> Iterator[Callable[[], None]]:
    kept: list[object] = []

    def work() -> None:
        with contextlib.ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(jplace.track_memory("gpu:0"))
            kept.extend(jplace.put(LEAF, "gpu:0") for _ in range(100))

    yield work


@contextlib.contextmanager
def wishes(count: int) -> Iterator[Callable[[], None]]:
    wish = jplace.PreferredMemory.parse("gpu:0")

    def work() -> None:
        for _ in range(count // 2):
            jplace.put(LEAF, wish)

    with jplace.memory_limit("gpu:0", count * LEAF.nbytes):
        kept = jplace.put([LEAF] * count, "gpu:0")
        with warnings.catch_warnings(action="ignore"):  # That they fall back.
            yield work
        del kept


@contextlib.contextmanager
def popitem(count: int) -> Iterator[Callable[[], None]]:
    def work() -> None:
        while store:
            store.popitem()

    with jplace.OffloadStore("gpu:0", "1MiB") as store:
        store.update(dict.fromkeys(range(count), LEAF))
        yield work


@contextlib.contextmanager
def new_streams(count: int) -> Iterator[Callable[[], None]]:
    context = jplace.GPUContext("gpu:0")

    def work() -> None:
        for _ in range(count):
            context.new_stream()

    yield work
    context.shutdown()


CASES: tuple[tuple[str, Case, int], ...] = (
    ("`track_memory` over {} arrays, and a tenth as many put and deleted", deleted_arrays, 300),
    ("`track_memory` nested {} deep, around 100 `put`s", nested_blocks, 10),
    ("a limit full of {} arrays, and half as many wishes that fall back", wishes, 300),
    ("`store.popitem()` until {} entries are gone", popitem, 1500),
    ("`new_stream()` {} times on one context", new_streams, 300),
)


def cpu_seconds(case: Case, count: int) -> float:
    with case(count) as work:
        began = time.process_time()
        work()
        return time.process_time() - began


def main() -> None:
    jplace.configure(virtual_gpus=1)
    for work, case, usual in CASES:
        sides = (functools.partial(cpu_seconds, case, count) for count in (10 * usual, usual))
        a, b = interleave(*sides, rounds=7, self_timed=True)
        report(work.format(f"{10 * usual:,}"), a, f"{usual:,}", b, at_most=15)


if __name__ == "__main__":
    main()
