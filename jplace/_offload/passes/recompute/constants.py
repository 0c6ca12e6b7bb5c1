"""Moves into a user's loop the cheap work that makes its large or many constants.

A cast before a decoding loop then crosses the bus at its stored width, and a matrix of distances
never exists.
"""

import dataclasses
from collections.abc import Mapping

from jplace._offload.ir.evaluate import loop_op
from jplace._offload.ir.graph import Graph, Home, Node, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.passes.fusion import costs
from jplace._offload.passes.fusion.hold import Operands
from jplace._offload.passes.trim import trimmed
from jplace._offload.rules.table import Trait, has, has_any_tile

_NEGLIGIBLE = 1 / 16  # Of a constant's bytes, for an operand that is not worth computing again.
_WORTHWHILE = 0.75  # Of its bytes, for operands that are not all on the host already.


def move_into_loops(graph: Graph, limits: Limits) -> Graph:
    makers = {value: node for node in graph.nodes for value in node.outputs}
    positions = {node: n for n, node in enumerate(graph.nodes)}
    nodes = []
    for node in graph.nodes:
        moved = _to_move(node, makers, limits) if node.op.loop else None
        nodes.append(_with(node, sorted(moved, key=positions.__getitem__)) if moved else node)
    return graph if nodes == graph.nodes else dataclasses.replace(graph, nodes=nodes).pruned()


def _to_move(node: Node, makers: Mapping[Value, Node], limits: Limits) -> set[Node]:
    whole = set(Operands.of(node).whole)
    # Each trip would compute all of a value to gather a few elements. `narrow` sees to a slice.
    gathered = {
        outer
        for body in node.loop.bodies
        for each in body.nodes
        if has(each, Trait.TOUCHES_PART) and not has(each, Trait.SLICES | Trait.UPDATES)
        for outer, inner in zip(node.inputs, body.inputs, strict=False)
        if inner is each.inputs[0]
    }
    do_all_fit = sum(map(limits.bytes_to_hold, whole)) <= limits.kept
    moved: set[Node] = set()
    for value in whole - gathered:
        if not (do_all_fit and limits.can_hold(value)):
            moved |= _cheap_makers(value, makers, limits)
    return moved


def _cheap_makers(value: Value, makers: Mapping[Value, Node], limits: Limits) -> set[Node]:
    """None if computing it in each trip would cost more than sending it."""
    nodes, leaves = set[Node](), list[Value]()

    def of_leaf(operand: Value) -> float | None:
        maker = makers.get(operand) if operand.nbytes > _NEGLIGIBLE * value.nbytes else None
        is_wanted = maker and (has(maker, Trait.CHEAP) or limits.is_large(operand))
        if maker and is_wanted and has_any_tile(maker, operand, limits):
            nodes.add(maker)
            return None
        leaves.append(operand)
        return operand.device_bytes

    if of_leaf(value) is not None:
        return set()
    share = costs.of_recomputing(value, makers, of_leaf, limits) / value.nbytes
    is_of_weights = all(x.is_on_host or x.nbytes <= _NEGLIGIBLE * value.nbytes for x in leaves)
    most = (1.1 if is_of_weights else _WORTHWHILE) * limits.cost_of_spilling(value)
    return nodes if share <= most else set()


def _with(node: Node, moved: list[Node]) -> Node:
    loop, made = node.loop, {value for each in moved for value in each.outputs}
    given = (x for each in moved for x in each.inputs if x.home is not Home.LITERAL)
    leaves = list(dict.fromkeys(value for value in given if value not in made))
    ports = (*loop.slices, *loop.carries.values())
    replaced = {n: x for n, x in enumerate(node.inputs) if x in made and n not in ports}
    bodies = []
    for body in loop.bodies:
        *inputs, number = body.inputs
        inner = body.renamed({inputs[n]: value for n, value in replaced.items()})
        both = Graph([*inputs, *leaves, number], [*moved, *inner.nodes], inner.results)
        bodies.append(both.renamed({value: value.like() for value in (*leaves, *made)}))
    op = loop_op(dataclasses.replace(loop, bodies=tuple(bodies)))
    return trimmed(dataclasses.replace(node.on([*node.inputs, *leaves]), op=op), node.outputs)
