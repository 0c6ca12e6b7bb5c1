"""`PreferredMemory`: a preferred place, with fallbacks."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, Self, TypeVar

from jplace._base.errors import FallbackWarning, OutOfMemoryError, PlaceError, warn
from jplace._base.sizes import Size, parse_size
from jplace._memory import ledger, reservations
from jplace._place.current import current_place
from jplace._place.place import CPUPlace, GPUPinnedPlace, GPUPlace, Place, check_device_id
from jplace._place.spelling import AllocationType

_T = TypeVar("_T")


class MemoryType(enum.Enum):
    """What a `PreferredMemory` asks for.

    Attributes:
      GPU: that GPU, else its pinned memory, else the CPU.
      CPU: that CPU device, else the first.
      PINNED: that GPU's pinned memory, else the CPU.
      DEFAULT: JAX arrays stay where they are, and the rest go to the current mesh or place.
    """

    GPU = 0
    CPU = 1
    PINNED = 2
    DEFAULT = 3


_FROM_PLACE = {
    AllocationType.GPU: MemoryType.GPU,
    AllocationType.CPU: MemoryType.CPU,
    AllocationType.GPUPINNED: MemoryType.PINNED,
}


@dataclasses.dataclass(frozen=True)
class PreferredMemory:
    """A target that falls back, with a `FallbackWarning`, where a place would raise.

    A step is skipped when it is absent, over its limit or out of memory, and a tree goes whole to
    one place.

    Attributes:
      memory_type: a `MemoryType`, or its name. `GPU` tries that GPU, its pinned memory, then the
        CPU. `PINNED` tries the last two. `DEFAULT` leaves JAX arrays where they are, and sends the
        rest to the current mesh or place.
      device_id: which GPU or CPU device.

    Raises:
      PlaceError: if either is invalid.

    Example:
      >>> wish = jplace.PreferredMemory(jplace.MemoryType.GPU, 0)
      >>> jplace.place_of(jplace.put(np.ones(4), wish))
      Place(gpu:0)
    """

    memory_type: MemoryType = MemoryType.DEFAULT
    device_id: int = 0

    def __post_init__(self) -> None:
        given: object = self.memory_type
        kind = (
            MemoryType.__members__.get(given.strip().upper()) if isinstance(given, str) else given
        )
        if not isinstance(kind, MemoryType):
            raise PlaceError(
                f"memory_type={given!r} is not a MemoryType. Choose GPU, CPU, PINNED or DEFAULT, "
                "or use PreferredMemory.parse('gpu:1')."
            )
        object.__setattr__(self, "memory_type", kind)
        object.__setattr__(self, "device_id", check_device_id(self.device_id))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads a wish from text, such as a flag's value. It does not start JAX.

        Args:
          text: "default", or a GPU, pinned or CPU place in any spelling that `Place` takes.

        Returns:
          The wish for that memory.

        Raises:
          PlaceError: for any other text.
        """
        if isinstance(text, str) and text.strip().lower() == "default":
            return cls()
        try:
            place = Place(text)
            return cls(_FROM_PLACE[place.type], place.device_id)
        except (PlaceError, KeyError):
            raise PlaceError(
                f"{text!r} is not a preferred memory. Choose gpu:N, pinned:N, cpu or default."
            ) from None

    def __str__(self) -> str:
        return "default" if self.memory_type is MemoryType.DEFAULT else str(self._steps()[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return PreferredMemory, (self.memory_type.name, self.device_id)  # The stored form.

    def resolve(self, nbytes: Size = 0) -> Place:
        """Says where data would go now. It allocates nothing, and does not warn.

        Args:
          nbytes: the data's size, in bytes or as in "1GiB".

        Returns:
          The first place that is present and has room.

        Raises:
          OutOfMemoryError: if a limit refuses even the last place.
          SettingsError: if `nbytes` is no size.
        """
        size = parse_size(nbytes, "nbytes", allow_zero=True)

        def attempt(place: Place, last: bool) -> Place:
            reservations.require_room(ledger.account_of(place), size)
            return place

        return first_that_works(self, attempt, warns=False)

    def _steps(self) -> list[Place]:
        if self.memory_type is MemoryType.DEFAULT:
            return [current_place()]
        if self.memory_type is MemoryType.CPU:
            return [CPUPlace(self.device_id), *([CPUPlace()] if self.device_id else [])]
        gpu = [GPUPlace(self.device_id)] if self.memory_type is MemoryType.GPU else []
        return [*gpu, GPUPinnedPlace(self.device_id), CPUPlace()]


def first_that_works(
    wish: PreferredMemory, attempt: Callable[[Place, bool], _T], *, warns: bool = True
) -> _T:
    """Calls `attempt(place, is_last)` for each step until one is present and has room."""
    steps = wish._steps()
    reasons: list[str] = []
    for place in steps:
        last = place is steps[-1]
        if reasons and not last and not place.is_available():
            continue  # An absent GPU has no pinned memory either; saying so twice helps nobody.
        try:
            result = attempt(place, last)
        except (PlaceError, OutOfMemoryError) as error:
            if last:
                error.args = (" ".join([*reasons, str(error)]),)
                raise
            reasons.append(str(error))
            continue
        if reasons and warns:
            text = f"Preferred {wish}, but used {ledger.describe(place)}. {' '.join(reasons)}"
            warn(text, FallbackWarning)
        return result
    raise AssertionError("The last step returns or raises.")
