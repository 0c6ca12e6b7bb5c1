"""The table of rules. Each index of each node is run in a loop, beside the node itself."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive

import jplace
from jplace._backend.jax import jaxprs
from jplace._offload.ir.evaluate import evaluate
from jplace._offload.ir.graph import Graph, Home, Result, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.ir.verify import verify
from jplace._offload.passes import lower
from jplace._offload.passes.bound import bound
from jplace._offload.passes.fusion import block, pending, sweep
from jplace._offload.rules import random, table
from tests.offload.compiler.operations import NEED_LIBRARIES, OPERATIONS
from tests.offload.support import assert_close, normal
from tests.processes import script
from tests.support import KIB, slow_after
from tools.cuda_standin import controls


def unexplained_primitives():
    known = {
        *table.RULES,
        *(name for names in table.REASONS.values() for name in names.split()),
        *lower.IDENTITIES,
        *lower.LOWERED,
        *jaxprs.CALLS,
        *jaxprs.WRAPPERS,
        *jaxprs.EXPANDED,
    }
    return {x.name for x in gc.get_objects() if issubclass(type(x), Primitive)} - known


def test_every_primitive_has_a_rule_or_a_reason():
    """In a process of its own, since other tests and libraries define primitives."""
    source = f"""
        import jax.numpy, jax.random, jax.scipy.linalg, jax.scipy.special
        from {__name__} import Primitive, unexplained_primitives
        new = Primitive("new")
        print(sorted(unexplained_primitives()))
        """
    assert script(source).stdout.strip() == "['new']"


def in_a_loop(node, index, monkeypatch):
    """The node alone, cut along that index into three tiles or more."""
    values = [x for x in dict.fromkeys(node.inputs) if x.home is not Home.LITERAL]
    own = {value: value.like() for value in values}
    node = node.on(own.get(value, value) for value in node.inputs)
    cut = [*(node.inputs[n] for n in index.inputs), *(node.outputs[n] for n in index.outputs)]
    tile = max(value.nbytes for value in cut) / 5
    graph = Graph(list(own.values()), [node], [Result(x, on_device=True) for x in node.outputs])
    with monkeypatch.context() as patch:
        patch.setattr(pending, "indices_of", lambda x, **_: [index] if x is node else [])
        patch.setattr(sweep._Sweep, "_beats_leaving_uncut", lambda *_: True)
        patch.setattr(block, "most_that_fits", lambda layout, *_: layout.size // 3 + 0.5)
        limits = Limits(1 << 40, tile, 1 << 39, jplace.Hardware.of("rtx4090"))
        return values, sweep.fuse(
            graph, limits, lambda x, inner: bound(x, inner._replace(tile=1 << 30))
        )


# Between them they use most lines of the rules.
QUICK = """
    argmax, cumulative sums, custom reduction, dynamic slices, dynamic updates, gathers of slices,
    max pooling, pads, products, ragged product, scatters of slices, strided convolution,
    strided slices, top_k, while under vmap
    """
QUICK = {name.strip() for name in QUICK.split(",")}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in OPERATIONS]
)
def test_the_tiles_of_each_index_make_up_the_whole(name, monkeypatch):
    if name in NEED_LIBRARIES and controls.ACTIVE:
        pytest.skip("the stand-in has no CUDA libraries")
    a = normal(23, 17, rng=np.random.default_rng(0)) * 2
    inputs = [Value(a.shape, a.dtype, Home.HOST)]
    platform = jaxprs.platform_of(jax.devices()[0])
    graph = lower.lower(jax.make_jaxpr(OPERATIONS[name])(a), inputs, platform, lambda _: Home.HOST)
    verify(graph)
    seen, loops = set(), {}
    for node in graph.nodes:
        is_new = (kind := (node.op.name, node.op.key, *map(repr, node.inputs))) not in seen
        seen.add(kind)
        is_trivial = table.has(node, table.Trait.ELEMENTWISE | table.Trait.REPEATS)
        if is_new and (not is_trivial or node.op.name == "iota"):
            loops[node] = [in_a_loop(node, x, monkeypatch) for x in table.indices_of(node)]
    cut = [each for found in loops.values() for _, each in found]
    assert any(node.op.loop for each in cut for node in each.nodes)
    for each in cut:
        verify(each)

    @jax.jit
    def pairs(a):
        found = []

        def apply(node, operands):
            whole, given = node.op.apply(*operands), dict(zip(node.inputs, operands, strict=True))
            for values, each in loops.get(node, ()):
                arrays = [given[value] for value in values]
                found.append(
                    (evaluate(each.nodes, each.inputs, each.result_values(), arrays), list(whole))
                )
            return whole

        evaluate(graph.nodes, inputs, [], [a], apply)
        return found

    for tiled, whole in pairs(a):
        assert_close(tiled, whole)


@pytest.mark.parametrize("dtype", slow_after(1, [np.uint32, np.uint64, np.uint16, np.uint8]))
def test_random_bits_equal_jits(dtype):
    def draw(key):
        return jax.random.bits(key, (5, 301, 67), dtype), jax.random.bits(key, (70_001,), dtype)

    with jax.enable_x64(dtype == np.uint64):
        found = jplace.offload(draw, budget=96 * KIB)(jax.random.key(3))
        assert_close(found, jax.jit(draw)(jax.random.key(3)))


def test_random_bits_past_the_four_billionth_equal_jaxs_hash_of_their_numbers():
    shape, key = (3, 100_003, 70_001), jax.random.key(3)
    found = jplace.offload(lambda key: jax.random.bits(key, shape)[2, -3:], budget="64MiB")(key)
    numbers = np.arange(np.prod(shape) - 3 * shape[2], np.prod(shape), dtype=np.uint64)
    halves = (numbers >> np.uint64(32)).astype(np.uint32), numbers.astype(np.uint32)
    first, second = random.threefry2x32_p.bind(*jax.random.key_data(key), *halves)
    np.testing.assert_array_equal(np.ravel(found), first ^ second)


def test_random_bits_are_refused_if_jax_draws_them_otherwise(monkeypatch):
    hashed = random._hashed
    monkeypatch.setattr(random, "_agreement", {})
    monkeypatch.setattr(random, "_hashed", lambda *args: ~hashed(*args))
    with pytest.raises(jplace.OutOfMemoryError, match="random_bits"):
        jplace.offload(lambda key: jax.random.bits(key, (300, 300)), budget="64KiB")(
            jax.random.key(0)
        )


@pytest.mark.parametrize("kind", slow_after(1, ["rbg", "not partitionable"]))
def test_other_generators_stay_whole(kind):
    def draw(key):
        return jax.vmap(lambda key: jax.random.bits(key, (3000,)))(jax.random.split(key, 4)).max(0)

    key = jax.random.key(0, impl="rbg" if kind == "rbg" else None)
    with jax.threefry_partitionable(kind == "rbg"):
        assert_close(jplace.offload(draw, budget="400KiB")(key), jax.jit(draw)(key))
        with pytest.raises(jplace.OutOfMemoryError, match="random_bits"):
            jplace.offload(draw, budget="10KiB")(key)


def test_a_cumulative_sum_of_bfloat16_keeps_growing():
    found = jplace.offload(jnp.cumsum, budget="64KiB")(np.ones(100_000, jnp.bfloat16))
    assert_close(found, np.arange(1, 100_001, dtype=np.float32).astype(jnp.bfloat16), 0)
