"""How much of its budget `offload` takes by the count of XLA's own GPU allocator."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jplace
from examples import gpt2


class Intermediate(NamedTuple):
    """A function with small arguments and a large intermediate, sized for the stand-in."""

    fn: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    nbytes: int


def kernel_product() -> Intermediate:
    """By a matrix product: XLA fuses broadcast differences away, and then needs no loop."""
    n = 2048

    def fn(x: jax.Array, y: jax.Array, v: jax.Array) -> jax.Array:
        return jnp.exp(2 * x @ y.T - (x * x).sum(1)[:, None] - (y * y).sum(1)) @ v

    return Intermediate(fn, ((n, 8), (n, 8), (n,)), 4 * n * n)


def attention_gradient() -> Intermediate:
    tokens, heads, width = 1024, 2, 8

    def loss(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        scores = jnp.einsum("qhd,khd->hqk", q, k) / width**0.5
        scores = jnp.where(jnp.arange(tokens)[:, None] >= jnp.arange(tokens), scores, -1e30)
        return (jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v) ** 2).sum()

    return Intermediate(
        jax.grad(loss, (0, 1, 2)), ((tokens, heads, width),) * 3, 4 * heads * tokens**2
    )


def vocabulary_loss() -> Intermediate:
    import optax  # type: ignore[import-untyped]

    tokens, width, words = 1024, 16, 2048
    labels = np.random.default_rng(0).integers(words, size=tokens, dtype=np.int32)

    def loss(h: jax.Array, table: jax.Array) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(h @ table.T, labels).mean()

    return Intermediate(
        jax.value_and_grad(loss, (0, 1)), ((tokens, width), (words, width)), 4 * tokens * words
    )


INTERMEDIATES = {
    make.__name__: make for make in (kernel_product, attention_gradient, vocabulary_loss)
}


def peak_share(work: str, share: float, *, is_full_size: bool = False) -> float:
    """XLA's peak over three calls, as a share of the budget.

    `work` is GPT-2's "forward" or "train", under `share` of its weights, or a name in
    `INTERMEDIATES`, under `share` of its intermediate.

    The peak cannot be reset, so this needs a process that has run nothing under a larger budget.
    The libraries' workspace is outside the budget, and is left out.
    """
    flags = ["--xla_gpu_autotune_level=0"]  # The tuner's buffers would be the peak.
    if not is_full_size:  # The padding of cuBLAS's workspace alone would exceed the budget.
        flags.append("--xla_gpu_gemm_rewrite_size_threshold=1000000000000")
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags]).strip()
    if work in INTERMEDIATES:
        return _intermediate_peak_share(INTERMEDIATES[work](), share)
    return _gpt2_peak_share(work, share, is_full_size)


def _intermediate_peak_share(work: Intermediate, share: float) -> float:
    rng, budget = np.random.default_rng(0), int(share * work.nbytes)
    args = [rng.standard_normal(shape, np.float32) / 2 for shape in work.shapes]
    with jplace.offload(work.fn, budget=budget) as offloaded:
        for _ in range(3):
            result = jax.device_get(offloaded(*args))
        peak = _peak_bytes(offloaded.plan(*args).workspace_bytes)
    expected = jax.jit(work.fn)(*jplace.put(args, "cpu"))
    for got, want in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-3 * np.abs(want).max(), equal_nan=False)
    return peak / budget


def _gpt2_peak_share(work: str, share: float, is_full_size: bool) -> float:
    sizes = {} if is_full_size else {768: 96, 2304: 288, 3072: 384, 50257: 6000}
    rng = np.random.default_rng(0)
    weights = {
        name: rng.standard_normal([sizes.get(n, n) for n in shape], np.float32) / 50
        for name, shape in gpt2.SHAPES.items()
    }
    for array in weights.values():
        array.flags.writeable = False
    budget = int(share * sum(array.nbytes for array in weights.values()))
    tokens = rng.integers(6000, size=9, dtype=np.int32)
    if work == "forward":
        with jplace.offload(gpt2.next_logits, budget=budget) as forward:
            for _ in range(3):
                result = forward(weights, tokens, np.int32(8))
            plan = forward.plan(weights, tokens, np.int32(8))
    else:
        import optax

        optimizer = optax.adamw(5e-5)

        @jplace.offload(budget=budget, donate_argnums=(0, 1))
        def step(params: Any, state: Any) -> tuple[Any, Any, jax.Array]:
            loss, gradients = jax.value_and_grad(gpt2.loss)(params, tokens)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, loss

        with jplace.place_guard("cpu"):
            state = optimizer.init(weights)
        for _ in range(3):
            weights, state, result = step(weights, state)
        plan = step.plan(weights, state)
    assert np.isfinite(result).all()
    return _peak_bytes(plan.workspace_bytes) / budget


def _peak_bytes(workspace_bytes: int) -> int:
    stats = jplace.GPUPlace().device.memory_stats()
    return int(stats["peak_bytes_in_use"] - workspace_bytes)
