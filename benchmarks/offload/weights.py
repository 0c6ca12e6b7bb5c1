"""Arguments that do not fit in 8 GiB, each with the bytes that an expert's schedule moves.

The budget is what makes them hard, so do not change it, the sizes or the functions to better a
figure.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]
from jax import Array, lax

from benchmarks.offload.workload import Workload, array, size_of

Weights = dict[str, Any]
Adapters = list[tuple[Array, Array]]
GiB = 1 << 30
BF16 = "bfloat16"


def llama_weights(
    layers: int = 32,
    width: int = 4096,
    hidden: int = 14336,
    words: int = 128256,
    experts: tuple[int, ...] = (),
) -> Weights:
    def layer() -> Weights:
        weights = {
            name: array(width, width // share, dtype=BF16)
            for name, share in zip("qkvo", (1, 4, 4, 1), strict=True)
        }
        weights |= {name: array(*experts, width, hidden, dtype=BF16) for name in ("gate", "up")}
        weights["down"] = array(*experts, hidden, width, dtype=BF16)
        return weights | ({"router": array(width, *experts, dtype=BF16)} if experts else {})

    return {
        "embed": array(words, width, dtype=BF16),
        "head": array(width, words, dtype=BF16),
        "layers": [layer() for _ in range(layers)],
    }


def norm(x: Array) -> Array:
    return (x * lax.rsqrt((x.astype("float32") ** 2).mean(-1, keepdims=True) + 1e-5)).astype(
        x.dtype
    )


def dense_mlp(w: Weights, h: Array) -> Any:
    return (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]


def expert_mlp(w: Weights, h: Array) -> Array:
    scores, chosen = lax.top_k(h @ w["router"], 2)
    project = functools.partial(jnp.einsum, "btd,btedf->btef")
    inner = jax.nn.silu(project(h, w["gate"][chosen])) * project(h, w["up"][chosen])
    return jnp.einsum("btef,btefd,bte->btd", inner, w["down"][chosen], jax.nn.softmax(scores))


def llama(
    weights: Weights,
    tokens: Array,
    adapters: Adapters | None = None,
    mlp: Callable[[Weights, Array], Array] = dense_mlp,
) -> Array:
    x = weights["embed"][tokens]
    for n, w in enumerate(weights["layers"]):
        h = norm(x)
        q, k, v = (h @ w[name] for name in "qkv")
        if adapters:
            q += h @ adapters[n][0].astype(BF16) @ adapters[n][1].astype(BF16)
        q, k, v = (y.reshape(*tokens.shape, -1, 128) for y in (q, k, v))
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["o"]
        x += mlp(w, norm(x))
    return norm(x)


def next_word(weights: Weights, tokens: Array, **options: Any) -> Any:
    return (llama(weights, tokens, **options)[:, -1] @ weights["head"]).argmax(-1)


def language_loss(weights: Weights, tokens: Array, adapters: Adapters | None = None) -> Any:
    logits = (llama(weights, tokens, adapters) @ weights["head"]).astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1, 1)).mean()


def streamed(weights: Weights) -> int:
    """An embedding sends only its rows."""
    return size_of(weights) - size_of(weights["embed"])


def prefill(batch: int, length: int, resident: float) -> Workload:
    weights = llama_weights()
    return Workload(
        next_word,
        (weights, array(batch, length, dtype="int32")),
        None,
        streamed(weights) - resident,
    )


def prefill_2k() -> Workload:
    return prefill(1, 2048, resident=6.5 * GiB)


def prefill_32k() -> Workload:
    """Attention and the MLP go by blocks of rows, and no activation leaves the device."""
    return prefill(1, 32768, resident=4 * GiB)


def prefill_64_by_2k() -> Workload:
    """Each layer is sent once, for the whole batch."""
    return prefill(64, 2048, resident=2 * GiB)


def lora_step() -> Workload:
    """The weights go up twice. Each layer's input stays on the device; the rest is recomputed."""
    weights, adapters = llama_weights(), [(array(4096, 16), array(16, 4096))] * 32

    def fn(adapters: Adapters, weights: Weights, tokens: Array) -> Any:
        gradients = jax.grad(lambda a: language_loss(weights, tokens, a))(adapters)
        return jax.tree.map(lambda a, g: a - 1e-3 * g, adapters, gradients)

    return Workload(
        fn, (adapters, weights, array(2, 4096, dtype="int32")), None, 2 * (streamed(weights) - GiB)
    )


def full_fine_tuning() -> Workload:
    """The weights go up twice and down once, and the two moments once each way."""
    weights, adam = llama_weights(), optax.adamw(1e-5)

    def fn(weights: Weights, state: Any, tokens: Array) -> tuple[Weights, Any]:
        updates, state = adam.update(jax.grad(language_loss)(weights, tokens), state, weights)
        return optax.apply_updates(weights, updates), state

    args = weights, jax.eval_shape(adam.init, weights), array(2, 4096, dtype="int32")
    return Workload(fn, args, None, 7 * size_of(weights), donate=(0, 1))


def experts_one_token() -> Workload:
    """Mixtral's shapes. What every token needs stays resident; two experts of eight are sent."""
    weights = llama_weights(words=32000, experts=(8,))
    chosen = sum(size_of([w["gate"], w["up"], w["down"]]) for w in weights["layers"]) / 4
    return Workload(
        functools.partial(next_word, mlp=expert_mlp),
        (weights, array(1, 1, dtype="int32")),
        None,
        chosen,
    )


def four_bit_one_token() -> Workload:
    """A 70B model's MLPs, two weights to a byte: sent packed, and never whole in bfloat16."""

    def packed(rows: int, columns: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        return array(rows // 2, columns, dtype="uint8"), array(rows // 128, 1, columns, dtype=BF16)

    def unpack(bits: Array, scale: Array) -> Array:
        w = jnp.stack([bits & 15, bits >> 4], 1).reshape(len(scale), 128, -1)
        return ((w.astype(BF16) - 8) * scale).reshape(-1, w.shape[-1])

    def fn(layers: list[Weights], x: Array) -> Array:
        for w in layers:
            x += dense_mlp({name: unpack(*pair) for name, pair in w.items()}, norm(x))
        return x

    layers = [
        {"gate": packed(8192, 28672), "up": packed(8192, 28672), "down": packed(28672, 8192)}
    ] * 80
    return Workload(fn, (layers, array(1, 8192, dtype=BF16)), None, size_of(layers) - 6.5 * GiB)


WEIGHTS: dict[str, Callable[[], Workload]] = {
    make.__name__: make
    for make in (
        prefill_2k,
        prefill_32k,
        prefill_64_by_2k,
        lora_step,
        full_fine_tuning,
        experts_one_token,
        four_bit_one_token,
    )
}
