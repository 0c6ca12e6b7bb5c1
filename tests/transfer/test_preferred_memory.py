import dataclasses

import jax
import numpy as np
import pytest

import jplace
from jplace import FallbackWarning, MemoryType, PlaceError, PreferredMemory
from jplace.testing import assert_no_leak, assert_on
from tests.support import KIB, floats, room_for

GPU = PreferredMemory(MemoryType.GPU)


@pytest.mark.parametrize(
    ("text", "kind", "index", "place"),
    [
        (" CUDA ", MemoryType.GPU, 0, "gpu:0"),
        ("Pinned", MemoryType.PINNED, 0, "gpu_pinned"),
        ("cpu:1", MemoryType.CPU, 1, "cpu:1"),
        ("DEFAULT", MemoryType.DEFAULT, 0, "gpu:0"),
    ],
)
def test_a_wish_that_is_granted_does_not_warn(text, kind, index, place):
    wish = PreferredMemory.parse(text)
    assert wish == PreferredMemory(kind, index) == PreferredMemory.parse(str(wish))
    assert wish.resolve() == jplace.Place(place)
    assert_on(jplace.put([np.ones(2), np.ones(0)], wish), place)
    assert_on(jplace.copy_async(np.ones(2), wish).result(), place)


def test_it_is_an_immutable_checked_value():
    assert PreferredMemory() == PreferredMemory(MemoryType.DEFAULT, 0)
    assert len({GPU, PreferredMemory("gpu")}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        GPU.device_id = 1
    for args in ((None,), ("gpu:1",), (MemoryType.GPU, -1), (MemoryType.GPU, None)):
        with pytest.raises(PlaceError):
            PreferredMemory(*args)
    for text in ("gup", "tpu:0", ""):
        with pytest.raises(PlaceError, match="not a preferred memory"):
            PreferredMemory.parse(text)


def test_the_whole_tree_falls_back_step_by_step(gpu):
    tree = [floats(KIB), floats(8 * KIB)]
    with assert_no_leak(gpu), room_for(gpu, 4 * KIB):
        assert (GPU.resolve("1k"), GPU.resolve("9k")) == (gpu, jplace.GPUPinnedPlace())
        with pytest.warns(
            FallbackWarning, match="used gpu_pinned.*9.0 KiB.*memory_limit"
        ) as caught:
            assert_on(jplace.put(tree, GPU), "gpu_pinned")
        assert caught[0].filename == __file__
        with jplace.memory_limit("gpu_pinned", 0):
            with pytest.warns(FallbackWarning, match="used cpu"):
                assert_on(jplace.copy(tree, GPU), "cpu")
            with jplace.memory_limit("cpu", 0):
                with pytest.raises(jplace.OutOfMemoryError, match=r"gpu:0.*gpu_pinned.*cpu cannot"):
                    jplace.put(tree, GPU)
                with pytest.raises(jplace.OutOfMemoryError):
                    GPU.resolve("9k")


@pytest.mark.parametrize("kind", [MemoryType.GPU, MemoryType.PINNED, MemoryType.CPU])
def test_an_absent_device_falls_back_to_the_cpu(kind):
    with pytest.warns(FallbackWarning, match=":99 is not available"):
        assert_on(jplace.put(np.ones(2), PreferredMemory(kind, 99)), "cpu")


def test_xla_running_out_halfway_leaves_nothing_behind(gpu, transfers):
    def run_out(made):
        if jplace.place_of(made) == gpu:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    transfers.after = run_out
    tree = [floats(KIB), floats(2 * KIB)]
    with assert_no_leak(gpu):
        with pytest.warns(FallbackWarning, match="RESOURCE_EXHAUSTED"):
            assert_on(jplace.put(tree, GPU), "gpu_pinned")
        with pytest.raises(jplace.OutOfMemoryError) as caught:
            jplace.put(tree, gpu)
    assert "Ways out" in caught.value.__notes__[0]


def test_default_leaves_jax_arrays_where_they_are(other):
    tree = [jplace.put(np.ones(2), "gpu_pinned"), jplace.put(np.ones(2), "cpu"), np.ones(2)]
    for call, shares in ((jplace.put, True), (jplace.copy, False)):
        with jplace.place_guard(other):
            result = call(tree, PreferredMemory())
        assert [str(jplace.place_of(x)) for x in result] == ["gpu_pinned", "cpu", str(other)]
        assert (result[1].unsafe_buffer_pointer() == tree[1].unsafe_buffer_pointer()) == shares
    with assert_no_leak("gpu:0"), jplace.memory_limit("cpu", 0):
        caught = pytest.raises(jplace.OutOfMemoryError, jplace.copy, tree, PreferredMemory())
    assert "cpu cannot take" in str(caught.value)
