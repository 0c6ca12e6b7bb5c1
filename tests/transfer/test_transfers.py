import itertools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jplace
from jplace import PlaceError, TransferError
from jplace.testing import assert_no_leak, assert_on
from tests.processes import run, script
from tests.support import GIB, KIB, MIB, at_offset, floats, needs_fast_paths, slow, slow_after

PLACES = jplace.places()[:2] + [p for p in jplace.places()[2:] if p.device_id < 2]
CALLS = {
    "put": jplace.put,
    "copy": jplace.copy,
    "copy_async": lambda tree, target: jplace.copy_async(tree, target).result(),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def sharding(spec, kind="device", platform="cpu"):
    mesh = jax.sharding.Mesh(jax.devices(platform), "x")
    return jax.NamedSharding(mesh, jax.P(*spec), memory_kind=kind)


@every_call
@pytest.mark.parametrize("count", [6, 1 << 17])
def test_every_pair_of_places(call, count):
    data = np.arange(count, dtype=np.float32)
    for first, second in itertools.product(PLACES, repeat=2):
        source = call(data, first)
        moved = call(source, second)
        back = call(moved, first)
        for array, place in ((source, first), (moved, second), (back, first)):
            assert (jplace.place_of(array), array.committed) == (place, True)
            assert ("<host>" in str(jax.typeof(array))) == (place.memory_kind == "pinned_host")
            np.testing.assert_array_equal(jplace.to_numpy(array), data)
        # Whether CUDA computes on pinned arrays eagerly is JAX's business; on the device it must.
        home = jplace.Place(second.device)
        np.testing.assert_array_equal(
            call(moved, home) + jax.device_put(data, home.device), 2 * data
        )
        if second.device.platform == "cpu":
            np.testing.assert_array_equal(moved + call(data, second), 2 * data)


DTYPES = [
    *map(
        np.dtype,
        [
            "?",
            "i1",
            "u1",
            "i2",
            "i4",
            "u4",
            "i8",
            "u8",
            "f2",
            "f4",
            "f8",
            "c8",
            "c16",
            ">i2",
            ">i8",
            ">f4",
            ">f8",
        ],
    ),
    *map(np.dtype, (jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4)),
]
VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[::2] if a.ndim else a,
    lambda a: a[..., ::-1] if a.ndim else a,
    lambda a: np.broadcast_to(a, (2, *a.shape)),
]


@settings(max_examples=400)
@given(
    dtype=st.sampled_from(DTYPES),
    shape=st.lists(st.integers(0, 5), max_size=3)
    | st.sampled_from([[200, 200], [40_000], [300, 1000], [7, 90_000]]),
    view=st.sampled_from(VIEWS),
    offset=st.sampled_from([0, 1, 16, 32]),
    call=st.sampled_from([jplace.put, jplace.copy, jplace.copy_async]),
    place=st.sampled_from(PLACES),
    x64=st.booleans(),
)
def test_values_survive_overwriting_the_source(dtype, shape, view, offset, call, place, x64):
    values = np.random.default_rng(0).integers(1, 8, shape).astype(dtype)
    base = at_offset(values, offset)
    with jax.enable_x64(x64):
        wanted = jax.dtypes.canonicalize_dtype(
            dtype.newbyteorder("=") if not dtype.isnative else dtype
        )
        result = call(view(base), place)
        base[...] = 0
        result = result.result() if call is jplace.copy_async else result
    assert (result.dtype, result.shape) == (wanted, view(values).shape)
    assert jplace.to_numpy(result).tobytes() == view(values).astype(wanted).tobytes()


@every_call
def test_trees_scalars_keys_and_other_leaves(call, other):
    float0 = np.zeros(2, jax.dtypes.float0)
    tree = {"n": [1, 2.5, True, 1j, np.float16(3)], "key": jax.random.key(7)}
    untouched = {"s": "text", "np": np.str_("text"), "f": len, "none": None, "zero": float0}
    result = call(tree | untouched, other)
    assert all(result[name] is leaf for name, leaf in untouched.items())
    assert [jax.typeof(x) for x in result["n"]] == [jax.typeof(x) for x in tree["n"]]
    assert [x.item() for x in result["n"]] == tree["n"]
    assert_on([result["n"], result["key"]], other)
    assert jax.random.bits(result["key"]) == jax.random.bits(tree["key"])
    assert call(result["n"][1], "cpu").weak_type


def test_put_shares_and_copy_does_not(gpu):
    original = jplace.put(floats(KIB), gpu)
    assert jplace.put(original, gpu).unsafe_buffer_pointer() == original.unsafe_buffer_pointer()
    uncommitted = jnp.ones(3)
    committed = jplace.put(uncommitted)
    assert committed.committed
    assert committed.unsafe_buffer_pointer() == uncommitted.unsafe_buffer_pointer()
    for target, nbytes in itertools.product([*PLACES, sharding([])], (KIB, MIB)):
        source = jplace.put(floats(nbytes), "cpu")
        first, second = jplace.copy(source, target), jplace.copy(source, target)
        assert first.is_ready()
        first.delete()
        jax.jit(lambda x: x + 1, donate_argnums=0)(source).block_until_ready()
        assert (np.asarray(second) == 1).all()


def test_put_does_not_wait_for_a_pending_source():
    x = jplace.put(floats(MIB), "cpu")
    jplace.put(slow(x), "cpu:1").block_until_ready()
    pending = slow(slow(slow(x)))
    moved = jplace.put(pending, "cpu:1")
    assert not pending.is_ready()
    assert np.asarray(moved).all()


def test_pinned_results_of_jit_move_and_get_their_type(gpu):
    pinned = jplace.GPUPinnedPlace()
    x = jplace.put(np.ones((4, 4), np.float32), gpu)
    unmarked = jax.jit(lambda x: x + 1, out_shardings=pinned.sharding)(x)
    marked = jax.jit(lambda x: jplace.put(x + 1, pinned))(x)
    assert "<host>" in str(jax.typeof(jplace.put(unmarked, pinned)))
    for source, place in itertools.product((unmarked, marked), PLACES):
        np.testing.assert_array_equal(jplace.to_numpy(jplace.copy(source, place)), 2)


@every_call
@pytest.mark.parametrize("spec", [["x"], [None, "x"], []])
@pytest.mark.parametrize("rows", [4, 1 << 16])
def test_shardings(call, spec, rows, gpu):
    data = np.arange(rows * 2, dtype=np.float32).reshape(rows, 2)
    for target in (sharding(spec), sharding(spec, "pinned_host")):
        source = at_offset(data, 0)
        placed = call(source, target)
        source[:] = 0
        assert (placed.sharding, jax.typeof(placed)) == (
            target,
            jax.typeof(jax.device_put(data, target)),
        )
        again = call(call(placed, gpu), target)
        assert again.sharding == target
        np.testing.assert_array_equal(call(again, sharding(["x"])) + 0, data)


def test_gpus_and_cpus_with_the_same_ids_are_not_confused():
    for platform in (None, "cpu"):
        target = sharding([], platform=platform)
        assert jplace.put(np.ones(2), target).devices() == set(jax.devices(platform))


def test_an_equivalent_sharding_is_already_there():
    x = jplace.put(floats(KIB), "cpu:1")
    target = jax.NamedSharding(jax.sharding.Mesh([x.device], "x"), jax.P())
    with jplace.memory_limit("cpu:1", 0):
        assert jplace.put(x, target).sharding == target


def test_shardings_that_cannot_work():
    with pytest.raises(TransferError, match=r"tree\['odd'\] has shape \(3,\)"):
        jplace.put({"even": np.ones(2), "odd": np.ones(3)}, sharding(["x"]))
    with pytest.raises(TransferError, match=r"has shape \(\)"):
        jplace.put(1.0, sharding(["x"]))
    with pytest.raises(PlaceError, match="concrete Mesh"):
        jplace.put(np.ones(2), jax.NamedSharding(sharding([]).mesh.abstract_mesh, jax.P()))


@every_call
@pytest.mark.parametrize(
    ("leaf", "reason"),
    [
        (np.array([1, 2**40 + 5]), "holds 1099511627781, which would wrap"),
        (np.array([-(2**31) - 1], ">i8"), "would wrap"),
        (np.uint64(2**32), "would wrap"),
        (2**31, "would wrap"),
        (2**70, "fits no int64"),
        (np.array([object()]), "has dtype object"),
        (np.array(["a"]), "cannot hold"),
        (np.zeros(1, "datetime64[s]"), "cannot hold"),
        (np.zeros(1, "i4,f4"), "cannot hold"),
        (np.ma.masked_array([1.0]), "mask"),
    ],
)
def test_a_bad_leaf_is_named_and_nothing_is_placed(call, leaf, reason, gpu):
    with assert_no_leak(gpu), pytest.raises(TransferError, match=rf"tree\['b'\]\[0\] .*{reason}"):
        call({"a": floats(KIB), "b": [leaf]}, gpu)


def test_the_thousandth_call_checks_like_the_first(gpu):
    ids = np.array([-(2**31), 2**31 - 1])
    for _ in range(1000):
        assert jplace.put(ids, gpu).dtype == np.int32
    ids[1] += 1
    with pytest.raises(TransferError, match="wrap"):
        jplace.put(ids, gpu)


@pytest.mark.parametrize("count", [2, 1 << 16])
def test_64_bit_arrays_stay_whole_with_x64_off(count):
    with jax.enable_x64(True):
        wide = jplace.put(np.full(count, 2**40 + 5), "cpu")
    for place in [*PLACES, sharding(["x"])]:
        wide = jplace.put(wide, place)
        assert jplace.to_numpy(wide).tolist() == [2**40 + 5] * count


def test_a_deleted_leaf_is_named(gpu):
    x = jplace.put(np.ones(2), gpu)
    x.delete()
    for call in (jplace.put, jplace.copy_async, jplace.to_numpy):
        with pytest.raises(TransferError, match=r"tree\[1\] has been deleted"):
            call([1, x])


def test_strings_go_to_the_cpu():
    words = np.array(["a", "bc"], np.dtypes.StringDType())
    assert jplace.to_numpy(jplace.copy_async(words, "cpu").result()).tolist() == ["a", "bc"]


class Producer:
    def __init__(self, array):
        self.__array = array

    def __dlpack__(self, **options):
        return self.__array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.__array.__dlpack_device__()


def test_dlpack_producers(gpu):
    source = at_offset(floats(MIB), 0)
    placed, host = jplace.put(Producer(source), gpu), jplace.to_numpy(Producer(source))
    source[:] = 0
    assert np.asarray(placed).all() and host.all()
    assert jplace.place_of(Producer(source)) == jplace.CPUPlace()
    half = jplace.put(Producer(jplace.put(np.ones(3, jnp.bfloat16), "cpu")), gpu)
    assert (half.dtype, half.tolist()) == (jnp.bfloat16, [1, 1, 1])
    with pytest.raises(TransferError, match="wrap"):
        jplace.put(Producer(np.array([2**40])), gpu)
    with pytest.raises(TransferError, match="DLPack"):
        jplace.put(Producer(np.array([object()])), gpu)


def test_to_numpy(gpu):
    source, key = np.ones(3), jax.random.key(1)
    tree = {"x": jplace.put(source, gpu), "np": source, "n": 2, "key": key, "s": "text"}
    shared, own = jplace.to_numpy(tree), jplace.to_numpy(tree, copy=True)
    source[:] = own["x"][:] = 0
    tree["x"].delete()
    assert shared["x"].all() and shared["np"].all()
    assert (type(shared["n"]), shared["s"]) == (np.ndarray, "text")
    np.testing.assert_array_equal(shared["key"], jax.random.key_data(key))


def test_transfers_count_as_explicit_for_the_guard(gpu):
    with jax.transfer_guard("disallow"):
        assert jplace.to_numpy(jplace.put(jplace.put(jplace.put([1.0], gpu), "cpu"), "cpu:1")) == [
            1
        ]
        with pytest.raises(Exception, match="Disallowed"):
            jax.jit(abs)(np.ones(2))


def test_put_under_jit_selects_the_memory_kind(other):
    def offload(x):
        return jplace.put(
            {"x": x * 2, "constant": np.arange(2), "one": 1.0, "s": None}, "gpu_pinned"
        )

    result = jax.jit(offload)(jplace.put(np.ones(2, np.float32), other))
    assert {(x.device, x.sharding.memory_kind) for x in jax.tree.leaves(result)} == {
        (other.device, "pinned_host")
    }
    with jplace.memory_limit(other, 0):
        back = jax.jit(lambda x: jplace.put(x, "gpu:0") + 1)(result["x"])
    assert (jplace.place_of(back), back.tolist()) == (other, [3, 3])


@pytest.mark.parametrize(
    "call",
    [
        jplace.copy,
        jplace.copy_async,
        jplace.to_numpy,
        lambda x: jplace.put(x, jplace.PreferredMemory()),
    ],
)
def test_tracers_are_refused(call):
    with pytest.raises(TransferError, match="tracer"):
        jax.jit(call)(1.0)


def test_gradients_flow_through_put(gpu, other):
    seen = []

    def loss(x, place):
        moved, constant = jplace.put((x, np.ones(2)), place)
        seen.append(constant)
        return (moved**2 * constant).sum()

    x = jplace.put(np.array([1.0, 2.0]), gpu)
    value, gradient = jax.value_and_grad(loss)(x, other)
    assert (jplace.place_of([value, seen[0]]), jplace.place_of(gradient)) == (other, gpu)
    assert gradient.tolist() == [2, 4]
    through_host = jax.jit(jax.grad(lambda x: loss(jplace.put(x, "gpu_pinned"), gpu)))
    assert through_host(x).tolist() == [2, 4]
    assert_on(jax.vmap(lambda x: jplace.put(x, other))(x), other)


def test_place_outputs(other):
    def double(x, *, by=2):
        return {"y": x * by}

    placed = jplace.place_outputs(double, str(other))
    assert placed.__name__ == "double"
    assert_on(placed(np.ones(2), by=3), other)
    with pytest.raises(PlaceError):
        jplace.place_outputs(double, "gup")


def test_nothing_compiles(caplog, gpu):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for n in range(1, 50):
            jplace.put(jplace.put([np.ones(n)] * 3, gpu), "gpu_pinned")
        assert not caplog.records
        jax.jit(lambda x: x + 1)(1)
        assert caplog.records


def test_a_staging_buffer_is_reused_only_when_nothing_lives_in_it():
    jplace.empty_cache()
    first = jplace.put(floats(MIB, 1), "cpu")
    address, view = first.unsafe_buffer_pointer(), np.asarray(first)
    first.delete()
    del first
    queued = slow(jplace.put(floats(MIB, 2), "cpu"))
    others = [jplace.put(floats(MIB, 3), "cpu") for _ in range(4)]
    assert (view == 1).all() and (np.asarray(queued) == 2).all()
    jplace.synchronize("cpu")
    jplace.empty_cache()
    del view
    reused = jplace.put(floats(MIB, 4), "cpu")
    assert abs(reused.unsafe_buffer_pointer() - address) < 4096
    del others, reused
    assert 5 * MIB <= jplace.empty_cache() < 7 * MIB
    assert jplace.empty_cache() == 0


def test_idle_staging_buffers_are_bounded():
    jplace.empty_cache()
    for n in range(1, 40):
        jplace.put(floats(n * MIB), "cpu")
    assert 39 * MIB <= jplace.empty_cache() < 45 * MIB
    kept = [jplace.put(np.broadcast_to(np.uint8(1), 300 * MIB), "cpu") for _ in range(4)]
    del kept
    assert jplace.empty_cache() <= GIB


def test_xlas_own_lack_of_memory_falls_back_or_is_explained():
    script(
        """
        import psutil, resource
        jplace.configure(virtual_gpus=1, virtual_gpu_memory="1TiB")
        kept = jplace.put(np.ones(4))
        jplace.memory_report().__repr__()
        pending = jax.jit(lambda x: jax.numpy.broadcast_to(x[0], 1 << 27))(kept)
        pending.block_until_ready()
        mapped = psutil.Process().memory_info().vms
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (200 << 20), -1))
        mesh = jax.sharding.Mesh(jax.devices(), "x")
        with pytest.raises(jplace.OutOfMemoryError, match="ran out of memory") as caught:
            jplace.copy(pending, jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host"))
        assert "Ways out" in caught.value.__notes__[0]
        with pytest.raises(jplace.OutOfMemoryError, match="gpu:0.*gpu_pinned.*cpu ran out"):
            jplace.put(np.broadcast_to(np.float32(1), 1 << 27), jplace.PreferredMemory.parse("gpu"))
        """
    )


def layouts():
    cpus, gpu = jax.devices("cpu"), jplace.GPUPlace().device
    meshes = [jax.sharding.Mesh(d, "x") for d in (cpus, cpus[::-1], cpus[:1], jax.devices()[:2])]
    named = [jax.NamedSharding(m, spec) for m in meshes for spec in (jax.P(), jax.P("x"))]
    single = [jax.sharding.make_single_device_sharding(d) for d in (*cpus, gpu)]
    return [s.with_memory_kind(k) for s in named + single for k in ("device", "pinned_host")]


@pytest.mark.parametrize("key", [False, True])
def test_a_copy_between_any_two_layouts_shares_nothing(key):
    data = jax.random.split(jax.random.key(0), 4) if key else np.arange(8.0).reshape(4, 2)
    for first, second in itertools.product(layouts(), repeat=2):
        source = jplace.copy(data, first)
        copied = jplace.copy(source, second)
        source.delete()
        assert copied.sharding.is_equivalent_to(second, copied.ndim), (first, second)
        assert key or ("<host>" in str(jax.typeof(copied))) == (second.memory_kind != "device")
        np.testing.assert_array_equal(jplace.to_numpy(copied), jplace.to_numpy(data))


def test_an_alias_keeps_its_buffer_counted():
    alone = jax.NamedSharding(jax.sharding.Mesh([jplace.CPUPlace(1).device], "x"), jax.P())
    with jplace.memory_limit("cpu:1", KIB):
        alias = jplace.put(jplace.put(floats(KIB), "cpu:1"), alone)
        with pytest.raises(jplace.OutOfMemoryError):
            jplace.put(floats(KIB), "cpu:1")
        del alias
        jplace.put(floats(KIB), "cpu:1")


def test_aliases_of_aliases_do_not_pile_up(gpu):
    alone = jax.NamedSharding(jax.sharding.Mesh([gpu.device], "x"), jax.P())
    x, before = jplace.put(floats(KIB), gpu), len(jax.live_arrays())
    for _ in range(200):
        x = jplace.put(jplace.put(x, alone), gpu)
    assert len(jax.live_arrays()) - before < 5


@pytest.mark.parametrize("part", ["shardings", "trees", "jit"])
@pytest.mark.parametrize("share", slow_after(1, [0.25, 1]))
def test_put_agrees_with_device_put_on_every_mesh(part, share):
    done = run("-m", "tests.transfer.put_oracle", share, part, STANDIN_GPUS="1024,1024,1024,1024")
    assert "agrees" in done.stdout


@every_call
@pytest.mark.parametrize("make", [lambda: jnp.ones(4), lambda: jax.random.key(0)])
def test_an_uncommitted_source_arrives_committed(call, make):
    for place in PLACES:
        assert call(make(), place).committed
        assert call([make()], jplace.PreferredMemory())[0].committed


@needs_fast_paths
@pytest.mark.parametrize(
    "transform",
    [
        jax.vmap,
        lambda f: jax.vmap(jax.vmap(f), in_axes=1),
        lambda f: jax.vmap(f, axis_name="rows"),
        lambda f: jax.grad(lambda x: f(x).sum()),
        lambda f: jax.vmap(jax.grad(lambda x: f(x).sum())),
        lambda f: lambda x: jax.jvp(jax.vmap(f), [x], [x]),
    ],
)
@pytest.mark.parametrize("make", [np.ones, jnp.ones])
def test_a_limit_holds_under_a_bare_transformation(transform, make):
    x, moved = make((64, 64), np.float32), transform(lambda x: jplace.put(x, "cpu:1"))
    with jplace.memory_limit("cpu:1", x.nbytes - 1):
        pytest.raises(jplace.OutOfMemoryError, moved, x).match(r"cannot take 16\.0 KiB")
    with jplace.memory_limit("cpu:1", x.nbytes):
        assert all((np.asarray(leaf) == 1).all() for leaf in jax.tree.leaves(moved(x)))


@needs_fast_paths
def test_what_vmap_has_placed_stays_counted():
    with jplace.memory_limit("cpu:1", KIB):
        kept = jax.vmap(lambda x: jplace.put({"x": x, "text": "a"}, "cpu:1")["x"])(jnp.ones(256))
        pytest.raises(jplace.OutOfMemoryError, jplace.put, 1.0, "cpu:1")
        del kept
        jplace.put(1.0, "cpu:1")


def test_one_refusal_places_nothing_on_any_destination(gpu, transfers):
    tree = [floats(KIB), jplace.put(floats(KIB), "cpu:1"), jplace.put(floats(KIB), "gpu_pinned")]
    transfers.before = pytest.fail
    with jplace.memory_limit("cpu:1", KIB), pytest.raises(jplace.OutOfMemoryError) as caught:
        jplace.copy(tree, jplace.PreferredMemory())
    assert "Raise the memory_limit of 1.0 KiB on cpu:1" in caught.value.__notes__[0]


def test_strings_do_not_go_to_an_accelerator(gpu):
    words = np.array(["a"], np.dtypes.StringDType())
    if gpu.device.platform == "cpu":
        pytest.skip("a virtual GPU can hold them")
    with pytest.raises(TransferError, match="CPU only"):
        jplace.put(words, gpu)


def test_an_overflow_in_a_large_cast_is_numpys_to_report():
    huge = np.full(4 * MIB, 1e300)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        jplace.put(huge, "cpu")
    with np.errstate(over="ignore"):
        assert np.isinf(jplace.put(huge, "cpu")).all()


def test_a_recorded_put_needs_no_devices():
    abstract = jax.NamedSharding(sharding([]).mesh.abstract_mesh, jax.P())

    def folded(x):
        with jax.ensure_compile_time_eval():
            return jplace.put(x, "gpu:0")

    for fn in (lambda x: jplace.put(x, abstract), folded):
        assert jax.jit(fn)(np.ones(2)).tolist() == [1, 1]
