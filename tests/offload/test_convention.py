"""Calling it like `jit`: what is traced, static and donated, and JAX's options and tools."""

import contextlib
import dataclasses
import enum
import functools
import operator
import pathlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jplace
from tests.offload.support import assert_close, layers, mlp, normal
from tests.support import KIB, MIB, library, needs_fast_paths, notes

WEIGHTS, X = layers(), normal(4, 64)
BUDGET = 96 * KIB
both_budgets = pytest.mark.parametrize("budget", [BUDGET, 8 * MIB], ids=["streamed", "whole"])


def counting(function):
    """The function, and the list of its calls' arguments."""
    calls = []

    @functools.wraps(function)
    def counted(*args, **kwargs):
        calls.append((args, kwargs))
        return function(*args, **kwargs)

    return counted, calls


def types_of(tree):
    return jax.tree.map(lambda x: (x.dtype, x.weak_type), tree)


@contextlib.contextmanager
def compilations():
    """JAX's own record of each call to XLA's compiler."""
    seen = []

    def listen(event, *_, **__):
        seen.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@both_budgets
def test_python_numbers_are_traced_with_weak_types(budget):
    def function(weights, x, done, temperature, count):
        y = jnp.where(temperature > 0, mlp(weights, x) * (1 / temperature), x)
        return jnp.where(~done, y, 0), x.astype(jnp.float16) * temperature, count + 1, 3, 0.5

    counted, calls = counting(function)
    offloaded, jitted = jplace.offload(counted, budget=budget), jax.jit(function)
    for numbers in ((True, 0.5, 1), (False, 0.0, 2), (False, 2.0, -7)):
        found, expected = offloaded(WEIGHTS, X, *numbers), jitted(WEIGHTS, X, *numbers)
        assert_close(found, expected, 1e-3)
        assert types_of(found) == types_of(expected)
    assert len(calls) == 1


@pytest.mark.parametrize("donated", ["state", ()])
def test_a_fresh_train_state_and_a_scheduled_rate_compile_nothing_after_two_steps(donated):
    nn, optax = library("flax.linen"), library("optax")
    model, optimizer = nn.Dense(256), optax.adam(1e-3, eps=1e-3)

    def fresh():
        params = {"params": {"kernel": jnp.array(kernel), "bias": jnp.zeros(256)}}
        create = library("flax.training.train_state").TrainState.create
        return create(apply_fn=model.apply, params=params, tx=optimizer)

    def step(state, x, rate):
        gradients = jax.grad(lambda p: rate * (state.apply_fn(p, x) ** 2).sum())(state.params)
        return state.apply_gradients(grads=gradients)

    kernel, rates = normal(64, 256), [0.1 / (n + 1) for n in range(10)]
    state, expected, counts = fresh(), fresh(), []
    with (
        jplace.offload(step, budget="256KiB", donate_argnames=donated) as offloaded,
        compilations() as seen,
    ):
        for rate in rates:
            state = offloaded(state, X, rate)
            counts.append(len(seen))
    assert 0 < counts[1] == counts[-1]
    for rate in rates:
        expected = jax.jit(step)(expected, X, rate)
    assert_close(state, expected, 1e-3)


def repeated(x, times, /, flip=False, *more, scale=1):
    return jnp.tile(-x if flip else x, times) * scale + sum(range(*more, 1))


@pytest.mark.parametrize(
    "options",
    [
        {"static_argnums": (1, 2, 3)},
        {"static_argnums": [1, np.int64(3)], "static_argnames": "flip"},
        {"static_argnums": 3, "static_argnames": ("times", "flip")},
    ],
)
def test_static_arguments_by_position_and_by_name(options):
    counted, calls = counting(repeated)
    offloaded = jplace.offload(budget=MIB, **options)(counted)
    for scale in (1, 2):
        assert_close(offloaded(X, 2, True, -3, scale=scale), repeated(X, 2, True, -3, scale=scale))
        assert_close(offloaded(X, 3, flip=False, scale=scale), repeated(X, 3, scale=scale))
    assert len(calls) == 2


@pytest.mark.parametrize("as_named", [False, True])
def test_static_values_that_are_equal_but_not_alike_get_their_own_traces(as_named):
    values = [1, 1.0, True, 0.0, -0.0, (1,), (True,), float("nan")]
    values += [np.timedelta64(1, "m"), np.timedelta64(60, "s"), np.datetime64("NaT", "D")]
    counted, calls = counting(lambda value: repr(value))
    offloaded = jplace.offload(counted, budget=MIB, static_argnums=0 if as_named else ())
    for value in [*values, *values]:
        assert repr(value) in offloaded(value if as_named else Options(value))
    assert len(calls) == len(values)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x if n else -x,
        lambda x, n: jnp.zeros(n),
        lambda x, n: x.sum(n),
        lambda x, n: x[:n],
        lambda x, n: [x] * n,
        lambda x, n: {1: x}[n],
        lambda x, n: np.sqrt(n),
    ],
)
def test_a_number_whose_value_is_needed_names_static_argnames(use):
    with pytest.raises((TypeError, IndexError)) as caught:
        jplace.offload(lambda x, rate, n: use(x * rate, n), budget=MIB)(X, 0.5, 1)
    assert "static_argnames='n'" in notes(caught.value)
    assert_close(
        jplace.offload(use, budget=MIB, static_argnames="n")(X, 1),
        jax.jit(use, static_argnums=1)(X, 1),
    )


def test_jaxs_own_error_names_the_users_function_and_argument():
    def step(x, options):
        return x if options["train"] else -x

    with pytest.raises(
        TypeError, match=r"(?s)step at \S*test_convention.py.*options_train"
    ) as caught:
        jplace.offload(step, budget=MIB)(X, {"train": True})
    assert "options['train']" in notes(caught.value) and "static_argnames" in notes(caught.value)


@pytest.mark.parametrize("by", ["position", "name"])
@pytest.mark.parametrize("options", [{"donate_argnums": -2}, {"donate_argnames": ["a"]}])
def test_donated_arguments_by_position_and_by_name(options, by):
    a, b = jnp.ones(3), jnp.ones(3)
    offloaded = jplace.offload(lambda a, b: a + b, budget=MIB, **options)
    assert_close(offloaded(a, b) if by == "position" else offloaded(b=b, a=a), 2 * b)
    assert a.is_deleted() and not b.is_deleted()


@pytest.mark.parametrize("jit", ["jax", "flax.nnx"])
def test_a_jitted_function_keeps_its_static_and_donated_arguments(jit):
    jitted = library(jit).jit(
        lambda x, n: x + jnp.ones(n).sum(), static_argnums=1, donate_argnums=0
    )
    assert_close(jplace.offload(jitted, budget=MIB)(x := jnp.array(X), n=3), X + 3)
    assert x.is_deleted()


def test_a_method_or_a_partial_of_a_jitted_function_keeps_the_unbound_options():
    class Model:
        @functools.partial(jax.jit, static_argnums=(0, 2), donate_argnames="x")
        def step(self, x, n):
            return x + jnp.ones(n).sum()

    for function in (Model().step, functools.partial(Model.step, Model())):
        assert_close(jplace.offload(function, budget=MIB)(x := jnp.array(X), 3), X + 3)
        assert x.is_deleted()


def test_a_jit_that_hides_its_options_is_refused():
    jitted = jax.jit(lambda x: x, donate_argnums=0)
    del jitted._jit_info
    with pytest.raises(TypeError, match="without its jit"):
        jplace.offload(jitted)


def test_inside_another_offloaded_function_it_is_called_as_by_jit():
    def inner(table, at, done, times):
        return jnp.tile(jnp.where(~done, table[at], 0), times)

    def outer(wrap):
        wrapped = wrap(inner, static_argnames="times")
        return wrap(lambda at: [wrapped(X, at, done, 2) for done in (True, False)])(np.arange(2))

    assert_close(outer(jplace.offload), outer(jax.jit))


@dataclasses.dataclass(frozen=True)
class Options:
    value: object


class Plain:
    def __init__(self):
        self.w = jnp.ones(4)

    def __call__(self):
        return self.w


class EqualByName:
    def __init__(self):
        self._w = jnp.ones(4)

    def __eq__(self, other):
        return isinstance(other, EqualByName)

    def __hash__(self):
        return 0


@dataclasses.dataclass
class Batch:
    x: object
    scale: object = 1.0
    names: object = ()


@pytest.mark.parametrize(
    "make",
    [
        Plain,
        EqualByName,
        lambda: Plain().__call__,
        lambda: functools.partial(Plain()),
        lambda: functools.partial(mlp, [X]),
        lambda: functools.partial(mlp, x={"model": Plain()}),
        lambda: Options(Plain()),
        lambda: Batch(X, names=[Plain()]),
        lambda: Batch("no array"),
        lambda: type("Config", (dict,), {})(rate=0.1),
        lambda: types.SimpleNamespace(rate=0.1),
        lambda: np.random.default_rng(0),
        lambda: np.random.default_rng(0).normal,
    ],
)
def test_an_object_that_could_change_unseen_is_refused(make):
    with pytest.raises(TypeError, match=r"args\[1\].* is a \w+") as caught:
        jplace.offload(lambda x, model: x, budget=MIB)(X, make())
    assert isinstance(caught.value, jplace.JplaceError)


def test_a_partial_is_known_by_what_it_binds():
    def scaled(params, x, times):
        return params["w"] * x * times

    counted, calls = counting(lambda function, x: function(x))
    offloaded, params = jplace.offload(counted, budget=MIB), {}
    for params["w"] in (jnp.ones(64), jnp.arange(64.0)):
        for _ in range(2):
            function = functools.partial(scaled, params, times=2)
            assert_close(offloaded(function, X), function(X))
    assert len(calls) == 2


def test_a_mutable_dataclass_with_no_arrays_is_not_told_to_be_static():
    with pytest.raises(TypeError, match=r"Use a dict, or a frozen dataclass[^.]*\.$"):
        jplace.offload(lambda x, options: x, budget=MIB)(X, Batch(0.5))


def test_an_nnx_module_may_have_options_that_cannot_be_hashed():
    nnx = library("flax.nnx")

    class Model(nnx.Module):
        def __init__(self, sizes):
            self.sizes, self.options = sizes, Batch(0.5)

    counted, calls = counting(lambda model, x: x[: model.sizes[-1]] * model.options.x)
    offloaded = jplace.offload(counted, budget=MIB)
    for sizes in ([1, 2], [1, 3], [1, 2]):
        assert_close(offloaded(Model(sizes), X), X[: sizes[-1]] / 2)
    assert len(calls) == 2


def test_the_gradient_of_an_integer_has_no_data_and_can_be_passed_on():
    gradient = jax.grad(lambda p: p["w"][p["at"]].sum(), allow_int=True)
    params = {"w": X, "at": np.arange(2)}
    found, expected = jplace.offload(gradient, budget=MIB)(params), jax.jit(gradient)(params)
    assert type(found["at"]) is np.ndarray and found["at"].dtype == expected["at"].dtype
    again = jplace.offload(lambda tree: tree, budget=MIB)(found)
    assert again["at"].shape == (2,) and again["at"].dtype == jax.dtypes.float0
    assert_close(again["w"], expected["w"])


def test_a_plain_object_may_be_named_static_but_not_returned():
    with pytest.raises(TypeError, match="static_argnames='model'"):
        jplace.offload(lambda model: model(), budget=MIB)(model := Plain())
    assert_close(jplace.offload(lambda model: model(), static_argnames="model")(model), model.w)
    with pytest.raises(TypeError, match=r"result\[1\] is a Plain"):
        jplace.offload(lambda x: (x, Plain()), budget=MIB)(X)


def test_functions_and_immutable_values_are_static_and_come_back(gpu):
    mode = enum.Enum("Mode", "TRAIN EVAL")
    dense = library("flax.linen").Dense
    statics = ["text", b"bytes", mode.EVAL, jnp.float16, np.dtype("i2"), gpu, gpu.device, np, ...]
    statics += [mlp, jax.nn.relu, jnp.tanh, jnp.add, np.add, abs, functools.partial(mlp, WEIGHTS)]
    statics += [
        lax.Precision.HIGH,
        jax.P("rows"),
        operator.itemgetter(0),
        range(3),
        frozenset({1}),
        dense(3).apply,
    ]

    def by_value():
        return [Options((1, "a", jax.nn.gelu)), pathlib.PurePath("a/b"), dense(3)]

    counted, calls = counting(lambda x, values: (x + 1, values))
    offloaded = jplace.offload(counted, budget=MIB)
    for x in (X, jnp.asarray(X)):
        assert offloaded(x, [*statics, *by_value()])[1] == [*statics, *by_value()]
    assert len(calls) == 1


def test_a_hashable_object_that_is_edited_is_traced_again():
    @dataclasses.dataclass(unsafe_hash=True)
    class Size:
        rows: int = dataclasses.field(hash=False)

    offloaded, size = jplace.offload(lambda x, size: x[: size.rows], budget=MIB), Size(1)
    for size.rows in (1, 3, 1):
        assert_close(offloaded(X, size), X[: size.rows])


def test_containers_that_put_opens_are_opened_in_arguments_and_results(gpu):
    def step(batch, by_key):
        x = batch.x.rows * batch.scale + by_key[1] - by_key["a"]
        return Batch(types.SimpleNamespace(rows=x), batch.scale + 1, batch.names)

    counted, calls = counting(step)
    offloaded, by_key = jplace.offload(counted, gpu, budget=MIB), {1: X, "a": 2 * X}
    for scale, names in ((2.0, ["a"]), (3.0, ["a"]), (3.0, ["a", "b"])):
        batch = Batch(types.SimpleNamespace(rows=X * scale), scale, names)
        found = offloaded(batch, by_key)
        assert_close(found.x.rows, step(batch, by_key).x.rows)
        assert (float(found.scale), found.names) == (scale + 1, names)
        found.names.append("this result's own")
    assert len(calls) == 2
    shapes = Batch(types.SimpleNamespace(rows=jax.ShapeDtypeStruct(X.shape, X.dtype)))
    assert offloaded.plan(shapes, by_key).peak_bytes >= X.nbytes
    estimate = jplace.estimate_memory(step, shapes, by_key, place=gpu)
    assert estimate.argument_bytes == 3 * X.nbytes + 4


def test_numbers_inside_an_equinox_module_are_static():
    eqx = library("equinox")

    def function(batch, key, rate):
        return batch.names(batch.x, key=key) * rate

    offloaded, key = jplace.offload(function, budget=MIB), jax.random.key(0)
    for dropout in (eqx.nn.Dropout(0.5), eqx.nn.Dropout(0.5, inference=True)):
        batch = Batch(X, names=dropout)
        assert_close(offloaded(batch, key, 2.0), function(batch, key, 2.0))


def test_one_ref_cannot_be_passed_twice():
    def both(a, others):
        a[...] += 1
        others[0][...] += 10

    ref = jax.new_ref(jnp.zeros(1))
    with pytest.raises(ValueError, match=r"args\[0\] and args\[1\]\[0\] are the same Ref"):
        jplace.offload(both, budget=MIB)(ref, [ref])
    assert ref[0] == 0


@contextlib.contextmanager
def updated(option, value):
    before = getattr(jax.config, option)
    jax.config.update(option, value)
    try:
        yield
    finally:
        jax.config.update(option, before)


@pytest.mark.parametrize(
    "option",
    [
        ("jax_random_seed_offset", 3),
        ("jax_threefry_partitionable", False),
        ("jax_enable_x64", True),
    ],
    ids=lambda option: option[0],
)
def test_an_option_that_changes_jits_trace_changes_offloads(option):
    def function(x):
        return x + jax.random.uniform(jax.random.key(0), x.shape)

    offloaded, before = jplace.offload(function, budget=MIB), jax.jit(function)(X)
    assert_close(offloaded(X), before)
    with updated(*option):
        assert_close(offloaded(X), expected := jax.jit(function)(X))
    assert not np.allclose(expected, before)
    assert_close(offloaded(X), before)


@needs_fast_paths
def test_options_that_leave_jits_trace_alone_leave_offloads():
    counted, calls = counting(lambda x: x + 1)
    offloaded = jplace.offload(counted, budget=MIB)
    for context in (contextlib.nullcontext(), jax.debug_nans(True), jax.log_compiles(True)):
        with context:
            offloaded(X)
    assert len(calls) == 1


@pytest.mark.slow  # Every later test would have to compile again.
def test_after_clear_caches_it_is_traced_again():
    scale = 1
    offloaded = jplace.offload(lambda x: x * scale, budget=MIB)
    offloaded(X)
    scale = 2
    jax.clear_caches()
    assert_close(offloaded(X), 2 * X)


@pytest.mark.parametrize("budget", [1, None])
def test_eval_shape_gives_jits_types_and_runs_nothing(transfers, budget):
    def function(weights, x, rate, label="y"):
        return {label: mlp(weights, x) * rate, "rate": rate}

    counted, calls = counting(function)
    offloaded = jplace.offload(counted, budget=budget, donate_argnums=1)
    transfers.before = lambda: pytest.fail("Something ran.")
    found = jax.eval_shape(offloaded, WEIGHTS, x := jnp.asarray(X), 0.5)
    assert found == jax.eval_shape(function, WEIGHTS, x, 0.5)
    assert jax.eval_shape(lambda: offloaded(WEIGHTS, x, 2.0, "z"))["z"] == found["y"]
    closing = jax.eval_shape(lambda w: jplace.offload(lambda x: mlp(w, x))(X), WEIGHTS)
    assert closing == found["y"] and not x.is_deleted() and len(calls) == 2


@pytest.mark.parametrize("budget", [MIB, None])
def test_eval_shape_leaves_modules_and_refs_as_they_are(budget):
    nnx = library("flax.nnx")
    with jplace.place_guard("cpu"):
        norm, ref = nnx.BatchNorm(64, rngs=nnx.Rngs(0)), jax.new_ref(jnp.zeros(()))

    def step(norm, ref, x):
        ref[...] += 1
        return norm(x)

    offloaded = jplace.offload(step, budget=budget)
    assert jax.eval_shape(functools.partial(offloaded, norm, ref), X).shape == X.shape
    assert not norm.mean[...].any() and ref[...] == 0
    offloaded(norm, ref, X)
    assert norm.mean[...].any() and ref[...] == 1


def diverging(weights, x, shift, scale):
    y = mlp(weights[:4], x)
    y = jnp.log(y + shift) / scale
    return mlp(weights[4:], x) + y


@both_budgets
@pytest.mark.parametrize(
    ("option", "numbers", "words"),
    [
        (jax.debug_nans, (-2.0, 1.0), r"\(nan\) .* log"),
        (jax.debug_infs, (2.0, 0.0), r"\(inf\) .* div"),
    ],
    ids=["nan", "inf"],
)
def test_debug_nans_names_the_users_line(option, numbers, words, budget):
    offloaded = jplace.offload(diverging, budget=budget, donate_argnames="x")
    x, line = jnp.array(X), diverging.__code__.co_firstlineno + 2
    with option(True):
        assert_close(offloaded(WEIGHTS, x, 2.0, 1.0), diverging(WEIGHTS, X, 2.0, 1.0))
        with pytest.raises(FloatingPointError, match=rf"{words} at \S*py:{line} in diverging"):
            offloaded(WEIGHTS, x, *numbers)
    assert_close(x, X, 0)


def test_debug_nans_passes_a_nan_that_is_masked_and_names_the_reader_of_one_that_is_given():
    def masked(weights, x):
        return jnp.where(x > 0, mlp(weights, jnp.log(x)[:, :1] * x), 0).max(
            initial=0, where=x[:, :1] > 0
        )

    offloaded = jplace.offload(masked, budget=BUDGET)
    expected = jax.jit(masked)(WEIGHTS, x := X - X[:, :1].mean())
    with jax.debug_nans(True):
        assert_close(offloaded(WEIGHTS, x), expected)
        with pytest.raises(FloatingPointError, match=r"in mlp. It came from an argument"):
            jplace.offload(mlp, budget=BUDGET)(WEIGHTS, X * np.nan)
