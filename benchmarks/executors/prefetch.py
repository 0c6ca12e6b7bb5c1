"""`prefetch` beside Grain's threaded prefetcher, a hand-written thread, and a plain loop."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

import jplace
from benchmarks.pairs import interleave, is_installed, report, use_gpu
from benchmarks.transfer.put import data

PLAIN, THREAD = "a plain `device_put` loop", "`device_put` on a thread, with a queue"
GRAIN = "`grain.experimental.device_put`"
Feed = Callable[[Iterable[Any]], Iterable[Any]]


def on_a_thread(items: Iterable[Any]) -> Iterator[Any]:
    """Two ahead, as `prefetch` is. It passes on no error, and cannot be stopped."""
    ready: queue.Queue[Any] = queue.Queue(2)

    def load() -> None:
        for item in items:
            ready.put(item)
        ready.put(None)

    threading.Thread(target=load, daemon=True).start()
    while (item := ready.get()) is not None:
        yield item


def feeds(gpu: jplace.Place) -> dict[str, Feed]:
    sharding = gpu.sharding

    def plain(batches: Iterable[Any]) -> Iterator[Any]:
        return (jax.device_put(batch, sharding) for batch in batches)

    found: dict[str, Feed] = {"jplace": lambda batches: jplace.prefetch(batches, gpu)}
    if is_installed("grain", "the rows beside Grain"):
        from benchmarks.peers import grain_prefetch

        found[GRAIN] = lambda batches: grain_prefetch.on_device(batches, sharding)
    return found | {THREAD: lambda batches: on_a_thread(plain(batches)), PLAIN: plain}


def loader(batch: Any, count: int, pause: float) -> Iterator[Any]:
    for _ in range(count):
        if pause:
            time.sleep(pause)
        yield batch


def run(feed: Feed, batch: Any, count: int, pause: float) -> None:
    for placed in feed(loader(batch, count, pause)):
        jax.block_until_ready(placed)
        if pause:
            time.sleep(pause)


def main() -> None:
    sides, batch = feeds(jplace.Place(use_gpu())), {"x": data(32, 64), "y": data(32)}
    for work, count, pause, rounds, targets in (
        ("a loader and a step that each sleep for 10 ms", 50, 0.01, 5, {GRAIN: 1, PLAIN: 1.8}),
        ("a loader and a step that take no time", 1000, 0, 15, {GRAIN: 1, PLAIN: 1}),
    ):
        calls = (functools.partial(run, feed, batch, count, pause) for feed in sides.values())
        ours, *theirs = interleave(*calls, rounds=rounds)
        for peer, times in zip(list(sides)[1:], theirs, strict=True):
            report(work, ours, peer, times, at_least=targets.get(peer), per=count)


if __name__ == "__main__":
    main()
