"""Scans whose states are too large to keep, and which sum over the batch in their bodies."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jplace
from tests.offload.staged.support import check, offloading
from tests.offload.support import normal
from tests.support import KIB, slow_after

BATCH, WIDTH, BUDGET = 4099, 16, 192 * KIB  # One state takes 256 KiB.
SEEDS = range(*map(int, os.environ.get("OFFLOAD_SEEDS", "0:6").split(":")))


@pytest.mark.parametrize("seed", slow_after(2, SEEDS))
def test_a_random_scans_gradient_is_cut_along_the_batch(seed):
    rng = np.random.default_rng(seed)
    is_shared, has_bias, has_outputs, is_checkpointed, needs_the_loss, reverse = rng.random(6) < 0.5

    def loss(shared, stacked, biases, x):
        def step(state, layer):
            w, bias = layer
            state += jnp.tanh(state @ (w + shared if is_shared else w) + has_bias * bias)
            return state, jnp.sin(state).sum(0) if has_outputs else bias

        step = jax.checkpoint(step) if is_checkpointed else step
        state, outputs = lax.scan(step, x, (stacked, biases), reverse=bool(reverse))
        total = (state**2).mean() + (shared**2).sum() + (outputs * biases).mean() / BATCH
        return jnp.log1p(total) if needs_the_loss else total

    shapes = (WIDTH, WIDTH), (5, WIDTH, WIDTH), (5, WIDTH), (BATCH, WIDTH)
    args = [normal(*shape, rng=rng) for shape in shapes]
    gradient = lambda wrap, *args: jax.value_and_grad(wrap(loss), (0, 1, 2))(*args)  # noqa: E731
    check(gradient, *args, budget=BUDGET)


def summing(update):
    def function(first, x):
        def step(carry, _):
            total, state = carry
            return (update(total, state.T @ state), jnp.sin(state)), None

        return lax.scan(step, (first, jnp.cos(x)), length=3)[0][0]

    return function


def test_a_sums_first_value_and_other_terms_count_once():
    function = summing(lambda total, term: total / 2 - term + 1e3)
    first, x = 1e4 * normal(WIDTH, WIDTH), normal(4 * BATCH, WIDTH)
    check(lambda wrap, *args: wrap(function)(*args), first, x, budget=BUDGET)


@pytest.mark.parametrize("update", [lambda s, t: s + t * t, lambda s, t: jnp.maximum(s, t)])
def test_a_body_that_needs_the_whole_sum_is_not_cut(update):
    function = jax.jit(offloading(BUDGET)(summing(update)))
    with pytest.raises(jplace.OutOfMemoryError):
        function.lower(normal(WIDTH, WIDTH), normal(4 * BATCH, WIDTH))
