"""The indices of reductions, cumulative ops and `top_k`, which are cut along their own axes too."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import lax

from jplace._offload.ir import boxes
from jplace._offload.ir.graph import Node, Value
from jplace._offload.rules.index import (
    Index,
    Span,
    Tile,
    TileFunction,
    accumulator,
    along,
    in_jax,
    others,
    unless_first,
)

Combine: TypeAlias = Callable[[Any, Any], Any]
Indices: TypeAlias = Callable[[Node], list[Index]]

_PASSES_OF_A_MERGE = 64  # It sorts and gathers, and each tile's own search starts from nothing.


def _reducing(
    node: Node, axes: Sequence[int], tile: TileFunction, state: Sequence[Value], direction: int = 0
) -> list[Index]:
    shape, operands = node.inputs[0].shape, range(len(node.outputs))

    def spans(axis: int) -> dict[int, Span]:
        return dict.fromkeys(operands, Span(axis))

    kept = enumerate(others(len(shape), *axes))
    return [
        *(Index(shape[old], spans(old), spans(new)) for new, old in kept),
        *(Index(shape[n], spans(n), {}, tile, state=state, direction=direction) for n in axes),
    ]


def _widened(tile: Tile) -> Any:
    return lax.convert_element_type(tile.inputs[0], tile.state[0].dtype)


def reduction(combine: Combine) -> Indices:
    """Sums and products of narrow floats are kept wide. The others only choose among values."""

    def step(tile: Tile) -> list[Any]:
        (own,) = tile.apply(_widened(tile))
        combined = combine(tile.state[0], own)
        return [combined if combine is lax.add else unless_first(tile, combined, own)]

    def indices(node: Node) -> list[Index]:
        output = node.outputs[0]
        state = accumulator(output) if combine in (lax.add, lax.mul) else output.like()
        return _reducing(node, list(map(int, node.op.params["axes"])), in_jax(step), [state])

    return indices


def custom_reduction(node: Node) -> list[Index]:
    state, axes = [x.like() for x in node.outputs], list(map(int, node.op.params["dimensions"]))
    return _reducing(node, axes, in_jax(_custom_step), state, direction=1)


def _custom_step(tile: Tile) -> list[Any]:
    own, initial = tile.apply(*tile.inputs), tile.inputs[len(tile.state) :]
    pairs = (jnp.stack(pair) for pair in zip(tile.state, own, strict=True))
    combined = tile.apply(*pairs, *initial, dimensions=(0,))
    return [unless_first(tile, *pair) for pair in zip(combined, own, strict=True)]


def arg_reduction(extreme: Callable[..., Any], beats: Combine) -> Indices:
    """The first best element wins, and a NaN is the best."""

    def step(tile: Tile) -> list[Any]:
        (array,), (position, best) = tile.inputs, tile.state
        own = extreme(array, axes := tile.node.op.params["axes"])
        if jnp.issubdtype(own.dtype, jnp.floating):  # XLA's CPU maximum can lose a NaN.
            has_nan = lax.reduce_or(lax.ne(array, array), axes)
            own = lax.select(has_nan, jnp.full_like(own, jnp.nan), own)
        wins = tile.is_first | beats(own, best) | (lax.ne(own, own) & lax.eq(best, best))
        found = tile.apply(array)[0] + lax.convert_element_type(tile.start, position.dtype)
        return [lax.select(wins, found, position), lax.select(wins, own, best)]

    def indices(node: Node) -> list[Index]:
        state = [node.outputs[0].like(), Value(node.outputs[0].shape, node.inputs[0].dtype)]
        return _reducing(node, list(map(int, node.op.params["axes"])), in_jax(step), state, 1)

    return indices


def cumulative(combine: Combine) -> Indices:
    def step(tile: Tile) -> list[Any]:
        axis, (own,) = tile.node.op.params["axis"], tile.apply(_widened(tile))
        before = lax.broadcast_in_dim(tile.state[0], own.shape, range(own.ndim))
        found = unless_first(tile, combine(before, own), own)
        last = lax.index_in_dim(found, 0 if tile.index.direction < 0 else -1, axis)
        return [lax.convert_element_type(found, tile.inputs[0].dtype), last]

    def indices(node: Node) -> list[Index]:
        (output,), axis = node.outputs, node.op.params["axis"]
        state = [accumulator(Value(boxes.resized(output.shape, axis, 1), output.dtype))]
        span, direction = {0: Span(axis)}, -1 if node.op.params["reverse"] else 1
        own = Index(output.shape[axis], span, span, in_jax(step), state=state, direction=direction)
        return [*along(node, others(len(output.shape), axis)), own]

    return indices


def top_k(node: Node) -> list[Index]:
    shape, k = node.inputs[0].shape, node.op.params["k"]
    axis, state = node.op.params["axis"] % len(shape), [x.like() for x in node.outputs]
    tile = in_jax(_top_k_step, axis)
    own = Index(
        shape[axis],
        {0: Span(axis)},
        {},
        tile,
        state=state,
        direction=1,
        least=k,
        state_passes=_PASSES_OF_A_MERGE,
    )
    return [*along(node, others(len(shape), axis)), own]


def _top_k_step(axis: int, tile: Tile) -> list[Any]:
    """Earlier tiles stand first, and so win ties."""
    k = tile.node.op.params["k"]
    values, positions = tile.apply(*tile.inputs, k=min(k, tile.length))
    own = values, positions + lax.convert_element_type(tile.start, positions.dtype)
    both = [lax.concatenate(pair, axis) for pair in zip(tile.state, own, strict=True)]
    values, chosen = tile.apply(both[0])
    merged = [values, jnp.take_along_axis(both[1], chosen, axis, mode="clip")]
    if tile.length < k:  # Only the last tile is that short.
        return merged
    return [unless_first(tile, *pair) for pair in zip(merged, own, strict=True)]
