"""A scan and the one that reads its stacks backwards, with what running a step again costs."""

import collections
from collections.abc import Iterator, Sequence

from jplace._offload.ir.graph import Graph, Node, Runs, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.passes.fusion.hold import Operands
from jplace._offload.passes.recompute import levels
from jplace._offload.passes.recompute.choice import Choice, Stretch, round_trip_seconds
from jplace._offload.passes.recompute.ties import compared, operands_of, ties
from jplace._offload.rules.table import is_repeatable
from jplace._offload.timing.work import work_of


def _is_scan(node: Node) -> bool:
    loop = node.op.loop
    return bool(loop and node.op.runs is Runs.ON_DEVICE and (loop.slices or loop.stacks))


def _replaceable(node: Node) -> list[int]:
    """The inputs whose rows may be computed again."""
    if not _is_scan(node):
        return []
    (body,) = node.loop.bodies
    exact = compared([each for each in body.nodes if not each.remat])
    return [n for n in node.loop.slices if body.inputs[n] not in exact]


def find_pairs(graph: Graph) -> Iterator["Pair"]:
    """No scan is in two pairs."""
    readers: dict[Value, set[Node | None]] = collections.defaultdict(set)
    for node in graph.nodes:
        replaceable = _replaceable(node)
        for n, value in enumerate(node.inputs):
            readers[value].add(node if n in replaceable else None)
    for value in graph.result_values():
        readers[value].add(None)
    paired = set[Node]()
    for forward in filter(_is_scan, graph.nodes):
        stacks: dict[Node, list[Value]] = collections.defaultdict(list)
        for value in Operands.of(forward).stacked:
            reader, *others = readers[value] or [None]
            if reader and not others and reader.loop.reverse != forward.loop.reverse:
                stacks[reader] += [value] * bool(value.nbytes and reader not in paired)
        backward = max(stacks, key=lambda x: sum(y.nbytes for y in stacks[x]), default=None)
        if backward and stacks[backward] and forward not in paired:
            paired.add(backward)
            yield Pair(forward, backward, stacks[backward])


class Pair:
    """
    Attributes:
      stacks: those that only the backward scan reads.
      rows: for each stack of the forward scan, the value of its body.
    """

    def __init__(self, forward: Node, backward: Node, stacks: list[Value]) -> None:
        self.forward, self.backward, self.stacks = forward, backward, stacks
        (self.body,), self.trips = forward.loop.bodies, len(forward.loop.order())
        self.rows = {forward.outputs[n]: self.body.results[n].value for n in forward.loop.stacks}
        self.state = [self.body.inputs[n] for n in forward.loop.carries.values()]
        # The other stacks that the backward scan reads.
        self.shared = [x for x in Operands.of(backward).sliced if x in self.rows.keys() - stacks]

    def operand_bytes(self, limits: Limits) -> int:
        """What the device holds beside the stacks."""
        sides = map(Operands.of, (self.forward, self.backward))
        values = {x for each in sides for x in (*each.carried, *each.whole) if limits.can_hold(x)}
        return min(sum(map(limits.bytes_to_hold, values)), int(limits.kept / 2))

    def _to_send(self, limits: Limits, at_hand: Sequence[Value]) -> dict[Value, int]:
        """For the forward body's inputs, the bytes that cross the bus if a step runs again."""
        slices, found = self.forward.loop.slices, {}
        for n, outer in enumerate(self.forward.inputs):
            inner = self.body.inputs[n]
            is_sent = n in slices and outer not in at_hand and not limits.can_hold(outer)
            if outer.device_bytes and (is_sent or not limits.can_hold(inner)):
                found[inner] = inner.nbytes
        return found

    def stretch(self, limits: Limits) -> Stretch:
        to_send = self._to_send(limits, self.backward.inputs)
        (reader,) = self.backward.loop.bodies
        chosen = operands_of(reader.nodes, lambda node: bool(node.remat))
        pairs = zip(self.backward.inputs, reader.inputs, strict=False)
        # What a user's `jax.checkpoint` has chosen to keep is kept.
        saved = {self.rows[x] for x, inner in pairs if inner in chosen and x in self.stacks}
        return Stretch(
            [node for node in self.body.nodes if saved.isdisjoint(node.outputs)],
            dict.fromkeys(self.rows[value] for value in self.stacks),
            limits.hardware,
            at_hand={self.rows[value] for value in self.shared},
            state={*self.state, *saved},
            to_send=lambda value: to_send.get(value, 0),
            ties=list(ties(self.body.nodes)),
        )

    def runs(self, choice: Choice, room: float, limits: Limits) -> list[levels.Sizes]:
        if not is_repeatable(self.forward):
            return [(self.trips,)]
        hardware, carried = limits.hardware, self.forward.loop.carries
        wanted = [*choice.kept, *(self.body.results[n].value for n in carried)]
        step = self.body.giving_only(wanted)
        seconds = work_of(step.nodes, wanted, hardware).seconds
        seconds += sum(self._to_send(limits, ()).values()) / hardware.to_device_bytes_per_second
        state_bytes = sum(value.nbytes for value in self.state)
        sizes = state_bytes, choice.nbytes, self.operand_bytes(limits)
        costs = levels.Costs(*sizes, seconds, round_trip_seconds(limits))
        return levels.cheapest(self.trips, costs, room, limits)
