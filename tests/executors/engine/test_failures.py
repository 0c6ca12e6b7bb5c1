"""The failure rule, on all three engines. X1 to X6 are ports of MXNet's tests."""

import traceback
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jplace import EngineError, FnProperty, create_engine
from tests.support import KINDS, TIMEOUT, Gate, failing_late, hold, notes


def sample(scale):
    return np.random.default_rng(0).normal(0, scale, (2, 2))


def failed(engine):
    return engine.compute(sample, -1)


def raises():
    return pytest.raises(ValueError, match="scale < 0")


def test_x1_x5_an_error_waits_for_a_read_of_any_dependant(engine):
    product = engine.compute(jnp.dot, engine.compute(sample, 1), failed(engine))
    with raises() as caught:
        engine.wait_for_var(engine.compute(jnp.sum, product))
    assert "'sample'" in notes(caught.value)
    engine.compute(jnp.sum, failed(engine))
    with raises():
        engine.wait_for_all()


@pytest.mark.parametrize("backward", [False, True])
def test_x2_x6_wait_for_all_raises_once(engine, backward):
    noise, x = failed(engine), engine.new_variable(np.ones((2, 2)))
    engine.compute(jnp.vdot, x, noise)
    if backward:
        engine.compute(jax.grad(jnp.vdot), x, noise)
    with raises():
        engine.wait_for_all()
    engine.wait_for_all()


def test_x3_successive_failures_are_each_raised(engine):
    errors = []
    for wait in [engine.wait_for_var] * 2 + [lambda _: engine.wait_for_all()] * 2:
        with raises() as caught:
            wait(failed(engine))
        errors.append(caught.value)
    assert len(set(errors)) == 4


def test_x4_every_view_raises_the_same_error_until_reset(engine):
    """MXNet lets the second read return garbage; here the mark stays."""
    source = failed(engine)
    views = [engine.compute(lambda x, n=n: x[n], source) for n in range(2)]
    seen = set()
    for var in views * 2:
        with raises() as caught:
            engine.wait_for_var(var)
        seen.add((caught.value, len(traceback.extract_tb(caught.value.__traceback__))))
    assert len(seen) == 1
    engine.compute(lambda: 1, out=source)  # Overwriting does not heal.
    with raises():
        engine.wait_for_var(source)
    engine.reset(source, np.array([3, 4]))
    assert engine.wait_for_var(engine.compute(jnp.sum, source)) == 7
    assert source.version == 3


def test_several_errors_come_as_a_group_and_none_is_lost(engine):
    read = engine.new_variable("unharmed")
    engine.push(lambda: 1 / 0, reads=[read])
    engine.push_async(lambda done: done(KeyError()))
    engine.push_async(lambda done: [][0])
    engine.push_async(lambda done: (done(), int("x")), writes=[read])
    with pytest.raises(ExceptionGroup) as caught:
        engine.wait_for_all()
    assert list(map(type, caught.value.exceptions)) == [
        ZeroDivisionError,
        KeyError,
        IndexError,
        ValueError,
    ]
    assert (engine.wait_for_var(read), read.version) == ("unharmed", 1)


def test_no_skip_operations_and_deleters_run_and_leave_the_mark(engine):
    var, log = failed(engine), []
    engine.push_async(lambda done: log.append("skipped"), reads=[var])
    engine.push(lambda: log.append("cleanup"), writes=[var], prop=FnProperty.NO_SKIP)
    with raises():
        engine.wait_for_var(var)
    engine.delete_variable(var, lambda: log.append("deleter"))
    engine.wait_for_all()
    assert log == ["cleanup", "deleter"]


def test_xlas_late_errors_are_the_operations_own(engine):
    var = engine.new_variable()
    engine.push(lambda: failing_late(jnp.ones(2)), writes=[var])
    with pytest.raises(Exception, match="late failure"):
        engine.wait_for_var(var)


def test_a_failure_passes_down_a_deep_chain(engine):
    var = engine.new_variable(0)
    fail = hold(engine, writes=[var])
    for _ in range(3000):
        var = engine.compute(abs, var, place="cpu")
    fail(KeyError())
    with pytest.raises(KeyError):
        engine.wait_for_var(var)


def test_an_error_holds_no_device_memory(engine):
    def job(x):
        local = x + 1
        watched.extend(map(weakref.ref, (x, local)))
        raise KeyError

    watched = []
    var = engine.compute(job, np.ones(4))
    with pytest.raises(KeyError) as caught:
        engine.wait_for_var(var)
    assert [ref() for ref in watched] == [None, None]
    assert caught.traceback[-1].name == "job"


def test_leaving_the_block_raises_what_nobody_has_seen(kind):
    with raises(), create_engine(kind) as engine:
        failed(engine)
    with pytest.raises(EngineError, match="closed"):
        engine.push(print)


def test_a_block_that_raises_drops_unstarted_work(kind, threads):
    log = []
    with pytest.raises(KeyError) as caught, create_engine(kind) as engine:
        var, after_failure = engine.new_variable(), failed(engine)
        release = hold(engine, reads=[after_failure], writes=[var], prop=FnProperty.NO_SKIP)
        engine.push(lambda: log.append("ran"), writes=[var])
        waiter = threads.submit(engine.wait_for_var, var)
        raise KeyError
    release()
    assert not log
    assert "scale < 0" in notes(caught.value)
    assert "closed by an error" in str(waiter.exception(TIMEOUT))


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_timeout_leaves_the_block_without_waiting_again(kind):
    with pytest.raises(TimeoutError), create_engine(kind) as engine:
        engine.push(gate := Gate())
        gate.wait_until_entered()
        engine.wait_for_all(timeout=0)
    gate.open()


def test_an_error_that_takes_no_note(engine):
    class FrozenError(Exception):
        def add_note(self, note):
            raise AttributeError

    engine.push_async(lambda done: done(FrozenError()))
    with pytest.raises(FrozenError):
        engine.wait_for_all(timeout=TIMEOUT)
