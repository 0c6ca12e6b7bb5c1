"""M1 to M3 are ports of Paddle's memory tests."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
from jplace import OutOfMemoryError
from jplace.testing import assert_no_leak, assert_on
from tests.processes import script
from tests.support import KIB, MIB, Gate, floats, here, in_use, notes, room_for

SPARE = "cpu:1"  # Counted from live arrays on every machine.


def test_m1_one_tensor(gpu):
    before = in_use(gpu)
    kept = jplace.copy(np.zeros(256, np.float32), gpu)
    assert [in_use(p) - before for p in (gpu, "gpu:0", gpu.device, None)] == [kept.nbytes] * 4


def test_m2_the_peak_is_the_running_maximum():
    script(
        """
        import random
        jplace.configure(virtual_gpus=1)
        rng, kept, most = random.Random(0), [], 0
        for _ in range(100):
            kept.append(jplace.copy(np.zeros(64 * rng.randint(1, 100), np.float32)))
            most = max(most, jplace.memory_stats().in_use_bytes)
            del kept[: rng.randint(0, 2)]
            assert jplace.memory_stats().peak_bytes == most
        """
    )


@pytest.mark.parametrize("place", ["gpu:99", -2, 0.5, "gpu1"])
def test_m3_bad_places(place):
    for call in (jplace.memory_stats, jplace.memory_usage, jplace.min_chunk_size):
        with pytest.raises(jplace.PlaceError):
            call(place)


def test_aliases_count_once_shards_at_home_and_pinned_apart(gpu):
    places = ["cpu:0", SPARE, gpu, "gpu_pinned"]
    before = [in_use(place) for place in places]
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    with jplace.place_guard(SPARE):
        x = jnp.ones(256)
    kept = [
        jplace.put(x, SPARE),
        x.addressable_shards,
        jplace.put(floats(8 * KIB), jax.NamedSharding(mesh, jax.P("x"))),
        jplace.put(floats(16 * KIB), jax.NamedSharding(mesh, jax.P())),
        jplace.put(floats(64 * KIB), "gpu_pinned"),
    ]
    for _ in range(2):
        grown = [(in_use(place) - was) // KIB for place, was in zip(places, before, strict=True)]
        assert grown == [20, 21, 0, 64]
    kept[-1].delete()
    assert in_use("gpu_pinned") == before[-1]


def test_usage_and_auto_place(gpu):
    available, total = jplace.memory_usage(gpu)
    assert 0 < available <= total
    assert jplace.max_alloc_size(gpu) <= jplace.memory_stats(gpu).limit_bytes
    assert jplace.max_alloc_size(gpu) == pytest.approx(0.75 * total, rel=0.03)
    assert isinstance(jplace.auto_place(), jplace.GPUPlace)


def test_a_limit_refuses_before_it_allocates(gpu, transfers):
    with room_for(gpu, 4 * KIB):
        kept = jplace.copy(floats(3 * KIB), gpu)
        transfers.before = pytest.fail
        with pytest.raises(OutOfMemoryError, match=r"cannot take 2\.0 KiB") as caught:
            jplace.put([floats(KIB), floats(KIB)], gpu)
        assert jplace.put(kept, gpu) is kept
    assert isinstance(caught.value, MemoryError)
    assert "float32[768]" in notes(caught.value) and "Raise the memory_limit" in notes(caught.value)


@pytest.mark.parametrize(
    "free",
    [
        list.clear,
        lambda kept: kept[0].delete(),
        lambda kept: jax.jit(abs, donate_argnums=0)(kept[0]),
    ],
)
def test_freed_bytes_come_back(free):
    kept = [jplace.put(floats(KIB), SPARE)]
    with jplace.memory_limit(SPARE, KIB):
        with pytest.raises(OutOfMemoryError):
            jplace.put(floats(4), SPARE)
        free(kept)
        assert jplace.put(floats(KIB), SPARE).nbytes == KIB


def test_the_tightest_limit_wins_on_every_thread(threads):
    with jplace.memory_limit(SPARE, "1k"), jplace.memory_limit(SPARE, "1m"):
        assert jplace.memory_stats(SPARE).limit_bytes == KIB
        with pytest.raises(OutOfMemoryError):
            threads.submit(jplace.put, floats(2 * KIB), SPARE).result()
        with pytest.raises(OutOfMemoryError):
            jplace.copy_async(floats(2 * KIB), SPARE).result()
    assert jplace.memory_stats(SPARE).limit_bytes is None


def test_two_threads_cannot_both_take_the_last_bytes(gpu, threads, transfers):
    transfers.before = gate = Gate()
    with room_for(gpu, KIB):
        first = threads.submit(jplace.put, floats(KIB), gpu)
        gate.wait_until_entered()
        with pytest.raises(OutOfMemoryError):
            jplace.put(floats(KIB), gpu)
        gate.open()
        assert_on(first.result(), gpu)


def test_a_sharded_transfer_is_all_or_nothing():
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))
    with jplace.memory_limit("cpu:0", 2 * KIB), jplace.memory_limit(SPARE, KIB):
        with pytest.raises(OutOfMemoryError, match="cpu:1"):
            jplace.put(floats(4 * KIB), split)
        assert jplace.put(floats(2 * KIB), split).nbytes == 2 * KIB


def test_the_testing_assertions(gpu):
    with pytest.raises(AssertionError, match=r"tree\['b'\] is on cpu"):
        assert_on({"a": jplace.put(1, gpu), "b": np.ones(1)}, gpu)
    with pytest.raises(AssertionError, match="no arrays"):
        assert_on({}, gpu)
    kept = [jplace.put(floats(KIB), gpu)]
    with assert_no_leak(gpu):
        kept[0] = jplace.put(floats(KIB), gpu)
    with pytest.raises(AssertionError) as caught, assert_no_leak(gpu):
        kept[1:], line = [jplace.put(floats(2 * KIB), gpu)], here()
    assert caught.match(rf"(?s)left 2\.0 KiB.*py:{line} ")


def test_an_alias_of_a_pending_array_counts_once():
    with jplace.place_guard(SPARE):
        x = jnp.ones(MIB // 4)
        (x * 2).block_until_ready()
        before = in_use(SPARE)
        x = x * 2
    alias = jplace.put(x, SPARE)
    assert in_use(SPARE) == before and alias is not x


@pytest.mark.slow
def test_counting_beside_pending_reads_does_not_deadlock():
    """In a process of its own: this deadlock holds the GIL, so no timeout inside would fire."""
    script(
        """
        import faulthandler
        from concurrent.futures import ThreadPoolExecutor
        faulthandler.dump_traceback_later(90, exit=True)
        jplace.configure(virtual_gpus=1)
        sys.setswitchinterval(1e-5)
        increment = jax.jit(lambda x: x + 1)
        def use():
            for _ in range(3000):
                assert jplace.to_numpy(increment(jplace.put(np.ones(100_000, np.float32))))[0] == 2
        with ThreadPoolExecutor(3) as threads:
            users = [threads.submit(use) for _ in range(3)]
            while not all(user.done() for user in users):
                jplace.memory_stats()
        [user.result() for user in users]
        """
    )
