"""GPT-2 in plain JAX, over the weights as its checkpoint names them. It does not use jplace."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

REPOSITORY = "openai-community/gpt2"
LAYERS, HEADS, WIDTH, VOCABULARY, CONTEXT = 12, 12, 768, 50257, 1024
END_OF_TEXT = 50256

_LAYER = {
    "ln_1": (WIDTH,),
    "attn.c_attn": (WIDTH, 3 * WIDTH),
    "attn.c_proj": (WIDTH, WIDTH),
    "ln_2": (WIDTH,),
    "mlp.c_fc": (WIDTH, 4 * WIDTH),
    "mlp.c_proj": (4 * WIDTH, WIDTH),
}
_WITH_BIAS = {f"h.{n}.{name}": shape for n in range(LAYERS) for name, shape in _LAYER.items()}
_WITH_BIAS["ln_f"] = (WIDTH,)
SHAPES = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
SHAPES |= {f"{name}.weight": shape for name, shape in _WITH_BIAS.items()}
SHAPES |= {f"{name}.bias": shape[-1:] for name, shape in _WITH_BIAS.items()}

Weights = Mapping[str, Any]


def parameters(checkpoint: Weights) -> Weights:
    """The checkpoint also holds attention masks, which are no parameters."""
    return {name: checkpoint[name] for name in SHAPES}


def norm(w: Weights, name: str, x: jax.Array) -> jax.Array:
    x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * w[f"{name}.weight"] + w[f"{name}.bias"]


def dense(w: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def layer(w: Weights, prefix: str, x: jax.Array) -> jax.Array:
    qkv = dense(w, f"{prefix}attn.c_attn", norm(w, f"{prefix}ln_1", x))
    q, k, v = (part.reshape(*x.shape[:-1], HEADS, -1) for part in jnp.split(qkv, 3, -1))
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x = x + dense(w, f"{prefix}attn.c_proj", attended.reshape(x.shape))
    hidden = jax.nn.gelu(dense(w, f"{prefix}mlp.c_fc", norm(w, f"{prefix}ln_2", x)))
    return x + dense(w, f"{prefix}mlp.c_proj", hidden)


def features(w: Weights, tokens: jax.Array) -> jax.Array:
    x = w["wte.weight"][tokens] + w["wpe.weight"][: tokens.shape[-1]]
    for n in range(LAYERS):
        x = layer(w, f"h.{n}.", x)
    return norm(w, "ln_f", x)


def next_logits(w: Weights, tokens: jax.Array, position: jax.Array) -> jax.Array:
    """For the token after `position` in one sequence."""
    return w["wte.weight"] @ features(w, tokens)[position]


def loss(w: Weights, tokens: jax.Array) -> jax.Array:
    """The mean cross-entropy of each token, given those before it."""
    scores = jax.nn.log_softmax(features(w, tokens[..., :-1]) @ w["wte.weight"].T)
    return -jnp.take_along_axis(scores, tokens[..., 1:, None], -1).mean()
