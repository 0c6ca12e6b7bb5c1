"""P1 to P6 are ports of Paddle's place tests."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jplace
from jplace import (
    AllocationType,
    CPUPlace,
    CustomPlace,
    GPUPinnedPlace,
    GPUPlace,
    Place,
    PlaceError,
    TPUPlace,
    XPUPlace,
)
from tests.processes import script
from tests.support import failing_late, slow


def test_p1_default_place_is_undefined_and_places_are_immutable():
    assert Place().type is AllocationType.UNDEFINED
    assert not Place().is_available()
    with pytest.raises(PlaceError, match="undefined"):
        _ = Place().device
    place = Place(AllocationType.GPU, 1)
    assert (place.type, place.backend, place.device_id) == (AllocationType.GPU, "gpu", 1)
    with pytest.raises(AttributeError, match="immutable"):
        place.device_id = 0
    with pytest.raises(AttributeError, match="immutable"):
        del place.device_id


def test_p2_p3_subclasses_keep_type_and_id():
    assert CPUPlace().type is AllocationType.CPU
    assert (GPUPlace().device_id, GPUPlace(2).device_id) == (0, 2)
    assert GPUPinnedPlace().type is AllocationType.GPUPINNED
    assert GPUPinnedPlace() != CPUPlace()
    assert type(Place(AllocationType.GPU, 2)) is GPUPlace
    assert Place(GPUPlace(2)) == Place("cuda", 2) == GPUPlace(np.int64(2))


def test_p4_places_are_ordered_keys():
    ordered = [CPUPlace(), *map(GPUPlace, range(4)), GPUPinnedPlace()]
    assert sorted(ordered[3:] + ordered[:3]) == ordered
    assert len(dict.fromkeys(ordered * 2)) == 6


def test_p5_equality():
    assert GPUPlace(0) == GPUPlace(0) != GPUPlace(1)
    assert XPUPlace(0) == XPUPlace(0) != XPUPlace(1)
    assert XPUPlace(0) != GPUPlace(0) != "gpu:0"
    assert CPUPlace(1) != CPUPlace(0)
    assert GPUPlace(256) != GPUPlace(0)
    assert CustomPlace("a") != CustomPlace("b")
    with pytest.raises(TypeError):
        _ = GPUPlace(0) < "gpu:1"


@pytest.mark.parametrize(
    ("place", "text", "shown"),
    [
        (CPUPlace(), "cpu", "Place(cpu)"),
        (CPUPlace(1), "cpu:1", "Place(cpu:1)"),
        (GPUPlace(), "gpu:0", "Place(gpu:0)"),
        (XPUPlace(1), "xpu:1", "Place(xpu:1)"),
        (GPUPinnedPlace(), "gpu_pinned", "Place(gpu pinned)"),
        (GPUPinnedPlace(1), "gpu_pinned:1", "Place(gpu pinned:1)"),
        (CustomPlace("My_Npu", 2), "custom:my_npu:2", "Place(custom:my_npu:2)"),
    ],
)
def test_p6_printing(place, text, shown):
    assert (str(place), repr(place)) == (text, shown)


@given(st.sampled_from(AllocationType), st.integers(0, 10**6))
def test_every_form_reads_back(kind, index):
    place = CustomPlace("metal", index) if kind is AllocationType.CUSTOM else Place(kind, index)
    for same in (
        Place(str(place)),
        Place(f"  {place!r} ".upper()),
        pickle.loads(pickle.dumps(place)),
        copy.deepcopy(place),
    ):
        assert (same, type(same), hash(same)) == (place, type(place), hash(place))


def test_stored_pickles_open():
    assert pickle.loads(b"cjplace\nPlace\n(Vgpu_pinned:1\ntR.") == GPUPinnedPlace(1)
    wish = pickle.loads(b"cjplace\nPreferredMemory\n(VPINNED\nI2\ntR.")
    assert wish == jplace.PreferredMemory(jplace.MemoryType.PINNED, 2)
    assert b"jplace._" not in pickle.dumps(
        [GPUPlace(1), wish, AllocationType.GPU, wish.memory_type]
    )


@pytest.mark.parametrize(
    ("text", "place"),
    [
        *((text, GPUPlace(0)) for text in ("gpu", "cuda", "/GPU:0", "/device:GPU:0", "gpu()")),
        *(
            (text, GPUPlace(1))
            for text in ("CUDA:1", "gpu(1)", " gpu : 1 ", "CUDAPlace(1)", "gpu:01")
        ),
        ("/job:localhost/replica:0/task:0/device:GPU:2", GPUPlace(2)),
        *(
            (text, GPUPinnedPlace())
            for text in ("cuda_pinned", "cpu_pinned(0)", "CUDAPinnedPlace()")
        ),
        ("Cpu\n", CPUPlace()),
        ("tpu", TPUPlace()),
        ("custom:metal", CustomPlace("metal")),
    ],
)
def test_spellings(text, place):
    assert Place(text) == place


@pytest.mark.parametrize(
    "text",
    ["gpu:-1", "gpu:0,1", "gup:0", "", "gpu:", "gpu1", "gpu:0x", "gpu:1 0", "npu:0", "custom"],
)
def test_bad_spellings_list_the_choices(text):
    with pytest.raises(PlaceError, match=r"not a place.*gpu:N"):
        Place(text)


def test_a_typo_gets_a_suggestion():
    with pytest.raises(PlaceError, match="Did you mean 'gpu'"):
        Place("gup:0")


@pytest.mark.parametrize(
    "make",
    [
        lambda: GPUPlace(-1),
        lambda: GPUPlace(0.5),
        lambda: GPUPlace(True),
        lambda: Place(-1),
        lambda: Place(True),
        lambda: Place("gpu:0", 1),
        lambda: Place(AllocationType.CUSTOM),
        lambda: CustomPlace("a:b"),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(PlaceError):
        make()


def test_resolution(gpu):
    assert CPUPlace(1).device == jax.devices("cpu")[1]
    assert gpu.device == GPUPinnedPlace().device == jax.devices()[0] != CPUPlace().device
    assert Place(gpu.device) == gpu
    assert GPUPinnedPlace().sharding.memory_kind == GPUPinnedPlace().memory_kind == "pinned_host"
    assert CustomPlace("cpu", 1).device == CPUPlace(1).device


def test_listing():
    count = jplace.device_count()
    expected = [CPUPlace(0), CPUPlace(1), *map(GPUPlace, range(count))]
    assert jplace.places() == expected + [GPUPinnedPlace(n) for n in range(count)]
    assert jplace.device_count("CPU") == 2
    assert jplace.device_count("tpu") == jplace.device_count(AllocationType.CUSTOM) == 0


@pytest.mark.parametrize(
    ("place", "reason"), [("gpu:99", "the last being"), ("cpu:2", "cpu_devices"), ("xpu", "plugin")]
)
def test_an_absent_place_says_why(place, reason):
    assert not Place(place).is_available()
    with pytest.raises(PlaceError, match=reason):
        jplace.put(np.ones(1), place)


def test_a_missing_gpu_says_why():
    script(
        """
        assert jplace.device_count() == 0 and jplace.auto_place() == jplace.CPUPlace()
        with pytest.raises(jplace.PlaceError, match="JAX_PLATFORMS.*CUDA_VISIBLE_DEVICES.*virtual"):
            jplace.Place("gpu").device
        with pytest.warns(jplace.FallbackWarning, match="gpu:0 is not available"):
            x = jplace.put(np.ones(2), jplace.PreferredMemory.parse("gpu"))
        assert jplace.place_of(x) == jplace.PreferredMemory("pinned").resolve() == jplace.CPUPlace()
        assert list(jplace.DeviceContextPool().map(abs, [-1, -2])) == [1, 2]
        """,
        JAX_PLATFORMS="cpu",
        CUDA_VISIBLE_DEVICES="",
    )


def test_another_backend_is_a_custom_place():
    script(
        """
        from jax.extend.backend import register_backend_factory
        from jaxlib import xla_client
        for name in ("xpu", "NPU"):
            register_backend_factory(name, xla_client.make_cpu_client, priority=-1)
        for name, kind in (("xpu:0", jplace.XPUContext), ("custom:npu:0", jplace.CustomContext)):
            assert jplace.place_of(jplace.put(np.ones(2), name)) == jplace.Place(name)
            assert type(jplace.DeviceContextPool.instance().get(name)) is kind
        assert jplace.memory_usage("xpu") == (None, None)
        assert jplace.max_alloc_size("xpu") is jplace.max_chunk_size("xpu") is None
        """
    )


def test_places_follow_a_restart_of_the_backends():
    script(
        """
        import jax.extend.backend
        jplace.put(np.ones(2), "cpu")
        jax.extend.backend.clear_backends()
        assert jplace.put(np.ones(2), "cpu").device is jax.devices("cpu")[0]
        """
    )


def test_guard_nests_restores_and_stays_on_its_thread(gpu, other, threads):
    with jplace.place_guard(other):
        made = jnp.ones(3)
        assert (jplace.place_of(made), made.committed) == (other, False)
        assert threads.submit(jplace.current_place).result() == gpu
        with pytest.raises(KeyError), jplace.place_guard("cpu"):
            assert jplace.current_place() == CPUPlace()
            raise KeyError
        assert jplace.current_place() == other
    assert jplace.current_place() == gpu


def test_set_place_is_jaxs_default_device(other, threads):
    try:
        assert jplace.set_place(str(other)) == other
        assert jplace.place_of(threads.submit(jnp.ones, 3).result()) == other
        with jax.default_device("cpu"):
            assert jplace.current_place() == CPUPlace()
    finally:
        jax.config.update("jax_default_device", None)
    with pytest.raises(PlaceError, match="cannot be the current place"):
        jplace.set_place("gpu_pinned")


def test_place_of(gpu):
    x = jplace.put(np.ones(2), gpu)
    assert jplace.place_of({"a": x, "n": 3, "s": "text"}) == gpu
    assert jplace.place_of([np.ones(2), jplace.put(x, "cpu")]) == CPUPlace()
    assert jplace.place_of(jplace.put(jax.random.key(0), "gpu_pinned")) == GPUPinnedPlace()
    with pytest.raises(PlaceError, match=r"tree\['c'\] is on cpu"):
        jplace.place_of({"a": x, "b": x, "c": np.ones(2)})
    with pytest.raises(PlaceError, match="and 5 more"):
        jplace.place_of([x] * 20 + [np.ones(1)] * 15)
    with pytest.raises(PlaceError, match="no arrays"):
        jplace.place_of({"n": 3})
    with pytest.raises(PlaceError, match="tracer"):
        jax.jit(jplace.place_of)(x)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    with pytest.raises(PlaceError, match="sharded over 2"):
        jplace.place_of(jplace.put(x, jax.NamedSharding(mesh, jax.P("x"))))
    x.delete()
    with pytest.raises(PlaceError, match="deleted"):
        jplace.place_of(x)


def test_synchronize_waits_for_any_threads_arrays(other, threads):
    x = jplace.put(np.ones(4, np.float32), other)
    slow(x).block_until_ready()
    results = [slow(x), threads.submit(lambda: slow(slow(slow(x)))).result()]
    jplace.synchronize(other)
    assert all(result.is_ready() for result in results)


def test_synchronize_waits_for_work_whose_result_was_dropped(other, monkeypatch):
    x = jplace.put(np.ones(4, np.float32), other)
    slow(x).block_until_ready()
    jplace.synchronize(other)
    # Only a result that is kept can be asked, so it is hidden from the live arrays instead.
    monkeypatch.setattr("jplace._backend.jax.buffers.wait_for_live_arrays", lambda device: None)
    result = slow(slow(slow(x)))
    jplace.synchronize(other)
    assert result.is_ready()


def test_synchronize_leaves_errors_with_their_arrays(gpu):
    x = jplace.put(np.ones(4, np.float32), gpu)
    slow(x).block_until_ready()
    with pytest.raises(Exception, match="late failure") as caught:
        poisoned = failing_late(slow(x))
        jplace.synchronize(gpu)
        jplace.memory_report()
        poisoned.block_until_ready()
    assert not any(entry.path.is_relative_to(jplace.__path__[0]) for entry in caught.traceback)
    # At exit JAX waits for this thread's last callback, and would print its error.
    jax.jit(lambda x: jax.pure_callback(np.asarray, jax.typeof(x), x))(x)
