"""The store beside the loop that people write by hand."""

import functools
import random
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jplace
from benchmarks.pairs import interleave, report, use_gpu
from benchmarks.peers import gpt2_by_hand
from benchmarks.transfer.put import data
from examples import gpt2


def streamed_gpt2(gpu: jplace.Place) -> None:
    rng = np.random.default_rng(0)
    tokens = rng.integers(gpt2.VOCABULARY, size=256, dtype=np.int32)
    with jplace.OffloadStore(gpu, "128MiB") as store:
        store.update(gpt2_by_hand.pieces(gpt2_by_hand.seeded_weights()))
        pinned = dict(store)
        resident = jplace.copy(pinned, gpu)

        def waiting(forward: Callable[..., jax.Array], source: Any) -> Callable[[], Any]:
            return lambda: forward(source, tokens, 255).block_until_ready()

        a, b, c = interleave(
            waiting(gpt2_by_hand.next_logits, store.stream),
            waiting(functools.partial(gpt2_by_hand.streamed, gpu.sharding), pinned),
            waiting(gpt2_by_hand.next_logits, lambda names: [resident[name] for name in names]),
            rounds=24,
        )
    work = "`store.stream()` of GPT-2 under 128 MiB, 256 tokens"
    report(work, a, gpt2_by_hand.LOOP, b, at_least=1)
    report(work, a, "the same pieces, all resident", c)


def store_size(gpu: jplace.Place) -> None:
    def accesses(entries: int) -> Any:
        store = jplace.OffloadStore(gpu, budget=entries * 1024 // 2)
        store.update((n, data(256)) for n in range(entries))
        for entry in store.stream():
            jax.block_until_ready(entry)
        rng = random.Random(0)

        def run() -> None:
            for name in rng.choices(range(entries), k=2000):
                with store.resident(name):
                    pass

        return run

    a, b = interleave(accesses(10_000), accesses(1000), rounds=11)
    work = "a random lease among 10,000 entries, with room for half"
    report(work, a, "one among 1,000", b, at_most=1.3, per=2000)


if __name__ == "__main__":
    place = jplace.Place(use_gpu())
    for part in (streamed_gpt2, store_size):
        part(place)
