"""The bytes that are in use at each step, and the steps for which each value is on the device."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from jplace._offload.ir.graph import Home, Value, device_bytes_of
from jplace._offload.ir.program import Step


@dataclasses.dataclass(eq=False)
class Stay:
    """A run of steps during which a value is on the device."""

    first: int
    last: int
    first_use: int
    last_use: int


class Timeline:
    def __init__(self, steps: list[Step], room: int) -> None:
        self.room, self._allocator = room, steps[0].allocator
        self.used = np.array([step.nbytes for step in steps], np.int64)
        self.stays: dict[Value, list[Stay]] = collections.defaultdict(list)
        self.made_at = {value: n for n, step in enumerate(steps) for value in step.outputs}
        for n, step in enumerate(steps):
            for value in (*step.inputs, *step.device_outputs):
                if value.home is not Home.DEVICE:
                    self.stays[value].append(Stay(n, n, n, n))

    def padded(self, value: Value) -> int:
        return self._allocator.padded(value.device_bytes)

    def claim(self, nbytes: int, *spans: tuple[int, int]) -> bool:
        """Takes the bytes for all of these ranges of steps, or for none."""
        ranges = [self.used[start:stop] for start, stop in spans if start < stop]
        if any(each.max() + nbytes > self.room for each in ranges):
            return False
        for each in ranges:
            each += nbytes
        return True

    def claim_throughout(self, most: int) -> int:
        """Takes as many of those bytes as every step can spare, and says how many."""
        nbytes = max(0, min(most, self.room - int(self.used.max())))
        self.used += nbytes
        return nbytes

    def keep_all(self, values: list[Value]) -> list[Value]:
        """Makes all of those resident, or none. Side by side, the allocator does not pad them."""
        used = self.used + device_bytes_of(values)
        for value in values:
            for stay in self.stays[value]:
                used[stay.first : stay.last + 1] -= self.padded(value)
        if used.max() > self.room:
            return []
        self.used = used
        self.stays.update((value, [Stay(0, len(used), 0, len(used))]) for value in values)
        return values

    def starts_earlier(self, value: Value, stay: Stay) -> bool:
        """Moves the stay's upload one step back, if there is room and its last stay is over."""
        earlier, nbytes = stay.first - 1, self.padded(value)
        is_there = any(each.first <= earlier <= each.last for each in self.stays[value])
        if is_there or self.used[earlier] + nbytes > self.room:
            return False
        self.used[earlier] += nbytes
        stay.first = earlier
        return True

    def bridge(self, longest: float) -> None:
        """Keeps values on the device between uses, the shortest gaps first."""
        gaps = [
            (value, early, late)
            for value, stays in self.stays.items()
            for early, late in itertools.pairwise(stays)
            if late.first - early.last - 1 <= longest
        ]
        # A computed value would have to travel both ways.
        gaps.sort(key=lambda gap: (gap[2].first - gap[1].last) / (1 if gap[0].is_on_host else 2))
        bridged = {
            late
            for value, early, late in gaps
            if self.claim(self.padded(value), (early.last + 1, late.first))
        }
        for stays in self.stays.values():
            merged = stays[:1]
            for stay in stays[1:]:
                if stay in bridged:
                    merged[-1].last, merged[-1].last_use = stay.last, stay.last_use
                else:
                    merged.append(stay)
            stays[:] = merged

    def loaded(self) -> Iterator[tuple[Value, Stay]]:
        """The stays that begin with a copy from the host."""
        for value, stays in self.stays.items():
            for stay in stays[value.home is Home.TEMPORARY :]:
                yield value, stay
