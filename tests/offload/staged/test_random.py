"""Seeded random graphs of large intermediates, with `jit` and `grad` around `offload`."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
from jplace._base.sizes import parse_size
from tests.offload.compiler.programs import RandomGraph
from tests.offload.staged.support import offloading, plain, temporaries
from tests.offload.support import assert_close, suggested_budget
from tests.support import slow_after
from tools.cuda_standin import controls

# The others must store a whole matrix, such as a scan's rows. The stand-in has other graphs.
FITTING = (0, 1, 40) if controls.ACTIVE else (0, 9, 1, 2, 3, 13, 40)
SEEDS = slow_after(2, [*FITTING, 14])
if "OFFLOAD_SEEDS" in os.environ:
    SEEDS = range(*map(int, os.environ["OFFLOAD_SEEDS"].split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_agrees_with_jax_within_its_budget(seed):
    graph = RandomGraph(np.random.default_rng(seed), scale=3)
    args, nbytes = graph.arguments(), 4 * graph.shape[0] * graph.shape[1]

    def compiled(wrap):
        function = wrap(graph.forward)
        if graph.has_gradient:
            function = functools.partial(pulled_back, function)
        return jax.jit(function).lower(*args).compile()

    def pulled_back(function, *args):
        result, pullback = jax.vjp(function, *args)
        return result, pullback(jnp.broadcast_to(0.5, result.shape))

    try:
        ours = compiled(offloading(budget := nbytes // 4))
    except jplace.OutOfMemoryError as error:
        assert seed not in FITTING
        ours = compiled(offloading(budget := parse_size(suggested_budget(error), "budget")))
    assert_close(ours(*args), compiled(plain)(*args), 2e-3)
    assert temporaries(ours) <= 3 * budget
