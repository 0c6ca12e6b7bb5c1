"""What goes into and comes out of a call under a transformation: types, state and effects."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jplace
from tests.offload.staged.support import BUDGET, X, Y, check, loss, offloading, pairs, plain
from tests.offload.support import assert_close
from tests.support import library


def test_integers_bools_keys_and_trees():
    def function(points, key, count, flags):
        x, y = points["x"], points["y"]
        noisy = pairs(x, y) + jax.random.uniform(key, (len(x), len(y)))
        value = jnp.where(flags, jax.nn.logsumexp(-noisy, 1), count).mean()
        return value, (jax.random.fold_in(key, count), count + 1, ~flags, None)

    def caller(wrap, *args):
        return jax.value_and_grad(wrap(function), has_aux=True)(*args)

    check(caller, {"x": X, "y": Y}, jax.random.key(1), 3, X[:, 0] > 0)


def test_weak_types_and_static_arguments():
    def function(x, rate, axis, label):
        return {label: (x * rate).sum(axis), "rate": 2 * rate, "one": 1.0}

    def types(wrapped):
        x = jnp.ones((4, 3), jnp.bfloat16)
        return jax.make_jaxpr(lambda x, y: [wrapped(x, r, 1, "y") for r in (0.5, y)])(
            x, 2
        ).out_avals

    offloaded = jplace.offload(function, budget=BUDGET, static_argnames="axis")
    assert types(offloaded) == types(jax.jit(function, static_argnums=(2, 3)))
    assert jax.grad(lambda rate: offloaded(np.ones(3), rate, 0, "y")["y"])(2.0) == 3


@pytest.mark.slow
def test_closed_over_tracers_and_arrays():
    shift = jnp.asarray(Y[0])

    def caller(wrap, x, scale):
        return jax.grad(lambda x, s: wrap(lambda x: loss(s * x + shift, Y))(x), (0, 1))(x, scale)

    check(caller, X, 0.5)
    for scale in (0.5, 2.0):
        assert_close(caller(offloading(), X, scale), caller(plain, X, scale))


def test_a_closure_is_traced_anew_for_each_tracer():
    held = []
    offloaded = offloading()(lambda x: (x * held[-1]).sum())

    def caller(scale):
        held.append(scale)
        return offloaded(np.ones(3))

    assert [jax.value_and_grad(caller)(scale) for scale in (1.0, 2.0)] == [(3, 3), (6, 3)]


@pytest.mark.slow
def test_x64():
    with jax.enable_x64(True):
        args = X.astype(np.float64), Y.astype(np.float64)
        check(lambda wrap, *args: jax.grad(wrap(loss))(*args), *args, tolerance=1e-10)


def test_donation_is_ignored():
    offloaded = jplace.offload(lambda x: x + 1, budget=BUDGET, donate_argnums=0)
    x = jnp.ones(4)
    assert jax.jit(lambda x: offloaded(x) + x)(x).tolist() == [3] * 4
    assert jax.grad(lambda x: offloaded(x).sum())(x).tolist() == x.tolist()


def test_refs():
    def function(total, x, y):
        value = loss(x, y)
        total[...] += lax.stop_gradient(value)
        return value

    def caller(wrap, x, y):
        total = jax.new_ref(1.0)
        return jax.grad(lambda x: wrap(function)(total, x, y))(x), total[...]

    check(caller, X, Y)
    outer, offloaded = jax.new_ref(jnp.zeros(())), offloading()(function)
    value = jax.jit(offloaded)(outer, X[:4], Y[:4])
    jax.jit(lambda x: offloaded(outer, x, Y[:4]))(X[:4])
    assert outer[...] == pytest.approx(2 * value)


@pytest.mark.parametrize("around", [jax.jit, plain])
def test_effects_happen_once_and_in_order(around):
    seen, others = [], []  # JAX orders each kind of callback by itself.

    def note(label, *values):
        jax.debug.callback(lambda *_: seen.append(label), *values, ordered=True)

    @jax.custom_vjp
    def watched(x):
        return x

    watched.defvjp(lambda x: (note("rule", x) or x, None), lambda _, g: (note("back", g) or g,))

    def function(x, y):
        note("first")
        value = loss(watched(x), y)
        io_callback(lambda: others.append("io") or np.int32(0), np.int32(0), ordered=True)
        return lax.scan(lambda value, _: (note("step", value) or value**2, None), value, length=2)[
            0
        ]

    def caller(wrap, x):
        note("before")
        return jax.grad(wrap(function))(x, Y[:99]), note("after")

    found = around(functools.partial(caller, offloading()))(X)
    jax.effects_barrier()
    assert seen == ["before", "first", "rule", "step", "step", "back", "after"]
    assert others == ["io"]
    assert_close(found, jax.jit(functools.partial(caller, plain))(X))


def test_an_effect_happens_even_if_no_result_is_used():
    seen = []
    offloaded = offloading()(lambda x: jax.debug.callback(seen.append, x) or x)
    jax.jit(lambda x: (offloaded(x), None)[1])(2.0)
    jax.effects_barrier()
    assert seen == [2]


def test_a_gradient_that_would_repeat_an_effect_raises():
    def function(x):
        return (x * io_callback(lambda: np.float32(2), np.float32(0))).sum()

    assert jax.jit(offloading()(function))(np.ones(3)) == 6
    with pytest.raises(TypeError, match=r"io_callback at .*test_values.py.*as an argument"):
        jax.grad(offloading()(function))(np.ones(3))


def test_nnx_modules_under_nnx_jit_and_grad():
    nnx = library("flax.nnx")

    def function(model, x, y):
        return loss(model(x), y)

    def trained(wrap):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(3, 3, use_bias=False, rngs=rngs),
            nnx.BatchNorm(3, rngs=rngs),
            nnx.Dropout(0.1, rngs=rngs),
        )
        step = nnx.jit(nnx.value_and_grad(wrap(function)))
        return [step(model, X, Y) for _ in range(2)], nnx.state(model)

    assert_close(trained(offloading()), trained(plain), 1e-3)


def test_a_module_from_outside_may_be_read_but_not_changed():
    nnx = library("flax.nnx")
    linear, norm = nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    offloaded = offloading()(lambda linear, norm, x: norm(linear(x)))
    with pytest.raises(TypeError, match=r"changes args\[1\].*nnx.jit"):
        jax.jit(lambda x: (offloaded(linear, norm, x), None)[1])(X)
    assert not norm.mean[...].any()
    nnx.jit(lambda norm, x: offloaded(linear, norm, x))(norm, X)
    assert_close(norm.mean[...], linear(X).mean(0) / 100)


@pytest.mark.slow
def test_equinox_filters():
    eqx = library("equinox")
    model = eqx.nn.MLP(3, 3, 8, 1, key=jax.random.key(0))

    def gradient(wrap):
        function = wrap(lambda model, x, y: loss(jax.vmap(model)(x), y))
        return eqx.filter_jit(eqx.filter_grad(function))(model, X, Y)

    assert_close(gradient(offloading()), gradient(plain))
