"""Gives a graph the loops that keep it within a budget as one program, with no host to spill to."""

from collections.abc import Iterator

from jplace._offload.ir.builder import Builder
from jplace._offload.ir.graph import Graph, Value
from jplace._offload.ir.limits import KEPT, Limits, TooSmallError
from jplace._offload.passes.bound import bound
from jplace._offload.passes.in_place import with_results_outside
from jplace._offload.passes.trim import trim
from jplace._offload.rules.table import is_repeatable
from jplace._offload.staged.peak import Peak, peak_of
from jplace._offload.timing.hardware import Hardware

# Of the budget. With smaller tiles, fewer values wait whole between the loops.
_TILES = (1 / 10, 1 / 40, 1 / 160)
_LEAST_TILE = 256  # The allocator's granule.


def with_loops(graph: Graph, budget: int, hardware: Hardware, platform: str | None) -> Graph:
    """The same graph, if it fits. Raises `TooSmallError`."""
    if (whole := peak_of(with_results_outside(graph))).nbytes <= budget:
        return graph
    failures = []
    has_loops = any(node.op.loop for node in graph.nodes)
    for cuts_batches in (False, True)[: 1 + has_loops]:
        for limits in _attempts(budget, hardware, platform):
            try:
                given = _small_outputs_apart(graph, limits) if cuts_batches else graph
                bounded = bound(given, limits._replace(cuts_batches=cuts_batches))
            except TooSmallError as error:
                failures.append(Peak(error.needed, error.node))
                if limits.stores_large:
                    continue
                break  # Smaller tiles help only where many values add up.
            if (peak := peak_of(with_results_outside(bounded))).nbytes <= budget:
                return bounded
            failures.append(peak)
    least = min(failures, key=lambda each: each.nbytes, default=whole)
    raise TooSmallError(least.node, least.nbytes)


def _small_outputs_apart(graph: Graph, limits: Limits) -> Graph:
    """A second loop gives those. The first can then run tile by tile, beside its users."""
    to, known = Builder(), dict[Value, Value]()
    for node in graph.nodes:
        to.stack, to.remat = node.stack, node.remat
        inputs = [known.get(value, value) for value in node.inputs]
        small = [n for n, value in enumerate(node.outputs) if not limits.is_large(value)]
        if node.op.loop and is_repeatable(node) and 0 < len(small) < len(node.outputs):
            second = to.add(node.op, inputs, (value.like() for value in node.outputs))
            known.update((node.outputs[n], second[n]) for n in small)
        to.append(node.on(inputs))
    results = (known.get(value, value) for value in graph.result_values())
    return trim(to.graph(graph.inputs, graph.giving(results)))


def _attempts(budget: int, hardware: Hardware, platform: str | None) -> Iterator[Limits]:
    """The fastest first."""
    tiles = [share * budget for share in _TILES if share * budget >= _LEAST_TILE]
    for tile in tiles:
        limits = Limits(budget, tile, KEPT * budget, hardware, platform=platform, has_host=False)
        if tile == tiles[0]:
            yield limits
            yield limits._replace(recomputes=True)
        yield limits._replace(stores_large=False)
