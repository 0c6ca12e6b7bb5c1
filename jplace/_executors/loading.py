"""A prefetcher's background half: takes items from the loader, and sends them."""

import collections
import copy
import queue
import time
import weakref
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Self

import jax

from jplace._backend import devices, fence
from jplace._backend.fence import Fence
from jplace._backend.jax import frames, thread_state
from jplace._base.lifetime.monitor import Event, Monitor
from jplace._executors import outcomes, parts
from jplace._executors.lanes import Job
from jplace._memory import origins
from jplace._transfer import targets
from jplace._transfer.destination import Destination
from jplace._transfer.sending import send_leaves
from jplace._transfer.sources import Owner, SourceTree, check_tree
from jplace._transfer.targets import Choices, Target

_POLL_S = 0.0005


class End(NamedTuple):
    error: BaseException | None = None


class State(NamedTuple):
    """The result of the loader's `get_state`. An error is raised only if the state is read."""

    value: Any
    error: BaseException | None

    @classmethod
    def of(cls, items: Any) -> Self:
        try:
            return cls(copy.deepcopy(items.get_state()), None)  # The loader may go on using it.
        except Exception as error:
            return cls(None, outcomes.clear_frame_locals(error))


class Item(NamedTuple):
    value: Any
    number: int
    arrival: Fence | None  # Set for an item that is copied to an accelerator.
    hold_until: float
    state: State | None = None  # The loader's, just after it gave this item.


Ready = collections.deque[Item | End]


class LoaderIterator:
    """The loader's iterator, in an object that takes a weak reference."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.items = items


# The latest loader of each iterator, by id. A cancelled one may still be inside `next`, and its
# successor must wait for it.
_latest: weakref.WeakValueDictionary[int, "Loader"] = weakref.WeakValueDictionary()


class Loader(Job):
    """The job that loads and sends a prefetcher's items.

    While waiting, it holds the iterator and the items weakly: they may refer to the prefetcher,
    which must stay collectable.
    """

    def __init__(
        self, source: LoaderIterator, ready: Ready, target: Target, size: int, has_state: bool
    ) -> None:
        self.changed = Monitor()
        self.cancelled = False
        self.taken = 0  # How many items the consumer has come for.
        # Any item wakes the thread. The thread also drops a `LoaderIterator` sent here, so that a
        # generator is closed on that thread.
        self.wake: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._source, self._ready = weakref.ref(source), weakref.ref(ready)
        self._queued: float = 0  # How many items' copies are queued; infinite once no more come.
        self._ended = Event()
        self._has_state = has_state
        self._target = target
        # The usual target, which no item can change.
        is_fixed = isinstance(target, Destination) and not parts.spans_processes(target)
        self._fixed: Any = target if is_fixed else None
        self._size = size
        self._state = thread_state.capture()
        self._request = frames.current_stack()
        self._key = id(source.items)
        earlier = _latest.get(self._key)
        self._after = earlier._ended if earlier is not None and earlier.cancelled else None

    def run(self) -> None:
        try:
            _latest[self._key] = self
            thread_state.adopt(self._state)
            if self._after is not None:
                self._after.wait()
            self._load()
            end = End()
        except BaseException as error:
            end = End(outcomes.clear_frame_locals(error))
        self._drop(self._source())
        while not self.wake.empty():
            self._drop(self.wake.get())
        self._queued = float("inf")
        self._deliver(end)
        self._ended.set()
        del self, end  # The error's traceback holds this frame.

    @staticmethod
    def _drop(source: object) -> None:
        if isinstance(source, LoaderIterator):
            source.items = iter(())

    def _load(self) -> None:
        number = 0
        while not self.cancelled:
            if number >= self.taken + self._size or not self.wake.empty():
                self._drop(self.wake.get())
            elif self._load_one(number):
                number += 1
            else:
                return

    def _load_one(self, number: int) -> bool:
        source = self._source()
        if source is None or (value := next(source.items, _END)) is _END or self.cancelled:
            return False
        # Sent before the next item is asked for, so a loader may reuse its buffer.
        self._deliver(self._send(check_tree(value), number, source))
        return True

    def _deliver(self, item: Item | End) -> None:
        if (ready := self._ready()) is not None:
            ready.append(item)
            if self.cancelled:
                ready.clear()
        self.changed.notify_all()

    def _send(self, tree: SourceTree, number: int, source: LoaderIterator) -> Item:
        choices = self._fixed or targets.choices_for(tree, self._target)
        if not self._fixed and parts.spans_processes(choices):
            tree, choices = parts.as_parts(tree, self._target, choices)
        elif targets.may_be_cuda(choices):
            tree = tree.borrowing_pinned()
        # JAX leaves are copied too: the loader may donate them, or they may share its buffer.
        is_read_late = any(each.owner is not Owner.CALLER for each in tree.sources)
        leaves = send_leaves(tree, choices, force_copy=is_read_late)
        arrays = [leaves[each.position] for each in tree.sources]
        origins.credit(arrays, self._request)
        accelerators = _accelerators(choices, arrays)
        for device in accelerators:
            fence.order_copies_first(device)
        self._queued = number + 1
        if accelerators:
            self.changed.notify_all()
        hold_until = 0.0
        if is_read_late:
            began = time.monotonic()
            jax.block_until_ready(arrays)
            # The next copy can start only now. Delay this item by at most the time that its copy
            # took, which costs no more than the overlap would save.
            hold_until = 2 * time.monotonic() - began
        state = State.of(source.items) if self._has_state else None
        arrival = Fence(arrays) if accelerators else None
        return Item(tree.structure.unflatten(leaves), number, arrival, hold_until, state)

    def hold(self, item: Item) -> None:
        """Delays `item` until the next copy is queued, or that copy would wait for work on `item`.

        Waits only while `item` is still in transit and so unusable: the loader may be slow, or need
        the consumer to go on.
        """
        while item.arrival is not None and self._queued <= item.number + 1:
            if item.arrival.passed() and time.monotonic() >= item.hold_until:
                return
            with self.changed:
                self.changed.wait(lambda: self._queued > item.number + 1, _POLL_S)

    def cancel(self) -> None:
        self.cancelled = True
        self.wake.put(None)
        self.changed.notify_all()

    def is_waiting(self) -> bool:
        return True  # Nobody will ask for more once the program exits.


_END = End()


def _accelerators(choices: Choices, arrays: list[Any]) -> Collection[devices.Device]:
    if isinstance(choices, Destination):
        return choices.devices if choices.is_accelerator else ()
    found = {device for array in arrays for device in array.sharding.addressable_devices}
    return [device for device in found if not devices.lives_in_host_memory(device)]
