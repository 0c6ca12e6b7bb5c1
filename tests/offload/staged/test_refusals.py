"""What a call under a transformation cannot do, with the way out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jplace
from jplace._base.sizes import parse_size
from tests.offload.staged.support import BUDGET, X, Y, check, loss, offloading, pairs, softmin
from tests.offload.support import suggested_budget

STACK = X.reshape(2, -1, 3)


@pytest.mark.parametrize(
    "outside",
    [
        lambda f: jax.vmap(f, (0, None))(STACK, Y),
        lambda f: jax.vmap(jax.jit(f), (0, None))(STACK, Y),
        lambda f: jax.jit(jax.vmap(jax.grad(f), (0, None)))(STACK, Y),
        lambda f: jax.vmap(lambda x: lax.map(lambda x: f(x, Y), x[None]))(STACK),
        lambda f: jax.jacfwd(f)(X[:2], Y),
        lambda f: jax.jacrev(lambda x: f(x, Y) * x)(X[:2]),
    ],
)
def test_vmap_says_to_move_it_inside(outside):
    with pytest.raises(TypeError, match=r"under vmap.*offload\(jax.vmap\(loss") as caught:
        outside(offloading()(loss))
    assert isinstance(caught.value, jplace.JplaceError)


def test_a_vmap_of_one_multiplies_nothing():
    def caller(wrap, x, y):
        return jax.jacrev(wrap(loss))(x, y)

    check(caller, X, Y)


def test_a_vmap_that_does_not_reach_the_call_is_no_matter():
    offloaded = offloading()(jnp.sum)
    assert jax.jit(jax.vmap(lambda s: s * offloaded(np.ones(3))))(np.arange(2)).tolist() == [0, 3]


def test_a_budget_that_is_too_small_names_the_line_and_one_that_would_do():
    def function(x, y):
        return jnp.sort(pairs(x, y).ravel())[::999]

    with pytest.raises(jplace.OutOfMemoryError, match=r"test_refusals.py:\d+.*\(sort of") as caught:
        jax.jit(offloading()(function))(X, Y)
    budget = suggested_budget(caught.value)
    jax.jit(offloading(budget)(function)).lower(X, Y)
    assert parse_size(budget, "budget") < 3 * 4 * len(X) * len(Y)


@pytest.mark.slow
def test_the_budget_that_a_refusal_names_bounds_a_gradient():
    def caller(wrap, x, y):
        return jax.value_and_grad(wrap(loss), (0, 1))(x, y)

    with pytest.raises(jplace.OutOfMemoryError, match=r"^loss does not fit .* 64 B") as caught:
        check(caller, X, Y, budget=64)
    budget = parse_size(suggested_budget(caught.value), "budget")
    assert budget < BUDGET
    check(caller, X, Y, budget=budget)


def test_forward_mode_through_a_custom_vjp_raises_as_in_jax():
    function = jax.custom_vjp(lambda x: 2 * x)
    function.defvjp(lambda x: (2 * x, None), lambda _, g: (g,))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(offloading()(function), (1.0,), (1.0,))


def test_symbolic_shapes():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    with pytest.raises(TypeError, match=r"args\[0\] has the symbolic shape \(n, 3\)"):
        jax.export.export(jax.jit(offloading()(softmin)))(x, Y)


def test_an_array_in_host_memory(gpu):
    with pytest.raises(TypeError, match=r"args\[1\] is in host memory.*offload\(jax.grad"):
        jax.grad(offloading()(loss))(X, jplace.put(Y, "gpu_pinned"))


def test_shard_map_inside():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
    function = jax.shard_map(jnp.sin, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    with pytest.raises(TypeError, match="Offload the function that it maps"):
        jax.jit(offloading()(function))(X)
