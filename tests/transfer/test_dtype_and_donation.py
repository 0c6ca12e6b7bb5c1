import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jplace
from jplace import TransferError
from jplace.testing import assert_no_leak, assert_on
from tests.processes import script
from tests.support import KIB, MIB, failing_late, floats, in_use, room_for
from tools.cuda_standin.controls import counting

SPLIT = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))
TARGETS = [*(p for p in jplace.places() if p.device_id < 2), SPLIT]
FLOATS = [jnp.float32, jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn]


@settings(max_examples=200)
@given(
    call=st.sampled_from([jplace.put, jplace.copy]),
    home=st.sampled_from([None, *TARGETS]),
    target=st.sampled_from(TARGETS),
    old=st.sampled_from(FLOATS[:3]),
    new=st.sampled_from(FLOATS),
    count=st.sampled_from([6, 1 << 17]),
)
def test_conversion_rounds_as_jax_does(call, home, target, old, new, count):
    values = np.random.default_rng(0).uniform(0.1, 100, count).astype(old)
    with jplace.place_guard("cpu"):
        expected = np.array(jnp.asarray(values).astype(new))
    source = values if home is None else jplace.copy(values, home)
    moved = call(source, target, dtype=new)
    if home is None:
        values[:] = 0
    elif call is jplace.copy or old != new:
        source.delete()
    assert_on(moved, target)
    assert (moved.dtype, moved.committed) == (new, True)
    assert jplace.to_numpy(moved).tobytes() == expected.tobytes()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_only_floating_point_leaves_are_converted(wrap, gpu):
    floating = [np.ones(2), 2.5, np.float16(1), jnp.asarray(2.5)]
    others = [np.arange(2), 3, True, np.ones(2, np.complex64), jax.random.key(0), jnp.arange(2)]
    for dtype in (jnp.bfloat16, jnp.float32):
        a, b = wrap(lambda tree, dtype=dtype: jplace.put(tree, gpu, dtype=dtype))(
            (floating, others)
        )
        assert {(x.dtype, x.weak_type) for x in a} == {(np.dtype(dtype), False)}
        assert list(map(jax.typeof, b)) == list(map(jax.typeof, others))


def test_dtypes_as_people_spell_them():
    for given_, name in {
        "bf16": "bfloat16",
        " Float16": "float16",
        "jnp.bfloat16": "bfloat16",
        float: "float32",
        "half": "float16",
        np.dtype(">f4"): "float32",
    }.items():
        assert jplace.put(np.ones(1), dtype=given_).dtype == name
    with jax.enable_x64(True):
        wide = jplace.put(jnp.ones(1, np.float32) / 3, "cpu:1", dtype=np.float64)
    assert wide.dtype == np.float64
    assert jplace.put(wide, "gpu:0", dtype="fp32").tolist() == [np.float32(1) / 3]


@pytest.mark.parametrize(
    "dtype", [np.int8, jnp.int4, "int32", int, bool, complex, "nope", 3, "f8,"]
)
def test_a_bad_dtype_is_named_and_nothing_happens(dtype, transfers):
    x = jnp.ones(2)
    transfers.before = pytest.fail
    for call in (
        lambda x: jplace.put(x, "cpu", dtype=dtype, donate=True),
        lambda x: jplace.copy(x, dtype=dtype),
        jax.jit(lambda x: jplace.put(x, dtype=dtype)),
    ):
        with pytest.raises(TransferError, match="not a floating-point") as caught:
            call(x)
        assert repr(dtype) in str(caught.value)
    pytest.raises(TransferError, jplace.put, x, dtype=np.float64).match("x64")
    assert not x.is_deleted()


def test_conversion_needs_room_for_the_new_width_only(gpu, other):
    for home in (None, "cpu", "gpu_pinned", other):
        source = floats(4 * MIB) if home is None else jplace.copy(floats(4 * MIB), home)
        with room_for(gpu, 2 * MIB):
            pytest.raises(jplace.OutOfMemoryError, jplace.put, source, gpu)
            assert jplace.copy(source, gpu, dtype=jnp.bfloat16).nbytes == 2 * MIB


@pytest.mark.standin
def test_the_card_never_sees_the_old_width():
    script(
        """
        for home in (None, "cpu", "gpu_pinned", "gpu:1"):
            source = np.ones(8 << 20, np.float32)
            source = source if home is None else jplace.copy(source, home)
            half = jplace.copy(source, "gpu:0", dtype="bfloat16")
            assert jax.devices()[0].memory_stats()["largest_alloc_size"] == 16 << 20, home
        before = jax.devices()[0].memory_stats()["num_allocs"]
        jplace.copy(half, "cpu", dtype="float32")
        assert jax.devices()[0].memory_stats()["num_allocs"] == before
        """
    )


@pytest.mark.standin
def test_the_bus_carries_the_new_width(gpu):
    with counting() as counts:
        jplace.copy(floats(4 * MIB), gpu, dtype=jnp.bfloat16)
    assert counts["pinned->device"].nbytes == 2 * MIB


@pytest.mark.parametrize("nbytes", [KIB, MIB])
def test_donation_frees_what_moves_and_only_that(nbytes):
    for home, target in itertools.product(TARGETS, repeat=2):
        source, host = jplace.put(floats(nbytes), home), floats(nbytes)
        key = jplace.put(jax.random.split(jax.random.key(0)), home)
        moved = jplace.put([source, source, host, key], target, donate=True)
        assert source.is_deleted() == key.is_deleted() == (home != target)
        assert all(x.all() for x in [*jplace.to_numpy(moved[:3]), host])


def test_donation_returns_the_memory_though_others_refer_to_the_array():
    before = in_use("cpu:1")
    with jplace.memory_limit("cpu:1", MIB):
        kept = jplace.put(floats(MIB), "cpu:1")
        jplace.put(kept, "cpu", donate=True)
        assert in_use("cpu:1") == before
        jplace.put(floats(MIB), "cpu:1")


def test_a_source_that_also_stays_is_not_freed(gpu):
    x = jplace.put(floats(KIB), gpu)
    for twin in (x, jax.device_put(x, gpu.device)):
        moved = jplace.put([x, twin], ["cpu", gpu], donate=True)
        assert all(each.all() for each in jplace.to_numpy(moved))
    uncommitted = jnp.ones(2)
    assert jplace.put(uncommitted, gpu, donate=True).tolist() == [1, 1]


def test_conversion_in_place_frees_the_old_width(gpu):
    wide, count = jplace.put([floats(KIB), 3], gpu)
    jplace.put([wide, count], gpu, dtype=jnp.bfloat16, donate=True)
    assert wide.is_deleted() and not count.is_deleted()


def test_a_tree_of_flags(gpu):
    tree = {"a": [jnp.ones(2), jnp.ones(2)], "b": jnp.ones(2)}
    for bad in ({"a": True}, "yes", 1):
        pytest.raises(TransferError, jplace.put, tree, "cpu", donate=bad).match("donate")
    jplace.put(tree, "cpu", donate={"a": True, "b": False})
    assert [x.is_deleted() for x in jax.tree.leaves(tree)] == [True, True, False]
    assert jax.jit(lambda x: jplace.put(x, "cpu", donate=True))(tree["b"]).sum() == tree["b"].sum()


def test_a_failed_call_frees_nothing(gpu, transfers):
    tree = jplace.put([floats(KIB), floats(KIB)], gpu)
    with jplace.memory_limit("cpu:1", 0), assert_no_leak("cpu"):
        pytest.raises(
            jplace.OutOfMemoryError, jplace.put, tree, ["cpu", "cpu:1"], donate=True
        ).match("frees only at the end")
    pytest.raises(TransferError, jplace.put, [tree, 2**40], "cpu", donate=True)

    def fail_late(made):
        with jplace.place_guard("cpu"):
            made[0][-1] = failing_late(jnp.ones(2))

    transfers.after = fail_late
    pytest.raises(RuntimeError, jplace.put, tree, "cpu", donate=True).match("late failure")
    assert not any(x.is_deleted() for x in tree)


def test_two_models_take_turns_on_one_card(gpu):
    models = [{"w": floats(6 * MIB, n), "b": floats(2 * MIB, n)} for n in (1, 2)]
    with room_for(gpu, 12 * MIB):
        for turn in range(6):
            on, off = turn % 2, 1 - turn % 2
            held = models[off]
            models[off] = jplace.put(held, "cpu", donate=True)
            models[on] = jplace.put(models[on], gpu, donate=True)
            assert models[on]["w"][0] == on + 1
