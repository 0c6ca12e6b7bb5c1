"""Gives each node a device, so that work runs where its weights are and little crosses over.

Each costly node that first reads a weight starts a cluster. All other nodes join one along their
heaviest edges. The clusters go to the devices in their order, as a model's layers would.
"""

import collections
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from jplace._base.lifetime.threads import import_off_main_thread
from jplace._offload.ir.graph import Graph, Home, Node, Value
from jplace._offload.rules.table import Trait, has

_Vertex: TypeAlias = Node | Value  # A value is one only if no node makes it.

_MOST_REPEATED_NODES = 16


class _Anchor(NamedTuple):
    is_free: bool  # Otherwise the number is a device's.
    number: int


def assign(
    graph: Graph,
    placed: Mapping[Value, int],
    rooms: Mapping[int, int],
    state: Container[Value] = (),
) -> dict[_Vertex, int]:
    """Leaves out the nodes that are cheap functions of host arrays: each device computes its own.

    Args:
      placed: the device of each array that is on one.
      state: host arrays that are to stay on a device, as weights may. They get one too.
    """
    clusters = _Clusters(graph, placed, state)
    weights: collections.Counter[_Anchor] = collections.Counter()
    for value in filter(clusters.is_weight, clusters.vertices):
        assert isinstance(value, Value)
        if (anchor := clusters.anchor_of(value)) is not None and anchor.is_free:
            weights[anchor] += value.nbytes
    devices, total, filled = dict[_Anchor | None, int](), weights.total(), 0
    for anchor, nbytes in sorted(weights.items()):
        devices[anchor] = _device_at((filled + nbytes / 2) / max(1, total), rooms)
        filled += nbytes
    found = {}
    for vertex in clusters.vertices:
        anchor = clusters.anchor_of(vertex)
        found[vertex] = anchor.number if anchor and not anchor.is_free else devices.get(anchor, 0)
    return found


def _device_at(share: float, rooms: Mapping[int, int]) -> int:
    """So that all are equally full."""
    left = share * sum(rooms.values())
    for device, room in rooms.items():
        if (left := left - room) < 0:
            return device
    return device


class _Clusters:
    def __init__(self, graph: Graph, placed: Mapping[Value, int], state: Container[Value]) -> None:
        import_off_main_thread("scipy.cluster.hierarchy")
        from scipy.cluster import hierarchy  # Imported here: it would slow `import jplace`.

        self._sets, self._state = hierarchy.DisjointSet(placed), state
        self._anchors: dict[_Vertex, _Anchor] = {x: _Anchor(False, n) for x, n in placed.items()}
        self._makers = {value: node for node in graph.nodes for value in node.outputs}
        self._sources = _cheap_from_host(graph)
        nodes = [x for x in graph.nodes if not x.outputs or x.outputs[0] not in self._sources]
        for node in nodes:
            self._sets.add(node)
        for new, old in graph.overwrites.items():
            self._join(self._makers[new], self._vertex(old), is_forced=True)
        edges = []
        for n, node in enumerate(nodes):
            if node.op.has_effects:  # They keep their order only within one device's program.
                self._anchors.setdefault(self._sets[node], _Anchor(False, 0))
            read = self._read_by(node)
            self._join_weights(node, [x for x in read if x.root not in self._makers], n)
            for value in read:
                is_anywhere = value.is_on_host and value.root not in self._makers
                edges.append((0 if is_anywhere else value.nbytes, n, self._vertex(value), node))
        for *_, vertex, node in sorted(edges, key=lambda edge: edge[:2], reverse=True):
            self._join(node, vertex)

    @property
    def vertices(self) -> Iterable[_Vertex]:
        return self._sets  # type: ignore[no-any-return]

    def anchor_of(self, vertex: _Vertex) -> _Anchor | None:
        return self._anchors.get(self._sets[vertex])

    def is_weight(self, vertex: _Vertex) -> bool:
        return isinstance(vertex, Value) and (vertex.home is Home.STABLE or vertex in self._state)

    def _read_by(self, node: Node) -> list[Value]:
        read = (x for value in node.inputs for x in self._sources.get(value, [value]))
        return [value for value in dict.fromkeys(read) if value.home is not Home.LITERAL]

    def _vertex(self, value: Value) -> _Vertex:
        self._sets.add(vertex := self._makers.get(value.root, value))
        return vertex

    def _join_weights(self, node: Node, sources: list[Value], position: int) -> None:
        """These edges come first, however large the activations are."""
        if has(node, Trait.CHEAP):  # An update of a weight, and not a mask that all layers use.
            sources = [x for x in sources if x in self._state]
        sources = [x for x in sources if self.is_weight(x) or x.home is Home.DEVICE]
        for value in sorted(sources, key=lambda value: -value.nbytes):
            self._join(node, self._vertex(value))
            if not has(node, Trait.CHEAP):
                self._anchors.setdefault(self._sets[node], _Anchor(True, position))

    def _join(self, first: _Vertex, second: _Vertex, *, is_forced: bool = False) -> None:
        anchors = {self.anchor_of(first), self.anchor_of(second)} - {None}
        if is_forced or len(anchors) < 2:
            self._sets.merge(first, second)
            if anchors:
                self._anchors[self._sets[first]] = min(filter(None, anchors))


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
