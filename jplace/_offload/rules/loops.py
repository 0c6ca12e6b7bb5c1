"""The indices of a user's loop: a scan's own steps, and axes that its body keeps apart (`vmap`)."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from jplace._offload.ir import boxes, ops
from jplace._offload.ir.evaluate import loop_op
from jplace._offload.ir.graph import Graph, Loop, Node, Value
from jplace._offload.rules import partial_sums
from jplace._offload.rules.index import Index, Span, Tile, accumulator
from jplace._offload.rules.partial_sums import LinearOf, PartialSums

if TYPE_CHECKING:
    from jplace._offload.passes.lower import Lowering

IndicesOf: TypeAlias = Callable[[Node], list[Index]]
_Port: TypeAlias = tuple[bool, int]  # Whether it is an output, and its position.


def indices(indices_of: IndicesOf, node: Node, linear_of: LinearOf | None = None) -> list[Index]:
    """With `linear_of`, also the axes over which the body sums."""
    found = [_steps(node)] if node.loop.slices or node.loop.stacks else []
    seen: set[tuple[int, int]] = set()
    bodies = [_Body(body, functools.cache(indices_of), linear_of) for body in node.loop.bodies]
    for n, output in enumerate(node.outputs):
        for axis in range(n in node.loop.stacks, len(output.shape)):
            if output.shape[axis] > 1 and (n, axis) not in seen:
                index = _independent(node, bodies, n, axis)
                found += [index] if index else []
                seen.update((m, span.axis) for m, span in (index.outputs.items() if index else ()))
    return found


def _steps(node: Node) -> Index:
    """A tile is a shorter scan."""
    loop = node.loop

    def tile(tile: Tile) -> Sequence[Value]:
        if tile.length == 1:
            return tile.to.inline(loop.bodies[0], [*tile.inputs, ops.literal(0)])
        op = loop_op(dataclasses.replace(loop, trips=tile.length))
        return tile.to.add(op, tile.inputs, tile.outputs())

    assert loop.trips is not None
    inputs, outputs = (dict.fromkeys(ports, Span(0)) for ports in (loop.slices, loop.stacks))
    direction = -1 if loop.reverse else 1
    return Index(loop.trips, inputs, outputs, tile, loop.carries, direction=direction)


class _Cuts(NamedTuple):
    """One independent axis, through a body."""

    axes: dict[Value, int]
    indices: dict[Node, Index]
    sums: PartialSums = PartialSums()


class _Body:
    def __init__(
        self, graph: Graph, indices_of: IndicesOf, linear_of: LinearOf | None = None
    ) -> None:
        self.graph, self._indices_of, self._linear_of = graph, indices_of, linear_of
        self.values: dict[_Port, Value] = {(False, n): x for n, x in enumerate(graph.inputs)}
        self.values |= {(True, n): x for n, x in enumerate(graph.result_values())}
        self._nodes: dict[Value, list[tuple[Node, _Port]]] = {}
        for node in graph.nodes:
            for is_output, values in enumerate((node.inputs, node.outputs)):
                for n, value in enumerate(values):
                    self._nodes.setdefault(value, []).append((node, (bool(is_output), n)))

    def follow(self, cuts: _Cuts, value: Value, axis: int) -> bool:
        """Adds all that the axis runs through. False if some node mixes its elements."""
        todo = [(value, axis)]
        while todo:
            value, axis = todo.pop()
            if value in cuts.axes:
                if cuts.axes[value] != axis:
                    return False
                continue
            cuts.axes[value] = axis
            for node, (is_output, n) in self._nodes.get(value, ()):
                for index in (
                    [cuts.indices[node]] if node in cuts.indices else self._indices_of(node)
                ):
                    span = (index.outputs if is_output else index.inputs).get(n)
                    if span is not None and span.axis == axis and self._admits(node, index):
                        break
                else:
                    return False
                if cuts.indices.setdefault(node, index) is index:
                    todo += [(node.inputs[m], each.axis) for m, each in index.inputs.items()]
                    todo += [(node.outputs[m], each.axis) for m, each in index.outputs.items()]
        return True

    def _admits(self, node: Node, index: Index) -> bool:
        linear_of = self._linear_of
        return _keeps_apart(node, index) or bool(
            linear_of and partial_sums.is_sum(linear_of, node, index)
        )

    def partial_sums(self, loop: Loop, cuts: _Cuts) -> PartialSums | None:
        if self._linear_of is None:
            return PartialSums()
        sums = {node for node, index in cuts.indices.items() if not index.outputs}
        return partial_sums.find(self._linear_of, loop, self.graph, cuts.indices, sums)


def _keeps_apart(node: Node, index: Index) -> bool:
    is_folded = bool(index.state) and not (node.op.loop and index.outputs)
    return not (is_folded or index.carries or any(index.shifts(node, n) for n in index.inputs))


def _independent(node: Node, bodies: list[_Body], output: int, axis: int) -> Index | None:
    """The outputs that lack the axis, such as a counter, are the same in every tile."""
    loop, ports = node.loop, dict[_Port, int]()
    cuts, todo = [_Cuts({}, {}) for _ in bodies], [((True, output), axis)]
    while todo:
        port, axis = todo.pop()
        if port in ports:
            if ports[port] != axis:
                return None
            continue
        ports[port] = axis
        for body, own in zip(bodies, cuts, strict=True):
            if not body.follow(own, body.values[port], axis):
                return None
            todo += [
                (each, own.axes[x])
                for each, x in body.values.items()
                if x in own.axes and ports.get(each) != own.axes[x]
            ]
        for pair in loop.carries.items():
            if port in ((True, pair[0]), (False, pair[1])):
                todo += [((True, pair[0]), axis), ((False, pair[1]), axis)]
    if any(
        axis == 0 and n in (loop.stacks if side else loop.slices)
        for (side, n), axis in ports.items()
    ):
        return None
    ends_unevenly = loop.trips is None and (True, 0) in ports
    if ends_unevenly and any((True, n) not in ports for n in loop.carries):
        return None
    for n, body in enumerate(bodies):
        if (sums := body.partial_sums(loop, cuts[n])) is None:
            return None
        cuts[n] = cuts[n]._replace(sums=sums)
    if any(each.sums.outputs != cuts[0].sums.outputs for each in cuts):
        return None
    lengths = {
        port: (node.outputs if port[0] else node.inputs)[port[1]].shape[n]
        for port, n in ports.items()
    }
    size = math.gcd(*lengths.values(), *(x.size for each in cuts for x in each.indices.values()))
    inputs, outputs = (
        {
            n: Span(axis, lengths[side, n] // size)
            for (side, n), axis in ports.items()
            if side == wanted
        }
        for wanted in (False, True)
    )
    inner = [x.nbytes for each in cuts for x in each.axes]
    inner += [index.inner_bytes for each in cuts for index in each.indices.values()]
    folded = ((n, value) for n, value in enumerate(node.outputs) if n not in outputs)
    state = [
        accumulator(value) if n in cuts[0].sums.outputs else value.like() for n, value in folded
    ]
    tile = functools.partial(_tile, [body.graph for body in bodies], cuts)
    return Index(size, inputs, outputs, tile, state=state, is_bounded=True, inner_bytes=max(inner))


def _tile(bodies: list[Graph], cuts: list[_Cuts], tile: Tile) -> Sequence[Value]:
    graphs = []
    for body, own in zip(bodies, cuts, strict=True):
        # It takes the tile's start too, for `iota` and random bits.
        start = tile.start.like()
        graph = _narrowed(tile.to.sibling(), body, own, tile.index.size, tile.length, start)
        *inputs, number = graph.inputs
        graphs.append(dataclasses.replace(graph, inputs=[*inputs, start, number]))
    to, loop, operands = tile.to, tile.node.loop, list(tile.inputs)
    summed = cuts[0].sums.outputs
    for position in (position for n, position in loop.carries.items() if n in summed):
        operands[position] = partial_sums.once(to, operands[position], tile.start)
    op = loop_op(dataclasses.replace(loop, bodies=tuple(graphs)))
    outputs = to.add(op, [*operands, tile.start], tile.outputs())
    folded = [n for n in range(len(outputs)) if n not in tile.index.outputs]
    for n, total in zip(folded, tile.state, strict=False):
        if n in summed:
            outputs[n] = to.one(
                ops.ADD, [total, to.converted(outputs[n], total.dtype)], total.shape
            )
    return [outputs[n] for n in (*sorted(tile.index.outputs), *folded)]


def one_step(
    indices_of: IndicesOf, graph: Graph, value: Value, axis: int, to: "Lowering"
) -> tuple[Graph, list[int | None]] | None:
    """The graph for one row of that value, and that axis in each of its inputs and results.

    None if some node mixes the rows. No node may depend on the row's number.
    """
    cuts, size = _Cuts({}, {}), value.shape[axis]
    if not _Body(graph, indices_of).follow(cuts, value, axis):
        return None
    lengths = {x.shape[n] for x, n in cuts.axes.items()} | {x.size for x in cuts.indices.values()}
    if lengths != {size}:
        return None
    axes = list(map(cuts.axes.get, (*graph.inputs, *graph.result_values())))
    return _narrowed(to, graph, cuts, size, 1, ops.literal(0)), axes


def _narrowed(
    to: "Lowering", body: Graph, cuts: _Cuts, size: int, length: int, start: Value
) -> Graph:
    """The body for `length` of the axis's `size` steps."""

    def narrowed(value: Value) -> Value:
        if (axis := cuts.axes.get(value)) is None:
            return value.like()
        rows = value.shape[axis] // size * length
        return Value(boxes.resized(value.shape, axis, rows), value.dtype)

    known = {value: narrowed(value) for value in body.inputs}
    inputs = list(known.values())
    for node in body.nodes:
        to.stack, to.remat = node.stack, node.remat
        operands = [known.get(value, value) for value in node.inputs]
        for n, operand in enumerate(operands):
            if (node, n) in cuts.sums.terms:
                operands[n] = partial_sums.once(to, operand, start)
        if (index := cuts.indices.get(node)) is None:
            made = to.add(node.op, operands, map(narrowed, node.outputs))
            known.update(zip(node.outputs, made, strict=True))
            continue
        steps = index.size // size
        first = to.affine(start, steps, dtype=start.dtype)
        state = [] if index.outputs else list(map(to.zeros, index.state))
        own = Tile(to, node, index, steps * length, operands, state, first, ops.literal(True, bool))
        order = sorted(range(len(node.outputs)), key=lambda n: n not in index.outputs)
        for n, tile in zip(order, own.compute(), strict=True):
            known[node.outputs[n]] = to.converted(tile, node.outputs[n].dtype)
    return to.graph(inputs, [known.get(x, x) for x in body.result_values()])
