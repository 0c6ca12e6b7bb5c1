"""The dependency rule, on all three engines. E1 to E4 are ports of MXNet's tests."""

import gc
import json
import queue
import random
import sys
import threading
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
from jplace import EngineError, FnProperty, create_engine
from tests.support import KINDS, TIMEOUT, Gate, hold, slow


def nothing():
    pass


@pytest.fixture(params=KINDS[1:])
def threaded(request):
    with create_engine(request.param) as engine:
        yield engine


def test_create_engine():
    for name, cls in {
        None: jplace.ThreadedEnginePerDevice,
        " Per-Device ": jplace.ThreadedEnginePerDevice,
        "ThreadedEnginePerDeviceAsync": jplace.ThreadedEnginePerDevice,
        "ThreadedEngine": jplace.ThreadedEnginePooled,
        "NaiveEngine": jplace.NaiveEngine,
    }.items():
        assert type(create_engine(name)) is cls
    jplace.configure(engine_type="naive")
    try:
        assert type(create_engine()) is jplace.NaiveEngine
    finally:
        jplace.configure(engine_type=None)
    for bad in ({"kind": "fast"}, {"max_pending": 0}, {"gpu_workers": 0}, {"workers": 2}):
        with pytest.raises(jplace.SettingsError):
            create_engine(**bad)


def test_e1_stop_and_start_again(kind):
    for _ in range(3):
        log, engine = [], create_engine(kind)
        engine.push(log.clear)
        engine.wait_for_all()
        engine.push(lambda log=log: log.append(1))
        engine.close()
        engine.close()
        assert log == [1]
        assert not [t for t in threading.enumerate() if t.name.startswith("jplace")]


def test_e2_the_random_workload_equals_a_serial_run(engine, kind):
    def run(cells, write, reads):
        cells[write] = sum(cells[n] for n in reads) / (len(reads) + 1)

    rng = random.Random(0)
    for _ in range(1 if kind == "naive" else 5):  # On one thread, a repeat finds no new race.
        serial, cells = [1.0] * 100, [1.0] * 100
        variables = [engine.new_variable() for _ in cells]
        for _ in range(10_000):
            job = rng.randrange(100), rng.choices(range(100), k=rng.randint(2, 19))
            run(serial, *job)
            engine.push_async(
                lambda done, job=job, cells=cells: (run(cells, *job), done()),
                reads=[variables[n] for n in job[1]],
                writes=[variables[job[0]]],
            )
        engine.wait_for_all()
        assert cells == serial


def test_e3_readers_overlap_and_writers_do_not(engine):
    var, log = engine.new_variable("fresh"), []
    assert engine.wait_for_var(var) == "fresh"
    readers = [hold(engine, reads=[var]) for _ in range(10)]
    assert engine.wait_for_var(var) == "fresh"  # It waits for writes only.
    for n in range(10):
        engine.push(lambda n=n: log.append(n), writes=[var], prop=FnProperty.COPY_FROM_GPU)
    engine.push(lambda: log.append("read"), reads=[var])
    for reader in readers:
        for wait in (
            engine.wait_for_all,
            lambda timeout: engine.wait_for_var(var, timeout=timeout),
        ):
            with pytest.raises(TimeoutError):
                wait(timeout=0.001)
        assert not log
        reader()
    engine.wait_for_all()
    assert log == [*range(10), "read"]


def test_e4_versions(engine):
    var = engine.new_variable()
    for uses, version in (
        ({}, 0),
        ({"reads": [var]}, 0),
        ({"reads": var, "writes": [var, var]}, 10),
    ):
        for _ in range(10):
            engine.push(nothing, **uses)
        engine.wait_for_all()
        assert var.version == version


def test_operators_and_deletion_follow_earlier_users(engine):
    var, log = engine.new_variable(0), []
    op = engine.new_operator(lambda: log.append(var.value), writes=[var], name="log")
    release = hold(engine, writes=[var])
    for _ in range(3):
        engine.push(op, place="cpu", priority=1)
    with pytest.raises(EngineError, match="own reads"):
        engine.push(op, reads=[var])
    engine.delete_operator(op)
    engine.delete_variable(var, lambda: log.append("deleted"))
    release()
    engine.wait_for_all()
    assert (log, var.value) == ([0, 0, 0, "deleted"], None)
    for use in (
        lambda: engine.push(op),
        lambda: engine.delete_operator(op),
        lambda: engine.push(nothing, reads=[var]),
        lambda: engine.new_operator(nothing, writes=[var]),
        lambda: engine.compute(abs, var),
        lambda: engine.wait_for_var(var),
        lambda: engine.reset(var),
        lambda: engine.delete_variable(var),
    ):
        with pytest.raises(EngineError, match="has been deleted"):
            use()


def test_bad_input_raises_at_the_push(engine):
    stranger = create_engine("naive")
    var, foreign = engine.new_variable(), stranger.new_variable()
    for error, message, call in (
        (
            EngineError,
            "another engine",
            lambda: engine.push(nothing, reads=[foreign], writes=[var]),
        ),
        (EngineError, "another engine", lambda: engine.compute(abs, [foreign], out=var)),
        (EngineError, "another engine", lambda: engine.push(stranger.new_operator(nothing))),
        (jplace.PlaceError, "gpu:99", lambda: engine.push(nothing, writes=[var], place="gpu:99")),
        (jplace.TransferError, "wrap", lambda: engine.compute(abs, np.array(2**40), out=var)),
        (TypeError, "not callable", lambda: engine.push(None, writes=[var])),
        (TypeError, "not callable", lambda: engine.delete_variable(var, 3)),
        (TypeError, "no Var", lambda: engine.push(nothing, writes=["var"])),
        (TypeError, "Expected vars", lambda: engine.push(nothing, reads=[np.ones(2)])),
        (TypeError, "no Operator", lambda: engine.delete_operator(nothing)),
        (TypeError, "FnProperty", lambda: engine.push(nothing, prop="normal")),
        (TypeError, "priority", lambda: engine.push(nothing, priority="high")),
        (TypeError, "timeout", lambda: engine.wait_for_all(timeout="1s")),
    ):
        with pytest.raises(error, match=message):
            call()
    engine.close()
    assert var.version == 0
    for call in (
        lambda: engine.push(nothing),
        engine.new_variable,
        lambda: engine.compute(nothing),
    ):
        with pytest.raises(EngineError, match="closed"):
            call()


def test_on_complete_completes_once(engine, threads):
    var = engine.new_variable()
    done = hold(engine, writes=[var])
    with pytest.raises(TypeError, match="exception"):
        done("result")
    threads.submit(done).result()
    with pytest.raises(EngineError, match="twice"):
        done(ValueError())
    engine.wait_for_all()
    assert var.version == 1


def test_operations_have_their_place_and_the_pushers_settings(engine, gpu, other):
    seen = {}

    def look(name):
        return lambda: seen.update({name: (jplace.place_of(jnp.ones(1)), jnp.ones(1).dtype)})

    with jax.enable_x64(True):
        engine.push(look("x64"), place=other)
    with jplace.place_guard(other):
        engine.push(look("guard"))
    engine.push(look("pinned"), place="gpu_pinned")
    engine.wait_for_all()
    assert seen == {
        "x64": (other, np.float64),
        "guard": (other, np.float32),
        "pinned": (gpu, np.float32),
    }
    assert jplace.current_place() == gpu


def test_an_operation_ends_when_its_arrays_are_ready(engine):
    results = []
    engine.push(lambda: results.append(slow(jnp.ones(2))) or results)
    engine.wait_for_all()
    assert results[0].is_ready()


def test_operations_may_push_but_not_wait(kind):
    with create_engine(kind, max_pending=1) as engine:
        var = engine.new_variable(0)

        def count():
            var.value += 1
            if var.value < 3000:
                engine.push(count, writes=[var])

        engine.push(count, writes=[var])
        for wait in (engine.wait_for_all, engine.close, lambda: engine.wait_for_var(var)):
            engine.push(wait)
            with pytest.raises(EngineError, match="cannot wait"):
                engine.wait_for_all()
    assert var.value == 3000


def test_threads_that_push_in_opposite_orders(engine, threads):
    variables = [engine.new_variable(0) for _ in range(4)]

    def add():
        for var in variables:
            var.value += 1

    def pusher(n):
        for _ in range(500):
            engine.push(add, writes=variables[:: 1 if n % 2 else -1])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        list(threads.map(pusher, range(6)))
        engine.wait_for_all(timeout=TIMEOUT)
    finally:
        sys.setswitchinterval(interval)
    assert [var.value for var in variables] == [3000] * 4


def test_a_wait_returns_the_value_of_its_own_moment(engine, threads):
    var = engine.new_variable(0)
    release = hold(engine, writes=[var])
    engine.compute(lambda: 1, out=var)
    waiter = threads.submit(engine.wait_for_var, var)
    while not engine._scheduler.lock.sleepers:
        assert not waiter.done()
    engine.compute(lambda: 2, out=var)
    release()
    assert (waiter.result(TIMEOUT), engine.wait_for_var(var)) == (1, 2)


@pytest.mark.parametrize(
    ("kind", "workers"), [("naive", {}), ("pooled", {"workers": 1}), ("per_device", {})]
)
def test_priority_then_push_order(kind, workers):
    with create_engine(kind, **workers) as engine:
        var, log = engine.new_variable(), []

        def push_all():  # From the lane's one worker, so that none can start early.
            for name, priority in zip("abcde", (0, 5, 0, -1, 5), strict=True):
                engine.push(lambda name=name: log.append(name), place="cpu", priority=priority)
            engine.push(lambda: log.append("w"), writes=[var], place="cpu", priority=-9)
            engine.push(lambda: log.append("r"), reads=[var], place="cpu", priority=9)

        engine.push(push_all, place="cpu")
    assert "".join(log) == "beacdwr"


def test_devices_copies_and_prioritized_work_run_at_once(gpu, other):
    barrier = threading.Barrier(4, timeout=TIMEOUT)
    with create_engine("per_device", gpu_workers=1, copy_workers=1) as engine:
        engine.push(barrier.wait, place=gpu)
        engine.push(barrier.wait, place=other)
        engine.push(barrier.wait, place=gpu, prop=FnProperty.COPY_TO_GPU)
        engine.push(barrier.wait, place=gpu, prop=FnProperty.GPU_PRIORITIZED)
    assert not barrier.broken


def test_the_per_device_engine_keeps_to_the_pools_devices():
    jplace.DeviceContextPool.init(["cpu:1"])
    with create_engine("per_device") as engine:
        with pytest.raises(jplace.PlaceError, match="gpu:0 is not in"):
            engine.push(nothing)
        engine.reset(var := engine.new_variable(), 1)
        assert engine.wait_for_var(engine.compute(abs, var, place="cpu:1")) == 1


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_push_waits_for_room(kind, threads):
    with create_engine(kind, max_pending=3) as engine:
        var = engine.new_variable()
        for fn in (gate := Gate(), nothing, nothing):
            engine.push(fn, writes=[var])
        fourth = threads.submit(engine.push, nothing)
        with pytest.raises(TimeoutError):
            fourth.result(0.05)
        gate.open()
        fourth.result(TIMEOUT)


def test_a_push_never_waits_for_an_on_complete(kind):
    with create_engine(kind, max_pending=2) as engine:
        var = engine.new_variable()
        release = hold(engine, writes=[var])
        for _ in range(5000):  # Deep enough to overflow the stack, if anything recursed.
            engine.push(nothing, writes=[var])
        release()
    assert var.version == 5001


def test_a_timeout_says_what_waits_on_what(threaded):
    a, b = threaded.new_variable(name="a"), threaded.new_variable(name="b")
    threaded.push(gate := Gate(), writes=[a], name="load")
    gate.wait_until_entered()
    release = hold(threaded, name="download", place="cpu")
    for _ in range(20):
        threaded.push(nothing, reads=[a], writes=[b], name="train")
    with pytest.raises(TimeoutError) as caught:
        threaded.wait_for_var(b, timeout=0.05)
    gate.open()
    release()
    for text in (
        "'load' is running",
        "'download' has not called",
        "'train' waits for 'load' (on a)",
        "8 more",
    ):
        assert text in str(caught.value)


@pytest.mark.parametrize("use", ["reads", "writes"])
def test_memory_stays_flat(engine, kind, use):
    uses = {use: [engine.new_variable()]}
    pushes = 4000 if kind == "naive" else 20_000  # It is slow, and has no queue to add noise.

    def allocated_after(count):
        for _ in range(count):
            engine.push(nothing, **uses)
        engine.wait_for_all()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = allocated_after(2000)
        assert allocated_after(pushes) - before < pushes * 8  # Less than a pointer each.
    finally:
        tracemalloc.stop()


def test_a_worker_lets_go_before_it_reports(engine):
    var, array = engine.new_variable(), jnp.ones(4)
    watched = weakref.ref(array)
    engine.push(lambda array=array: array, writes=[var])
    del array
    engine.wait_for_var(var)
    assert watched() is None


def test_an_abandoned_engine_stops_and_prints_its_errors(capsys):
    engine, ran = create_engine("pooled", workers=1), queue.SimpleQueue()
    engine.push(lambda: 1 / 0)
    engine.push(lambda: ran.put(threading.current_thread()))
    del engine
    worker = ran.get(timeout=TIMEOUT)
    for _ in range(TIMEOUT * 10):
        gc.collect()
        worker.join(0.1)
        if not worker.is_alive():
            break
    assert not worker.is_alive()
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_trace(kind, gpu, other, tmp_path):
    path, name = tmp_path / "trace.json", 'say "hi" </script>'
    with create_engine(kind) as engine:
        with pytest.raises(OSError), engine.trace(tmp_path / "missing" / "trace.json"):
            pytest.fail("The block must not run.")
        engine.push(nothing, name="before")
        with engine.trace(path):
            made = engine.compute(lambda: jnp.ones(2), place=gpu, name=name)
            failed = engine.compute(lambda x: 1 / 0, made, place=other, name="fail")
            engine.push(nothing, reads=[failed])
        pytest.raises(ZeroDivisionError, engine.wait_for_all)
    events = json.loads(path.read_text())["traceEvents"]
    rows = {e["tid"]: e["args"]["name"] for e in events if e["ph"] == "M"}
    slices = [e for e in events if e["ph"] == "X"]
    assert [(e["name"], e["args"]["status"]) for e in slices] == [
        (name, "done"),
        (f"move {made.name} to {other}", "done"),
        ("fail", "failed"),
        ("nothing", "skipped"),
    ]
    assert slices[0]["ts"] + slices[0]["dur"] <= slices[1]["ts"]
    row = {"naive": "caller", "pooled": "copy", "per_device": f"{other} copy"}[kind]
    assert rows[slices[1]["tid"]].startswith(row)


def test_a_finalizer_may_call_the_engine(kind):
    class Handle:
        def __call__(self):
            pass

        def __del__(self):
            engine.push(nothing, writes=[var])
            engine.delete_variable(engine.new_variable())

    engine = create_engine(kind, max_pending=1)
    var = engine.new_variable()
    for _ in range(50):
        engine.push(Handle(), writes=[var])
    engine.close()
    assert var.version == 100
