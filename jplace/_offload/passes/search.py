"""Chooses the limits that steer the passes, by drafting programs and simulating them.

A draft is not compiled, so it counts none of XLA's temporaries. The planner therefore takes the
drafts in order of their cost, and then ever smaller tiles, until one fits when compiled.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jplace._offload.ir.allocator import Allocator
from jplace._offload.ir.graph import Graph
from jplace._offload.ir.limits import KEPT, Limits, TooSmallError
from jplace._offload.passes.placement.place import place
from jplace._offload.passes.schedule import schedule, within
from jplace._offload.timing.hardware import Hardware
from jplace._offload.timing.simulate import intermediate_bytes

_TILE = 0.1  # Of the room, where the search starts. Larger ones leave residents and copies less.
_WIDENING = 1.5  # Fewer values are then large, so fewer loops store what they hand on.
_ERROR = 1.1  # Between drafts whose costs are this close, the one that copies less wins.
# Each draft takes about as long as the first, so more are made only for waste that shows.
_LEAST_WASTE = 0.05  # Of the bytes that are copied.


class Attempt(NamedTuple):
    graph: Graph
    limits: Limits
    bounded: Graph | None = None  # The graph with its loops, if a draft has made them.


class _Draft(NamedTuple):
    attempt: Attempt
    cost: float
    copied_bytes: int
    waste: float  # The share of its copies that are of neither arguments nor results.


def first_limits(room: int, hardware: Hardware, allocator: Allocator, platform: str) -> Limits:
    return Limits(room, _TILE * room, KEPT * room, hardware, allocator, platform)


def best_first(graph: Graph, first: Limits, failures: list[TooSmallError]) -> Iterator[Attempt]:
    """Adds to `failures` why each draft that it leaves out does not fit."""
    # Each is smaller than the last. In the end the host launches every step of every trip.
    smaller = first._replace(tile=first.tile / 3, kept=first.room / 4, tiles_placed=True)
    smallest = smaller._replace(kept=first.room / 16, compiles_loops=False)
    for start in (first, smaller, smallest):
        yield from (draft.attempt for draft in _descent(graph, start, failures))


def first_only(graph: Graph, first: Limits, most_waste: int) -> list[Attempt]:
    """With tiles of the usual size, and no more than those bytes of intermediates copied."""
    drafts = _descent(graph, first, [])
    return [x.attempt for x in drafts if x.waste * x.copied_bytes <= most_waste]


def _descent(graph: Graph, limits: Limits, failures: list[TooSmallError]) -> list[_Draft]:
    """Changes one limit at a time, and keeps each change that lowers the cost."""
    try:
        drafts = [_draft(graph, limits)]
    except TooSmallError as error:
        failures.append(TooSmallError(error.node, error.needed))
        return []
    for change in (_recomputing, _with_larger_tiles):
        best = drafts[0]
        if best.waste < _LEAST_WASTE:
            break
        try:
            other = _draft(graph, change(best.attempt.limits))
        except TooSmallError:
            continue
        is_leaner = other.copied_bytes < best.copied_bytes
        if other.cost * _ERROR ** (-1 if is_leaner else 1) < best.cost:
            drafts.insert(0, other)
    return drafts


def _recomputing(limits: Limits) -> Limits:
    return limits._replace(recomputes=True)


def _with_larger_tiles(limits: Limits) -> Limits:
    return limits._replace(tile=limits.tile * _WIDENING)


def _draft(graph: Graph, limits: Limits) -> _Draft:
    bounded, hardware = within(graph, limits), limits.hardware
    program = schedule(bounded, limits, lambda *_: None)
    simulation = place(program, limits.room, hardware, is_draft=True)
    copied = simulation.to_device_bytes + simulation.to_host_bytes
    waste = 2 * intermediate_bytes(program, simulation) / max(1, copied)
    return _Draft(Attempt(graph, limits, bounded), simulation.cost, copied, waste)
