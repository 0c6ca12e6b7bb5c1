"""Writes out the trips of short loops that stream.

Their slices are then values like any other: they can stay resident, be sent ahead, or wait on the
device for the next loop. The trips still share one executable.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jplace._offload.ir import boxes, ops
from jplace._offload.ir.builder import Builder
from jplace._offload.ir.graph import Graph, Home, Node, Rows, Runs, Value
from jplace._offload.ir.limits import TILES_IN_A_LAUNCH, Limits

# With more trips, the arrays are so much larger than the room that residents would save little.
_MOST_TRIPS = 128
# These keep the planning in proportion to the program's length.
_MOST_NODES_ADDED, _MOST_GROWTH = 10_000, 8


def unroll(graph: Graph, limits: Limits) -> Graph:
    to = _Unroller(limits, _MOST_NODES_ADDED + _MOST_GROWTH * len(graph.nodes))
    return to.graph(graph.inputs, graph.giving(to.inline(graph, graph.inputs)))


def is_short(node: Node, limits: Limits) -> bool:
    loop = node.op.loop
    if loop is None or node.op.runs is Runs.ON_DEVICE or loop.picks:
        return False
    if not (loop.slices or loop.stacks or limits.spreads):  # A loop stays on one device.
        return False
    for body in loop.bodies:
        for n, result in enumerate(body.results):
            is_in_place = result.value in body.overwrites or result.value is result.donor
            if result.donor and not (
                is_in_place if node.outputs[n].home is Home.DEVICE else result.on_device
            ):
                return False  # Only the host's own loop makes room by freeing the old value.
    return loop.trips is not None and loop.trips <= _MOST_TRIPS


class _Unroller(Builder):
    def __init__(self, limits: Limits, most_nodes: int) -> None:
        super().__init__(limits.tile)
        self._limits, self._most_nodes = limits, most_nodes
        self._launches, self._number_of = itertools.count(1), functools.cache(_as_operand)

    def visit(self, node: Node) -> Sequence[Value]:
        if not is_short(node, self._limits):
            return self.append(node)
        body = node.loop.bodies[0]
        if len(self.nodes) + len(body.nodes) * len(node.loop.order()) > self._most_nodes:
            return self.append(node)
        sent = sum(x.device_bytes for x in (*body.inputs, *body.result_values()))
        is_one_launch = sent <= TILES_IN_A_LAUNCH * self._limits.tile and all(
            each.op.runs is Runs.ON_DEVICE for each in body.nodes
        )
        launches = self._launches if is_one_launch else itertools.repeat(0)
        return unrolled(self, node, launches, self._number_of)


def _as_operand(trip: int) -> Value:
    """Unlike a literal, it leaves the trips' code the same."""
    return Value((), np.dtype(np.int32), Home.STABLE, np.asarray(trip, np.int32))


def unrolled(
    to: Builder,
    node: Node,
    launches: Iterator[int] | None = None,
    number_of: Callable[[int], Value] = ops.literal,
) -> list[Value]:
    """Adds each trip's nodes, and returns the loop's outputs."""
    loop, inputs, outer = node.loop, list(node.inputs), to.launch
    parts: dict[int, list[Value]] = {n: [] for n in loop.stacks}
    for position in loop.carries.values():  # A compiled loop has made no copy to overwrite.
        is_overwritten = any(
            body.inputs[position] in body.overwrites.values() for body in loop.bodies
        )
        if is_overwritten and inputs[position] not in map(to.overwrites.get, node.outputs):
            inputs[position] = to.private(inputs[position])
    for trip in loop.order():
        body, operands = loop.bodies[loop.body_number(trip)], [*inputs, number_of(trip)]
        for n, rows in loop.slices.items():
            operands[n] = _rows(to, inputs[n], rows, trip, body.inputs[n].shape[rows.axis])
        to.launch = outer if launches is None else next(launches)
        outputs = to.inline(body, operands)
        to.launch = outer
        for n, position in loop.carries.items():
            inputs[position] = outputs[n]
        for n, each in parts.items():
            each.append(outputs[n])
    for n, each in parts.items():
        outputs[n] = to.concatenate(
            each[:: -1 if loop.reverse else 1], loop.stacks[n].axis, on_host=True
        )
    return outputs


def _rows(to: Builder, array: Value, rows: Rows, trip: int, length: int) -> Value:
    axis, start = rows.axis, rows.start(trip)
    first = min(max(start, 0), array.shape[axis] - 1)
    stop = max(min(start + length, array.shape[axis]), first + 1)
    box = boxes.along(array.shape, axis, first, stop)
    if not array.is_on_host and array.home is not Home.DEVICE and array.nbytes > to.tile > 0:
        array = to.downloaded(array)  # The loop was planned without room for all of it.
    inside = to.window(array, box)
    if (first, stop) == (start, start + length):
        return inside
    op = ops.host_op("edge", ops.nearest_rows, axis, start - first, length)
    return to.one(op, [inside], boxes.resized(array.shape, axis, length))
