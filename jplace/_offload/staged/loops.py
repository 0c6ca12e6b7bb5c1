"""Gives a graph the loops that keep it within a budget as one program, with no host to spill to."""

from collections.abc import Iterator
from typing import NamedTuple

from jplace._offload.ir.graph import Graph
from jplace._offload.ir.limits import KEPT, Limits, TooSmallError
from jplace._offload.passes import refusal
from jplace._offload.passes.bound import bound
from jplace._offload.passes.in_place import with_results_outside
from jplace._offload.staged.peak import Peak, peak_of
from jplace._offload.timing.hardware import Hardware
from jplace._place.place import Place

# Of the budget. With smaller tiles, fewer values wait whole between the loops.
_TILES = (1 / 10, 1 / 40, 1 / 160)
_LEAST_TILE = 256  # The allocator's granule.


class Request(NamedTuple):
    """What the user gave to `offload`."""

    budget: int
    hardware: Hardware | None
    place: Place | None


def with_loops(name: str, graph: Graph, request: Request, platform: str | None) -> Graph:
    """Raises `OutOfMemoryError`, with a budget that would do."""
    hardware = request.hardware or Hardware.of(request.place)

    def within(budget: int) -> Graph:
        failures = []
        if (whole := peak_of(with_results_outside(graph))).nbytes <= budget:
            return graph
        for limits in _attempts(budget, hardware, platform):
            try:
                bounded = bound(graph, limits)
            except TooSmallError as error:
                failures.append(Peak(error.needed, error.node))
                continue
            if (peak := peak_of(with_results_outside(bounded))).nbytes <= budget:
                return bounded
            failures.append(peak)
        least = min(failures or [whole], key=lambda each: each.nbytes)
        raise TooSmallError(least.node, least.nbytes)

    try:
        return within(request.budget)
    except TooSmallError as error:
        failure = TooSmallError(error.node, error.needed)
    raise refusal.explained(failure, name, request.budget, within, has_host=False)


def _attempts(budget: int, hardware: Hardware, platform: str | None) -> Iterator[Limits]:
    """The fastest first."""
    for share in _TILES:
        if (tile := share * budget) >= _LEAST_TILE:
            limits = Limits(budget, tile, KEPT * budget, hardware, platform=platform, has_host=False)
            yield limits
            yield limits._replace(recomputes=True)
