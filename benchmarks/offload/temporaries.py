"""Small arguments and huge intermediates, each beside an expert's version that fits the budget.

Each comes small, to be run, or at full size, to be planned from shapes. The budgets are what make
them hard, so do not change those, the sizes or the plain functions to meet a target.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]
from jax import Array, lax

from benchmarks.offload.workload import Workload, array

Wave = tuple[Array, Array]  # At the last two time steps.


def by_rows(fn: Callable[..., Any], rows: int, *xs: Array) -> Any:
    """`fn` on blocks of rows, joined; a gradient computes each block again."""
    blocks = [x.reshape(-1, rows, *x.shape[1:]) for x in xs]
    out = lax.map(jax.checkpoint(lambda block: fn(*block)), blocks)
    return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), out)


def distances(x: Array, y: Array) -> Array:
    return (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T


def kernel_product(full: bool) -> Workload:
    n = 1 << (20 if full else 14)

    def fn(x: Array, y: Array, v: Array) -> Array:
        return jnp.exp(-((x[:, None] - y[None]) ** 2).sum(-1)) @ v

    def expert(x: Array, y: Array, v: Array) -> Any:
        return by_rows(lambda x: fn(x, y, v), 64, x)

    return Workload(fn, (array(n, 3), array(n, 3), array(n)), expert)


def nearest_neighbours(full: bool) -> Workload:
    queries, points = (1 << 17, 1 << 21) if full else (1 << 12, 1 << 14)

    def fn(q: Array, x: Array) -> Array:
        return lax.top_k(-distances(q, x), 10)[0]

    return Workload(
        fn,
        (array(queries, 64), array(points, 64)),
        lambda q, x: by_rows(lambda q: fn(q, x), 128, q),
    )


def sinkhorn_gradient(full: bool) -> Workload:
    n, steps = (1 << 17, 100) if full else (1 << 12, 4)

    def cost(softmin: Callable[..., Array], x: Array, y: Array) -> Array:
        def step(g: Array, _: None) -> tuple[Array, None]:
            return softmin(y, x, softmin(x, y, g)), None

        g = lax.scan(step, jnp.zeros(n), length=steps)[0]
        return softmin(x, y, g).mean() + g.mean()

    def softmin(x: Array, y: Array, g: Array) -> Array:
        return jnp.log(n) - jax.nn.logsumexp(g - distances(x, y), axis=1)

    def in_blocks(x: Array, y: Array, g: Array) -> Any:
        # Without the branch, JAX hoists all the blocks' distances out of the scan, and stores them.
        return by_rows(lambda x: softmin(x + jnp.where(jnp.isnan(g[0]), 1.0, 0.0), y, g), 256, x)

    fn, expert = (jax.grad(functools.partial(cost, f)) for f in (softmin, in_blocks))
    return Workload(fn, (array(n, 3), array(n, 3)), expert)


def attention_gradient(full: bool) -> Workload:
    tokens, heads, width = (1 << 16, 16, 128) if full else (1 << 12, 4, 32)

    def attend(q: Array, position: Array, k: Array, v: Array) -> Array:
        scores = jnp.einsum("qhd,khd->hqk", q, k) / width**0.5
        scores = jnp.where(position[:, None] >= jnp.arange(tokens), scores, -1e30)
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v)

    def loss(q: Array, k: Array, v: Array) -> Array:
        return (attend(q, jnp.arange(tokens), k, v) ** 2).sum()

    def in_blocks(q: Array, k: Array, v: Array) -> Any:
        return (by_rows(lambda q, at: attend(q, at, k, v), 64, q, jnp.arange(tokens)) ** 2).sum()

    fn, expert = (jax.grad(f, (0, 1, 2)) for f in (loss, in_blocks))
    return Workload(fn, (array(tokens, heads, width),) * 3, expert)


def vocabulary_loss(full: bool) -> Workload:
    tokens, width, words = (1 << 16, 2048, 1 << 17) if full else (1 << 12, 64, 1 << 14)

    def losses(h: Array, labels: Array, table: Array) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(h @ table.T, labels)

    def loss(h: Array, table: Array, labels: Array) -> Any:
        return losses(h, labels, table).mean()

    def in_blocks(h: Array, table: Array, labels: Array) -> Any:
        return by_rows(lambda h, labels: losses(h, labels, table), 64, h, labels).mean()

    fn, expert = (jax.value_and_grad(f, (0, 1)) for f in (loss, in_blocks))
    return Workload(
        fn, (array(tokens, width), array(words, width), array(tokens, dtype="int32")), expert
    )


def simulation_gradient(full: bool) -> Workload:
    side, root = (2048, 100) if full else (256, 40)  # root ** 2 time steps.

    def step(speed: Array, state: Wave, _: None) -> tuple[Wave, Array]:
        before, now = state
        around = sum(jnp.roll(now, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return (now, 2 * now - before + 0.1 * jax.nn.sigmoid(speed) * (around - 4 * now)), now[0, 0]

    def loss(speed: Array, start: Array) -> Array:
        return (
            lax.scan(functools.partial(step, speed), (start, start), length=root**2)[1] ** 2
        ).sum()

    def nested(speed: Array, start: Array) -> Any:
        def inner(state: Wave, _: None) -> tuple[Wave, Array]:
            return lax.scan(jax.checkpoint(functools.partial(step, speed)), state, length=root // 2)

        outer = jax.checkpoint(lambda state, _: lax.scan(jax.checkpoint(inner), state, length=10))
        return (lax.scan(outer, (start, start), length=root // 5)[1] ** 2).sum()

    return Workload(jax.grad(loss), (array(side, side),) * 2, jax.grad(nested))


def per_example_gradients(full: bool) -> Workload:
    batch, width = (4096, 4096) if full else (512, 256)

    def loss(weights: list[Array], x: Array) -> Array:
        for w in weights:
            x = jnp.tanh(x @ w / width**0.5)
        return (x**2).sum()

    def fn(weights: list[Array], xs: Array) -> list[Array]:
        gradients = jax.vmap(jax.grad(loss), (None, 0))(weights, xs)
        norms = jnp.sqrt(sum((g**2).sum((1, 2)) for g in gradients))
        return [jnp.tensordot(1 / jnp.maximum(norms, 1), g, 1) for g in gradients]

    def expert(weights: list[Array], xs: Array) -> Any:
        def add(total: list[Array], block: Array) -> tuple[list[Array], None]:
            return jax.tree.map(jnp.add, total, fn(weights, block)), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), xs.reshape(-1, 8, width))[0]

    return Workload(fn, ([array(width, width)] * 4, array(batch, width)), expert)


def monte_carlo(full: bool) -> Workload:
    paths, steps = (1 << 24, 1024) if full else (1 << 17, 256)

    def payoff(key: Array, rate: Array) -> Array:
        walk = jnp.cumsum(rate + 0.01 * jax.random.normal(key, (steps,)))
        return jnp.maximum(jnp.exp(walk).mean() - 1, 0)

    def fn(seed: Array, rate: Array) -> Array:
        return jax.vmap(payoff, (0, None))(
            jax.random.split(jax.random.key(seed), paths), rate
        ).mean()

    def expert(seed: Array, rate: Array) -> Any:
        keys = jax.random.split(jax.random.key(seed), paths)
        return lax.map(lambda key: payoff(key, rate), keys, batch_size=1024).mean()

    return Workload(fn, (array(dtype="int32"), array()), expert)


def batched_solves(full: bool) -> Workload:
    models, n = (1 << 14, 1024) if full else (1 << 10, 128)

    def evidence(x: Array, y: Array, scale: Array) -> Array:
        gram = jnp.exp(-distances(x, x) * jnp.exp(scale)) + jnp.eye(n)
        spectrum = jnp.abs(jnp.fft.rfft(gram)).mean()
        return y @ jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(gram), True), y) + spectrum

    def expert(x: Array, y: Array, scales: Array) -> Any:
        return lax.map(functools.partial(evidence, x, y), scales, batch_size=32)

    return Workload(
        jax.vmap(evidence, (None, None, 0)), (array(n, 4), array(n), array(models)), expert
    )


def image_decoder(full: bool) -> Workload:
    side, channels = (8192, 128) if full else (768, 32)

    def convolve(padding: str, kernels: list[Array], x: Array) -> Array:
        for kernel in kernels:
            x = lax.conv_general_dilated(
                x, kernel / 16, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.silu(x)
        return x

    fn = functools.partial(convolve, "VALID")

    def expert(kernels: list[Array], x: Array) -> Any:
        def band(start: Array) -> Array:
            return fn(kernels, lax.dynamic_slice_in_dim(x, start, 32 + 8, 1))[0]

        return lax.map(band, jnp.arange(0, side, 32)).reshape(1, side, side, 1)

    sizes = (1, channels, channels, channels, 1)
    kernels = [array(3, 3, a, b) for a, b in itertools.pairwise(sizes)]
    return Workload(fn, (kernels, array(1, side + 8, side + 8, 1)), expert)


TEMPORARIES: dict[str, Callable[[bool], Workload]] = {
    make.__name__: make
    for make in (
        kernel_product,
        nearest_neighbours,
        sinkhorn_gradient,
        attention_gradient,
        vocabulary_loss,
        simulation_gradient,
        per_example_gradients,
        monte_carlo,
        batched_solves,
        image_decoder,
    )
}
