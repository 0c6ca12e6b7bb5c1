"""Rows that a call chooses at run time, and weights of under eight bits."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jplace
from tests.conftest import GPU_CLIENT
from tests.offload.support import assert_close, check, frozen, live_bytes, normal, within
from tests.support import KIB, slow_after
from tools.cuda_standin import controls

COUNT, WIDTH = 32, 64
ROW = WIDTH * WIDTH * 4
EXPERTS = frozen(normal(COUNT, WIDTH, WIDTH))  # 512 KiB.
BUDGET = 16 * ROW


def by_gather(w, ids, x):
    return jnp.einsum("td,tdf->tf", x, w[ids])


def by_ragged_dot(w, ids, x):
    order = jnp.argsort(ids)
    return lax.ragged_dot(x[order], w, jnp.bincount(ids, length=len(w)))[jnp.argsort(order)]


def by_index(w, ids, x):
    return jnp.stack([row @ w[n] for n, row in zip(ids, x, strict=True)])


def by_switch(w, ids, x):
    branches = [functools.partial(lambda n, row: row @ w[n], n) for n in range(len(w))]
    return lax.map(lambda each: lax.switch(each[0], branches, each[1]), (ids, x))


def by_scan(w, ids, x):
    return lax.map(lambda each: each[1] @ w[each[0]], (ids, x))


def by_vmap(w, ids, x):
    return jax.vmap(lambda n, row: row @ w[n])(ids, x)


WAYS = [by_gather, by_ragged_dot, by_index, by_switch, by_scan, by_vmap]


def rows_sent(offloaded, *args, oracle, row=ROW):
    """The other operands take less than a row."""
    before = offloaded.stats().to_device_bytes
    assert_close(offloaded(*args), oracle)
    return (offloaded.stats().to_device_bytes - before) // row


def jitted(function, *args):
    with jplace.place_guard("cpu"):  # XLA's GPU client has no ragged_dot on the stand-in.
        return jplace.to_numpy(jax.jit(function)(*args))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.device
def test_each_expert_that_is_used_is_sent_once_and_then_found(way):
    ids, x = np.array([3, 20, 3, 31, 20, 3], np.int32), normal(6, WIDTH)
    oracle = jitted(by_gather, EXPERTS, ids, x)
    with within(BUDGET), jplace.offload(way, budget=BUDGET) as offloaded:
        assert [rows_sent(offloaded, EXPERTS, ids, x, oracle=oracle) for _ in range(2)] == [3, 0]
        assert 3 * ROW <= offloaded.stats().resident_bytes < 4 * ROW


@pytest.mark.parametrize("way", [by_gather, by_ragged_dot])
@pytest.mark.parametrize("weights", ["read-only", "writable"])
def test_many_tokens_send_each_used_expert_once_though_few_fit(way, weights):
    rng, w = np.random.default_rng(0), EXPERTS if weights == "read-only" else EXPERTS.copy()
    ids, x = 2 * rng.integers(0, 14, 50, np.int32), normal(50, WIDTH)
    oracle, budget = jitted(by_gather, w, ids, x), 12 * ROW
    with within(budget), jplace.offload(way, budget=budget) as offloaded:
        assert rows_sent(offloaded, w, ids, x, oracle=oracle) == len(set(ids))
        assert offloaded.plan(w, ids, x).to_device_bytes >= 14 * ROW


@pytest.mark.parametrize("way", [by_gather, by_ragged_dot])
@pytest.mark.parametrize("room", [5, 50])
def test_a_few_tokens_that_repeat_experts_send_each_once_as_planned(way, room):
    w, ids, x = EXPERTS[:6].copy(), np.arange(12, dtype=np.int32) % 6, normal(12, WIDTH)
    with jplace.offload(way, budget=room * ROW) as offloaded:
        assert offloaded.plan(w, ids, x).to_device_bytes // ROW == 6
        assert rows_sent(offloaded, w, ids, x, oracle=jitted(by_gather, w, ids, x)) == 6


@pytest.mark.parametrize("way", slow_after(2, [by_gather, by_ragged_dot, by_switch]))
@pytest.mark.parametrize("routing", ["skewed", "repeating"])
def test_decoding_sends_little_more_than_an_lru_cache_of_the_budget_would(way, routing):
    rng, count = np.random.default_rng(0), 128
    w, x, odds = frozen(normal(count, WIDTH, WIDTH)), normal(2, WIDTH), 1 / np.arange(1, count + 1)
    lru, ids = functools.lru_cache(count // 2)(int), np.array([0, 1], np.int32)
    with jplace.offload(way, budget=w.nbytes // 2) as offloaded:
        for _ in range(200):
            if routing == "skewed":
                ids = rng.choice(count, 2, False, odds / odds.sum()).astype(np.int32)
            elif rng.random() < 0.5:
                ids = rng.choice(count, 2, False).astype(np.int32)
            assert_close(offloaded(w, ids, x), np.einsum("td,tdf->tf", x, w[ids]))
            list(map(lru, ids.tolist()))
        stats = offloaded.stats()
    assert stats.to_device_bytes <= 1.2 * ROW * lru.cache_info().misses
    assert stats.resident_bytes <= stats.peak_bytes <= w.nbytes // 2


def test_a_scan_over_layers_starts_each_layers_loop_afresh():
    """Its trips are written out, and each donates the first state of the loop over experts."""

    def function(w, ids, x):
        return lax.scan(lambda x, w: (jnp.tanh(by_gather(w, ids, x)), None), x, w)[0]

    w, ids = EXPERTS.reshape(2, 16, WIDTH, WIDTH), np.arange(20, dtype=np.int32) % 7
    check(function, w, ids, normal(20, WIDTH), budget=BUDGET)


def test_a_branch_that_is_larger_than_the_budget_keeps_part_of_its_weights():
    def function(w, flag, x):
        return lax.cond(flag, lambda: functools.reduce(jnp.dot, w, x), lambda: x)

    w, x = [frozen(each) for each in EXPERTS[:24]], normal(1, WIDTH)
    oracle = jitted(function, w, True, x)
    with within(BUDGET), jplace.offload(function, budget=BUDGET) as offloaded:
        first, *later = (rows_sent(offloaded, w, True, x, oracle=oracle) for _ in range(4))
        assert rows_sent(offloaded, w, False, x, oracle=x) == 0
    assert first == 24 and max(later) <= 20


def layers_in_python(w, ids, x):
    for layer, own in zip(w, ids, strict=True):
        x = jnp.tanh(by_gather(layer, own, x))
    return x


def layers_in_a_scan(w, ids, x, way=by_gather):
    return lax.scan(lambda x, each: (jnp.tanh(way(*each, x)), None), x, (w, ids))[0]


def layers_by_number(w, ids, x):
    return lax.fori_loop(0, len(w), lambda n, x: jnp.tanh((x[:, None] @ w[n, ids[n]])[:, 0]), x)


@pytest.mark.parametrize(
    "model",
    [
        layers_in_python,
        layers_in_a_scan,
        functools.partial(layers_in_a_scan, way=by_ragged_dot),
        functools.partial(layers_in_a_scan, way=by_switch),
        layers_by_number,
    ],
    ids=["python", "scan", "scan of ragged_dot", "scan of switch", "fori_loop"],
)
def test_a_deep_models_tables_are_each_small_beside_the_budget(model):
    w = frozen(normal(32, 4, WIDTH, WIDTH))
    ids, x = np.tile(np.array([[2, 2], [0, 0]], np.int32), (16, 1)), normal(2, WIDTH)
    oracle = jitted(layers_in_a_scan, w, ids, x)
    with jplace.offload(model, budget=w.nbytes // 2) as offloaded:
        assert [rows_sent(offloaded, w, ids, x, oracle=oracle) for _ in range(2)] == [32, 0]


def dequantized(w, scales):
    return w.astype(np.float32) * scales[..., None, :]


FORMS = {
    "summed over experts": lambda w, s, ids, x: jnp.einsum("tkd,tkdf->tf", x, w[ids].astype("f")),
    "summed over all": lambda w, s, ids, x: jnp.einsum("tkd,tkdf->f", x, w[ids].astype("f")),
    "shared tokens": lambda w, s, ids, x: jnp.einsum("d,tkdf->ftk", x[0, 0], w[ids].astype("f")),
    "transposed": lambda w, s, ids, x: (w[ids].astype("f").mT @ x[..., None])[..., 0],
    "scaled after": lambda w, s, ids, x: x[..., None, :] @ dequantized(w[ids], s[ids]),
    "scaled before": lambda w, s, ids, x: x[..., None, :] @ dequantized(w, s)[ids],
    "scaled by token": lambda w, s, ids, x: x[..., None, :] @ dequantized(w[ids], x),
    "filled": lambda w, s, ids, x: x[..., None, :] @ jnp.take(w, ids, 0, fill_value=1).astype("f"),
    "ragged and scaled": lambda w, s, ids, x: by_ragged_dot(
        dequantized(w, s), ids.ravel() % COUNT, x.reshape(-1, WIDTH)
    ),
    "its gradient": lambda w, s, ids, x: jax.grad(
        lambda x: jnp.sin(x[..., None, :] @ dequantized(w[ids], s[ids])).sum()
    )(x),
}


@pytest.mark.parametrize("tokens", [2, pytest.param(11, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_however_the_product_is_written_only_its_experts_are_sent(form, tokens):
    rng = np.random.default_rng(0)
    w = frozen(rng.integers(-8, 8, (COUNT, 4 * WIDTH, WIDTH), np.int8)[:, :WIDTH].repeat(1, 0))
    w = frozen(np.tile(w, (8, 1, 1)))
    ids = rng.choice([1, 7, -2, len(w) + 5], (tokens, 2)).astype(np.int32)
    args = w, frozen(normal(len(w), WIDTH) / 16), ids, normal(tokens, 2, WIDTH)
    with jplace.offload(form, budget=w.nbytes // 2) as offloaded:
        assert_close(offloaded(*args), jitted(form, *args))
        others = sum(array.nbytes for array in args[1:])
        assert offloaded.stats().to_device_bytes <= 4 * w[0].nbytes + 2 * others


@pytest.mark.parametrize("rows", [4, 40])
@pytest.mark.parametrize("filled", [0, 0.5, 1])
def test_the_rows_after_the_last_group_are_zero(rows, filled):
    sizes, x = np.zeros(COUNT, np.int32), normal(rows, WIDTH)
    sizes[[5, 9]] = int(rows * filled) // 2
    with jplace.offload(lax.ragged_dot, budget=BUDGET) as offloaded:
        oracle = jitted(lax.ragged_dot, x, EXPERTS, sizes)
        assert rows_sent(offloaded, x, EXPERTS, sizes, oracle=oracle) <= 2


def test_an_expert_that_is_larger_than_the_budget_is_sent_in_tiles():
    w, ids, x = frozen(normal(4, 256, 256)), np.array([2, 1], np.int32), normal(2, 256)
    with within(8 * ROW), jplace.offload(by_gather, budget=8 * ROW) as offloaded:
        oracle = jitted(by_gather, w, ids, x)
        assert rows_sent(offloaded, w, ids, x, oracle=oracle, row=w[0].nbytes) == 2


def test_edited_and_replaced_experts_are_seen(gpu):
    ids, x, w = np.array([3, 20], np.int32), normal(2, WIDTH), EXPERTS.copy()
    before = live_bytes(gpu.device)
    with jplace.offload(by_gather, budget=BUDGET) as offloaded:
        for _ in range(3):
            w *= -2
            assert_close(offloaded(w, ids, x), jitted(by_gather, w, ids, x))
            assert_close(offloaded(frozen(w), ids, x), jitted(by_gather, w, ids, x))
        assert live_bytes(gpu.device) - before < KIB


def test_experts_are_trained_in_their_own_buffers():
    def step(w, ids, x):
        return w - jax.grad(lambda w: jnp.sin(by_gather(w, ids, x)).sum())(w), w[ids[0]]

    ids, x = np.array([3, 20, 3], np.int32), normal(3, WIDTH)
    ours = theirs = EXPERTS
    with jplace.offload(step, budget=BUDGET, donate_argnums=0) as offloaded:
        for _ in range(3):
            (ours, row), (theirs, expected) = offloaded(ours, ids, x), jitted(step, theirs, ids, x)
            assert_close((ours, row), (theirs, expected))


def test_two_functions_keep_one_copy_of_an_expert(gpu):
    ids, x = np.array([3, 20], np.int32), normal(2, WIDTH)
    oracle, before = jitted(by_gather, EXPERTS, ids, x), live_bytes(gpu.device)
    first, second = (jplace.offload(way, budget=BUDGET) for way in (by_gather, by_ragged_dot))
    with first, second:
        assert [rows_sent(x_, EXPERTS, ids, x, oracle=oracle) for x_ in (first, second)] == [2, 0]
        first.close()
        assert rows_sent(second, EXPERTS, ids, x, oracle=oracle) == 0
        assert live_bytes(gpu.device) - before < 3 * ROW


def random_mixture(rng):
    """A product of gathered matrices, with the axes of all its operands in any order."""
    batch = "tk"[: rng.integers(0, 3)]
    sizes = dict(
        zip("tkdfe", map(int, rng.integers([1, 1, 20, 20, 2], [9, 5, 40, 40, 40])), strict=True)
    )
    sizes["r"] = 3

    def some(letters, always=""):
        return "".join(rng.permutation([x for x in letters if rng.random() < 0.7] + list(always)))

    table, rows = some("", "edf"), some(batch + "r", "d")
    gathered = table.replace("e", batch)
    output = some(batch + "r" * ("r" in rows), "f")
    mode, is_scaled = str(rng.choice(["clip", "fill"])), rng.random() < 0.5

    def function(w, scales, ids, x):
        own = jnp.take(
            w, ids, table.index("e"), mode=mode, fill_value=None if mode == "clip" else 2
        )
        if is_scaled:
            scale = jnp.take(scales, ids, table.index("e"), mode="clip")
            own = jnp.tanh(own * scale)
        return jnp.einsum(f"{rows},{gathered}->{output}", x, own)

    def shape(letters):
        return [sizes[letter] for letter in letters]

    scales = normal(
        *(n if x != "d" else 1 for x, n in zip(table, shape(table), strict=True)), rng=rng
    )
    ids = np.asarray(rng.integers(-2, sizes["e"] + 2, shape(batch), np.int32))
    print(table, rows, gathered, output, sizes, mode, is_scaled)
    return function, (
        frozen(normal(*shape(table), rng=rng)),
        scales,
        ids,
        normal(*shape(rows), rng=rng),
    )


SEEDS = range(*map(int, os.environ.get("OFFLOAD_SEEDS", "0:16").split(":")))


@pytest.mark.parametrize("seed", slow_after(3, SEEDS))
def test_a_random_mixture_agrees_with_jit_within_its_budget(seed):
    rng = np.random.default_rng(seed)
    function, args = random_mixture(rng)
    check(function, *args, budget=max(48 * KIB, int(args[0].nbytes * rng.uniform(0.2, 1))))


def quantized_mlp(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w.astype(np.float32) / 16)
    return x


def narrow(shape, dtype=jnp.int4):
    return frozen(np.random.default_rng(0).integers(-2, 2, shape).astype(dtype))


@pytest.mark.parametrize(
    ("dtype", "bits"),
    slow_after(2, [(jnp.int4, 4), (jnp.int2, 2), (jnp.uint4, 4), (jnp.float4_e2m1fn, 4)]),
)
@pytest.mark.parametrize("width", [127, 512], ids=["whole and odd", "in tiles"])
def test_narrow_weights_are_sent_and_kept_packed(dtype, bits, width, uploads):
    weights = [narrow((width, width), dtype) for _ in range(48 if width < 512 else 3)]
    x, packed = normal(1, width), sum(w.size for w in weights) * bits // 8
    oracle = jitted(quantized_mlp, weights, x)
    budget = (480 if GPU_CLIENT else 320) * KIB  # XLA's pool pads the unpacked weight.
    with within(budget), jplace.offload(quantized_mlp, budget=budget) as offloaded:
        assert_close(offloaded(weights, x), oracle, 1e-3)
        assert packed <= sum(uploads) == offloaded.stats().to_device_bytes < packed + 4 * KIB
        uploads.clear()
        assert_close(offloaded(weights, x), oracle, 1e-3)
        assert sum(uploads) == offloaded.plan(weights, x).to_device_bytes < packed


@pytest.mark.device
def test_narrow_experts_are_packed_too():
    w, ids, x = narrow((64, 128, 128)), np.array([3, 20, 3], np.int32), normal(3, 128)

    def function(w, ids, x):
        return by_gather(w.astype(np.float32), ids, x)

    with jplace.offload(function, budget=w.size // 2) as offloaded:
        sent = functools.partial(rows_sent, oracle=jitted(function, w, ids, x), row=128 * 64)
        assert [sent(offloaded, w, ids, x) for _ in range(2)] == [2, 0]


@pytest.mark.standin
def test_the_driver_copies_what_the_statistics_say():
    w, x = narrow((64, 128, 128)), normal(2, 128)

    def function(w, ids, x):
        return by_gather(w.astype(np.float32), ids, x)

    with jplace.offload(function, budget=w.size // 2) as offloaded, controls.counting() as counts:
        for n in range(8):
            offloaded(w, np.array([n % 4, 9], np.int32), x)
        stats = offloaded.stats()
    assert counts["pinned->device"].nbytes == stats.to_device_bytes == 5 * 128 * 64 + 8 * 1032
