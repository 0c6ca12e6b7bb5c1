"""Decides which of a loop's operands are on the device throughout, and plans its bodies for that.

The body slices and updates what is held. The host slices and stacks the rest, and launches each
trip. A loop that needs nothing of the host is compiled whole.
"""

import dataclasses
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import jax
import numpy as np

from jplace._offload.ir import boxes, ops
from jplace._offload.ir.builder import Builder
from jplace._offload.ir.evaluate import loop_op
from jplace._offload.ir.graph import Graph, Home, Node, Op, Result, Rows, Runs, Value
from jplace._offload.ir.limits import Limits, TooSmallError
from jplace._offload.passes.fusion.pending import Pending
from jplace._offload.passes.lower import Lowering, trip_number
from jplace._offload.rules.index import nearest_rows

Bound: TypeAlias = Callable[[Graph, Limits], Graph]  # All the passes that a body goes through.

_TILES_IN_A_BODY = 6  # Fewer than in a whole plan, since nothing stays resident there.
_DEEPEST = 24  # Of loops inside loops.


class Operands(NamedTuple):
    carried: Sequence[Value]  # As the outputs that they become.
    whole: Sequence[Value]
    sliced: Sequence[Value]
    stacked: Sequence[Value]

    @classmethod
    def of(cls, node: Node) -> "Operands":
        loop, inputs = node.loop, enumerate(node.inputs)
        return cls(
            [x for n, x in enumerate(node.outputs) if n not in loop.stacks],
            [x for n, x in inputs if n not in loop.slices and n not in loop.carries.values()],
            [node.inputs[n] for n in loop.slices],
            [node.outputs[n] for n in loop.stacks],
        )


def choose_held(operands: Operands, pending: Pending, most: float | None = None) -> set[Value]:
    """First what would otherwise cross the bus in each trip. At most `most` bytes, if given."""
    limits, held = pending.limits, set[Value]()
    left = limits.kept if most is None else most
    whole, sliced = (
        [x for x in each if x not in pending.tables] for each in (operands.whole, operands.sliced)
    )
    operands = operands._replace(whole=whole, sliced=sliced)

    def take(values: Iterable[Value], allowance: float) -> None:
        nonlocal left
        for value in sorted(dict.fromkeys(values), key=lambda value: value.device_bytes):
            nbytes = 0 if value in held else limits.bytes_to_hold(value)
            if nbytes <= min(left, allowance) or not nbytes:
                held.add(value)
                left, allowance = left - nbytes, allowance - nbytes

    take(operands.carried, left)
    whole = [value for value in operands.whole if value.device_bytes <= limits.kept]
    if sum(map(limits.bytes_to_hold, set(whole))) <= left:
        take(whole, left)
    else:  # The body's own plan then streams the weights, and keeps as many as it can.
        take((x for x in operands.whole if not x.is_on_host), limits.tile)
    ports = (*operands.sliced, *operands.stacked)
    # If the host slices some anyway, holding the others only takes room from the body.
    streams = any(x.is_on_host and limits.is_large(x) and x not in held for x in operands.sliced)
    small = (x for x in ports if x.nbytes <= limits.tile or not x.device_bytes)
    take(small, limits.tile if streams else left)
    take((x for x in operands.sliced if not x.is_on_host and limits.can_hold(x)), left)
    take((x for x in operands.stacked if x in pending.on_device), left)
    if held.issuperset((*operands.carried, *operands.whole, *operands.sliced)):
        # Otherwise the host launches each trip anyway, and each part can then stay or leave.
        used = (value for value in operands.stacked if value not in pending.returned)
        take(filter(limits.can_hold, used), left)
    return held


def first_row(to: Builder, number: Value, rows: Rows, length: int, node: Node) -> Value:
    """Of a trip, on an axis of that length."""
    if length < ops.LONG_AXIS or jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return to.affine(
            number, rows.stride, rows.offset, np.int32 if length < ops.LONG_AXIS else np.int64
        )

    def refuse(*_: Any) -> NoReturn:
        raise TooSmallError(node, max(value.nbytes for value in (*node.inputs, *node.outputs)))

    # It would overflow. Most tiles never ask where they start, and then this node is dropped.
    return to.one(Op("start", refuse, refuse, {}), [number], ())


@dataclasses.dataclass(frozen=True)
class Holder:
    """Adds one loop to the new graph.

    Attributes:
      exclusive: the inputs that nothing else uses, whose buffers the loop may take over.
      tile: for the bodies, if they are known to need no loops.
    """

    to: Lowering
    node: Node
    held: Container[Value]
    exclusive: Container[Value]
    limits: Limits
    tile: float | None
    bound: Bound

    def add(self) -> Node:
        """Returns the new node, which the caller appends."""
        to, node, loop = self.to, self.node, self.node.loop
        inputs, carries = list(node.inputs), dict(loop.carries)
        is_own = {n: inputs[n] in self.exclusive for n in carries.values()}
        for n, value in enumerate(node.outputs):
            if value in to.overwrites:
                is_own[carries.setdefault(n, inputs.index(to.overwrites[value]))] = True
            elif n in loop.stacks and value in self.held:
                carries[n], is_own[len(inputs)] = len(inputs), True
                inputs.append(to.zeros(value))
        is_held = [value in self.held for value in inputs]
        for n, position in carries.items():
            is_held[position] = node.outputs[n] in self.held
        limits = self._inner_limits()
        bodies = tuple(
            self.bound(self._body(body, inputs, is_held, carries), limits) for body in loop.bodies
        )
        slices = {n: rows for n, rows in loop.slices.items() if not is_held[n]}
        stacks = {n: rows for n, rows in loop.stacks.items() if n not in carries}
        is_compiled = limits.compiles_loops and all(is_held) and all(map(_is_on_device, bodies))
        outputs = [
            x if x in to.overwrites else x.like(Home.TEMPORARY if x in self.held else Home.HOST)
            for x in node.outputs
        ]
        for n, position in carries.items():
            if is_held[position] and not is_compiled:  # The trips donate it.
                if not is_own[position]:
                    inputs[position] = to.private(inputs[position])
                to.overwrites[outputs[n]] = inputs[position]
            elif is_held[position] and is_own[position] and self.limits.is_large(outputs[n]):
                to.overwrites[outputs[n]] = inputs[position]
        loop = dataclasses.replace(
            loop, bodies=bodies, carries=carries, slices=slices, stacks=stacks
        )
        op = loop_op(loop, Runs.ON_DEVICE if is_compiled else Runs.BY_TRIPS)
        return Node(op, tuple(inputs), tuple(outputs), node.stack, node.remat)

    def _inner_limits(self) -> Limits:
        limits, node = self.limits, self.node
        if limits.depth > _DEEPEST:
            raise TooSmallError(node, 2 * limits.room)
        carried = {node.inputs[n] for n in node.loop.carries.values()}
        held = {x for x in (*node.inputs, *node.outputs) if x in self.held and x not in carried}
        inner = limits.beside(sum(map(limits.bytes_to_hold, held)))
        share = limits.share_of(node)  # For the loops in its body, if it has any.
        tile = self.tile or min(limits.tile, inner.room / _TILES_IN_A_BODY) * share
        return inner._replace(tile=tile, recomputes=limits.recomputes and self.tile is None)

    def _body(
        self, body: Graph, outer: list[Value], is_held: list[bool], carries: dict[int, int]
    ) -> Graph:
        to, node, loop = self.to.sibling(), self.node, self.node.loop
        to.stack, number = node.stack, trip_number(Home.HOST)
        inputs, operands = [], []
        for n, value in enumerate(outer):
            if is_held[n]:
                inputs.append(value.like(Home.DEVICE))
            elif n in loop.slices or n in carries.values():
                inputs.append(body.inputs[n].like(Home.HOST))
            else:  # It is the same in each trip, but a branch's weights stay between calls.
                is_stable = value.home is Home.STABLE or not loop.picks
                inputs.append(value.like(Home.STABLE if is_stable else Home.HOST))
        for n, value in enumerate(inputs[: len(node.inputs)]):
            is_sliced = n in loop.slices and is_held[n]
            operands.append(
                self._sliced(to, value, n, body.inputs[n], number) if is_sliced else value
            )
        results = []
        for n, value in enumerate(to.inline(body, [*operands, number])):
            donor = inputs[carries[n]] if n in carries and is_held[carries[n]] else None
            if donor is not None and n in loop.stacks:
                value = to.updated(donor, value, self._corner(to, donor, loop.stacks[n], number))
            on_device = donor is None and node.outputs[n] in self.held
            results.append(Result(value, on_device, donor, prefers_device=donor is not None))
        return to.graph([*inputs, number], results)

    def _corner(self, to: Builder, array: Value, rows: Rows, number: Value) -> list[Value]:
        start = first_row(to, number, rows, array.shape[rows.axis], self.node)
        return [
            start if n == rows.axis else ops.literal(0, start.dtype)
            for n in range(len(array.shape))
        ]

    def _sliced(
        self, to: Lowering, array: Value, position: int, like: Value, number: Value
    ) -> Value:
        loop = self.node.loop
        rows = loop.slices[position]
        axis, length = rows.axis, like.shape[rows.axis]
        ends = ((trip, loop.bodies[loop.body_number(trip)]) for trip in range(loop.trips or 0)[-2:])
        stop = max(rows.start(trip) + body.inputs[position].shape[axis] for trip, body in ends)
        corner = self._corner(to, array, rows, number)
        if rows.offset < 0 or stop > array.shape[axis]:
            return to.call(
                lambda x, start: [nearest_rows(x, axis, start, length)], array, corner[axis]
            )[0]
        if loop.trips == 1:
            return to.window(array, boxes.along(array.shape, axis, rows.offset, stop))
        return to.one(ops.window(like.shape), [array, *corner], like.shape)


def _is_on_device(body: Graph) -> bool:
    are_results = all(x.on_device and x.value.base is None for x in body.results)
    reads_views = any(value.base for node in body.nodes for value in node.inputs)
    return are_results and not reads_views and all(x.op.runs is Runs.ON_DEVICE for x in body.nodes)
