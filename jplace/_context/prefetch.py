"""`prefetch`: loads and transfers the next items while the current one is in use."""

import contextlib
import copy
import itertools
import queue
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax

from jplace._context import outcomes, parts
from jplace._context.lanes import Job, Lane
from jplace._errors import ArgumentError
from jplace._memory import origins
from jplace._runtime import devices, fence, frames, thread_state
from jplace._runtime.fence import Fence
from jplace._sizes import parse_count
from jplace._transfer import targets
from jplace._transfer.destination import Destination
from jplace._transfer.sending import send_leaves
from jplace._transfer.sources import Owner, SourceTree, check_tree
from jplace._transfer.targets import Choices, Target, TargetLike

_JOIN_S = 2.0  # A loader that is stuck cannot be stopped, and must not hang its consumer too.
_POLL_S = 0.0005


class _End:
    def __init__(self, error: BaseException | None = None) -> None:
        self.error = error


class _Item(NamedTuple):
    value: Any
    number: int
    arrival: Fence | None  # For an item that crosses a bus.
    hold_until: float
    state: "_State | None" = None  # The loader's, just after it gave this item.


class _State(NamedTuple):
    """What the loader's `get_state` gave. Its error matters only to whoever asks for that."""

    value: Any
    error: BaseException | None

    @classmethod
    def of(cls, items: Any) -> Self:
        try:
            return cls(copy.deepcopy(items.get_state()), None)  # The loader may go on using it.
        except Exception as error:
            return cls(None, outcomes.stripped(error))


class _Loader(Job):
    """The background half. It has no reference to the prefetcher, which can thus be collected."""

    def __init__(self, items: Iterator[Any], target: Target, size: int, has_state: bool) -> None:
        self.ready: queue.SimpleQueue[_Item | _End] = queue.SimpleQueue()
        self.permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._queued: float = 0  # How many items' copies are queued; infinite once no more come.
        self._progress: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._items = items
        self._has_state = has_state
        self._target = target
        # The usual target, which no item can change.
        is_fixed = isinstance(target, Destination) and not parts.spans_processes(target)
        self._fixed: Any = target if is_fixed else None
        self._size = size
        self._cancelled = False
        self._state = thread_state.capture()
        self._request = frames.current_stack()

    def run(self) -> None:
        try:
            thread_state.adopt(self._state)
            self._load()
            end = _End()
        except BaseException as error:
            end = _End(outcomes.stripped(error))
        self._items = iter(())
        self._note_queued(float("inf"))
        if self._cancelled:
            self.discard()
        self.ready.put(end)
        del self, end  # The error's traceback holds this frame.

    def _load(self) -> None:
        for number in itertools.count():
            if number >= self._size:
                self.permits.get()
            value = _END if self._cancelled else next(self._items, _END)
            if value is _END:
                return
            # Sent before the next item is asked for, so a loader may reuse its buffer.
            self.ready.put(self._send(check_tree(value), number))
            value = None

    def _send(self, tree: SourceTree, number: int) -> _Item:
        choices = self._fixed or targets.choices_for(tree, self._target)
        if not self._fixed and parts.spans_processes(choices):
            tree, choices = parts.as_parts(tree, self._target, choices)
        elif targets.may_be_cuda(choices):
            tree = tree.borrowing_pinned()
        # JAX leaves are copied too: the loader may donate them, or they may share its buffer.
        is_read_late = any(source.owner is not Owner.CALLER for source in tree.sources)
        leaves = send_leaves(tree, choices, force_copy=is_read_late)
        arrays = [leaves[source.position] for source in tree.sources]
        origins.credit(arrays, self._request)
        accelerators = _accelerators(choices, arrays)
        for device in accelerators:
            fence.order_copies_first(device)
        self._note_queued(number + 1)
        hold_until = 0.0
        if is_read_late:
            began = time.monotonic()
            jax.block_until_ready(arrays)
            # The next copy can start only now. Holding this item for as long again costs no more
            # than the overlap would save.
            hold_until = 2 * time.monotonic() - began
        state = _State.of(self._items) if self._has_state else None
        arrival = Fence(arrays) if accelerators else None
        return _Item(tree.structure.unflatten(leaves), number, arrival, hold_until, state)

    def _note_queued(self, count: float) -> None:
        self._queued = count
        if self._progress.empty():
            self._progress.put(None)

    def hold(self, item: _Item) -> None:
        """Lets the next item's copy be queued before the work on this one, which it would wait for.

        Only while this item is on its way and so of no use yet: the loader may be slow, or need
        the consumer to go on.
        """
        while item.arrival is not None and self._queued <= item.number + 1:
            if item.arrival.passed() and time.monotonic() >= item.hold_until:
                return
            with contextlib.suppress(queue.Empty):
                self._progress.get(timeout=_POLL_S)

    def cancel(self) -> None:
        self._cancelled = True
        self.permits.put(None)

    def is_waiting(self) -> bool:
        return True  # Nobody will ask for more once the program exits.

    def discard(self) -> None:
        try:
            while True:
                self.ready.get_nowait()
        except queue.Empty:
            pass


_END = _End()


def _accelerators(choices: Choices, arrays: list[Any]) -> Collection[devices.Device]:
    if isinstance(choices, Destination):
        return choices.devices if choices.is_accelerator else ()
    found = {device for array in arrays for device in array.sharding.addressable_devices}
    return [device for device in found if not devices.lives_in_host_memory(device)]


def _stop(loader: _Loader, lane: Lane) -> None:
    if not devices.forked():
        lane.stop(cancel=True)
        lane.join(_JOIN_S)
        loader.discard()
        loader.ready.put(_END)  # For a consumer that waits on another thread.


class Prefetcher(Iterator[Any]):
    """The iterator and context manager that `prefetch` returns."""

    def __init__(self, items: Iterator[Any], target: Target, size: int) -> None:
        has_state = callable(getattr(items, "get_state", None))
        self._state = _State.of(items) if has_state else None  # Before the thread takes an item.
        self._loader = _Loader(items, target, size, has_state)
        self._interrupted: list[_Item | _End] = []  # Taken, but not yet handed over.
        lane = Lane("prefetch")
        lane.put(self._loader, 0)
        lane.stop()  # The thread ends with the loader.
        self._finalizer = weakref.finalize(self, _stop, self._loader, lane)
        self._finalizer.atexit = False

    def __next__(self) -> Any:
        devices.refuse_forked()
        if not self._finalizer.alive:
            raise StopIteration
        try:
            item = self._interrupted.pop()
        except IndexError:
            item = self._loader.ready.get()
            self._loader.permits.put(None)
        if isinstance(item, _Item):
            try:
                self._loader.hold(item)
            except BaseException:
                self._interrupted.append(item)
                raise
            self._state = item.state
            return item.value
        self.close()
        self._loader.ready.put(_END)
        if item.error is not None:
            raise item.error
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
        self._finalizer()
        self._interrupted.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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

    Example:
      for batch in jplace.prefetch(loader, {"tokens": jax.P("data"), "step": jax.P()}): ...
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
