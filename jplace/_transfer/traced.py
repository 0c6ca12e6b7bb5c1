"""`put` under a transformation."""

import contextlib
from typing import Any

import jax
import numpy as np

from jplace._backend import devices
from jplace._backend.jax import thread_state
from jplace._backend.jax.eager_call import EAGER_CALL, BeingRecordedError
from jplace._base.trees.kinds import Kind, kind_of
from jplace._place.current import as_place
from jplace._transfer import targets
from jplace._transfer.leaves import BadLeafError, is_float
from jplace._transfer.preferred import MemoryType, PreferredMemory
from jplace._transfer.sending import send_leaves
from jplace._transfer.sources import Owner, SourceTree, check_tree
from jplace._transfer.targets import Space, TargetLike


def tracer_positions(tree: SourceTree) -> list[int]:
    return [n for n, leaf in enumerate(tree.leaves) if kind_of(leaf) is Kind.TRACER]


def put_traced(tree: SourceTree, target: TargetLike, dtype: np.dtype | None) -> Any:
    traced = tracer_positions(tree)
    if dtype is not None:
        tree = tree.converting(dtype)
    if not thread_state.staging():
        with contextlib.suppress(BeingRecordedError):
            return tree.structure.unflatten(_move(tree, traced, target, dtype))
    return tree.structure.unflatten(_record(tree, traced, target, dtype))


def _for_jax(tree: SourceTree, positions: list[int], target: TargetLike) -> list[Any]:
    """What `jax.device_put` takes for the leaf at each position. None leaves it where it is."""
    if targets.is_tree(target):
        given = targets.for_each_leaf(tree, target, positions)
    else:
        is_place = target is None and jax.sharding.get_abstract_mesh().empty
        one = as_place(None) if is_place else Space.Device if target is None else target
        given = [one] * len(tree.leaves)
    found = []
    for position in positions:
        each = given[position]
        if isinstance(each, PreferredMemory):
            if each.memory_type is not MemoryType.DEFAULT:
                reason = f"is under a transformation, where the wish for {each} cannot fall back."
                tree.refuse(position, BadLeafError(f"{reason} Give it a place."))
            each = None
        elif isinstance(each, jax.P):
            each = targets.on_current_mesh(each, may_be_abstract=True)
        elif isinstance(each, Space):
            targets.as_target(each)  # Refuses one that names no memory.
        elif targets.is_place(each):
            each = as_place(each).sharding
        found.append(each)
    return found


def _record(
    tree: SourceTree, traced: list[int], target: TargetLike, dtype: np.dtype | None
) -> list[Any]:
    leaves = list(tree.leaves)
    for position, data, given, weak, owner in tree.sources:
        if owner is not Owner.JAX:
            leaves[position] = data.item() if weak and not data.ndim else data.astype(given)
    positions = [*traced, *(source.position for source in tree.sources)]
    for position, to in zip(positions, _for_jax(tree, positions, target), strict=True):
        if isinstance(jax.typeof(leaves[position]), jax.core.ShapedArray):  # Not a token.
            leaves[position] = _recorded(leaves[position], to, dtype)
    return leaves


def _recorded(leaf: Any, to: Any, dtype: np.dtype | None) -> Any:
    """Conversion and resharding happen on the device, between the moves from and to the host."""
    sharding = to.sharding if targets.is_format(to) else to
    if sharding is None or isinstance(sharding, Space):
        space = jax.typeof(leaf).memory_space if sharding is None else sharding
    else:
        space = (
            Space.Device if sharding.memory_kind in (None, devices.DEVICE_MEMORY) else Space.Host
        )
    converts, reshards = _needs_converting(leaf, dtype), _applies_under_jit(sharding)
    if converts or reshards:
        leaf = _in_space(leaf, Space.Device)
        leaf = leaf.astype(dtype) if converts else leaf
        leaf = _resharded(leaf, sharding) if reshards else leaf
    return _in_space(leaf, space)


def _in_space(leaf: Any, space: Any) -> Any:
    home = jax.typeof(leaf).memory_space
    if home == space and jax.sharding.get_abstract_mesh().manual_axes:
        return jax.device_put(leaf)  # Outside jit, shard_map refuses any target.
    # Without `src`, JAX leaves the gradient in the target's memory, and then rejects it.
    return jax.device_put(leaf, space, src=home)


def _needs_converting(leaf: Any, dtype: np.dtype | None) -> bool:
    if dtype is None or not isinstance(aval := jax.typeof(leaf), jax.core.ShapedArray):
        return False
    return is_float(aval.dtype) and (aval.dtype != dtype or aval.weak_type)


def _applies_under_jit(sharding: Any) -> bool:
    """A program runs on its own devices, and inside `shard_map` each has only its shard."""
    if not isinstance(sharding, jax.NamedSharding) or jax.sharding.get_abstract_mesh().manual_axes:
        return False
    return bool(sharding.num_devices > 1 or sharding.mesh.explicit_axes)


def _resharded(leaf: Any, sharding: jax.NamedSharding) -> Any:
    """`device_put` sets only the Explicit axes under jit, so a constraint sets the Auto ones."""
    mesh: Any = sharding.mesh
    leaf = jax.device_put(leaf, jax.NamedSharding(mesh, sharding.spec))
    has_devices = isinstance(mesh, jax.sharding.Mesh) or mesh == jax.sharding.get_abstract_mesh()
    if not (mesh.auto_axes and has_devices):
        return leaf
    axes = (part if isinstance(part, tuple) else (part,) for part in sharding.spec.partitions)
    auto = [tuple(name for name in names if name in mesh.auto_axes) or None for names in axes]
    return jax.lax.with_sharding_constraint(leaf, jax.NamedSharding(mesh, jax.P(*auto)))


def _move(
    tree: SourceTree, traced: list[int], target: TargetLike, dtype: np.dtype | None
) -> list[Any]:
    """Really moves the data, within the memory limits: grad and vmap run operations eagerly."""
    tracers = [tree.leaves[position] for position in traced]
    tracers = [x.astype(dtype) if _needs_converting(x, dtype) else x for x in tracers]
    leaves: list[Any] = []
    homes: list[jax.sharding.Sharding | None] = []

    def move(*arrays: Any) -> list[Any]:
        """Takes the arrays behind the tracers, with vmap's axes in them."""
        behind = [check_tree(array).sources for array in arrays]  # Each may be NumPy's, too.
        homes[:] = [getattr(array, "sharding", None) for array in arrays]
        sources = [s._replace(position=traced[n]) for n, found in enumerate(behind) for s in found]
        whole = tree._replace(sources=sorted([*tree.sources, *sources]))
        with thread_state.eagerly():
            leaves[:] = send_leaves(whole, targets.choices_for(whole, targets.as_target(target)))
        moved = [leaves[traced[n]] if behind[n] else array for n, array in enumerate(arrays)]
        shardings[:] = [getattr(array, "sharding", None) for array in moved]
        return moved

    def move_tangent(n: int, tangent: Any) -> Any:
        return jax.device_put(tangent, shardings[n], src=homes[n])  # The gradient goes back there.

    shardings = _for_jax(tree, traced, target)
    if (call := EAGER_CALL.found) is not None:
        moved = call(move, move_tangent, tracers)
    else:
        moved = jax.device_put(tracers, shardings)
        move()
    for position, tracer in zip(traced, moved, strict=True):
        leaves[position] = tracer
    return leaves
