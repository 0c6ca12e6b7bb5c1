"""Ten times the usual size, on virtual GPUs: time and memory must grow no faster than the job."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import psutil

import jplace
from benchmarks.executors.engine import nothing
from benchmarks.pairs import interleave, report, report_size
from benchmarks.transfer.put import data


def compare(
    work: str, large: Callable[[], Any], usual: str, small: Callable[[], Any], times: int
) -> None:
    a, b = interleave(large, lambda: [small() for _ in range(times)], rounds=5)
    report(work, a, usual, b, at_most=1.5)


def round_trip(tree: Any) -> None:
    jplace.to_numpy(jplace.copy(jplace.put(tree, "gpu_pinned"), "gpu:0"))


def cold_put(tree: Any) -> None:
    """Into fresh memory: no staging buffer is kept of the larger size."""
    jplace.empty_cache()
    jax.block_until_ready(jplace.put(tree, "gpu:0"))


def on_devices(count: int) -> None:
    places = [jplace.GPUPlace(n) for n in range(count)]
    with jplace.create_engine() as engine:
        value = engine.new_variable(np.zeros(1024, np.float32))
        for place in places * 4:
            value = engine.compute(lambda x: x + 1, value, place=place)
        if engine.wait_for_var(value)[0] != 4 * count:
            raise SystemExit("A value was lost between the devices.")
    split = jax.NamedSharding(jax.sharding.Mesh([p.device for p in places], "x"), jax.P("x"))
    jplace.copy(np.ones((count, 1024), np.float32), split)


def resident() -> int:
    gc.collect()
    jplace.empty_cache()
    return psutil.Process().memory_info().rss


def check_growth(work: str, grown: int, most: int) -> None:
    report_size(f"resident memory added by {work}", grown, f"{most >> 20:,} MiB allowed", most, 1)
    if grown > most:
        raise SystemExit(f"Resident memory grew by {grown / 2**20:.0f} MiB with {work}.")


def main() -> None:
    jplace.configure(virtual_gpus=64, virtual_gpu_memory="4GiB")
    partial = functools.partial
    leaves = [data(64) for _ in range(10_000)]
    compare(
        "a round trip of 10,000 leaves",
        partial(round_trip, leaves),
        "ten of 1,000",
        partial(round_trip, leaves[:1000]),
        10,
    )
    compare(
        "a pipeline over 64 devices",
        partial(on_devices, 64),
        "eight over 8",
        partial(on_devices, 8),
        8,
    )

    huge = data(10 << 26)
    # The ten are alive together, so that both sides touch the same amount of new memory.
    a, b = interleave(partial(cold_put, huge), partial(cold_put, np.split(huge, 10)), rounds=5)
    report("one array of 2.5 GiB", a, "ten of 256 MiB", b, at_most=1.5)
    huge[-1] = 7
    before = resident()
    placed = jplace.put(huge, "gpu:0")
    check_growth("that array", resident() - before, huge.nbytes * 21 // 20)
    if not np.array_equal(jplace.to_numpy(placed)[-2:], [1, 7]):
        raise SystemExit("The end of the array was lost.")

    for use in ("reads", "writes"):
        with jplace.create_engine() as engine:
            uses: dict[str, Any] = {use: [engine.new_variable()]}
            before = resident()
            for _ in range(1_000_000):
                engine.push(nothing, **uses)
            check_growth(f"a million {use} of one var", resident() - before, 8 << 20)


if __name__ == "__main__":
    main()
