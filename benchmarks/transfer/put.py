"""`put` beside `jax.device_put` to the same sharding, on the CPU backend."""

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jplace
from benchmarks.pairs import interleave, report, seconds_of

PLACE = jplace.CPUPlace()


def ours(tree: Any) -> None:
    jax.block_until_ready(jplace.put(tree, "cpu"))


def theirs(tree: Any, sharding: Any) -> None:
    jax.block_until_ready(jax.device_put(tree, sharding))


def data(*shape: int) -> np.ndarray:
    """At malloc's usual alignment. At 64 bytes `device_put` would share it, and copy nothing."""
    count = int(np.prod(shape))
    buffer = np.ones(count + 16, np.float32)
    start = (16 - buffer.ctypes.data) % 64 // 4
    return buffer[start : start + count].reshape(shape)


def small_leaves() -> dict[str, Any]:
    return {f"layer{n}": {"w": data(16, 8 + n % 16), "b": data(8 + n % 16)} for n in range(250)}


def keeping(call: Callable[[Any], Any], value: Any, kept: list[Any]) -> Callable[[], None]:
    """As in loading a model: no result dies, so none leaves warm memory to the next."""
    return lambda: kept.append(jax.block_until_ready(call(value)))


def new_shapes() -> Iterator[np.ndarray]:
    return iter([data(1000 + n) for n in range(2001)])


def tree_of_places(tree: dict[str, Any]) -> None:
    def run(put: Callable[[Any, Any], Any], target: Any) -> Callable[[], Any]:
        return lambda: jax.block_until_ready(put(tree, target))

    for name, places in (
        ("one for each leaf", {layer: {"w": "cpu", "b": "cpu:1"} for layer in tree}),
        ("one for each pair of leaves", {layer: f"cpu:{n % 2}" for n, layer in enumerate(tree)}),
    ):
        shardings = jax.tree.map(lambda place: jplace.Place(place).sharding, places)
        a, b = interleave(run(jplace.put, places), run(jax.device_put, shardings), rounds=200)
        report(f"the same to two places, {name}, results dropped", a, "`device_put`", b, at_least=2)


def main() -> None:
    jplace.configure(cpu_devices=2)
    peer = functools.partial(theirs, sharding=PLACE.sharding)
    small, large = data(1024), data(16 << 20)
    tree = small_leaves()
    peer(data(1))  # Neither side pays for starting the backend.
    gc.collect()  # Nor for the full collection that the imports have made due.

    for name, value in (("4 KiB", small), ("500 leaves", tree), ("64 MiB", large)):
        first = [seconds_of(functools.partial(call, value)) for call in (ours, peer)]
        report(f"the first call with {name}, measured once", first[:1], "`device_put`", first[1:])

    with jplace.memory_limit(PLACE, "16GiB"):  # So that the limit is checked too.
        for name, value, rounds, target in (
            ("4 KiB, results dropped", small, 3000, 3),
            ("500 small leaves, results dropped", tree, 200, 3.5),
        ):
            a, b = interleave(*(functools.partial(f, value) for f in (ours, peer)), rounds=rounds)
            report(name, a, "`device_put`", b, at_least=target)

        tree_of_places(tree)

        for value in (large, data(64 << 20)):
            warm = np.ones_like(value)
            calls = [
                functools.partial(f, value)
                for f in (ours, peer, functools.partial(np.copyto, warm))
            ]
            a, b, c = interleave(*calls, rounds=21)
            name = f"{value.nbytes >> 20} MiB, results dropped"
            report(name, a, "`device_put`", b, at_least=4)
            report(name, a, "`np.copyto` into warm memory", c, at_least=0.8)

        jplace.empty_cache()
        kept: list[Any] = []
        puts = (lambda x: jplace.put(x, "cpu")), (lambda x: jax.device_put(x, PLACE.sharding))
        a, b = interleave(*(keeping(put, large, kept) for put in puts), rounds=15)
        report("64 MiB, results kept", a, "`device_put`", b)
        kept.clear()

        for_us, for_them = new_shapes(), new_shapes()
        a, b = interleave(lambda: ours(next(for_us)), lambda: peer(next(for_them)), rounds=2000)
        report("shapes that never repeat, results dropped", a, "`device_put`", b, at_least=0.8)


if __name__ == "__main__":
    main()
