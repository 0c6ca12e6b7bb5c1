"""Moves a dynamic slice of a large value or a table before its makers, which then compute less."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jplace._offload.ir import boxes, ops
from jplace._offload.ir.graph import Node, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.passes.lower import Lowering
from jplace._offload.passes.weights.tables import is_from_host
from jplace._offload.rules import picks
from jplace._offload.rules.index import Index, Tile
from jplace._offload.rules.indexing import signed
from jplace._offload.rules.table import indices_of

_DEEPEST = 64  # Of the makers that are repeated for one slice.
_SMALL_SHARE = 1 / 16  # Of a tile.


def narrowed(to: Lowering, node: Node, limits: Limits) -> Value | None:
    """The slice's output; None if it is at a fixed place, or its maker cannot be cut there."""
    (operand, *starts), (output,) = node.inputs, node.outputs
    axes = [n for n, length in enumerate(operand.shape) if output.shape[n] < length < ops.LONG_AXIS]
    axis = min(axes, key=lambda n: output.shape[n] / operand.shape[n], default=None)
    is_chosen = picks.table_of(node, limits) is not None and is_from_host(operand, to.makers)
    if ops.window_box(node) or axis is None or (limits.is_large(output) and not is_chosen):
        return None
    rows = _Rows(to, limits, starts[axis], operand.shape[axis], output.shape[axis], is_chosen)
    if rows.index_of(operand, axis) is None:
        return None
    part, starts[axis] = rows.of(operand, axis), ops.literal(0, starts[axis].dtype)
    if part.shape == output.shape:
        return part
    return to.visit(_slice(to, part, starts, output.like()))[0]


def _slice(to: Lowering, array: Value, starts: Sequence[Value], output: Value) -> Node:
    return Node(ops.window(output.shape), (array, *starts), (output,), to.stack, to.remat)


class _Rows:
    """With `is_chosen`, it also goes through values that are not large, to an expert's table."""

    def __init__(
        self, to: Lowering, limits: Limits, start: Value, size: int, length: int, is_chosen: bool
    ) -> None:
        self._is_chosen = is_chosen
        self._to, self._limits, self._length = to, limits, length
        self._known: dict[tuple[Value, int], Value] = {}
        self._unclamped, self._last_start = start, size - length

    @functools.cached_property
    def _start(self) -> Value:
        def clamped(start: Any) -> list[Any]:
            return [jnp.clip(signed(start), 0, self._last_start).astype(np.int32)]

        return self._to.call(clamped, self._unclamped)[0]

    def index_of(self, value: Value, axis: int) -> Index | None:
        """One that takes the same rows of its operands, and has the others at hand."""
        maker = self._to.makers.get(value)
        if maker is None or len(maker.outputs) > 1:
            return None
        is_table = self._is_chosen and is_from_host(value, self._to.makers)
        if not (is_table or self._limits.is_large(value)):
            return None
        for index in indices_of(maker):
            spans = (*index.inputs.values(), *index.outputs.values())
            whole = (x for n, x in enumerate(maker.inputs) if n not in index.inputs)
            is_plain = not index.is_exact and all(span[1:] == (1, 0, 0) for span in spans)
            if is_plain and index.outputs[0].axis == axis and all(map(self._is_at_hand, whole)):
                return index
        return None

    def _is_at_hand(self, value: Value) -> bool:
        """The whole value may be computed too, and then a weight would be sent for both."""
        is_weight = value.is_on_host and value.nbytes > _SMALL_SHARE * self._limits.tile
        return self._limits.can_hold(value) and not is_weight

    def of(self, value: Value, axis: int, depth: int = 0) -> Value:
        if (value, axis) not in self._known:
            self._known[value, axis] = self._computed(value, axis, depth)
        return self._known[value, axis]

    def _computed(self, value: Value, axis: int, depth: int) -> Value:
        to = self._to
        if depth > _DEEPEST or (index := self.index_of(value, axis)) is None:
            starts = [self._start if n == axis else ops.literal(0) for n in range(len(value.shape))]
            output = Value(boxes.resized(value.shape, axis, self._length), value.dtype)
            node = _slice(to, value, starts, output)
            return (to.visit(node) if value.is_on_host else to.append(node))[0]
        maker = to.makers[value]
        operands = [
            self.of(x, index.inputs[n].axis, depth + 1) if n in index.inputs else x
            for n, x in enumerate(maker.inputs)
        ]
        is_first = ops.literal(True, bool)
        tile = Tile(to, maker, index, self._length, operands, (), self._start, is_first)
        return tile.compute()[0]
