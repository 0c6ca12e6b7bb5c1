"""Simpler forms of nodes with large operands, and the ops that the host can do by moving data."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from jplace._backend.jax.arrays import is_key
from jplace._offload.ir import boxes, ops
from jplace._offload.ir.boxes import Shape
from jplace._offload.ir.graph import Home, Node, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.rules.index import is_narrow_float
from jplace._offload.rules.indexing import signed

if TYPE_CHECKING:
    from jplace._offload.passes.lower import Lowering

_CASTS = ("convert_element_type", "copy", "optimization_barrier")


def barrier(to: "Lowering", node: Node, _: Limits) -> list[Value]:
    """Each operand gets its own, which can be cut. XLA cannot see into an argument anyway.

    The plan's order keeps a recomputation apart from the first computation. Its barrier is then
    needed only where XLA could skip a rounding.
    """
    return [
        to.one(ops.barrier(), [x], x.shape)
        if x.home in (Home.TEMPORARY, Home.LITERAL)
        and (is_narrow_float(x.dtype) or not node.op.params["is_remats"])
        else x
        for x in node.inputs
    ]


def _before_transpose(to: "Lowering", value: Value, limits: Limits) -> tuple[Value, Shape]:
    maker = to.makers.get(value)
    if maker is not None and maker.op.name == "transpose" and limits.is_large(value):
        return maker.inputs[0], tuple(map(int, maker.op.params["permutation"]))
    return value, tuple(range(len(value.shape)))


def transpose(to: "Lowering", node: Node, limits: Limits) -> list[Value] | None:
    source, order = _before_transpose(to, node.inputs[0], limits)
    if source is node.inputs[0]:
        return None
    return [to.transposed(source, tuple(order[axis] for axis in node.op.params["permutation"]))]


def dot(to: "Lowering", node: Node, limits: Limits) -> list[Value] | None:
    """Reads a large operand as it is stored, so that its transpose need not exist."""
    contracted, batch = map(list, node.op.params["dimension_numbers"])
    inputs = list(node.inputs)
    for side, value in enumerate(node.inputs):
        source, order = _before_transpose(to, value, limits)
        free = [
            old for new, old in enumerate(order) if new not in (*contracted[side], *batch[side])
        ]
        if free == sorted(free):
            inputs[side] = source
            for axes in (contracted, batch):
                axes[side] = tuple(order[axis] for axis in axes[side])
    if inputs == list(node.inputs):
        return None
    op = ops.with_params(node.op, dimension_numbers=(tuple(contracted), tuple(batch)))
    return to.add(op, inputs, node.outputs)


def reshape(to: "Lowering", node: Node, limits: Limits) -> list[Value] | None:
    (value,) = node.inputs
    if value.is_on_host and (value.base is not None or limits.is_large(value)):
        return [reshape_on_host(to, node)]
    return None


def broadcast(to: "Lowering", node: Node, limits: Limits) -> list[Value] | None:
    """New axes of length one leave a large host array a view."""
    (value,), (output,) = node.inputs, node.outputs
    axes = list(node.op.params["broadcast_dimensions"])
    is_reshape = value.size == output.size and axes == sorted(axes)
    return (
        [to.reshaped(value, output.shape)]
        if is_reshape and value.is_on_host and limits.is_large(value)
        else None
    )


def reshape_on_host(to: "Lowering", node: Node) -> Value:
    return to.reshaped(to.downloaded(node.inputs[0]), node.outputs[0].shape)


def concatenate(to: "Lowering", node: Node, limits: Limits) -> list[Value] | None:
    """Of host arrays, or of more small values than the device could hold."""
    (output,), parts = node.outputs, [_as_view(to, value) for value in node.inputs]
    if not limits.is_large(output) or any(limits.is_large(x) and not x.is_on_host for x in parts):
        return None
    if limits.can_hold(output) and 2 * sum(x.nbytes for x in parts if x.is_on_host) < output.nbytes:
        return None
    return [concatenate_on_host(to, node.on(parts))]


def _as_view(to: "Lowering", value: Value) -> Value:
    maker = to.makers.get(value)
    if maker is not None and maker.op.name == "reshape" and maker.inputs[0].is_on_host:
        return to.reshaped(maker.inputs[0], value.shape)
    return value


def concatenate_on_host(to: "Lowering", node: Node) -> Value:
    return to.concatenate(node.inputs, node.op.params["joined_axis"], on_host=True)


def reverse_on_host(to: "Lowering", node: Node) -> Value:
    axes = tuple(node.op.params["dimensions"])
    op = ops.host_op("rev", lambda array: np.flip(array, axes).copy())
    return to.one(op, node.inputs, node.outputs[0].shape)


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
    rows = _picked(to, node, limits, functools.partial(_take, numbers, sizes))
    if rows is None or params["mode"] is not lax.GatherScatterMode.FILL_OR_DROP:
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
