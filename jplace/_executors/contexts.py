"""One executor for each device."""

import concurrent.futures
import itertools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ClassVar, TypeVar

from jplace._backend import devices
from jplace._base.errors import EngineError, PlaceError
from jplace._base.lifetime.blocks import is_collection
from jplace._executors.lanes import Lane
from jplace._executors.stream import Stream, refuse_waiting_on
from jplace._place.current import executing_place
from jplace._place.place import Place, PlaceLike
from jplace._place.spelling import AllocationType

_T = TypeVar("_T")


class DeviceContext(concurrent.futures.Executor):
    """A device's executor: runs functions there in the background, one at a time and in order.

    `DeviceContextPool.get` gives the shared one. Make your own for `DeviceContextPool.override`.

    Args:
      place: its device. None is the current place, and a pinned place means its GPU.

    Attributes:
      place, device: where it runs.
      compute_stream, copy_stream: the streams of `submit` and of `copy_async`.

    Raises:
      PlaceError: if the place is absent.

    Example:
      >>> with jplace.DeviceContext("gpu:0") as context:
      ...     print(context.submit(jnp.sum, np.ones(8)).result())
      8.0
    """

    _type: ClassVar[AllocationType | None] = None

    def __init__(self, place: PlaceLike | None = None) -> None:
        if place is None and self._type not in (None, AllocationType.CUSTOM):
            place = Place(self._type)
        self.place = executing_place(place)
        if self._type not in (None, self.place.type):
            raise PlaceError(
                f"{type(self).__name__} cannot run on {self.place}. "
                f"Use {CONTEXT_TYPES.get(self.place.type, DeviceContext).__name__}."
            )
        self.device = self.place.device
        self.compute_stream = Stream(self.place, name="compute")
        self.copy_stream = Stream(self.place, name="copy")
        # Weak references, so that a dropped stream ends its thread. Its lane may still have work.
        self._streams: dict[Lane, Callable[[], Stream | None]] = {
            stream._lane: weakref.ref(stream) for stream in (self.compute_stream, self.copy_stream)
        }
        self._prune_at = 0
        self._numbers = itertools.count(1)
        self._closed = False
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.place} ({devices.model_name(self.device)})>"

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        """`Stream.submit` on the compute stream: array arguments are put on the place.

        Args:
          fn: the function to run.
          *args, **kwargs: its arguments.

        Returns:
          A `concurrent.futures.Future` of its result, or of its error.

        Raises:
          TransferError: for an array that could not arrive intact.
          EngineError: if `fn` is not callable, or after `shutdown`.
        """
        return self.compute_stream.submit(fn, *args, **kwargs)

    def new_stream(self) -> Stream:
        """Makes one more stream on this device.

        Returns:
          A `Stream`, which lasts until it is dropped, or it or the context is shut down.

        Raises:
          EngineError: after `shutdown`.
        """
        stream = Stream(self.place, name=f"stream {next(self._numbers)}")
        with self._lock:
            if self._closed:
                raise EngineError(f"{self!r} has been shut down. Get a new one from the pool.")
            if len(self._streams) >= self._prune_at:  # Prune each time that the count has doubled.
                self._streams = {
                    lane: reference
                    for lane, reference in self._streams.items()
                    if not ((lane.stopped or reference() is None) and lane.join(0))
                }
                self._prune_at = 2 * len(self._streams)
            self._streams[stream._lane] = weakref.ref(stream)
        return stream

    def wait(self) -> None:
        """Blocks until the work submitted so far to any of its streams has ended.

        Raises:
          EngineError: from one of its own jobs, which would wait for itself.
        """
        streams = self._streams.copy()
        for lane in streams:
            refuse_waiting_on(lane)
        for lane, reference in streams.items():
            lane.join() if (stream := reference()) is None else stream.synchronize()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Shuts down every stream. A pool builds a new context on the next `get`.

        Args:
          wait: block until the queued work has ended.
          cancel_futures: cancel what has not started.

        Raises:
          EngineError: if one of its own jobs would wait for it.
        """
        with self._lock:
            self._closed = True
        for lane, reference in self._streams.items():
            if (stream := reference()) is None:
                lane.stop(cancel=cancel_futures)
            else:
                stream.shutdown(wait=False, cancel_futures=cancel_futures)
        if wait:
            self.wait()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.shutdown(wait=not is_collection(error))


class CPUContext(DeviceContext):
    """The `DeviceContext` of a CPU device.

    Args:
      place: its device. None is the first.

    Raises:
      PlaceError: if the place is absent, or of another type.
    """

    _type = AllocationType.CPU


class GPUContext(DeviceContext):
    """The `DeviceContext` of a GPU and of its pinned memory.

    Args:
      place: its device. None is the first.

    Raises:
      PlaceError: if the place is absent, or of another type.
    """

    _type = AllocationType.GPU


class TPUContext(DeviceContext):
    """The `DeviceContext` of a TPU.

    Args:
      place: its device. None is the first.

    Raises:
      PlaceError: if the place is absent, or of another type.
    """

    _type = AllocationType.TPU


class XPUContext(DeviceContext):
    """The `DeviceContext` of an XPU.

    Args:
      place: its device. None is the first.

    Raises:
      PlaceError: if the place is absent, or of another type.
    """

    _type = AllocationType.XPU


class CustomContext(DeviceContext):
    """The `DeviceContext` of a device of another PJRT backend.

    Args:
      place: its device. None is the current place.

    Raises:
      PlaceError: if the place is absent, or of another type.
    """

    _type = AllocationType.CUSTOM


CONTEXT_TYPES = {cls._type: cls for cls in DeviceContext.__subclasses__()}
