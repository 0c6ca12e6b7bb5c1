"""What only XLA's GPU client can show: its own peak, and the copies that the driver makes."""

import gc
import queue

import jax
import numpy as np
import pytest

import jplace
from tests.offload.support import assert_close, layers, mlp, normal
from tests.processes import UNTRACED, script
from tests.support import KIB, MIB, TIMEOUT, library
from tools.cuda_standin import controls
from tools.xla_peak import INTERMEDIATES


@pytest.mark.gpu
@pytest.mark.parametrize(("work", "shares"), [("forward", (0.25, 1.1, 1.6)), ("train", (0.25,))])
def test_xlas_own_peak_stays_within_the_budget(work, shares, tmp_path):
    """The budgets rise, since the peak cannot be reset. The second process compiles nothing."""
    library("optax")
    for preallocate in ("false", "true"):
        script(
            f"""
            from tools.xla_peak import peak_share
            jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            for share in {shares}:
                assert 0.3 < peak_share({work!r}, share) <= 1, share
            """,
            XLA_PYTHON_CLIENT_PREALLOCATE=preallocate,
            XLA_PYTHON_CLIENT_MEM_FRACTION="0.1",
            **UNTRACED,
        )


@pytest.mark.gpu
@pytest.mark.parametrize("work", INTERMEDIATES)
def test_xlas_own_peak_stays_within_the_budget_in_loops(work):
    library("optax")
    source = f"from tools.xla_peak import peak_share; assert 0 < peak_share({work!r}, 0.25) <= 1"
    script(source, XLA_PYTHON_CLIENT_PREALLOCATE="false", **UNTRACED)


@pytest.mark.standin
def test_weights_are_pinned_once_and_then_sent_from_there(gpu, transfers):
    weights, x = layers(16, 256), jplace.put(normal(1, 256), gpu)
    with jplace.offload(mlp, gpu, budget="3MiB") as offloaded:
        offloaded(weights, x)
        plan, made = offloaded.plan(weights, x), []
        transfers.after = lambda arrays: made.extend(map(jplace.place_of, jax.tree.leaves(arrays)))
        with controls.counting(weights[5]) as counts:
            offloaded(weights, x)
        assert set(made) == {gpu} and list(controls.copies(counts)) == ["pinned->device"]
        assert counts["pinned->device"].nbytes == plan.to_device_bytes > MIB
        assert jplace.memory_report("gpu_pinned").holders
    assert not jplace.memory_report("gpu_pinned").holders


@pytest.mark.gpu
def test_a_call_lets_go_of_the_pinned_weights_that_it_has_sent(gpu):
    def pinned():
        return sum(x.sharding.memory_kind == "pinned_host" for x in gpu.device.client.live_arrays())

    before, offloaded = pinned(), jplace.offload(mlp, gpu, budget="3MiB")
    gc.disable()  # A collection would make JAX release them.
    try:
        for _ in range(4):
            weights = jax.block_until_ready(jplace.put(layers(16, 256), "gpu_pinned"))
            for _ in range(2):
                offloaded(weights, normal(1, 256))
            del weights
            assert pinned() == before
    finally:
        gc.enable()


@pytest.mark.gpu
def test_without_room_in_pinned_memory_it_still_trains(gpu):
    weights, x = layers(8, 128), normal(2, 128)
    gradient = jax.jit(jax.grad(lambda weights, x: mlp(weights, x).sum()))
    with jplace.memory_limit("gpu_pinned", KIB):
        found = jplace.offload(gradient, gpu, budget="256KiB")(weights, x)
    assert_close(found, gradient(weights, x))


@pytest.mark.standin
def test_the_next_weights_are_sent_while_a_kernel_runs(gpu, threads, transfers):
    weights, x = [np.array(w) for w in layers(8, 256)], jplace.put(normal(1, 256), gpu)
    offloaded = jplace.offload(lambda weights, x: mlp(weights * 4, x), gpu, budget="2MiB")
    offloaded(weights, x)
    sent = []
    with controls.holding("kernels"):
        arrived = queue.SimpleQueue()
        transfers.after = lambda arrays: arrived.put(jax.tree.leaves(arrays))
        call = threads.submit(offloaded, weights, x)
        while sum(array.nbytes for array in sent) <= 128 * KIB:
            sent += jax.block_until_ready(arrived.get(timeout=TIMEOUT))
        assert not call.done()
    assert_close(call.result(TIMEOUT), mlp(weights * 4, x), 1e-3)
