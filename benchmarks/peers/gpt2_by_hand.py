"""GPT-2 as people stream it without `offload`: cut into pieces by hand, with a jitted layer."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peers.double_buffered import double_buffered
from examples import gpt2

# The 147 MiB embedding is cut by rows into pieces of about one layer's size.
PIECES = 6
ROWS = -(-gpt2.VOCABULARY // PIECES)
LOOP = "a hand-cut, double-buffered `device_put` loop"


def seeded_weights() -> dict[str, np.ndarray]:
    """They take the same time as the real ones, and need no download. Read-only, as a file's."""
    rng = np.random.default_rng(0)
    weights = {k: rng.standard_normal(shape, np.float32) / 50 for k, shape in gpt2.SHAPES.items()}
    for array in weights.values():
        array.flags.writeable = False
    return weights


def pieces(weights: gpt2.Weights) -> Iterator[tuple[str, Any]]:
    """(name, weights) for each piece of the model."""

    def under(prefix: str) -> gpt2.Weights:
        return {k.removeprefix(prefix): w for k, w in weights.items() if k.startswith(prefix)}

    for n in range(PIECES):
        yield f"embedding.{n}", weights["wte.weight"][n * ROWS : (n + 1) * ROWS]
    yield "positions", weights["wpe.weight"]
    for n in range(gpt2.LAYERS):
        yield f"layer.{n}", under(f"h.{n}.")
    yield "final_norm", {f"ln_f.{k}": w for k, w in under("ln_f.").items()}


@jax.jit
def _embed(rows: jax.Array, indices: jax.Array, x: jax.Array) -> jax.Array:
    inside = (indices >= 0) & (indices < len(rows))
    return x + jnp.where(inside[:, None], rows[jnp.clip(indices, 0, len(rows) - 1)], 0)


@jax.jit
def _layer(weights: gpt2.Weights, x: jax.Array) -> jax.Array:
    return gpt2.layer(weights, "", x)


@jax.jit
def _last(weights: gpt2.Weights, x: jax.Array, position: int) -> jax.Array:
    return gpt2.norm(weights, "ln_f", x[position])


_score = jax.jit(jnp.matmul)


def next_logits(
    fetch: Callable[[list[str]], Iterable[Any]],
    tokens: np.ndarray,
    position: int,
    after_step: Callable[[jax.Array], object] = lambda _: None,
) -> jax.Array:
    """The logits of the token after `position`. `fetch(names)` yields each piece on the device."""
    lookups = [f"embedding.{n}" for n in np.unique(tokens // ROWS)]
    layers = [f"layer.{n}" for n in range(gpt2.LAYERS)]
    head = [f"embedding.{n}" for n in range(PIECES)]
    names = [*lookups, "positions", *layers, "final_norm", *head]

    x: Any = np.zeros((len(tokens), gpt2.WIDTH), np.float32)
    logits = []
    for step, (name, weights) in enumerate(zip(names, fetch(names), strict=True)):
        if step < len(lookups):
            x = _embed(weights, tokens - ROWS * int(name.partition(".")[2]), x)
        elif name == "positions":
            x = _embed(weights, np.arange(len(tokens)), x)
        elif name == "final_norm":
            x = _last(weights, x, position)
        elif name in layers:
            x = _layer(weights, x)
        else:
            logits.append(_score(weights, x))
        after_step(logits[-1] if logits else x)
    return jnp.concatenate(logits)


def streamed(
    sharding: jax.sharding.Sharding, pinned: dict[str, Any], tokens: np.ndarray, position: int
) -> jax.Array:
    """It waits after each piece, or its queued work would hold the whole model."""
    return next_logits(
        lambda names: double_buffered([pinned[name] for name in names], sharding),
        tokens,
        position,
        after_step=jax.block_until_ready,
    )
