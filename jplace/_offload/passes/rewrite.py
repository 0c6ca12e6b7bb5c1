"""Applies the rules' rewrites. Slices of host arrays become views, and the host picks rows."""

import dataclasses
from collections.abc import Sequence

from jplace._offload.ir.evaluate import loop_op
from jplace._offload.ir.graph import Graph, Node, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.passes.fusion.pending import needs_loop
from jplace._offload.passes.lower import Lowering
from jplace._offload.passes.narrow import narrowed
from jplace._offload.passes.weights.experts import choose_experts
from jplace._offload.passes.weights.merge import merge_choices
from jplace._offload.rules.table import Trait, has, rule_of


def rewrite(graph: Graph, limits: Limits) -> Graph:
    graph, to = choose_experts(graph, limits), _Rewriter(limits)
    return merge_choices(to.graph(graph.inputs, graph.giving(to.inline(graph, graph.inputs))))


class _Rewriter(Lowering):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits.platform, tile=limits.tile)
        self._limits = limits

    def visit(self, node: Node) -> Sequence[Value]:
        if node.op.loop is not None and needs_loop(node, self._limits, {}):  # For its indices.
            bodies = tuple(rewrite(body, self._limits) for body in node.loop.bodies)
            node = dataclasses.replace(
                node, op=loop_op(dataclasses.replace(node.loop, bodies=bodies))
            )
        if has(node, Trait.SLICES) and (narrower := narrowed(self, node, self._limits)) is not None:
            return [narrower]
        simpler = rule_of(node).rewrite
        outputs = None if simpler is None else simpler(self, node, self._limits)
        return self.append(node) if outputs is None else outputs
