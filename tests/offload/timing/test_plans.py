"""What a plan says of time, arithmetic and the host's memory."""

import dataclasses
import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jplace
from jplace._backend import host
from tests.offload.support import assert_close, layers, mlp, normal, planning_only
from tests.support import KIB, MIB, library
from tools.cuda_standin import controls

CARD = jplace.Hardware.of("rtx4090")
WIDTH, COUNT = 8192, 32


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def descend(weights, x):
    gradients = jax.grad(lambda weights: mlp(weights, x).astype(np.float32).sum())(weights)
    return [w - g / 64 for w, g in zip(weights, gradients, strict=True)]


def planned(rows, function=mlp, budget="2GiB", **options):
    """4 GiB of weights."""
    with planning_only():
        offloaded = jplace.offload(function, budget=budget, **options)
        return offloaded.plan([array(WIDTH, WIDTH)] * COUNT, array(rows, WIDTH))


def test_one_row_waits_for_the_bus():
    plan = planned(1, hardware="RTX 4090")
    assert plan.hardware == CARD
    assert plan.copy_seconds == pytest.approx(plan.to_device_bytes / 25e9)
    assert plan.copy_seconds < plan.seconds < 1.05 * plan.copy_seconds
    assert plan.compute_seconds == pytest.approx((4 << 30) / 1008e9, rel=0.1)
    assert "The bus limits this call: a larger batch" in str(plan)
    assert "An estimate for rtx4090" in str(plan)


def test_many_rows_hide_the_copies_behind_the_products():
    plan = planned(8192, hardware=CARD)
    assert plan.flops == pytest.approx(COUNT * 2 * 8192 * WIDTH**2, rel=1e-3)
    assert plan.recomputed_flops == 0
    assert plan.compute_seconds == pytest.approx(plan.flops / 165e12, rel=0.1)
    assert plan.seconds < 1.1 * plan.compute_seconds
    assert "Computing limits this call" in str(plan)


def test_a_large_batch_sends_each_weight_once():
    plan = planned(1 << 15, budget="3GiB", hardware=CARD)  # Each activation has 512 MiB.
    assert plan.to_host_bytes <= 3 * 512 * MIB  # The result, and a few activations of the 32.
    assert plan.to_device_bytes <= (4 << 30) + plan.to_host_bytes


def test_a_training_step_copies_both_ways_while_it_computes():
    plan = planned(8192, descend, "4GiB", hardware=CARD, donate_argnums=0)
    assert plan.to_host_bytes >= 4 << 30
    assert plan.seconds < 1.25 * max(plan.compute_seconds, plan.copy_seconds)


def test_a_device_that_copies_with_its_own_cores_takes_the_sum():
    plan = planned(8192, hardware=dataclasses.replace(CARD, overlaps_copies=False))
    assert plan.seconds == pytest.approx(plan.compute_seconds + plan.copy_seconds, rel=0.05)


def test_a_loop_counts_each_of_its_trips():
    def repeat(count, w, x):
        return lax.fori_loop(0, count, lambda _, x: mlp(w, x), x)

    few, many = (planned(8, functools.partial(repeat, n), hardware=CARD) for n in (100, 1000))
    assert many.flops == pytest.approx(1000 * COUNT * 2 * 8 * WIDTH**2, rel=1e-3)
    assert many.seconds == pytest.approx(10 * few.seconds, rel=0.02)
    assert many.seconds == pytest.approx(many.to_device_bytes / 25e9, rel=0.1)


def test_the_advice_names_small_kernels_intermediates_and_writable_weights():
    def advice(function, *args, **options):
        with planning_only():
            return str(jplace.offload(function, hardware=CARD, **options).plan(*args))

    def recur(x):
        return lax.fori_loop(0, 10_000, lambda _, x: jnp.tanh(x @ x), x)

    def normalized(x):
        for axis in (0, 1) * 3:
            x = jnp.sort(x, axis)
        return x.sum()

    assert "Small kernels" in advice(recur, array(8, 8), budget="1MiB")
    assert "intermediate values" in advice(normalized, array(1 << 15, 1 << 15), budget="1GiB")
    assert "narrower weights" in advice(mlp, [array(8192, 8192)] * 4, array(8192), budget="2GiB")
    weights = list(np.zeros((4, 4096, 4096), np.float32))
    assert "writable NumPy" in advice(mlp, weights, weights[0][0], budget="1GiB")


def test_an_unknown_card_is_refused_at_once():
    with pytest.raises(jplace.SettingsError, match=r"rtx4009.*rtx4090"):
        jplace.offload(mlp, hardware="rtx4009")


def test_a_row_names_the_librarys_line_beside_the_users():
    optax = library("optax")
    with planning_only():
        offloaded = jplace.offload(lambda x: optax.l2_loss(x, 1 - x), budget="1MiB")
        assert "in <lambda>, via optax/" in str(offloaded.plan(array(4096, 4096)))


def test_the_plot_has_copies_and_computing_on_one_axis_of_time():
    pyplot = library("matplotlib.pyplot")
    plan = planned(8192, descend, "4GiB", hardware=CARD)
    ax = plan.plot()
    pyplot.close(ax.figure)
    scale = 1 if ax.get_xlabel() == "estimated seconds" else 1000
    lanes = {x.get_gid(): [np.ptp(p.vertices[:, 0]) for p in x.get_paths()] for x in ax.collections}
    assert ax.get_xlim()[1] == pytest.approx(scale * plan.seconds)
    assert sum(lanes["computing"]) == pytest.approx(scale * plan.compute_seconds)
    assert sum(lanes["to host"]) == pytest.approx(scale * plan.to_host_bytes / 25e9)
    assert sum(lanes["to device"]) == pytest.approx(scale * plan.to_device_bytes / 25e9)


def sorted_both_ways(x):
    return jnp.sort(jnp.sort(jnp.outer(x, x), 0), 1).sum(0)


@pytest.mark.skipif(controls.ACTIVE, reason="tracemalloc sees no pinned memory")
@pytest.mark.parametrize("function", [sorted_both_ways, lambda x: jnp.outer(x, x)])
def test_host_bytes_is_what_a_call_allocates(function):
    x = normal(1024)
    with jplace.offload(function, budget="1MiB") as offloaded:
        offloaded(x)
        jplace.empty_cache()
        tracemalloc.start()
        try:
            offloaded(x)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert 4 * MIB <= peak == pytest.approx(offloaded.plan(x).host_bytes, rel=0.2)


def test_results_that_overwrite_their_donors_take_no_host_memory():
    kept, donated = (planned(8, descend, donate_argnums=each) for each in ((), 0))
    assert donated.host_bytes < 1 << 30 and 4 << 30 <= kept.host_bytes < 5 << 30


@pytest.mark.parametrize(
    ("function", "way_out"),
    [(lambda x: x[:, None] + x, "Return less"), (sorted_both_ways, "A larger budget")],
)
def test_a_call_that_the_host_cannot_hold_raises_before_anything_runs(function, way_out, uploads):
    x = jplace.put(np.ones(1 << 20, np.float32), "cpu")  # 4 TiB for all pairs.
    with planning_only():
        offloaded = jplace.offload(function, budget="512MiB", donate_argnums=0)
        with pytest.raises(jplace.OutOfMemoryError, match=rf"TiB of host memory.*{way_out}"):
            offloaded(x)
        assert "too little to run it" in str(offloaded.plan(x))
    assert not uploads and not x.is_deleted()


def test_a_later_call_is_refused_once_the_host_has_filled(monkeypatch):
    x = np.ones(4200, np.float32)
    with jplace.offload(lambda x: x[:, None] + x, budget="64MiB") as offloaded:
        assert offloaded(x).nbytes > 64 * MIB
        monkeypatch.setattr(host, "memory", lambda: (32 * MIB, 1 << 34))
        monkeypatch.setattr(host, "free_swap_bytes", lambda: 0)
        with pytest.raises(jplace.OutOfMemoryError, match=r"32\.0 MiB is available"):
            offloaded(x)


def rows_and_branches(weights, x):
    def step(h, row):
        return lax.cond(row[0] > 0, lambda: mlp(weights, h), lambda: mlp(weights, h + row)), h

    return lax.scan(step, x[0], x)[1]


@pytest.mark.standin
@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize(
    ("function", "rows"),
    [(mlp, 4), (descend, 64), (rows_and_branches, 3), (lambda w, x: jnp.tanh(x @ w[0]), 1000)],
)
def test_the_driver_copies_what_the_plan_says(function, rows, is_long, request):
    if is_long:
        request.getfixturevalue("long_loops")
    weights, x = layers(), -np.abs(normal(rows, 64))
    with jplace.offload(function, budget=128 * KIB) as offloaded:
        assert_close(offloaded(weights, x), jax.jit(function)(weights, x))
        with controls.counting() as counts:
            offloaded(weights, x)
        plan, copies = offloaded.plan(weights, x), controls.copies(counts)
    up = sum(
        x.nbytes for name, x in copies.items() if name in ("pinned->device", "pageable->device")
    )
    down = sum(
        x.nbytes for name, x in copies.items() if name in ("device->pinned", "device->pageable")
    )
    # A plan spreads the room for branches' weights evenly, but a call keeps only whole ones.
    rounding = rows * weights[0].nbytes if function is rows_and_branches else 0
    assert 0 < up <= plan.to_device_bytes + rounding and down == plan.to_host_bytes
    # A plan counts the slower branch, whose weights may not be the resident ones.
    assert up == plan.to_device_bytes or function is rows_and_branches
