"""Programs that need terabytes inside `jit`, and know nothing of jplace.

usage: programs.py NAME. The line to blame ends in a comment with that name.
"""

import sys

import jax
import jax.numpy as jnp

N = 1 << 19


def attention():
    def attend(q):
        weights = jax.nn.softmax(jnp.einsum("qd,kd->qk", q, q))  # attention
        return weights @ q, weights.T @ q

    return jax.jit(attend)(jnp.ones((N, 8)))


def broadcast():
    def loss(predicted, target, w):
        error = predicted - target  # broadcast
        squared = error**2
        return (squared @ w).max() + (w.T @ squared).max()

    given = jnp.ones((2, N, 1)), jnp.ones((2, N)), jnp.ones((2, N, 8))
    return jax.jit(jax.vmap(loss))(*given)


def residuals():
    def body(h, _):
        h = jnp.sin(jnp.exp(jnp.sin(h)))  # residuals
        return h, None

    def loss(h):
        return jax.lax.scan(body, h, length=1 << 14)[0].sum()

    return jax.jit(jax.grad(loss))(jnp.ones((4096, 4096)))


def activations():
    import flax.linen as nn

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            hidden = nn.tanh(nn.Dense(N)(x))  # activations
            return nn.Dense(2)(hidden)

    model = nn.Sequential([Block(), Block(), Block()])
    types = jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 2)))
    params = jax.tree.map(lambda each: jnp.ones(each.shape), types)
    return jax.jit(jax.grad(lambda p, x: model.apply(p, x).sum()))(params, jnp.ones((N, 2)))


if __name__ == "__main__":
    jax.block_until_ready(globals()[sys.argv[1]]())
