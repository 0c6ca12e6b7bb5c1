"""How much of its budget `offload` takes by the count of XLA's own GPU allocator."""

import functools
from typing import Any

import jax
import numpy as np

import jplace
from examples import gpt2


def peak_share(work: str, share: float, *, is_full_size: bool = False) -> float:
    """XLA's peak over three calls of GPT-2, as a share of a budget of `share` of its weights.

    The peak cannot be reset, so this needs a process of its own.
    """
    sizes = {} if is_full_size else {768: 96, 2304: 288, 3072: 384, 50257: 6000}
    rng, device = np.random.default_rng(0), jplace.GPUPlace().device
    weights = {
        name: rng.standard_normal([sizes.get(n, n) for n in shape], np.float32) / 50
        for name, shape in gpt2.SHAPES.items()
    }
    for array in weights.values():
        array.flags.writeable = False
    budget = int(share * sum(array.nbytes for array in weights.values()))
    tokens = rng.integers(6000, size=9, dtype=np.int32)
    if work == "forward":
        forward = jplace.offload(gpt2.next_logits, budget=budget)
        for _ in range(3):
            result = forward(weights, tokens, np.int32(8))
    else:
        import optax

        optimizer = optax.adamw(5e-5)

        @functools.partial(jplace.offload, budget=budget, donate_argnums=(0, 1))
        def step(params: Any, state: Any) -> tuple[Any, Any, jax.Array]:
            loss, gradients = jax.value_and_grad(gpt2.loss)(params, tokens)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, loss

        with jplace.place_guard("cpu"):
            state = optimizer.init(weights)
        for _ in range(3):
            weights, state, result = step(weights, state)
    assert np.isfinite(result).all()
    return int(device.memory_stats()["peak_bytes_in_use"]) / budget
