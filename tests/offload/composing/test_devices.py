"""One function on several devices."""

import contextlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jplace
from jplace._base.sizes import parse_size
from tests.offload.compiler.programs import RandomProgram, to_offload
from tests.offload.support import (
    assert_close,
    frozen,
    layers,
    live_bytes,
    mlp,
    normal,
    suggested_budget,
    within,
)
from tests.support import KIB, MIB, in_use, library, slow_after
from tools.cuda_standin import controls

BOTH = ["gpu:0", "gpu:1"]
LAYER = 64 * KIB
WEIGHTS, X = layers(32, 128), normal(4, 128)  # 2 MiB.
BUDGET = 20 * LAYER

pytestmark = pytest.mark.skipif(jplace.device_count("gpu") < 2, reason="needs two GPUs")


def jitted(function, *args):
    with jplace.place_guard("cpu"):
        return jplace.to_numpy(jax.jit(function)(*jplace.to_numpy(args)))


@contextlib.contextmanager
def within_each(budget):
    with within(budget, "gpu:0"), within(budget, "gpu:1"):
        yield


def copied(offloaded, *args):
    """The call's result, and its bytes both ways."""
    before, found, after = offloaded.stats(), offloaded(*args), offloaded.stats()
    totals = (x.to_device_bytes + x.to_host_bytes for x in (after, before))
    return found, next(totals) - next(totals)


def scanned(weights, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]


def masked(weights, x):
    mask = jnp.tril(jnp.ones((len(x), len(x))))
    for w in weights:
        x = x + jax.nn.softmax(x @ x.T * mask) @ jnp.tanh(x @ w.T) / 8
    return x


MODELS = {
    "a list": (mlp, WEIGHTS),
    "a scan": (scanned, frozen(np.stack(WEIGHTS))),
    "one matrix": (lambda w, x: (x[:1] @ w).max(1), frozen(np.hstack(WEIGHTS))),
    "closed over": (lambda _, x: mlp(WEIGHTS, x), None),
    "a loop of steps": (lambda w, x: lax.fori_loop(0, 3, lambda _, x: mlp(w, x), x), WEIGHTS),
    "a shared mask": (masked, WEIGHTS),
}


@pytest.mark.parametrize(("function", "weights"), MODELS.values(), ids=MODELS)
@pytest.mark.device
def test_a_model_of_1_6_budgets_stays_on_two_devices(function, weights, gpu):
    oracle = jitted(function, weights, X)
    with within_each(BUDGET), jplace.offload(function, BOTH, budget=BUDGET) as offloaded:
        for _ in range(2):
            found, nbytes = copied(offloaded, weights, X)
            assert_close(found, oracle)
        plan = offloaded.plan(weights, X)
        assert offloaded.stats().resident_bytes >= 2 * MIB
    assert jplace.place_of(found) == gpu and nbytes < LAYER
    assert nbytes == plan.to_device_bytes + plan.to_host_bytes and "gpu:1" in str(plan)


def test_layers_that_a_loop_indexes_stay_on_two_devices():
    def function(weights, x):
        return lax.fori_loop(0, len(weights), lambda n, x: jnp.tanh(x @ weights[n]), x)

    weights = frozen(np.stack(WEIGHTS))
    with within_each(BUDGET), jplace.offload(function, BOTH, budget=BUDGET) as offloaded:
        for _ in range(2):
            found, nbytes = copied(offloaded, weights, X)
            assert_close(found, jitted(mlp, WEIGHTS, X))
    assert nbytes < LAYER


@pytest.mark.standin
def test_the_driver_copies_no_weight_in_a_steady_call():
    weights, x = layers(32, 512), normal(1, 512)
    with jplace.offload(mlp, BOTH, budget="20MiB") as offloaded:
        offloaded(weights, x)
        with controls.counting() as counts:
            assert_close(offloaded(weights, x), jitted(mlp, weights, x))
    assert 0 < sum(count.nbytes for count in controls.copies(counts).values()) < 16 * KIB


def test_only_what_fits_nowhere_streams():
    with within_each(12 * LAYER), jplace.offload(mlp, BOTH, budget=12 * LAYER) as offloaded:
        offloaded(WEIGHTS, X)
        found, nbytes = copied(offloaded, WEIGHTS, X)
    assert_close(found, jitted(mlp, WEIGHTS, X))
    assert 8 * LAYER < nbytes < 26 * LAYER  # One device would send nearly all 32.


def test_a_small_model_uses_only_the_first_device():
    with jplace.offload(mlp, BOTH[::-1], budget=8 * MIB) as offloaded:
        before = live_bytes(jplace.Place("gpu:0").device)
        assert jplace.place_of(offloaded(WEIGHTS, X)) == jplace.Place("gpu:1")
        assert live_bytes(jplace.Place("gpu:0").device) == before


@pytest.mark.parametrize("sizes", [(3, 1), (1, 3)])
@pytest.mark.device
def test_devices_may_differ_in_size_under_the_default_budget(sizes):
    limits = (jplace.memory_limit(x, in_use(x) + n * MIB) for x, n in zip(BOTH, sizes, strict=True))
    weights = [*WEIGHTS, *layers(12, 128)]
    with next(limits), next(limits), jplace.offload(mlp, BOTH) as offloaded:
        offloaded(weights, X)
        found, nbytes = copied(offloaded, weights, X)
    assert_close(found, jitted(mlp, weights, X))
    assert nbytes < LAYER


@pytest.mark.parametrize("full", BOTH)
def test_a_device_with_hardly_any_room_computes_nothing(full, gpu):
    def plan(places):
        with jplace.offload(mlp, places) as offloaded:
            assert_close(found := offloaded(WEIGHTS, X), jitted(mlp, WEIGHTS, X))
            assert jplace.place_of(found) == jplace.Place(places[0])
            return offloaded.plan(WEIGHTS, X)

    (other,) = set(BOTH) - {full}
    with jplace.memory_limit(full, in_use(full) + 256 * KIB), jplace.memory_limit(other, "64MiB"):
        both, alone = plan(BOTH), plan([other])
    assert both.resident_bytes == alone.resident_bytes and both.seconds < 5 * alone.seconds


def test_work_runs_where_the_user_has_put_the_weights(gpu):
    weights = [jplace.put(w, BOTH[n >= 4]) for n, w in enumerate(WEIGHTS[:8])]
    with jplace.offload(mlp, BOTH, budget=LAYER) as offloaded:
        found, nbytes = copied(offloaded, weights, X)
    assert_close(found, jitted(mlp, weights, X))
    assert nbytes < LAYER and jplace.place_of(found) == gpu


def adam_step(params, state, x):
    optax = library("optax")
    loss, gradients = jax.value_and_grad(lambda w: (mlp(w, x) ** 2).sum())(params)
    updates, state = adam().update(gradients, state, params)
    return optax.apply_updates(params, updates), state, loss


def adam():
    return library("optax").adamw(1e-3, eps=1e-3)


@pytest.mark.parametrize("share", [1.5, 4], ids=["fits", "streams"])
def test_a_training_step_keeps_its_state_on_the_devices_if_that_fits(share, gpu):
    params = jplace.copy(WEIGHTS[:12], "cpu")
    with jplace.place_guard("cpu"):
        ours = params, adam().init(params)
    theirs, budget = jplace.to_numpy(ours), int(3 * 12 * LAYER / share)
    with (
        within_each(budget),
        jplace.offload(adam_step, BOTH, budget=budget, donate_argnums=(0, 1)) as step,
    ):
        for _ in range(3):
            *theirs, expected = jitted(adam_step, *theirs, X)
            (*ours, loss), nbytes = copied(step, *ours, X)
            assert_close(loss, expected)
    assert_close(ours, theirs, 1e-3)
    assert params[0].is_deleted() and jplace.place_of(loss) == gpu
    places = {str(jplace.place_of(w)) for w in ours[0]}
    assert (places, nbytes < LAYER) == (({*BOTH}, True) if share < 2 else ({"cpu"}, False))


def test_adapters_are_trained_through_frozen_weights_on_two_devices():
    def step(adapters, weights, x):
        def loss(adapters):
            y = x
            for w, (a, b) in zip(weights, adapters, strict=True):
                y = jnp.tanh(y @ w + y @ a @ b)
            return (y**2).sum()

        return jax.tree.map(lambda p, g: p - g / 8, adapters, jax.grad(loss)(adapters))

    ours = theirs = [(normal(128, 1), normal(1, 128) / 16) for _ in WEIGHTS]
    with jplace.offload(step, BOTH, budget=24 * LAYER, donate_argnums=0) as offloaded:
        for _ in range(3):
            theirs, (ours, nbytes) = (
                jitted(step, theirs, WEIGHTS, X),
                copied(offloaded, ours, WEIGHTS, X),
            )
    assert_close(ours, theirs, 1e-3)
    assert nbytes < LAYER


def test_a_key_value_cache_on_the_first_device_is_updated_there(gpu):
    def decode(weights, cache, x, at):
        for n, w in enumerate(weights):
            cache = cache.at[n, at].set(x @ w)
            x = jnp.tanh(cache[n].sum(0))
        return x, cache

    theirs = X[0], np.zeros((32, 128, 128), np.float32)
    x, cache = X[0], jplace.copy(theirs[1], gpu)
    with jplace.offload(decode, BOTH, budget=24 * LAYER, donate_argnums=1) as offloaded:
        for at in range(2):
            theirs = jitted(decode, WEIGHTS, *theirs[::-1], at)
            (x, cache), nbytes = copied(offloaded, WEIGHTS, cache, x, at)
    assert_close((x, cache), theirs, 1e-3)
    assert jplace.place_of(cache) == gpu and nbytes < 2 * LAYER


def test_effects_happen_once_and_in_order():
    def function(weights, x):
        for n, w in enumerate(weights):
            jax.debug.callback(lambda _, n=n: seen.append(n), x, ordered=True)
            x = mlp([w], x)
        return x

    seen = []
    with jplace.offload(function, BOTH, budget=6 * LAYER) as offloaded:
        assert_close(offloaded(WEIGHTS[:8], X), jitted(mlp, WEIGHTS[:8], X))
    assert seen == list(range(8))


@pytest.mark.parametrize("at", [0, 2, 4])
def test_after_an_interrupt_both_devices_are_as_before(at, transfers):
    def held():
        return [live_bytes(jplace.Place(place).device) for place in BOTH]

    def fail():
        if next(count) == at:
            raise KeyboardInterrupt

    count, before = iter(range(1000)), held()
    with jplace.offload(mlp, BOTH, budget=BUDGET) as offloaded:
        transfers.before = fail
        with pytest.raises(KeyboardInterrupt) as caught:
            for _ in range(2):
                offloaded(WEIGHTS, X)
        assert held() == before, caught
        assert_close(offloaded(WEIGHTS, X), jitted(mlp, WEIGHTS, X))


@pytest.mark.parametrize("places", [[], ["gpu:0", "gpu:0"], ["gpu:0", "cpu"], ["gpu:0", None]])
def test_places_must_be_distinct_devices_of_one_kind(places):
    with pytest.raises(jplace.PlaceError, match="of one kind, each once"):
        jplace.offload(mlp, places)


def somewhere(array, rng):
    place = str(rng.choice(["numpy", "read-only", "cpu", *BOTH], p=[0.1, 0.4, 0.3, 0.1, 0.1]))
    if place in ("numpy", "read-only"):
        return array.copy() if place == "numpy" else frozen(array)
    return jplace.copy(array, place)


SEEDS = range(*map(int, os.environ.get("OFFLOAD_SEEDS", "0:6").split(":")))


@pytest.mark.parametrize("seed", slow_after(1, SEEDS))
def test_a_random_program_agrees_with_jit_on_two_devices(seed):
    rng = np.random.default_rng(seed)
    program = RandomProgram(rng)
    function, donated = to_offload(program, rng)
    total = sum(array.nbytes for array in (*program.weights, program.x))
    budget, x = int(total * 2 ** rng.uniform(-1.5, 0.5)), somewhere(program.x, rng)
    weights = [somewhere(w, rng) for w in program.weights]
    try:
        with jplace.offload(function, BOTH, budget=budget, donate_argnums=donated) as offloaded:
            offloaded.plan(weights, x)
    except jplace.OutOfMemoryError as error:
        budget = parse_size(suggested_budget(error), "budget")
    with jplace.offload(function, BOTH, budget=budget, donate_argnums=donated) as offloaded:
        for _ in range(2):
            expected, found = jitted(function, weights, x), offloaded(weights, x)
            assert_close(found, expected, 2e-3)
            weights = found[0] if donated else weights
        assert offloaded.stats().peak_bytes <= budget
