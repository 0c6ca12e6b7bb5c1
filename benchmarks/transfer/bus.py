"""Large copies in each direction, beside JAX's own calls and, on a real GPU, the bus's limit.

PyTorch's copies between pinned memory and the GPU stand for that limit.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jplace
from benchmarks.pairs import interleave, is_installed, report, seconds_of, skip, use_gpu
from benchmarks.transfer.put import data

NBYTES = 256 << 20


def torch_copies() -> dict[str, Callable[[], float]]:
    if "--gpu" not in sys.argv or not is_installed("torch", "the rows beside PyTorch"):
        return {}
    import torch

    if not torch.cuda.is_available():
        skip("the rows beside PyTorch", "this PyTorch cannot use the GPU")
        return {}
    host = torch.ones(NBYTES // 4).pin_memory()
    device = host.cuda()

    def timed(target: Any, source: Any) -> float:
        return seconds_of(
            lambda: (target.copy_(source, non_blocking=True), torch.cuda.synchronize())
        )

    return {"up": lambda: timed(device, host), "down": lambda: timed(host, device)}


def main() -> None:
    gpu, pinned = jplace.Place(use_gpu()), jplace.GPUPinnedPlace()
    array, limits = data(NBYTES // 4), torch_copies()

    def timed(call: Callable[[Any], Any], source: jplace.Place | None) -> float:
        value = array if source is None else jplace.copy(array, source)  # JAX caches host reads.
        return seconds_of(lambda: jax.block_until_ready(call(value)))

    def puts(place: jplace.Place) -> tuple[Callable[[Any], Any], ...]:
        return (lambda x: jplace.put(x, place)), (lambda x: jax.device_put(x, place.sharding))

    gets: tuple[Callable[[Any], Any], ...] = jplace.to_numpy, jax.device_get
    if "--gpu" not in sys.argv:  # Both would give a view of a virtual GPU, and copy nothing.
        gets = functools.partial(jplace.to_numpy, copy=True), lambda x: np.array(jax.device_get(x))

    for name, source, calls, peer, way in (
        ("NumPy to the device", None, puts(gpu), "device_put", "up"),
        ("pinned to the device", pinned, puts(gpu), "device_put", "up"),
        ("the device to pinned", gpu, puts(pinned), "device_put", "down"),
        ("the device to NumPy", gpu, gets, "device_get", "down"),
    ):
        sides = [functools.partial(timed, call, source) for call in calls]
        a, b, *c = interleave(*sides, *([limits[way]] if limits else []), rounds=9, self_timed=True)
        work = f"{name}, {NBYTES >> 20} MiB, results dropped"
        report(work, a, f"`{peer}`", b)
        if c:
            report(work, a, "PyTorch's pinned copy", c[0], at_least=0.9)


if __name__ == "__main__":
    main()
