"""An offloaded function under JAX's transformations, against the plain function."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jplace
from tests.offload.staged.support import (
    BUDGET,
    X,
    Y,
    check,
    check_eagerly,
    loss,
    offloading,
    pairs,
    plain,
    softmin,
    temporaries,
)
from tests.offload.support import assert_close, frozen, layers, mlp, normal
from tests.support import KIB, slow_after


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e-5, 1e-5),))


@jax.custom_jvp
def rounded(x):
    return jnp.round(x * 0) + x


rounded.defjvp(lambda xs, ts: (rounded(*xs), 3 * ts[0]))


def descend(wrap, x, y):
    return x - jax.grad(wrap(loss))(x, y)


def through_scan(wrap, x, y):
    def run(x, y):
        return lax.scan(lambda x, _: (x * (cost := wrap(loss)(x, y)), cost), x, length=2)[1].sum()

    return jax.grad(run, (0, 1))(x, y)


def through_cond(wrap, x, y):
    return jax.grad(lambda x: lax.cond(x[0, 0] < 99, wrap(loss), lambda x, y: x.sum(), x, y))(x)


def in_a_custom_vjp(wrap, x, y):
    outer = jax.custom_vjp(lambda x: wrap(loss)(x, y))
    outer.defvjp(lambda x: (outer(x), x), lambda x, g: (2 * g * wrap(jax.grad(loss))(x, y),))
    return jax.value_and_grad(outer)(x)


def in_a_custom_jvp(wrap, x, y):
    outer = jax.custom_jvp(wrap(loss))
    outer.defjvp(lambda xs, ts: jax.jvp(wrap(loss), xs, (2 * ts[0], ts[1])))
    return jax.value_and_grad(outer)(x, y)


def with_aux(wrap, x, y):
    def function(x, y):
        nearest = pairs(x, y).argmin(1)
        steps = lax.while_loop(
            lambda c: c < 9, lambda c: 2 * c, lax.stop_gradient(x[0, 0] ** 2 + 1)
        )
        return loss(x, y), {"nearest": nearest, "steps": steps, "is_odd": nearest % 2 == 1}

    def caller(x):  # JAX could not differentiate this callback, if `steps` had a tangent.
        value, aux = wrap(function)(x, y)
        return value * jax.pure_callback(np.sqrt, jax.typeof(value), aux["steps"]), aux

    return jax.value_and_grad(caller, has_aux=True)(x)


def solving(wrap, x, y):
    def solve(x):
        product = wrap(lambda x, v: v + jnp.exp(-pairs(x, x)) @ v / 99)
        return jax.scipy.sparse.linalg.cg(lambda v: product(x, v), x[:, 0], maxiter=9)[0].sum()

    return jax.grad(solve)(x)


def transposing(wrap, x, y):
    product = wrap(lambda v: jnp.exp(-pairs(x, y)) @ v)
    return jax.linear_transpose(product, y)(x)


CALLERS = {
    "value_and_grad": lambda wrap, x, y: jax.value_and_grad(wrap(loss), (0, 1))(x, y),
    "jvp": lambda wrap, x, y: jax.jvp(wrap(softmin), (x, y), (jnp.cos(x), y)),
    "grad of scan": through_scan,
    "has_aux": with_aux,
    "custom_vjp inside": lambda wrap, x, y: jax.grad(
        wrap(lambda x: jax.nn.logsumexp(-clipped(pairs(x, y)), 1).mean())
    )(x),
    "grad of grad": lambda wrap, x, y: jax.grad(lambda y: (descend(wrap, x, y) ** 2).sum())(y),
    "call": lambda wrap, x, y: wrap(softmin)(x, y),
    "vjp": lambda wrap, x, y: jax.vjp(wrap(softmin), x, y)[1](x[:, 0]),
    "linearize": lambda wrap, x, y: jax.linearize(wrap(softmin), x, y)[1](x, jnp.sin(y)),
    "jvp of grad": lambda wrap, x, y: jax.jvp(lambda x: jax.grad(wrap(loss))(x, y), (x,), (x,)),
    "grad of jvp": lambda wrap, x, y: jax.grad(
        lambda x, t: jax.jvp(lambda x: wrap(loss)(x, y), (x,), (t,))[1], (0, 1)
    )(x, jnp.sin(x)),
    "grad of jit": lambda wrap, x, y: jax.grad(jax.jit(wrap(loss)))(x, y),
    "checkpoint": lambda wrap, x, y: jax.grad(jax.checkpoint(lambda x: wrap(loss)(x, y) ** 2))(x),
    "checkpoint inside": lambda wrap, x, y: jax.grad(wrap(jax.checkpoint(loss)))(x, y),
    "while_loop": lambda wrap, x, y: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, descend(wrap, c[1], y)), (0, x)
    ),
    "grad of fori_loop": lambda wrap, x, y: jax.grad(
        lambda y: lax.fori_loop(0, 2, lambda _, x: descend(wrap, x, y), x).var()
    )(y),
    "grad of cond": through_cond,
    "scan inside": lambda wrap, x, y: jax.grad(
        wrap(lambda x: lax.scan(lambda y, _: (y / 2, loss(x, y)), y, length=3)[1].sum())
    )(x),
    "cond inside": lambda wrap, x, y: jax.value_and_grad(
        wrap(lambda x: lax.cond(x[0, 0] < 99, loss, lambda x, y: jnp.sin(pairs(x, y)).var(), x, y))
    )(x),
    "custom_jvp inside": lambda wrap, x, y: jax.grad(
        wrap(lambda x: jax.nn.logsumexp(-rounded(pairs(x, y)), 1).mean())
    )(x),
    "custom_vjp around": in_a_custom_vjp,
    "custom_jvp around": in_a_custom_jvp,
    "cg": solving,
    "linear_transpose": transposing,
    "nested": lambda wrap, x, y: jax.grad(wrap(lambda x: wrap(softmin)(x, y).var()))(x),
    "vmap inside": lambda wrap, x, y: jax.grad(
        wrap(lambda x: jax.vmap(loss, (0, None))(x.reshape(4, -1, 3), y).sum())
    )(x),
}


@pytest.mark.parametrize("caller", slow_after(6, CALLERS))
def test_under_jit(caller):
    check(caller, X, Y)


@pytest.mark.parametrize(
    "name", slow_after(1, ["value_and_grad", "jvp", "has_aux", "grad of grad", "linearize"])
)
def test_with_no_jit_around(name):
    check_eagerly(CALLERS[name], X, Y)


@pytest.mark.device
def test_a_gradient_keeps_only_the_arguments():
    _, pullback = jax.vjp(offloading()(softmin), X, Y)
    assert sum(x.nbytes for x in jax.tree.leaves(pullback)) <= X.nbytes + Y.nbytes


def test_what_fits_gets_no_loop():
    def loops(budget):
        return jax.jit(jplace.offload(loss, budget=budget)).lower(X, Y).as_text().count("while")

    assert loops("64MiB") == 0 < loops(BUDGET)


def test_large_results_and_cotangents_are_outside_the_budget():
    def function(x, y):
        return jax.nn.softmax(-pairs(x, y)) * jax.nn.softmax(jnp.sin(pairs(x, y)), 0)

    def caller(wrap, x, y, cotangent):
        result, pullback = jax.vjp(wrap(function), x, y)
        return result, pullback(cotangent)

    check(caller, X, Y, normal(len(X), len(Y)))


@pytest.mark.slow
def test_large_arguments_and_their_gradients_are_outside_the_budget():
    def function(table, other, tokens):
        logits = jnp.concatenate([table, other]) @ table[tokens].T
        return jax.nn.logsumexp(logits, 0).mean()

    args = normal(3000, 32), normal(1000, 32), np.arange(0, 3000, 15)
    check(lambda wrap, *args: jax.grad(wrap(function), (0, 1))(*args), *args, budget=192 * KIB)


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "budget"), [(24, 128 * KIB), (80, 640 * KIB)])
def test_a_deep_networks_activations_do_not_pile_up(depth, budget):
    """Each is smaller than the budget. The first case goes by rows, and the second by layers."""

    def caller(wrap, weights, x):
        return jax.grad(wrap(lambda weights: mlp(weights, x).var()))(weights)

    check(caller, layers(depth, 16), normal(400, 16) * 20, budget=budget)


@pytest.mark.slow
def test_a_long_scan_inside_keeps_few_states():
    def function(rate, start):
        def step(u, _):
            return u + rate * jnp.sin(jnp.roll(u, 1) - u), None

        return lax.scan(step, start, length=900)[0].var()

    check(lambda wrap, *args: jax.grad(wrap(function))(*args), normal(256) / 20, normal(256))


def test_eager_gradients_compile_once(caplog):
    gradient, x = jax.grad(offloading()(loss)), jnp.asarray(X)
    with jax.log_compiles():
        gradient(x, Y)
        assert "Compiling" in caplog.text
        caplog.clear()
        gradient(x, Y)
    assert "Compiling" not in caplog.text and "tracing" not in caplog.text


@pytest.mark.parametrize("end", ["close", "drop"])
def test_nothing_outlives_the_function(end):
    def make():
        y = jnp.asarray(Y[:9]) + 1
        return offloading()(lambda x: loss(x, y)), weakref.ref(y)

    offloaded, closed_over = make()
    jax.grad(offloaded)(X[:9])
    if end == "close":
        offloaded.close()
        offloaded._function = offloaded.__wrapped__ = None
    else:
        del offloaded
    for _ in range(4):  # Each of JAX's weak caches lets go in a later collection.
        gc.collect()
    assert closed_over() is None


def test_disable_jit_is_ignored():
    with jax.disable_jit():
        found = jax.grad(offloading()(loss))(X, Y)
    assert_close(found, jax.jit(jax.grad(loss))(X, Y))


@pytest.mark.parametrize("platforms", slow_after(1, [None, ["cpu", "cuda"]]))
def test_export(platforms):
    gradient = jax.jit(jax.grad(offloading()(loss)))
    exported = jax.export.export(gradient, platforms=platforms)(X, Y)
    compiled = jax.jit(exported.call).lower(X, Y).compile()
    assert_close(compiled(X, Y), jax.jit(jax.grad(loss))(X, Y))
    assert temporaries(compiled) <= 3 * BUDGET


@pytest.mark.parametrize("budget", slow_after(1, [1, None]))
def test_an_outer_plan_sees_through_a_jitted_caller(budget):
    caller = jax.jit(jplace.offload(loss, budget=budget))
    jax.eval_shape(caller, X[:300], Y)  # JAX keeps that trace.

    def outer(wrapped, x, y):
        return jax.vmap(jax.grad(wrapped), (0, None))(x.reshape(2, 300, 3), y)

    with jplace.offload(lambda x, y: outer(caller, x, y), budget=2 * BUDGET) as offloaded:
        assert_close(offloaded(frozen(X), Y), jax.jit(outer, static_argnums=0)(loss, X, Y))


def test_a_jitted_caller_keeps_its_budget_after_an_outer_plan_has_traced_it():
    caller = jax.jit(offloading()(loss))
    jax.eval_shape(jplace.offload(lambda x, y: caller(x, y) + 1), X, Y)
    assert temporaries(caller.lower(X, Y).compile()) <= 3 * BUDGET
    assert temporaries(jax.jit(plain(loss)).lower(X, Y).compile()) > 3 * BUDGET
