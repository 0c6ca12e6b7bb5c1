"""The terms in which a rule says how its op is cut into tiles."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax

from jplace._offload.ir import boxes, ops
from jplace._offload.ir.boxes import Shape
from jplace._offload.ir.graph import Node, Value

if TYPE_CHECKING:
    from jplace._offload.passes.lower import Lowering

FLOAT32 = np.dtype(np.float32)


class Span(NamedTuple):
    """The steps `a` to `b` of an index are the rows `a * scale + low` to `b * scale + high`.

    Rows outside the array hold anything, so a tile that depends on them masks them.
    """

    axis: int
    scale: int = 1
    low: int = 0
    high: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    """A letter of the op's einsum, along which it can be computed tile by tile.

    An output that it neither spans nor carries is folded: the first values of `state` become those.
    """

    size: int
    inputs: Mapping[int, Span]  # By position. The others are needed whole.
    outputs: Mapping[int, Span]
    tile: "TileFunction | None" = None  # None if the node's own op will do.
    carries: Mapping[int, int] = dataclasses.field(default_factory=dict)  # Input by output.
    state: Sequence[Value] = ()  # Handed from tile to tile, and zero before the first.
    direction: int = 0  # 1 or -1, if the tiles must come in that order.
    is_bounded: bool = False  # Whether a tile must lie within the axis.
    least: int = 1  # Steps in the first tile.
    state_passes: int = 2  # What updating the state costs, as so many reads of it.
    inner_bytes: int = 0  # Of the largest value that it cuts inside the op.

    @property
    def is_exact(self) -> bool:
        """Whether each step must be in just one tile, so that it allows no halo."""
        return bool(self.carries or self.state or self.is_bounded)

    def shifts(self, node: Node, position: int) -> bool:
        """Whether that input's tiles differ from an even division of it."""
        span = self.inputs[position]
        is_even = self.size * span.scale == node.inputs[position].shape[span.axis] and all(
            self.size * each.scale == node.outputs[n].shape[each.axis]
            for n, each in self.outputs.items()
        )
        return bool(span.low or span.high) or not is_even


@dataclasses.dataclass
class Tile:
    """The operands are values or, in a function under `in_jax`, JAX's tracers."""

    to: "Lowering"
    node: Node
    index: Index
    length: int  # In steps.
    inputs: Sequence[Any]
    state: Sequence[Any]
    start: Any  # The first step.
    is_first: Any  # Whether no other tile has been computed.

    def shape(self, output: int = 0) -> Shape:
        shape, span = self.node.outputs[output].shape, self.index.outputs.get(output)
        return shape if span is None else boxes.resized(shape, span.axis, self.length * span.scale)

    def outputs(self) -> list[Value]:
        return [Value(self.shape(n), value.dtype) for n, value in enumerate(self.node.outputs)]

    def compute(self) -> Sequence[Value]:
        if self.index.tile is not None:
            return self.index.tile(self)
        return self.to.add(self.node.op, self.inputs, self.outputs())

    def apply(self, *arrays: Any, **changes: Any) -> Sequence[Any]:
        """The node's op, with other parameters."""
        return (ops.with_params(self.node.op, **changes) if changes else self.node.op).apply(
            *arrays
        )

    def rows(self, position: int) -> Any:
        """The number, in the whole input, of each row of its tile."""
        span = self.index.inputs[position]
        first = self.start * span.scale + span.low
        return lax.iota(first.dtype, self.inputs[position].shape[span.axis]) + first

    def masked(self, position: int, fill: Any) -> Any:
        """That input's tile, with `fill` in the rows outside the input."""
        array, rows, axis = (
            self.inputs[position],
            self.rows(position),
            self.index.inputs[position].axis,
        )
        is_inside = (rows >= 0) & (rows < self.node.inputs[position].shape[axis])
        filled = lax.broadcast(jnp.asarray(fill, array.dtype), array.shape)
        return select_rows(is_inside, axis, array, filled)


# Gives the tiles of the outputs that are not folded, and then the new state.
TileFunction: TypeAlias = Callable[[Tile], Sequence[Any]]


def in_jax(function: Callable[..., Sequence[Any]], *static: Any) -> TileFunction:
    """For `function(*static, tile)` on tracers. Its operations have rules too, for inner loops."""

    def compute(tile: Tile) -> Sequence[Value]:
        def traced(start: Any, is_first: Any, *arrays: Any) -> Sequence[Any]:
            inputs, state = arrays[: len(tile.inputs)], arrays[len(tile.inputs) :]
            own = Tile(tile.to, tile.node, tile.index, tile.length, inputs, state, start, is_first)
            return function(*static, own)

        return tile.to.call(traced, tile.start, tile.is_first, *tile.inputs, *tile.state)

    return compute


def with_params(changes: Callable[[Tile], Mapping[str, Any]]) -> TileFunction:
    """For a primitive that has a size among its parameters."""
    return lambda tile: tile.to.add(
        ops.with_params(tile.node.op, **changes(tile)), tile.inputs, tile.outputs()
    )


def along(node: Node, axes: Iterable[int], tile: TileFunction | None = None) -> list[Index]:
    """For axes that are the same in the outputs and in the inputs that are not broadcast."""
    shape, found = node.outputs[0].shape, []
    for axis in axes:
        has = [n for n, x in enumerate(node.inputs) if x.shape[axis : axis + 1] == (shape[axis],)]
        span = Span(axis)
        outputs = dict.fromkeys(range(len(node.outputs)), span)
        found.append(Index(shape[axis], dict.fromkeys(has, span), outputs, tile))
    return found


def others(rank: int, *own: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in own]


def is_narrow_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4)


def accumulator(output: Value) -> Value:
    """Rounding each tile's partial result to 16 or 8 bits would add up, or stop the sum growing."""
    return Value(output.shape, FLOAT32 if is_narrow_float(output.dtype) else output.dtype)


def unless_first(tile: Tile, combined: Any, own: Any) -> Any:
    """Spares a fold the need of an identity."""
    return lax.select(tile.is_first, own, combined)


def select_rows(mask: Any, axis: int, chosen: Any, otherwise: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(mask, chosen.shape, [axis]), chosen, otherwise)


def nearest_rows(array: Any, axis: int, start: Any, length: int) -> Any:
    """Rows that may lie outside the array."""
    rows = lax.iota(start.dtype, length) + start
    numbers = lax.GatherDimensionNumbers(tuple(others(array.ndim, axis)), (axis,), (axis,))
    sizes = boxes.resized(array.shape, axis, 1)
    return lax.gather(array, rows[:, None], numbers, sizes, indices_are_sorted=True, mode="clip")
