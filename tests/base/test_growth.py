"""No cost is quadratic. These count calls, which unlike times are the same on every run."""

import contextlib
import sys

import pytest

import jplace
from tests.support import KIB, floats, room_for

SPARE = "cpu:1"
SMALL = floats(256)

pytestmark = pytest.mark.filterwarnings("ignore::jplace.FallbackWarning")


def calls_in(work):
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def wishes(n):
    wish = jplace.PreferredMemory.parse("gpu:0")
    kept = jplace.copy([SMALL] * (5 * n), "gpu:0")
    with room_for("gpu:0", 0) if has_allocator() else jplace.memory_limit("gpu:0", 256 * len(kept)):
        return calls_in(lambda: repeat(n, wish))


def has_allocator():
    return jplace.memory_stats("gpu:0").source == "allocator"


def repeat(n, wish):
    for _ in range(n):
        assert jplace.place_of(jplace.put(SMALL, wish)) == jplace.Place("gpu_pinned")


def tracking(n, leaves=1):
    kept = jplace.put([SMALL] * (5 * n), SPARE)

    def work():
        with jplace.track_memory(SPARE):
            for _ in range(n):
                kept.append(jplace.put([floats(KIB)] * leaves, SPARE))
                for array in kept[-1]:
                    array.delete()

    return calls_in(work)


def tracking_trees(n):
    return tracking(n // 4, leaves=40)


def nesting(n):
    def work():
        with contextlib.ExitStack() as stack:
            for _ in range(n):
                stack.enter_context(jplace.track_memory(SPARE))
            for _ in range(n):
                jplace.put(SMALL, SPARE)

    return calls_in(work)


class Name:
    def __hash__(self):  # Shows each look at it.
        return id(self)


def popping(n):
    with jplace.OffloadStore("cpu", KIB) as store:
        store.update({Name(): SMALL for _ in range(n)})
        return calls_in(lambda: [store.popitem() for _ in range(n)])


def new_streams(n):
    with jplace.DeviceContext("cpu") as context:
        return calls_in(lambda: [context.new_stream() for _ in range(n)])


@pytest.mark.parametrize("work", [wishes, tracking, tracking_trees, nesting, popping, new_streams])
def test_ten_times_the_size_takes_about_ten_times_the_calls(work, monkeypatch):
    # Only the rules that count decide, not those that go by the clock.
    monkeypatch.setattr("jplace._memory.repeats._SECONDS_PER_ARRAY", 1)
    monkeypatch.setattr("jplace._diagnose.reports.sampler._SHARE", 1e-9)
    monkeypatch.setattr("jplace._diagnose.reports.sampler._ALLOWANCE_S", 0)
    work(8)
    assert work(400) < 20 * work(40)


@pytest.mark.parametrize("how", ["dropped", "donated", "oldest deleted", "limit raised"])
def test_a_wish_finds_room_in_the_middle_of_a_run_of_refusals(how, monkeypatch):
    monkeypatch.setattr("jplace._memory.repeats._SECONDS_PER_ARRAY", 1)
    wish, kept = jplace.PreferredMemory.parse(SPARE), jplace.put([SMALL] * 2000, SPARE)
    with contextlib.ExitStack() as limit:
        limit.enter_context(jplace.memory_limit(SPARE, 256 * len(kept)))
        assert {jplace.place_of(jplace.put(SMALL, wish)) for _ in range(10)} == {jplace.CPUPlace()}
        with pytest.warns(jplace.FallbackWarning, match="no room for 1.0 KiB.*memory_limit"):
            jplace.put(floats(KIB), wish)
        if how == "dropped":
            del kept[1000]
        elif how == "donated":
            jplace.put(kept[1000], "cpu", donate=True)
        elif how == "oldest deleted":
            kept[0].delete()
        else:
            limit.close()
        assert jplace.place_of(jplace.put(SMALL, wish)) == jplace.Place(SPARE)


def test_the_first_refusals_and_every_requirement_count_all_arrays(monkeypatch):
    monkeypatch.setattr("jplace._memory.repeats._SECONDS_PER_ARRAY", 1)
    monkeypatch.setattr("jplace._memory.repeats._last", {})
    wish, kept = jplace.PreferredMemory.parse(SPARE), jplace.put([SMALL] * 2000, SPARE)
    with jplace.memory_limit(SPARE, 256 * len(kept)):
        for refusals, target in ((3, wish), (10, SPARE)):
            for _ in range(refusals):
                jplace.put(SMALL, wish)
            kept[1000 + refusals].delete()
            kept.append(jplace.put(SMALL, target))
            assert jplace.place_of(kept[-1]) == jplace.Place(SPARE)


def test_tracks_that_overlap_each_see_their_own_stretch():
    first, second = jplace.track_memory(SPARE), jplace.track_memory(SPARE)
    early = first.__enter__()
    jplace.copy(floats(4 * KIB), SPARE)
    late = second.__enter__()
    kept = jplace.copy(floats(6 * KIB), SPARE)
    assert (early.peak_bytes, early.delta_bytes) == (6 * KIB, kept.nbytes)
    first.__exit__(None, None, None)
    jplace.copy(floats(2 * KIB), SPARE)
    second.__exit__(None, None, None)
    assert (early.peak_bytes, late.peak_bytes, late.delta_bytes) == (6 * KIB, 8 * KIB, 6 * KIB)


def test_an_outer_track_keeps_the_peak_of_an_inner_one():
    with jplace.track_memory(SPARE) as outer:
        with jplace.track_memory(SPARE):
            jplace.copy(floats(4 * KIB), SPARE)
        with jplace.track_memory(SPARE) as later:
            pass
    assert (outer.peak_bytes, later.peak_bytes) == (4 * KIB, 0)
