"""Follows one index of a node through the producers and the users of its large values.

Producers are pulled in until values exist. A user joins only if all that it needs exists, or can be
pulled in too. So one that needs a whole result of the region waits for a later loop, which computes
the large values again or finds them stored, whichever costs less.
"""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Container, Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

from jplace._offload.ir.graph import Home, Node, Value
from jplace._offload.passes.fusion import costs
from jplace._offload.passes.fusion.pending import Pending, Role
from jplace._offload.rules.index import Index, Span
from jplace._offload.rules.table import Trait, has, rule_of

_MOST_UNEVEN = 64  # Steps by which the sinks' lengths may differ. The last trip takes them.
_MOST_FAILED_JOINS = 64  # Bounds the planning for a value with very many users.
# Past this share of what a loop may hold, a chain of layers ends at its next narrow value.
_FULL = 0.75
_NEARLY = 1.1  # Places in a chain differ by a few small values, such as masks.


class Cut(NamedTuple):
    """A node, as the loop computes it."""

    node: Node
    index: Index | None  # type: ignore[assignment]  # None if each trip computes it whole.
    pace: Fraction  # Steps of its index for one of the first node's.

    def span_of(self, output: Value) -> Span | None:
        """None if the loop does not compute it in tiles."""
        position = self.node.outputs.index(output)
        return None if self.index is None else self.index.outputs.get(position)

    def totals(self) -> list[Value]:
        """The outputs that are complete only after the loop."""
        return [value for value in self.node.outputs if self.span_of(value) is None]


@dataclasses.dataclass
class _Growth:
    """What one more node would add to the region."""

    direction: int
    held_bytes: int
    is_optional: bool = False
    narrowest: float = math.inf  # The bytes of its smallest large value.
    sources: dict[Cut, dict[int, Cut]] = dataclasses.field(default_factory=dict)
    shifted: dict[Cut, bool] = dataclasses.field(default_factory=dict)
    shifting: set[Cut] = dataclasses.field(default_factory=set)
    whole: set[Value] = dataclasses.field(default_factory=set)


class Region:
    """
    Args:
      most_shifts: of nodes with halos or offsets, each of which widens the tiles before it.
      repeats: whether each trip may send or compute all of a value that the device cannot hold,
        where storing a value first would avoid that.

    Attributes:
      cuts: in an order in which they can run, each with the cuts that make its inputs, by position.
      indexed: those of them that it computes in tiles.
      outputs: the values that the loop leaves behind.
    """

    def __init__(
        self, pending: Pending, node: Node, index: Index, most_shifts: int, *, repeats: bool
    ) -> None:
        self.pending, self.seed = pending, Cut(node, index, Fraction(1))
        self._limits, self._size, self._most_shifts = pending.limits, index.size, most_shifts
        self._all, self._repeats = _Growth(0, 0), repeats
        self._ticks = itertools.count()
        self.sinks = [self.seed]
        self._is_full = False  # Whether a user could not join for lack of room.
        first = self._pull(self.seed, is_optional=False)
        assert first is not None
        self._held_with = [self._all.held_bytes]  # Each sink.
        if pending.roles[node] is not Role.FIXED:
            self._push(first)
        if self._is_full:
            self._end_narrowly()
        self.cuts = self._reachable()
        self.indexed = [(cut, cut.index) for cut in self.cuts if cut.index is not None]
        self._covered: dict[Value, Cut] = {}  # What the trips compute all of. A sink's cut wins.
        for cut in (*self.cuts, *reversed(self.sinks)):
            if cut.index is not None and self._is_even(cut):
                self._covered.update(dict.fromkeys(cut.node.outputs, cut))
        self._staying: set[Node] = set()  # Those of its nodes that are needed again afterwards.
        self.outputs = self._outputs()
        self.direction = next(filter(None, (index.direction for _, index in self.indexed)), 0)
        self.shifts = len(self._all.shifting & self.cuts.keys())

    def operands(self) -> list[Value]:
        """What it reads from outside."""
        pairs = ((cut.node.inputs, made) for cut, made in self.cuts.items())
        return list(
            dict.fromkeys(x for xs, made in pairs for n, x in enumerate(xs) if n not in made)
        )

    def needs(self) -> list[Value]:
        """The deferred values that must be stored before the loop."""
        pending = self.pending
        # The loop computes only part of these, and later ones would compute them again dearly.
        partial = (x for x in self.seed.node.inputs if x not in self._covered)
        dear = (x for x in partial if pending.makers.get(x) in self._staying and self._is_dear(x))
        return [x for x in dict.fromkeys([*dear, *self.operands()]) if not pending.is_ready(x)]

    def _pull(self, first: Cut, *, is_optional: bool) -> list[Cut] | None:
        """Adds the cut and its producers, and returns them. An optional one adds all or nothing."""
        known = self._all
        new = _Growth(known.direction, known.held_bytes, is_optional)
        if not self._admits(new, first) and is_optional:
            return None
        todo = [(0, 0, first, False)]
        while todo:
            *_, cut, is_shifted = heapq.heappop(todo)
            before = new.shifted.get(cut, known.shifted.get(cut))
            if before is not None and before >= is_shifted:
                continue
            new.shifted[cut] = is_shifted
            if before is None and cut.index is not None:
                self._hold(
                    new, (*cut.index.state, *(cut.node.outputs[n] for n in cut.index.carries))
                )
            if (sources := self._sources(new, cut)) is None:
                return None
            new.sources[cut] = sources
            for n, source in sources.items():
                is_off = (
                    cut.index and source.index and (is_shifted or cut.index.shifts(cut.node, n))
                )
                order = -self.pending.positions[source.node], next(self._ticks)
                heapq.heappush(todo, (*order, source, bool(is_off)))
            if is_optional and new.held_bytes > max(known.held_bytes, self._limits.kept):
                self._is_full = True
                return None
        known.direction, known.held_bytes = new.direction, new.held_bytes
        known.sources |= new.sources
        known.shifted |= new.shifted
        known.shifting |= new.shifting
        known.whole |= new.whole
        return list(new.sources)

    def _admits(self, new: _Growth, cut: Cut) -> bool:
        """Notes the cut's direction and its shift, if the loop can have them."""
        index = cut.index
        assert index is not None
        if index.direction * new.direction < 0:
            return False
        is_new = cut not in self._all.shifting and cut not in new.shifting
        if is_new and any(index.shifts(cut.node, n) for n in index.inputs):
            if len(self._all.shifting) + len(new.shifting) >= self._most_shifts:
                return False
            new.shifting.add(cut)
        new.direction = new.direction or index.direction
        return True

    def _hold(self, new: _Growth, values: Iterable[Value]) -> None:
        """What the first node needs and the device cannot hold is sent, and takes no room."""
        counted = (x for x in values if new.is_optional or self._limits.can_hold(x))
        new.held_bytes += sum(map(self._limits.bytes_to_hold, counted))

    def _sources(self, new: _Growth, cut: Cut) -> dict[int, Cut] | None:
        """None if an optional cut needs a value that would be too dear to store, or comes later."""
        pending, found = self.pending, {}
        spans, carried = (
            ({}, ()) if cut.index is None else (cut.index.inputs, cut.index.carries.values())
        )
        for n, value in enumerate(cut.node.inputs):
            if not pending.is_ready(value):
                if n not in carried and not self._ends_chain(new, value):
                    source = self._source(new, cut, n) if n in spans else self._whole_source(value)
                    if source is not None:
                        found[n] = source
                        continue
                if new.is_optional and not self._may_store(value):
                    return None
            is_new = value not in self._all.whole and value not in new.whole
            if is_new and n not in spans and n not in carried:
                new.whole.add(value)
                self._hold(new, [value])
        return found

    def _may_store(self, value: Value) -> bool:
        """For a user's sake. A loop that itself stores for another does not, lest each wait."""
        is_first = self.pending.roles[self.seed.node] is not Role.DEFERRED
        has_room = self._limits.can_hold(value) and self._limits.cost_of_spilling(value) == 1
        return is_first and self.pending.is_computable(value) and has_room

    def _ends_chain(self, new: _Growth, value: Value) -> bool:
        """Whether to store it, because the weights of the layers before it would not fit."""
        if new.is_optional or self._repeats:
            return False
        new.narrowest = min(new.narrowest, value.nbytes)
        return new.held_bytes > _FULL * self._limits.kept and value.nbytes <= 2 * new.narrowest

    def _source(self, new: _Growth, user: Cut, position: int) -> Cut | None:
        assert user.index is not None
        value, wanted = user.node.inputs[position], user.index.inputs[position]
        maker = self.pending.makers[value.root]
        if self.pending.roles[maker] is Role.FIXED or value.base is not None:
            return None
        indices = self.pending.indices(maker)
        if not self._repeats:
            indices = [index for index in indices if not self._resends(maker, index)] or indices
        is_shifted = new.shifted[user] or user.index.shifts(user.node, position)
        for index in indices:
            span = index.outputs.get(maker.outputs.index(value))
            if (
                span is not None
                and span.axis == wanted.axis
                and not (is_shifted and index.is_exact)
            ):
                cut = Cut(maker, index, user.pace * wanted.scale / span.scale)
                if self._admits(new, cut):
                    return cut
        return None

    def _resends(self, node: Node, index: Index) -> bool:
        """Whether each trip would need all of something that the device cannot hold."""
        is_picked = has(node, Trait.TOUCHES_PART) and not index.carries
        whole = (x for n, x in enumerate(node.inputs) if n not in index.inputs and n >= is_picked)
        return not all(map(self._limits.can_hold, (*whole, *index.state)))

    def _whole_source(self, value: Value) -> Cut | None:
        """A loop inside the body will cut it."""
        pending, maker = self.pending, self.pending.makers[value.root]
        if not self._repeats or self._limits.can_hold(value):
            return None
        if pending.roles[maker] is not Role.DEFERRED or not pending.is_computable(value):
            return None
        most = 1.1 * value.nbytes * self._limits.cost_of_spilling(value)
        if pending.of_recomputing(value) > most or not pending.is_tileable(value):
            return None
        return Cut(maker, None, Fraction(0))

    def _push(self, cuts: list[Cut]) -> None:
        """Lets the users of the large tiles join, in the graph's order."""
        pending, failures = self.pending, 0
        todo: list[tuple[int, int, Cut]] = []
        offered, tried = set[tuple[Value, int, Fraction]](), set[Cut]()
        while True:
            for tile in itertools.chain.from_iterable(map(self._large_tiles, cuts)):
                for cut in () if tile in offered else self._users(*tile):
                    heapq.heappush(todo, (pending.positions[cut.node], next(self._ticks), cut))
                offered.add(tile)
            if not todo or failures > _MOST_FAILED_JOINS:
                return
            cut, cuts = heapq.heappop(todo)[-1], []
            is_folded = any(map(pending.is_wanted, cut.totals()))
            is_sink = is_folded or pending.roles[cut.node] is Role.SINK
            if cut in tried or cut == self.seed or (is_sink and not self._is_even(cut)):
                continue
            tried.add(cut)
            if (pulled := self._pull(cut, is_optional=True)) is None:
                failures += 1
            else:
                cuts = pulled
                self.sinks += [cut] * is_sink
                self._held_with += [self._all.held_bytes] * is_sink

    def _end_narrowly(self) -> None:
        """Leaves the last sinks to the next loop, so that this one hands on little, on the device.

        More layers in one loop would send what it takes and gives to the host, and spare no weight
        a trip.
        """
        pending, lives = self.pending, []
        for node in {cut.node for cut in self._reachable()}:
            for value in node.outputs:
                last = max(map(pending.positions.__getitem__, pending.users[value]), default=0)
                lives.append((pending.positions[node], last, self._limits.bytes_to_hold(value)))
        ends = itertools.accumulate((pending.positions[cut.node] for cut in self.sinks), max)
        handed_on = [sum(size for made, last, size in lives if made <= n < last) for n in ends]
        least = min(handed_on[len(handed_on) // 2 :])
        narrow = [n for n, size in enumerate(handed_on) if size <= _NEARLY * least]
        roomy = [n for n in narrow if self._held_with[n] + 2 * handed_on[n] <= self._limits.kept]
        del self.sinks[(roomy or narrow)[-1] + 1 :]

    def _large_tiles(self, cut: Cut) -> Iterator[tuple[Value, int, Fraction]]:
        node, index = cut.node, cut.index
        sides = (
            () if index is None else ((node.inputs, index.inputs), (node.outputs, index.outputs))
        )
        for values, spans in sides:
            for n, span in spans.items():
                if self._limits.is_large(values[n]) and values[n].home is not Home.DEVICE:
                    yield values[n], span.axis, cut.pace * span.scale

    def _users(self, value: Value, axis: int, stride: Fraction) -> Iterator[Cut]:
        # To read again what the device can hold costs too little to choose a larger value's axis.
        is_cheap = self.pending.is_ready(value) and self._limits.can_hold(value)
        is_stored = value in self.seed.node.outputs  # Then its slices can be views.
        for user in self.pending.users[value.root]:
            if is_stored and rule_of(user).on_host is not None:
                continue
            if is_cheap and any(output.size > value.size for output in user.outputs):
                continue
            if self.pending.roles[user] in (Role.DEFERRED, Role.SINK):
                for index in self.pending.indices(user):
                    for n, span in index.inputs.items():
                        if user.inputs[n] is value and span.axis == axis:
                            yield Cut(user, index, stride / span.scale)

    def _is_even(self, cut: Cut) -> bool:
        """Whether the loop's trips cover its index."""
        assert cut.index is not None
        return abs(cut.index.size / cut.pace - self._size) <= min(_MOST_UNEVEN, self._size // 4)

    def _reachable(self) -> dict[Cut, dict[int, Cut]]:
        found, todo = dict[Cut, None](), list(self.sinks)
        while todo:
            if (cut := todo.pop()) not in found:
                found[cut] = None
                todo += self._all.sources[cut].values()
        order = sorted(found, key=lambda cut: self.pending.positions[cut.node])
        return {cut: self._all.sources[cut] for cut in order}

    def _outputs(self) -> dict[Value, Cut]:
        pending, makers, members = self.pending, self._covered, {cut.node for cut in self.cuts}
        recomputed, staying, outputs = self._recomputed(members), self._staying, {}
        for node in reversed(dict.fromkeys(cut.node for cut in self.cuts)):
            for value in filter(pending.is_wanted, node.outputs):
                users = pending.users[value]
                is_needed = any(x not in members or x in staying for x in users)
                is_only_sink = self.sinks == [self.seed] and node is self.seed.node
                if is_needed or value in pending.returned or is_only_sink:
                    if value in makers and value not in recomputed:
                        outputs[value] = makers[value]
                    else:
                        staying.add(node)
        return dict(reversed(outputs.items()))

    def _recomputed(self, members: set[Node]) -> set[Value]:
        """The large values that later loops will compute again, if they need them."""
        pending, stored, recomputed = self.pending, set[Value](), set[Value]()
        exact = {
            tie.comparison.outputs[0] if tie.comparison in members else tie.source
            for tie in pending.ties
            if not members.isdisjoint(tie.path)
        }
        for value, cut in self._covered.items():
            is_deferred = (
                pending.roles[cut.node] is Role.DEFERRED and cut.node is not self.seed.node
            )
            if not is_deferred or cut.span_of(value) is None:
                continue
            later = [user for user in pending.users[value] if user not in members]
            is_stored = value in exact or (
                later and (not all(map(pending.indices, later)) or self._is_dear(value, stored))
            )
            (stored if is_stored else recomputed).add(value)
        return recomputed

    def _is_dear(self, value: Value, stored: Container[Value] = ()) -> bool:
        return self.pending.of_recomputing(value, stored) > costs.of_storing(value, self._limits)
