"""Orders the nodes so that values die soon after they are made, and groups them.

Costly nodes keep the order of the trace. A cheap one runs as late as it can, just before its
first user, unless it frees memory: then it runs as soon as its inputs exist. So each gradient is
followed by its part of the optimizer's update, and does not wait on the host for the others.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import TypeAlias

from jplace._offload.ir.graph import Graph, Home, Node, Runs, Value
from jplace._offload.rules.table import Trait, has

Group: TypeAlias = list[Node]  # A node that has a time of its own, after the cheap ones it needs.
_Time: TypeAlias = tuple[int, int]  # The costly node that it follows, and a rank among those.

_TINY = 256
_MOST_REPEATED_NODES = 16


def order(graph: Graph) -> list[Group]:
    movable = _movable(graph)
    return _with_repeats(_groups(graph, movable), _repeatable(graph, movable))


def with_early_loops(graph: Graph) -> Graph:
    """Moves the loops that only update results, while each is still one node."""
    nodes = [node for group in _groups(graph, _movable(graph)) for node in group]
    return dataclasses.replace(graph, nodes=nodes)


def _groups(graph: Graph, movable: list[bool]) -> list[Group]:
    nodes = graph.nodes
    made_at = {value: n for n, node in enumerate(nodes) for value in node.outputs}
    earliest = _Earliest(graph, made_at)
    for n, node in enumerate(nodes):
        earliest.visit(n, node, movable[n])
    times = _latest(nodes, made_at, earliest.times)
    order = sorted(range(len(nodes)), key=times.__getitem__)  # Ties keep the order of the trace.
    return [[nodes[n] for n in group] for _, group in itertools.groupby(order, times.__getitem__)]


def _movable(graph: Graph) -> list[bool]:
    """Whoever touches a buffer that is overwritten keeps its place."""
    in_place = {*graph.overwrites, *graph.overwrites.values()}
    returned = set(graph.result_values())

    def is_movable(node: Node) -> bool:
        values = (*node.inputs, *node.outputs)
        if node.op.has_effects or node.launch or not in_place.isdisjoint(values):
            return False
        if node.op.runs is not Runs.ON_DEVICE:
            return node.op.runs is Runs.BY_TRIPS and returned.issuperset(node.outputs)
        return has(node, Trait.CHEAP | Trait.SHRINKS) or all(x.nbytes <= _TINY for x in values)

    return list(map(is_movable, graph.nodes))


class _Earliest:
    """Visits the nodes in order, and gives each its `times`: None if it should wait for a user."""

    def __init__(self, graph: Graph, made_at: dict[Value, int]) -> None:
        self.times: list[_Time | None] = []
        self._made_at, self._count = made_at, len(graph.nodes)
        self._returned = {value.root for value in graph.result_values()}
        self._users = collections.Counter(x for node in graph.nodes for x in set(node.inputs))
        self._users.update(self._returned)
        self._ready: list[int] = []  # The last costly node that each depends on.
        self._remat_starts = {0: -1}  # A recomputation must not move back to the forward pass.
        self._launch_starts: dict[int, int] = {}
        self._ranks: dict[Value, int] = {}  # Equal for all that is computed from one tile.
        self._computed: set[Value] = set()  # What is more than a cheap function of the inputs.
        self._held: dict[Value, int] = {}  # Its bytes or, if it waits, those that wait only for it.

    def visit(self, n: int, node: Node, is_movable: bool) -> None:
        if not is_movable:
            n = self._launch_starts.setdefault(node.launch, n) if node.launch else n
            self._ready.append(n)
            self.times.append((n, -1))
            self._ranks.update(dict.fromkeys(node.outputs, n))
            self._computed.update(node.outputs)
            self._held.update((value, value.nbytes) for value in node.outputs)
            return
        makers = (self._made_at[x.root] for x in node.inputs if x.root in self._made_at)
        start = self._remat_starts.setdefault(node.remat, n)
        self._ready.append(max([start, *(self._ready[maker] for maker in makers)]))
        time = self._ready[n], self._rank(node)
        dying_bytes = sum(self._held.get(x, 0) for x in set(node.inputs) if self._users[x] == 1)
        is_early = self._frees_memory(node, dying_bytes)
        self.times.append(time if is_early else None)
        self._held.update((x, x.nbytes if is_early else dying_bytes) for x in node.outputs)
        if not self._computed.isdisjoint(node.inputs):
            self._computed.update(node.outputs)

    def _rank(self, node: Node) -> int:
        """Keeps the work on one tile together, among the nodes that are ready at once."""
        for value in node.inputs:
            if value.root not in self._made_at and value.shape:
                self._ranks.setdefault(value, self._count + len(self._ranks))
        size = max(value.size for value in (*node.inputs, *node.outputs))
        found = [self._ranks[x] for x in node.inputs if x in self._ranks and x.size == size]
        if found:
            self._ranks.update(dict.fromkeys(node.outputs, min(found)))
        return min(found, default=2 * self._count)

    def _frees_memory(self, node: Node, dying_bytes: int) -> bool:
        if not self._returned.isdisjoint(node.outputs):
            return True
        if has(node, Trait.SHRINKS) and not self._computed.isdisjoint(node.inputs):
            return True
        return dying_bytes > sum(value.nbytes for value in node.outputs)


def _latest(
    nodes: Sequence[Node], made_at: dict[Value, int], own: list[_Time | None]
) -> list[_Time]:
    """No node runs after its first user."""
    times = [time or (len(nodes), 0) for time in own]
    for n in reversed(range(len(nodes))):
        for value in nodes[n].inputs:
            if (maker := made_at.get(value.root)) is not None:
                times[maker] = min(times[maker], times[n])
    return times


def _repeatable(graph: Graph, movable: list[bool]) -> dict[Value, Node]:
    """The values that are better made again than kept: casts of weights, masks, broadcasts."""
    found: dict[Value, Node] = {}
    counts: dict[Value, int] = {}  # How many nodes that takes.
    for node in itertools.compress(graph.nodes, movable):
        if not has(node, Trait.CHEAP) or (output := node.outputs[0]).nbytes <= _TINY:
            continue
        held = [x for x in node.inputs if x not in found and x.home is Home.TEMPORARY]
        count = 1 + sum(counts.get(value, 0) for value in node.inputs)
        large = [x for x in node.inputs if 4 * x.size > output.size]
        loaded = [x for x in large if not (x in found and _is_made_of_nothing(x, found))]
        if len(loaded) <= 1 and count <= _MOST_REPEATED_NODES and set(large).isdisjoint(held):
            found[output], counts[output] = node, count
    return found


def _is_made_of_nothing(value: Value, makers: dict[Value, Node]) -> bool:
    """Whether it takes no array of its own size, as a mask from `iota`."""
    return all(
        _is_made_of_nothing(x, makers) if x in makers else 4 * x.size <= value.size
        for x in makers[value].inputs
    )


def _with_repeats(groups: list[Group], repeatable: dict[Value, Node]) -> list[Group]:
    """Gives each group its own copy of the repeatable nodes that it needs."""

    def repeated(group: Group) -> Group:
        nodes: Group = []
        own = {value: value for node in group for value in node.outputs}

        def local(value: Value) -> Value:
            if value not in own and value in repeatable:
                node = repeatable[value]
                inputs = tuple(map(local, node.inputs))
                own[value] = Value(value.shape, value.dtype)
                nodes.append(node.on(inputs, [own[value]]))
            return own.get(value, value)

        for node in group:
            if node.op.runs is Runs.ON_DEVICE and not node.launch:
                node = node.on(map(local, node.inputs))
            nodes.append(node)
        return nodes

    return list(map(repeated, groups))
