"""Seeded random programs under random budgets, against `jax.jit`."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params

import jplace
from jplace._base.sizes import parse_size
from tests.conftest import GPU_CLIENT
from tests.offload.support import assert_close, frozen, normal, suggested_budget, within
from tools.cuda_standin import controls

USUAL_SEEDS = range(4, 11) if controls.ACTIVE else range(20)  # The stand-in compiles slowly.
QUICK_SEEDS = {4, 5, 8} if controls.ACTIVE else {0, 1, 2, 4, 5, 6, 9, 14}
SEEDS = [pytest.param(n, marks=() if n in QUICK_SEEDS else pytest.mark.slow) for n in USUAL_SEEDS]
if "OFFLOAD_SEEDS" in os.environ:
    SEEDS = range(*map(int, os.environ["OFFLOAD_SEEDS"].split(":")))
# Of the usual seeds, those whose budget may be refused. The set may shrink, but not grow.
# A real card's is not known yet.
REFUSED = {9} if controls.ACTIVE else set(USUAL_SEEDS) if GPU_CLIENT else {18}
PADDING = 2 if GPU_CLIENT else 1  # An array may take twice its size of XLA's pool.


class RandomProgram:
    """A chain of blocks. Each maps the weights and an `x` of (rows, width) to a new `x`."""

    def __init__(self, rng):
        self.rng, self.weights, self.blocks, self.names = rng, [], [], []
        self.rows, self.width = self.size(), self.size()
        self.x = self.normal(self.rows, self.width) * self.rows**0.5
        self.has_gradient = rng.random() < 0.5
        kinds = [name for name in vars(RandomProgram) if name.startswith("block_")]
        if controls.ACTIVE:  # It has no cuDNN.
            kinds.remove("block_convolution")
        for name in rng.choice(kinds, rng.integers(2, 7)):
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


def placed(array, rng):
    place = rng.choice(["numpy", "read-only", "cpu", "gpu_pinned", "gpu:0"], p=[0.2] * 5)
    if place in ("numpy", "read-only"):
        return array.copy() if place == "numpy" else frozen(array)
    return jplace.copy(array, str(place))


def intermediates(jaxpr, count=1):
    """The bytes of each value that a program computes, and how many times it does."""
    for eqn in jaxpr.eqns:
        bodies = list(jaxprs_in_params(eqn.params))
        trips = 3 if eqn.primitive.name == "while" else eqn.params.get("length", 1)
        for body in bodies:
            yield from intermediates(body, count * trips)
        if not bodies:
            yield from ((x.aval.size * x.aval.dtype.itemsize, count) for x in eqn.outvars)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_agrees_with_jit_within_its_budget(seed, uploads):
    rng = np.random.default_rng(seed)
    program = RandomProgram(rng)

    def train(weights, x):
        loss, gradients = jax.value_and_grad(lambda w: jnp.cos(program(w, x)).sum())(weights)
        return [w - g / 64 for w, g in zip(weights, gradients, strict=True)], loss

    function, donated = (train, [0] * rng.integers(2)) if program.has_gradient else (program, [])
    expected = jplace.to_numpy(jax.jit(function)(program.weights, program.x))
    total = sum(array.nbytes for array in (*program.weights, program.x))
    budget = int(total * 2 ** rng.uniform(-2.5, 2))
    print(program.names, budget, total, program.has_gradient, donated)
    values = list(intermediates(jax.make_jaxpr(function)(program.weights, program.x).jaxpr))
    largest = PADDING * max(*(n for n, _ in values), *(w.nbytes for w in program.weights))
    computed = sum(nbytes * count for nbytes, count in values)

    def calls(budget):
        weights, x = [placed(w, rng) for w in program.weights], placed(program.x, rng)
        with within(budget), jplace.offload(function, budget=budget, donate_argnums=donated) as f:
            to_host = f.plan(weights, x).to_host_bytes
            for _ in range(1 if donated else 2):
                uploads.clear()
                # Half-precision results may be a rounding apart.
                is_narrow = program.has_gradient and "block_cast_and_transposed" in program.names
                assert_close(f(weights, x), expected, 2e-3 if is_narrow else 3e-4)
        # The arguments travel once each way. So does each computed value if the budget holds no
        # more than the largest array, and a smaller share of them as it holds more.
        assert sum(uploads) + to_host <= 2 * (total + computed * min(1, largest / budget))

    state = rng.bit_generator.state
    try:
        calls(budget)
    except jplace.OutOfMemoryError as error:
        assert seed in REFUSED or seed not in USUAL_SEEDS, error
        enough = parse_size(suggested_budget(error), "budget")
        assert budget < largest and enough <= 4 * largest, error
        rng.bit_generator.state = state  # The same placement again.
        calls(enough)
