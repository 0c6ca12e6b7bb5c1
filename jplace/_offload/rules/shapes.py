"""The indices of ops that work element by element, or only rearrange."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jplace._offload.ir import ops
from jplace._offload.ir.graph import Node, Value
from jplace._offload.rules.index import Index, Span, Tile, along, in_jax, others, select_rows

# Along its own axis, a concatenation computes a whole tile of each operand and selects from them.
_MOST_SELECTED = 4


def elementwise(node: Node) -> list[Index]:
    return along(node, range(len(node.outputs[0].shape)))


def barrier(node: Node) -> list[Index]:
    return elementwise(node) if len(node.inputs) == 1 else []


def but_for(name: str) -> Callable[[Node], list[Index]]:
    """For an op that works along the axes in one parameter."""

    def indices(node: Node) -> list[Index]:
        rank = len(node.outputs[0].shape)
        return along(node, others(rank, *np.atleast_1d(node.op.params.get(name, -1)) % rank))

    return indices


def batched(rank: int) -> Callable[[Node], list[Index]]:
    """For an op that works on the last `rank` axes of its first operand."""
    return lambda node: along(node, range(len(node.inputs[0].shape) - rank))


def common_axes(node: Node) -> list[Index]:
    """For an op that may add or remove last axes."""
    return along(node, range(min(len(node.inputs[0].shape), len(node.outputs[0].shape))))


def fft(node: Node) -> list[Index]:
    return batched(len(node.op.params["fft_lengths"]))(node)


def solve(node: Node) -> list[Index]:
    """Of `triangular_solve`, `tridiagonal_solve` and `ormqr`: also along the right-hand sides."""
    shape, params = node.outputs[0].shape, node.op.params
    position = len(node.inputs) - 1
    axis = len(shape) - (1 if params.get("left_side", params.get("left", True)) else 2)
    sides = Index(shape[axis], {position: Span(axis)}, {0: Span(axis)})
    return [*along(node, range(len(shape) - 2)), sides]


def transpose(node: Node) -> list[Index]:
    shape, order = node.outputs[0].shape, node.op.params["permutation"]
    return [Index(shape[new], {0: Span(old)}, {0: Span(new)}) for new, old in enumerate(order)]


def broadcast(node: Node) -> list[Index]:
    axes = tuple(map(int, node.op.params["broadcast_dimensions"]))
    kept = {new: {0: Span(old)} for old, new in enumerate(axes) if node.inputs[0].shape[old] > 1}

    def tile(tile: Tile) -> Sequence[Value]:
        return [tile.to.spread(tile.inputs[0], tile.shape(), axes)]

    sizes = enumerate(node.outputs[0].shape)
    return [Index(size, kept.get(axis, {}), {0: Span(axis)}, tile) for axis, size in sizes]


def zeros(node: Node) -> list[Index]:
    axes = range(len(node.outputs[0].shape))
    return along(node, axes, lambda tile: list(map(tile.to.zeros, tile.outputs())))


def iota(node: Node) -> list[Index]:
    return along(node, range(len(node.outputs[0].shape)), in_jax(_iota))


def _iota(tile: Tile) -> list[Any]:
    axis, dtype = tile.node.op.params["dimension"], tile.node.outputs[0].dtype
    if axis != tile.index.outputs[0].axis:
        return [lax.broadcasted_iota(dtype, tile.shape(), axis)]
    numbers = lax.iota(tile.start.dtype, tile.length) + tile.start
    return [lax.broadcast_in_dim(lax.convert_element_type(numbers, dtype), tile.shape(), [axis])]


def reshape(node: Node) -> list[Index]:
    """Where an old and a new axis start at the same element, both can be cut into equal parts."""
    old, new = node.inputs[0].shape, node.outputs[0].shape
    starts = {math.prod(old[:axis]): axis for axis in range(len(old)) if old[axis] > 1}

    def tile(tile: Tile) -> Sequence[Value]:
        return [tile.to.reshape(tile.inputs[0], tile.shape())]

    found = []
    for axis, length in enumerate(new):
        if length > 1 and (source := starts.get(math.prod(new[:axis]))) is not None:
            size = math.gcd(old[source], length)
            spans = {0: Span(source, old[source] // size)}, {0: Span(axis, length // size)}
            found.append(Index(size, *spans, tile))
    return found


def concatenate(node: Node) -> list[Index]:
    axis, shape = node.op.params["joined_axis"], node.outputs[0].shape
    found = along(node, others(len(shape), axis))
    if len(node.inputs) <= _MOST_SELECTED:
        starts = (box[axis][0] for box, _ in ops.joined_parts(node))
        spans = {n: Span(axis, 1, -start, -start) for n, start in enumerate(starts)}
        found.append(Index(shape[axis], spans, {0: Span(axis)}, in_jax(_selected)))
    return sorted(found, key=lambda index: index.outputs[0].axis)


def _selected(tile: Tile) -> list[Any]:
    found = tile.inputs[0]
    for n in range(1, len(tile.inputs)):
        found = select_rows(tile.rows(n) >= 0, tile.index.outputs[0].axis, tile.inputs[n], found)
    return [found]
