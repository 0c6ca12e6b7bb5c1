"""Compares `put` and `copy` with `jax.device_put`. A program, since it needs four devices."""

import contextlib
import itertools
import sys
import warnings

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh

import jplace
import jplace.testing
from tests.ways_in import CALLS
from tools.cuda_standin import controls

warnings.simplefilter("error")
jplace.configure(virtual_gpus=0 if controls.ACTIVE else 4, cpu_devices=4, preallocate=False)
GPUS, CPUS = jax.devices(), jax.devices("cpu")
P = jax.P
SHARE = float(sys.argv[1])  # Of each comparison's examples.


def shardings(devices):
    grid = np.array(devices).reshape(2, 2)
    one_axis = [Mesh(each, "a") for each in (devices, devices[::-1], devices[2:], devices[1:2])]
    one_axis.append(Mesh(devices, "a", axis_types=(AxisType.Explicit,)))
    two_axes = [Mesh(grid, ("a", "b")), Mesh(grid.T, ("a", "b"))]
    two_axes.append(Mesh(grid, ("a", "b"), axis_types=(AxisType.Explicit, AxisType.Auto)))
    specs = [P(), P("a"), P(None, "a")]
    named = [
        *itertools.product(one_axis, specs),
        *itertools.product(two_axes, [*specs, P("b"), P("a", "b"), P(("a", "b")), P("b", "a")]),
    ]
    single = [jax.sharding.make_single_device_sharding(device) for device in devices[:2]]
    return st.sampled_from(single) | st.sampled_from([jax.NamedSharding(*pair) for pair in named])


SHARDINGS = st.builds(
    lambda sharding, kind: sharding.with_memory_kind(kind),
    st.one_of(shardings(GPUS), shardings(GPUS), shardings(CPUS)),
    st.sampled_from(["device", "device", "pinned_host"]),
)
negate = jax.jit(jnp.negative)


def facts(array):
    found = {
        "type": jax.typeof(array),
        "dtype": array.dtype,
        "weak type": array.weak_type,
        "sharding": array.sharding,
        "memory kind": array.sharding.memory_kind,
        "committed": array.committed,
        "shards": {
            s.device: (s.index, np.array(s.data).tobytes()) for s in array.addressable_shards
        },
    }
    if array.sharding.memory_kind == "device":
        following = negate(array)
        found["next operation"] = following.sharding, following.committed
    return found


def examples(count):
    return hypothesis.settings(
        max_examples=int(count * SHARE),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


@examples(600)
@hypothesis.given(
    call=st.sampled_from([jplace.put, jplace.copy]),
    origin=st.sampled_from(["numpy", "uncommitted", "committed"]),
    home=SHARDINGS,
    target=SHARDINGS,
    dtype=st.sampled_from([np.float32, np.float32, np.float64, np.int64, jnp.bfloat16, "weak"]),
    rows=st.sampled_from([4, 4, 4, 1 << 14]),
)
def compare(call, origin, home, target, dtype, rows):
    values = np.arange(rows * 8).reshape(rows, 8).astype(np.float32 if dtype == "weak" else dtype)
    source = values
    if origin != "numpy":
        with jax.default_device(min(home.device_set, key=lambda device: device.id)):
            source = jnp.full(values.shape, 2.5) if dtype == "weak" else jnp.asarray(values)
        assert not source.committed
    # JAX cannot make every move from every layout, so the oracle starts from where it can.
    expected = facts(jax.device_put(source, target))
    if origin == "committed":
        source = jax.device_put(source, home)
    placed = call(source, target)
    if call is jplace.copy and origin != "numpy":
        source.delete()
    elif origin == "numpy":
        source[:] = 0
    found = facts(placed)
    assert found == expected, [name for name in expected if found[name] != expected[name]]


def compare_numbers():
    for target in (jplace.GPUPlace(1).sharding, jax.NamedSharding(Mesh(GPUS, "a"), P())):
        for number, x64 in itertools.product((1, 2.5, 1j, np.float16(3)), (False, True)):
            with jax.enable_x64(x64):
                assert facts(jplace.put(number, target)) == facts(jax.device_put(number, target))


AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = st.builds(
    lambda order, types: Mesh(np.array(GPUS)[order].reshape(2, 2), ("a", "b"), axis_types=types),
    st.sampled_from([[0, 1, 2, 3], [3, 1, 0, 2]]),
    st.sampled_from(list(itertools.product([AUTO, EXPLICIT], repeat=2))),
)
SPECS = st.sampled_from([P(), P("a"), P(None, "b"), P("a", "b"), P("b", "a"), P(("a", "b"))])
SPACES = st.sampled_from([jax.memory.Space.Host, jax.memory.Space.Device])
OUTLINES = st.recursive(
    st.just(0),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from("xyz"), inner, min_size=1)
    ),
    max_leaves=5,
)


def prefix_of(draw, outline, targets):
    """A target for the whole of `outline`, or one such prefix for each of its children."""
    if outline == 0 or draw(st.integers(0, 3)) == 0:
        return draw(targets)
    children, structure = jax.tree.flatten(outline, lambda node: node is not outline)
    return structure.unflatten([prefix_of(draw, child, targets) for child in children])


def filled(outline, make):
    counter = itertools.count()
    values = np.arange(32, dtype=np.float32).reshape(4, 8)
    return jax.tree.map(lambda _: make(values + next(counter)), outline)


def is_mixed(mesh):
    return len(set(mesh.axis_types)) > 1


def in_space(sharding, space):
    return sharding.with_memory_kind("pinned_host" if space is jax.memory.Space.Host else "device")


def spelled_out(array):
    """`facts`, with the sharding as what each device has: JAX respells a spec at will."""
    found = facts(array)
    del found["sharding"]
    found.pop("next operation", None)
    return found


@examples(300)
@hypothesis.given(st.data(), st.sampled_from(list(CALLS)), OUTLINES, MESHES, st.booleans())
def compare_trees(data, call, outline, mesh, has_mesh):
    def source(values):
        if (spec := data.draw(st.none() | SPECS)) is None:
            return values
        return jax.device_put(values, jax.NamedSharding(mesh, spec))

    named = SPECS.map(lambda spec: jax.NamedSharding(mesh, spec))
    targets = st.one_of(named, SPACES, SPECS if has_mesh else st.sampled_from(GPUS), SHARDINGS)
    tree, target = filled(outline, source), prefix_of(data.draw, outline, targets)

    def expected(leaf, to):
        if isinstance(to, jax.memory.Space) and isinstance(leaf, jax.Array) and is_mixed(mesh):
            to = in_space(leaf.sharding, to)  # JAX ignores a space on such a mesh.
        return jax.device_put(leaf if isinstance(to, jax.memory.Space) else np.array(leaf), to)

    with jax.set_mesh(mesh) if has_mesh else contextlib.nullcontext():
        wanted = jax.tree.map(expected, tree, jax.tree.broadcast(target, tree))
        placed = CALLS[call](tree, target)
        if jax.tree.leaves(tree):
            jplace.testing.assert_on(placed, target)
    assert jax.tree.map(spelled_out, placed) == jax.tree.map(spelled_out, wanted)


@examples(120)
@hypothesis.given(st.data(), OUTLINES, MESHES, st.booleans())
def compare_under_jit(data, outline, mesh, has_mesh):
    """The result is an eager `device_put`'s. Under jit, that leaves Auto axes to the compiler, so
    there it is the oracle for the traced types only."""
    # Where one dimension has both kinds of axes, JAX puts the Explicit one first.
    specs = SPECS.filter(lambda spec: mesh.axis_types != (AUTO, EXPLICIT) or spec != P(("a", "b")))
    # From replicas no device needs another's data, and the stand-in has no collectives.
    homes = st.just(P()) if controls.ACTIVE else specs
    kinds = st.sampled_from(["device"] if is_mixed(mesh) else ["device", "device", "pinned_host"])
    targets = st.builds(lambda s, kind: jax.NamedSharding(mesh, s, memory_kind=kind), specs, kinds)
    targets |= st.nothing() if is_mixed(mesh) else SPACES
    tree = filled(outline, lambda x: jax.device_put(x, jax.NamedSharding(mesh, data.draw(homes))))
    target = prefix_of(data.draw, outline, targets | specs if has_mesh else targets)

    def traced(tree):
        ours, theirs = jplace.put(tree, target), jax.device_put(tree, target)
        assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
        return ours

    def expected(leaf, to):
        is_space = isinstance(to, jax.memory.Space)
        return jax.device_put(np.array(leaf), in_space(leaf.sharding, to) if is_space else to)

    with jax.set_mesh(mesh) if has_mesh else contextlib.nullcontext():
        placed = jax.jit(traced)(tree)
        wanted = jax.tree.map(expected, tree, jax.tree.broadcast(target, tree))
    assert jax.tree.map(spelled_out, placed) == jax.tree.map(spelled_out, wanted)


PARTS = {
    "shardings": [compare, compare_numbers],
    "trees": [compare_trees],
    "jit": [compare_under_jit],
}

if __name__ == "__main__":
    for name in sys.argv[2:] or PARTS:
        for check in PARTS[name]:
            check()
    print("put agrees with device_put")
