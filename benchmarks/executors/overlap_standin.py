"""How well the store and `prefetch` hide copies behind kernels, on the stand-in driver.

    python -m benchmarks overlap-standin

No figure here is a GPU's: the bus and the kernels only sleep.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

import jplace
from benchmarks.pairs import interleave, is_installed, report
from benchmarks.peers.double_buffered import double_buffered
from benchmarks.transfer.put import data
from tools.cuda_standin import controls

GPU = jplace.GPUPlace()
LAYERS, LAYER_BYTES, STEP_MS = 20, 4 << 20, 40


def overlap() -> None:
    layer = jax.jit(lambda w, x: w[:8] + x)
    start, weights = jplace.copy(data(8), GPU), [data(LAYER_BYTES // 4) for _ in range(LAYERS)]
    pinned, resident = jplace.copy(weights, "gpu_pinned"), jplace.copy(weights, GPU)

    def forward(layers: Callable[[], Iterable[Any]], wait: bool = False) -> None:
        x = start
        for w in layers():
            x = layer(w, x)
            if wait:
                x.block_until_ready()
        x.block_until_ready()

    def stored(**options: Any) -> jplace.OffloadStore:
        store = jplace.OffloadStore(GPU, 2 * LAYER_BYTES, **options)
        store.update(enumerate(weights))
        return store

    def passing(layers: Callable[..., Iterable[Any]], *args: Any, wait: bool = False) -> Any:
        return functools.partial(forward, functools.partial(layers, *args), wait)

    ours = {
        "`store.stream()`": passing(stored().stream),
        "the same from pageable memory": passing(stored(host_budget=0).stream),
        "`prefetch` of NumPy": passing(jplace.prefetch, weights, GPU),
        "the same, waiting for each step": passing(jplace.prefetch, weights, GPU, wait=True),
        "`prefetch` of pinned arrays": passing(jplace.prefetch, pinned, GPU),
    }
    loop = "a double-buffered `device_put` loop over pinned arrays, with no budget"
    sides = ours | {loop: passing(double_buffered, pinned, GPU.sharding)}
    if is_installed("grain", "Grain's row"):
        from benchmarks.peers.grain_prefetch import on_device

        fed = on_device, weights, GPU.sharding
        sides["`grain.experimental.device_put` of NumPy"] = passing(*fed)
        sides["Grain's, waiting for each step"] = passing(*fed, wait=True)
    link = controls.Link(latency_ms=0.01, gb_per_s=LAYER_BYTES / STEP_MS / 1e6)
    with controls.timing(up=link, kernel_ms=STEP_MS):
        copies, kernels, *found = interleave(
            lambda: jax.block_until_ready(jax.device_put(pinned, GPU.sharding)),
            functools.partial(forward, lambda: resident),
            *sides.values(),
            rounds=3,
        )
    slower = list(np.maximum(copies, kernels))
    for name, seconds in zip(sides, found, strict=True):
        target = 1.2 if name in ours else None
        report(name, seconds, "the slower part alone", slower, at_most=target, is_cost=True)


if __name__ == "__main__":
    if not controls.ACTIVE:
        sys.exit("This needs the stand-in: python -m benchmarks overlap-standin")
    overlap()
