"""`Stream`: an ordered executor on one host thread."""

import concurrent.futures
import itertools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from jplace._backend import devices
from jplace._backend.jax import thread_state
from jplace._base.errors import ArgumentError, EngineError
from jplace._base.lifetime.blocks import is_collection
from jplace._base.lifetime.monitor import Event
from jplace._executors.lanes import Job, Lane
from jplace._executors.submissions import Submission, bind
from jplace._place.current import executing_place
from jplace._place.place import PlaceLike

_T = TypeVar("_T")
_RECHECK_S = 0.25


class _Signal(Job):
    """Sets an event when its turn comes."""

    def __init__(self) -> None:
        self.reached = Event()

    def run(self) -> None:
        self.reached.set()

    cancel = run


class _Gate(Job):
    """Holds the stream's thread until a future ends."""

    def __init__(self, future: Future[Any], stream: "Stream") -> None:
        self._opened = Event()
        self._future, self._stream = weakref.ref(future), weakref.ref(stream)
        self._lane = stream._lane
        future.add_done_callback(self._opened.set)

    def run(self) -> None:
        while not (self._opened.wait(_RECHECK_S) or self._has_ended()):
            if self._future() is None and self._stream() is None and not self._opened.is_set:
                # The future and the stream are gone: the gate cannot open.
                self._lane.stop(cancel=True)

    def _has_ended(self) -> bool:
        """Polls the future: an interrupt in its `cancel` skips the callbacks."""
        return (future := self._future()) is not None and future.done()

    def cancel(self) -> None:
        self._opened.set()

    def is_waiting(self) -> bool:
        return not self._opened.is_set


class Stream(concurrent.futures.Executor):
    """Runs functions for one device, one at a time and in order. Futures are its events.

    It is a host thread, started on first use: XLA owns the CUDA streams and chooses among them.

    Args:
      place: its device. None is the current place.
      name: for its thread.

    Raises:
      PlaceError: if the place is absent.
    """

    def __init__(self, place: PlaceLike | None = None, *, name: str = "stream") -> None:
        devices.refuse_forked()
        self.place = executing_place(place)
        self._device = self.place.device
        self._is_cuda = devices.is_cuda(self._device)
        self._name = f"{self.place} {name}"
        self._lane = Lane(self._name)
        self._lane.stop_with(self)
        self._order = itertools.count()
        self._lock = threading.RLock()  # A finalizer may submit.

    def __repr__(self) -> str:
        return f"<Stream {self._name}>"

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        """Runs `fn` with the stream's place as the default, under this thread's JAX settings.

        Arrays among the arguments are checked now, and put on the place when `fn`'s turn comes;
        NumPy buffers may be overwritten at once. The future ends when the results are ready on
        the device, and carries the errors that XLA raises late.

        What `fn` changes in a Flax NNX module or optimizer reaches the caller's when it ends, and
        leaves that on the place. An object that JAX does not know, such as a dataclass or a
        tokenizer's batch, is passed as it is; `jplace.put(batch)` inside `fn` moves it. Other
        containers with arrays are copies, so return what `fn` changes in them.

        Args:
          fn: the function to run.
          *args, **kwargs: its arguments.

        Returns:
          A `concurrent.futures.Future` of its result, or of its error.

        Raises:
          TransferError: for an array that could not arrive intact.
          EngineError: if `fn` is not callable, or after `shutdown`.
        """
        devices.refuse_forked()
        work = bind(fn, args, kwargs, pin=self._is_cuda)
        return self._run_later(work, thread_state.capture_for(self._device))

    def _run_later(self, work: Callable[[], _T], state: thread_state.State) -> Future[_T]:
        call = Submission(work, state)
        self._enqueue(call)
        return call.future

    def _enqueue(self, job: Job) -> None:
        devices.refuse_forked()
        with self._lock:
            if self._lane.stopped:
                raise EngineError(f"{self!r} has been shut down. Make a new stream or context.")
            self._lane.start()
            self._lane.put(job, next(self._order))

    def wait_for(self, future: Future[Any]) -> None:
        """Holds this stream's later work until `future` ends, however it ends. Does not block.

        Args:
          future: any `concurrent.futures.Future`.

        Raises:
          EngineError: if it is none, or after `shutdown`.
        """
        if not isinstance(future, Future):
            raise ArgumentError(
                f"wait_for takes a concurrent.futures.Future, got {type(future).__name__}. "
                "Pass what submit or copy_async returned."
            )
        self._enqueue(_Gate(future, self))

    def synchronize(self, timeout: float | None = None) -> None:
        """Blocks until all work submitted so far has ended. Errors stay with their futures.

        Args:
          timeout: the most seconds to wait. None is no limit.

        Raises:
          TimeoutError: if work is left by then.
          EngineError: from one of its own jobs, which would wait for itself.
        """
        refuse_waiting_on(self._lane)
        signal, lane = _Signal(), self._lane
        with self._lock:
            if not lane.started:
                return
            if not (stopped := lane.stopped):
                lane.put(signal, next(self._order))
        if not (lane.join(timeout) if stopped else signal.reached.wait(timeout)):
            raise TimeoutError(f"{self!r} still has work after {timeout} s.")

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more work, and ends the thread after what is queued.

        Args:
          wait: block until the queued work has ended.
          cancel_futures: cancel what has not started.

        Raises:
          EngineError: if one of its own jobs would wait for it.
        """
        if wait:
            refuse_waiting_on(self._lane)
        with self._lock:
            self._lane.stop()
        if cancel_futures:  # Outside the lock, since it runs the futures' callbacks.
            self._lane.stop(cancel=True)
        if wait:
            self._lane.join()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.shutdown(wait=not is_collection(error))


def refuse_waiting_on(lane: Lane) -> None:
    devices.refuse_forked()
    if lane.is_own_thread():
        raise EngineError(
            f"Work on <Stream {lane.name}> cannot wait for that stream: it would wait for itself. "
            "Submit what should follow instead."
        )
