import random
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
from jplace import FnProperty
from jplace.testing import assert_no_leak, assert_on
from tests.support import KIB, MIB, TIMEOUT, floats, hold, room_for


def test_values_move_to_where_they_are_used(engine, gpu, other):
    def where(*args):
        return jplace.place_of(args), args

    x = engine.compute(jnp.ones, 2, place=gpu)
    nested = {"var": x, "array": jplace.put(np.ones(2), "gpu_pinned"), "n": 3}
    place, args = engine.wait_for_var(
        engine.compute(where, x, nested, np.ones(2), "text", place=other)
    )
    assert (place, args[1]["n"], args[3]) == (other, 3, "text")
    assert_on(x.value, gpu)
    stray = engine.compute(lambda: np.ones(2), place=other)
    assert engine.wait_for_var(engine.compute(where, stray, place=other))[0] == other


def test_numpy_buffers_may_be_reused_at_once(engine):
    first, buffer = engine.new_variable(0), np.zeros(4, np.float32)
    release = hold(engine, writes=[first])
    results = []
    for n in range(3):
        buffer[:] = n
        results.append(
            engine.compute(lambda z, a, b: z + a + b, first, engine.new_variable(buffer), buffer)
        )
    buffer[:] = 99
    release()
    assert [engine.wait_for_var(var)[0] for var in results] == [0, 2, 4]


def test_a_value_moves_once_per_version_and_place(engine, gpu, other, transfers):
    var, moves = engine.new_variable(jplace.put(floats(KIB), gpu)), []
    transfers.before = lambda: moves.append(1)
    for version in (1, 2):
        sums = [engine.compute(jnp.mean, var, place=place) for place in (other, gpu) * 3]
        assert [engine.wait_for_var(each) for each in sums] == [version] * 6
        assert len(moves) == version
        engine.compute(lambda x: x + 1, var, place=gpu, out=var)
    engine.compute(jnp.mean, var, place=other)
    engine.wait_for_all()
    var.value = floats(KIB, 7)
    assert engine.wait_for_var(engine.compute(jnp.mean, var, place=other)) == 7


def test_a_move_runs_beside_a_computation(gpu, other, transfers):
    barrier, x = threading.Barrier(2, timeout=TIMEOUT), jplace.put(floats(KIB), gpu)
    transfers.before = barrier.wait
    with jplace.create_engine("per_device", gpu_workers=1) as engine:
        engine.push(barrier.wait, place=other)
        assert engine.wait_for_var(engine.compute(jnp.mean, x, place=other)) == 1


def test_outs_value_may_be_donated(engine, gpu, other):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    var, seen = engine.new_variable(floats(KIB, 0)), []
    for n in range(20):
        seen += [engine.compute(jnp.mean, var, place=place) for place in (gpu, other)]
        assert engine.compute(step, var, place=(gpu, other, other)[n % 3], out=var) is var
    assert [engine.wait_for_var(each) for each in seen] == [n // 2 for n in range(40)]


def test_a_long_chain_holds_only_what_is_reachable(engine, gpu, other):
    watched, most = [], []

    def step(x):
        watched.append(weakref.ref(x))
        most.append(sum(ref() is not None for ref in watched))
        return x + 1

    with assert_no_leak(gpu), assert_no_leak(other):
        var = engine.new_variable(floats(KIB, 0))
        for n in range(200):
            var = engine.compute(step, var, place=(gpu, other)[n % 2])
        assert engine.wait_for_var(var)[0] == 200
        del var
    assert max(most) <= 3


def test_a_failed_move_fails_the_call_and_spares_the_source(engine, other):
    var = engine.new_variable(floats(MIB))
    with room_for(other, KIB), pytest.raises(jplace.OutOfMemoryError):
        engine.wait_for_var(engine.compute(jnp.mean, var, place=other))
    assert engine.wait_for_var(engine.compute(jnp.mean, var, place=other)) == 1


class Model:
    """The design's rules, run one after another."""

    def __init__(self, count):
        self.values, self.versions, self.marks = [1] * count, [0] * count, [None] * count
        self.errors = []

    def run(self, step, reads, writes, fails, always=False):
        marks = [self.marks[n] for n in reads + writes if self.marks[n] is not None]
        mark = min(marks, default=None)
        if mark is None or always:
            if fails:
                self.errors.append(mark := step)
            else:
                total = (step + sum(self.values[n] for n in reads)) % 1009
                for n in writes:
                    self.values[n] = total
        for n in set(writes):
            self.versions[n] += 1
            self.marks[n] = mark if self.marks[n] is None else self.marks[n]

    def reset(self, n, value):
        self.values[n], self.marks[n] = value, None
        self.versions[n] += 1


def push_random_step(engine, variables, model, step, rng, places, threads):
    reads = rng.choices(range(len(variables)), k=rng.randint(0, 3))
    writes = rng.choices(range(len(variables)), k=rng.randint(0, 2))
    fails, style = rng.random() < 0.04, rng.choice(["push", "async", "compute", "compute", "reset"])
    options = {"place": rng.choice(places), "priority": rng.randint(-2, 2)}

    def total(*values):
        if fails:
            raise ValueError(step)
        return jnp.asarray((step + sum(map(int, values))) % 1009)

    def body():
        result = total(*(variables[n].value for n in reads))
        for n in writes:
            variables[n].value = result

    if style == "reset":
        n = rng.randrange(len(variables))
        model.reset(n, step)
        engine.reset(variables[n], np.int32(step))
    elif style == "compute":
        out = rng.randrange(len(variables))
        model.run(step, reads, [out], fails)
        engine.compute(total, *(variables[n] for n in reads), out=variables[out], **options)
    else:
        prop = rng.choice(list(FnProperty))
        model.run(step, reads, writes, fails, always=prop is FnProperty.NO_SKIP)
        options |= {
            "reads": [variables[n] for n in reads],
            "writes": [variables[n] for n in writes],
        }
        if style == "push":
            engine.push(body, prop=prop, **options)
        else:
            engine.push_async(
                lambda done: threads.submit(body).add_done_callback(lambda f: done(f.exception())),
                prop=prop,
                **options,
            )


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_agree_with_a_serial_model(kind, seed, gpu, other, threads):
    rng, model, raised = random.Random(seed), Model(8), set()
    with jplace.create_engine(kind, max_pending=rng.choice([2, 16, None])) as engine:
        variables = [engine.new_variable(np.int32(1)) for _ in model.values]
        for step in range(300):
            push_random_step(engine, variables, model, step, rng, [gpu, other, "cpu"], threads)
            if rng.random() < 0.05:
                n = rng.randrange(len(variables))
                try:
                    assert (engine.wait_for_var(variables[n]), None) == (
                        model.values[n],
                        model.marks[n],
                    )
                except ValueError as error:
                    assert error.args[0] == model.marks[n]
                    raised.add(error.args[0])
        unseen = []
        try:
            engine.wait_for_all()
        except* ValueError as group:
            unseen = [error.args[0] for error in group.exceptions]
    assert unseen == [step for step in model.errors if step not in raised]
    assert [int(var.value) for var in variables] == model.values
    assert [var.version for var in variables] == model.versions


def test_a_moved_copy_is_not_reused_under_another_x64_setting(engine):
    var = engine.new_variable(np.array([1 + 2**-40]))
    engine.compute(abs, var)
    with jax.enable_x64(True):
        assert engine.wait_for_var(engine.compute(lambda x: x - 1, var)).item() == 2**-40


def test_donating_a_result_spares_the_copy_that_it_came_from(engine, other):
    x = engine.new_variable(floats(KIB))
    y = engine.compute(lambda a: a, x, place=other)
    engine.compute(jax.jit(lambda a: a + 1, donate_argnums=0), y, place=other, out=y)
    assert engine.wait_for_var(engine.compute(lambda a, b: a + b, x, y, place=other))[0] == 3


def test_one_failed_move_is_one_error(engine, other):
    var = engine.new_variable(floats(MIB))
    with room_for(other, KIB), pytest.raises(jplace.OutOfMemoryError):
        for _ in range(3):
            engine.compute(jnp.mean, var, place=other)
        engine.wait_for_all()


@pytest.mark.parametrize("count", [1000, 1 << 18])
def test_a_mapped_file_is_copied_like_any_host_data(engine, tmp_path, count):
    np.save(path := tmp_path / "checkpoint.npy", np.ones(count))
    made, reset = engine.new_variable(np.load(path, mmap_mode="r")), engine.new_variable()
    engine.reset(reset, {"w": np.load(path, mmap_mode="r")[1:]})
    np.save(path, np.full(count, 5.0))
    for value in (engine.wait_for_var(made), engine.wait_for_var(reset)["w"]):
        assert (value.dtype, value.max(), value.flags.writeable) == (np.float64, 1, True)
