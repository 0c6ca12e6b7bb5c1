"""The copies that one function keeps of one host array."""

import weakref
from collections.abc import Hashable
from typing import Any, TypeAlias

import jax
import numpy as np

Path: TypeAlias = tuple[Hashable, ...]  # From the array to a piece of it.


def identity(array: Any) -> Hashable:
    """Equal for arrays that show the same memory in the same way, while both are alive."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data, array.shape, array.strides, array.dtype
    return id(array)


class Copies:
    """By the path of each piece. Only those of an array that cannot change outlast a call.

    Attributes:
      resident: the pieces that a plan keeps on the device.
      chosen: those that are on the device because calls have chosen them.
      to_send: the pieces in the form that is quickest to send: pinned, or else packed.
    """

    __slots__ = (
        "chosen",
        "dtype",
        "identity",
        "is_mapped",
        "may_pin",
        "original",
        "resident",
        "sent_once",
        "to_send",
    )

    def __init__(self) -> None:
        self.resident: dict[Path, jax.Array] = {}
        self.chosen: dict[Path, jax.Array] = {}
        self.to_send: dict[Path, Any] = {}
        self.original: weakref.ref[Any] | None = None  # Only for an array that cannot change.
        self.identity: Hashable = None
        self.dtype: Any = None  # On the device.
        self.may_pin = False
        self.sent_once: set[Path] = set()
        self.is_mapped = False

    def clear(self) -> None:
        self.resident.clear()
        self.chosen.clear()
        self.to_send.clear()

    def on_device(self, path: Path) -> jax.Array | None:
        found = self.resident.get(path)
        return self.chosen.get(path) if found is None else found

    @property
    def lasts(self) -> bool:
        return self.original is not None and self.original() is not None

    def is_sent_again(self, path: Path, *, may_be_last: bool) -> bool:
        """Counts a send. If the first `may_be_last`, as in one pass over a file, it takes two."""
        if self.may_pin and may_be_last and path not in self.sent_once:
            self.sent_once.add(path)
            return False
        return self.may_pin


Piece: TypeAlias = tuple[Copies, Path]
