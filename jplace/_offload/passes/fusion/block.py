"""Chooses how many steps a region's loop takes in a trip, and says what that loop would cost."""

import dataclasses
import math
from fractions import Fraction

import numpy as np

from jplace._offload.ir.graph import Value
from jplace._offload.ir.limits import TILES_IN_A_LAUNCH
from jplace._offload.passes.fusion import costs
from jplace._offload.passes.fusion.layout import Layout, Source, Window, source_of, windows_of
from jplace._offload.passes.fusion.region import Cut, Region
from jplace._offload.rules.index import accumulator
from jplace._offload.rules.table import Trait, has

_FILL = 0.8  # Of the room beside a loop's operands. XLA's buffers differ from the estimate.
_SLACK = 2
_SQUARE_SHARE = 0.4  # Of what a loop may hold, for a sum. The tile that it adds takes as much.
_SQUARE_GAIN = 2.5  # Square tiles send both operands again, and not just one.
_LEAST_SHRINKING = 0.75  # So that loops inside loops come to an end.
_STRIDED_SHARE = 0.25  # Of a host array's bytes, for slices that are not contiguous in it.
_NESTED_SHARE = 0.25  # Of a body's large values: a guess at what its own loops will read again.
_MOST_SMALL_TRIPS = 128  # Fewer launches cost less than compiling another loop.
_LEAST_RUN = 64  # Contiguous bytes.
_MOST_DIVISORS_TRIED = 2048


@dataclasses.dataclass(frozen=True)
class Blocking:
    layout: Layout
    block: int
    trips: int
    tile: float | None  # For the body, if it needs no loops of its own.
    cost: float

    def length(self, pace: Fraction, window: Window, *, is_last: bool) -> int:
        if is_last:
            return window.stop - window.low - (self.trips - 1) * int(self.block * pace)
        return int(self.block * pace) + window.high - window.low


def choose_block(region: Region) -> Blocking | None:
    """None if such a loop would leave the large values about as large as they are."""
    if (windows := windows_of(region)) is None:
        return None
    layout = Layout(region, windows)
    pieces, held = layout.large or layout.streamed, layout.held
    if not (pieces and held.issuperset(layout.state) and layout.can_overwrite()):
        return None
    limits = layout.limits
    if not limits.has_host and sum(map(limits.bytes_to_hold, layout.state)) > limits.kept:
        return None
    fitting, streaming = most_that_fits(layout), _most_to_stream(layout)
    # With a loop inside the body, the slices can be as large as the bus would have them.
    small = _rounded(layout, fitting)
    is_chatty = small < streaming / 4 and layout.size > _MOST_SMALL_TRIPS * small
    has_room = sum(value.nbytes for value in layout.state) <= layout.limits.tile  # For its sums.
    nests = layout.streamed and (layout.resent or (is_chatty and has_room))
    most = streaming if nests else min(fitting, streaming)
    square = _most_for_a_square(layout)
    most = square if _SQUARE_GAIN * most < square < layout.size * _LEAST_SHRINKING else most
    block = _rounded(layout, most)
    trips = -(-layout.size // block)
    has_all = held.issuperset(layout.operands.whole) and not (layout.resent or layout.repeated)
    # A block that cannot be smaller may exceed its share, which costs less than another loop.
    tolerated = fitting if nests else most_that_fits(layout, _SLACK)
    fits = has_all and block <= min(tolerated, _SLACK * streaming)
    largest = max(piece.value.nbytes for piece in pieces)
    shrinks = max(piece.nbytes(block) for piece in pieces) <= _LEAST_SHRINKING * largest
    if not (shrinks or (fits and (trips > 1 or region.seed.node.op.loop is None))):
        return None
    sizes = *(x.nbytes(block) + 1 for x in layout.pieces), *(x.nbytes for x in layout.state)
    tile = max(layout.limits.tile, *sizes) if fits else None
    return Blocking(layout, block, trips, tile, _cost(layout, block, small, fits=fits))


def most_that_fits(layout: Layout, slack: float = 1) -> float:
    """The block at which the tiles that are alive together reach their share of the room."""
    limits, (slopes, halos) = layout.limits, _alive(layout)
    partial_sum = max(map(limits.bytes_to_hold, layout.state), default=0)
    spare = limits.room - sum(map(limits.bytes_to_hold, layout.held)) - partial_sum
    wanted = TILES_IN_A_LAUNCH * limits.tile
    if not layout.streamed:  # A trip that reads more again than it works on waits for the memory.
        wanted = max(wanted, 2 * layout.reread_bytes())
    target = min(slack * wanted, _FILL * limits.allocator.unpadded(spare))
    target *= limits.share_of(layout.region.seed.node)
    return float(((target - halos) / np.maximum(slopes, 1e-9)).min())


def _alive(layout: Layout) -> np.ndarray:
    """The pieces' slopes and their halos, summed for the time of each cut."""
    region = layout.region
    times = {cut: n for n, cut in enumerate(region.cuts)}
    lives: dict[Source, tuple[int, int]] = {cut: (n, n + 1) for cut, n in times.items()}
    unfused: set[Source] = set(region.outputs.values())
    for cut, index in region.indexed:
        # XLA fuses a cheap node with its producer, or gives it the same buffer.
        now, until = times[cut], times[cut] + (not has(cut.node, Trait.CHEAP))
        for source in (source_of(region, cut, n) for n in index.inputs):
            first, stop = lives.get(source, (now, now + 1))
            lives[source] = first, max(stop, until)
            if not has(cut.node, Trait.ELEMENTWISE | Trait.SHRINKS | Trait.REPEATS):
                unfused.add(source)
    changes, streamed = np.zeros((len(times) + 1, 2)), set(layout.streamed)
    for piece in layout.pieces:
        is_pattern = isinstance(piece.source, Cut) and has(piece.source.node, Trait.REPEATS)
        if not is_pattern or piece.source in unfused:
            first, stop = (0, len(times)) if piece in streamed else lives[piece.source]
            changes[first] += piece.slope, piece.halo
            changes[stop] -= piece.slope, piece.halo
    return changes.cumsum(0)[:-1].T


def _most_to_stream(layout: Layout) -> float:
    """The block at which the slices that cross the bus are tiles."""
    limits, pieces = layout.limits, layout.streamed
    if not pieces:
        return math.inf
    tile, total = limits.tile, 2 * limits.tile
    if layout.resent:  # Fewer trips send less, so take what a loop in the body can still hold.
        left = limits.kept - sum(map(limits.bytes_to_hold, layout.held))
        total = max(total, _FILL * limits.allocator.unpadded(left))
        tile = max(tile, total * 2 / 3)
    together = (total - sum(x.halo for x in pieces)) / sum(x.slope for x in pieces)
    return min(together, *((tile - each.halo) / each.slope for each in pieces))


def _most_for_a_square(layout: Layout) -> float:
    """The block of a lone product whose rows and columns are both too many to hold.

    With square tiles of its output, which inner loops sum up, both operands are sent least.
    """
    costly = [cut for cut in layout.region.cuts if not has(cut.node, Trait.CHEAP)]
    if not layout.resent or len(costly) != 1 or not has(costly[0].node, Trait.PRODUCT):
        return 0
    (output,), limits = costly[0].node.outputs, layout.limits
    if (span := costly[0].span_of(output)) is None:
        return 0
    nbytes = limits.allocator.unpadded(_SQUARE_SHARE * limits.kept)
    elements = nbytes / accumulator(output).dtype.itemsize
    width = min(output.size / output.shape[span.axis], math.sqrt(elements))
    return float(elements / width / span.scale / costly[0].pace)


def _rounded(layout: Layout, wanted: float) -> int:
    """A block that divides the size spares the last trip a body of its own to compile."""
    size, granule = layout.size, math.lcm(*(source.pace.denominator for source in layout.windows))
    least = max(float(index.least / cut.pace) for cut, index in layout.region.indexed)
    halo = max((piece.halo / piece.slope for piece in layout.large), default=0)
    if wanted < 2 * halo:  # A loop along another axis costs less than tiles that are mostly halo.
        least = max(least, min(2 * halo, size / 4))
    least = math.ceil(least / granule) * granule
    if max(wanted, least) >= size:
        return size
    most = max(int(wanted) // granule * granule, least)
    lowest = max(least, int(most * (0.9 if layout.resent else 0.5)) + 1)
    power = granule << ((most // granule).bit_length() - 1)
    tried = [power, *range(most, lowest - 1, -granule)[:_MOST_DIVISORS_TRIED]]
    if divisors := [block for block in tried if block >= lowest and size % block == 0]:
        return max(divisors, key=lambda block: (block % 8 == 0, block))
    even = -(-size // -(-size // most))
    step = granule if most < 64 * granule else math.lcm(granule, 8)
    return max(least, min(most, -(-even // step) * step))


def _cost(layout: Layout, block: int, small: int, *, fits: bool) -> float:
    """Beyond computing and sending each value once, less what later loops are spared.

    Args:
      small: the block that fits. With a larger one, an inner loop still reads as much again.
    """
    region, limits, size = layout.region, layout.limits, layout.size
    trips = -(-size // block)
    excess: dict[Value, float] = {}
    for piece in layout.pieces:
        made = piece.slope * size + piece.halo * trips
        excess[piece.value] = excess.get(piece.value, -piece.value.nbytes) + made
    on_device = (
        sum(excess.values()) + (math.ceil(size / min(block, small)) - 1) * layout.reread_bytes()
    )
    on_device += 0 if fits else _NESTED_SHARE * size * sum(piece.slope for piece in layout.large)
    for piece in layout.large:  # A tile that is thin on the inner axes wastes the lanes.
        outer = math.prod(piece.value.shape[: piece.axis])
        if outer > 1 and piece.nbytes(block) / outer < _LEAST_RUN:
            on_device += piece.slope * size

    strided = (x.slope for x in layout.streamed if math.prod(x.value.shape[: x.axis]) > 1)
    sent = sum(excess[value] for value in {piece.value for piece in layout.streamed})
    sent += _STRIDED_SHARE * size * sum(strided)
    sent += sum(costs.of_storing(value, limits) for value in region.needs())

    read = {value for cut, _ in region.indexed for value in cut.node.inputs}
    each_trip = sum(region.pending.of_recomputing(x) for x in layout.repeated if x in read)
    each_trip += sum(value.nbytes for value in layout.resent)
    for cut, index in region.indexed:  # Each tile of a user's loop launches all of its trips.
        if cut.node.op.loop is not None and not index.direction:
            each_trip += costs.of_launching(cut.node, limits)
    total = costs.of_device_traffic(on_device, limits) + sent + (trips - 1) * each_trip
    return total - _spared(region)


def _spared(region: Region) -> float:
    """What the sinks that have joined would cost in loops of their own."""
    pending, limits, total = region.pending, region.pending.limits, 0.0
    for sink in region.sinks[1:]:
        for value in filter(limits.is_large, set(sink.node.inputs)):
            if not pending.is_ready(value):
                reading = costs.of_storing(value, limits) / 2  # One store serves them all.
                total += min(pending.of_recomputing(value), reading)
            elif pending.actual(value).is_on_host:
                total += value.nbytes
    return total
