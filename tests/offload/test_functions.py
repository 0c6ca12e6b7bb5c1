"""What an offloaded function may contain. `jax.jit` is the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.layout import Format, Layout

import jplace
from tests.offload.support import assert_close, check, frozen, layers, mlp, normal, within
from tests.support import KIB, MIB, slow_after

WEIGHTS, X = layers(), normal(4, 64) * 2
STACKED = frozen(np.stack(WEIGHTS))
TOTAL, BUDGET = STACKED.nbytes, 96 * KIB
both_budgets = pytest.mark.parametrize("budget", [BUDGET, 8 * MIB], ids=["streamed", "whole"])


def scanned(stacked, x, **options):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), x.sum()), x, stacked, **options)


def test_each_weight_is_either_resident_or_sent_once():
    plan = check(mlp, WEIGHTS, X, budget=BUDGET)
    assert plan.resident_bytes > 0 and plan.to_host_bytes == 0
    assert TOTAL - plan.resident_bytes <= plan.to_device_bytes <= TOTAL


def test_activations_that_fit_wait_on_the_device_for_the_backward_pass():
    plan = check(jax.grad(lambda x, w: mlp(w, x).sum()), X, layers(24), budget=3 * BUDGET)
    # On a GPU a few of the 24 give way to copies that are queued ahead.
    assert plan.to_host_bytes <= 6 * X.nbytes and plan.to_device_bytes > 0


def test_an_array_on_the_place_is_cut_if_xlas_temporaries_for_it_do_not_fit(gpu):
    """XLA's CPU backend widens a 16-bit operand of a product, all of it at once."""
    w, x = jplace.put((normal(256, 128), normal(128, 4)), gpu, dtype=jnp.float16)
    expected = jplace.to_numpy(w @ x)
    with within(BUDGET):
        assert_close(jplace.offload(jnp.matmul, budget=BUDGET)(w, x), expected, 2e-3)


@pytest.mark.parametrize("reverse", [False, True])
def test_layers_under_scan_are_streamed_as_those_in_a_loop(reverse):
    plan = check(functools.partial(scanned, reverse=reverse), STACKED, X, budget=BUDGET)
    assert plan.resident_bytes > 0 and plan.to_device_bytes < TOTAL


@both_budgets
def test_a_long_scan_over_time_with_weights_that_do_not_fit(budget):
    def recurrent(weights, xs):
        return lax.scan(lambda h, x: (h := mlp(weights, h + x), h[0]), xs[0], xs, reverse=True)

    check(recurrent, WEIGHTS, normal(5, 4, 64), budget=budget, tolerance=1e-3)


def test_a_scan_of_no_steps():
    check(lambda w, s, x: scanned(s, mlp(w, x)), WEIGHTS, STACKED[:0], X, budget=BUDGET)


def generate_with_while(weights, table, limit):
    def step(state):
        n, tokens = state
        token = (table @ mlp(weights, table[tokens[n]] * 8)).argmax()
        return n + 1, tokens.at[n + 1].set(token)

    return lax.while_loop(lambda state: state[0] < limit, step, (0, jnp.ones(6, jnp.int32)))


@both_budgets
@pytest.mark.parametrize("limit", [0, 4])
def test_generation_in_a_while_loop(limit, budget):
    table = frozen(normal(512, 64))
    check(generate_with_while, WEIGHTS, table, np.int32(limit), budget=budget)


def test_a_while_loop_under_vmap_stops_each_example_in_its_turn():
    def repeat(weights, x, count):
        return lax.fori_loop(0, count, lambda _, x: mlp(weights, x) * 2, x)

    counts = np.array([0, 2, 1, 3], np.int32)
    check(jax.vmap(repeat, (None, 0, 0)), WEIGHTS, X, counts, budget=BUDGET, tolerance=1e-3)


@both_budgets
def test_a_scan_over_layers_inside_a_fori_loop(budget):
    def repeated(stacked, x):
        return lax.fori_loop(0, 3, lambda _, x: scanned(stacked, x)[0] * 2, x)

    check(repeated, STACKED, X, budget=budget, tolerance=1e-3)


def test_a_fori_loop_that_indexes_stacked_layers():
    def indexed(stacked, x):
        return lax.fori_loop(0, len(stacked), lambda n, x: jnp.tanh(x @ stacked[n]), x)

    assert check(indexed, STACKED, X, budget=BUDGET).to_device_bytes < 1.1 * TOTAL


@both_budgets
def test_branches_share_one_plan(budget):
    def choose(weights, x, which):
        branches = [lambda: mlp(weights, x), lambda: mlp(weights[::-1], x), lambda: -x]
        return lax.switch(which, branches)

    with within(budget), jplace.offload(choose, budget=budget) as offloaded:
        for which in map(np.int32, (0, 1, 2, 0, 7)):
            assert_close(offloaded(WEIGHTS, X, which), jax.jit(choose)(WEIGHTS, X, which))


@both_budgets
def test_gradients_through_remat_and_custom_derivatives(budget):
    @jax.custom_vjp
    def halves_its_gradient(x):
        return x

    halves_its_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

    def loss(weights, x):
        for w in weights:
            x = jax.checkpoint(lambda w, x: halves_its_gradient(jax.nn.relu(x @ w)) + x)(w, x)
        return x.sum()

    check(jax.value_and_grad(loss), WEIGHTS, X, budget=budget)


def test_the_gradient_of_a_scan_over_layers():
    check(jax.grad(lambda s, x: scanned(s, x)[0].sum()), STACKED, X, budget=BUDGET)


@both_budgets
@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_random_keys_go_in_and_come_out(make, budget):
    def dropout(weights, x, key):
        for n in range(2):
            x = mlp(weights[n::2], x) * jax.random.bernoulli(
                jax.random.fold_in(key, n), 0.9, x.shape
            )
        return x, jax.random.split(key, 3)

    with jplace.offload(dropout, budget=budget) as offloaded:
        assert_close(offloaded(WEIGHTS, X, make(1)), jax.jit(dropout)(WEIGHTS, X, make(1)))


def test_keys_are_scanned_over_and_carried():
    def noisy(stacked, x, key):
        def step(carry, each):
            (x, key), (w, own) = carry, each
            noise = jax.random.uniform(own, x.shape) + jax.random.uniform(key, x.shape)
            return (jnp.tanh(x @ w) + noise, jax.random.fold_in(key, 1)), own

        def once(carry, _):
            return lax.scan(step, carry, (stacked, jax.random.split(carry[1], len(stacked))))

        return lax.scan(once, (x, key), length=2)

    key = jax.random.key(0)
    assert_close(
        jplace.offload(noisy, budget=BUDGET)(STACKED, X, key), jax.jit(noisy)(STACKED, X, key)
    )


@both_budgets
def test_ordered_callbacks_run_once_each_and_in_order(budget):
    printed, written = [], []

    def logged(weights, x):
        for n, w in enumerate(weights):
            jax.debug.callback(lambda _, n=n: printed.append(n), x[0, 0], ordered=True)
            x = jnp.tanh(x @ w)
            io_callback(lambda n=n: written.append(n), None, ordered=True)
        return x

    jplace.offload(logged, budget=budget)(WEIGHTS, X)
    assert printed == written == list(range(len(WEIGHTS)))


@both_budgets
def test_refs_inside_and_as_arguments(budget):
    def counted(weights, x, total):
        largest = jax.new_ref(jnp.zeros(3))

        def step(n, x):
            largest[n] = (x := mlp(weights, x) * 2).max()
            total[...] += x.sum(0)
            return x

        return lax.fori_loop(0, 3, step, x), largest[...]

    ours, theirs = (jax.new_ref(jnp.ones(64)) for _ in range(2))
    found = jplace.offload(counted, budget=budget)(WEIGHTS, X, ours)
    expected = jax.jit(counted)(WEIGHTS, X, theirs)
    assert_close((found, ours[...]), (expected, theirs[...]), 1e-3)


TABLE, TOKENS = frozen(normal(2000, 32) * 20), np.array([5, 1999, -1, 700, 5], np.int32)


def tied(table, tokens):
    return jnp.tanh(table[tokens]) @ table.T


def test_a_tied_embedding_larger_than_the_budget_is_sent_once():
    plan = check(lambda *x: tied(*x).argmax(-1), TABLE, TOKENS, budget=TABLE.nbytes // 2)
    logits = plan.to_host_bytes  # Any that leave come back once.
    assert plan.to_device_bytes + plan.resident_bytes - logits < 1.05 * TABLE.nbytes
    assert logits <= 4 * len(TOKENS) * len(TABLE)


def test_its_gradient():
    def loss(table, tokens):
        return jax.nn.log_softmax(tied(table, tokens))[:, 3].mean()

    check(jax.value_and_grad(loss), TABLE, TOKENS, budget=TABLE.nbytes // 2)


def test_one_array_passed_twice_counts_once():
    def twice(a, b, x):
        return x @ a @ b

    w = frozen(normal(64, 64))
    assert check(twice, w, w, X, budget=MIB).resident_bytes == w.nbytes


@pytest.mark.parametrize("stored", [np.float16, np.int8])
def test_weights_travel_as_they_are_stored_and_are_cast_where_used(stored):
    def cast_first(weights, x):
        return mlp([w.astype(jnp.float32).T / 30 for w in weights], x)

    weights = [frozen((w * 30).astype(stored)) for w in layers(24)]
    plan = check(cast_first, weights, X, budget=BUDGET)
    assert plan.to_host_bytes == 0
    assert plan.to_device_bytes <= sum(w.nbytes for w in weights) + X.nbytes


def test_a_bfloat16_product_in_tiles_is_rounded_once():
    a, b = (normal(*shape).astype(jnp.bfloat16) for shape in ((4, 8192), (8192, 8)))
    exact = (a.astype(np.float64) @ b.astype(np.float64)).astype(jnp.bfloat16)
    assert_close(jplace.offload(jnp.matmul, budget="64KiB")(a, b), exact, 2**-8)


@pytest.mark.parametrize(
    "dtype", slow_after(2, [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float16, jnp.float8_e5m2])
)
@pytest.mark.parametrize("operation", ["sum", "product", "dot"])
def test_narrow_floats_that_are_combined_across_tiles_are_rounded_once(operation, dtype):
    x = np.random.default_rng(0).random((8192, 64)) / 32
    if operation == "product":  # Each tile's own product is out of range, or loses its last bits.
        x = np.ones_like(x)
        x[:4096:64], x[4096::64] = 1.5, 0.625
    x = x.astype(dtype)
    ones, wide = np.ones(len(x), dtype), x.astype(np.float64)
    function, exact = {
        "sum": (lambda x: lax.reduce_sum(x, [0]), wide.sum(0)),
        "product": (lambda x: lax.reduce_prod(x, [0]), wide.prod(0)),
        "dot": (lambda x: lax.dot(ones, x), wide.sum(0)),
    }[operation]
    found = jplace.offload(function, budget="256KiB")(x)
    assert found.dtype == dtype
    np.testing.assert_allclose(
        np.asarray(found, np.float64), exact, rtol=0.51 * float(jnp.finfo(dtype).eps)
    )


def test_a_bfloat16_bias_gradient_is_as_exact_as_under_jit():
    x = (np.random.default_rng(0).random((16384, 64)) / 10).astype(jnp.bfloat16)
    gradient = jax.grad(lambda b, x: (0.5 * (x + b).astype(np.float32) ** 2).sum())

    def error(function):
        found = np.asarray(function(np.zeros(64, x.dtype), x), np.float64)
        return np.abs(found / x.astype(np.float64).sum(0) - 1).max()

    assert error(jplace.offload(gradient, budget="256KiB")) <= max(error(jax.jit(gradient)), 2**-8)


def test_an_inner_device_put_of_all_weights_moves_none_early(gpu):
    check(lambda w, x: mlp(jax.device_put(w, gpu.device), x), WEIGHTS, X, budget=BUDGET)


def test_an_offloaded_function_inside_another_is_part_of_its_plan():
    inner = jplace.offload(mlp, budget="1GiB")
    with within(BUDGET):
        found = jplace.offload(jax.grad(lambda w: inner(w, X).sum()), budget=BUDGET)(WEIGHTS)
    assert_close(found, jax.jit(jax.grad(lambda w: mlp(w, X).sum()))(WEIGHTS))


@both_budgets
def test_results_of_every_kind(budget):
    def mixed(weights, x, empty):
        y = mlp(weights, x)
        return [y, y, x, weights[0], empty + 1, y > 0, y * 1j, jnp.sin(1.0), jnp.zeros((90, 90))]

    args = WEIGHTS, X, np.zeros((0, 3), np.float32)
    found, expected = jplace.offload(mixed, budget=budget)(*args), jax.jit(mixed)(*args)
    assert_close(found, expected)
    assert list(map(jax.typeof, found)) == list(map(jax.typeof, expected))


def test_64_bit_types_follow_jaxs_setting():
    weights = [w.astype(np.float64) for w in WEIGHTS]
    offloaded = jplace.offload(mlp, budget=2 * BUDGET)
    assert_close(offloaded(weights, X), jax.jit(mlp)(weights, X))
    with jax.enable_x64():
        assert_close(offloaded(weights, X), jax.jit(mlp)(weights, X), 1e-12)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4, jnp.float4_e2m1fn, jnp.float8_e4m3fn])
@both_budgets
def test_weights_of_under_a_byte(dtype, budget):
    def function(weights, x):
        return mlp([w.astype(np.float32) / 8 for w in weights], x)

    weights = [frozen(np.abs(w * 8).astype(dtype)) for w in layers(32 if budget == BUDGET else 2)]
    assert_close(jplace.offload(function, budget=budget)(weights, X), jax.jit(function)(weights, X))


def test_an_array_on_the_place_may_have_its_own_layout(gpu):
    by_columns = jax.device_put(WEIGHTS[0], Format(Layout((1, 0)), gpu.sharding))
    weights = [by_columns, *WEIGHTS[1:]]
    assert_close(jplace.offload(mlp, gpu, budget=BUDGET)(weights, X), mlp(WEIGHTS, X))


def test_a_mixture_of_experts_and_its_gradient():
    def loss(experts, x):
        return jnp.sin(lax.ragged_dot(x, experts, np.array([1, 0, 2, 0, 0, 0, 0, 1]))).sum()

    check(jax.value_and_grad(loss, (0, 1)), STACKED, X, budget=BUDGET)


@pytest.mark.parametrize("length", [40, 300], ids=["short", "long"])
def test_a_recurrent_networks_gradient_is_summed_on_the_device(length):
    def loss(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0].sum()

    w, xs = frozen(normal(128, 128)), normal(length, 6, 128) / 9
    plan = check(jax.grad(loss), w, xs, budget=8 * w.nbytes, tolerance=1e-3)
    assert plan.to_host_bytes < 2 * w.nbytes + 8 * xs.nbytes
