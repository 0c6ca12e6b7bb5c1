"""C1 and C2 are ports of Paddle's pool tests."""

import asyncio
import concurrent.futures
import gc
import threading
import weakref
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
from jplace import DeviceContextPool, EngineError, PlaceError
from jplace.testing import assert_no_leak, assert_on
from tests.support import (
    KIB,
    MIB,
    TIMEOUT,
    Gate,
    at_offset,
    failing_late,
    floats,
    needs_fast_paths,
    slow,
)


@pytest.fixture
def pool():
    return DeviceContextPool.instance()


@pytest.fixture
def context(pool, other):
    return pool.get(other)


def test_c1_c2_one_context_for_each_device(pool, gpu):
    assert pool.get("cpu") is pool.get(jplace.CPUPlace())
    assert type(pool.get("cpu")) is jplace.CPUContext
    context = pool.get("gpu_pinned")
    assert context is pool.get(gpu) is pool.get()
    assert (type(context), context.place, context.device) == (jplace.GPUContext, gpu, gpu.device)
    assert isinstance(context, concurrent.futures.Executor)
    assert isinstance(context.copy_stream, jplace.Stream)
    assert len(pool) == 2 + 2 * jplace.device_count()
    assert list(pool.device_contexts()) == jplace.places()
    assert not [t for t in threading.enumerate() if t.name.startswith("jplace")]


def test_init():
    assert not DeviceContextPool.is_initialized()
    for bad in ([], ["gpu:99"], [jplace.Place()]):
        with pytest.raises(PlaceError):
            DeviceContextPool.init(bad)
    pool = DeviceContextPool.init(["cpu", "gpu", "CPU"])
    assert pool is DeviceContextPool.instance() is DeviceContextPool.init(["gpu:0", "cpu"])
    assert len(pool) == 2
    with pytest.raises(PlaceError, match="already exists"):
        DeviceContextPool.init()
    with pytest.raises(PlaceError, match="cpu:1 is not in"):
        pool.get("cpu:1")
    assert_on(jplace.copy_async(np.ones(2), "cpu:1").result(), "cpu:1")

    DeviceContextPool.set_pool(None)
    assert not DeviceContextPool.is_initialized()
    private = DeviceContextPool("cpu:1")
    DeviceContextPool.set_pool(private)
    assert DeviceContextPool.instance() is private
    with pytest.raises(TypeError):
        DeviceContextPool.set_pool("cpu")
    private.shutdown()
    with pytest.raises(EngineError, match="shut down"):
        private.get("cpu:1")
    assert DeviceContextPool.instance() is not private


def test_racing_threads_get_one_context(threads):
    barrier = threading.Barrier(8, timeout=TIMEOUT)
    found = threads.map(
        lambda _: (barrier.wait(), DeviceContextPool.instance().get("gpu"))[1], range(8)
    )
    assert len(set(found)) == 1


def test_override(pool, threads):
    shared, mine = pool.get("gpu"), jplace.GPUContext()
    with pool.override({"cuda": mine}):
        with pool.override({"cpu": mine}):
            assert pool.get("cpu") is pool.get("gpu_pinned") is mine
        assert type(pool.get("cpu")) is jplace.CPUContext
        assert threads.submit(pool.get, "gpu").result() is shared
    assert pool.get("gpu") is shared
    with pytest.raises(TypeError, match="no context"), pool.override({"cpu": "gpu"}):
        pass
    with pytest.raises(PlaceError, match="Use CPUContext"):
        jplace.GPUContext("cpu")


def test_submit_places_arrays_and_nothing_else(context, other):
    def job(tree, count, log, *, extra):
        log.append((jplace.place_of([tree, extra]), type(count), type(tree["n"])))
        return jnp.ones(count)

    log, tree = [], {"x": np.ones(2), "n": 1}
    result = context.submit(job, tree, 3, log, extra=jnp.ones(2)).result()
    assert log == [(other, int, int)]
    assert_on(result, other)
    unsortable = {1: 2, "a": 3}
    assert context.submit(lambda x: x, unsortable).result() is unsortable


def test_the_source_may_be_overwritten_while_work_is_queued(context, other):
    context.submit(gate := Gate())
    source = at_offset(floats(MIB), 0)
    with assert_no_leak(other):  # Queued work takes no device memory.
        total = context.submit(jnp.sum, source)
        copied = jplace.copy_async(source, other, stream=context.compute_stream)
    source[:] = 0
    gate.open()
    assert total.result() == copied.result().sum() == source.size


def test_the_submitters_settings_apply(context, other):
    def job():
        return (
            jnp.ones(1).dtype,
            jax.config.jax_default_matmul_precision,
            jplace.place_of(jnp.ones(1)),
        )

    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), jax.set_mesh(mesh):
        assert context.submit(job).result() == (np.float64, "highest", other)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        context.submit(jnp.log, -1.0).result()
    context.submit(jax.set_mesh, mesh).result()
    assert context.submit(job).result() == (np.float32, None, other)
    assert np.isnan(context.submit(jnp.log, -1.0).result())


def test_the_future_ends_with_the_device_and_carries_its_errors(context):
    assert context.submit(lambda x: [slow(x)], np.ones(2)).result()[0].is_ready()
    with pytest.raises(Exception, match="late failure"):
        context.submit(failing_late, np.ones(2)).result()
    assert isinstance(context.submit(exit_with, 3).exception(), SystemExit)
    assert context.submit(len, "ok").result() == 2


def exit_with(code):
    raise SystemExit(code)


def test_bad_input_raises_at_once(context):
    with pytest.raises(TypeError, match="not callable"):
        context.submit(3)
    with pytest.raises(jplace.TransferError, match="wrap"):
        context.submit(abs, np.array(2**40))
    with pytest.raises(TypeError, match="Future"):
        context.compute_stream.wait_for(3)
    with pytest.raises(TypeError, match="no Stream"):
        jplace.copy_async(1, stream=context)


@pytest.mark.parametrize("fails", [False, True])
def test_a_worker_lets_go_before_it_reports(context, other, fails):
    def job(x):
        local = x + 1
        watched.extend(map(weakref.ref, (x, local)))
        return 1 / (not fails)

    watched, alive = [], Future()
    context.submit(gate := Gate())
    future = context.submit(job, floats(KIB))
    future.add_done_callback(lambda _: alive.set_result([ref() is not None for ref in watched]))
    gate.open()
    assert alive.result(TIMEOUT) == [False, False]


def test_it_is_an_executor(context):
    assert [int(x) for x in context.map(jnp.sum, [np.ones(n) for n in range(4)])] == [0, 1, 2, 3]

    async def main():
        return await asyncio.get_running_loop().run_in_executor(context, jnp.sum, np.ones(3))

    assert asyncio.run(main()) == 3
    context.submit(gate := Gate())
    skipped = context.submit(pytest.fail)
    assert skipped.cancel()
    gate.open()
    context.wait()


def test_wait_for_holds_the_stream_not_the_caller(context):
    event, log, stream = Future(), [], context.new_stream()
    stream.wait_for(event)
    for n in range(20):
        stream.submit(log.append, n)
    context.submit(log.append, "other stream").result()
    with pytest.raises(TimeoutError):
        stream.synchronize(timeout=0.01)
    event.set_exception(ValueError())
    stream.synchronize()
    assert log == ["other stream", *range(20)]


def test_a_copy_runs_beside_a_computation(pool, context, other):
    busy = context.submit(gate := Gate())
    gate.wait_until_entered()
    assert_on(jplace.copy_async(np.ones(2), other).result(TIMEOUT), other)
    gate.open()
    pool.wait()
    assert busy.done()


def test_waiting_for_oneself_raises(pool, context):
    for wait in (context.compute_stream.synchronize, context.wait, pool.wait):
        with pytest.raises(EngineError, match="wait for itself"):
            context.submit(wait).result(TIMEOUT)


def test_shutdown(pool, context, other):
    running = context.submit(gate := Gate())
    gate.wait_until_entered()
    context.copy_stream.wait_for(Future())
    queued = [context.submit(len, ""), context.copy_stream.submit(len, "")]
    context.shutdown(wait=False, cancel_futures=True)
    assert not concurrent.futures.wait(queued, TIMEOUT).not_done
    assert all(future.cancelled() for future in queued)
    gate.open()
    assert running.result(TIMEOUT) is None
    for call in (lambda: context.submit(len, ""), context.new_stream):
        with pytest.raises(RuntimeError, match="shut down"):
            call()
    with pool.get(other) as rebuilt:
        futures = [rebuilt.submit(len, "a") for _ in range(10)]
    assert all(future.done() for future in futures)


def test_a_dropped_stream_finishes_its_work_and_stops():
    stream = jplace.Stream("cpu")
    stream.submit(gate := Gate())
    thread = stream.submit(threading.current_thread)
    del stream
    gc.collect()
    gate.open()
    thread.result(TIMEOUT).join(TIMEOUT)
    assert not thread.result().is_alive()


def test_map_gives_items_to_whichever_device_is_free(pool, gpu, other):
    all_others_done = threading.Event()

    def job(n):
        if n == 0:
            assert all_others_done.wait(TIMEOUT)
        if n == 29:
            all_others_done.set()
        return n, jplace.current_place()

    numbers, places = zip(*pool.map(job, range(30), places=[gpu, other]), strict=True)
    assert numbers == tuple(range(30))
    assert {places[0], *places[1:]} == {gpu, other} and len(set(places[1:])) == 1


def test_map_runs_on_the_accelerators_even_if_nobody_reads_it(pool):
    seen = []
    with jax.enable_x64(True):
        pool.map(lambda x: seen.append((type(jplace.place_of(x)), x.dtype.name)), np.ones((50, 2)))
    pool.wait()
    assert seen == [(jplace.GPUPlace, "float64")] * 50


def test_map_raises_an_error_in_its_turn_and_cancels_the_rest(pool):
    gate, seen = Gate(), []
    jobs = [int, lambda: 1 / 0, gate, lambda: seen.append(1)]
    results = pool.map(lambda job: job(), jobs, places=["cpu"])
    assert next(results) == 0
    with pytest.raises(ZeroDivisionError):
        next(results)
    gate.open()
    pool.wait()
    assert not seen
    with pytest.raises(EngineError, match="wait for itself"):
        pool.get("gpu").submit(pool.map, abs, [1]).result(TIMEOUT)


@pytest.mark.parametrize("taken", [0, 1])
def test_closing_a_map_cancels_the_rest(pool, taken):
    gate, seen = Gate(), []
    results = pool.map(lambda job: job(), [int, gate, lambda: seen.append(1)], places=["cpu"])
    assert [next(results) for _ in range(taken)] == [0] * taken
    gate.wait_until_entered()
    results.close()
    gate.open()
    pool.wait()
    assert not seen and list(results) == []


def test_submit_takes_the_free_device_and_keeps_errors_apart(gpu, other):
    def trial(x, *, fn):
        return jplace.place_of(x), 6 // fn

    pool, gate = (
        DeviceContextPool([gpu, other] if other.backend == "gpu" else ["cpu", other]),
        Gate(),
    )
    busy = pool.submit(lambda: gate() or jplace.current_place())
    gate.wait_until_entered()
    futures = [pool.submit(trial, np.ones(2), fn=n) for n in (1, 0, 2)]
    assert isinstance(futures[1].exception(TIMEOUT), ZeroDivisionError)
    (free, six), (again, three) = futures[0].result(TIMEOUT), futures[2].result(TIMEOUT)
    gate.open()
    assert (six, three) == (6, 3) and free == again != busy.result(TIMEOUT)
    pytest.raises(TypeError, pool.submit, 3)
    pool.shutdown()
    pytest.raises(EngineError, pool.submit, int)


def test_a_submitted_job_can_be_cancelled_until_a_device_takes_it(gpu):
    pool, gate, seen = DeviceContextPool([gpu, "cpu"]), Gate(), []
    pool.submit(gate)
    assert pool.submit(seen.append, 1).cancel()
    gate.open()
    pool.shutdown()
    assert not seen


def test_shutdown_cancels_a_map(pool):
    results = pool.map(lambda job: job(), [gate := Gate(), int], places=["cpu"])
    gate.wait_until_entered()
    pool.shutdown(wait=False, cancel_futures=True)
    gate.open()
    assert next(results) is None
    with pytest.raises(concurrent.futures.CancelledError):
        next(results)


def test_process_wide_changes_do_not_reach_running_work(context, other):
    gate = Gate()
    try:
        jplace.set_place(other)
        future = context.submit(lambda: gate() or jnp.ones(1))
        gate.wait_until_entered()
        jplace.set_place("cpu")
        jax.config.update("jax_enable_x64", True)
        gate.open()
        assert (jplace.place_of(future.result()), future.result().dtype) == (other, np.float32)
    finally:
        jax.config.update("jax_default_device", None)
        jax.config.update("jax_enable_x64", False)


def test_an_error_leaves_the_generator_that_caught_it_open(context):
    def errors():
        for _ in range(3):
            try:
                raise KeyError
            except KeyError as error:
                yield error

    def throw(error):
        raise error

    assert len([context.submit(throw, error).exception() for error in errors()]) == 3


OPTIONS = {
    name: option
    for name, option in vars(jax).items()
    if isinstance(option, type(jax.enable_x64)) and isinstance(option.value, bool)
}


# No public call can set thread_guard on a second thread.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=needs_fast_paths) if n == "thread_guard" else n
        for n in sorted(OPTIONS)
    ],
)
def test_every_switch_of_jaxs_reaches_a_worker_and_goes_again(context, name):
    option, usual = OPTIONS[name], OPTIONS[name].value
    with jplace.create_engine() as engine:
        for value in (not usual, usual):
            with option(value):
                submitted = context.submit(lambda: option.value)
                computed = engine.compute(lambda: option.value)
                loaded = jplace.prefetch(str(option.value) for _ in range(1))
            assert submitted.result() is engine.wait_for_var(computed) is value
            assert list(loaded) == [str(value)]


def test_no_execution_stops_a_job_but_not_the_fence(context, other):
    x = jplace.put(np.ones(3), other)
    with jax.no_execution(True):
        with pytest.raises(RuntimeError, match="no_execution"):
            context.submit(jax.jit(lambda x: x * 7), x).result()
        jplace.synchronize(other)


def test_a_worker_can_use_meshes(context):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    split, x = jax.NamedSharding(mesh, jax.P("x")), jnp.ones(8)
    assert context.submit(lambda x: jax.device_put(x, split), x).result().sharding == split
    assert jplace.copy_async(jplace.put(x), split).result().sharding == split
    with jplace.create_engine("naive") as engine, jax.set_mesh(mesh):
        assert engine.wait_for_var(engine.compute(jax.sharding.get_mesh)).empty
        (seen,) = jplace.prefetch(str(jax.sharding.get_mesh()) for _ in range(1))
        assert seen == str(mesh) == str(jax.sharding.get_mesh())
