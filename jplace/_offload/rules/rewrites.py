"""Nodes that are tiled as others, so that they need no rules of their own."""

import functools
from typing import Any

from jax import lax

from jplace._offload.ir import ops
from jplace._offload.ir.graph import Node, Value
from jplace._offload.rules import indexing


def as_gather_or_scatter(to: ops.Builder, node: Node) -> Node:
    """Rewrites a dynamic slice or update, so that one set of rules serves. Others stay."""
    if node.op.name not in ("dynamic_slice", "dynamic_update_slice"):
        return node
    operand, rank = node.inputs[0], len(node.inputs[0].shape)
    is_slice = node.op.name == "dynamic_slice"
    sizes = (node.outputs[0] if is_slice else node.inputs[1]).shape
    moving = tuple(axis for axis in range(rank) if sizes[axis] < operand.shape[axis])
    starts = [node.inputs[-rank:][axis] for axis in moving]
    if not starts:
        return node._replace(op=ops.COPY, inputs=(node.inputs[0 if is_slice else 1],))
    indices, axes = to.stacked(starts), tuple(range(rank))
    if is_slice:
        numbers: Any = lax.GatherDimensionNumbers(axes, (), moving)
        params: dict[str, Any] = {"slice_sizes": sizes, "fill_value": None}
        inputs: tuple[Value, ...] = operand, indices
    else:
        numbers = lax.ScatterDimensionNumbers(axes, (), moving)
        params = {"update_jaxpr": None, "update_consts": ()}
        inputs = operand, indices, node.inputs[1]
    params |= {"dimension_numbers": numbers, "mode": lax.GatherScatterMode.CLIP}
    name = "gather" if is_slice else "scatter"
    return node._replace(op=indexing.op_for(name, params), inputs=inputs)


def pad_by_joining(to: ops.Builder, node: Node) -> None:
    """The gradient of a slice. Adds nothing for padding that is negative or between elements."""
    config = node.op.params["padding_config"]
    if any(low < 0 or high < 0 or between for low, high, between in config):
        return
    value, fill = node.inputs
    for axis, (low, high, _) in enumerate(config):
        edge = functools.partial(_edge, to, fill, value, axis)
        value = to.concatenate([*edge(low), value, *edge(high)], axis)
    to.add(ops.COPY, [value], node.outputs)


def _edge(to: ops.Builder, fill: Value, beside: Value, axis: int, length: int) -> list[Value]:
    shape = (*beside.shape[:axis], int(length), *beside.shape[axis + 1 :])
    return [to.spread(fill, shape)] if length else []
