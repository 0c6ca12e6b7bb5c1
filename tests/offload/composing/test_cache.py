"""Several functions and stores on one device."""

import contextlib
import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
from jplace._offload.passes.compiler import Compiler
from jplace._weights.cache import cache_of
from tests.offload.support import assert_close, frozen, layers, live_bytes, mlp, normal
from tests.processes import run
from tests.support import KIB, MIB, TIMEOUT, Gate, floats, in_use, library, notes
from tools.cuda_standin import controls

LAYER = 256 * KIB
X = normal(1, 256)


def model(count):
    return layers(count, 256)


def expected(weights, x=X):
    for w in weights:
        x = np.tanh(x @ np.asarray(w))
    return x


def decode(weights, x):
    return mlp(weights, x) + 0


def room(place, nbytes):
    return jplace.memory_limit(place, in_use(place) + nbytes)


def sent(offloaded, weights):
    """The layers that a call sends."""
    before = offloaded.stats().to_device_bytes
    assert_close(offloaded(weights, X), expected(weights))
    return round((offloaded.stats().to_device_bytes - before) / LAYER)


@pytest.mark.parametrize("given_as", ["numpy", "cpu", "new views", "closure"])
@pytest.mark.device
def test_a_weight_that_two_functions_use_is_there_once_until_both_close(given_as, gpu):
    weights = model(4) if given_as != "cpu" else jplace.put(model(4), "cpu")
    own = [w[...] for w in weights] if given_as == "new views" else weights
    second = (lambda _, x: mlp(weights, x)) if given_as == "closure" else decode
    before = live_bytes(gpu.device)
    with jplace.offload(mlp, budget="4MiB") as a, jplace.offload(second, budget="8MiB") as b:
        assert (sent(a, weights), sent(b, own)) == (4, 0)
        assert live_bytes(gpu.device) - before == 4 * LAYER
        assert a.stats().resident_bytes == b.stats().resident_bytes == 4 * LAYER
        a.close()
        assert sent(b, own) == 0 and live_bytes(gpu.device) - before == 4 * LAYER
    assert live_bytes(gpu.device) == before


def test_functions_that_stream_one_model_hold_what_one_of_them_would(gpu):
    weights, batch, before = model(48), normal(16, 256), live_bytes(gpu.device)
    with jplace.offload(mlp, budget="6MiB") as a, jplace.offload(decode, budget="6MiB") as b:
        a(weights, batch), b(weights, X)
        alone = max(a.stats().resident_bytes, b.stats().resident_bytes)
        assert 2 * MIB < live_bytes(gpu.device) - before <= 1.1 * alone


@pytest.mark.device
def test_a_shared_copy_is_neither_donated_nor_stale():
    weights = jplace.put(model(2), "cpu")
    numpy = model(2)
    with contextlib.ExitStack() as stack:
        a, b = (stack.enter_context(jplace.offload(f, budget="8MiB")) for f in (mlp, decode))
        halve = jplace.offload(lambda w: [x / 2 for x in w], budget="8MiB", donate_argnums=0)
        same = stack.enter_context(jplace.offload(lambda w: w[0][:8], budget="8MiB"))
        assert (sent(a, numpy), sent(a, numpy)) == (2, 0)
        same(numpy).delete()
        assert (sent(b, numpy), sent(a, weights)) == (0, 2)
        values = jplace.to_numpy(weights)
        halved = stack.enter_context(halve)(weights)
        assert_close(a(halved, X), expected([w / 2 for w in values]))
        assert sent(a, numpy) == 0
        numpy[0].flags.writeable = True
        sent(a, numpy)
        numpy[0] *= -1
        numpy[0].flags.writeable = False
        assert (sent(a, numpy), sent(b, numpy)) == (1, 0)


def test_one_array_may_be_narrowed_for_one_function_and_not_for_another():
    w = frozen(np.full((64, 64), 1 + 2**-40))
    with jplace.offload(jnp.max, budget=MIB) as a, jplace.offload(jnp.min, budget=MIB) as b:
        assert a(w) == 1
        with jax.enable_x64(True):
            assert float(b(w)) == float(a(w)) == 1 + 2**-40


@pytest.mark.device
def test_models_with_default_budgets_take_turns_and_each_gets_all_the_room(gpu):
    with room(gpu, 8 * MIB), jplace.offload(mlp) as a, jplace.offload(mlp) as b:
        models = [(a, model(20)), (b, model(20))]
        for offloaded, weights in models * 3:
            assert sent(offloaded, weights) > 0 and sent(offloaded, weights) == 0


def test_models_that_fit_together_stay(gpu):
    with room(gpu, 8 * MIB), jplace.offload(mlp) as a, jplace.offload(mlp) as b:
        models = [(a, model(6)), (b, model(6))]
        assert [sent(*each) for each in models * 2] == [6, 6, 0, 0]


def test_an_explicit_budget_stays_its_functions_own(gpu):
    own, large = model(12), model(32)
    with room(gpu, 8 * MIB), jplace.offload(mlp) as a, jplace.offload(mlp, budget="4MiB") as b:
        sent(a, large)
        first = a.stats().resident_bytes
        assert sent(b, own) == 12
        for _ in range(2):
            assert sent(a, large) > 0 and sent(b, own) == 0
        assert a.stats().resident_bytes < first
        b.close()
        sent(a, large)
        assert a.stats().resident_bytes == first


def test_what_explicit_budgets_keep_is_evicted_sooner_than_refuse_a_call(gpu):
    models, x = (model(12), model(12)), normal(1 << 18)
    with room(gpu, 5 * MIB), contextlib.ExitStack() as stack:
        a, b = (stack.enter_context(jplace.offload(mlp, budget="4MiB")) for _ in range(2))
        for offloaded, weights in [*zip((a, b), models, strict=True)] * 2:
            assert sent(offloaded, weights) > 0
        whole = jplace.offload(lambda x: jax.pure_callback(np.negative, jax.typeof(x), x))
        assert_close(stack.enter_context(whole)(x), -x)


def test_a_default_budget_follows_the_room(gpu):
    weights = model(32)
    with room(gpu, 8 * MIB), jplace.offload(mlp, gpu) as offloaded:
        sent(offloaded, weights)
        before, taken = repr(offloaded), jplace.put(floats(4 * MIB), gpu)  # It evicts.
        sent(offloaded, weights)
        assert repr(offloaded) != before and taken.nbytes


def test_a_transfer_leaves_what_an_explicit_budget_keeps(gpu):
    weights = model(32)
    with room(gpu, 8 * MIB), jplace.offload(mlp, gpu, budget="7MiB") as offloaded:
        sent(offloaded, weights)
        error = pytest.raises(jplace.OutOfMemoryError, jplace.put, floats(6 * MIB), gpu).value
        assert "Offloaded functions keep" in notes(error)


def test_dropping_a_function_frees_its_weights_with_no_collection(gpu, request):
    weights, before = model(4), in_use(gpu)
    request.addfinalizer(gc.enable)
    gc.disable()
    offloaded = jplace.offload(mlp, budget="4MiB")
    assert sent(offloaded, weights) == 4
    del offloaded
    assert in_use(gpu) - before < LAYER


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
@pytest.mark.device
def test_a_failure_in_one_function_leaves_the_other_whole(failure, transfers, gpu):
    weights, before = model(4), live_bytes(gpu.device)

    def fail():
        raise failure

    with jplace.offload(mlp, budget="4MiB") as a, jplace.offload(decode, budget="4MiB") as b:
        sent(a, weights), sent(b, weights)
        transfers.before = fail
        pytest.raises(failure, b, weights, X)
        transfers.before = lambda: None
        assert live_bytes(gpu.device) - before == 4 * LAYER and not b.stats().resident_bytes
        assert (sent(a, weights), sent(b, weights)) == (0, 0)


@pytest.mark.parametrize("stage", ["traces", "compiles"])
def test_a_warm_call_does_not_wait_while_another_thread(stage, threads, monkeypatch):
    gate, weights, traced, compile_ = Gate(), model(2), [], Compiler.compile

    def function(weights, x):
        traced.append(len(x))
        if stage == "traces" and len(x) > 1:
            gate()
        return mlp(weights, x)

    with jplace.offload(function, budget="4MiB") as offloaded:
        threads.submit(sent, offloaded, weights).result(TIMEOUT)  # JAX's options are per thread.
        if stage == "compiles":
            monkeypatch.setattr(Compiler, "compile", lambda *args: (gate(), compile_(*args)))
        cold = [threads.submit(offloaded, weights, batch := normal(3, 256)) for _ in range(2)]
        gate.wait_until_entered()
        assert threads.submit(sent, offloaded, weights).result(TIMEOUT) == 0
        gate.open()
        assert_close(cold[1].result(TIMEOUT), expected(weights, batch))
        assert cold[0].result(TIMEOUT).shape == (3, 256) and traced == [1, 3]


def test_a_call_that_has_waited_for_its_plan_loses_no_update_of_a_module(threads):
    nnx, gate = library("flax.nnx"), Gate()

    class Counter(nnx.Module):
        def __init__(self):
            self.count = nnx.Variable(jnp.zeros(()))

    def function(counter, x):
        if len(x) > 1:
            gate()
        counter.count[...] += x.sum()

    with jplace.offload(function, budget=MIB, donate_argnums=0) as offloaded:
        offloaded(counter := Counter(), np.ones(1, np.float32))
        cold = threads.submit(offloaded, counter, np.ones(10, np.float32))
        gate.wait_until_entered()
        offloaded(counter, np.ones(1, np.float32))
        gate.open()
        cold.result(TIMEOUT)
    assert counter.count[...] == 12


def test_closing_does_not_wait_for_a_compilation_which_then_raises(threads):
    gate = Gate()
    offloaded = jplace.offload(lambda x: (gate(), x + 1)[1], budget=MIB)
    cold = threads.submit(offloaded, X)
    gate.wait_until_entered()
    offloaded.close()
    gate.open()
    assert isinstance(cold.exception(TIMEOUT), jplace.EngineError)


@pytest.mark.parametrize("count", [2, 20], ids=["room for both", "room for one"])
def test_calls_of_two_functions_overlap_only_if_both_fit(
    count, gpu, threads, transfers, monkeypatch
):
    gate, waiting, models = Gate(), threading.Event(), (model(count), model(count))
    wait = (lock := cache_of(gpu).lock).wait
    monkeypatch.setattr(lock, "wait", lambda *args: (waiting.set(), wait(*args)))
    with room(gpu, 8 * MIB), jplace.offload(mlp, gpu) as a, jplace.offload(mlp, gpu) as b:
        sent(b, models[1]), sent(a, models[0])
        transfers.before = gate
        first = threads.submit(sent, a, models[0])
        gate.wait_until_entered()
        transfers.before = lambda: None
        second = threads.submit(sent, b, models[1])
        if count == 2:
            assert second.result(TIMEOUT) == 0 and not waiting.is_set()
        else:
            assert waiting.wait(TIMEOUT) and a.stats().resident_bytes == count * LAYER
        gate.open()
        assert first.result(TIMEOUT) == 0 and (second.result(TIMEOUT) > 0) == (count > 2)


def test_a_call_from_a_callback_does_not_wait_for_the_call_around_it():
    with jplace.offload(jnp.sum, "cpu") as inner:

        def function(x):
            return jax.pure_callback(
                lambda x: np.asarray(inner(np.array(x))), jax.typeof(x[0, 0]), x
            )

        with jplace.offload(function, "cpu") as outer:
            assert_close(outer(X), X.sum())


@pytest.mark.device
def test_a_store_and_a_function_share_a_copy_which_a_lease_may_still_donate(gpu):
    before, weights = live_bytes(gpu.device), model(4)
    with jplace.OffloadStore(gpu, "2MiB") as store, jplace.offload(mlp, budget="4MiB") as offloaded:
        store["w"] = weights
        own = store["w"]
        assert sent(offloaded, own) == 4
        with store.resident("w") as leased:
            assert_close(leased, weights, 0)
            assert store.stats().transferred_bytes == 0
        assert sent(offloaded, own) == 0 and live_bytes(gpu.device) - before == 4 * LAYER
        leased[0].delete()
        assert sent(offloaded, own) > 0
        with store.resident("w") as leased:
            sent(offloaded, own)
            leased[1].delete()
            assert sent(offloaded, own) == 0


def test_a_lease_during_a_call_gets_no_array_that_the_call_uses(gpu, threads, transfers):
    gate = Gate()
    with jplace.OffloadStore(gpu, "2MiB") as store, jplace.offload(mlp, budget="4MiB") as offloaded:
        store["w"] = model(4)
        with store.resident("w"):
            own = store["w"]
        assert sent(offloaded, own) == 0
        transfers.before = gate
        call = threads.submit(sent, offloaded, own)
        gate.wait_until_entered()
        transfers.before = lambda: None
        with store.resident("w") as leased:
            jax.tree.map(lambda array: array.delete(), leased)
        gate.open()
        assert call.result(TIMEOUT) == 0


def test_a_store_and_a_function_take_turns(gpu):
    weights = model(20)
    with room(gpu, 8 * MIB), jplace.OffloadStore(gpu, "6MiB") as store:
        store["w"] = floats(6 * MIB)
        with jplace.offload(mlp, budget="7MiB") as offloaded:
            for _ in range(2):
                assert sent(offloaded, weights) > 0
                with store.resident("w") as leased:
                    assert leased.nbytes == 6 * MIB
                del leased


def test_a_lease_waits_for_the_room_that_a_running_call_will_take(
    gpu, threads, transfers, monkeypatch
):
    weights, gate, waiting = model(24), Gate(), threading.Event()
    wait = (lock := cache_of(gpu).lock).wait
    monkeypatch.setattr(lock, "wait", lambda *args: (waiting.set(), wait(*args)))
    with room(gpu, 8 * MIB), jplace.OffloadStore(gpu, "4MiB") as store:
        store["w"] = floats(4 * MIB)

        def lease():
            with store.resident("w") as leased:
                return leased.nbytes

        with jplace.offload(mlp) as offloaded:
            transfers.before = gate
            call = threads.submit(sent, offloaded, weights)
            gate.wait_until_entered()
            transfers.before = lambda: None
            leasing = threads.submit(lease)
            assert waiting.wait(TIMEOUT) and not leasing.done()
            gate.open()
            assert (call.result(TIMEOUT), leasing.result(TIMEOUT)) == (24, 4 * MIB)


def test_the_statistics_say_what_has_happened(uploads):
    def function(weights, x):
        return mlp(weights, x), weights[0] * 2

    weights = model(16)
    with jplace.offload(function, budget="2MiB") as offloaded:
        plan = offloaded.plan(weights, X)
        assert offloaded.stats().calls == offloaded.stats().peak_bytes == 0
        for _ in range(3):
            offloaded(weights, X)
        stats = offloaded.stats()
        assert (stats.calls, stats.to_device_bytes) == (3, sum(uploads))
        assert stats.to_host_bytes == 3 * LAYER
        assert plan.resident_bytes - KIB < stats.resident_bytes <= plan.resident_bytes
        assert stats.resident_bytes < stats.peak_bytes <= plan.peak_bytes
    assert offloaded.stats().resident_bytes == 0 and offloaded.stats().calls == 3


@pytest.mark.standin
def test_two_functions_pin_one_copy_of_what_they_stream():
    weights = model(16)
    with jplace.offload(mlp, budget="2MiB") as a, jplace.offload(decode, budget="2MiB") as b:
        sent(a, weights)
        pinned = jplace.memory_stats("gpu_pinned").in_use_bytes
        with controls.counting() as counts:
            sent(b, weights)
        assert jplace.memory_stats("gpu_pinned").in_use_bytes == pinned > MIB
        assert counts["pinned->device"].nbytes == b.stats().to_device_bytes


@pytest.mark.parametrize("requests", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_two_models_serve_four_threads_through_real_interrupts(requests):
    options = ["--gpu"] * controls.ACTIVE
    output = run("-m", "tools.serving", f"--requests={requests}", *options, real=True).stdout
    assert f"{requests} right answers" in output
