"""What is computed again in place of a trip to the host, against `jax.jit`."""

import dataclasses
import functools
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jplace
from jplace._offload.ir.limits import Limits
from jplace._offload.passes.recompute import levels
from tests.conftest import GPU_CLIENT
from tests.offload.compiler.programs import RandomProgram
from tests.offload.support import assert_close, check, layers, mlp, normal, planning_only, within
from tests.support import KIB, MIB, library, slow_after

CARD = jplace.Hardware.of("rtx4090")
PADDING = 2 if GPU_CLIENT else 1  # An array may take twice its size of XLA's pool.


def seeds(quick, count):
    if "OFFLOAD_SEEDS" in os.environ:
        return range(*map(int, os.environ["OFFLOAD_SEEDS"].split(":")))
    return [pytest.param(n, marks=() if n < quick else pytest.mark.slow) for n in range(count)]


def array(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def planned(function, *args, budget, hardware=CARD):
    """The figures are for exact sizes, so XLA's pool is given what it may waste."""
    budget = int(budget * 2 * 16 / 15) if GPU_CLIENT else budget
    with planning_only():
        return jplace.offload(function, budget=budget, hardware=hardware).plan(*args)


def gradient_of(model):
    return jax.grad(lambda weights, x: (model(weights, x) ** 2).mean())


def block(x, w):
    return x + jax.nn.gelu(x @ w[0]) @ w[1]


def looped(weights, x, block=block):
    return functools.reduce(block, weights, x)


def scanned(weights, x):
    return lax.scan(lambda x, w: (block(x, w), None), x, weights)[0]


BLOCK, BLOCKS = (array(1024, 4096), array(4096, 1024)), (array(8, 1024, 4096), array(8, 4096, 1024))


@pytest.mark.parametrize(("model", "weights"), [(looped, [BLOCK] * 8), (scanned, BLOCKS)])
def test_a_gradient_computes_its_activations_again_as_checkpoints_would(model, weights):
    plan = planned(gradient_of(model), weights, array(4096, 1024), budget=256 * MIB)
    # The weights go up twice, and their gradients down. At worst each block's input travels too.
    assert plan.to_device_bytes + plan.to_host_bytes <= (3 * 256 + 2 * 9 * 16) * MIB
    assert 0.1 * plan.flops < plan.recomputed_flops < 0.25 * plan.flops


def test_the_rates_decide_whether_a_product_is_kept_or_computed_again():
    arguments = gradient_of(mlp), [array(1024, 1024)] * 24, array(4096, 1024)
    slow = dataclasses.replace(CARD, flops_per_second=1e11)
    again, kept = (planned(*arguments, budget=256 * MIB, hardware=x) for x in (CARD, slow))
    product = 2 * 4096 * 1024 * 1024
    assert kept.recomputed_flops < product and again.recomputed_flops > 8 * product
    assert again.to_host_bytes < 0.6 * kept.to_host_bytes


def test_the_room_goes_to_what_is_dearest_to_make():
    def model(weights, x):
        for w in weights:
            x = x @ w
            for _ in range(6):
                x = jnp.sin(x)
        return x

    plan = planned(gradient_of(model), [array(256, 256)] * 16, array(4096, 256), budget=256 * MIB)
    assert plan.to_host_bytes == 0  # Of 448 MiB of activations.
    assert 0 < plan.recomputed_flops < 2 * 4096 * 256 * 256 * 4


def test_an_optimizers_many_values_do_not_hide_the_activations():
    optax = library("optax")
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3))

    def model(weights, x):
        return looped(weights, x, lambda x, w: jnp.tanh(x @ w[0] * w[1] + w[2]))

    def step(weights, state, x):
        updates, state = optimizer.update(gradient_of(model)(weights, x), state, weights)
        return optax.apply_updates(weights, updates), state

    weights = [(array(256, 256), array(256), array(256))] * 24
    state = jax.eval_shape(optimizer.init, weights)
    plan = planned(step, weights, state, array(8192, 256), budget=256 * MIB)
    assert plan.to_host_bytes <= 32 * MIB  # Of 384 MiB of activations.


def test_each_of_two_gradients_in_one_step_is_bounded():
    def twice(weights, x):
        gradients = gradient_of(looped)(weights, x)
        return gradient_of(looped)(jax.tree.map(jnp.subtract, weights, gradients), x)

    weights = [(array(256, 1024), array(1024, 256))] * 12
    plan = planned(twice, weights, array(4096, 256), budget=256 * MIB)
    assert plan.to_host_bytes <= 128 * MIB  # Of 2 GiB of activations.


def test_a_users_checkpoints_are_computed_again_once_and_no_more():
    function = gradient_of(functools.partial(looped, block=jax.checkpoint(block)))
    plan = planned(function, [BLOCK] * 8, array(4096, 1024), budget=256 * MIB)
    assert plan.recomputed_flops < 0.01 * plan.flops


def test_what_a_users_policy_saves_in_a_scan_is_kept():
    saving = jax.checkpoint(block, policy=jax.checkpoint_policies.dots_saveable)
    function = gradient_of(lambda w, x: lax.scan(lambda x, w: (saving(x, w), None), x, w)[0])
    plan = planned(function, BLOCKS, array(512, 1024), budget=128 * MIB)
    assert plan.recomputed_flops < 0.01 * plan.flops


def test_a_deep_gradient_agrees_with_jit():
    plan = check(gradient_of(mlp), layers(24), normal(128, 64) * 11, budget=PADDING * 384 * KIB)
    assert plan.recomputed_flops > 4 * 2 * 128 * 64 * 64


@pytest.mark.parametrize("seed", seeds(0, 2))
def test_a_deep_random_program_agrees_with_jit(seed):
    rng = np.random.default_rng(seed)
    program = RandomProgram(rng, depth=(10, 16), has_gradient=True)
    program.blocks = [lambda ws, x, f=f: jnp.tanh(f(ws, x)) for f in program.blocks]
    function = jax.grad(lambda weights, x: jnp.cos(program(weights, x)).sum())
    print(program.names)
    budget = PADDING * int(rng.uniform(256, 768)) * KIB
    with within(budget), jplace.offload(function, budget=budget) as offloaded:
        found = offloaded(program.weights, program.x)
    assert_close(found, jax.jit(function)(program.weights, program.x), 3e-3)


@pytest.mark.parametrize("kind", ["debug", "pure"])
@pytest.mark.parametrize("is_scan", [False, True])
def test_no_callback_runs_twice(kind, is_scan):
    calls = []

    def note(x):
        calls.append(x)
        return np.float32(1)

    def layer(x, w):
        first = lax.stop_gradient(x[0, 0])
        if kind == "pure":
            return jnp.tanh(x @ w * jax.pure_callback(note, array(), first))
        jax.debug.callback(note, first)
        return jnp.tanh(x @ w)

    def model(weights, x):
        if is_scan:
            return lax.scan(lambda x, _: (layer(x, weights[0]), None), x, length=16)[0]
        return looped(weights, x, layer)

    arguments = layers(16), normal(128, 64) * 11
    with jplace.offload(gradient_of(model), budget=PADDING * 384 * KIB) as offloaded:
        found = offloaded(*arguments)
        assert offloaded.plan(*arguments).recomputed_flops > 0
    assert len(calls) == 16
    assert_close(found, jax.jit(gradient_of(model))(*arguments))


def simulation(steps):
    def step(speed, state, _):
        return jnp.sin(state + speed * jnp.roll(state, 1, 0)), state[0, 0]

    def loss(speed, start):
        return lax.scan(functools.partial(step, speed), start, length=steps)[1].sum()

    return jax.grad(loss)


@pytest.mark.parametrize(("steps", "most_passes"), [(200, 2), (9973, 3), (100_000, 5)])
def test_a_long_scans_gradient_keeps_states_on_as_many_levels_as_it_needs(steps, most_passes):
    state = array(1024, 1024)
    plan = planned(simulation(steps), state, state, budget=512 * MIB)
    assert plan.to_device_bytes + plan.to_host_bytes <= 12 * MIB
    assert plan.recomputed_flops <= most_passes * steps * 5 * state.size


@pytest.mark.parametrize("budget_mib", slow_after(1, [128, 48]))
def test_a_long_scans_gradient_with_room_for_few_states_keeps_few_on_the_host(budget_mib):
    """Its columns are independent, but tiles of a few would launch every step many times."""
    state = array(1024, 1024)
    tight, roomy = (
        planned(simulation(20_000), state, state, budget=n * MIB) for n in (budget_mib, 2048)
    )
    assert tight.host_bytes <= 4096 * MIB  # Of 78 GiB of states.
    assert tight.seconds < 4 * roomy.seconds


@pytest.mark.parametrize("seed", seeds(0, 3))
def test_a_random_scans_gradient_agrees_with_jit(seed):
    """Primes leave steps that fill no block."""
    rng = np.random.default_rng(seed)
    steps, reverse = int(rng.choice([37, 64, 101, 240, 307])), bool(rng.integers(2))
    is_nested, has_rows, is_checkpointed, has_noise, uses_states = rng.random(5) < 0.4

    def loss(w, rows, start):
        def step(carry, row):
            state, key, count = carry
            key, own = jax.random.split(key) if has_noise else (key, key)
            state += 0.1 * jnp.tanh(state @ w + (row if has_rows else 0)) - state / (20 + count)
            if has_noise:
                state *= 1 + 0.01 * jax.random.normal(own, state.shape[1:])
            if is_nested:
                state = lax.fori_loop(0, 3, lambda _, x: x + 0.01 * jnp.sin(x), state)
            return (state, key, count + 1), state if uses_states else state.mean(0)

        step = jax.checkpoint(step) if is_checkpointed else step
        (state, *_), seen = lax.scan(step, (start, jax.random.key(0), 0), rows, reverse=reverse)
        seen = jnp.sin(seen).mean(1) if uses_states else seen
        return jnp.cos(state).sum() + (seen * rows).sum()

    arguments = normal(16, 16, rng=rng), normal(steps, 16, rng=rng), normal(64, 16, rng=rng)
    budget = PADDING * int(rng.uniform(160, 256)) * KIB
    plan = check(jax.value_and_grad(loss, (0, 1, 2)), *arguments, budget=budget, tolerance=1e-3)
    if not uses_states:
        assert plan.to_host_bytes < steps * arguments[2].nbytes / 4 + arguments[1].nbytes


@pytest.mark.parametrize("seed", range(50))
def test_the_levels_cover_each_step_once_and_fit_the_room(seed):
    rng = np.random.default_rng(seed)
    steps, room = int(2 ** rng.uniform(1, 20)), int(2 ** rng.uniform(8, 14))
    costs = levels.Costs(*map(int, rng.integers(1, 9, 3)), seconds=0, seconds_a_byte=1)
    runs = levels.cheapest(steps, costs, room, Limits(2 * room, 1, room, CARD))
    assert sum(map(math.prod, runs)) == steps
    assert sum(runs[0][:-1]) * costs.state_bytes + runs[0][-1] * costs.residual_bytes <= room


def test_the_gradient_of_a_large_value_that_a_scan_closes_over_never_exists():
    def loss(x, y):
        kernel = jnp.exp(-((x[:, None] - y[None]) ** 2).sum(-1))
        scaling = lax.scan(lambda u, _: (1 / (1 + kernel @ u), None), x[:, 0] ** 2, length=5)[0]
        return (scaling**2).sum() + (kernel * x[:, :1]).mean()

    x, y = normal(2, 301, 3) * 17
    plan = check(jax.grad(loss, (0, 1)), x, y, budget=PADDING * 192 * KIB, tolerance=1e-3)
    assert plan.to_host_bytes < 301 * 301


@pytest.mark.parametrize(
    "total", [lambda c, d: c * 0.5 + d, lambda c, d: c + d * c[0, 0], lambda c, d: c + d]
)
@pytest.mark.parametrize("end", [lambda c, v: (c.T + 1) @ v, lambda c, v: (c * c).sum(0)])
def test_only_linear_work_moves_into_a_loop_that_only_adds(total, end):
    def function(rows, v):
        first = jnp.outer(v, v)
        return end(lax.scan(lambda c, x: (total(c, jnp.outer(x, v)), None), first, rows)[0], v)

    check(function, normal(3, 200), normal(200), budget=PADDING * 96 * KIB)


TIES = {
    "chamfer": lambda d: d.min(0).mean() + d.min(1).mean(),
    "maximum": lambda d: jnp.sqrt((d.max(0) ** 2).sum()) + jnp.sqrt((d.max(1) ** 2).sum()),
    "top k": lambda d: jnp.linalg.norm(jnp.where(d >= lax.top_k(d.T, 3)[0][:, -1], d, 0).sum(1)),
}


@pytest.mark.skipif(GPU_CLIENT, reason="the stand-in takes minutes, and rounds all tiles alike")
@pytest.mark.parametrize("name", slow_after(1, list(TIES)))
def test_a_value_that_is_computed_again_still_equals_its_own_maximum(name):
    """With these sizes, XLA's products round otherwise in tiles of different shapes."""
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((n, 130), np.float32) for n in (3001, 2003))
    plan = check(jax.grad(lambda a, b: TIES[name](a @ b.T), (0, 1)), a, b, budget=2 * MIB)
    assert name == "top k" or plan.to_host_bytes < 2 * (a.nbytes + b.nbytes)


def test_equal_maxima_of_a_large_value_share_their_gradient():
    a, b = (np.tile(np.round(normal(n, 3) * 64), (2, 1)) for n in (150, 170))
    a[7] = np.nan
    function = jax.grad(lambda a, b: (a @ b.T).max(1).sum() + (a[8:] @ b.T).min(), (0, 1))
    check(function, a, b, budget=PADDING * 128 * KIB)
