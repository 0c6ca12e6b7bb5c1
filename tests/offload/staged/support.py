import functools

import jax
import jax.numpy as jnp
import numpy as np

import jplace
from jplace._backend import tuning
from tests.offload.support import assert_close, normal
from tests.support import KIB

BUDGET = 96 * KIB
_RNG = np.random.default_rng(0)
X, Y = (normal(count, 3, rng=_RNG) * 16 for count in (600, 520))  # 13 budgets of pairs.


def pairs(x, y):
    return (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T


def softmin(x, y):
    return -jax.nn.logsumexp(-pairs(x, y), 1)


def loss(x, y):
    return softmin(x, y).mean()


def offloading(budget=BUDGET):
    return functools.partial(jplace.offload, budget=budget)


def plain(function):
    return function


def temporaries(compiled):
    """Without the workspace of CUDA's libraries."""
    return compiled.memory_analysis().temp_size_in_bytes - tuning.workspace_bytes(
        compiled.as_text()
    )


def check(caller, *args, budget=BUDGET, tolerance=1e-4):
    """`caller(wrap, *args)` under `jit` is the same with `offload` as without, and is bounded."""
    ours, theirs = (
        jax.jit(functools.partial(caller, wrap)).lower(*args).compile()
        for wrap in (offloading(budget), plain)
    )
    assert_close(found := ours(*args), expected := theirs(*args), tolerance)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    assert temporaries(ours) <= 3 * budget < temporaries(theirs)


def check_eagerly(caller, *args):
    args = jax.tree.map(jnp.asarray, args)
    expected = jax.jit(functools.partial(caller, plain))(*args)
    assert_close(caller(offloading(), *args), expected)
