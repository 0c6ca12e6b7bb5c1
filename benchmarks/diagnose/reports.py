"""What a report and `track_memory` cost."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jplace
from benchmarks.pairs import interleave, report, seconds_of, use_gpu


def over_new_arrays(call: Any, count: int, place: str, *, repeat: bool = False) -> float:
    """Each measurement gets new arrays: JAX caches what a first look at one works out."""
    arrays = [jplace.put(np.ones(16 + n % 8, np.float32), place) for n in range(count)]
    if repeat:
        call()
    seconds = seconds_of(call)
    del arrays
    return seconds


def addresses(place: str) -> None:
    """What counting aliases once needs of JAX, by the private name that a report uses."""
    for array in jax.live_arrays(jplace.Place(place).device.client):
        for shard in array._arrays:
            shard.unsafe_buffer_pointer()


def reports(place: str) -> None:
    ours, profile = jplace.memory_report, jax.profiler.device_memory_profile
    peer = "`device_memory_profile()`"

    def timed(*calls: Any, repeat: bool = False) -> list[list[float]]:
        sides = (functools.partial(over_new_arrays, f, 10_000, place, repeat=repeat) for f in calls)
        return interleave(*sides, rounds=11, self_timed=True)

    a, floor, b = timed(ours, functools.partial(addresses, place), profile)
    report("the first report over 10,000 arrays", a, peer, b, at_most=5)
    report("only asking JAX for their addresses", floor, peer, b, is_cost=True)
    a, b = timed(ours, profile, repeat=True)
    report("a later report over the same arrays", a, peer, b, at_most=5)
    calls = [functools.partial(over_new_arrays, ours, n, place) for n in (100_000, 10_000)]
    a, b = interleave(*calls, rounds=5, self_timed=True)
    each = [seconds / 10 for seconds in a]
    report(
        "an array in a first report of 100,000", each, "one of 10,000", b, at_most=1.3, per=10_000
    )


def tracking(place: str) -> None:
    def loss(params: Any, x: jax.Array) -> jax.Array:
        return jnp.mean(functools.reduce(lambda h, w: jnp.tanh(h @ w), params, x) ** 2)

    @jax.jit
    def step(params: Any, x: jax.Array) -> Any:
        return jax.tree.map(lambda w, g: w - 0.01 * g, params, jax.grad(loss)(params, x))

    rng = np.random.default_rng(0)
    initial = jplace.put(
        [rng.standard_normal((128, 128), np.float32) / 11 for _ in range(8)], place
    )
    batch = rng.standard_normal((64, 128), np.float32)

    def train() -> None:
        params = initial
        for _ in range(200):
            params = step(params, jplace.put(batch, place))
        jax.block_until_ready(params)

    def tracked() -> None:
        with jplace.track_memory(place):
            train()

    a, b = interleave(tracked, train, rounds=41)
    work = "a training step under `track_memory`, in a block of 200"
    report(work, a, "an untracked one", b, at_most=1.05, per=200)


if __name__ == "__main__":
    gpu = use_gpu()
    tracking(gpu)
    reports(gpu)
