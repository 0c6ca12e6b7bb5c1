"""Between a scan and the one that reads its stacks backwards, as a gradient's two scans do.

Each backward step computes again what is cheaper than keeping. If the rest is still too much, the
forward scan keeps only a state for each block of steps, and each block runs again in its turn.
"""

from collections.abc import Mapping

from jplace._offload.ir.graph import Graph, Node, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.passes.lower import Lowering
from jplace._offload.passes.recompute.choice import choose_all
from jplace._offload.passes.recompute.nested import NestedScans
from jplace._offload.passes.recompute.pairs import find_pairs
from jplace._offload.passes.trim import trim

_NESTED_GAIN = 1.15  # Over what one loop may hold, for several inside one another.


def recompute_residuals(graph: Graph, limits: Limits) -> Graph:
    """The same graph, if the stacks fit the device."""
    pairs = list(find_pairs(graph))
    room = limits.kept - max((pair.operand_bytes(limits) for pair in pairs), default=0)
    stacks = [value for pair in pairs for value in pair.stacks]
    if sum(map(limits.bytes_to_hold, stacks)) <= max(0, room) and all(map(limits.can_hold, stacks)):
        return graph
    total = sum(value.nbytes for value in stacks)
    to, scans = Lowering(limits.platform, tile=limits.tile), dict[Node, NestedScans]()
    for pair in pairs:
        own = room * sum(value.nbytes for value in pair.stacks) / total
        (choice,) = choose_all([pair.stretch(limits)], own / 2 / pair.trips, limits)
        runs = pair.runs(choice, _NESTED_GAIN * own, limits)
        if choice.repeated or runs != [(pair.trips,)]:
            scans[pair.forward] = scans[pair.backward] = NestedScans(to, pair, choice, runs)
    return _rewritten(to, graph, scans) if scans else graph


def _rewritten(to: Lowering, graph: Graph, scans: Mapping[Node, NestedScans]) -> Graph:
    known: dict[Value, Value] = {}
    for node in graph.nodes:
        to.stack, to.remat = node.stack, node.remat
        own = node.on(known.get(value, value) for value in node.inputs)
        if (new := scans.get(node)) is None:
            to.append(own)
        else:
            add = new.add_forward if node is new.pair.forward else new.add_backward
            known.update(zip(node.outputs, add(own), strict=True))
    results = graph.giving(known.get(value, value) for value in graph.result_values())
    return trim(to.graph(graph.inputs, results))
