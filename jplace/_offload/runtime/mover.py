"""All copies of a run, each as a transfer plan, and the weights that stay on the device."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jplace._backend import devices
from jplace._backend.fence import Fence, order_copies_first
from jplace._backend.jax.arrays import raw
from jplace._base.errors import OutOfMemoryError
from jplace._memory import pinned
from jplace._offload.ir.graph import Value, stored_type
from jplace._offload.runtime.host_arrays import Copies, HostArray, Path, read_on_host, tree_of
from jplace._place.place import GPUPinnedPlace, Place
from jplace._transfer import staging
from jplace._transfer.destination import place_destination
from jplace._transfer.plan import execute, plan_transfer
from jplace._transfer.routes import resending
from jplace._transfer.sources import Owner, Source, of_array


class Mover:
    def __init__(self, place: Place) -> None:
        self.device = place.device
        self._to = place_destination(place)
        self._has_bus = self._to.is_accelerator
        has_pinned = self._to.is_cuda and devices.has_pinned_memory(self.device)
        self._pinned = place_destination(GPUPinnedPlace(place.device_id)) if has_pinned else None
        self._residents: dict[Value, tuple[Copies, Path]] = {}
        self._views: list[weakref.ref[Any]] = []  # Of pinned arrays, which this call has sent.
        self._has_queued = False
        self.may_pin_weights = True  # Until one is refused.

    def upload(
        self, arrays: Sequence[tuple[Value, HostArray]], *, pins: bool = True
    ) -> list[jax.Array]:
        """Returns once the copies are queued. The arrays must not change until those finish."""
        if not arrays:
            return []
        if self._pinned is not None:
            self._pin([(v, x) for v, x in arrays if x.copies.expires(x.path)])
            if pins and self.may_pin_weights:
                self._pin([(v, x) for v, x in arrays if x.copies.is_worth_pinning(x.path)])
        self._has_queued = True
        tree = tree_of([_source(n, *pair) for n, pair in enumerate(arrays)])
        if self._pinned is not None:
            self._views += resending.watch_views(tree := resending.through_views(tree, self._to))
        return execute(plan_transfer(tree, self._to, force_copy=True))

    def release_views(self) -> None:
        """For the end of a call, whose copies have all ended."""
        resending.wait_for_release(self._views)

    def _pin(self, arrays: list[tuple[Value, HostArray]]) -> None:
        """Makes pinned copies, which pay off for weights that are sent in every call."""
        new = [(v, x) for v, x in arrays if x.path not in x.copies.pinned and not x.is_pinned]
        if new:
            sources = [_source(n, *pair) for n, pair in enumerate(new)]
            is_spared = pinned.host_can_spare(sum(source.nbytes for source in sources))
            made = self._try_pinned(sources) if is_spared else None
            self.may_pin_weights = made is not None
            for (_, array), copy in zip(new, made or (), strict=False):
                array.copies.pinned[array.path] = copy

    def _try_pinned(self, sources: list[Source]) -> list[jax.Array] | None:
        assert self._pinned is not None
        try:
            plan = plan_transfer(tree_of(sources), self._pinned, force_copy=True)
            return execute(plan, has_fallback=True)
        except OutOfMemoryError:
            return None

    def start_download(self, arrays: list[jax.Array]) -> list[jax.Array]:
        """Copies in pinned memory, queued behind the last kernel; or else the arrays themselves."""
        if self._pinned is None or not arrays:
            return arrays
        self._has_queued = True
        return self._try_pinned([of_array(*each) for each in enumerate(arrays)]) or arrays

    def finish_download(self, array: Any, *, is_kept: bool) -> HostArray:
        """Unless it `is_kept`, the result may share the memory of a device in host memory."""
        if array.sharding.memory_kind == devices.PINNED_MEMORY:
            return HostArray(array.block_until_ready())
        (data,) = read_on_host([array])
        if is_kept and not self._has_bus:
            (data,) = staging.snapshot([(data, data.dtype)])
        return HostArray(data)

    def before_kernel(self) -> None:
        if self._has_queued and self._has_bus:
            order_copies_first(self.device)
        self._has_queued = False

    def wait_for_kernels(self) -> None:
        Fence.after_programs(self.device).wait()

    def resident(self, value: Value, array: HostArray) -> jax.Array | None:
        """The copy that an earlier run has left for `value`, if that was of the same array."""
        slot = array.copies, array.path
        if self._residents.get(value) != slot:
            self.release([value])
            self._residents[value] = slot
        return array.copies.on_device.get(array.path)

    def unchanged(
        self, inputs: Iterable[tuple[int, Value]], arrays: Sequence[Any]
    ) -> dict[Value, jax.Array]:
        """The resident copies of those numbered inputs that are the same arrays as last time."""
        found = {}
        for n, value in inputs:
            if (slot := self._residents.get(value)) is not None:
                original, copy = slot[0].original, slot[0].on_device.get(())
                if copy is not None and original is not None and original() is arrays[n]:
                    found[value] = copy
        return found

    def release(self, values: Iterable[Value]) -> None:
        for value in values:
            if (slot := self._residents.get(value)) is not None:
                slot[0].on_device.pop(slot[1], None)
                del self._residents[value]

    def keep_only(self, wanted: Iterable[tuple[Value, HostArray]]) -> None:
        """For a change of plan. Copies that both plans want stay."""
        slots = {value: (array.copies, array.path) for value, array in wanted}
        for copies, path in set(self._residents.values()) - set(slots.values()):
            copies.on_device.pop(path, None)
        self._residents = slots

    def resident_bytes(self) -> int:
        slots = self._residents.items()
        return sum(
            value.device_bytes for value, (copies, path) in slots if path in copies.on_device
        )

    def release_changeable(self) -> None:
        self.release([v for v, (copies, _) in self._residents.items() if copies.original is None])


def _source(position: int, value: Value, array: HostArray) -> Source:
    if (copy := array.copies.pinned.get(array.path)) is not None:
        return of_array(position, copy)
    if array.is_pinned:
        return of_array(position, raw(array.data))
    # The call outlasts the copy, so even the caller's own buffer can be read late.
    return Source(position, array.numpy(), stored_type((), value.dtype)[1], False, Owner.STORE)
