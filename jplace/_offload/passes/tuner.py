"""Decides which segments XLA's autotuner gets to see.

It allocates each operation's arrays at full size. That grows XLA's pool for good, and where they
do not fit, each candidate kernel may stall for ten seconds.
"""

from collections.abc import Callable
from typing import Any

from jplace._backend import tuning
from jplace._backend.jax.executables import Executable
from jplace._backend.tuning import CUBLAS_WORKSPACE, REDZONES
from jplace._base.sizes import MIB
from jplace._diagnose.programs import tuner
from jplace._offload.ir.program import Step
from jplace._offload.passes import footprint
from jplace._place.place import Place

_CACHE_FLUSH = 128 * MIB  # The tuner takes twice the L2 cache, which has 50 MiB on an H100.
# Before XLA has fused and merged operations, their arrays are only a guess at the tuner's.
_MARGIN = 8


class Tuner:
    """For one plan on a GPU.

    Args:
      evict: frees at least that many bytes of the device if it can, and says whether it has.
    """

    def __init__(self, place: Place, evict: Callable[[int], bool]) -> None:
        self._place, self._evict = place, evict
        self.is_on = True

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
        return self._evict(lacking) and self._holds(allocations)

    def _holds(self, allocations: list[int]) -> bool:
        room = tuner.room(self._place)
        return room is None or room.holds([_CACHE_FLUSH, *allocations])

    def compile(self, lowered: Any) -> Any | None:
        """None if the device has no room to tune it after all."""
        if self.is_on:
            try:
                return lowered.compile()
            except Exception as error:
                if not tuning.ran_out_of_memory(error):
                    raise
            self.is_on = False  # The estimates are too low, and each further try would stall.
        return None
