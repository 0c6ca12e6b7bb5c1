"""M1 to M3 are ports of Paddle's memory tests."""

import html.parser
import inspect
import json
import random
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
from jplace import OutOfMemoryError
from jplace.testing import assert_no_leak, assert_on
from tests.support import KIB, MIB, TIMEOUT, Gate, floats, in_use, notes, room_for, script

SPARE = "cpu:1"  # Counted from live arrays on every machine.


def here():
    return inspect.currentframe().f_back.f_lineno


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


def test_the_report_groups_by_the_users_line(other):
    with jplace.place_guard(other):
        made, first = jnp.ones((64, 1024)) * 2, here()
    put, second = [jplace.put(floats(n * KIB), other) for n in (8, 32)], here()
    later, third = jplace.copy_async(floats(16 * KIB), other).result(), here()
    loaded, fourth = next(jplace.prefetch([floats(12 * KIB)], other)), here()
    alias = jplace.put(made, other)
    report = jplace.memory_report(other, top=4)
    assert [(h.nbytes // KIB, h.count, h.shape, h.line) for h in report.holders] == [
        (256, 1, (64, 1024), first),
        (40, 2, (8192,), second),
        (16, 1, (4096,), third),
        (12, 1, (3072,), fourth),
    ]
    assert {(h.place, h.dtype, h.file.rpartition("/")[2]) for h in report.holders} == {
        (other, "float32", "test_memory.py")
    }
    assert f"test_memory.py:{first}" in str(report) and "float32[64,1024]" in str(report)
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
    assert jplace.memory_report(other, top=4).holders == report.holders
    watched = [weakref.ref(x) for x in (made, alias, later, loaded, *put)]
    del made, alias, later, loaded, put
    assert [ref() for ref in watched] == [None] * 6


def test_the_json_format_is_stable():
    kept = jplace.put(floats(KIB), SPARE)
    data = jplace.memory_report(SPARE).to_dict()
    assert list(data) == ["format_version", "process_index", "places", "holders"]
    assert " ".join(data["places"][0]) == (
        "place device_kind virtual in_use_bytes peak_bytes reserved_bytes limit_bytes source "
        "available_bytes total_bytes"
    )
    assert " ".join(data["holders"][0]) == "place nbytes count shape dtype file line function"
    assert (data["format_version"], data["holders"][0]["nbytes"]) == (1, kept.nbytes)


def test_a_report_changes_no_later_figure():
    before = jplace.memory_stats(SPARE)
    kept = jplace.put(floats(before.peak_bytes + MIB), SPARE)
    assert [p.place for p in jplace.memory_report().places] == jplace.places()
    del kept
    assert jplace.memory_stats(SPARE) == before
    assert jplace.gather_memory_reports()[0].process_index == 0


def test_names_stay_text():
    name = '<script>alert("x")</script>[bold]&.py'
    scope = {"jplace": jplace, "data": floats(KIB)}
    exec(compile(f"kept = jplace.put(data, '{SPARE}')", name, "exec"), scope)
    report = jplace.memory_report(SPARE)
    tags, texts = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert tags == {"div", "table", "tr", "th", "td"}
    assert f"{name}:1 in <module>" in texts and name in str(report)


def test_reports_survive_arrays_that_come_and_go(gpu, threads):
    stop = threading.Event()
    bump = jax.jit(lambda x: x + 1, donate_argnums=0)

    def churn(seed):
        rng, x, steps = random.Random(seed), jplace.put(floats(64 * KIB, 0), gpu), 0
        while not stop.is_set():
            x, steps = bump(x), steps + 1
            spare = jplace.put(floats(4 * rng.randint(1, 99)), gpu)
            if rng.random() < 0.5:
                spare.delete()
        return float(x[0]) == steps

    workers = [threads.submit(churn, seed) for seed in range(2)]
    try:
        for _ in range(150):
            assert jplace.memory_report(gpu).places[0].stats.in_use_bytes >= 0
    finally:
        stop.set()
    assert all(worker.result(TIMEOUT) for worker in workers)


def test_a_large_block_then_a_small_one(gpu):
    with jplace.track_memory(gpu) as both:
        with jplace.track_memory(gpu) as large:
            jplace.copy(floats(8 * MIB), gpu)
        with jplace.track_memory(gpu) as small:
            kept = jplace.copy(floats(2 * MIB), gpu)
    assert (large.peak_bytes, large.delta_bytes) == (8 * MIB, 0)
    assert (small.peak_bytes, small.delta_bytes, small.exact) == (2 * MIB, kept.nbytes, False)
    assert (both.peak_bytes, both.delta_bytes) == (8 * MIB, 2 * MIB)
    assert "peak 2.0 MiB (sampled)" in repr(small)


def test_a_tracks_figures_are_live_and_then_plain_attributes(gpu):
    with jplace.track_memory(gpu) as track:
        kept = jplace.copy(floats(MIB), gpu)
        assert track.peak_bytes == track.delta_bytes == kept.nbytes
        del kept
    assert {"peak_bytes": MIB, "delta_bytes": 0}.items() <= vars(track).items()
    track.peak_bytes, track.delta_bytes, track.exact = 2 * KIB, KIB, True
    assert "peak 2.0 KiB (exact), change 1.0 KiB" in repr(track)


def test_the_timer_sees_what_jplace_did_not_place(monkeypatch):
    from jplace._diagnose.reports import sampler, tracking

    sampled, real = threading.Semaphore(0), sampler.observe
    monkeypatch.setattr(sampler, "observe", lambda *a, **k: (real(*a, **k), sampled.release())[0])
    monkeypatch.setattr(tracking, "_MOST_SAMPLES", 4)
    with jplace.place_guard(SPARE), jplace.track_memory() as track:
        made = jnp.ones(MIB // 4).block_until_ready()
        while sampled.acquire(blocking=False):
            pass
        assert all(sampled.acquire(timeout=TIMEOUT) for _ in range(6))
        del made
    assert (track.peak_bytes // MIB, track.delta_bytes) == (1, 0)


def test_a_peak_is_found_among_many_arrays():
    crowd = jplace.put([floats(4)] * 5000, SPARE)
    with jplace.track_memory(SPARE) as track:
        for nbytes in [KIB] * 200 + [MIB] + [KIB] * 200:
            jplace.put(floats(nbytes), SPARE)
    assert (track.peak_bytes, len(crowd)) == (MIB, 5000)


def test_plot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    with jplace.memory_limit(SPARE, "8MiB"), jplace.track_memory(SPARE) as track:
        jplace.put(floats(2 * MIB), SPARE)
    axes = track.plot()
    assert [max(line.get_ydata()) for line in axes.lines] == [2, 2, 8]
    assert (axes.get_ylabel(), axes.lines[2].get_label()) == ("MiB", "limit 8.0 MiB")
    pyplot.close("all")


def exhaust():
    jnp.ones((1 << 23, 1 << 23), jnp.uint8).block_until_ready()


def test_explain_oom_lists_the_holders_and_keeps_the_type(gpu):
    a, first = jplace.put(floats(3 * MIB), gpu), here()
    b, second = jnp.ones(MIB // 2), here()
    c, third = jplace.put(floats(MIB), "gpu_pinned"), here()
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED") as plain:
        exhaust()
    with pytest.raises(plain.type) as caught, jplace.explain_oom(), jplace.explain_oom():
        exhaust()
    live = notes(caught.value).partition("Largest live arrays")[2]
    rows = [line.split() for line in live.splitlines() if "test_memory.py" in line]
    assert [(row[0], row[2], int(row[5].rpartition(":")[2])) for row in rows[:3]] == [
        (f"{x.nbytes / MIB}", str(jplace.place_of(x)), line)
        for x, line in ((a, first), (b, second), (c, third))
    ]
    assert notes(caught.value).count("Ways out") == 1
    assert "larger than all of gpu:0" in notes(caught.value)
    assert "pinned:" not in notes(caught.value).partition("Ways out")[2]


def test_the_ways_out_fit_the_case(gpu):
    with room_for(gpu, 0), pytest.raises(OutOfMemoryError) as caught:
        jplace.put(floats(KIB), gpu)
    ways = notes(caught.value).partition("Ways out")[2]
    assert "'gpu_pinned'" in ways and "OffloadStore('gpu:0'" in ways and "fraction" not in ways
    assert "jplace.offload(fn, 'gpu:0')" in ways.splitlines()[1]
    assert ("free: put(tree, 'gpu:" in ways) == (jplace.device_count() > 1)


def test_explain_oom_leaves_other_errors_alone_and_enters_groups():
    errors = [ValueError("other"), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")]
    with pytest.raises(ExceptionGroup), jplace.explain_oom():
        raise ExceptionGroup("both", errors)
    assert ["Ways out" in notes(error) for error in errors] == [False, True]


def test_a_failure_to_explain_never_hides_the_error(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: 1 / 0)
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED") as caught:
        jplace.explain_oom()(exhaust)()
    assert "ZeroDivisionError" in notes(caught.value)


def layers(x, w):
    return jnp.tanh(x @ w) @ w


def test_the_estimate_is_xlas_analysis(other):
    x = jplace.put(np.ones((256, 256), np.float32), other)
    xla = jax.jit(layers).lower(x, x).compile().memory_analysis()
    sizes = xla.argument_size_in_bytes, xla.output_size_in_bytes, xla.temp_size_in_bytes
    for args, place in (((x, x), None), ((np.ones((256, 256)), jax.eval_shape(abs, x)), other)):
        estimate = jplace.estimate_memory(layers, *args, place=place)
        assert tuple(vars(estimate).values()) == (*sizes, sum(sizes), True)


def test_the_estimate_allocates_nothing_and_knows_what_fits():
    huge = jax.ShapeDtypeStruct((1 << 14, 1 << 14), jnp.float32)
    with jplace.memory_limit(SPARE, "2GiB"), jplace.track_memory(SPARE) as track:
        estimate = jplace.estimate_memory(jnp.add, huge, huge, place=SPARE)
    assert (estimate.argument_bytes, estimate.fits, track.peak_bytes) == (2 << 30, False, 0)

    scale = jax.jit(lambda x, by: x * len(by), static_argnums=1, donate_argnums=0)
    x = jplace.put(floats(MIB), SPARE)
    with jplace.memory_limit(SPARE, MIB + KIB):
        assert jplace.estimate_memory(scale, x, "ab").total_bytes == MIB
        assert jplace.estimate_memory(scale, x, "ab").fits
        assert not jplace.estimate_memory(scale, floats(MIB), "ab", place=SPARE).fits
    assert not x.is_deleted()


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


def test_the_estimate_follows_a_functions_own_shardings():
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))
    estimate = jplace.estimate_memory(jax.jit(jnp.sin, in_shardings=split), floats(2 * KIB))
    assert (estimate.argument_bytes, estimate.output_bytes) == (KIB, KIB)


def test_a_lack_of_host_memory_is_not_blamed_on_the_gpu():
    with pytest.raises(Exception, match="RESOURCE") as caught, jplace.place_guard("cpu"):
        jplace.explain_oom()(exhaust)()
    assert "larger than all of cpu" in notes(caught.value)


def test_an_alias_of_a_pending_array_counts_once():
    with jplace.place_guard(SPARE):
        x = jnp.ones(MIB // 4)
        (x * 2).block_until_ready()
        before = in_use(SPARE)
        x = x * 2
    alias = jplace.put(x, SPARE)
    assert in_use(SPARE) == before and alias is not x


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
