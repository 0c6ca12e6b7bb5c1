"""Makes a graph for each device. A value that another device needs goes through the host."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from jplace._offload.ir import ops
from jplace._offload.ir.graph import Graph, Home, Node, Result, Value


class Split(NamedTuple):
    graphs: dict[int, Graph]
    owners: list[tuple[int, int]]  # For each result, its device and its number there.


def split(graph: Graph, devices: Mapping[Node | Value, int]) -> Split:
    """`devices` is what `assign` gives. Sends and receives keep the graph's order, so none waits
    for ever."""
    splitter = _Splitter(graph, devices)
    for node in filter(devices.__contains__, graph.nodes):
        splitter.add(node, devices[node])
    owned = [(splitter.owner_of(result), result) for result in graph.results]
    owned = [(device, splitter.result_on(device, result)) for device, result in owned]
    readers = splitter.readers()
    for device, result in owned:
        for _, value in result.parts:
            readers[value.root].add(device)
    results: dict[int, list[Result]] = collections.defaultdict(list)
    owners = []
    for device, result in owned:
        # Only its own program knows when a donor's buffer is free to be overwritten.
        if result.donor and result.donor.is_on_host and readers[result.donor] - {device}:
            result = dataclasses.replace(result, donor=None)
        owners.append((device, len(results[device])))
        results[device].append(result)
    used = sorted({0, *splitter.nodes, *results})
    graphs = {
        n: Graph(graph.inputs, splitter.nodes[n], results[n], splitter.overwrites[n]) for n in used
    }
    return Split(graphs, owners)


class _Splitter:
    def __init__(self, graph: Graph, devices: Mapping[Node | Value, int]) -> None:
        self._graph, self._devices = graph, devices
        self._makers = {value: node for node in graph.nodes for value in node.outputs}
        self.nodes: dict[int, list[Node]] = collections.defaultdict(list)
        self.overwrites: dict[int, dict[Value, Value]] = collections.defaultdict(dict)
        self._known: dict[tuple[int, Value], Value] = {}
        # Each exchange is a step of its own: a program can wait only between steps.
        self._numbers = itertools.count(-1, -1)
        self._launches: dict[int, int] = collections.defaultdict(self._numbers.__next__)

    def add(self, node: Node, device: int) -> None:
        inputs = [self._on(device, value, node) for value in node.inputs]
        launch = node.launch and self._launches[node.launch]
        self.nodes[device].append(dataclasses.replace(node.on(inputs), launch=launch))
        for new in node.outputs:
            self._known[device, new] = new
            if (old := self._graph.overwrites.get(new)) is not None:
                self.overwrites[device][new] = self._on(device, old, node)

    def _device_of(self, value: Value) -> int | None:
        """None for one that any device can send for, or compute."""
        if (maker := self._makers.get(value)) is not None:
            return self._devices.get(maker)
        return self._devices[value] if value.home is Home.DEVICE else None

    def _on(self, device: int, value: Value, user: Node | None) -> Value:
        if (device, value) not in self._known:
            self._known[device, value] = self._brought(device, value, user)
        return self._known[device, value]

    def _brought(self, device: int, value: Value, user: Node | None) -> Value:
        if value.base is not None:
            root = self._on(device, value.base, user)
            return value if root is value.base else dataclasses.replace(value, base=root)
        if (source := self._device_of(value)) is None and value in self._makers:
            launch = user.launch if user else 0
            self.add(dataclasses.replace(self._makers[value], launch=launch), device)
        if source in (None, device):
            return value
        assert source is not None
        (send, receive), received = ops.exchange(), value.like(Home.HOST)
        stack = user.stack if user else ()
        self.nodes[source].append(Node(send, (value,), (), stack, launch=next(self._numbers)))
        self.nodes[device].append(Node(receive, (), (received,), stack, launch=next(self._numbers)))
        self._launches.clear()  # A launch's later nodes would be moved before the exchange.
        return received

    def owner_of(self, result: Result) -> int:
        if result.donor is not None and result.donor.home is Home.DEVICE:
            return self._devices[result.donor]
        return 0 if result.on_device else self._device_of(result.parts[0][1].root) or 0

    def result_on(self, device: int, result: Result) -> Result:
        if result.pieces:
            pieces = [(box, self._on(device, value, None)) for box, value in result.pieces]
            return dataclasses.replace(result, pieces=pieces)
        return dataclasses.replace(result, value=self._on(device, result.value, None))

    def readers(self) -> dict[Value, set[int]]:
        found = collections.defaultdict(set)
        for device, nodes in self.nodes.items():
            for value in (value for node in nodes for value in node.inputs):
                found[value.root].add(device)
        return found
