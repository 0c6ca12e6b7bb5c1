"""`DeviceContextPool`: the contexts of a set of places."""

import collections
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, ClassVar, TypeVar

from jplace._backend import devices
from jplace._backend.jax import thread_state
from jplace._base.errors import ArgumentError, EngineError, PlaceError, require_callable
from jplace._base.lifetime.blocks import Block, Scope
from jplace._executors.contexts import CONTEXT_TYPES, DeviceContext
from jplace._executors.stream import refuse_waiting_on
from jplace._executors.submissions import Submission, Taker, bind
from jplace._place import current
from jplace._place.current import as_place, executing_place, is_accelerator
from jplace._place.place import Place, PlaceLike

_T = TypeVar("_T")


def _as_places(given: Iterable[PlaceLike] | PlaceLike) -> list[Place]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [as_place(given)]
    found = sorted({as_place(place) for place in given})
    if not found:
        raise PlaceError("The list of places is empty. Name at least one, or pass None for all.")
    return found


class DeviceContextPool:
    """One context for each place, built on first use. `instance()` is the process's shared pool.

    Args:
      places: those that it serves. None is all.

    Raises:
      PlaceError: if one is absent.

    Example:
      >>> pool = jplace.DeviceContextPool.instance()
      >>> [int(total) for total in pool.map(jnp.sum, [np.ones(2), np.ones(3)])]
      [2, 3]
    """

    _shared: ClassVar["DeviceContextPool | None"] = None
    _shared_lock: ClassVar[threading.RLock] = threading.RLock()

    def __init__(self, places: Iterable[PlaceLike] | None = None) -> None:
        devices.refuse_forked()
        self._places = current.places() if places is None else _as_places(places)
        # Resolved now, so that an absent place fails here and not in the middle of a run.
        self._devices = {executing_place(place): place.device for place in self._places}
        self._contexts: dict[Place, DeviceContext] = {}
        self._local = threading.local()
        self._closed = False
        self._lock = threading.Lock()

    @classmethod
    def init(cls, places: Iterable[PlaceLike] | None = None) -> "DeviceContextPool":
        """Creates the shared pool.

        Args:
          places: those that it serves. None is all.

        Returns:
          The shared pool.

        Raises:
          PlaceError: if one is absent, or the pool exists with other places.
        """
        pool = cls(places)
        with cls._shared_lock:
            shared = DeviceContextPool._shared
            if shared is None:
                shared = DeviceContextPool._shared = pool
            elif shared._places != pool._places:
                raise PlaceError(
                    f"The shared pool already exists, as {shared!r}, and cannot become {pool!r}. "
                    "Call init() before its first use, or make a private DeviceContextPool(places)."
                )
            return shared

    @classmethod
    def instance(cls) -> "DeviceContextPool":
        """Finds the shared pool, or creates it with all places.

        Returns:
          The shared pool.
        """
        devices.refuse_forked()
        with cls._shared_lock:
            return cls.init() if cls._shared is None else cls._shared

    @classmethod
    def is_initialized(cls) -> bool:
        """Looks for the shared pool, and creates none.

        Returns:
          Whether it exists.
        """
        return cls._shared is not None

    @classmethod
    def set_pool(cls, pool: "DeviceContextPool | None") -> None:
        """Replaces the shared pool. The old one is not shut down.

        Args:
          pool: the new one. None only forgets the old.

        Raises:
          EngineError: if it is neither.
        """
        if not isinstance(pool, DeviceContextPool | None):
            raise ArgumentError(f"set_pool takes a DeviceContextPool or None, got {pool!r}.")
        with cls._shared_lock:
            DeviceContextPool._shared = pool

    def __repr__(self) -> str:
        return f"DeviceContextPool({[str(place) for place in self._places]})"

    def __len__(self) -> int:
        return len(self._visible_places())

    def _overrides(self) -> dict[Place, DeviceContext]:
        return getattr(self._local, "overrides", {})

    def _visible_places(self) -> list[Place]:
        return sorted({*self._places, *self._overrides()})

    def _serves(self, place: Place) -> bool:
        return place in self._devices or place in self._overrides()

    def _require(self, place: Place) -> None:
        if not self._serves(place):
            _ = place.device  # If it is absent altogether, say why.
            raise PlaceError(f"{place} is not in {self!r}. Name it when the pool is made.")

    def get(self, place: PlaceLike | None = None) -> DeviceContext:
        """Finds a place's context, which is built once whatever the race.

        Args:
          place: None is the current place. A pinned place's context is its GPU's.

        Returns:
          Its `DeviceContext`.

        Raises:
          PlaceError: if the place is absent, or not in the pool.
          EngineError: after `shutdown`.
        """
        devices.refuse_forked()
        key = executing_place(place)
        if (context := self._overrides().get(key)) is not None:
            return context
        self._require(key)
        with self._lock:
            if self._closed:
                raise EngineError(f"{self!r} has been shut down. Make a new pool.")
            if key not in self._contexts or self._contexts[key]._closed:
                self._contexts[key] = CONTEXT_TYPES[key.type](key)
            return self._contexts[key]

    def device_contexts(self) -> dict[Place, DeviceContext]:
        """Builds every place's context. None starts a thread before it has work.

        Returns:
          The contexts by place, in order.
        """
        return {place: self.get(place) for place in self._visible_places()}

    def override(self, contexts: Mapping[PlaceLike, DeviceContext]) -> Block[None]:
        """Has `get` give other contexts for a block, on this thread only.

        Args:
          contexts: by place. Other places are as before.

        Raises:
          EngineError: if a value is no context.
        """
        return Block(self._override, contexts)

    def _override(self, scope: Scope, contexts: Mapping[PlaceLike, DeviceContext]) -> None:
        for context in contexts.values():
            if not isinstance(context, DeviceContext):
                raise ArgumentError(
                    f"{context!r} is no context. Use GPUContext('gpu:0') or the like."
                )
        before = self._overrides()
        scope.undo(vars(self._local).update, {"overrides": before})  # This thread's dict.
        self._local.overrides = before | {executing_place(p): c for p, c in contexts.items()}

    def wait(self) -> None:
        """Blocks until the work submitted so far to any context has ended."""
        devices.refuse_forked()
        for context in [*self._contexts.values(), *self._overrides().values()]:
            context.wait()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Shuts down every context. If this is the shared pool, `instance()` makes a new one.

        Args:
          wait: block until the queued work has ended.
          cancel_futures: cancel what has not started.

        Raises:
          EngineError: if one of its own jobs would wait for it.
        """
        devices.refuse_forked()
        with self._shared_lock, self._lock:
            self._closed = True
            if DeviceContextPool._shared is self:
                DeviceContextPool._shared = None
        for context in self._contexts.values():
            context.shutdown(wait=False, cancel_futures=cancel_futures)
        for context in self._contexts.values() if wait else ():
            context.wait()

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        """Runs `fn(*args, **kwargs)` on the next free device.

        Uses the pool's accelerators, else its CPU devices. The arguments are treated as by
        `Stream.submit`. An error stays with its own future, and costs no other job its result.

        Args:
          fn: the function to run.
          *args, **kwargs: its arguments.

        Returns:
          A `concurrent.futures.Future` of its result, or of its error.

        Raises:
          TransferError: for an array that could not arrive intact.
          EngineError: if `fn` is not callable, or after `shutdown`.

        Example:
          >>> pool = jplace.DeviceContextPool.instance()
          >>> [trial.result() for trial in [pool.submit(pow, 2, n) for n in (3, 4)]]
          [8, 16]
        """
        contexts = self._workers(None)
        return _share([bind(fn, args, kwargs, pin=_are_cuda(contexts))], contexts)[0]

    def map(
        self,
        fn: Callable[[Any], _T],
        items: Iterable[Any],
        *,
        places: Iterable[PlaceLike] | None = None,
    ) -> Generator[_T, None, None]:
        """Gives each item to the next free device.

        An error, or closing the iterator, cancels those that have not started; `submit` keeps
        jobs apart.

        Args:
          fn: a function of one item.
          items: all are read now, as with `Executor.map`.
          places: where to run. None is the pool's accelerators, else its CPU devices.

        Yields:
          `fn(item)` in the items' order, or raises its error.

        Raises:
          PlaceError: for a place that is not in the pool.
          EngineError: from a job on one of these places, which would wait for itself.
        """
        require_callable(fn)
        contexts = self._workers(places)
        for context in contexts:
            refuse_waiting_on(context.compute_stream._lane)
        pin = _are_cuda(contexts)
        return _InOrder(_share((bind(fn, (item,), {}, pin=pin) for item in items), contexts))

    def _workers(self, places: Iterable[PlaceLike] | None) -> list[DeviceContext]:
        chosen = list(self._devices) if places is None else _as_places(places)
        if places is None:
            chosen = list(filter(is_accelerator, chosen)) or chosen
        return list(dict.fromkeys(map(self.get, chosen)))


def _are_cuda(contexts: list[DeviceContext]) -> bool:
    return all(context.compute_stream._is_cuda for context in contexts)


def _share(works: Iterable[Callable[[], _T]], contexts: list[DeviceContext]) -> list[Future[_T]]:
    calls = collections.deque(Submission(work, ()) for work in works)
    futures: list[Future[_T]] = [call.future for call in calls]
    for context in contexts:
        context.compute_stream._enqueue(Taker(calls, thread_state.capture_for(context.device)))
    return futures


class _InOrder(Generator[_T, None, None]):
    """Yields results in order. A bare generator would not clean up if closed before it starts."""

    def __init__(self, futures: list[Future[_T]]) -> None:
        self._futures = collections.deque(futures)
        self._results = _results(self._futures)

    def send(self, value: None) -> _T:
        return self._results.send(value)

    def throw(self, *error: Any) -> _T:
        _cancel(self._futures)
        return self._results.throw(*error)


def _results(futures: collections.deque[Future[_T]]) -> Generator[_T, None, None]:
    try:
        while futures:
            yield futures.popleft().result()
    finally:
        _cancel(futures)


def _cancel(futures: collections.deque[Future[_T]]) -> None:
    for future in list(futures):
        future.cancel()
    futures.clear()
