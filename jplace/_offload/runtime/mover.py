"""All copies of a run, each as a transfer plan."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import jax

from jplace._backend import devices
from jplace._backend.fence import Fence, order_copies_first
from jplace._backend.jax.arrays import is_key, raw
from jplace._backend.jax.copies import is_narrow
from jplace._base.errors import OutOfMemoryError
from jplace._memory import pinned
from jplace._offload.ir.graph import Pack, Value, stored_type
from jplace._offload.runtime.host_arrays import HostArray, read_on_host, tree_of
from jplace._place.place import GPUPinnedPlace, Place
from jplace._transfer import staging
from jplace._transfer.destination import place_destination
from jplace._transfer.plan import execute, plan_transfer
from jplace._transfer.routes import resending
from jplace._transfer.sources import Owner, Source, of_array
from jplace._weights.holdings import Holdings


@dataclasses.dataclass
class Meter:
    """What one function has copied to and from one device, and taken of it."""

    to_device_bytes: int = 0
    to_host_bytes: int = 0
    in_use_bytes: int = 0  # Of the running call, but for the pieces that it has chosen.
    peak_bytes: int = 0


class Mover:
    def __init__(self, place: Place, holdings: Holdings) -> None:
        self.device, self.holdings, self.meter = place.device, holdings, Meter()
        self._to = place_destination(place)
        self._has_bus = self._to.is_accelerator
        has_pinned = self._to.is_cuda and devices.has_pinned_memory(self.device)
        self._pinned = place_destination(GPUPinnedPlace(place.device_id)) if has_pinned else None
        self._views: list[weakref.ref[Any]] = []  # Of pinned arrays, which this call has sent.
        self._has_queued = False
        self.may_pin_weights = True  # Until one is refused.

    def upload(
        self, arrays: Sequence[tuple[Value, HostArray]], *, pins: bool = True
    ) -> list[jax.Array]:
        """Returns once the copies are queued. The arrays must not change until those finish."""
        if not arrays:
            return []
        if pins:
            self._prepare([(value, x) for value, x in arrays if self._is_worth_preparing(x)])
        self.meter.to_device_bytes += sum(value.nbytes for value, _ in arrays)
        self._has_queued = True
        tree = tree_of([_source(n, *pair) for n, pair in enumerate(arrays)])
        if self._pinned is not None:
            self._views += resending.watch_views(tree := resending.through_views(tree, self._to))
        return execute(plan_transfer(tree, self._to, force_copy=True))

    def release_views(self) -> None:
        """For the end of a call, whose copies have all ended."""
        resending.wait_for_release(self._views)

    def _is_worth_preparing(self, array: HostArray) -> bool:
        """Whether it is sent again and again, and a pinned or packed copy would speed that."""
        is_packed = bool(array.path) and isinstance(array.path[-1], Pack)
        if not (is_packed or (self._pinned and self.may_pin_weights)) or array.is_pinned:
            return False
        if self.holdings.to_send(array.piece) is not None:
            return False
        may_be_last = array.copies.is_mapped or array.repeats is not None
        return array.copies.is_sent_again(array.path, may_be_last=may_be_last)

    def _prepare(self, arrays: list[tuple[Value, HostArray]]) -> None:
        # XLA would leak an event for each send of a pinned array that it has packed itself.
        arrays = [(x, y) for x, y in arrays if is_key(x.dtype) or not is_narrow(x.dtype)]
        if not arrays:
            return
        if not pinned.host_can_spare(sum(value.nbytes for value, _ in arrays)):
            self.may_pin_weights = False
            return
        sources = [_source(n, *pair) for n, pair in enumerate(arrays)]
        made = self._try_pinned(sources) if self._pinned and self.may_pin_weights else None
        self.may_pin_weights = made is not None
        for n, (_, array) in enumerate(arrays):
            if made is not None:
                array.copies.to_send[array.path] = made[n]
            elif array.path and isinstance(array.path[-1], Pack):
                array.copies.to_send[array.path] = sources[n].data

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
        self.meter.to_host_bytes += array.nbytes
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


def _source(position: int, value: Value, array: HostArray) -> Source:
    if isinstance(copy := array.copies.to_send.get(array.path), jax.Array):
        return of_array(position, copy)
    if array.is_pinned:
        return of_array(position, raw(array.data))
    # The call outlasts the copy, so even the caller's own buffer can be read late.
    data = array.numpy() if copy is None else copy
    return Source(position, data, stored_type((), value.dtype)[1], False, Owner.STORE)
