"""Makes one node of the choices that follow from one computation, such as a layer's routing.

The host then waits for the device once, and can send all those rows ahead.
"""

import collections
import dataclasses

from jplace._offload.ir import ops
from jplace._offload.ir.builder import Builder
from jplace._offload.ir.graph import Graph, Node, Value
from jplace._offload.passes.weights.tables import is_choice
from jplace._offload.rules.table import Trait, has


def merge_choices(graph: Graph) -> Graph:
    if sum(map(is_choice, graph.nodes)) < 2:
        return graph
    makers = {value: node for node in graph.nodes for value in node.outputs}
    ready: dict[Value, int] = {}  # The last costly node that each value needs.
    groups: dict[int, list[Node]] = collections.defaultdict(list)
    for n, node in enumerate(graph.nodes):
        last = max((ready.get(value.root, -1) for value in node.inputs), default=-1)
        if is_choice(node):
            groups[last].append(node)
        ready.update(dict.fromkeys(node.outputs, last if has(node, Trait.CHEAP) else n))
    to, done = Builder(), set[Node]()
    to.overwrites = dict(graph.overwrites)
    firsts = {group[0]: group for group in groups.values() if len(group) > 1}
    positions = {node: n for n, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if node in firsts:
            early = _lacking(firsts[node], makers, done)
            for each in sorted(early, key=positions.__getitem__):
                to.append(each)
            _add_merged(to, firsts[node])
            done.update(early, firsts[node])
        elif node not in done:
            done.add(node)
            to.append(node)
    return to.graph(graph.inputs, graph.results)


def _lacking(nodes: list[Node], makers: dict[Value, Node], done: set[Node]) -> set[Node]:
    found, todo = set[Node](), list(nodes)
    while todo:
        needed = (makers.get(value.root) for value in todo.pop().inputs)
        todo += (new := {x for x in needed if x is not None and x not in done} - found)
        found |= new
    return found


def _add_merged(to: Builder, nodes: list[Node]) -> None:
    to.stack = nodes[0].stack
    starts = to.concatenate([node.inputs[0] for node in nodes], 0)
    op = ops.choose([choice for node in nodes for choice in node.op.params["choices"]])
    inputs = starts, *(table for node in nodes for table in node.inputs[1:])
    outputs = tuple(value for node in nodes for value in node.outputs)
    to.append(dataclasses.replace(nodes[0], op=op, inputs=inputs, outputs=outputs))
