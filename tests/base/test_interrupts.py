"""A KeyboardInterrupt at any point of any call leaves no lock held and no count adrift."""

import contextlib
import gc
import itertools
import os
import random
import sys
import threading

import jax
import numpy as np
import pytest

import jplace
from jplace.testing import assert_on
from tests.conftest import GPU_CLIENT
from tests.processes import UNTRACED, run
from tests.support import KIB, MIB, ROOT, TIMEOUT, floats, library, room_for
from tools.interrupted_calls import SUBJECTS

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

PACKAGE = (str(ROOT / "jplace"),)
# And the Python code whose state jplace relies on: locks, futures, blocks and JAX's options.
PLUMBING = (
    *PACKAGE,
    threading.__file__,
    contextlib.__file__,
    sys.modules["concurrent.futures._base"].__file__,
    sys.modules[type(jax.enable_x64).__module__].__file__,
)
# A seeded share of a longer call's points.
MOST_POINTS = int(os.environ.get("INTERRUPT_POINTS", 60 if GPU_CLIENT else 700))


class Interrupter:
    """Raises at chosen places among those where Python would look for signals."""

    def __init__(self, *points, files=PLUMBING):
        self.points, self.files, self.seen = set(points), files, 0

    def __call__(self, call):
        """Gives the error, which a notebook would keep too, or None if there was none."""
        try:
            sys.setprofile(self._profile)
            call()
        except KeyboardInterrupt as error:
            return error
        finally:
            sys.setprofile(None)
        return None

    def _profile(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(self.files):
            self.seen += 1
            if self.seen - 1 in self.points:
                raise KeyboardInterrupt  # Which also ends the profiling.


def some_points(call, most=MOST_POINTS, files=PLUMBING):
    (counter := Interrupter(files=files))(call)
    assert counter.seen > 5
    return sorted(random.Random(0).sample(range(counter.seen), min(most, counter.seen)))


@pytest.mark.parametrize("name", SUBJECTS)
def test_everything_works_after_an_interrupt(name, threads):
    settings = jax.config.values
    with contextlib.ExitStack() as stack:
        subject = SUBJECTS[name](stack)
        subject.check()
        for point in some_points(subject.call):
            error = Interrupter(point)(subject.call)
            assert jax.config.values == settings, point
            assert not (fault := threads.submit(subject.check).exception(TIMEOUT)), (point, fault)
            del error


@pytest.mark.gpu
def test_no_interrupt_can_come_inside_pynvml():
    (counter := Interrupter(files=(sys.modules["pynvml"].__file__,)))(jplace.memory_report)
    assert counter.seen == 0 and jplace.memory_usage("gpu:0").total


def test_a_second_interrupt_may_cut_the_repair_short(threads, monkeypatch):
    def once(repair):
        def cut_short(self):
            if cuts:
                raise cuts.pop()
            repair(self)

        return cut_short

    cuts = []
    for cls in jplace._base.lifetime.monitor.Repairable.__subclasses__():
        monkeypatch.setattr(cls, "_repair", once(cls._repair))
    for name in ("compute", "stream", "update"):
        with contextlib.ExitStack() as stack:
            subject, count = SUBJECTS[name](stack), 0
            subject.check()
            files = tuple(str(ROOT / "jplace" / part) for part in ("_executors/engine", "_weights"))
            for point in some_points(subject.call, MOST_POINTS // 2, files):
                cuts[:] = [KeyboardInterrupt]
                Interrupter(point, files=files)(subject.call)
                count, cuts[:] = count + (not cuts), []
                threads.submit(subject.check).result(TIMEOUT)
            assert count, name


def test_on_complete_ends_its_operation_or_may_be_called_again(engine):
    var, callbacks = engine.new_variable(0), []

    def step():
        engine.push_async(callbacks.append, writes=[var])
        engine.push(lambda: setattr(var, "value", var.value + 1), writes=[var])
        while not callbacks:
            with contextlib.suppress(TimeoutError):
                engine.wait_for_all(timeout=0.001)
        return callbacks.pop()

    files = (str(ROOT / "jplace" / "_executors/engine" / "scheduler.py"),)
    for point in some_points(step(), files=files):
        before = engine.wait_for_var(var, timeout=TIMEOUT), var.version
        Interrupter(point, files=files)(on_complete := step())
        with contextlib.suppress(jplace.EngineError):
            on_complete()
        assert engine.wait_for_var(var, timeout=TIMEOUT) == before[0] + 1
        assert var.version == before[1] + 2


def test_an_update_is_whole_or_absent_and_keeps_its_pinned_share(gpu):
    with jplace.OffloadStore(gpu, "4KiB", host_budget="2KiB") as store:
        values = {"a": floats(KIB), "b": floats(KIB)}
        store.update(values)
        store.clear()
        for point in some_points(lambda: store.update(values)):
            store.clear()
            Interrupter(point)(lambda: store.update(values))
            assert (len(store), store.stats().host_bytes) in ((0, 0), (2, 2 * KIB))
            store.clear()
            store.update(values)
            assert_on(dict(store), "gpu_pinned")


def test_a_replaced_entrys_copy_leaves_the_device(gpu):
    files = (str(ROOT / "jplace" / "_weights"),)
    with jplace.OffloadStore(gpu, "4KiB") as store:
        store["a"] = floats(KIB)
        for point in some_points(store.clear, files=files):
            store["a"] = floats(KIB)
            list(store.stream())
            jplace.synchronize(gpu)
            Interrupter(point, files=files)(store.clear)
            assert store.stats().resident_bytes == len(store) * KIB, point


def test_a_move_that_was_not_queued_is_not_counted_on(engine, other):
    def move():
        return engine.compute(lambda x: x, var, place=other)

    files = tuple(
        str(ROOT / "jplace" / "_executors/engine" / name) for name in ("engine.py", "computing.py")
    )
    var = engine.new_variable(floats(KIB))
    for point in some_points(move, files=files):
        var = engine.new_variable(floats(KIB, point))
        Interrupter(point, files=files)(move)
        assert engine.wait_for_var(move(), timeout=TIMEOUT)[0] == point


def test_an_option_that_jax_had_half_set_is_put_back(other, monkeypatch):
    def half_enter(context):  # No profiler sees JAX's own calls into C return.
        context.state.swap_local(context.new_val)
        raise KeyboardInterrupt

    before = jplace.current_place()
    with monkeypatch.context() as patch:
        patch.setattr(type(jax.default_device(None)), "__enter__", half_enter)
        pytest.raises(KeyboardInterrupt, jplace.place_guard(other).__enter__)
    assert jplace.current_place() == before


def test_a_block_ends_through_several_interrupts_in_a_row(gpu, monkeypatch):
    def cut_short(account, key):
        if cuts:
            raise cuts.pop()
        end_limit(account, key)

    cuts, end_limit = [KeyboardInterrupt] * 3, jplace._memory.ledger.Account.end_limit
    monkeypatch.setattr(jplace._memory.ledger.Account, "end_limit", cut_short)
    with pytest.raises(KeyboardInterrupt) as kept, jplace.memory_limit(gpu, 1):
        pass
    assert kept and jplace.memory_stats(gpu).limit_bytes != 1


def test_blocks_give_back_the_threads_state(other):
    pool, mine = jplace.DeviceContextPool.instance(), jplace.DeviceContext(other)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")

    def blocks():
        with pool.override({other: mine}), jplace.place_guard(other), jplace.explain_oom():
            jplace.memory_report(other)  # Which leaves the mesh for a moment.

    with jax.set_mesh(mesh):
        before = jax.config.values, pool.get(other), mesh
        blocks()
        for point in some_points(blocks, 3 * MOST_POINTS):
            error = Interrupter(point)(blocks)
            assert (jax.config.values, pool.get(other), jax.sharding.get_mesh()) == before, point
            del error


def test_threads_that_share_a_block_each_end_their_own(other, threads):
    guard, entered, left = jplace.place_guard(other), threading.Event(), threading.Event()
    usual = jplace.current_place()

    def second():
        with guard:
            entered.set()
            assert left.wait(TIMEOUT)
            inside = jplace.current_place()
        return inside, jplace.current_place()

    with guard:
        seen = threads.submit(second)
        assert entered.wait(TIMEOUT)
    after = jplace.current_place()
    left.set()
    assert (after, *seen.result(TIMEOUT)) == (usual, other, usual)


def test_an_offloaded_step_updates_a_module_whole_or_not_at_all(gpu):
    nnx = library("flax.nnx")

    class Pair(nnx.Module):
        def __init__(self):
            self.first, self.second = (nnx.Param(np.zeros(4, np.float32)) for _ in range(2))

    def step(pair):
        pair.first[...] += 1
        pair.second[...] += 1

    pair, files = Pair(), (*PLUMBING, nnx.__path__[0])
    with jplace.offload(step, gpu, budget="1MiB") as offloaded:
        offloaded(pair), offloaded(pair)
        for point in some_points(lambda: offloaded(pair), files=files):
            error = Interrupter(point, files=files)(lambda: offloaded(pair))
            count = float(pair.first[...][0])
            offloaded(pair)
            assert pair.first[...][0] == pair.second[...][0] == count + 1, point
            del error


CALLS = {
    "small": lambda tree, _: jplace.put(tree[0], "gpu:0"),
    "tree": lambda tree, _: jplace.copy(tree, "gpu:0"),
    "pinned": lambda tree, _: jplace.put(tree, "gpu_pinned"),
    "between backends": lambda _, placed: jplace.copy(placed, "cpu:1"),
    "download": lambda _, placed: jplace.to_numpy(placed, copy=True),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_interrupt_at_each_point_of_a_transfer(call, threads):
    tree = [floats(KIB), floats(256 * KIB), np.ones(64 * KIB)]
    placed, settings = jplace.copy(tree, "gpu:0"), jax.config.values
    call(tree, placed)
    with contextlib.ExitStack() as limits:
        for place in ("gpu:0", "gpu_pinned", "cpu:1"):
            limits.enter_context(room_for(place, 2 * MIB))
        for point in itertools.count():
            interrupter = Interrupter(point, files=PACKAGE)
            if (error := interrupter(lambda: call(tree, placed))) is None:
                assert interrupter.seen <= point, "The interrupt was swallowed."
                break
            assert not jplace._memory.reservations._open, point
            threads.submit(call, tree, placed).result(TIMEOUT)  # No lock is held.
            assert jax.config.values == settings, point
            del error
    assert point > 20
    placed.clear()
    gc.collect()
    for place in ("gpu:0", "gpu_pinned", "cpu:1"):
        jplace.synchronize(place)
        with room_for(place, MIB):
            jplace.copy(floats(MIB), place)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--signals=150", marks=pytest.mark.slow),
        pytest.param("--signals=40 --gpu", marks=pytest.mark.gpu),
    ],
)
def test_real_signals(flags):
    done = run("-m", "tools.interrupts", *flags.split(), **UNTRACED)
    assert done.stdout.count("works") == len(SUBJECTS)
