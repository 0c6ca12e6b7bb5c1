"""Seeded random programs: chains of a network's layers, and graphs of large intermediates."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from tests.offload.support import normal
from tools.cuda_standin import controls


class RandomProgram:
    """A chain of blocks. Each maps the weights and an `x` of (rows, width) to a new `x`."""

    def __init__(self, rng, depth=(2, 7), has_gradient=False):
        self.rng, self.weights, self.blocks, self.names = rng, [], [], []
        self.rows, self.width = self.size(), self.size()
        self.x = self.normal(self.rows, self.width) * self.rows**0.5
        self.has_gradient = rng.random() < 0.5 or has_gradient
        kinds = [name for name in vars(RandomProgram) if name.startswith("block_")]
        if controls.ACTIVE:  # It has no cuDNN.
            kinds.remove("block_convolution")
        for name in rng.choice(kinds, rng.integers(*depth)):
            block = getattr(self, name)()
            self.names.append(str(name))
            self.blocks.append(jax.checkpoint(block) if rng.random() < 0.15 else block)

    def __call__(self, weights, x):
        for block in self.blocks:
            x = block(weights, x)
        return x

    def size(self):
        return int(self.rng.choice([4, 12, 20, 32, 36, 64, 100, 128]))

    def normal(self, *shape):
        return normal(*shape, rng=self.rng)

    def weight(self, *shape, dtype=np.float32):
        self.weights.append(self.normal(*shape).astype(dtype))
        return len(self.weights) - 1

    def widened(self):
        old, self.width = self.width, self.size()
        return old, self.width

    def indices(self, count, length):
        return self.rng.integers(-length - 2, length + 2, count).astype(np.int32)

    def block_product(self):
        w, b = self.weight(*self.widened()), self.weight(self.width)
        return lambda ws, x: jnp.tanh(x @ ws[w] + ws[b][None])

    def block_cast_and_transposed(self):
        old, new = self.widened()
        w = self.weight(new, old, dtype=np.float16)
        return lambda ws, x: x @ ws[w].astype(np.float32).T

    def block_tied(self):
        w = self.weight(self.width, 3 * self.size())
        return lambda ws, x: x + jnp.sin(x @ ws[w]) @ ws[w].T / 4

    def block_attention(self):
        w, rows, width = self.weight(self.width, 3 * self.width), self.rows, self.width

        def block(ws, x):
            q, k, v = (part.reshape(rows, 2, -1) for part in jnp.split(x @ ws[w], 3, -1))
            return x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(rows, width)

        return block

    def block_convolution(self):
        groups = int(self.rng.choice([1, 1, 2]))
        old, new = self.widened()
        w, rows = self.weight(3, old // groups, new), self.rows
        options = {"dimension_numbers": ("NHC", "HIO", "NHC"), "feature_group_count": groups}

        def block(ws, x):
            images = x.reshape(rows // 4, 4, old)
            return lax.conv_general_dilated(images, ws[w], (1,), "SAME", **options).reshape(
                rows, new
            )

        return block

    def block_elementwise(self):
        w = self.weight(self.rows, self.width)
        f = self.rng.choice([jax.nn.gelu, jax.nn.softplus, jnp.cos, jax.nn.silu])
        return lambda ws, x: f(x) * (1 + ws[w]) - jnp.where(ws[w] > 0, x, 0.5)

    def block_reduction(self):
        axis = (0, 1, None)[self.rng.integers(3)]
        f = self.rng.choice([jnp.mean, jnp.max, jnp.var, jax.nn.logsumexp])
        return lambda _, x: jnp.tanh(x - f(x, axis, keepdims=True) / 2)

    def block_along_an_axis(self):
        axis = int(self.rng.integers(2))
        f = self.rng.choice([jnp.cumsum, jnp.flip, jax.nn.softmax, lambda x, a: jnp.roll(x, 3, a)])
        return lambda _, x: x + jnp.sin(f(x, axis) / 4)

    def block_gather(self):
        length = 5 * self.size()
        w, at = self.weight(length, self.width), self.indices(self.rows, length)
        mode = str(self.rng.choice(["clip", "fill"]))
        options = {"mode": mode, "fill_value": 0.25 if mode == "fill" else None}
        return lambda ws, x: x + ws[w].at[at].get(**options) * 8

    def block_gather_of_activations(self):
        at = np.abs(self.indices((self.rows, self.width), self.width)) % self.width
        return lambda _, x: x + jnp.take_along_axis(jnp.sin(x), at, 1)

    def block_scatter(self):
        at, w = self.indices(self.rows, self.rows), self.weight(self.rows, self.width)
        return lambda ws, x: (x * ws[w]).at[at].add(x / 2, mode="drop")

    def block_slices(self):
        w, half = self.weight(2 * self.rows, self.width + 3), self.width // 2

        def block(ws, x):
            start = jnp.argmax(lax.stop_gradient(ws[w][:4, 0]))
            window = lax.dynamic_slice(ws[w], (start, 1), x.shape)
            x = jnp.concatenate([x[:, half:], x[:, :half]], 1) + ws[w][::2, 3:] + window
            return lax.dynamic_update_slice(x, x[:2] * 2, (start, 0))

        return block

    def block_reshape(self):
        rows, width = self.rows, self.width
        self.rows, self.width = width, rows
        return lambda _, x: x.reshape(2, rows // 2, width).transpose(1, 0, 2).reshape(width, rows)

    def block_scan_over_layers(self):
        w, reverse = self.weight(3, self.width, self.width), bool(self.rng.integers(2))

        def block(ws, x):
            x, ys = lax.scan(lambda x, w: (jnp.tanh(x @ w), x[0]), x, ws[w], reverse=reverse)
            return x + ys[1:2] - ys[:1]

        return block

    def block_scan_over_rows(self):
        w, width = self.weight(self.width, self.width), self.width

        def block(ws, x):
            def step(h, rows):
                return (h := jnp.tanh(h @ ws[w] + rows)), h

            chunks = x.reshape(4, -1, width)
            return lax.scan(step, jnp.zeros_like(chunks[0]), chunks)[1].reshape(x.shape)

        return block

    def block_cond(self):
        a, b = (self.weight(self.width, self.width) for _ in range(2))
        return lambda ws, x: lax.cond(
            ws[a][0, 0] > 0, lambda: x @ ws[a], lambda: jnp.sin(x @ ws[b])
        )

    def block_loop(self):
        w = self.weight(self.width, self.width)

        def block(ws, x):
            count = 2 if self.has_gradient else 2 + (ws[w][0, 0] > 0)
            return lax.fori_loop(0, count, lambda n, x: jnp.tanh(x @ ws[w] + n), x)

        return block


def to_offload(program, rng):
    """Its training step if it has a gradient, or else itself; and the arguments to donate."""

    def train(weights, x):
        loss, gradients = jax.value_and_grad(lambda w: jnp.cos(program(w, x)).sum())(weights)
        return [w - g / 64 for w, g in zip(weights, gradients, strict=True)], loss

    return (train, [0] * rng.integers(2)) if program.has_gradient else (program, [])


class RandomGraph:
    """From a few thin arrays to matrices of odd sizes, which it mixes and reduces again.

    Every step is continuous, so that a rounding cannot change the result by much.
    """

    LOOPS = ("step_ensemble", "step_fori", "step_scan")

    def __init__(self, rng, scale=1):
        self.rng, self.names = rng, []
        self.shape = rows, columns = [int(rng.integers(40, 160)) * scale + 1 for _ in range(2)]
        self.types = [(rows, 3), (columns, 3), *[(rows, columns)] * int(rng.random() < 0.4)]
        kinds = [name for name in vars(RandomGraph) if name.startswith("step_")]
        if controls.ACTIVE:
            kinds = [name for name in kinds if name not in ("step_convolution", "step_fft")]
        self.steps = []
        for count, name in enumerate(rng.choice(kinds, rng.integers(2, 8)), len(self.types) - 1):
            operands = count - 1, int(rng.integers(count))
            self.steps.append((getattr(self, name)(int(rng.integers(2))), operands))
            self.names.append(str(name))
        self.axis, self.is_reduced = int(rng.integers(2)), rng.random() < 0.8
        self.has_gradient = rng.random() < 0.4 and "step_while" not in self.names

    def arguments(self):
        return [self.rng.standard_normal(shape).astype(np.float32) for shape in self.types]

    def __call__(self, *arrays):
        if self.has_gradient:
            return jax.grad(lambda *xs: jnp.sin(self.forward(*xs)).sum(), (0, 1))(*arrays)
        return self.forward(*arrays)

    def forward(self, x, y, *given):
        values = [*given, jnp.exp(-((x[:, None] - y[None]) ** 2).mean(-1))]
        for step, (first, second) in self.steps:
            values.append(step(values[first], values[second]))
        return values[-1].mean(self.axis) if self.is_reduced else values[-1]

    def step_mix(self, _):
        return lambda a, b: jnp.tanh(a * b + a)

    def step_softmax(self, axis):
        return lambda a, b: jax.nn.softmax(a, axis) * 20 + b

    def step_normalize(self, axis):
        return lambda a, b: (a - b.mean(axis, keepdims=True)) / (1 + a.var())

    def step_low_rank(self, axis):
        if axis:
            return lambda a, b: jnp.sin(a @ b[:4].T / len(a.T)) @ b[4:8]
        return lambda a, b: b[:, :4] @ jnp.sin(b[:, 4:8].T @ a / len(a))

    def step_cumsum(self, axis):
        reverse = bool(self.rng.integers(2))
        return lambda a, b: lax.cumsum(a, axis, reverse) / a.shape[axis] + b

    def step_roll(self, axis):
        shift = int(self.rng.choice([1, -2, 37]))
        return lambda a, b: (jnp.roll(a, shift, axis) + b) / 2

    def step_difference(self, axis):
        padding = [(0, 0), (0, 0)]
        padding[axis] = 1, 1
        return lambda a, b: jnp.pad(jnp.diff(a, 2, axis), padding) / 4 + b

    def step_flip(self, axis):
        return lambda a, b: jnp.flip(a, axis) * b

    def step_convolution(self, _):
        kernel = self.rng.standard_normal((1, 1, 3, 5)).astype(np.float32) / 4
        return lambda a, b: lax.conv(a[None, None], kernel, (1, 1), "SAME")[0, 0] + b

    def step_pooling(self, _):
        def step(a, b):
            pooled = lax.reduce_window(a, 0.0, lax.add, (3, 2), (2, 2), "SAME") / 6
            return pooled.repeat(2, 0).repeat(2, 1)[: len(a), : len(a.T)] - b

        return step

    def step_fft(self, axis):
        return lambda a, b: jnp.fft.fft(a, axis=axis).real / a.shape[axis] + b

    def step_noise(self, _):
        seed = int(self.rng.integers(99))
        return lambda a, b: a * jax.random.bernoulli(jax.random.key(seed), 0.9, a.shape) + b

    def step_mask(self, _):
        return lambda a, b: jnp.tril(a) + jnp.triu(b, 3)

    def step_gather(self, axis):
        at = self.rng.integers(-9, self.shape[axis] + 2, self.shape[axis]).astype(np.int32)
        return lambda a, b: jnp.take(a, at, axis, fill_value=0.5) + b

    def step_scatter(self, _):
        at = self.rng.integers(-9, self.shape[0] + 2, self.shape[0]).astype(np.int32)
        return lambda a, b: b.at[at].add(a / 2, mode="drop")

    def step_flat(self, _):
        return lambda a, b: jnp.cumsum(a.ravel()).reshape(a.shape) / float(a.size) + b

    def step_scan(self, axis):
        def step(a, b):
            rows = lax.scan(lambda h, x: (h := jnp.tanh(h / 2 + x), h), b[0], a, reverse=bool(axis))
            return rows[1] + rows[0]

        return step

    def step_fori(self, axis):
        def step(a, b):
            def sweep(_, v):
                return jnp.tanh((a * v).mean(axis, keepdims=True) + b).mean(1 - axis, keepdims=True)

            return a * lax.fori_loop(0, 3, sweep, jnp.ones_like(a.mean(1 - axis, keepdims=True)))

        return step

    def step_ensemble(self, axis):
        def one(u, v):
            return lax.fori_loop(0, 3, lambda _, u: (jnp.roll(u, 1) + jnp.sin(u * v)) / 2, u)

        return jax.vmap(one, axis, axis)

    def step_while(self, _):
        def one(count, u):
            return lax.fori_loop(0, count, lambda _, u: jnp.cos(u), u)

        return lambda a, b: jax.vmap(one)(jnp.arange(len(a)) % 3, a) + b

    def step_cond(self, axis):
        return lambda a, b: lax.cond(a[0, 0] > -99 * axis, lambda: jnp.sin(a) + b, lambda: a * b)

    def step_checkpoint(self, axis):
        return jax.checkpoint(lambda a, b: jnp.sin(a) * b.mean(axis, keepdims=True))


def intermediates(jaxpr, count=1):
    """The bytes of each value that a program computes, and how many times it does."""
    for eqn in jaxpr.eqns:
        bodies = list(jaxprs_in_params(eqn.params))
        trips = 3 if eqn.primitive.name == "while" else eqn.params.get("length", 1)
        for body in bodies:
            yield from intermediates(body, count * trips)
        if not bodies:
            yield from ((x.aval.size * x.aval.dtype.itemsize, count) for x in eqn.outvars)
