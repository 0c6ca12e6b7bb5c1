"""Pass 4: orders the nodes so that values die soon after they are made, and groups them.

Costly nodes keep the order of the trace. A cheap one runs as late as it can, just before its
first user, unless it frees memory: then it runs as soon as its inputs exist. So each gradient is
followed by its part of the optimizer's update, and does not wait on the host for the others.
"""

import collections
import itertools
from typing import TypeAlias

from jplace._offload.ir import ops
from jplace._offload.ir.graph import Graph, Home, Node, Runs, Value

Group: TypeAlias = list[Node]  # A node that has a time of its own, after the cheap ones it needs.
_Time: TypeAlias = tuple[int, int]  # The costly node that it follows, and a rank among those.

_TINY = 256
_MOST_REPEATED_NODES = 16


def reorder(graph: Graph) -> list[Group]:
    nodes = graph.nodes
    made_at = {value: n for n, node in enumerate(nodes) for value in node.outputs}
    movable = _movable(graph)
    earliest = _Earliest(graph, made_at)
    for n, node in enumerate(nodes):
        earliest.visit(n, node, movable[n])
    times = _latest(nodes, made_at, earliest.times)
    order = sorted(range(len(nodes)), key=times.__getitem__)  # Ties keep the order of the trace.
    groups = [[nodes[n] for n in group] for _, group in itertools.groupby(order, times.__getitem__)]
    return _with_repeats(groups, _repeatable(graph, movable))


def _movable(graph: Graph) -> list[bool]:
    """Whoever touches a buffer that is overwritten keeps its place."""
    in_place = {*graph.overwrites, *graph.overwrites.values()}
    return [
        node.op.runs is Runs.ON_DEVICE
        and not node.op.has_effects
        and in_place.isdisjoint(values := (*node.inputs, *node.outputs))
        and (
            _is_cheap(node)
            or all(value.nbytes <= _TINY for value in values)
            or (node.is_tile and _is_led_by_a_computed_tile(node))
        )
        for node in graph.nodes
    ]


def _is_led_by_a_computed_tile(node: Node) -> bool:
    """Such as a product with a tile of attention scores, which should not wait for the others."""
    largest = _largest_input(node)
    return largest.home is Home.TEMPORARY and largest.nbytes >= node.outputs[0].nbytes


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
        self._ranks: dict[Value, int] = {}  # Equal for all that is computed from one tile.
        self._computed: set[Value] = set()  # What is more than a cheap function of the inputs.
        self._held: dict[Value, int] = {}  # Its bytes or, if it waits, those that wait only for it.

    def visit(self, n: int, node: Node, is_movable: bool) -> None:
        is_costly = node.is_tile and not _is_cheap(node)
        if not is_movable or (is_costly and _largest_input(node) not in self._computed):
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
        is_early = is_costly or self._frees_memory(node, dying_bytes)
        self.times.append(time if is_early else None)
        self._held.update((x, x.nbytes if is_early else dying_bytes) for x in node.outputs)
        if not self._computed.isdisjoint(node.inputs):
            self._computed.update(node.outputs)

    def _rank(self, node: Node) -> int:
        """Keeps the work on one tile together, among the nodes that are ready at once."""
        for value in node.inputs:
            if value.root not in self._made_at and value.shape:
                self._ranks.setdefault(value, self._count + len(self._ranks))
        size = max(map(_elements, (*node.inputs, *node.outputs)))
        found = [self._ranks[x] for x in node.inputs if x in self._ranks and _elements(x) == size]
        if found:
            self._ranks.update(dict.fromkeys(node.outputs, min(found)))
        return min(found, default=2 * self._count)

    def _frees_memory(self, node: Node, dying_bytes: int) -> bool:
        if not self._returned.isdisjoint(node.outputs):
            return True
        shrinks = node.op.name in ops.REDUCTIONS or (node.is_tile and node.op.name == "window")
        if shrinks and not self._computed.isdisjoint(node.inputs):
            return True
        return dying_bytes > sum(value.nbytes for value in node.outputs)


def _is_cheap(node: Node) -> bool:
    return node.op.name in ops.CHEAP or node.op.name in ops.REDUCTIONS or node.op.name == "combine"


def _largest_input(node: Node) -> Value:
    return max(node.inputs, key=lambda value: value.nbytes)


def _elements(value: Value) -> int:
    return value.nbytes // (value.dtype.itemsize or 1)


def _latest(nodes: list[Node], made_at: dict[Value, int], own: list[_Time | None]) -> list[_Time]:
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
        if node.op.name not in ops.CHEAP or (output := node.outputs[0]).nbytes <= _TINY:
            continue
        held = [x for x in node.inputs if x not in found and x.home is Home.TEMPORARY]
        count = 1 + sum(counts.get(value, 0) for value in node.inputs)
        large = [x for x in node.inputs if 4 * _elements(x) > _elements(output)]
        loaded = [x for x in large if not (x in found and _is_made_of_nothing(x, found))]
        if len(loaded) <= 1 and count <= _MOST_REPEATED_NODES and set(large).isdisjoint(held):
            found[output], counts[output] = node, count
    return found


def _is_made_of_nothing(value: Value, makers: dict[Value, Node]) -> bool:
    """Whether it takes no array of its own size, as a mask from `iota`."""
    return all(
        _is_made_of_nothing(x, makers) if x in makers else 4 * _elements(x) <= _elements(value)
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
                nodes.append(node._replace(inputs=inputs, outputs=(own[value],)))
            return own.get(value, value)

        for node in group:
            if node.op.runs is Runs.ON_DEVICE:
                node = node._replace(inputs=tuple(map(local, node.inputs)))
            nodes.append(node)
        return nodes

    return list(map(repeated, groups))
