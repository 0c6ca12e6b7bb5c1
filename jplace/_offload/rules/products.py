"""The indices and FLOPs of matrix products."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jplace._offload.ir.graph import Node
from jplace._offload.rules.index import (
    Index,
    Span,
    Tile,
    TileFunction,
    accumulator,
    in_jax,
    select_rows,
)


def summed(
    node: Node, size: int, inputs: Mapping[int, Span], tile: TileFunction | None = None
) -> Index:
    return Index(size, inputs, {}, tile or in_jax(_step), state=[accumulator(node.outputs[0])])


def add_product(tile: Tile, *operands: Any, **changes: Any) -> list[Any]:
    (total,) = tile.state
    if total.dtype != tile.node.outputs[0].dtype:
        changes["preferred_element_type"] = total.dtype
    return [jnp.add(total, *tile.apply(*operands, **changes))]  # Unlike lax.add, it takes booleans.


def _step(tile: Tile) -> list[Any]:
    return add_product(tile, *tile.inputs)


def _contractions(node: Node, contracted: Any) -> list[Index]:
    pairs = zip(*contracted, strict=True)
    return [summed(node, node.inputs[0].shape[a], {0: Span(a), 1: Span(b)}) for a, b in pairs]


def is_dot(node: Node) -> bool:
    return node.op.name == "dot_general"


def dot(node: Node) -> list[Index]:
    contracted, batch = node.op.params["dimension_numbers"]
    kept = [{0: Span(a), 1: Span(b)} for a, b in zip(*batch, strict=True)]
    for side, value in enumerate(node.inputs):
        used = (*contracted[side], *batch[side])
        kept += [{side: Span(axis)} for axis in range(len(value.shape)) if axis not in used]
    shape = node.outputs[0].shape
    found = [Index(shape[n], spans, {0: Span(n)}) for n, spans in enumerate(kept)]
    return found + _contractions(node, contracted)


def dot_flops(node: Node) -> float:
    contracted = node.op.params["dimension_numbers"][0][0]
    return 2 * node.outputs[0].size * math.prod(node.inputs[0].shape[n] for n in contracted)


def ragged_dot(node: Node) -> list[Index]:
    numbers, shape = node.op.params["ragged_dot_dimension_numbers"], node.outputs[0].shape
    (contracted, batch), (ragged,) = numbers.dot_dimension_numbers, numbers.lhs_ragged_dimensions
    sums_groups, grouped = ragged in contracted[0], ((), numbers.rhs_group_dimensions)
    free = [
        (side, axis)
        for side, value in enumerate(node.inputs[:2])
        for axis in range(len(value.shape))
        if axis not in (*contracted[side], *batch[side], *grouped[side])
    ]
    found = [
        Index(shape[n], {side: Span(axis)}, {0: Span(n)})
        for n, (side, axis) in enumerate(free, len(shape) - len(free))
        if side or sums_groups
    ]
    if len(node.inputs[2].shape) > 1 or ragged in batch[0]:
        return found if sums_groups else found + _contractions(node, contracted)
    rows = node.inputs[0].shape[ragged]
    if sums_groups:
        spans = {0: Span(ragged), 1: Span(contracted[1][contracted[0].index(ragged)])}
        return [*found, summed(node, rows, spans, in_jax(_ragged_step))]
    axis = len(shape) - len(free) + free.index((0, ragged))
    own = Index(rows, {0: Span(ragged)}, {0: Span(axis)}, in_jax(_ragged_step))
    return [*found, own, *_contractions(node, contracted)]


def _ragged_step(tile: Tile) -> Any:
    """Each group is as large as its share of the tile's rows."""
    *operands, sizes = tile.inputs
    stops = jnp.cumsum(sizes.astype(tile.start.dtype))
    inside = jnp.clip(stops - tile.start, 0, tile.length)
    operands.append(jnp.diff(inside, prepend=jnp.zeros(1, inside.dtype)))
    return add_product(tile, *operands) if tile.state else tile.apply(*operands)


def expert_axis(node: Node) -> int | None:
    """Of a ragged product's second operand, if each group of rows has a matrix of its own there."""
    numbers = node.op.params["ragged_dot_dimension_numbers"]
    is_plain = not numbers.dot_dimension_numbers[1][0] and len(node.inputs[2].shape) == 1
    if is_plain and numbers.rhs_group_dimensions and node.op.params["group_offset"] is None:
        return int(numbers.rhs_group_dimensions[0])
    return None


def ragged_by_gather(node: Node, rows: Any, experts: Any, sizes: Any) -> list[Any]:
    """A product that has an `expert_axis`, with each row's matrix gathered."""
    params, axis = node.op.params, expert_axis(node)
    assert axis is not None
    numbers = params["ragged_dot_dimension_numbers"]
    contracted, (ragged,) = numbers.dot_dimension_numbers[0], numbers.lhs_ragged_dimensions
    stops = jnp.cumsum(sizes.astype(np.int32))
    groups = (lax.iota(np.int32, rows.shape[ragged])[:, None] >= stops).sum(1, dtype=np.int32)
    has_group = groups < len(sizes)
    # The rows after the last group are zero, and must not make the host send another matrix.
    own = jnp.take(experts, jnp.where(has_group, groups, groups[0]), axis, mode="clip")
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    product = lax.dot_general(rows, own, (contracted, ((ragged,), (axis,))), **options)
    product = select_rows(has_group, 0, product, jnp.zeros_like(product))
    position = ragged - sum(n < ragged for n in contracted[0])
    return [jnp.moveaxis(product, 0, position).astype(node.outputs[0].dtype)]


def ragged_dot_flops(node: Node) -> float:
    contracted = node.op.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][0]
    return 2 * node.outputs[0].size * math.prod(node.inputs[0].shape[n] for n in contracted)
