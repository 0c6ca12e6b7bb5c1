"""Pass 4: orders the nodes so that values die soon after they are made, and groups them.

Costly nodes keep the order of the trace. A cheap one runs as late as it can, just before its
first user, unless it frees memory: then it runs as soon as its inputs exist. So each gradient is
followed by its part of the optimizer's update, and does not wait on the host for the others.
"""

import collections
import itertools
from typing import TypeAlias

from jplace._streaming import ops
from jplace._streaming.graph import Graph, Home, Node, Runs, Value

Group: TypeAlias = list[Node]  # A node that has a time of its own, after the cheap ones it needs.
_Time: TypeAlias = tuple[int, int]  # The costly node that it follows, and a rank among those.

_TINY = 256
_MOST_REPEATED_NODES = 16


def reorder(graph: Graph) -> list[Group]:
    nodes = graph.nodes
    made_at = {value: n for n, node in enumerate(nodes) for value in node.outputs}
    movable = _movable(graph)
    times = _latest(nodes, made_at, _own_times(graph, made_at, movable))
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
            node.op.name in ops.CHEAP
            or node.op.name in ops.REDUCTIONS
            or node.op.name == "combine"
            or all(value.nbytes <= _TINY for value in values)
            or (node.is_tile and _is_led_by_a_computed_tile(node))
        )
        for node in graph.nodes
    ]


def _is_led_by_a_computed_tile(node: Node) -> bool:
    """Such as a product with a tile of attention scores, which should not wait for the others."""
    largest = max(node.inputs, key=lambda value: value.nbytes)
    return largest.home is Home.TEMPORARY and largest.nbytes >= node.outputs[0].nbytes


def _own_times(graph: Graph, made_at: dict[Value, int], movable: list[bool]) -> list[_Time | None]:
    """None for the nodes that run when their users need them."""
    nodes, returned = graph.nodes, {value.root for value in graph.result_values()}
    users = collections.Counter(value for node in nodes for value in set(node.inputs))
    users.update(returned)
    remat_starts: dict[int, int] = {0: -1}
    ready: list[int] = []  # The last costly node that each depends on.
    ranks: dict[Value, int] = {}  # Equal for what is computed from one array, tile by tile.
    computed: set[Value] = set()  # What is more than a cheap function of the inputs.
    times: list[_Time | None] = []
    for n, node in enumerate(nodes):
        makers = [made_at[value.root] for value in node.inputs if value.root in made_at]
        is_costly = node.op.name not in ops.CHEAP and node.op.name not in ops.REDUCTIONS
        is_costly = is_costly and node.is_tile and node.op.name != "combine"
        if not movable[n] or (is_costly and not _follows(node, computed)):
            ready.append(n)
            times.append((n, -1))
            ranks.update(dict.fromkeys(node.outputs, n))
            computed.update(node.outputs)
            continue
        ready.append(max([remat_starts.setdefault(node.remat, n), *(ready[m] for m in makers)]))
        size = max(_elements(value) for value in (*node.inputs, *node.outputs))
        for value in node.inputs:
            if value.root not in made_at and value.shape:
                ranks.setdefault(value, len(nodes) + len(ranks))
        inherited = [ranks[x] for x in node.inputs if x in ranks and _elements(x) == size]
        if inherited:
            ranks.update(dict.fromkeys(node.outputs, min(inherited)))
        dying = [
            value
            for value in set(node.inputs)
            if users[value] == 1 and value in made_at and times[made_at[value]] is not None
        ]
        frees_memory = (
            is_costly
            or not returned.isdisjoint(node.outputs)
            or sum(x.nbytes for x in dying) > sum(x.nbytes for x in node.outputs)
            or (_shrinks(node) and not computed.isdisjoint(node.inputs))
        )
        if not computed.isdisjoint(node.inputs):
            computed.update(node.outputs)
        times.append((ready[n], min(inherited, default=2 * len(nodes))) if frees_memory else None)
    return times


def _follows(node: Node, computed: set[Value]) -> bool:
    return max(node.inputs, key=lambda value: value.nbytes) in computed


def _shrinks(node: Node) -> bool:
    return node.op.name in ops.REDUCTIONS or (node.is_tile and node.op.name == "window")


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
