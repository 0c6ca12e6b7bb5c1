"""The check that the other tests of `offload` rely on can fail."""

import jax
import pytest

import jplace
from tests.offload.support import layers, mlp, normal, within


def test_within_fails_if_it_saw_no_launch(gpu):
    with pytest.raises(AssertionError, match="No launch"), within(1 << 30):
        jax.jit(mlp)(layers(), normal(4, 64))
        jplace.synchronize(gpu)


def test_within_fails_past_the_budget_even_for_a_plan_made_earlier():
    args = [w.copy() for w in layers()], normal(4, 64)
    with jplace.offload(mlp, budget="1MiB") as offloaded:
        offloaded(*args)
        with pytest.raises(AssertionError, match="<= 65536"), within(65536):
            offloaded(*args)
