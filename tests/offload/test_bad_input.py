"""What `offload` refuses, and what it says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jplace
from jplace._base.sizes import parse_size
from tests.offload.support import assert_close, layers, mlp, normal, suggested_budget
from tests.support import MIB, notes, room_for, slow_after
from tools.cuda_standin import controls

WEIGHTS, X = layers(), normal(4, 64)


def ranks(weights, x):
    y = mlp(weights, x).ravel()
    return lax.sort(jnp.tile(y, 200))  # One axis, along which it cannot be cut.


def in_a_loop(weights, x):
    return lax.fori_loop(0, 2, lambda _, x: x + ranks(weights, x)[-1], x)


@pytest.mark.parametrize("function", [ranks, in_a_loop])
@pytest.mark.parametrize("budget", [1, "64KiB"])
def test_a_budget_that_is_too_small_names_one_that_would_do(function, budget, transfers):
    weights = jplace.copy(WEIGHTS, "cpu")
    transfers.before = lambda: pytest.fail("Something ran.")
    with pytest.raises(jplace.OutOfMemoryError, match=r"\.py:\d+ in ") as caught:
        jplace.offload(function, budget=budget, donate_argnums=0)(weights, X)
    if budget != 1:
        assert f"test_bad_input.py:{ranks.__code__.co_firstlineno + 2} in ranks" in str(
            caught.value
        )
    transfers.before = lambda: None
    found = jplace.offload(function, budget=suggested_budget(caught.value))(weights, X)
    assert_close(found, jax.jit(function)(WEIGHTS, X))


UNCUTTABLE = {
    "sort": lambda x: jnp.sort(jnp.exp(x[:, None] - x).ravel())[-3:],
    "fft": lambda x: jnp.abs(jnp.fft.fft2(x[:, None] * x)).sum(),
    "cholesky": lambda x: jax.vmap(lambda s: jnp.linalg.cholesky(jnp.diag(x * x + s))[-1, -1])(
        x * x
    ),
}


@pytest.mark.parametrize("name", slow_after(1, list(UNCUTTABLE)))
def test_a_refusal_blames_what_cannot_be_cut_and_names_nearly_the_least_budget(name):
    if name != "sort" and controls.ACTIVE:
        pytest.skip("the stand-in has no CUDA libraries")
    function, x = UNCUTTABLE[name], normal(400)
    with pytest.raises(jplace.OutOfMemoryError, match=rf"\({name} of ") as caught:
        jplace.offload(function, budget="100KiB").plan(x)
    enough = parse_size(suggested_budget(caught.value), "budget")
    assert jplace.offload(function, budget=enough).plan(x).peak_bytes <= enough
    with pytest.raises(jplace.OutOfMemoryError, match=rf"\({name} of "):
        jplace.offload(function, budget=int(enough / 1.25)).plan(x)


def test_a_budget_above_the_room_raises_before_anything_runs(gpu):
    weights = jplace.copy(layers(8, 512), "cpu")
    offloaded = jplace.offload(mlp, gpu, budget="1GiB", donate_argnums=0)
    with room_for(gpu, MIB), pytest.raises(jplace.OutOfMemoryError, match="Give a budget below"):
        offloaded(weights, normal(1, 512))
    assert not any(w.is_deleted() for w in weights)


@pytest.mark.parametrize(
    "outside",
    [
        lambda f: jax.jit(f)(WEIGHTS, X),
        lambda f: jax.jit(lambda: f(WEIGHTS, X))(),
        lambda f: jax.grad(lambda w: f(w, X).sum())(WEIGHTS),
        lambda f: jax.jit(lambda x: (f(WEIGHTS, x), None)[1])(X),
        lambda f: jax.grad(jax.jit(lambda w: f(w, X).sum()))(WEIGHTS),
        lambda f: lax.map(lambda x: f(WEIGHTS, x), X),
        lambda f: jax.grad(lambda x: jplace.offload(lambda w: mlp(w, x))(WEIGHTS).sum())(X),
    ],
)
def test_a_transformation_outside_needs_a_budget(outside):
    offloaded = jplace.offload(mlp)
    with pytest.raises(TypeError, match=r"Give a budget.*offload\(jax.grad\(") as caught:
        outside(offloaded)
    assert isinstance(caught.value, jplace.JplaceError)
    assert_close(offloaded(WEIGHTS, X), mlp(WEIGHTS, X))


def test_several_devices_inside_are_refused_with_the_line():
    mesh, rows = Mesh(jax.devices("cpu")[:2], ("rows",)), PartitionSpec("rows")

    def mapped(x):
        return jax.shard_map(jnp.sin, mesh=mesh, in_specs=rows, out_specs=rows)(x)

    def sharded(x):
        return lax.with_sharding_constraint(x, NamedSharding(mesh, rows))

    for function, way_out in ((mapped, "jax.vmap"), (sharded, "Leave that sharding out")):
        with pytest.raises(TypeError, match=rf"\d+ in {function.__name__} uses .*{way_out}"):
            jplace.offload(function, budget=MIB)(X)


def test_what_is_no_array_between_steps_is_refused():
    with pytest.raises(TypeError, match=r"uses create_token.*ordered=True"):
        jplace.offload(lambda x: (lax.create_token(), x)[1], budget=MIB)(X)
    ref = jax.new_ref(jnp.zeros(3))
    with pytest.raises(TypeError, match="Pass the Ref as an argument"):
        jplace.offload(lambda x: x.sum() + ref[0], budget=MIB)(X)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"fn": 3}, TypeError, "not callable"),
        ({"budget": "lots"}, ValueError, "lots"),
        ({"budget": -1}, ValueError, "-1"),
        ({"budget": 0.5}, ValueError, "0.5"),
        ({"place": "gpu:99"}, jplace.PlaceError, "gpu:99"),
        ({"place": "gpu_pinned"}, jplace.PlaceError, "GPU that computes"),
        ({"donate_argnums": "weights"}, TypeError, "Give a position"),
        ({"donate_argnums": True}, TypeError, "Give a position"),
        ({"donate_argnums": 2}, TypeError, "takes 2: weights, x"),
        ({"fn": "gpu:0"}, TypeError, "place='gpu:0'"),
        ({"static_argnums": "x"}, TypeError, "Names go in static_argnames"),
        ({"static_argnums": -3}, TypeError, "takes 2: weights, x"),
        ({"static_argnames": 1}, TypeError, "Positions go in static_argnums"),
        ({"donate_argnames": "weight"}, TypeError, "Did you mean 'weights'"),
        ({"static_argnames": "x", "donate_argnums": 1}, TypeError, "'x' is both static and don"),
        ({"static_argnames": "x"}, TypeError, r"args\[1\] is named static, but cannot be hashed"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words) as caught:
        jplace.offload(**{"fn": mlp, **options})(WEIGHTS, X)
    assert isinstance(caught.value, jplace.JplaceError)


def deleted():
    (array := jnp.ones(3)).delete()
    return array


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: {1, 2}, "cannot be hashed"),
        (lambda: np.array(["text"]), "dtype"),
        (lambda: np.array([1 << 40]), "int32"),
        (deleted, "deleted"),
        (lambda: jax.ShapeDtypeStruct((3,), np.float32), r"\.plan\(\)"),
    ],
)
def test_a_bad_argument_is_named(make, words):
    with pytest.raises(jplace.JplaceError, match=rf"kwargs\['extra'\]\['a'\].*{words}"):
        jplace.offload(lambda x, extra: x + extra["a"], budget=MIB)(X[0, :1], extra={"a": make()})


def test_indexing_a_numpy_weight_in_an_object_says_what_to_do():
    class Model:
        table = normal(10, 4)

        def __call__(self, at):
            return self.table[at]

    with pytest.raises(jax.errors.TracerArrayConversionError) as caught:
        jplace.offload(Model(), budget=MIB)(np.arange(2))
    assert "pass the weight as an argument" in notes(caught.value)


def test_the_users_line_is_found_through_library_code():
    def noise(key):
        return jax.random.permutation(key, 90_000)

    with pytest.raises(jplace.OutOfMemoryError, match=r"test_bad_input.py:\d+ in .*noise"):
        jplace.offload(noise, budget="64KiB")(jax.random.key(0))
