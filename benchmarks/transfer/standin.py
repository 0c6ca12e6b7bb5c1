"""XLA's GPU client on the stand-in driver: the host's share of a copy.

    python -m benchmarks transfers-standin

No figure here is a GPU's. The stand-in skips the copies that a bus would make.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

import jplace
from benchmarks.pairs import interleave, report, seconds_of
from benchmarks.transfer.put import data
from jplace._backend.jax.upload import Uploader
from tools.cuda_standin import controls

GPU = jplace.GPUPlace()
Calls = dict[str, Callable[[Any], Any]]


def compare(
    work: str,
    calls: Calls,
    source: Callable[[], Any],
    rounds: int,
    at_least: float | None = None,
    keep: bool = False,
) -> None:
    """Times each call until its result is ready. Making the source and freeing are left out."""
    kept = []

    def timed(call: Callable[[Any], Any]) -> float:
        value = source()
        seconds = seconds_of(lambda: kept.append(jax.block_until_ready(call(value))))
        if not keep:
            kept.clear()
        jplace.synchronize(GPU)
        return seconds

    sides = [functools.partial(timed, call) for call in calls.values()]
    a, b = interleave(*sides, rounds=rounds, self_timed=True)
    work += ", results kept" if keep else ", results dropped"
    report(work, a, f"`{list(calls)[1]}`", b, at_least=at_least)


def host_time() -> None:
    up: Calls = {
        "put": lambda x: jplace.put(x, "gpu:0"),
        "device_put": functools.partial(jax.device_put, device=GPU.sharding),
    }
    down: Calls = {"to_numpy": jplace.to_numpy, "device_get": jax.device_get}
    large, layers = data(16 << 20), [data(1 << 20) for _ in range(64)]
    leaves = [data(32, 32) for _ in range(500)]
    spaced = [leaves[0], data(1 << 16)] * 500

    send = functools.partial(Uploader(GPU.sharding).send, read_now=True)
    rows = [(0, leaf, leaf.dtype, False, None) for leaf in leaves]
    floor: Calls = {"jaxlib": lambda _: send(rows), "device_put": up["device_put"]}

    def on_gpu(value: Any) -> Callable[[], Any]:
        return lambda: jplace.copy(value, GPU)  # New each time: JAX caches what it has read.

    with controls.timing(skip_copies=True), jplace.memory_limit(GPU, "3GiB"):
        compare("down, 64 MiB", down, on_gpu(large), 31, 3)
        compare("down, 500 leaves of 4 KiB", down, on_gpu(leaves), 61, 1.4)
        compare(
            "down, the same far apart in device memory",
            down,
            lambda: [jplace.copy(x, GPU) for x in spaced][::2],
            9,
        )
        compare("down, one array of 4 KiB", down, on_gpu(leaves[0]), 501)
        compare("up, 500 leaves of 4 KiB", up, lambda: leaves, 201, 2.4)
        compare("up, the same by jaxlib's own call with no check", floor, lambda: leaves, 201)
        compare("up, 64 MiB", up, lambda: large, 201, 1)
        compare("up, 64 leaves of 4 MiB", up, lambda: layers, 15)
        compare("up, 64 MiB", up, lambda: large, 15, keep=True)
        jplace.empty_cache()
        compare("down, 64 MiB", down, on_gpu(large), 15, keep=True)


if __name__ == "__main__":
    if not controls.ACTIVE:
        sys.exit("This needs the stand-in: python -m benchmarks transfers-standin")
    host_time()
