"""What nobody can reach is freed, and a collection waits for nothing."""

import concurrent.futures
import functools
import gc
import itertools
import queue
import sys
import threading
import time
import weakref

import pytest

import jplace
from jplace._backend.jax.caches import closed_over_ids
from jplace.testing import assert_no_leak
from tests.support import KIB, TIMEOUT, Gate, floats, slow


def ours():
    return [thread for thread in threading.enumerate() if thread.name.startswith("jplace")]


def collect_until_no_thread_is_left():
    deadline = time.monotonic() + TIMEOUT
    while threads := ours():
        assert time.monotonic() < deadline, threads
        gc.collect()
        threads[0].join(0.05)


def cycle_of(*values):
    cycle = [*values]
    cycle.append(cycle)
    return cycle


def test_an_unclosed_engine_whose_failed_function_names_a_var(kind, gpu, capsys):
    def abandon():
        engine = jplace.create_engine(kind)
        var = engine.new_variable(jplace.put(floats(KIB), gpu))
        engine.push(lambda: var.value.missing, writes=[var])

    with assert_no_leak(gpu):
        abandon()
        collect_until_no_thread_is_left()
    assert capsys.readouterr().err.count("nobody waited") == 1


class OwnsAGenerator:
    def __init__(self, place):
        self.weights = jplace.put(floats(KIB), place)
        self.batches = jplace.prefetch(self.load(), place)

    def load(self):
        while True:
            yield floats(KIB), lambda: self


class IsItsIterator(OwnsAGenerator):
    def load(self):
        return self

    __iter__ = load

    def __next__(self):
        return floats(KIB)


class OwnsAFailedLoader(OwnsAGenerator):
    def load(self):
        yield floats(KIB)
        raise ValueError(self)


@pytest.mark.parametrize("cls", [OwnsAGenerator, IsItsIterator, OwnsAFailedLoader])
def test_an_object_that_owns_the_prefetcher_of_itself(cls, gpu):
    with assert_no_leak(gpu):
        owner = cls(gpu)
        next(owner.batches)
        del owner
        collect_until_no_thread_is_left()


def test_a_dropped_prefetchers_generator_ends_on_the_thread_that_ran_it():
    ended_on = queue.SimpleQueue()

    def loader():
        try:
            yield from itertools.count()
        finally:
            ended_on.put(threading.current_thread().name)

    next(jplace.prefetch(loader()))
    assert ended_on.get(timeout=TIMEOUT) == "jplace prefetch"


def test_a_new_prefetcher_waits_for_a_dropped_one_to_leave_its_iterator():
    gate = Gate()
    numbers = (gate() or n if n == 1 else n for n in range(4))
    first = jplace.prefetch(numbers)
    gate.wait_until_entered()
    del first
    second = jplace.prefetch(numbers)
    threading.Timer(0.05, gate.open).start()
    assert [int(n) for n in second] == [2, 3]


@pytest.mark.parametrize("link", ["member", "nested member", "cause and context"])
def test_no_linked_error_keeps_its_frames_arrays(link, gpu):
    def caught(x):
        def fail(x):
            raise ValueError

        try:
            fail(x)
        except ValueError as error:
            return error

    def job(x):
        if link == "cause and context":
            try:
                raise caught(x + 1)
            except ValueError:
                raise KeyError from caught(x + 2)
        group = ExceptionGroup("inner", [caught(x)])
        raise group if link == "member" else ExceptionGroup("outer", [group])

    with jplace.DeviceContext(gpu) as context, assert_no_leak(gpu):
        error = context.submit(job, floats(KIB)).exception(TIMEOUT)
    assert isinstance(error, KeyError | ExceptionGroup)


def test_a_stream_behind_a_future_that_nobody_can_end(gpu):
    stream = jplace.Stream(gpu)
    stream.wait_for(concurrent.futures.Future())
    later = stream.submit(int)
    del stream
    collect_until_no_thread_is_left()
    assert later.cancelled()


def test_a_store_a_track_and_an_offloaded_function_in_a_cycle(gpu):
    def abandon():
        store = jplace.OffloadStore(gpu, "2KiB")
        store.update({n: floats(KIB) for n in range(3)})
        stream, track = store.stream(), jplace.track_memory(gpu)
        function = jplace.offload(lambda x: -x, gpu, budget="1MiB")
        weights = floats(KIB)
        weights.flags.writeable = False
        function(weights), next(stream), track.__enter__()
        return weakref.ref(cycle_of(store, stream, track, function, weights)[0])

    with assert_no_leak(gpu):
        store = abandon()
        collect_until_no_thread_is_left()
    assert store() is None


def test_a_collection_waits_for_no_thread_and_no_lock(gpu, threads, monkeypatch):
    """The collecting thread could be the one that the others wait for."""
    for patience in ("_JOIN_S", "_AFTER_BREAK_S"):
        monkeypatch.setattr(f"jplace._executors.prefetch.{patience}", 10 * TIMEOUT)
    gates = [Gate() for _ in range(4)]
    store = jplace.OffloadStore(gpu, "2KiB")
    store.update({n: floats(KIB) for n in range(3)})

    def holds_blocks():
        with (
            jplace.prefetch(map(gates[0], range(3))),
            jplace.create_engine("pooled") as engine,
            jplace.track_memory(gpu),
            jplace.memory_limit(gpu, "1GiB"),
            store.resident(0),
            jplace.DeviceContext(gpu) as context,
        ):
            engine.push(gates[1]), context.submit(gates[3])
            yield

    cycle = cycle_of(holds_blocks(), store.stream(), jplace.prefetch(map(gates[2], range(3))))
    next(cycle[0]), next(cycle[1])
    for gate in gates:
        gate.wait_until_entered()
    try:
        with store._lock, jplace._memory.ledger.lock:
            threads.submit(
                lambda held: [held.clear(), gc.collect()], [cycle, cycle := None]
            ).result(TIMEOUT)
    finally:
        for gate in gates:
            gate.open()
    assert jplace.memory_stats(gpu).limit_bytes != 1 << 30
    store.close()  # A lease that was still open would stay counted.
    assert store.stats().resident_bytes == 0


def test_a_collected_stream_leaves_the_wait_to_whoever_needs_its_room(threads, monkeypatch):
    with jplace.OffloadStore("cpu", KIB) as store:
        store.update(a=floats(KIB), b=floats(KIB))
        held = [store.stream(["a"])]
        pending = slow(next(held[0]))
        with monkeypatch.context() as patch:
            patch.setattr("jplace._backend.jax.buffers.wait_for_live_arrays", pytest.fail)
            threads.submit(held.clear).result(TIMEOUT)
        with store.resident("b"):
            assert pending.is_ready()


def test_the_collector_is_never_switched(gpu, monkeypatch):
    kept = jplace.put([floats(4)] * 3, gpu)
    for switch in ("enable", "disable", "freeze", "set_threshold"):
        monkeypatch.setattr(gc, switch, pytest.fail)
    with jplace.track_memory("cpu"), assert_no_leak(gpu):
        assert jplace.memory_stats("cpu") and jplace.memory_report() and kept


def test_a_dropped_stream_ends_its_thread_and_its_context_still_waits_for_it(gpu):
    gate = Gate()
    with jplace.DeviceContext(gpu) as context:
        future = context.new_stream().submit(gate)
        own = context.new_stream().submit(lambda: context.wait())
        assert isinstance(own.exception(TIMEOUT), jplace.EngineError)
        threading.Timer(0.05, gate.open).start()
        context.wait()
        assert future.done() and not ours()


def test_the_death_of_a_weight_that_nothing_else_remembers(gpu):
    """The step that forgets it also frees the weak reference whose callback is running."""
    with jplace.offload(lambda weight: weight.sum(), gpu, budget="64KiB") as total:
        for n in range(20):
            weight = floats(256 * KIB, n)
            weight.flags.writeable = False
            assert total(weight) == n * weight.size
    for _ in range(1000):
        value, known = Gate(), {}
        known[0] = jplace._base.lifetime.atomic.on_death(value, functools.partial(known.pop, 0))
        del value
        assert not known


def test_an_explanation_holds_no_unfinished_object_of_another_thread(threads):
    """A tuple that is being built cannot be resized while anything else refers to it."""
    building, looking = Gate(), Gate()

    def stop_in_the_search(frame, event, _):
        if event == "c_return" and frame.f_code is closed_over_ids.__code__:
            sys.setprofile(None)
            looking()

    def search():
        sys.setprofile(stop_in_the_search)
        closed_over_ids()

    built = threads.submit(tuple, (building() for _ in range(1)))
    building.wait_until_entered()
    searched = threads.submit(search)
    looking.wait_until_entered()
    building.open()
    error = built.exception(TIMEOUT)
    looking.open()
    assert error is None and searched.result(TIMEOUT) is None


def test_a_count_survives_an_array_that_is_deleted_under_it():
    """JAX 0.10.2 crashes if asked whether such an array is ready."""
    array = jplace.copy(floats(KIB), "cpu:1")

    def delete(frame, event, found):
        is_listed = event == "return" and frame.f_code.co_name == "_shards" and found
        if is_listed and found[2] is array:
            array.delete()

    sys.setprofile(delete)
    try:
        jplace.memory_stats("cpu:1")
    finally:
        sys.setprofile(None)
    assert array.is_deleted()
