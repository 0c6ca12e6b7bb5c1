"""The indices of slices, updates, gathers and scatters. Their tiles only select, so bits stay."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jplace._offload.ir import boxes, ops
from jplace._offload.ir.graph import Home, Node, Value
from jplace._offload.rules.index import (
    Index,
    Span,
    Tile,
    in_jax,
    nearest_rows,
    select_rows,
    with_params,
)

_Mode = lax.GatherScatterMode


def signed(indices: Any) -> Any:
    """Wide enough for an axis that is longer than the indices' own type can count."""
    if indices.dtype.kind == "u" and indices.dtype.itemsize >= 4:
        wide = np.dtype(f"i{indices.dtype.itemsize}")
        return jnp.minimum(indices, np.iinfo(wide).max).astype(wide)
    return indices if indices.dtype.itemsize >= 4 else indices.astype(np.int32)


def _corner(tile: Tile, sizes: Sequence[int]) -> list[Any]:
    """Where a dynamic slice or update begins. XLA clamps it."""
    axes = zip(tile.inputs[-len(sizes) :], tile.node.inputs[0].shape, sizes, strict=True)
    return [jnp.clip(signed(x), 0, n - size).astype(tile.start.dtype) for x, n, size in axes]


def _in_tile(corner: list[Any], axis: int) -> list[Any]:
    """XLA in JAX 0.10 merges a slice of a slice, and then does not clamp its start to the tile."""
    return [jnp.zeros_like(start) if n == axis else start for n, start in enumerate(corner)]


def _slice(array: Any, starts: Sequence[Any], sizes: Sequence[int]) -> Any:
    return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)


def _from_zero(tile: Tile, axis: int) -> list[Value]:
    """The operands of a slice or update that takes all of that axis."""
    operands, position = list(tile.inputs), axis - len(tile.shape())
    operands[position] = ops.literal(0, operands[position].dtype)
    return operands


def _update(array: Any, part: Any, starts: Sequence[Any]) -> Any:
    return lax.dynamic_update_slice(array, part, starts, allow_negative_indices=False)


def _overlaid(below: Any, above: Any, axis: int, first: Any) -> Any:
    """`below`, with the rows of `above` from `first` on wherever it has them."""
    rows = lax.iota(first.dtype, below.shape[axis]) + first
    taken = nearest_rows(above, axis, first, below.shape[axis])
    return select_rows((rows >= 0) & (rows < above.shape[axis]), axis, taken, below)


def dynamic_slice(node: Node) -> list[Index]:
    operand, (output,), box = node.inputs[0], node.outputs, ops.window_box(node)

    def from_tile(axis: int, tile: Tile) -> list[Any]:
        if box is not None:
            own = (*box[:axis], (0, tile.length), *box[axis + 1 :])
            return [tile.to.window(tile.inputs[0], own)]
        return tile.to.add(ops.window(tile.shape()), _from_zero(tile, axis), tile.outputs())

    def from_whole(axis: int, tile: Tile) -> list[Any]:
        corner = _corner(tile, output.shape)
        corner[axis] += tile.start
        return [_slice(tile.inputs[0], corner, tile.shape())]

    def searching(axis: int, tile: Tile) -> list[Any]:
        corner = _corner(tile, output.shape)
        sizes = boxes.resized(output.shape, axis, tile.length)
        rows = _slice(tile.inputs[0], _in_tile(corner, axis), sizes)
        return [_overlaid(tile.state[0], rows, axis, corner[axis] - tile.start)]

    found = []
    for axis, size in enumerate(output.shape):
        span = {0: Span(axis)}
        offset = Index(size, {}, span, in_jax(from_whole, axis), is_bounded=True)
        if operand.home is Home.DEVICE:  # It costs nothing whole, and a tile of it may be large.
            found.append(offset)
        if box is not None or size == operand.shape[axis]:
            start = 0 if box is None else box[axis][0]
            rows = {0: Span(axis, 1, start, start)}
            found.append(Index(size, rows, span, functools.partial(from_tile, axis)))
        elif operand.home is not Home.DEVICE:
            tile = in_jax(searching, axis)
            found += [offset, Index(operand.shape[axis], span, {}, tile, state=[output.like()])]
    return found


def dynamic_update(node: Node) -> list[Index]:
    operand, part = node.inputs[:2]

    def by_parts(axis: int, tile: Tile) -> list[Any]:
        corner = _corner(tile, part.shape)
        corner[axis] += tile.start
        return [_update(tile.inputs[0], tile.inputs[1], corner)]

    def overlaid(axis: int, tile: Tile) -> list[Any]:
        corner, (array, above) = _corner(tile, part.shape), tile.inputs[:2]
        own = _in_tile(corner, axis)
        below = _slice(array, own, boxes.resized(part.shape, axis, tile.length))
        return [_update(array, _overlaid(below, above, axis, tile.start - corner[axis]), own)]

    def aligned(axis: int, tile: Tile) -> list[Any]:
        return tile.to.add(node.op, _from_zero(tile, axis), tile.outputs())

    found = []
    for axis, size in enumerate(operand.shape):
        span, is_full = Span(axis), part.shape[axis] == size
        if operand.home is Home.DEVICE or not is_full:
            found.append(Index(part.shape[axis], {1: span}, {}, in_jax(by_parts, axis), {0: 0}))
        if operand.home is not Home.DEVICE:
            tile = functools.partial(aligned, axis) if is_full else in_jax(overlaid, axis)
            found.append(Index(size, {0: span, 1: span} if is_full else {0: span}, {0: span}, tile))
    return found


def gather(node: Node) -> list[Index]:
    (operand, indices), (output,) = node.inputs, node.outputs
    numbers, sizes = node.op.params["dimension_numbers"], node.op.params["slice_sizes"]
    batch = [axis for axis in range(len(output.shape)) if axis not in numbers.offset_dims]
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    found = []
    for n, axis in enumerate(batch):
        spans = {1: Span(n)} | ({0: Span(paired[n])} if n in paired else {})
        found.append(Index(indices.shape[n], spans, {0: Span(axis)}, _unsorted()))
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(sizes)) if axis not in gone]
    for axis, new in zip(windows, numbers.offset_dims, strict=True):
        if axis not in numbers.start_index_map:
            tile = with_params(lambda x, n=axis: {"slice_sizes": boxes.resized(sizes, n, x.length)})  # type: ignore[misc]
            found.append(Index(sizes[axis], {0: Span(axis)}, {0: Span(new)}, tile))
    for axis in numbers.start_index_map:  # A slice of several rows reaches into a halo.
        size, span = operand.shape[axis] - sizes[axis] + 1, Span(axis, 1, 0, sizes[axis] - 1)
        tile = in_jax(_gathered_from_tile, axis, batch)
        found.append(Index(size, {0: span}, {}, tile, state=[output.like()]))
    return found


def _unsorted() -> Any:
    """Rows outside the indices may hold anything, which breaks the user's promises."""
    return with_params(lambda _: {"indices_are_sorted": False, "unique_indices": False})


def _column(indices: Any, column: int, change: Any) -> Any:
    """The indices, with a function of one component in its place."""
    if (count := indices.shape[-1]) == 1:
        return change(indices)
    return select_rows(
        lax.iota(np.int32, count) == column, indices.ndim - 1, change(indices), indices
    )


def _gathered_from_tile(axis: int, batch: Sequence[int], tile: Tile) -> list[Any]:
    """The edge tiles answer for indices out of range."""
    params, indices = tile.node.op.params, signed(tile.inputs[1])
    column, start = (
        params["dimension_numbers"].start_index_map.index(axis),
        tile.start.astype(indices.dtype),
    )
    nearest = jnp.clip(indices[..., column], 0, tile.index.size - 1) - start
    indices = _column(indices, column, lambda x: jnp.maximum(x, -1) - start)
    mode = _Mode.CLIP if params["mode"] is _Mode.PROMISE_IN_BOUNDS else params["mode"]
    promises = {"indices_are_sorted": False, "unique_indices": False}
    (found,) = tile.apply(tile.inputs[0], indices, mode=mode, **promises)
    is_ours = lax.broadcast_in_dim((nearest >= 0) & (nearest < tile.length), found.shape, batch)
    return [lax.select(is_ours, found, tile.state[0])]


def scatter(node: Node) -> list[Index]:
    (operand, indices, updates), numbers = node.inputs, node.op.params["dimension_numbers"]
    indexed = numbers.scatter_dims_to_operand_dims
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(operand.shape)) if axis not in gone]
    window_of = dict(zip(windows, numbers.update_window_dims, strict=True))
    batch = [axis for axis in range(len(updates.shape)) if axis not in numbers.update_window_dims]
    paired = dict(
        zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    )
    found = []
    for axis, length in enumerate(operand.shape):
        span = Span(axis)
        size = updates.shape[window_of[axis]] if axis in window_of else 1
        if axis in paired:
            spans = {0: span, 1: Span(paired[axis]), 2: Span(batch[paired[axis]])}
            found.append(Index(length, spans, {0: span}, _unsorted()))
        elif axis in indexed:  # An update of several rows reaches in from a halo.
            rows = {0: Span(axis, 1, 1 - size, size - 1)}
            found.append(Index(length, rows, {0: span}, in_jax(_scattered_into_tile, axis, size)))
        elif axis in window_of and size == length:
            found.append(Index(length, {0: span, 2: Span(window_of[axis])}, {0: span}))
    for n, axis in enumerate(batch):
        if n not in paired.values():
            spans = {1: Span(n), 2: Span(axis)}
            found.append(Index(indices.shape[n], spans, {}, carries={0: 0}, direction=1))
    return found


def _scattered_into_tile(axis: int, size: int, tile: Tile) -> list[Any]:
    """Updates for other tiles fall out of range, and are dropped."""
    params, (array, indices, updates) = tile.node.op.params, tile.inputs
    numbers, indices = params["dimension_numbers"], signed(indices)
    shape, gone = (
        tile.node.inputs[0].shape,
        (*numbers.inserted_window_dims, *numbers.operand_batching_dims),
    )
    windows = (n for n in range(len(shape)) if n not in gone)
    sizes = {
        n: updates.shape[own] for n, own in zip(windows, numbers.update_window_dims, strict=True)
    }
    if params["mode"] is _Mode.CLIP:
        for column, n in enumerate(numbers.scatter_dims_to_operand_dims):
            indices = _column(
                indices, column, lambda x, n=n: jnp.clip(x, 0, shape[n] - sizes.get(n, 1))
            )

    def moved(rows: Any) -> Any:
        inside = (rows >= 0) & (rows <= shape[axis] - size)
        return jnp.where(inside, rows - tile.start.astype(rows.dtype) + (size - 1), -1)

    indices = _column(indices, numbers.scatter_dims_to_operand_dims.index(axis), moved)
    promises = {"indices_are_sorted": False, "unique_indices": False}
    array = lax.optimization_barrier(array)  # XLA slices it for a lone update: see `_in_tile`.
    (found,) = tile.apply(array, indices, updates, mode=_Mode.FILL_OR_DROP, **promises)
    return [lax.slice_in_dim(found, size - 1, size - 1 + tile.length, axis=axis)]
