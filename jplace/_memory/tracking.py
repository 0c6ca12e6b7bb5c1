"""The peak of one block of code."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jplace._memory import ledger
from jplace._memory.plots import new_axes, unit_for
from jplace._memory.sampler import Sampler
from jplace._memory.stats import MemoryStats
from jplace._place.current import as_place
from jplace._place.place import Place, PlaceLike
from jplace._sizes import format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_SAMPLES = 4096


class MemoryTrack:
    """What `track_memory` found. The figures are above the block's start, and final once it ends.

    `exact` is true only where XLA's allocator reached a new peak inside the block. Otherwise
    `peak_bytes` is the highest sample, and a brief spike may have been missed.
    """

    def __init__(self, place: Place) -> None:
        self.place = place
        self.peak_bytes = 0
        self.delta_bytes = 0
        self.exact = False
        self._began = time.monotonic()
        self._start: MemoryStats | None = None
        self._limit: int | None = None
        self._samples: list[tuple[float, int]] = []

    def _record(self, found: list[MemoryStats]) -> None:
        (now,) = found
        start = self._start = self._start or now
        self._limit = self._limit if now.limit_bytes is None else now.limit_bytes
        self.delta_bytes = now.in_use_bytes - start.in_use_bytes
        self.peak_bytes = max(self.peak_bytes, self.delta_bytes)
        # XLA's peak cannot be reset, so it speaks of this block only once it has risen.
        if now.source == "allocator" and (peak := now.peak_bytes or 0) > (start.peak_bytes or 0):
            self.peak_bytes, self.exact = peak - start.in_use_bytes, True
        if len(self._samples) >= _MOST_SAMPLES:  # Halve the history, and keep its peaks.
            pairs = zip(self._samples[::2], self._samples[1::2], strict=False)
            self._samples = [max(pair, key=lambda sample: sample[1]) for pair in pairs]
        self._samples.append((time.monotonic() - self._began, now.in_use_bytes))

    def __repr__(self) -> str:
        return (
            f"<{ledger.describe(self.place)}: peak {format_bytes(self.peak_bytes)} "
            f"({'exact' if self.exact else 'sampled'}), change {format_bytes(self.delta_bytes)}>"
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws memory in use over time, with the peak and the limit, and returns the axes."""
        ax = new_axes() if ax is None else ax
        peak = self.peak_bytes + (self._start.in_use_bytes if self._start else 0)
        top = max(peak, self._limit or 0, 1)
        unit, name = unit_for(top)
        seconds = [moment for moment, _ in self._samples]
        used = [nbytes / unit for _, nbytes in self._samples]
        ax.step(seconds, used, where="post", color="C0", label="in use")
        ax.fill_between(seconds, used, step="post", color="C0", alpha=0.2)
        how = "exact" if self.exact else "sampled"
        ax.axhline(peak / unit, color="C1", ls=":", label=f"peak {format_bytes(peak)} ({how})")
        if self._limit is not None:
            label = f"limit {format_bytes(self._limit)}"
            ax.axhline(self._limit / unit, color="C3", ls="--", label=label)
        ax.set(title=ledger.describe(self.place), xlabel="seconds", ylabel=name)
        ax.set_ylim(0, 1.25 * top / unit)
        ax.legend(loc="upper center", ncols=3, frameon=False)
        return ax


@contextlib.contextmanager
def track_memory(place: PlaceLike | None = None) -> Iterator[MemoryTrack]:
    """Measures a place during a block, whichever thread uses it. Blocks may nest."""
    track = MemoryTrack(as_place(place))
    sampler = Sampler(lambda: [ledger.account_of(track.place)], track._record)
    sampler.start()
    try:
        yield track
    finally:
        sampler.stop()
