"""Decides which segments XLA's autotuner gets to see.

It allocates each operation's arrays at full size. That grows XLA's pool for good, and where they
do not fit, each candidate kernel may stall for ten seconds.
"""

from typing import Any

from jplace._backend import tuning
from jplace._backend.jax.executables import Executable
from jplace._backend.tuning import CUBLAS_WORKSPACE, REDZONES
from jplace._base.lifetime.blocks import Block
from jplace._base.sizes import MIB
from jplace._diagnose.programs import tuner
from jplace._memory.room import room_on
from jplace._offload.ir.program import Step
from jplace._offload.passes import footprint
from jplace._place.place import Place
from jplace._weights.holdings import Holdings

_CACHE_FLUSH = 128 * MIB  # The tuner takes twice the L2 cache, which has 50 MiB on an H100.
# Before XLA has fused and merged operations, their arrays are only a guess at the tuner's.
_MARGIN = 8


class Tuner:
    """For one plan on a GPU. It leaves the calls that other threads make meanwhile their room."""

    def __init__(self, place: Place, holdings: Holdings, *, may_evict: bool) -> None:
        self._place, self._holdings, self._may_evict = place, holdings, may_evict
        self._cache, self._starts = holdings.cache, holdings.cache.starts
        self._most_bytes = 0  # That it has allowed the autotuner.
        self.is_on = True

    @property
    def _is_alone(self) -> bool:
        return self._cache.starts == self._starts and not self._cache.is_busy()

    def is_safe(self, step: Step, room: int) -> bool:
        """Whether the step plainly fits the plan's room, and its tuning the device's."""
        inside = step.allocator.padded(footprint.intermediate_bytes(step))
        if not self.is_on or step.nbytes + inside > room:
            return False
        found = footprint.operations(step.nodes)
        sizes = ([_MARGIN * n + REDZONES for n in (*x.operands, *x.results)] for x in found)
        return self._holds([CUBLAS_WORKSPACE + REDZONES, *max(sizes, key=sum, default=[])])

    def allocations(self, untuned: Any) -> list[int]:
        """What tuning that executable would allocate at once; nothing if it would time nothing."""
        largest = tuner.largest_operation(Executable(untuned.runtime_executable()), self._place)
        return [] if largest is None else largest.allocations

    def make_room(self, allocations: list[int]) -> bool:
        """Sending an earlier plan's residents once more costs less than untuned kernels would."""
        if not self.is_on or self._holds(allocations):
            return self.is_on
        room = tuner.room(self._place)
        lacking = _CACHE_FLUSH + sum(allocations) - (room.nbytes if room else 0)
        if not (self._may_evict and self._is_alone):
            return False
        return self._cache.evict_own_too(self._holdings, lacking) and self._holds(allocations)

    def _holds(self, allocations: list[int]) -> bool:
        room = tuner.room(self._place)
        for_calls = 0 if self._is_alone else self._cache.last_claim
        if holds := room is None or room.holds([_CACHE_FLUSH, for_calls, *allocations]):
            self._most_bytes = max(self._most_bytes, _CACHE_FLUSH + sum(allocations))
        return holds

    def compile(self, lowered: Any) -> Any | None:
        """None if the device has no room to tune it after all."""
        if not self.is_on:
            return None
        try:
            with Block(self._cache.try_reserve, self._claim()) as has_room:
                return lowered.compile() if has_room else None
        except Exception as error:
            if not tuning.ran_out_of_memory(error):
                raise
        self.is_on = False  # The estimates are too low, and each further try would stall.
        return None

    def _claim(self) -> int:
        """Calls keep to a `memory_limit`, and the autotuner can use the room beyond that."""
        own, limited = tuner.room(self._place), room_on(self._place)
        return self._most_bytes - (own.nbytes - limited.nbytes if own and limited else 0)
