"""Which results are on the device."""

import collections
import math
from collections.abc import Collection, Iterable

from jplace._offload.front.trace import Output
from jplace._offload.ir.allocator import rounded
from jplace._offload.ir.graph import Graph, Home, Limits, Result

_SHARE_FOR_SMALL = 16


def small_outputs(outputs: list[Output], budget: int) -> set[int]:
    """The smallest, up to a sixteenth of the budget. Outputs of one size are treated alike."""
    sizes = list(map(_cost, outputs))
    largest = _largest_within(sizes, budget // _SHARE_FOR_SMALL)
    return {n for n, size in enumerate(sizes) if size <= largest}


def small_bytes(outputs: list[Output], budget: int) -> int:
    return sum(_cost(outputs[n]) for n in small_outputs(outputs, budget))


def _cost(output: Output) -> int:
    return rounded(math.prod(output.type.shape) * output.type.dtype.itemsize)


def replaced_by_small(outputs: list[Output], budget: int) -> set[int]:
    replaced = (outputs[n].replaces for n in small_outputs(outputs, budget))
    return {position for position in replaced if position is not None}


def _largest_within(sizes: Iterable[int], allowance: float) -> int:
    largest = 0
    for size, count in sorted(collections.Counter(sizes).items()):
        allowance -= size * count
        if allowance < 0:
            break
        largest = size
    return largest


def keep_replacements(graph: Graph, limits: Limits, replacing: Collection[Result]) -> None:
    """Results that replace arrays on the place stay there: in those buffers, or in the budget.

    One that has a donor but fits neither way is put together on the host, and sent at the end.
    """
    wanted = {*replacing, *(r for r in graph.results if r.donor and r.donor.home is Home.DEVICE)}
    for result in wanted:
        result.on_device |= result.value in graph.overwrites or result.value is result.donor
    others = [result for result in wanted if not result.on_device]
    largest = _largest_within((rounded(result.value.nbytes) for result in others), limits.kept)
    for result in others:
        result.on_device = rounded(result.value.nbytes) <= largest
