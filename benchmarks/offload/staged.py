"""`jit(grad(...))` around an offloaded function, beside hand-written blocks: time and temporaries.

python -m benchmarks staged
python -m benchmarks.offload.staged kernel_sum
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jplace
from benchmarks.offload.loops import LOOP, SMALL_BUDGET, check_values, values_for, waiting
from benchmarks.offload.temporaries import by_rows, distances
from benchmarks.offload.workload import array
from benchmarks.pairs import interleave, report, report_size, use_gpu

Function = Callable[..., Array]


class Case(NamedTuple):
    """`caller(function, *args)` is the library's code, and gives the loss."""

    function: Function
    expert: Function
    caller: Function
    args: tuple[Any, ...]


def squared(function: Function, *args: Array) -> Array:
    return (function(*args) ** 2).mean()


def kernel_sum() -> Case:
    def function(x: Array, y: Array, v: Array) -> Array:
        return jnp.exp(-((x[:, None] - y[None]) ** 2).sum(-1)) @ v

    def expert(x: Array, y: Array, v: Array) -> Any:
        return by_rows(lambda x: function(x, y, v), 64, x)

    return Case(function, expert, squared, (array(8192, 3), array(8192, 3), array(8192)))


def attention() -> Case:
    def function(q: Array, k: Array, v: Array) -> Array:
        scores = jnp.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v)

    def expert(q: Array, k: Array, v: Array) -> Any:
        return by_rows(lambda q: function(q, k, v), 64, q)

    return Case(function, expert, squared, (array(4096, 4, 32),) * 3)


def softmin_in_a_scan() -> Case:
    """Sinkhorn's iterations are the caller's."""

    def function(x: Array, y: Array, g: Array) -> Array:
        return jnp.log(len(y)) - jax.nn.logsumexp(g - distances(x, y), axis=1)

    def expert(x: Array, y: Array, g: Array) -> Any:
        # Without the branch, JAX hoists all the blocks' distances out of the scan, and stores them.
        return by_rows(lambda x: function(x + jnp.where(jnp.isnan(g[0]), 1.0, 0.0), y, g), 256, x)

    def caller(softmin: Function, x: Array, y: Array) -> Array:
        def step(g: Array, _: None) -> tuple[Array, None]:
            return softmin(y, x, softmin(x, y, g)), None

        g = lax.scan(step, jnp.zeros(len(y)), length=4)[0]
        return softmin(x, y, g).mean() + g.mean()

    return Case(function, expert, caller, (array(4096, 3), array(4096, 3)))


CASES = {make.__name__: make for make in (kernel_sum, attention, softmin_in_a_scan)}


def measure(name: str, place: str) -> None:
    case = CASES[name]()
    args = jplace.put(values_for(case.args), place)

    def compiled(function: Function) -> Any:
        gradient = jax.value_and_grad(lambda args: case.caller(function, *args))
        return jax.jit(gradient).lower(args).compile()

    ours = compiled(jplace.offload(case.function, place, budget=SMALL_BUDGET))
    theirs = compiled(case.expert)
    check_values(name, ours(args), theirs(args))
    if (needed := theirs.memory_analysis().temp_size_in_bytes) > SMALL_BUDGET:
        raise AssertionError(f"The expert's {name} needs {needed:,} bytes of {SMALL_BUDGET:,}.")
    our_times, their_times = interleave(waiting(ours, [args]), waiting(theirs, [args]), rounds=7)
    report(f"`{name}`, a steady call", our_times, LOOP, their_times, at_most=1.25)
    temporaries = ours.memory_analysis().temp_size_in_bytes
    report_size(f"`{name}`, XLA's temporaries", temporaries, "the budget", SMALL_BUDGET, 3)


if __name__ == "__main__":
    names = [name for name in sys.argv[1:] if not name.startswith("--")]
    if unknown := set(names) - set(CASES):
        sys.exit(f"No workload {min(unknown)!r}; choose from {', '.join(CASES)}.")
    gpu = use_gpu()
    for name in names or CASES:
        measure(name, gpu)
