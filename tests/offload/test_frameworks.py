"""Unmodified linen, NNX and Equinox models, beside their own `jit`s.

JAX keeps module classes for good, so none closes over a key: it would stay in the GPU's pool, and
change what later tests are charged.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
from tests.offload.support import assert_close, normal, within
from tests.support import KIB, MIB, library, notes, slow_after
from tools.cuda_standin import controls

WIDTH, VOCABULARY, CHANNELS, DEPTH = 32, 400, 24, 3
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 8), dtype=np.int32)
IMAGES = normal(2, 4, 4, CHANNELS) * 2
BUDGET = 96 * KIB  # With its gradients, each model is larger.
both_budgets = pytest.mark.parametrize("budget", [BUDGET, 8 * MIB], ids=["streamed", "whole"])


@pytest.fixture(params=slow_after(1, ["transformer", "convolutional"]))
def is_transformer(request):
    if request.param == "convolutional" and controls.ACTIVE:
        pytest.skip("XLA's GPU convolutions need cuDNN")
    return request.param == "transformer"


def descend(params, gradients):
    return jax.tree.map(lambda p, g: p - g / 8, params, gradients)


def agree(theirs, step, state, x, budget=BUDGET):
    """Two steps of `(state, x) -> (state, loss)`, with the state on the host."""
    expected = jplace.to_numpy(theirs(step)(theirs(step)(state, x)[0], x))
    state = jplace.copy(state, "cpu")
    with within(budget), jplace.offload(step, budget=budget, donate_argnums=0) as offloaded:
        assert offloaded.plan(state, x).to_host_bytes > 0
        found = offloaded(offloaded(state, x)[0], x)
    arrays = [
        [x for x in jax.tree.leaves(each) if hasattr(x, "shape")] for each in (found, expected)
    ]
    assert_close(*arrays, 1e-3)


def test_linen(is_transformer):
    nn = library("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
            hidden = nn.Dropout(0.1, deterministic=False)(nn.gelu(nn.Dense(4 * WIDTH)(x)))
            return x + nn.Dense(WIDTH)(hidden), None

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed, rngs = nn.Embed(VOCABULARY, WIDTH), {"params": True, "dropout": True}
            blocks = nn.scan(nn.remat(Block), {"params": 0}, split_rngs=rngs, length=DEPTH)
            return embed.attend(blocks()(embed(tokens), None)[0])

    class Convolutional(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(DEPTH):
                x = nn.relu(nn.BatchNorm(False)(nn.Conv(CHANNELS, (3, 3), use_bias=False)(x)))
            return nn.Dense(10)(nn.max_pool(x, (2, 2)).mean((1, 2)))

    model, x = (Transformer(), TOKENS) if is_transformer else (Convolutional(), IMAGES)

    def step(variables, x):
        def loss(params):
            options = {"mutable": "batch_stats", "rngs": {"dropout": jax.random.key(1)}}
            y, changed = model.apply(variables | {"params": params}, x, **options)
            return -jax.nn.log_softmax(y)[..., 0].mean(), changed

        (value, changed), gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        return {"params": descend(variables["params"], gradients), **changed}, value

    agree(jax.jit, step, jax.jit(model.init)(jax.random.key(0), x), x)


@pytest.mark.slow
def test_equinox(is_transformer):
    eqx = library("equinox")

    class Transformer(eqx.Module):
        embed: eqx.nn.Embedding
        blocks: list

        def __init__(self, keys):
            self.embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=next(keys))
            self.blocks = [
                (
                    eqx.nn.LayerNorm(WIDTH),
                    eqx.nn.MultiheadAttention(2, WIDTH, key=next(keys)),
                    eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=next(keys)),
                )
                for _ in range(DEPTH)
            ]

        def __call__(self, tokens, state):
            x = jax.vmap(self.embed)(tokens)
            for norm, attention, mlp in self.blocks:
                x = x + attention(*[jax.vmap(norm)(x)] * 3)
                x = x + jax.vmap(mlp)(x)
            return x @ self.embed.weight.T / 8, state

    class Convolutional(eqx.Module):
        blocks: list

        def __init__(self, keys):
            conv = functools.partial(eqx.nn.Conv2d, CHANNELS, CHANNELS, 3, padding=1)
            norm = functools.partial(eqx.nn.BatchNorm, CHANNELS, "batch", mode="batch")
            self.blocks = [(conv(use_bias=False, key=next(keys)), norm()) for _ in range(DEPTH)]

        def __call__(self, x, state):
            x = x.T
            for conv, norm in self.blocks:
                x, state = norm(conv(x), state)
                x = jax.nn.relu(x)
            return x.mean((1, 2)), state

    def step(both, x):
        def loss(model):
            y, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, both[1])
            return -jax.nn.log_softmax(y)[..., 0].mean(), state

        (value, state), gradients = eqx.filter_value_and_grad(loss, has_aux=True)(both[0])
        return (eqx.apply_updates(both[0], jax.tree.map(lambda g: -g / 8, gradients)), state), value

    kind, x = (Transformer, TOKENS) if is_transformer else (Convolutional, IMAGES)
    keys = iter(jax.random.split(jax.random.key(0), 20))
    agree(eqx.filter_jit, step, eqx.nn.make_with_state(kind)(keys), x)


def test_an_equinox_module_is_offloaded_in_one_line():
    eqx = library("equinox")
    model = eqx.nn.MLP(64, 64, 64, 8, key=jax.random.key(0))
    expected = jplace.to_numpy(model(x := normal(64)))
    on_host = jplace.to_numpy(model)
    with within(BUDGET):
        assert_close(jplace.offload(on_host, budget=BUDGET)(x), expected)


def nnx_model(nnx, is_transformer):
    rngs = nnx.Rngs(0)

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
            self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)
            self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

        def __call__(self, x):
            x = x + self.attention(self.norm(x))
            return x + self.down(self.dropout(nnx.gelu(self.up(x))))

    class Transformer(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
            self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(DEPTH)))

        def __call__(self, tokens):
            return self.embed.attend(self.blocks(self.embed(tokens)))

    def convolution():
        conv = nnx.Conv(CHANNELS, CHANNELS, (3, 3), use_bias=False, rngs=rngs)
        return nnx.Sequential(conv, nnx.BatchNorm(CHANNELS, rngs=rngs), nnx.relu)

    if is_transformer:
        return Transformer(rngs), TOKENS
    return nnx.Sequential(*(convolution() for _ in range(DEPTH))), IMAGES


@pytest.mark.slow
@both_budgets
def test_nnx_training_updates_the_callers_model_and_optimizer(is_transformer, budget):
    nnx, optax = library("flax.nnx"), library("optax")

    def step(model, optimizer, x):
        loss = nnx.value_and_grad(lambda model: -jax.nn.log_softmax(model(x))[..., 0].mean())
        value, gradients = loss(model)
        optimizer.update(model, gradients)
        return value

    def train(step, place):
        with jplace.place_guard(place):
            model, x = nnx_model(nnx, is_transformer)
            optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
        losses = [step(model, optimizer, x) for _ in range(2)]
        return losses, jax.tree.leaves(nnx.state((model, optimizer)))

    expected = train(nnx.jit(step), "gpu:0")
    with within(budget), jplace.offload(step, budget=budget, donate_argnums=(0, 1)) as offloaded:
        found = train(offloaded, "cpu")
    assert_close(found, expected, 1e-3)


@both_budgets
def test_an_nnx_module_is_offloaded_in_one_line_and_its_state_moves_on(is_transformer, budget):
    nnx = library("flax.nnx")
    theirs, x = nnx_model(nnx, is_transformer)
    with jplace.place_guard("cpu"):
        ours, _ = nnx_model(nnx, is_transformer)
    weights = jax.tree.leaves(nnx.state(ours, nnx.Param))
    offloaded, jitted = jplace.offload(ours, budget=budget), nnx.jit(lambda model, x: model(x))
    for mode in ("train", "train", "eval"):
        getattr(ours, mode)(), getattr(theirs, mode)()
        assert_close(offloaded(x), jitted(theirs, x))
    assert_close(*(jax.tree.leaves(nnx.state(each)) for each in (ours, theirs)))
    after = jax.tree.leaves(nnx.state(ours, nnx.Param))
    assert all(a is b for a, b in zip(weights, after, strict=True))


def test_nnx_modules_may_grow_be_shared_and_be_returned():
    nnx = library("flax.nnx")

    def function(a, b, x):
        a.seen = nnx.Variable(b(x).sum())
        return a, nnx.Linear(2, 3, rngs=nnx.Rngs(0))

    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    same, new = jplace.offload(function, budget=MIB)(model, model, x := normal(4, 64))
    assert same is model
    assert_close(model.seen[...], model(x).sum())
    assert_close(new.kernel[...], nnx.Linear(2, 3, rngs=nnx.Rngs(0)).kernel[...])


def test_changing_a_closed_over_nnx_module_says_to_pass_it():
    nnx = library("flax.nnx")
    with jplace.place_guard("cpu"):  # JAX keeps one of its arrays after the error.
        norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    with pytest.raises(library("flax.errors").TraceContextError) as caught:
        jplace.offload(lambda x: norm(x), budget=MIB)(jnp.ones((2, 4)))
    assert "as an argument" in notes(caught.value)
