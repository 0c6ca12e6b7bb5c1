"""Trees of targets, specs, spaces, meshes and layouts. `put_oracle.py` compares them with JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh

import jplace
from jplace import PlaceError, PreferredMemory, TransferError
from jplace.testing import assert_no_leak, assert_on
from tests.processes import script
from tests.support import KIB, MIB, floats, room_for
from tests.ways_in import CALLS
from tools.cuda_standin.controls import copies, counting

P, Space = jax.P, jax.memory.Space
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def cpu_mesh(kind=AxisType.Auto, step=1):
    return Mesh(jax.devices("cpu")[::step], "x", axis_types=(kind,))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
def mesh(request):
    return cpu_mesh(request.param)


@every_call
def test_a_target_for_each_subtree(call, gpu, other):
    x, there = np.ones(2), jplace.put(np.ones(2), other)
    tree = {"a": [x, x], "b": (x, there, 2), "c": {"new": x, "old": there}, "text": "t", "no": None}
    target = {"a": "cpu:1", "b": [0, "pinned", gpu.device], "c": None, "text": None, "no": "cpu"}
    moved = call(tree, target)
    found = jax.tree.map(lambda x: x if isinstance(x, str) else str(jplace.place_of(x)), moved)
    assert found == {
        "a": ["cpu:1", "cpu:1"],
        "b": ("gpu:0", "gpu_pinned", "gpu:0"),
        "c": {"new": "gpu:0", "old": str(other)},
        "text": "t",
        "no": None,
    }
    assert_on(moved, target)


@every_call
@pytest.mark.parametrize(
    ("target", "text"),
    [
        ({"a": "cpu"}, r"nothing for tree\['b'\]"),
        ({"a": "cpu", "b": "cpu", "c": "cpu"}, r"names tree\['c'\]"),
        ({"a": "cpu", "b": ["cpu"]}, r"nothing for tree\['b'\]\[1\]"),
        ({"a": ["cpu"], "b": "cpu"}, r"container where tree\['a'\] is a single array"),
        (["cpu", "cpu"], r"nothing for tree\['a'\]"),
        ({"a": "cpu", "b": ["cpu", "gup"]}, "'gup' is not a place"),
        ({"a": "cpu", "b": 2.5}, "2.5 is not a place"),
        ({"a": "cpu", "b": True}, "True is not a place"),
        ({"a": "cpu", "b": 99}, "gpu:99 is not available"),
        ({"a": "cpu", "b": P("x")}, r"\('x',\) needs a mesh"),
        (P("x"), "jax.set_mesh"),
        (Space.Any, "names no memory"),
    ],
)
def test_a_bad_target_is_named_and_nothing_happens(call, target, text, gpu, transfers):
    tree = {"a": jnp.ones(2), "b": [np.ones(2), np.ones(2)]}
    transfers.before = pytest.fail
    pytest.raises(PlaceError, call, tree, target).match(text)
    pytest.raises(PlaceError, jplace.put, tree, target, donate=True).match(text)
    assert not tree["a"].is_deleted()


def test_a_bad_target_for_data_to_come_raises_at_once(mesh):
    pytest.raises(PlaceError, jplace.prefetch, [], {"x": ["gpu:99"]})
    pytest.raises(PlaceError, jplace.prefetch, [], {"x": P("x")})
    pytest.raises(PlaceError, jplace.place_outputs, abs, {"x": "gup"})
    with jax.set_mesh(mesh):
        pytest.raises(PlaceError, jplace.put, 1, P("y")).match(r"axes are \('x',\)")
        with pytest.raises(PlaceError, match=r"The target of tree\[0\]"):
            jplace.put([np.ones((2, 2))], [P("x", "x")])
    script(
        """
        assert jplace.Place(1) == jplace.GPUPlace(1)
        jplace.place_outputs(abs, {"a": 1, "b": jax.P("x"), "c": jax.memory.Space.Host})
        jplace.configure(cpu_devices=3)  # JAX has not started.
        """
    )


def test_an_index_is_a_place_everywhere(gpu):
    assert jplace.Place(np.int64(0)) == jplace.DeviceContextPool([0]).get(0).place == gpu
    with jplace.place_guard(0) as place:
        assert place == jplace.OffloadStore(0, "1KiB").place == gpu


@every_call
def test_the_whole_call_lands_or_nothing_does(call, gpu):
    tree = [floats(KIB), floats(KIB), floats(KIB)]
    for last in ("cpu", PreferredMemory("cpu")):
        with assert_no_leak(gpu), assert_no_leak("cpu:1"), jplace.memory_limit("cpu", 0):
            caught = pytest.raises(
                jplace.OutOfMemoryError, call, tree, [PreferredMemory("gpu"), "cpu:1", last]
            )
    assert "cpu cannot take" in str(caught.value)


def test_each_wish_falls_back_by_itself_after_the_requirements(gpu):
    target = [PreferredMemory("gpu"), gpu, PreferredMemory("cpu", 1)]
    with room_for(gpu, 3 * MIB), pytest.warns(jplace.FallbackWarning, match="used gpu_pinned"):
        moved = jplace.put([floats(2 * MIB)] * 3, target)
    assert_on(moved, ["gpu_pinned", gpu, "cpu:1"])
    assert_on(moved, target)


@every_call
def test_no_target_under_a_mesh(call, mesh, gpu):
    split = jax.device_put(np.ones(4), jax.NamedSharding(mesh, P("x")))
    reverse = jax.device_put(np.ones(4), jax.NamedSharding(cpu_mesh(step=-1), P("x")))
    pinned = jplace.put(split, Space.Host)
    tree = [np.ones(4), 1.0, jnp.ones(4), jplace.put(np.ones(4), gpu), split, pinned, reverse]
    key = jplace.put(jax.random.key(0), gpu)
    with jax.set_mesh(mesh):
        moved, moved_key = call((tree, key), None)
        assert jax.jit(sum)(moved).tolist() == [7] * 4
        assert moved[4].sharding == moved[5].sharding == split.sharding
        assert jax.random.uniform(moved_key).devices() == set(mesh.devices.flat)
        assert_on(moved, None)
        pytest.raises(AssertionError, assert_on, tree[3], None).match("current mesh")
        assert jax.jit(sum)(call(tree[:3], [None] * 3)).tolist() == [3] * 4


def test_prefetch_keeps_the_mesh_of_its_call(mesh):
    with jax.set_mesh(mesh):
        items = jplace.prefetch([{"x": np.ones(4)}] * 5, {"x": P("x")}, size=1)
    assert {item["x"].sharding for item in items} == {jax.NamedSharding(mesh, P("x"))}


def test_a_spec_under_transformations(mesh):
    def loss(x):
        return (jplace.put({"x": x}, {"x": P("x")}, dtype=jnp.bfloat16)["x"] ** 2).sum()

    with jax.set_mesh(mesh):
        x = jnp.arange(4.0)
        for gradient in (jax.grad(loss), jax.jit(jax.grad(loss))):
            found = gradient(x)
            assert (found.tolist(), jax.typeof(found)) == ([0, 2, 4, 6], jax.typeof(x))
        assert (
            jax.vmap(lambda x: jplace.put(x, Space.Host))(x).sharding.memory_kind == "pinned_host"
        )
        inside = jax.shard_map(lambda x: jplace.put(x, None) + 1, in_specs=P("x"), out_specs=P("x"))
        assert jax.jit(inside)(jplace.put(x, P("x"))).tolist() == [1, 2, 3, 4]
    with pytest.raises(PlaceError, match="needs a mesh"):
        jax.jit(loss)(np.ones(2))
    with pytest.raises(TransferError, match=r"tree\[0\] .* cannot fall back"):
        jax.jit(lambda x: jplace.put([x], [PreferredMemory("gpu")]))(1.0)


def test_what_has_no_memory_of_its_own_passes(mesh):
    token = jax.lax.create_token()
    assert jplace.put([token, mesh], "cpu") == [token, mesh]
    assert type(jax.jit(lambda token: jplace.put(token, "cpu"))(token)) is type(token)
    with jax.set_mesh(mesh):
        eager = jax.shard_map(jplace.put, in_specs=P("x"), out_specs=P("x"))
        assert eager(jplace.put(np.ones(2), P("x"))).tolist() == [1, 1]


def test_a_dtype_in_place_of_the_target():
    pytest.raises(PlaceError, jplace.put, 1.0, jnp.bfloat16).match("dtype=")
    pytest.raises(PlaceError, jplace.put, 1.0, cpu_mesh()).match("NamedSharding")


def test_none_in_a_tree_leaves_a_tracer_where_it_is(gpu):
    pinned = jplace.put(np.ones(2), "gpu_pinned")
    found = jax.jit(lambda x: jplace.put([x, x, np.ones(2)], [None, Space.Device, None]))(pinned)
    assert_on(found, ["gpu_pinned", gpu, gpu])


def test_assert_on_fails_for_each_kind_of_target(mesh, gpu):
    split = jax.NamedSharding(mesh, P("x"))
    x = jplace.put(np.ones((2, 2)), split)
    assert_on(x, jax.NamedSharding(mesh, P("x", None)))
    for target in (
        split.update(spec=P(None, "x")),
        split.update(spec=P("x", None, None)),
        split.with_memory_kind("pinned_host"),
        jax.NamedSharding(cpu_mesh(step=-1), P("x")),
        Space.Host,
        PreferredMemory("gpu"),
        gpu,
    ):
        with pytest.raises(AssertionError, match=r"tree\['b'\] is on Named.* \[0, 1\], not on"):
            assert_on({"a": x, "b": x}, {"a": split, "b": target})
    for target in (split, Space.Device, PreferredMemory()):
        pytest.raises(AssertionError, assert_on, np.ones((2, 2)), target).match("is on cpu")
    pytest.raises(PlaceError, assert_on, {"a": x}, {"b": split})


@every_call
def test_a_layout(call, gpu):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    columns = Format(Layout((1, 0)), gpu.sharding)
    for source in (values, jplace.put(values, gpu), jplace.put(values, "cpu")):
        moved = call(source, columns)
        assert moved.format.layout.major_to_minor == (1, 0)
        np.testing.assert_array_equal(jplace.to_numpy(moved), values)
    assert_on(moved, moved.format)
    assert jplace.put(moved, moved.format) is moved
    pytest.raises(AssertionError, assert_on, jplace.put(values, gpu), moved.format)
    assert_on(call(values, Format(None, jplace.CPUPlace(1).sharding)), "cpu:1")


def terms(array):
    return [np.array(shard.data).tolist() for shard in array.addressable_shards]


@every_call
def test_unreduced_arrays(call, gpu):
    mesh = cpu_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        rows = jplace.put(np.array([[1.0, 2.0], [10.0, 20.0]]), P("x"))
        partial = jnp.einsum("ij,ij->j", rows, jnp.ones_like(rows), out_sharding=P(unreduced={"x"}))
    assert terms(partial) == [[1, 2], [10, 20]]
    for target in (partial.sharding, Space.Host, [None]):
        (moved,) = call([partial], target)
        assert (terms(moved), moved.sharding.spec) == (terms(partial), partial.sharding.spec)
        assert_on([moved], target)
    for target in (gpu, jax.NamedSharding(mesh, P()), jax.NamedSharding(mesh, P("x"))):
        assert call(partial, target).tolist() == [11, 22]
    assert jplace.to_numpy(call(partial, Space.Host)).tolist() == [11, 22]
    made = call(np.array([3.0, 4.0]), partial.sharding)
    assert (jax.typeof(made), jplace.to_numpy(made).tolist()) == (jax.typeof(partial), [3, 4])
    half = jplace.put(partial, partial.sharding, dtype=jnp.bfloat16, donate=True)
    assert (half.dtype, terms(half)) == (jnp.bfloat16, [[1, 2], [10, 20]])
    assert partial.is_deleted()


def test_an_unreduced_array_is_counted_while_it_lives():
    target = jax.NamedSharding(cpu_mesh(AxisType.Explicit), P(None, unreduced={"x"}))
    with jplace.memory_limit("cpu:1", KIB):
        kept = jplace.put(floats(KIB), target)
        pytest.raises(jplace.OutOfMemoryError, jplace.put, 1.0, "cpu:1")
        del kept
        jplace.put(1.0, "cpu:1")


def test_jaxs_own_host_values(gpu):
    program = jax.make_jaxpr(lambda x: (x * 2.5, x + np.ones(2)))(np.ones(2))
    literals = [v.val for eqn in program.eqns for v in eqn.invars if hasattr(v, "val")]
    literals += [v.val for v in jax.make_jaxpr(lambda: (2, 2.5))().jaxpr.outvars]
    assert len(literals) >= 3
    for value in (*literals, *program.consts):
        moved = jplace.put(value, gpu)
        assert jax.typeof(moved) == jax.typeof(jax.device_put(value, gpu.sharding))


@pytest.mark.standin
@pytest.mark.parametrize("before", [P("x"), P(), P(None, "x")], ids=str)
@pytest.mark.parametrize("after", [P("x"), P(), P(None, "x")], ids=str)
def test_another_order_of_the_same_gpus_stays_off_the_host(before, after):
    values = np.arange(1 << 16, dtype=np.float32).reshape(256, 256)
    source = jplace.copy(values, jax.NamedSharding(Mesh(jax.devices(), "x"), before))
    target = jax.NamedSharding(Mesh(jax.devices()[::-1], "x"), after)
    with counting() as counts:
        moved = jplace.put(source, target).block_until_ready()
    on_the_bus = [n for name, n in copies(counts).items() if "pinned" in name or "pageable" in name]
    assert sum(count.nbytes for count in on_the_bus) < KIB  # A new program's constants.
    source.delete()
    assert moved.sharding == target
    np.testing.assert_array_equal(jplace.to_numpy(moved), values)


def test_another_order_under_a_mesh(mesh):
    target = jax.NamedSharding(cpu_mesh(step=-1), P(None, "x"))
    with jax.set_mesh(mesh):
        for values in (np.arange(8).reshape(2, 4), np.ones((0, 2)), np.ones((2, 0))):
            moved = jplace.put(jplace.put(values, P("x")), target)
            assert (moved.sharding, moved.tolist()) == (target, values.tolist())
