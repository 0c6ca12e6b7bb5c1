"""Limits and statistics against XLA's own GPU allocators, each in a process of its own.

XLA logs "ran out of memory" whenever BFC has retried for its ten seconds, so `no_stall` needs no
clock.
"""

import textwrap

import jax
import pytest

from tests.backend.test_distributed import LOOPBACK, free_address
from tests.processes import run, script
from tests.support import GIB, MIB, claims_cards

pytestmark = pytest.mark.standin

HELPERS = """
from tools.cuda_standin import controls
MIB, GIB = 1 << 20, 1 << 30
wish = jplace.PreferredMemory.parse("gpu:0")
def zeros(mib):
    return np.zeros(int(mib * MIB), np.uint8)
def refused(mib, place, reason):
    with pytest.raises(jplace.OutOfMemoryError, match=reason) as caught:
        jplace.put(zeros(mib), place)
    return caught.value.__notes__[0]
def spills(mib, place, reason):
    with pytest.warns(jplace.FallbackWarning, match=reason):
        assert jplace.place_of(jplace.put(zeros(mib), wish)) == jplace.Place(place)
def tiers(*sizes):
    return [str(wish.resolve(size)) for size in sizes]
def xla():
    return jplace.GPUPlace().device.memory_stats()
"""
OWN_ALLOCATORS = ["platform", "cuda_async", "vmm"] + ["address"] * (jax.__version_info__ >= (0, 11))


def no_stall(source, *args, **options):
    done = script(HELPERS + textwrap.dedent(source), *args, **options)
    assert "ran out of memory" not in done.stderr, done.stderr
    return done


def test_bfcs_statistics():
    no_stall(
        """
        jplace.configure(fraction_of_gpu_memory_to_use=0.25)
        with jplace.track_memory() as large:
            jplace.copy(zeros(8))
        with jplace.track_memory() as small:
            kept = jplace.copy(zeros(2))
        assert (large.peak_bytes, large.delta_bytes, large.exact) == (8 * MIB, 0, True)
        assert (small.peak_bytes, small.delta_bytes, small.exact) == (2 * MIB, 2 * MIB, False)
        assert jplace.memory_stats() == jplace.MemoryStats(2 * MIB, 8 * MIB, GIB, GIB, "allocator")
        assert jplace.memory_usage() == ((4096 - 1000 - 2) * MIB, (4096 + 64) * MIB)
        assert jplace.max_alloc_size() == GIB and "~" not in str(jplace.memory_report("gpu:0"))
        pinned = jplace.memory_stats("gpu_pinned")
        assert (pinned.source, pinned.limit_bytes) == ("live_arrays", 64 * GIB)
        with jplace.memory_limit("gpu:0", "4MiB"):
            computed = (kept + 1).block_until_ready()
            refused(1, "gpu:0", "4.0 MiB of its 4.0 MiB limit .set by memory_limit")
        """,
        STANDIN_GPUS="4096:1000",
    )


@pytest.mark.parametrize("allocator", OWN_ALLOCATORS)
@pytest.mark.parametrize(
    "setting", ["gpu_memory_limit='64MiB'", "fraction_of_gpu_memory_to_use=1/64"]
)
def test_the_limit_binds_where_xla_ignores_it(allocator, setting):
    no_stall(
        f"""
        jplace.configure(allocator="{allocator}", {setting})
        assert jplace.memory_stats().limit_bytes == jplace.max_alloc_size() == 64 * MIB
        refused(128, "gpu:0", "64.0 MiB limit .set by fraction")
        kept = jplace.copy(zeros(32))
        refused(40, "gpu:0", "32.0 MiB of its 64.0 MiB limit")
        on_the_card = "{allocator}" == "vmm" and jax.__version_info__ < (0, 12)
        spills(40, "cpu" if on_the_card else "gpu_pinned", "64.0 MiB limit")
        del kept
        jplace.copy(zeros(64))
        """
    )


@pytest.mark.parametrize("allocator", ["platform", "cuda_async"])
def test_with_no_fraction_set_those_allocators_have_only_the_card(allocator):
    no_stall(
        f"""
        jplace.configure(allocator="{allocator}", preallocate=False)
        is_bfc = "{allocator}" == "platform" and jax.__version_info__ < (0, 11)
        assert jplace.memory_stats().limit_bytes == (256 * MIB if is_bfc else None)
        assert tiers("200MiB", "250MiB") == ["gpu:0", "gpu_pinned"]
        kept = jplace.copy(zeros(128))
        assert jplace.memory_stats().in_use_bytes == kept.nbytes
        assert jplace.memory_usage().available == 96 * MIB
        """,
        STANDIN_GPUS="256:32",
    )


@pytest.mark.parametrize(("held", "available"), [(0, 1024), (768, 256)])
def test_only_a_pool_that_cuda_async_really_got_is_available(held, available):
    no_stall(
        f"""
        jplace.configure(allocator="cuda_async")
        kept = jplace.copy(zeros(16))
        assert jplace.memory_usage().available == ({available} - 16) * MIB
        assert tiers({available - 16} * MIB, {available} * MIB) == ["gpu:0", "gpu_pinned"]
        """,
        STANDIN_GPUS=f"1024:{held}",
    )


@pytest.mark.parametrize("allocator", OWN_ALLOCATORS)
@pytest.mark.parametrize("mib", [40, 64])
@pytest.mark.parametrize("bound", ["the limit", "the card"])
def test_dropped_arrays_are_waited_for_under_every_allocator(allocator, mib, bound):
    limit = "gpu_memory_limit='64MiB'" if bound == "the limit" else "preallocate=False"
    no_stall(
        f"""
        jplace.configure(allocator="{allocator}", {limit})
        data = zeros({mib} - 2)
        first = jax.jit(lambda x: x[:8] + 1)
        first(jplace.copy(data)).block_until_ready()
        with controls.timing(up=controls.Link(latency_ms=100), kernel_ms=100, skip_copies=True):
            for _ in range(3):
                jplace.put(data, "gpu:0")  # Dropped while it is on the bus.
                first(jplace.put(data, wish))  # Dropped while a kernel needs it.
                jplace.put(data, "gpu:0").delete()
                assert jplace.memory_usage().available >= {954 if bound == "the limit" else 0} * MIB
        """,
        STANDIN_GPUS="1024" if bound == "the limit" else "1024:958",
    )


def test_a_full_pool_is_refused_at_once_and_can_still_be_waited_for():
    no_stall(
        """
        jplace.configure(gpu_memory_limit="64MiB")
        kept = jplace.copy(zeros(40))  # BFC hands over the whole 64 MiB.
        assert xla()["bytes_in_use"] == xla()["bytes_limit"] == 64 * MIB
        jplace.synchronize()
        assert not jplace.to_numpy(kept).any()
        refused(1, "gpu:0", "64.0 MiB of its 64.0 MiB limit")
        spills(1, "gpu_pinned", "64.0 MiB limit")
        assert xla()["num_allocs"] == 1
        """
    )


@pytest.mark.parametrize("preallocate", [True, False])
def test_a_card_that_others_have_filled(preallocate):
    no_stall(
        f"""
        jplace.configure(preallocate={preallocate})
        assert tiers("100MiB", "384MiB") == ["gpu:0", "gpu_pinned"]
        spills(384, "gpu_pinned", "only 256.0 MiB left")
        kept = jplace.copy(zeros(100), wish)
        refused(200, "gpu:0", "left for this process")
        jplace.copy(zeros(100), wish)
        """,
        STANDIN_GPUS="1024:768",
    )


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="XLA reports no largest free block")
def test_a_pool_in_pieces():
    no_stall(
        """
        jplace.configure(gpu_memory_limit="64MiB")
        # By address: several threads stage them, so the pool has them in any order.
        kept = sorted(jplace.copy([zeros(8)] * 8), key=lambda x: x.unsafe_buffer_pointer())[::2]
        refused(12, "gpu:0", "in pieces of at most 8.0 MiB")
        jplace.copy([zeros(8)] * 4)
        """
    )


@pytest.mark.parametrize("preallocate", [True, False])
def test_jplace_refuses_exactly_what_a_growing_pool_cannot_take(preallocate):
    script(
        HELPERS
        + textwrap.dedent(f"""
        jplace.configure(preallocate={preallocate})
        jplace.copy(zeros(100))
        most = zeros(xla()["bytes_limit"] // MIB - 30)
        try:
            jplace.copy(most).block_until_ready()
        except jplace.OutOfMemoryError as error:
            assert "in pieces" in str(error)
            with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):  # XLA agrees, at length.
                jax.device_put(most).block_until_ready()
        """),
        STANDIN_GPUS="256",
    )


def test_packed_values_count_as_xla_holds_them():
    no_stall(
        """
        jplace.configure(gpu_memory_limit="64MiB")
        kept = [jplace.copy(np.zeros(32 * MIB, jax.numpy.int4)) for _ in range(3)]
        kept.append(jplace.copy(kept[0]))
        assert jplace.memory_stats().in_use_bytes == 64 * MIB
        """
    )


def test_memory_that_xla_is_about_to_free_is_no_reason_to_refuse():
    no_stall(
        """
        data, first = zeros(24), jax.jit(lambda x: x[:8] + 1)
        first(jplace.copy(data))
        with jplace.memory_limit("gpu:0", "32MiB"):
            with controls.timing(skip_copies=True):
                for _ in range(200):
                    jplace.copy(data, "gpu:0")
            with controls.timing(up=controls.Link(latency_ms=150), kernel_ms=150):
                for _ in range(3):
                    jplace.put(data, "gpu:0")  # Dropped while it is on the bus.
                    first(jplace.put(data, wish))  # Dropped while a kernel needs it.
                    jplace.put(data, "gpu:0").delete()
        assert xla()["peak_bytes_in_use"] < 32 * MIB
        """
    )


def test_a_transfer_under_way_is_not_counted_twice():
    no_stall(
        """
        from jplace._transfer import plan
        jplace.configure(gpu_memory_limit="768MiB")
        real = plan._run
        def beside_it(batches):
            plan._run, made = real, real(batches)
            second = jplace.put(zeros(300))
            refused(300, "gpu:0", "600.0 MiB of")
            return made
        plan._run = beside_it
        jplace.put(zeros(300))
        assert plan._run is real
        """
    )


def test_jaxs_default_share_is_what_xla_says():
    no_stall(
        """
        limit = xla()["bytes_limit"]
        assert limit == (256 if jax.__version_info__ >= (0, 12) else 192) * MIB
        assert jplace.max_alloc_size() == jplace.memory_stats().limit_bytes == limit
        advice = refused(limit // MIB + 1, "gpu:0", "limit")
        assert ("more than 75%" in advice) == (limit == 192 * MIB)
        assert (jplace.max_chunk_size() == 256 * MIB - 256) == (limit == 256 * MIB)
        """,
        STANDIN_GPUS="256",
    )


def test_without_nvml_the_fraction_is_applied_once():
    no_stall(
        """
        jplace.configure(gpu_memory_limit="1GiB")
        kept = jplace.copy(zeros(1))
        assert jplace.memory_usage() == (1023 * MIB, GIB)
        assert (jplace.max_alloc_size(), jplace.max_chunk_size()) == (GIB, 1023 * MIB - 256)
        """,
        STANDIN_NVML="0",
    )


@pytest.mark.parametrize(
    ("available", "fraction", "max_alloc", "max_chunk"),
    [
        (16 * GIB, 0.95, 16320875724, 16320875469),
        (8 * GIB, 0.95, 16320875724, 7730940877),
        (512 * MIB, 0.95, 16320875724, 0),
        (16 * GIB, 0.5, 8589934592, 8589934336),
    ],
)
def test_paddles_size_table(available, fraction, max_alloc, max_chunk):
    no_stall(
        f"""
        jplace.configure(fraction_of_gpu_memory_to_use={fraction})
        sizes = jplace.max_alloc_size(), jplace.min_chunk_size(), jplace.max_chunk_size()
        assert sizes == ({max_alloc}, 256, {max_chunk}), sizes
        """,
        STANDIN_GPUS=f"16384:{16384 - available // MIB}",
        STANDIN_RESERVED_MIB="0",
    )


# Pinned memory.


@pytest.mark.parametrize("sizes", [[260] * 3, [100] * 12, [3, 40, 70, 130, 200, 300, 90, 60, 150]])
def test_jplace_refuses_exactly_what_the_pinned_pool_cannot_take(sizes):
    done = script(
        HELPERS
        + textwrap.dedent(f"""
        jplace.configure(pinned_memory_limit="1GiB")
        source, kept = jplace.copy(zeros(1)), []
        with controls.timing(skip_copies=True):
            for mib in {sizes}:
                source = jax.block_until_ready(jplace.put(zeros(mib)))
                try:
                    kept.append(jplace.copy(source, "gpu_pinned"))
                except jplace.OutOfMemoryError as error:
                    assert "RESOURCE_EXHAUSTED" not in str(error)
                    break
            assert jplace.PreferredMemory("pinned").resolve(mib * MIB) == jplace.CPUPlace()
            with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):  # XLA agrees, at length.
                jax.device_put(source, jplace.GPUPinnedPlace().sharding).block_until_ready()
        """)
    )
    assert done.stderr.count("ran out of memory") == 1


def test_a_wish_minds_the_default_cap_and_the_host():
    no_stall(
        """
        import psutil, types
        for host, most in ((1024 * GIB, 64 * GIB), (16 * GIB, 4 * GIB)):
            psutil.virtual_memory = lambda: types.SimpleNamespace(available=host, total=host)
            jplace._backend.host._control_groups = list
            assert jplace.memory_usage("cpu").total == host
            assert tiers(most, most + 1) == ["gpu_pinned", "cpu"]
        """,
        STANDIN_GPUS="1024",
    )


@pytest.mark.parametrize("mib", [1, 33, 65])
def test_all_stores_together_never_pin_most_of_the_host(mib):
    no_stall(
        f"""
        import psutil, types
        psutil.virtual_memory = lambda: types.SimpleNamespace(available=GIB, total=GIB)
        stores = [
            jplace.OffloadStore(place, "1GiB", host_budget=own)
            for own in (None, "1GiB") for place in ("gpu:0", "gpu:1")
        ]
        with controls.counting() as counts:
            for n in range(600 // {mib}):
                stores[n % 4][n] = zeros({mib})
        where = [jplace.place_of(value).type.name for store in stores for value in store.values()]
        assert 128 < where.count("GPUPINNED") * {mib} <= 256 and "CPU" in where
        staged_by_xla = 256 * MIB * (jax.__version_info__ < (0, 11))
        assert counts["alloc pinned"].nbytes <= 512 * MIB + staged_by_xla
        """
    )


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_low_pinned_limit_starves_no_upload(by_hand):
    no_stall(
        f"""
        calls = [jplace.put, jplace.copy, lambda x: jplace.copy_async(x).result()]
        if not {by_hand}:  # jplace cannot mend JAX's own calls for XLA's own variable.
            jplace.configure(pinned_memory_limit="1GiB")
            calls.append(jax.device_put)
        with controls.timing(skip_copies=True):
            for call in calls:
                for mib in (1, 100, 300, 600):
                    placed = call(zeros(mib)).block_until_ready()
            assert jplace.to_numpy(placed).nbytes == 600 * MIB
        """,
        **({"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": "1"} if by_hand else {}),
    )


# Which card, and which settings, XLA really starts with.


@pytest.mark.parametrize(
    ("variables", "before", "after", "total"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0"}, "", "", 4096),  # CUDA puts the faster card first.
        ({"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "", "", 1024),
        ({}, "jax.config.update('jax_cuda_visible_devices', '1')", "", 1024),
        ({}, "jplace.configure(selected_gpus=0)", "", 1024),
        ({}, "", "os.environ['CUDA_VISIBLE_DEVICES'] = '1'", 1024),
    ],
)
def test_the_limit_is_sized_for_the_card_that_cuda_uses(variables, before, after, total):
    no_stall(
        f"""
        {before}
        jplace.configure(gpu_memory_limit="512MiB")
        {after}
        assert jplace.device_count() == 1 and jplace.memory_usage().total == ({total} + 64) * MIB
        assert xla()["bytes_limit"] == 512 * MIB
        """,
        STANDIN_GPUS="1024,4096",
        **variables,
    )


@pytest.mark.parametrize("earlier", [None, "0", "auto"])
@claims_cards
def test_a_later_configure_keeps_the_gpu_that_jax_distributed_chose(earlier):
    done = no_stall(
        LOOPBACK
        + f"""
        jplace.configure(selected_gpus={earlier!r})
        jax.distributed.initialize(
            sys.argv[1], 1, 0, local_device_ids=[1], coordinator_bind_address=sys.argv[1],
            cluster_detection_method="deactivate",
        )
        jplace.configure(preallocate=False, gpu_memory_limit="512MiB")
        with pytest.raises(jplace.SettingsError, match="which gave this process GPU 1"):
            jplace.configure(selected_gpus="0,1")
        assert (jplace.device_count(), jplace.GPUPlace().device.local_hardware_id) == (1, 1)
        assert xla()["bytes_limit"] == 512 * MIB
        jax.distributed.shutdown()
        """,
        free_address(),
        STANDIN_GPUS="4096,1024",
    )
    assert ("jax_cuda_visible_devices was set to '1'" in done.stderr) == (earlier == "0")


@pytest.mark.parametrize("jplace_first", [True, False])
def test_what_xla_read_is_in_force_whenever_jplace_came(jplace_first):
    run(
        "-c",
        f"""
import os, jax
{"import jplace" * jplace_first}
os.environ.update(XLA_CLIENT_MEM_FRACTION="0.25", XLA_PYTHON_CLIENT_ALLOCATOR="platform")
jax.devices()
os.environ.update(XLA_CLIENT_MEM_FRACTION="0.5", XLA_PYTHON_CLIENT_PREALLOCATE="false")
del os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"]
import jplace
names = "fraction_of_gpu_memory_to_use", "allocator", "preallocate"
found = [jplace.settings()[name].value for name in names]
assert found == [0.25, "platform", True], found
assert jplace.memory_stats().limit_bytes == 1 << 30
""",
    )


@pytest.mark.standin
@pytest.mark.parametrize("allocator", ["bfc", "cuda_async", "platform"])
def test_two_models_take_turns_on_a_card_that_holds_one(allocator):
    no_stall(
        """
        def model(value):
            return [np.full(10 << 20, value, np.float32) for _ in range(4)]

        def check(arrays, value):
            assert all(jplace.to_numpy(each)[-1] == value for each in arrays)

        store = jplace.OffloadStore("gpu:0", "1GiB", host_budget=0)
        store.update(a=model(1), b=model(2))
        own = model(3)
        for _ in range(2):
            for name, value in (("a", 1), ("b", 2)):
                with store.resident(name) as weights:
                    check(weights, value)
                del weights
            assert store.evict() == 160 << 20
            check(there := jplace.put(own, "gpu:0", donate=True), 3)
            own = jplace.put(there, "cpu", donate=True)
        """,
        STANDIN_GPUS="288",
        XLA_PYTHON_CLIENT_ALLOCATOR=allocator,
        XLA_CLIENT_MEM_FRACTION="0.9",
    )
