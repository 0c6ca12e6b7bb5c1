"""Simpler forms of slices, gathers and scatters of large arrays."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from jplace._backend.jax.arrays import is_key
from jplace._base.sizes import KIB
from jplace._offload.ir import boxes, ops
from jplace._offload.ir.boxes import Box, Shape
from jplace._offload.ir.graph import Home, Node, Runs, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.rules import products
from jplace._offload.rules.indexing import signed

if TYPE_CHECKING:
    from jplace._offload.passes.lower import Lowering

_Mode = lax.GatherScatterMode
# A copy costs the host about what this many bytes cost the bus. A small budget must count less.
_LEAST_ROW, _MOST_ROWS_IN_THE_ROOM = 64 * KIB, 512
FOR_REPEATS = 1 / 8  # The most of the room that chosen rows get before the resident weights.
_CASTS = ("convert_element_type", "copy", "optimization_barrier")


def least_row_bytes(limits: Limits) -> float:
    """Of an expert: a row that is worth a copy of its own."""
    return min(_LEAST_ROW, limits.room / _MOST_ROWS_IN_THE_ROOM)


def is_gather(node: Node) -> bool:
    return node.op.name == "gather" and node.op.runs is Runs.ON_DEVICE


def table_of(node: Node, limits: Limits) -> Value | None:
    """The operand of which the node reads some matrices, which it chooses at run time."""
    if node.op.runs is not Runs.ON_DEVICE or not all(value.nbytes for value in node.inputs):
        return None
    params, position = node.op.params, 0
    if node.op.name == "dynamic_slice":
        chosen = [n for n, start in enumerate(node.inputs[1:]) if start.home is not Home.LITERAL]
    elif is_gather(node) and not params["dimension_numbers"].operand_batching_dims:
        chosen = params["dimension_numbers"].start_index_map
    elif node.op.name == "ragged_dot_general" and (axis := products.expert_axis(node)) is not None:
        chosen, position = [axis], 1
    else:
        return None
    table, row = node.inputs[position], row_of(node)
    cut = [n for n in chosen if row.shape[n] < table.shape[n]]
    is_row = cut and all(row.shape[n] == 1 and table.shape[n] < ops.LONG_AXIS for n in cut)
    is_matrix = sum(length > 1 for length in row.shape) > 1 and not is_key(table.dtype)
    return table if is_row and is_matrix and row.nbytes >= least_row_bytes(limits) else None


def row_of(node: Node) -> Value:
    """What one index takes of the node's table."""
    if node.op.name == "ragged_dot_general":
        table = node.inputs[1]
        return Value(boxes.resized(table.shape, products.expert_axis(node) or 0, 1), table.dtype)
    sizes = node.op.params["slice_sizes"] if is_gather(node) else node.outputs[0].shape
    return Value(tuple(sizes), node.inputs[0].dtype)


def batch_axes(gather: Node) -> tuple[int, ...]:
    """Those of its output that are its indices'."""
    offsets = gather.op.params["dimension_numbers"].offset_dims
    return tuple(n for n in range(len(gather.outputs[0].shape)) if n not in offsets)


def one_pick(gather: Node, table: Any, index: Any) -> Any:
    """The gather's output for one index, in JAX."""
    batch = batch_axes(gather)
    shape = [1 if n in batch else length for n, length in enumerate(gather.outputs[0].shape)]
    return _sliced(gather.op.params, table, index).reshape(shape)


def _chosen(to: "Lowering", node: Node) -> Value:
    (table, *starts), (output,) = node.inputs, node.outputs
    whole = (n for n, length in enumerate(table.shape) if length == output.shape[n])
    axes = tuple(sorted({n for n, x in enumerate(starts) if x.home is not Home.LITERAL} - {*whole}))
    fixed = [start if start.home is Home.LITERAL else ops.literal(0) for start in starts]
    box = ops.fixed_box(table.shape, output.shape, fixed)
    assert box is not None

    def clamped(*given: Any) -> list[Any]:
        rows = (
            jnp.clip(signed(x), 0, table.shape[n] - 1) for n, x in zip(axes, given, strict=True)
        )
        return [jnp.stack([row.astype(np.int32) for row in rows])]

    (vector,) = to.call(clamped, *(starts[n] for n in axes))
    return to.one(ops.choose([ops.Choice(box, axes)]), [vector, table], output.shape, table.dtype)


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
    if node.inputs[0].is_on_host and table_of(node, limits) is not None:
        return [_chosen(to, node)]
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
    starts: list[Any] = [np.zeros((), index.dtype)] * len(shape)
    is_inside = jnp.ones((), bool)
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

    return to.call(lambda *x: [_sliced(params, *x).reshape(output.shape)], *node.inputs)


def _sliced(params: Mapping[str, Any], array: Any, index: Any) -> Any:
    axes, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
    starts, is_inside = _corner(index, axes, array.shape, sizes)
    found = lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)
    if params["mode"] is _Mode.FILL_OR_DROP:
        found = lax.select(is_inside, found, lax.full_like(found, params["fill_value"]))
    return found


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
