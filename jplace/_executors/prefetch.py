"""`prefetch`: loads and transfers the next items while the current one is in use."""

import collections
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from jplace._backend import devices
from jplace._base.errors import ArgumentError
from jplace._base.lifetime.atomic import Finalized, at_once
from jplace._base.lifetime.blocks import is_collection
from jplace._base.sizes import parse_count
from jplace._executors.lanes import Lane
from jplace._executors.loading import End, Loader, LoaderIterator, Ready, State
from jplace._transfer import targets
from jplace._transfer.targets import Target, TargetLike

_JOIN_S = 2.0  # A loader that is stuck cannot be stopped, and must not hang its consumer too.
_AFTER_BREAK_S = 0.1


def _after_break(
    prefetcher: Callable[[], object], lane: Lane, is_finalizing: Any = sys.is_finalizing
) -> None:
    """Gives the thread a moment to leave the loader, which the program may use next.

    Does nothing in a cyclic garbage collection, which has cleared the weak reference by now: a
    collection can run on any thread, with any lock held.
    """
    if prefetcher() is not None and not is_finalizing() and not devices.forked():
        lane.join(_AFTER_BREAK_S)


class Prefetcher(Finalized, Iterator[Any]):
    """The iterator and context manager that `prefetch` returns."""

    def __init__(self, items: Iterator[Any], target: Target, size: int) -> None:
        has_state = callable(getattr(items, "get_state", None))
        self._state = State.of(items) if has_state else None  # Before the thread takes an item.
        self._source = LoaderIterator(items)
        self._ready: Ready = collections.deque()
        loader = self._loader = Loader(self._source, self._ready, target, size, has_state)
        lane = self._lane = Lane("prefetch")
        lane.put(loader, 0)
        lane.stop()  # The thread ends with the loader.
        self._when_collected = at_once(
            functools.partial(setattr, loader, "cancelled", True),
            functools.partial(loader.wake.put, self._source),
            self._ready.clear,
            functools.partial(_after_break, weakref.ref(self, id), lane),
        )
        try:
            lane.start()
        except BaseException:  # The traceback would keep the thread.
            loader.cancel()
            raise

    def __next__(self) -> Any:
        devices.refuse_forked()
        loader, ready = self._loader, self._ready
        while not loader.cancelled:
            if not ready:
                with loader.changed:
                    loader.changed.wait(lambda: ready or loader.cancelled)
                continue
            item = ready[0]  # It stays until it is handed over, so that an interrupt loses none.
            if isinstance(item, End):
                self._lane.join(_JOIN_S)
                self._when_collected = int
                is_mine, loader.cancelled = not loader.cancelled, True
                if item.error is not None and is_mine:
                    del ready[0]
                    raise item.error
                break
            if loader.taken <= item.number:
                loader.taken = item.number + 1
                loader.wake.put(None)
            loader.hold(item)
            if ready and ready[0] is item:  # Else another thread has taken it.
                del ready[0]
                self._state = item.state
                return item.value
        raise StopIteration

    def __bool__(self) -> bool:
        return True  # Whatever its length.

    @property
    def get_state(self) -> Callable[[], Any]:
        """Gives the loader's state after the last item that was taken, not those loaded ahead.

        It exists only if the loader's iterator has `get_state`, as Grain's do. To resume, give the
        state to a new iterator's `set_state`, and prefetch that.
        """
        if self._state is None:
            raise AttributeError(
                "This prefetcher has no get_state, since its loader's iterator has none. Prefetch "
                "one that has, such as Grain's, with no generator around it."
            )
        return self._last_state

    def _last_state(self) -> Any:
        assert self._state is not None
        if self._state.error is not None:
            raise self._state.error
        return self._state.value

    def close(self) -> None:
        """Stops the thread and drops what it had loaded ahead. The iterator is then exhausted."""
        self._stop(_JOIN_S)

    def _stop(self, patience: float) -> None:
        if devices.forked():
            return
        self._loader.cancel()
        self._ready.clear()
        self._when_collected = int
        if patience:
            self._lane.join(patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._stop(0 if is_collection(error) else _JOIN_S)


class SizedPrefetcher(Prefetcher):
    """For a loader that has a length. It is the whole length, however many items have gone."""

    def __init__(self, items: Iterator[Any], target: Target, size: int, length: int) -> None:
        super().__init__(items, target, size)
        self._length = length

    def __len__(self) -> int:
        return self._length


def prefetch(iterable: Iterable[Any], target: TargetLike = None, *, size: int = 2) -> Prefetcher:
    """Yields `put(item, target)` for each item, with up to `size` loaded ahead on a thread.

    Order is kept, the loader may reuse its buffer, and its error is raised at the item where it
    happened. The thread stops on `close`, at the end, or when nothing refers to the iterator any
    more, as after a `break`. For a sharding that spans processes, each yields its own part.

    Args:
      iterable: the loader.
      target: any that `put` takes, with the mesh and the current place of this call.
      size: how many items to load ahead.

    Returns:
      An iterator and context manager. It has the loader's `len()` and its iterator's
      `get_state()`, where those exist.

    Raises:
      PlaceError, SettingsError, TypeError: for a bad target, size or loader.

    Example:
      >>> loader = ({"x": np.full(2, n)} for n in range(2))
      >>> [int(batch["x"].sum()) for batch in jplace.prefetch(loader, "gpu:0")]
      [0, 2]
    """
    devices.refuse_forked()
    size = parse_count(size, "size")
    resolved = targets.as_target(target)
    targets.check_present(target)
    if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
        raise ArgumentError(
            f"prefetch takes an iterable, got {type(iterable).__name__}. "
            "For a generator function, pass the result of calling it."
        )
    try:
        length = len(iterable)  # type: ignore[arg-type]
    except Exception:  # A loader that streams may have a __len__ that raises anything.
        return Prefetcher(iter(iterable), resolved, size)
    return SizedPrefetcher(iter(iterable), resolved, size, length)
