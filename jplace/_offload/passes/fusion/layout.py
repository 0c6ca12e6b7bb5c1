"""Which rows of each value a trip of a region's loop needs, and what stays on the device."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from jplace._offload.ir.graph import Home, Value
from jplace._offload.passes.fusion.hold import Operands, choose_held
from jplace._offload.passes.fusion.pending import Pending
from jplace._offload.passes.fusion.region import Cut, Region
from jplace._offload.rules.index import Span
from jplace._offload.rules.table import Trait, has

_NEAR = 32  # Steps between two windows on a value that are still computed as one.
_MOST_WINDOWS_OF_A_NODE = 3  # On average. Each offset may double those of its producers.
_COPIES_INSIDE = 3  # Of the largest value in a user's loop: the old, the new and one between.


class Port(NamedTuple):
    """A value that exists, as the loop slices it."""

    value: Value
    axis: int
    pace: Fraction  # Rows for one step of the loop.


Source: TypeAlias = Cut | Port


class Window(NamedTuple):
    """From `low` after a trip's first step to `high` after its last, or in the last trip `stop`."""

    low: int
    high: int
    stop: int

    def rows(self, span: Span) -> "Window":
        low, high, stop = (each * span.scale for each in self)
        return Window(low + span.low, high + span.high, stop + span.high)

    def steps(self, scale: int) -> "Window":
        return Window(self.low // scale, -(-self.high // scale), -(-self.stop // scale))


class Piece(NamedTuple):
    """One tile of a value. Its bytes are `slope * block + halo`."""

    value: Value
    source: Source
    axis: int
    slope: float
    halo: float

    def nbytes(self, block: int) -> float:
        return self.slope * block + self.halo


def source_of(region: Region, cut: Cut, position: int) -> Source:
    """Of an input that the cut's index spans."""
    if (source := region.cuts[cut].get(position)) is not None:
        return source
    assert cut.index is not None
    span, value = cut.index.inputs[position], region.pending.actual(cut.node.inputs[position])
    return Port(value, span.axis, cut.pace * span.scale)


def scale_of(source: Source, value: Value) -> int:
    """Rows of the value in one step of its source."""
    span = None if isinstance(source, Port) else source.span_of(value)
    return 1 if span is None else span.scale


def windows_of(region: Region) -> dict[Source, list[Window]] | None:
    """From the sinks back. None if they are too many."""
    requests: dict[Source, list[Window]] = collections.defaultdict(list)
    for cut in (*region.sinks, *region.outputs.values()):
        assert cut.index is not None
        requests[cut].append(Window(0, 0, cut.index.size))
    left = _MOST_WINDOWS_OF_A_NODE * len(region.cuts)
    for cut, index in reversed(region.indexed):
        requests[cut] = _merged(requests[cut])
        if (left := left - len(requests[cut])) < 0:
            return None
        for n, span in index.inputs.items():
            source = source_of(region, cut, n)
            scale = scale_of(source, cut.node.inputs[n])
            requests[source] += [window.rows(span).steps(scale) for window in requests[cut]]
    return {source: _merged(each) for source, each in requests.items()}


def _merged(requests: Iterable[Window]) -> list[Window]:
    found: list[Window] = []
    for each in sorted(requests):
        if found and each.low <= max(found[-1].low, found[-1].high) + _NEAR:
            last = found.pop()
            each = Window(last.low, max(last.high, each.high), max(last.stop, each.stop))
        found.append(each)
    return found


def held_of(operands: Operands, pending: Pending, most: float | None = None) -> set[Value]:
    """With no host a loop holds everything, whether that fits or not."""
    if pending.limits.has_host:
        return choose_held(operands, pending, most)
    return set(itertools.chain(*operands))


class Layout:
    """All of a loop that does not depend on its block.

    Attributes:
      size: the steps that the trips divide. The last trip also takes any that only some sinks have.
      streamed: the slices and stacked tiles that cross the bus.
      read_whole: the operands that each trip reads all of, with their readers.
      resent: what crosses the bus whole in each trip. It does so once for each reader,
        and twice if it is carried.
      repeated: what each trip computes whole.
    """

    def __init__(self, region: Region, windows: dict[Source, list[Window]]) -> None:
        self.region, self.windows, self.limits = region, windows, region.pending.limits
        covered = (*region.sinks, *region.outputs.values())
        self.size = min(math.ceil(cut.index.size / cut.pace) for cut in covered if cut.index)
        self.pieces = list(self._pieces())
        self.large = [piece for piece in self.pieces if self.limits.is_large(piece.value)]
        self.state = [value for _, index in region.indexed for value in index.state]
        carried = [cut.node.outputs[n] for cut, index in region.indexed for n in index.carries]
        whole = list(self._whole_operands())
        self.operands = Operands(
            [*self.state, *carried],
            list(dict.fromkeys(value for *_, value in whole)),
            list(dict.fromkeys(each.value for each in windows if isinstance(each, Port))),
            [value for value, cut in region.outputs.items() if cut.span_of(value)],
        )
        self.held = held_of(self.operands, region.pending)
        self.streamed = [
            piece
            for piece in self.pieces
            if isinstance(piece.source, Port) or region.outputs.get(piece.value) == piece.source
            if piece.value not in self.held
        ]
        # Of an array that is only indexed, the host picks the rows.
        self.read_whole = [(x, y) for x, n, y in whole if n or not has(x.node, Trait.TOUCHES_PART)]
        read = (value for _, value in self.read_whole)
        self.resent = [value for value in (*read, *carried, *carried) if value not in self.held]
        self.repeated = [x for cut in region.cuts if cut.index is None for x in cut.node.outputs]

    def _whole_operands(self) -> Iterator[tuple[Cut, int, Value]]:
        for cut, made in self.region.cuts.items():
            own = () if cut.index is None else (*cut.index.inputs, *cut.index.carries.values())
            for n, value in enumerate(cut.node.inputs):
                if n not in made and n not in own and value.home is not Home.LITERAL:
                    yield cut, n, self.region.pending.actual(value)

    def _pieces(self) -> Iterator[Piece]:
        for source, windows in self.windows.items():
            for value, span in _spans(source):
                step_bytes = value.nbytes / value.shape[span.axis] * span.scale
                slope = step_bytes * source.pace.numerator / source.pace.denominator
                for window in windows:  # The last trip may reach further.
                    high = max(window.high, window.stop - math.ceil(self.size * source.pace))
                    yield Piece(value, source, span.axis, slope, step_bytes * (high - window.low))

    def reread_bytes(self) -> float:
        """What each trip reads and writes again on the device."""
        nbytes = {}
        for cut, value in self.read_whole:  # Every tile of a user's loop makes all of its trips.
            repeats = cut.node.op.loop and cut.index and not cut.index.direction
            nbytes[value] = value.nbytes * ((cut.node.loop.trips or 1) if repeats else 1)
        indices = (index for _, index in self.region.indexed)
        return sum(nbytes.values()) + sum(
            x.nbytes * i.state_passes for i in indices for x in i.state
        )

    def can_overwrite(self) -> bool:
        """Whether the loop reads no row of an array after it has overwritten that row."""
        seed, pending = self.region.seed, self.region.pending
        assert seed.index is not None
        ports = {x: windows for x, windows in self.windows.items() if isinstance(x, Port)}
        for n, new in enumerate(seed.node.outputs):
            if (old := pending.graph.overwrites.get(new)) is None:
                continue
            written = {}
            if (span := seed.span_of(new)) is not None:
                port = Port(old, span.axis, Fraction(span.scale))
                written[port] = [Window(0, 0, old.shape[span.axis])]
            elif n not in seed.index.carries:
                return False
            if old in self.operands.whole or written != {
                x: ports[x] for x in ports if x.value is old
            }:
                return False
        return True


def _spans(source: Source) -> Iterator[tuple[Value, Span]]:
    if isinstance(source, Port):
        yield source.value, Span(source.axis)
        return
    index = source.index
    assert index is not None
    yield from ((source.node.outputs[n], span) for n, span in index.outputs.items())
    if index.inner_bytes:
        shape = index.size, index.inner_bytes // index.size
        yield from [(Value(shape, np.dtype(np.uint8)), Span(0))] * _COPIES_INSIDE
