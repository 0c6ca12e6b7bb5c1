"""XLA's GPU client keeps an event for each copy from an array that lives on.

It reuses the events that are freed, so the driver is asked for new ones only while they pile up.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
from tests.processes import script
from tools.cuda_standin import controls

pytestmark = pytest.mark.standin
WARM_UP, SENDS = 300, 600


def events_for_each(call):
    for _ in range(WARM_UP):
        call()
    with controls.counting() as counts:
        for _ in range(SENDS):
            call()
    return counts["event"].calls / SENDS


def in_a_new_process(name, *args):
    """Events that earlier tests have freed would hide the growth."""
    script(f"from tests.weights.test_long_runs import {name}; {name}(*{args!r})")


def leave_no_room_to_pin():
    in_use = jplace.memory_stats("gpu_pinned").in_use_bytes
    jplace._memory.pinned.array_budget = lambda: in_use


def lease_again_and_again(is_full):
    values = np.arange(4096, dtype=np.float32)
    entry = {"w": values, "half": values.astype(jnp.bfloat16), "key": jax.random.key(7), "n": 2.0}
    with jplace.OffloadStore("gpu:0", "1MiB") as store:
        store["a"] = entry
        types = jax.tree.map(jax.typeof, store["a"])
        if is_full:
            leave_no_room_to_pin()

        def lease():
            with store.resident("a") as loaded:
                assert jplace.place_of(loaded["w"]) == jplace.Place("gpu:0")
            store.evict()
            return loaded

        assert events_for_each(lease) < 0.3
        loaded = lease()
        np.testing.assert_array_equal(loaded["w"], entry["w"])
        np.testing.assert_array_equal(loaded["half"], entry["half"])
        assert jax.random.key_data(loaded["key"]).tolist() == [0, 7] and loaded["n"] == 2
        assert jax.tree.map(jax.typeof, store["a"]) == types
        assert jplace.place_of(store["a"]["w"]) == jplace.GPUPinnedPlace()


def call_again_and_again(is_full):
    weights = [np.full((256, 256), 1 / 256, np.float32) for _ in range(4)]
    for weight in weights:
        weight.flags.writeable = False

    def forward(weights, x):
        for weight in weights:
            x = (weight * x).sum(axis=1) + 1
        return x

    with jplace.offload(forward, "gpu:0", budget="900KiB") as model:

        def call():
            assert (jplace.to_numpy(model(weights, np.ones(256, np.float32))) == 5).all()

        call(), call()
        pinned = jplace.memory_stats("gpu_pinned").in_use_bytes
        if is_full:
            leave_no_room_to_pin()
        assert events_for_each(call) < 0.3
        assert jplace.memory_stats("gpu_pinned").in_use_bytes == pinned > 0


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("work", ["lease_again_and_again", "call_again_and_again"])
def test_pinned_weights_that_are_sent_again_and_again_take_no_more_memory(work, is_full):
    in_a_new_process(work, is_full)
