"""Simpler forms of slices, gathers and scatters of large arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from jplace._backend.jax.arrays import is_key
from jplace._offload.ir import boxes, ops
from jplace._offload.ir.boxes import Box, Shape
from jplace._offload.ir.graph import Home, Node, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.rules.indexing import signed

if TYPE_CHECKING:
    from jplace._offload.passes.lower import Lowering

_Mode = lax.GatherScatterMode
_CASTS = ("convert_element_type", "copy", "optimization_barrier")


def _before_casts(to: "Lowering", value: Value) -> tuple[Value, list[Node]]:
    casts: list[Node] = []
    while (maker := to.makers.get(value)) is not None and maker.op.name in _CASTS:
        casts.insert(0, maker)
        value = maker.inputs[0]
    return value, casts


def _picked(to: "Lowering", node: Node, limits: Limits, take: Any) -> Value | None:
    """Rows of a large host array, or of a cast of one. The host picks them before the cast."""
    (table, *indices), (output,) = node.inputs, node.outputs
    source, casts = _before_casts(to, table)
    is_worth_it = output.size <= table.size or not (
        limits.is_large(output) or limits.can_hold(table)
    )
    if not (source.is_on_host and limits.is_large(table) and is_worth_it) or is_key(table.dtype):
        return None
    rows = to.one(ops.host_op(node.op.name, take), [source, *indices], output.shape)
    for cast in casts:
        if cast.op.name == "optimization_barrier":
            rows = to.one(cast.op, [rows], rows.shape)
        rows = to.converted(rows, cast.outputs[0].dtype)
    return rows


def window_on_host(to: "Lowering", node: Node) -> Value | None:
    box = ops.window_box(node)
    return None if box is None else to.window(to.downloaded(node.inputs[0]), box)


def dynamic_slice(to: "Lowering", node: Node, limits: Limits) -> list[Value] | None:
    if (box := ops.window_box(node)) is not None:
        return [to.window(node.inputs[0], box)] if node.inputs[0].is_on_host else None
    rows = _picked(to, node, limits, functools.partial(_slice, node.outputs[0].shape))
    return None if rows is None else [rows]


def _slice(sizes: Shape, operand: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    box = ops.fixed_box(operand.shape, sizes, [ops.literal(x, x.dtype) for x in starts])
    assert box is not None
    return np.array(operand[boxes.index(box)])


def gather(to: "Lowering", node: Node, limits: Limits) -> list[Value] | None:
    params, (table, indices) = node.op.params, node.inputs
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    if indices.size == indices.shape[-1] and limits.is_large(node.outputs[0]):
        return _one_slice(to, node)
    rows = _picked(to, node, limits, functools.partial(_take, numbers, sizes))
    if rows is None or params["mode"] is not _Mode.FILL_OR_DROP:
        return None if rows is None else [rows]

    def filled(clipped: Any, indices: Any) -> Sequence[Any]:
        indices, inside = signed(indices), jnp.ones(indices.shape[:-1], bool)
        for column, axis in enumerate(numbers.start_index_map):
            starts = indices[..., column]
            inside &= (starts >= 0) & (starts <= table.shape[axis] - sizes[axis])
        batch = [n for n in range(clipped.ndim) if n not in numbers.offset_dims]
        fill = lax.broadcast(np.asarray(params["fill_value"], clipped.dtype), clipped.shape)
        return [lax.select(lax.broadcast_in_dim(inside, clipped.shape, batch), clipped, fill)]

    return to.call(filled, rows, indices)


def _take(numbers: Any, sizes: Shape, operand: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The gather in NumPy, with indices out of range clipped."""
    batch = indices.shape[:-1]
    windows = sliding_window_view(operand, sizes)
    starts: list[Any] = [np.zeros(batch, np.intp)] * operand.ndim
    for column, axis in enumerate(numbers.start_index_map):
        starts[axis] = np.clip(indices[..., column].astype(np.int64), 0, windows.shape[axis] - 1)
    grid = np.indices(batch, sparse=True)
    for axis, paired in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        starts[axis] = grid[paired]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [size for axis, size in enumerate(windows.shape[operand.ndim :]) if axis not in gone]
    # With a leading axis, so that even one index makes a copy: the operand may be overwritten.
    taken = windows[tuple(np.asarray(start)[None] for start in starts)].reshape((*batch, *kept))
    offsets = range(len(batch), len(batch) + len(numbers.offset_dims))
    return np.moveaxis(np.asarray(taken), offsets, numbers.offset_dims)


def _constant(to: "Lowering", value: Value) -> np.ndarray | None:
    """JAX builds the index of `x.at[1:-1]` from literals, with a few small operations."""
    if value.constant is not None:
        return value.constant if value.home is Home.LITERAL else None
    maker = to.makers.get(value)
    if maker is None or maker.op.name not in (
        "broadcast_in_dim",
        "concatenate",
        "reshape",
        *_CASTS[:2],
    ):
        return None
    parts = [_constant(to, each) for each in maker.inputs]
    if any(part is None for part in parts) or (len(parts) > 1 and value.size != max(value.shape)):
        return None
    flat = np.concatenate([np.ravel(part) for part in parts])  # type: ignore[arg-type]
    return np.resize(flat, value.size).astype(value.dtype) if flat.size in (1, value.size) else None


def _fixed_box(to: "Lowering", node: Node, axes: Sequence[int], sizes: Shape) -> Box | None:
    """Of a gather or scatter with one index, if that is a constant within the operand."""
    if (index := _constant(to, node.inputs[1])) is None:
        return None
    starts = dict(zip(axes, map(int, index.ravel()), strict=True))
    box = tuple((starts.get(n, 0), starts.get(n, 0) + size) for n, size in enumerate(sizes))
    return box if boxes.overlap(box, boxes.whole(node.inputs[0].shape)) == box else None


def _corner(index: Any, axes: Sequence[int], shape: Shape, sizes: Shape) -> tuple[list[Any], Any]:
    """The starts of a window, and whether it lies within the array."""
    index = signed(index).ravel()
    starts, is_inside = [jnp.zeros((), index.dtype)] * len(shape), jnp.ones((), bool)
    for column, axis in enumerate(axes):
        starts[axis] = index[column]
        is_inside &= (starts[axis] >= 0) & (starts[axis] <= shape[axis] - sizes[axis])
    return starts, is_inside


def _one_slice(to: "Lowering", node: Node) -> list[Value]:
    """A gather with one index is a slice, which can be cut along each axis."""
    params, (output,) = node.op.params, node.outputs
    axes, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
    if (box := _fixed_box(to, node, axes, sizes)) is not None:
        return [to.reshape(to.window(node.inputs[0], box), output.shape)]

    def sliced(array: Any, index: Any) -> list[Any]:
        starts, is_inside = _corner(index, axes, array.shape, sizes)
        found = lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)
        if params["mode"] is _Mode.FILL_OR_DROP:
            found = lax.select(is_inside, found, lax.full_like(found, params["fill_value"]))
        return [found.reshape(output.shape)]

    return to.call(sliced, *node.inputs)


def scatter(combine: Callable[[Any, Any], Any] | None) -> Callable[..., list[Value] | None]:
    """One large update, as of `x.at[1:-1].set(y)`, becomes ops that can be cut along each axis."""

    def rewrite(to: "Lowering", node: Node, limits: Limits) -> list[Value] | None:
        (operand, index, update), params = node.inputs, node.op.params
        is_custom = combine is None and params["update_jaxpr"] is not None
        if index.size != index.shape[-1] or not limits.is_large(update) or is_custom:
            return None
        numbers = params["dimension_numbers"]
        gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        lengths = (update.shape[axis] for axis in numbers.update_window_dims)
        sizes = tuple(1 if n in gone else next(lengths) for n in range(len(operand.shape)))
        axes = numbers.scatter_dims_to_operand_dims
        box = _fixed_box(to, node, axes, sizes)

        def at_box(box: Box, array: Any, new: Any) -> list[Any]:
            new = new if combine is None else combine(array[boxes.index(box)], new)
            padding = [(a, n - b, 0) for (a, b), n in zip(box, array.shape, strict=True)]
            is_new = lax.pad(jnp.ones(sizes, bool), False, padding)
            return [lax.select(is_new, lax.pad(new, jnp.zeros((), new.dtype), padding), array)]

        def at_index(array: Any, new: Any, index: Any) -> list[Any]:
            starts, is_inside = _corner(index, axes, array.shape, sizes)
            old = lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)
            new = new if combine is None else combine(old, new)
            new = lax.select(is_inside, new, old) if params["mode"] is _Mode.FILL_OR_DROP else new
            return [lax.dynamic_update_slice(array, new, starts, allow_negative_indices=False)]

        update = to.reshape(update, sizes)
        if box is not None and 2 * update.size >= operand.size:
            return to.call(functools.partial(at_box, box), operand, update)
        if box is not None and combine is None:
            return [to.updated(operand, update, ops.starts_of(box))]
        return to.call(at_index, operand, update, index)

    return rewrite
