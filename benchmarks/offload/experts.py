"""Decoding with a mixture of experts in half the model's size: bytes sent, beside an LRU cache's.

python -m benchmarks experts experts-standin
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jplace
from benchmarks.pairs import report_size, use_gpu
from tools.cuda_standin import controls

TOKENS, WIDTH, HIDDEN = 200, 256, 512
EXPERT_BYTES = 2 * WIDTH * HIDDEN * 4

Mixture = Callable[[dict[str, Any], jax.Array, jax.Array], jax.Array]


class Model(NamedTuple):
    layers: int
    experts: int
    chosen: int


def by_gather(layer: dict[str, Any], ids: jax.Array, x: jax.Array) -> jax.Array:
    hidden = jax.nn.silu(jnp.einsum("d,kdf->kf", x, layer["up"][ids]))
    return jnp.einsum("kf,kfd->kd", hidden, layer["down"][ids])


def by_ragged_dot(layer: dict[str, Any], ids: jax.Array, x: jax.Array) -> jax.Array:
    sizes = jnp.bincount(ids, length=len(layer["up"]))
    hidden = jax.nn.silu(lax.ragged_dot(jnp.tile(x, (len(ids), 1)), layer["up"], sizes))
    return lax.ragged_dot(hidden, layer["down"], sizes)[jnp.argsort(jnp.argsort(ids))]


def by_switch(layer: dict[str, Any], ids: jax.Array, x: jax.Array) -> jax.Array:
    def expert(n: int, x: jax.Array) -> jax.Array:
        return jax.nn.silu(x @ layer["up"][n]) @ layer["down"][n]

    branches = [functools.partial(expert, n) for n in range(len(layer["up"]))]
    return jnp.stack([lax.switch(number, branches, x) for number in ids])


def decode(mixture: Mixture, count: int, layers: list[Any], x: jax.Array) -> tuple[Any, Any]:
    choices = []
    for layer in layers:
        scores, ids = lax.top_k(x @ layer["router"] + layer["bias"], count)
        x += jax.nn.softmax(scores) @ mixture(layer, ids, x)
        x /= jnp.sqrt((x**2).mean())
        choices.append(ids)
    return x, jnp.stack(choices)


def weights_of(model: Model, rng: np.random.Generator) -> list[Any]:
    def matrix(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) / shape[-2] ** 0.5

    def layer() -> dict[str, np.ndarray]:
        return {
            "router": matrix(WIDTH, model.experts),
            "bias": -np.log(1 + rng.permutation(model.experts), dtype=np.float32),
            "up": matrix(model.experts, WIDTH, HIDDEN),
            "down": matrix(model.experts, HIDDEN, WIDTH),
        }

    return jplace.put([layer() for _ in range(model.layers)], "cpu")


def compare(name: str, mixture: Mixture, model: Model) -> None:
    rng = np.random.default_rng(0)
    layers, tokens = weights_of(model, rng), rng.standard_normal((TOKENS, WIDTH), np.float32)
    budget = sum(array.nbytes for array in jax.tree.leaves(layers)) // 2
    lru = functools.lru_cache(budget // EXPERT_BYTES)(lambda layer, expert: None)

    def decode_all() -> int:
        function = functools.partial(decode, mixture, model.chosen)
        with jplace.offload(function, "gpu:0", budget=budget) as step:
            for token in tokens:
                for (layer, _), expert in np.ndenumerate(step(layers, token)[1]):
                    lru(layer, int(expert))
            return step.stats().to_device_bytes

    if controls.ACTIVE:
        with controls.counting() as counts:
            decode_all()
        sent = sum(counts[f"{kind}->device"].nbytes for kind in ("pinned", "pageable"))
    else:
        sent = decode_all()
    work = f"{model.layers} layers, {model.chosen} of {model.experts} experts, by {name}"
    report_size(work, sent, "an LRU cache", lru.cache_info().misses * EXPERT_BYTES, 1.2)


if __name__ == "__main__":
    use_gpu()
    for model in (Model(8, 8, 2), Model(4, 64, 6)):
        compare("gather", by_gather, model)
        compare("`ragged_dot`", by_ragged_dot, model)
    compare("`switch`", by_switch, Model(8, 8, 2))
