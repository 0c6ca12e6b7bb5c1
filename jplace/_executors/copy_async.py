"""`copy_async`: a copy on a device's copy stream."""

import functools
from concurrent.futures import Future
from typing import Any

from jplace._backend import devices
from jplace._backend.jax import thread_state
from jplace._base.errors import ArgumentError
from jplace._executors.pool import DeviceContextPool
from jplace._executors.stream import Stream
from jplace._place.current import executing_place
from jplace._transfer.destination import Destination
from jplace._transfer.preferred import PreferredMemory
from jplace._transfer.sending import send
from jplace._transfer.sources import check_tree
from jplace._transfer.targets import (
    Target,
    TargetLike,
    as_target,
    choices_for,
    distinct,
    may_be_cuda,
)


def copy_async(
    tree: Any, target: TargetLike = None, *, stream: Stream | None = None
) -> Future[Any]:
    """`copy` in the background.

    NumPy and torch buffers may be overwritten at once; a JAX leaf must not be donated before the
    future ends.

    Args:
      tree, target: as for `put`.
      stream: where to queue it. None is the copy stream of the first target's device.

    Returns:
      A `concurrent.futures.Future` of the copy. A lack of memory is raised through it.

    Raises:
      PlaceError, TransferError: for a bad place or leaf.

    Example:
      >>> future = jplace.copy_async(np.ones(2), "gpu:0")
      >>> print(jplace.place_of(future.result()))
      gpu:0
    """
    devices.refuse_forked()
    if not isinstance(stream, Stream | None):
        raise ArgumentError(f"stream={stream!r} is no Stream. Pass a context's .copy_stream.")
    resolved = as_target(target)
    checked = check_tree(tree)
    choices = choices_for(checked, resolved)
    private = checked.snapshot(pin=may_be_cuda(choices))
    work = functools.partial(send, private, choices, force_copy=True, wait=True)
    first = next(iter(distinct(choices)), resolved)
    return (stream or _copy_stream(first))._run_later(work, thread_state.capture())


def _copy_stream(target: Target) -> Stream:
    if isinstance(target, PreferredMemory):
        place = executing_place(target.resolve())
    else:
        place = executing_place(target.devices[0] if isinstance(target, Destination) else None)
    pool = DeviceContextPool.instance()
    if pool._serves(place):
        return pool.get(place).copy_stream
    return Stream(place, name="copy")  # The pool lacks this place. The stream ends with the copy.
