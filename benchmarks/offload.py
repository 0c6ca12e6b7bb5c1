"""The store and `prefetch` beside the loops that people write by hand."""

import functools
import importlib.util
import random
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

import jplace
from benchmarks import gpt2_by_hand
from benchmarks.pairs import interleave, report, use_gpu
from benchmarks.transfers import data
from examples import gpt2


def streamed_gpt2(gpu: jplace.Place) -> None:
    rng = np.random.default_rng(0)
    tokens = rng.integers(gpt2.VOCABULARY, size=256, dtype=np.int32)
    with jplace.OffloadStore(gpu, "128MiB") as store:
        store.update(gpt2_by_hand.pieces(gpt2_by_hand.seeded_weights()))
        pinned = dict(store)
        resident = jplace.copy(pinned, gpu)

        def forward(fetch: Any, **options: Any) -> None:
            gpt2_by_hand.next_logits(fetch, tokens, 255, **options).block_until_ready()

        def by_hand(names: list[str]) -> Iterator[Any]:
            return (jax.device_put(pinned[name], gpu.sharding) for name in names)

        a, b, c = interleave(
            lambda: forward(store.stream),
            lambda: forward(by_hand, after_step=jax.block_until_ready),
            lambda: forward(lambda names: [resident[name] for name in names]),
            rounds=12,
        )
    work = "GPT-2, 256 tokens, under 128 MiB"
    report(work, a, "a device_put loop", b, at_least=1)
    report(work, a, "all weights resident", c)


def loader(batch: Any, count: int, pause: float) -> Iterator[Any]:
    for _ in range(count):
        if pause:
            time.sleep(pause)
        yield batch


def consume(batches: Iterable[Any], pause: float) -> None:
    for batch in batches:
        jax.block_until_ready(batch)
        if pause:
            time.sleep(pause)


def prefetching(gpu: jplace.Place) -> None:
    batch = {"x": data(1, 32, 64), "y": data(1, 32)}  # Flax wants a leading axis of devices.
    sharding = gpu.sharding

    def ours(count: int, pause: float) -> None:
        consume(jplace.prefetch(loader(batch, count, pause), gpu), pause)

    def plain(count: int, pause: float) -> None:
        consume((jax.device_put(b, sharding) for b in loader(batch, count, pause)), pause)

    def flax(count: int, pause: float) -> None:
        with warnings.catch_warnings(action="ignore"):
            from flax import jax_utils

            consume(
                jax_utils.prefetch_to_device(loader(batch, count, pause), 2, [gpu.device]), pause
            )

    sides = [ours, plain, *([flax] if importlib.util.find_spec("flax") else [])]
    a, b, *c = interleave(*(functools.partial(f, 50, 0.01) for f in sides), rounds=5)
    work = "a loader and a step of 10 ms each"
    report(work, a, "no prefetch", b, at_least=1.8, per=50)
    if c:
        report(work, a, "flax's prefetch_to_device", c[0], at_least=1, per=50)
    else:
        print("Flax is not installed, so it is left out.", file=sys.stderr)
    a, b = interleave(*(functools.partial(f, 1000, 0) for f in (ours, plain)), rounds=15)
    report("small batches, no waiting", a, "a device_put loop", b, at_least=1, per=1000)


def store_size(gpu: jplace.Place) -> None:
    def accesses(entries: int) -> Any:
        store = jplace.OffloadStore(gpu, budget=entries * 1024 // 2)
        store.update((n, data(256)) for n in range(entries))
        consume(store.stream(), 0)
        rng = random.Random(0)

        def run() -> None:
            for name in rng.choices(range(entries), k=2000):
                with store.resident(name):
                    pass

        return run

    a, b = interleave(accesses(10_000), accesses(1000), rounds=11)
    report("random access to 10,000 entries", a, "access to 1,000", b, at_most=1.3, per=2000)


if __name__ == "__main__":
    place = jplace.Place(use_gpu())
    for part in (streamed_gpt2, prefetching, store_size):
        part(place)
