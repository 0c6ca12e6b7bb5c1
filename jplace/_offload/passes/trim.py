"""Drops the outputs of loops that nothing uses, and then the inputs that only those needed."""

import dataclasses
from collections.abc import Container

from jplace._offload.ir.evaluate import loop_op
from jplace._offload.ir.graph import Graph, Node, Value


def trim(graph: Graph) -> Graph:
    needed, nodes = set(graph.result_values()), []
    for node in reversed(graph.nodes):
        if node.op.has_effects or not needed.isdisjoint(node.outputs):
            nodes.append(trimmed(node, needed) if node.op.loop else node)
            needed.update(nodes[-1].inputs)
    return dataclasses.replace(graph, nodes=nodes[::-1])


def trimmed(node: Node, needed: Container[Value]) -> Node:
    loop = node.loop
    used = {n for n, value in enumerate(node.outputs) if value in needed}
    used |= {0} if loop.trips is None else set()
    while True:
        outputs = sorted(used)
        bodies = [
            trim(dataclasses.replace(body, results=[body.results[n] for n in outputs]))
            for body in loop.bodies
        ]
        read = {0} if loop.picks else set()
        for body in bodies:
            values = {*(x for each in body.nodes for x in each.inputs), *body.result_values()}
            read |= {n for n, value in enumerate(body.inputs[:-1]) if value in values}
        used |= {n for n, position in loop.carries.items() if position in read}
        if len(used) == len(outputs):
            break
    inputs = sorted(read | {position for n, position in loop.carries.items() if n in used})
    places, numbers = ({old: new for new, old in enumerate(each)} for each in (inputs, outputs))
    loop = dataclasses.replace(
        loop,
        bodies=tuple(
            dataclasses.replace(body, inputs=[body.inputs[n] for n in (*inputs, -1)])
            for body in bodies
        ),
        carries={numbers[n]: places[position] for n, position in loop.carries.items() if n in used},
        slices={places[n]: rows for n, rows in loop.slices.items() if n in places},
        stacks={numbers[n]: rows for n, rows in loop.stacks.items() if n in used},
    )
    node = node.on((node.inputs[n] for n in inputs), (node.outputs[n] for n in outputs))
    return dataclasses.replace(node, op=loop_op(loop))
