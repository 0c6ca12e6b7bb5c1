"""Between two branches on one condition, as the forward and the backward one of a gradient.

The later one computes again the large values that the earlier one would hand it whole.
"""

import dataclasses

from jplace._offload.ir.builder import Builder
from jplace._offload.ir.evaluate import loop_op
from jplace._offload.ir.graph import Graph, Node, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.passes.trim import trim
from jplace._offload.rules.table import is_repeatable


def repeat_branches(graph: Graph, limits: Limits) -> Graph:
    branches: dict[Value, Node] = {}  # By their outputs.
    nodes = []
    for node in graph.nodes:
        if node.op.loop is not None and node.loop.picks:
            makers = (branches[x] for x in node.inputs if x in branches and limits.is_large(x))
            for earlier in dict.fromkeys(makers):
                if earlier.inputs[0] is node.inputs[0] and is_repeatable(earlier):
                    node = _after(earlier, node)
            branches.update(dict.fromkeys(node.outputs, node))
        nodes.append(node)
    return graph if nodes == graph.nodes else trim(dataclasses.replace(graph, nodes=nodes))


def _after(earlier: Node, node: Node) -> Node:
    """Each of the node's bodies starts with the earlier one's, and takes that one's inputs too."""
    bodies = []
    for first, second in zip(earlier.loop.bodies, node.loop.bodies, strict=True):
        to, (*own, number) = Builder(), second.inputs
        added = [value.like() for value in earlier.inputs]
        made = dict(zip(earlier.outputs, to.inline(first, [*added, number]), strict=True))
        operands = [made.get(outer, x) for outer, x in zip(node.inputs, own, strict=True)]
        bodies.append(to.graph([*own, *added, number], to.inline(second, [*operands, number])))
    op = loop_op(dataclasses.replace(node.loop, bodies=tuple(bodies)))
    return dataclasses.replace(node.on([*node.inputs, *earlier.inputs]), op=op)
