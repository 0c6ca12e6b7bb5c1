"""Chooses where to cut a node's dimensions, so that each operand's tiles are small enough."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jplace._offload.ir.boxes import Range
from jplace._offload.ir.graph import Value
from jplace._offload.rules.dimensions import Dimension

_STRIDED_PENALTY = 0.25  # Of a host array's bytes, for tiles that are not contiguous in it.


class Grain(NamedTuple):
    """How a value is best cut."""

    cuts: Sequence[frozenset[int]]  # For each axis, where it is in pieces already.
    outermost: int | None = None  # The axis along which pieces of its host array are contiguous.


class Operand(NamedTuple):
    value: Value
    axes: dict[int, tuple[int, int]]  # By dimension: the axis, and its elements in one step.
    grain: Grain | None = None
    is_free_whole: bool = False  # It is on the place, and costs nothing unless it is cut.


def operands_of(
    inputs: Sequence[Value], outputs: Sequence[Value], dimensions: Sequence[Dimension]
) -> list[Operand]:
    numbered = list(enumerate(dimensions))
    found = [
        Operand(value, {n: (d.inputs[at], d.input_scale) for n, d in numbered if at in d.inputs})
        for at, value in enumerate(inputs)
    ]
    axes = {n: (d.output, d.output_scale) for n, d in numbered if d.output is not None}
    return [*found, *(Operand(value, axes) for value in outputs)]


def smallest_tile(operand: Operand, dimensions: Sequence[Dimension]) -> int:
    return operand.value.nbytes // math.prod(dimensions[n].size for n in operand.axes)


def choose(
    dimensions: Sequence[Dimension], operands: Sequence[Operand], most_bytes: float
) -> list[list[Range]]:
    """Each dimension's ranges. Cuts that operands have are kept, so that tiles line up.

    Further cuts are at multiples of a power of two. Those of different nodes then nest, and most
    tiles have one shape.
    """
    cuts = [{0, each.size} for each in dimensions]
    for operand in operands:
        for n, (axis, scale) in operand.axes.items() if operand.grain else ():
            cuts[n] |= {at // scale for at in operand.grain.cuts[axis] if at % scale == 0}  # type: ignore[union-attr]
    longest = [max(b - a for a, b in itertools.pairwise(sorted(each))) for each in cuts]

    def tile_bytes(operand: Operand) -> float:
        share = math.prod(longest[n] / dimensions[n].size for n in operand.axes)
        return 0 if operand.is_free_whole and share == 1 else operand.value.nbytes * share

    def traffic(halved: int) -> float:
        """What halving adds: an operand that lacks the dimension is needed twice as often."""
        counts = [each.size / length for each, length in zip(dimensions, longest, strict=True)]
        total = 0.0
        for operand in operands:
            nbytes = operand.value.nbytes
            if halved not in operand.axes:
                repeats = math.prod(c for n, c in enumerate(counts) if n not in operand.axes)
                total += nbytes * repeats * (2 if dimensions[halved].output is None else 1)
            elif operand.grain and operand.grain.outermost not in (None, operand.axes[halved][0]):
                total += nbytes * _STRIDED_PENALTY
        return total

    while True:
        too_large = [each for each in operands if tile_bytes(each) > most_bytes]
        candidates = sorted({n for each in too_large for n in each.axes if longest[n] > 1})
        if not candidates:
            break
        halved = min(candidates, key=traffic)
        longest[halved] = 1 << ((longest[halved] - 1).bit_length() - 1)
    return [_ranges(each, length) for each, length in zip(cuts, longest, strict=True)]


def _ranges(cuts: set[int], longest: int) -> list[Range]:
    pieces = itertools.pairwise(sorted(cuts))
    starts = [at for start, stop in pieces for at in range(start, stop, longest)]
    return list(itertools.pairwise([*starts, max(cuts)]))
