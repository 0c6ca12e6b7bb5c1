"""Finds the *tables*: host arrays of which a call reads only the parts that it chooses."""

import collections
from collections.abc import Mapping

from jplace._offload.ir import ops
from jplace._offload.ir.graph import Graph, Loop, Node, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.rules import picks
from jplace._offload.rules.table import Trait, has

_DEEPEST = 12  # Of the cheap nodes, such as a dequantization's, between a table and its choice.


def is_from_host(value: Value, makers: Mapping[Value, Node], depth: int = 0) -> bool:
    """Whether it is a host array, or a cheap function of one of about its size."""
    if value.is_on_host:
        return True
    if (maker := makers.get(value)) is None or depth > _DEEPEST or not has(maker, Trait.CHEAP):
        return False
    large = (x for x in maker.inputs if 8 * x.size >= value.size)
    return any(is_from_host(x, makers, depth + 1) for x in large)


def tables_of(node: Node, limits: Limits) -> list[Value]:
    """Those of a loop, which should neither hold nor send them whole."""
    if (loop := node.op.loop) is None:
        return []
    least = picks.least_row_bytes(limits)
    found = {n: x for n, x in enumerate(node.inputs) if x.is_on_host and x.nbytes >= least}
    if not loop.picks:  # Each trip waits for the host, which must spare the bus a row for that.
        trips = loop.trips or loop.most_trips
        found = {n: x for n, x in found.items() if trips and x.nbytes >= trips * least}
    bodies = [_Uses(body, limits) for body in loop.bodies] if found else []
    return [value for n, value in found.items() if _chooses(loop, bodies, n)]


def _chooses(loop: Loop, bodies: list["_Uses"], position: int) -> bool:
    if loop.picks:
        return any(body.is_read_in_part(body.inputs[position]) for body in bodies)
    is_carried = position in loop.carries.values()
    return not is_carried and all(body.is_only_chosen(body.inputs[position]) for body in bodies)


class _Uses:
    def __init__(self, graph: Graph, limits: Limits) -> None:
        self.inputs, self._limits = graph.inputs, limits
        self._returned = set(graph.result_values())
        self._users: dict[Value, list[Node]] = collections.defaultdict(list)
        for node in graph.nodes:
            for value in dict.fromkeys(node.inputs):
                self._users[value].append(node)

    def is_read_in_part(self, value: Value) -> bool:
        parts = (
            has(x, Trait.SLICES) and x.outputs[0].size < value.size for x in self._users[value]
        )
        return value not in self._returned and all(parts)

    def is_only_chosen(self, value: Value, depth: int = 0) -> bool:
        if value in self._returned or depth > _DEEPEST or not self._users[value]:
            return False
        return all(self._only_chooses(node, value, depth) for node in self._users[value])

    def _only_chooses(self, node: Node, value: Value, depth: int) -> bool:
        if (loop := node.op.loop) is not None:
            bodies = [_Uses(body, self._limits) for body in loop.bodies]
            return all(_chooses(loop, bodies, n) for n, x in enumerate(node.inputs) if x is value)
        if picks.table_of(node, self._limits) is value:
            return True
        is_cheap = has(node, Trait.CHEAP) and not has(node, Trait.UPDATES)
        return is_cheap and all(self.is_only_chosen(x, depth + 1) for x in node.outputs)


def is_choice(node: Node) -> bool:
    return node.op.name == ops.CHOOSE
