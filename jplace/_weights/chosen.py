"""Keeps the pieces that calls choose at run time, such as experts, in what is left of a budget.

Routing that is skewed favours keeping the most frequent pieces, and routing that repeats itself the
most recent. So both policies run on the keys alone, and the one that has missed less decides.
"""

import heapq
import itertools
import math
from collections.abc import Callable

import jax

from jplace._weights.copies import Copies, Piece

# In capacities' worth of bytes used. Longer ones do better on steady routing, and adapt later.
_USE_HALF_LIFE, _MISS_HALF_LIFE = 8, 8


class _Policy:
    """The pieces that a cache would hold, if it evicted the one with the lowest score."""

    def __init__(self, *, counts_uses: bool) -> None:
        self.kept: dict[Piece, int] = {}
        self.missed = 0.0  # Bytes, which fade.
        self._counts_uses, self._nbytes = counts_uses, 0
        self._scores: dict[Piece, float] = {}  # The log2 of its uses, later ones weighing more.
        self._heap: list[tuple[float, int, Piece]] = []  # A score there may be out of date.
        self._ticks = itertools.count()

    def use(self, piece: Piece, nbytes: int, now: float, capacity: int) -> None:
        before = self._scores.get(piece, -math.inf) if self._counts_uses else math.inf
        self._scores[piece] = now + math.log2(1 + 2 ** (before - now)) if before < math.inf else now
        if piece in self.kept:
            return
        self.missed += nbytes
        while self._nbytes + nbytes > capacity:
            # By its score before this use, so that a scan of more than fits displaces nothing.
            if not self._heap or self._lowest() >= before:
                return
            self._nbytes -= self.kept.pop(heapq.heappop(self._heap)[-1])
        self.kept[piece] = nbytes
        self._nbytes += nbytes
        heapq.heappush(self._heap, (self._scores[piece], next(self._ticks), piece))

    def _lowest(self) -> float:
        while (score := self._scores[(first := self._heap[0])[-1]]) > first[0]:
            heapq.heapreplace(self._heap, (score, *first[1:]))
        return score

    def keep_only(self, is_wanted: Callable[[Piece], bool], capacity: int) -> None:
        self._scores = {x: score for x, score in self._scores.items() if is_wanted(x)}
        ranked = sorted(self.kept.keys() & self._scores.keys(), key=self._scores.__getitem__)
        sizes = itertools.accumulate(self.kept[piece] for piece in reversed(ranked))
        ranked = ranked[sum(total > capacity for total in sizes) :]
        self._heap = [(self._scores[piece], next(self._ticks), piece) for piece in ranked]
        self.kept = {piece: self.kept[piece] for piece in ranked}
        self._nbytes = sum(self.kept.values())


class ChosenPieces:
    """`nbytes` never passes the capacity. After an interrupt, `resize` makes it right again."""

    def __init__(self) -> None:
        self.nbytes = self._capacity = 0
        self.kept: dict[Piece, int] = {}  # The least recently used first.
        self._awaited: dict[Piece, int] = {}  # The uses that are known to follow in this call.
        self._arrays: set[Copies] = set()
        self._policies = _Policy(counts_uses=True), _Policy(counts_uses=False)
        self._now = 0.0

    def use(self, piece: Piece, nbytes: int) -> jax.Array | None:
        """Its copy, if that is kept."""
        copies, path = piece
        if nbytes > self._capacity:
            return None
        self._arrays.add(copies)
        self._now += nbytes / self._capacity / _USE_HALF_LIFE
        for policy in self._policies:
            policy.missed *= 2 ** (-nbytes / self._capacity / _MISS_HALF_LIFE)
            policy.use(piece, nbytes, self._now, self._capacity)
        if piece in self.kept:
            self.kept[piece] = self.kept.pop(piece)
            if (left := self._awaited.pop(piece, 0) - 1) > 0:
                self._awaited[piece] = left
        return copies.chosen.get(path)

    def offer(self, piece: Piece, copy: jax.Array, nbytes: int, later_uses: int) -> None:
        """For a piece that `use` has not found."""
        if nbytes > self._capacity:
            return
        self._drop(piece)
        wanted = min(self._policies, key=lambda policy: policy.missed).kept
        while self.nbytes + nbytes > self._capacity:
            if not (later_uses or piece in wanted):
                return
            idle = (x for x in self.kept if x not in self._awaited)
            if (oldest := next(idle, None)) is None:
                return
            self._drop(
                next((x for x in itertools.chain([oldest], idle) if x not in wanted), oldest)
            )
        self.kept[piece] = nbytes
        self.nbytes += nbytes
        piece[0].chosen[piece[1]] = copy
        if later_uses:
            self._awaited[piece] = later_uses

    def _drop(self, piece: Piece) -> None:
        piece[0].chosen.pop(piece[1], None)
        self.nbytes -= self.kept.pop(piece, 0)

    def end_call(self) -> None:
        self._awaited.clear()
        if not all(copies.lasts for copies in self._arrays):
            self.resize(self._capacity)

    def resize(self, capacity: int) -> None:
        """Also forgets the pieces that have been evicted, and the arrays that are gone."""
        self._capacity = capacity
        self._awaited.clear()
        for policy in self._policies:
            policy.keep_only(lambda piece: piece[0].lasts, capacity)
        for copies, path in [x for x in self.kept if not (x[0].lasts and x[1] in x[0].chosen)]:
            self._drop((copies, path))
        self._arrays = {copies for copies in self._arrays if copies.lasts}
        self.nbytes = sum(self.kept.values())
        wanted = min(self._policies, key=lambda policy: policy.missed).kept
        for piece in sorted(self.kept, key=wanted.__contains__):
            if self.nbytes > capacity:
                self._drop(piece)
