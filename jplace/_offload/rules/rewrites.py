"""Simpler forms of nodes that rearrange large operands, and how the host can do their work."""

from typing import TYPE_CHECKING

import numpy as np

from jplace._offload.ir import ops
from jplace._offload.ir.boxes import Shape
from jplace._offload.ir.graph import Home, Node, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.rules.index import is_narrow_float

if TYPE_CHECKING:
    from jplace._offload.passes.lower import Lowering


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
    maker = to.makers.get(value)
    if maker and maker.op.name == "reshape" and maker.inputs[0].shape == node.outputs[0].shape:
        return [maker.inputs[0]]
    is_row = limits.depth > 0 and value.shape[:1] == (1,)  # Of a scan, which has no other use.
    if value.is_on_host and (value.base is not None or is_row or limits.is_large(value)):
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
    if not limits.has_host:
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
