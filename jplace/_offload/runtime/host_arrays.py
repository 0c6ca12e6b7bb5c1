"""Host arrays during a call."""

import copy
from typing import Any, TypeAlias

import jax
import numpy as np

from jplace._backend import devices
from jplace._backend.jax.arrays import raw
from jplace._offload.ir import boxes
from jplace._offload.ir.graph import Pack, Slice, ViewStep
from jplace._transfer.destination import NUMPY
from jplace._transfer.plan import execute, plan_transfer
from jplace._transfer.routes import downloads
from jplace._transfer.routes.by_driver import packed
from jplace._transfer.sources import Source, SourceTree, of_array
from jplace._weights.copies import Copies, Piece


class HostArray:
    """A NumPy array, a JAX array that is not on the place, or a view of one of these.

    Attributes:
      is_argument: whether it is the caller's and not donated, so that nothing overwrites it.
      repeats: if the call has chosen it at run time, how many more times it has chosen the same.
    """

    __slots__ = ("_parent", "_views", "copies", "data", "is_argument", "path", "repeats")

    def __init__(self, data: Any, copies: Copies | None = None, is_argument: bool = False) -> None:
        self.data = data  # For a view, None until it is needed.
        self.copies, self.is_argument = copies or Copies(), is_argument
        self.path: tuple[ViewStep, ...] = ()
        self.repeats: int | None = None
        self._parent: HostArray | None = None
        self._views: dict[ViewStep | None, np.ndarray] = {}

    def view(self, path: tuple[ViewStep, ...]) -> "HostArray":
        found = self
        for step in path:
            parent, found = found, HostArray(None, self.copies, self.is_argument)
            found.path, found._parent, found.repeats = (*parent.path, step), parent, self.repeats
        return found

    def chosen(self, repeats: int = 0) -> "HostArray":
        """The same, as a piece that may stay on the device because calls choose it."""
        found = copy.copy(self)
        found.repeats = repeats if self.is_argument else None
        return found

    @property
    def piece(self) -> Piece:
        return self.copies, self.path

    @property
    def is_pinned(self) -> bool:
        data = self.data if self._parent is None else None
        return isinstance(data, jax.Array) and data.sharding.memory_kind == devices.PINNED_MEMORY

    def numpy(self) -> np.ndarray:
        if self._parent is None:
            if isinstance(self.data, np.ndarray):
                return self.data
            if None not in self._views:
                self._views[None] = read_on_host([self.data])[0]
            return self._views[None]
        step, known = self.path[-1], self._parent._views
        if step not in known:  # Kept: a reshape may have to copy.
            array = self._parent.numpy()
            if isinstance(step, Slice):
                return np.asarray(array[boxes.index(step.box)])
            if isinstance(step, Pack):
                return packed(np.ravel(array))
            extra = _trailing_axes(array, step.shape)
            known[step] = array.reshape((*step.shape, *extra))
        return known[step]


Array: TypeAlias = jax.Array | HostArray  # A JAX array here is on the place.


def _trailing_axes(array: np.ndarray, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axis of a key's raw data, if there is one."""
    return () if array.size == np.prod(shape, dtype=np.int64) else array.shape[-1:]


def tree_of(sources: list[Source]) -> SourceTree:
    datas = [source.data for source in sources]
    return SourceTree(jax.tree.structure([0] * len(datas)), datas, sources)


def read_on_host(arrays: list[Any]) -> list[np.ndarray]:
    """JAX arrays as NumPy arrays. Unlike `to_numpy`, it gives views of pinned arrays."""
    arrays = list(map(raw, arrays))
    if all(map(_is_in_one_pinned_buffer, arrays)):
        return downloads.views_of_pinned(arrays)
    return execute(plan_transfer(tree_of([of_array(*each) for each in enumerate(arrays)]), NUMPY))


def _is_in_one_pinned_buffer(array: Any) -> bool:
    device, *others = array.sharding.device_set
    is_pinned = array.sharding.memory_kind == devices.PINNED_MEMORY
    return is_pinned and not others and devices.has_pinned_memory(device)
