"""Builds a region's loop."""

import functools
from collections.abc import Hashable
from fractions import Fraction

from jplace._offload.ir import boxes, ops
from jplace._offload.ir.evaluate import loop_op
from jplace._offload.ir.graph import Graph, Loop, Node, Rows, Value
from jplace._offload.passes.fusion.block import Blocking
from jplace._offload.passes.fusion.hold import first_row
from jplace._offload.passes.fusion.layout import Port, Source, Window, scale_of, source_of
from jplace._offload.passes.fusion.region import Cut
from jplace._offload.passes.lower import Lowering, trip_number
from jplace._offload.rules.index import Tile
from jplace._offload.rules.table import Trait, has


def wrap(to: Lowering, blocking: Blocking) -> tuple[Node, dict[Value, int]]:
    """The loop's node, not yet added, and which of its outputs gives each of the region's.

    An output that is a fold's state may have a wider type.
    """
    region, trips = blocking.layout.region, blocking.trips
    inputs: dict[Hashable, Value] = {}
    outputs: dict[Hashable, Value] = {}
    ends: dict[Value, Hashable] = {}
    for cut, index in region.indexed:
        for n, position in index.carries.items():
            output = outputs[cut, cut.node.outputs[n]] = cut.node.outputs[n]
            inputs[cut, output] = region.pending.actual(cut.node.inputs[position])
        folded = [value for value in cut.totals() if (cut, value) not in inputs]
        for value in index.state:
            inputs[cut, value], outputs[cut, value] = to.zeros(value), value
        for value, state in zip(folded, index.state, strict=False):
            if region.outputs.get(value) == cut:
                ends[value] = cut, state
    carries, slices, stacks = {n: n for n in range(len(inputs))}, {}, {}
    for source, windows in blocking.layout.windows.items():
        for window in windows if isinstance(source, Port) else ():
            assert isinstance(source, Port)
            slices[len(inputs)] = Rows(source.axis, int(blocking.block * source.pace), window.low)
            inputs[source, window] = source.value
    inputs |= {value: value for value in blocking.layout.operands.whole}
    for value, cut in region.outputs.items():
        if (span := cut.span_of(value)) is not None:
            if trips > 1:
                stacks[len(outputs)] = Rows(span.axis, int(blocking.block * cut.pace) * span.scale)
            outputs[cut, value] = value
        ends.setdefault(value, (cut, value))
    is_even = all(
        blocking.length(source.pace, window, is_last=True)
        == blocking.length(source.pace, window, is_last=False)
        for source, windows in blocking.layout.windows.items()
        for window in windows
    )
    stacked = list(outputs.values())
    is_even &= all(rows.start(trips) == stacked[n].shape[rows.axis] for n, rows in stacks.items())
    kinds = [True] if trips == 1 or is_even else [False, True]
    bodies = tuple(_Body(to.sibling(), blocking, each).graph(inputs, outputs) for each in kinds)
    loop = Loop(bodies, trips, carries, slices, stacks, reverse=region.direction < 0)
    seed, positions = region.seed.node, {key: n for n, key in enumerate(outputs)}
    node = Node(
        loop_op(loop), tuple(inputs.values()), tuple(outputs.values()), seed.stack, seed.remat
    )
    return node, {value: positions[key] for value, key in ends.items()}


class _Body:
    def __init__(self, to: Lowering, blocking: Blocking, is_last: bool) -> None:
        self._to, self._blocking, self._region = to, blocking, blocking.layout.region
        self._length = functools.partial(blocking.length, is_last=is_last)
        self._number = trip_number()
        first = blocking.trips - 1 if self._region.direction < 0 else 0
        to.stack = self._region.seed.node.stack
        self._is_first = to.one(ops.EQUAL, [self._number, ops.literal(first)], (), ops.BOOL)
        # Inputs by their keys, what is carried by (cut, value), tiles by (source, window, value).
        self._known: dict[Hashable, Value] = {}

    def graph(self, inputs: dict[Hashable, Value], outputs: dict[Hashable, Value]) -> Graph:
        known = self._known
        for key, value in inputs.items():
            known[key] = value.like()
            match key:
                case (Port() as port, Window() as window):
                    shape = boxes.resized(value.shape, port.axis, self._length(port.pace, window))
                    known[key] = known[port, window, value] = Value(shape, value.dtype)
        own = [*(known[key] for key in inputs), self._number]
        for cut in self._region.cuts:
            self._to.stack = cut.node.stack
            if cut.index is None:
                operands = [self._whole(cut, n) for n in range(len(cut.node.inputs))]
                made = self._to.add(cut.node.op, operands, (x.like() for x in cut.node.outputs))
                known.update(((cut, x), y) for x, y in zip(cut.node.outputs, made, strict=True))
            for window in self._blocking.layout.windows.get(cut, ()):
                self._compute(cut, window)
        results = []
        for key, value in outputs.items():
            if key not in inputs:
                cut = self._region.outputs[value]
                span = cut.span_of(value)
                assert span is not None
                rows = Window(0, 0, value.shape[span.axis])
                known[key] = self._rows(cut, value, span.axis, cut.pace * span.scale, rows)
            results.append(known[key])
        return self._to.graph(own, results)

    def _whole(self, cut: Cut, position: int) -> Value:
        value = cut.node.inputs[position]
        if (source := self._region.cuts[cut].get(position)) is not None:
            return self._known[source, value]
        value = self._region.pending.actual(value)
        return self._known.get(value, value)

    def _rows(self, source: Source, value: Value, axis: int, pace: Fraction, rows: Window) -> Value:
        """They lie within one of the source's windows."""
        scale = scale_of(source, value)
        for window in self._blocking.layout.windows[source]:
            first = rows.low - window.low * scale
            if first >= 0 and rows.high <= window.high * scale and rows.stop <= window.stop * scale:
                tile = self._known[
                    source, window, source.value if isinstance(source, Port) else value
                ]
                return self._to.window(
                    tile, boxes.along(tile.shape, axis, first, first + self._length(pace, rows))
                )
        raise AssertionError(f"No window of {value} has {rows}.")

    def _compute(self, cut: Cut, window: Window) -> None:
        node, index, known = cut.node, cut.index, self._known
        assert index is not None
        carried = {position: node.outputs[n] for n, position in index.carries.items()}
        operands = []
        for n, value in enumerate(node.inputs):
            if (span := index.inputs.get(n)) is not None:
                source = source_of(self._region, cut, n)
                operands.append(
                    self._rows(source, value, span.axis, cut.pace * span.scale, window.rows(span))
                )
            else:
                operands.append(known[cut, carried[n]] if n in carried else self._whole(cut, n))
        lengths = [index.size, *(node.inputs[n].shape[x.axis] for n, x in index.inputs.items())]
        lengths += node.inputs[0].shape if has(node, Trait.TOUCHES_PART) else ()
        rows = Rows(0, int(self._blocking.block * cut.pace), window.low)
        start = first_row(self._to, self._number, rows, max(lengths), node)
        state = [known[cut, value] for value in index.state]
        length = self._length(cut.pace, window)
        made = Tile(self._to, node, index, length, operands, state, start, self._is_first).compute()
        keys: list[Hashable] = [
            (cut, value) if n in index.carries else (cut, window, value)
            for n, value in enumerate(node.outputs)
            if n in index.outputs or n in index.carries
        ]
        known.update(zip([*keys, *((cut, x) for x in index.state)], made, strict=True))
