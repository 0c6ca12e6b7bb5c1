"""Other libraries' values through every way in. Each test is skipped without its library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
from jplace.testing import assert_on
from tests.support import library
from tests.ways_in import TRANSFERS, WAYS


@pytest.fixture(params=WAYS.values(), ids=WAYS)
def move(request, other):
    def move(tree):
        moved = request.param(tree, other)
        assert_on(moved, other)
        return moved

    return move


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, jplace.to_numpy(found), jplace.to_numpy(expected))


def test_keys_and_bfloat16(move):
    tree = [
        jax.random.key(1),
        jax.random.key(2, impl="rbg"),
        jax.random.PRNGKey(3),
        jnp.ones(3, jnp.bfloat16),
    ]
    moved = move(tree)
    assert [x.dtype for x in moved] == [x.dtype for x in tree]
    assert_same(moved, tree)
    assert int(jax.random.bits(moved[0])) == int(jax.random.bits(tree[0]))


def test_optax_state(move):
    optax = library("optax")
    params = {"w": jnp.ones((2, 3))}
    optimizer = optax.chain(optax.clip(1.0), optax.adamw(0.1))
    state = optimizer.update(params, optimizer.init(params), params)[1]
    moved, moved_params = move((state, params))
    assert_same(moved, state)
    found = optimizer.update(moved_params, moved, moved_params)[0]
    np.testing.assert_allclose(
        found["w"], optimizer.update(params, state, params)[0]["w"], rtol=1e-5
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_flax_nnx_state(move):
    nnx = library("flax.nnx")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    graph, state = nnx.split(model)
    moved = move(state)
    assert_same(moved, state)
    x = np.ones((8, 4), np.float32)
    np.testing.assert_allclose(nnx.merge(graph, moved)(x), model(x), rtol=1e-2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_equinox_module(move):
    model = library("equinox").nn.MLP(4, 2, 8, 2, key=jax.random.key(0))
    moved = move(model)
    assert type(moved) is type(model) and moved.activation is model.activation
    x = np.ones(4, np.float32)
    np.testing.assert_allclose(moved(x), model(x), rtol=1e-2)


def test_torch_tensors(move):
    torch = library("torch")
    base = torch.arange(12.0).reshape(3, 4)
    tensors = {
        "strided": base[:, ::2],
        "bfloat16": base.bfloat16()[:, ::2],
        "labels": base.long(),
        "mask": base > 3,
        "parameter": torch.nn.Parameter(base.clone()),
        "conjugate": (base * 1j).conj(),
        "negative": (base * 1j).conj().imag,
    }
    expected = {name: tensor.tolist() for name, tensor in tensors.items()}
    moved = move(tensors)
    base.zero_()
    tensors["bfloat16"].zero_()
    assert {name: array.tolist() for name, array in moved.items()} == expected
    assert (moved["bfloat16"].dtype, moved["labels"].dtype) == (jnp.bfloat16, np.int32)
    with pytest.raises(jplace.TransferError, match="wrap"):
        move(torch.tensor([2**40]))


def test_a_torch_module_is_pointed_to_its_state(gpu):
    model = library("torch").nn.Linear(2, 2)
    with pytest.warns(RuntimeWarning, match=r"state_dict\(\)"):
        jplace.put(model, gpu)
    assert_on(jplace.put(model.state_dict(), gpu), gpu)


def test_a_torch_loader(gpu):
    torch = library("torch")
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(torch.arange(6)), batch_size=4
    )
    assert [x.tolist() for (x,) in jplace.prefetch(loader, gpu)] == [[0, 1, 2, 3], [4, 5]]


def test_torch_devices_and_dtypes(gpu):
    torch = library("torch")
    assert jplace.Place(torch.device("cuda", 1)) == jplace.GPUPlace(1)
    tree = {"a": torch.ones(2), "b": torch.ones(2)}
    moved = jplace.put(
        tree, {"a": torch.device("cuda"), "b": torch.device("cpu")}, dtype=torch.bfloat16
    )
    assert_on(moved, {"a": gpu, "b": "cpu"})
    assert moved["a"].dtype == jnp.bfloat16
    pytest.raises(jplace.PlaceError, jplace.put, tree, torch.device("meta")).match("meta")
    pytest.raises(jplace.TransferError, jplace.put, tree, dtype=torch.int8).match("torch.int8")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_equinox_module_keeps_its_options(move):
    eqx = library("equinox")
    model = eqx.nn.Sequential(
        [eqx.nn.Linear(2, 2, key=jax.random.key(0)), eqx.nn.Dropout(0.1, inference=True)]
    )
    moved = move({"model": model, "x": np.ones(2, np.float32)})
    for each in (moved["model"], jplace.to_numpy(moved["model"]), jplace.put(model, dtype="bf16")):
        assert each.layers[1].inference is True and type(each.layers[1].p) is float
    found = eqx.filter_jit(lambda model, x: model(x))(moved["model"], moved["x"])
    np.testing.assert_allclose(found, model(np.ones(2, np.float32)), rtol=1e-2)
    assert isinstance(jplace.put([model, 3])[1], jax.Array)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_equinox_module_with_a_target_for_each_array(gpu):
    eqx = library("equinox")
    model = eqx.nn.Sequential([eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)), eqx.nn.Dropout()])
    for rest in (lambda x: x, lambda x: None, lambda x: "cpu"):
        target = jax.tree.map(
            lambda x, rest=rest: ["cpu:1", gpu][x.ndim - 1] if eqx.is_array(x) else rest(x), model
        )
        layer = next(jplace.prefetch([model], target)).layers[0].layers[0]
        assert_on([layer.bias, layer.weight], ["cpu:1", gpu])


@pytest.mark.parametrize("way", TRANSFERS.values(), ids=TRANSFERS)
def test_a_tokenizers_batch(way, other):
    transformers, tokenizers = library("transformers"), library("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    batch = tokenizer(["a b", "b"], padding=True, return_tensors="np")
    moved = way(batch, other)
    assert type(moved) is type(batch) and type(batch["input_ids"]) is np.ndarray
    assert moved.input_ids.devices() == {other.device}
    assert (moved["input_ids"].tolist(), moved.word_ids(1)) == ([[1, 2], [2, 0]], [0, None])
    assert moved.n_sequences == 1
    target = dict.fromkeys(batch, "cpu") | {"input_ids": other}
    assert_on(dict(jplace.put(batch, target)), target)
