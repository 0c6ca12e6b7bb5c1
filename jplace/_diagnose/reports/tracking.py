"""The peak of one block of code."""

import collections
import itertools
import time
from typing import TYPE_CHECKING, cast

from jplace._backend import devices
from jplace._base.lifetime.blocks import Block, Scope, is_collection
from jplace._base.sizes import format_bytes
from jplace._diagnose.reports.plots import new_axes, unit_for
from jplace._diagnose.reports.sampler import Sampler
from jplace._memory import ledger
from jplace._memory.stats import MemoryStats
from jplace._place.current import as_place
from jplace._place.place import Place, PlaceLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_SAMPLES = 4096


class _Samples:
    """A stretch of one place's history."""

    def __init__(self) -> None:
        self.last: MemoryStats | None = None
        self.highest = 0
        self.limit: int | None = None
        self.points: list[tuple[float, int]] = []

    def add(self, now: MemoryStats) -> None:
        self._extend(now, now.in_use_bytes, now.limit_bytes, [(time.monotonic(), now.in_use_bytes)])

    def add_all(self, later: "_Samples") -> None:
        if later.last is not None:
            self._extend(later.last, later.highest, later.limit, later.points)

    def _extend(
        self, last: MemoryStats, highest: int, limit: int | None, points: list[tuple[float, int]]
    ) -> None:
        self.highest, self.last = max(self.highest, highest), last
        self.limit = self.limit if limit is None else limit
        self.points += points
        while len(self.points) > _MOST_SAMPLES:  # Halve the history, and keep its peaks.
            pairs = (self.points[n : n + 2] for n in range(0, len(self.points), 2))
            self.points = [max(pair, key=lambda point: point[1]) for pair in pairs]


class _Figure:
    """A figure computed on demand while the block is open, then shadowed by a plain attribute."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, track: "MemoryTrack | None", owner: type | None = None) -> object:
        return self if track is None else track._figures()[self._name]


class MemoryTrack:
    """What `track_memory` found. The figures are above the block's start, and final once it ends.

    Attributes:
      place: the place that was measured.
      peak_bytes: the most that was in use, less what was at the start.
      delta_bytes: what is in use at the end, less what was at the start.
      exact: whether XLA's allocator reached a new peak inside the block. If not, `peak_bytes` is
        the highest sample, and a brief spike may have been missed.
    """

    peak_bytes = cast(int, _Figure())
    delta_bytes = cast(int, _Figure())
    exact = cast(bool, _Figure())

    def __init__(self, place: Place, others: "list[MemoryTrack]") -> None:
        self.place = place
        self._began = time.monotonic()
        self._start: MemoryStats | None = None
        # Samples go only to the newest open track, so their cost does not grow with nesting.
        self._own = _Samples()
        self._open = others  # The place's open tracks, the oldest first; none once this has ended.

    def _samples(self) -> _Samples:
        newer = list(itertools.takewhile(lambda track: track is not self, reversed(self._open)))
        whole = _Samples()
        for track in (self, *reversed(newer)):
            whole.add_all(track._own)
        return whole

    def _figures(self) -> dict[str, int]:
        start, samples = self._start, self._samples()
        if start is None or (last := samples.last) is None:
            return {"peak_bytes": 0, "delta_bytes": 0, "exact": False}
        # XLA's peak cannot be reset, so it describes this block only if it rose during the block.
        exact = last.source == "allocator" and (last.peak_bytes or 0) > (start.peak_bytes or 0)
        peak = (last.peak_bytes or 0) if exact else samples.highest
        return {
            "peak_bytes": peak - start.in_use_bytes,
            "delta_bytes": last.in_use_bytes - start.in_use_bytes,
            "exact": exact,
        }

    def __repr__(self) -> str:
        return (
            f"<{ledger.describe(self.place)}: peak {format_bytes(self.peak_bytes)} "
            f"({'exact' if self.exact else 'sampled'}), change {format_bytes(self.delta_bytes)}>"
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws memory in use over time, with the peak and the limit. Needs matplotlib.

        Args:
          ax: where to draw. None is a new figure.

        Returns:
          The axes.
        """
        ax = new_axes() if ax is None else ax
        peak = self.peak_bytes + (self._start.in_use_bytes if self._start else 0)
        samples = self._samples()
        top = max(peak, samples.limit or 0, 1)
        unit, name = unit_for(top)
        seconds = [moment - self._began for moment, _ in samples.points]
        used = [nbytes / unit for _, nbytes in samples.points]
        ax.step(seconds, used, where="post", color="C0", label="in use")
        ax.fill_between(seconds, used, step="post", color="C0", alpha=0.2)
        how = "exact" if self.exact else "sampled"
        ax.axhline(peak / unit, color="C1", ls=":", label=f"peak {format_bytes(peak)} ({how})")
        if samples.limit is not None:
            label = f"limit {format_bytes(samples.limit)}"
            ax.axhline(samples.limit / unit, color="C3", ls="--", label=label)
        ax.set(title=ledger.describe(self.place), xlabel="seconds", ylabel=name)
        ax.set_ylim(0, 1.25 * top / unit)
        ax.legend(loc="upper center", ncols=3, frameon=False)
        return ax


class _Tracker:
    """The open tracks of one place. They change only under the sampler's lock."""

    def __init__(self, account: ledger.Account) -> None:
        self._sampler = Sampler(lambda: [account], self._record)
        self._open: list[MemoryTrack] = []
        self._left: collections.deque[MemoryTrack] = collections.deque()  # Still to be closed.

    def begin(self, scope: Scope, place: Place) -> MemoryTrack:
        track = MemoryTrack(place, self._open)
        scope.undo(self._leave, track)
        with self._sampler.lock:
            self._close_left()
            self._open.append(track)
            self._sampler.start(track)
        scope.before_exit = lambda error: None if is_collection(error) else self._end(track)
        return track

    def _record(self, found: list[MemoryStats]) -> None:
        self._close_left()
        if self._open:
            newest = self._open[-1]
            newest._start = newest._start or found[0]
            newest._own.add(found[0])

    def _end(self, track: MemoryTrack) -> None:
        if devices.forked():  # The sampler's thread is the parent's.
            return
        with self._sampler.lock:
            self._sampler.last_sample(track)
            self._leave(track)
            self._close_left()
        self._sampler.join_if_unused()

    def _leave(self, track: MemoryTrack) -> None:
        if track._open:
            self._left.append(track)
        self._sampler.leave(track)

    def _close_left(self) -> None:
        while self._left:
            track, tracks = self._left[0], self._open
            at = next((n for n in reversed(range(len(tracks))) if tracks[n] is track), None)
            if at is not None:
                whole = track._samples()
                if at:
                    tracks[at - 1]._own.add_all(track._own)
                track._own, track._open = whole, []
                del tracks[at]
            vars(track).update(track._figures())
            del self._left[0]


_trackers: dict[ledger.Account, _Tracker] = {}


def track_memory(place: PlaceLike | None = None) -> Block[MemoryTrack]:
    """Measures a place during a block, whichever thread uses it. Blocks may nest.

    Args:
      place: None is the current place.

    Returns:
      A context manager that gives a track, with `peak_bytes`, `delta_bytes`, `exact` and `plot()`.

    Raises:
      PlaceError: on entering, if the place is absent.

    Example:
      >>> with jplace.track_memory("cpu") as track:
      ...     kept = jplace.copy(np.ones(256, np.float32), "cpu")
      >>> track.delta_bytes
      1024
    """
    return Block(_track, place)


def _track(scope: Scope, place: PlaceLike | None) -> MemoryTrack:
    account = ledger.account_of(place := as_place(place))
    tracker = _trackers.get(account) or _trackers.setdefault(account, _Tracker(account))
    return tracker.begin(scope, place)
