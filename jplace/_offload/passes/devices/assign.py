"""Gives each node a device, so that work runs where its weights are and little crosses over.

The costly nodes that first read a weight are its *anchors*. They go to the devices in their order,
as a model's layers would. Minimum cuts, one after each device, then place all the other nodes.
"""

import collections
import math
from collections.abc import Collection, Mapping
from typing import TypeAlias

from jplace._base.sizes import KIB
from jplace._offload.ir.graph import Graph, Home, Node, Runs, Value
from jplace._offload.ir.min_cut import SINK, SOURCE, Edge, source_side
from jplace._offload.passes.weights.tables import is_choice
from jplace._offload.rules.table import Trait, has

_Vertex: TypeAlias = Node | Value  # A value is one only if no node makes it.

_MOST_REPEATED_NODES = 16
_LATENCY = 64 * KIB  # What any exchange costs beside its bytes: both devices wait for it.
_WEIGHT_FACTOR = 16  # A weight that two devices need takes the room of another that would stay.


def assign(
    graph: Graph,
    placed: Mapping[Value, int],
    rooms: Mapping[int, int],
    state: Collection[Value] = (),
) -> dict[_Vertex, int]:
    """Leaves out the nodes that are cheap functions of host arrays: each device computes its own.

    Args:
      placed: the device of each array that is on one, which need not be among the `rooms`.
      state: host arrays that are to stay on a device, as weights may. They get one too.
    """
    network = _Network(graph, state)
    fixed: dict[_Vertex, int] = dict([*network.anchored(rooms).items(), *placed.items()])
    # Effects keep their order only within one device's program.
    fixed |= {node: min(rooms) for node in network.nodes if node.op.has_effects}
    versions = dict(placed)
    for node in graph.nodes:  # An update in place runs where its array is.
        for new in node.outputs:
            if (old := graph.overwrites.get(new)) is not None and old in versions:
                fixed[node] = versions[new] = versions[old]
    found: dict[_Vertex, int] = {}
    *earlier, last = rooms
    for device in earlier:
        ends = {x: n <= device for x, n in (fixed | found).items()}
        beyond = network.far_side(ends)
        found |= {
            x: device for x in (*network.vertices, *placed) if x not in beyond and x not in found
        }
    outside = {x: device for x, device in fixed.items() if device not in rooms}
    return dict.fromkeys((*network.vertices, *placed), last) | found | outside


def _device_at(share: float, rooms: Mapping[int, int]) -> int:
    """So that all are equally full."""
    left = share * sum(rooms.values())
    for device, room in rooms.items():
        if (left := left - room) < 0:
            return device
    return device


class _Network:
    """Each value joins its maker and its readers, and costs its bytes if they are kept apart."""

    def __init__(self, graph: Graph, state: Collection[Value]) -> None:
        self._state = state
        self._makers = {value: node for node in graph.nodes for value in node.outputs}
        sources = _cheap_from_host(graph)
        self.nodes = [x for x in graph.nodes if not x.outputs or x.outputs[0] not in sources]
        self._readers: dict[Value, list[Node]] = collections.defaultdict(list)
        self._anchors: dict[Node, list[Value]] = collections.defaultdict(list)
        self._weights: set[Value] = set()
        stacks = _stacks(graph)
        for node in self.nodes:
            read = dict.fromkeys(x for value in node.inputs for x in sources.get(value, [value]))
            if is_choice(node) and stacks.issuperset(node.inputs[1:]):
                read, self._anchors[node] = {node.inputs[0]: None}, list(node.outputs)
                self._weights.update(node.outputs)
            for value in (x for x in read if x.home is not Home.LITERAL):
                self._readers[value].append(node)
            # The host's own work, such as looking up an embedding, keeps nothing on a device.
            if not has(node, Trait.CHEAP) and (node.op.runs is not Runs.ON_HOST or is_choice(node)):
                self._note_weights(node, [x for x in read if x.root not in self._makers])
        self.vertices = list(dict.fromkeys((*self.nodes, *map(self._vertex, self._readers))))

    def _vertex(self, value: Value) -> _Vertex:
        return self._makers.get(value.root, value)

    def _note_weights(self, node: Node, read: list[Value]) -> None:
        kept = [x for x in read if x.home in (Home.STABLE, Home.DEVICE) or x in self._state]
        largest = max(kept, key=lambda value: value.nbytes, default=None)
        if largest is not None and largest not in self._weights and largest.home is not Home.DEVICE:
            self._anchors[node] = [
                x for x in kept if x not in self._weights and x.home is not Home.DEVICE
            ]
        self._weights.update(kept)

    def anchored(self, rooms: Mapping[int, int]) -> dict[Node, int]:
        """State that no anchor reads, such as an optimizer's, is taken to follow the rest."""
        read = sum(x.nbytes for each in self._anchors.values() for x in each if x in self._state)
        factor = sum(value.nbytes for value in self._state) / max(1, read)
        sizes = {
            node: sum(x.nbytes * (factor if x in self._state else 1) for x in weights)
            for node, weights in self._anchors.items()
        }
        found, total, filled = {}, max(1, sum(sizes.values())), 0.0
        for node, nbytes in sizes.items():
            found[node] = _device_at((filled + nbytes / 2) / total, rooms)
            filled += nbytes
        return found

    def far_side(self, ends: Mapping[_Vertex, bool]) -> set[object]:
        """The fewest vertices, of a minimum cut. `ends` says of some whether they are near."""
        costs = {value: self._cost(value) for value in self._readers}
        edges: list[Edge] = [(SOURCE, SINK, 0)]
        for vertex, is_near in ends.items():
            edges.append((vertex, SINK, math.inf) if is_near else (SOURCE, vertex, math.inf))
        for value, readers in self._readers.items():
            edges.append((entry := (value, 0), exit_ := (value, 1), costs[value]))
            for vertex in (self._vertex(value), *readers):
                edges += (vertex, entry, math.inf), (exit_, vertex, math.inf)
        return source_side(edges, sum(costs.values()) + 1)

    def _cost(self, value: Value) -> int:
        is_weight = value in self._weights or value in self._state
        is_anywhere = value.is_on_host and value.root not in self._makers
        return value.nbytes * (_WEIGHT_FACTOR if is_weight else 1) + _LATENCY * (not is_anywhere)


def _stacks(graph: Graph) -> set[Value]:
    """The tables of which many nodes each choose a small part, as layers do from their stack."""
    choices = list(filter(is_choice, graph.nodes))
    counts = collections.Counter(table for node in choices for table in set(node.inputs[1:]))
    taken: collections.Counter[Value] = collections.Counter()
    for node in choices:
        for table, part in zip(node.inputs[1:], node.outputs, strict=True):
            taken[table] += part.nbytes
    return {
        x for x, count in counts.items() if count > 2 and x.nbytes <= 2 * taken[x] <= 2 * x.nbytes
    }


def _cheap_from_host(graph: Graph) -> dict[Value, list[Value]]:
    """Casts of weights, masks and the like, each with the host arrays that it is made from."""
    made = {value for node in graph.nodes for value in node.outputs}
    in_place = {*graph.overwrites, *graph.overwrites.values(), *graph.result_values()}
    found: dict[Value, list[Value]] = {}
    counts: dict[Value, int] = {}
    for node in graph.nodes:
        if not has(node, Trait.CHEAP) or len(node.outputs) != 1 or node.outputs[0] in in_place:
            continue
        given = [x for x in node.inputs if x not in found and x.home is not Home.LITERAL]
        count = 1 + sum(counts.get(value, 0) for value in node.inputs)
        is_on_host = all(x.is_on_host and x.root not in made for x in given)
        if is_on_host and count <= _MOST_REPEATED_NODES:
            found[node.outputs[0]] = [*given, *(x for y in node.inputs for x in found.get(y, ()))]
            counts[node.outputs[0]] = count
    return found
