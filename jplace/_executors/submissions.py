"""A function call that runs later on a device, and ends a future."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from jplace._backend.jax import executables, frames, thread_state
from jplace._base.errors import require_callable
from jplace._base.lifetime.futures import Future
from jplace._base.trees.flatten import leaves_of
from jplace._base.trees.kinds import ARRAYS, is_nnx, kind_of, nnx_is_in_use
from jplace._executors import outcomes
from jplace._executors.lanes import Job
from jplace._executors.nnx_copies import call_with_copies
from jplace._place.current import current_place
from jplace._transfer.destination import place_destination
from jplace._transfer.sending import send_leaves
from jplace._transfer.sources import SourceTree, check_tree


def bind(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, pin: bool
) -> Callable[[], Any]:
    """Checks and copies the array arguments now. The call puts them on its current place.

    `pin` says that this will be a CUDA device, which reads a pinned copy without another.
    """
    require_callable(fn)
    given = dict(enumerate(args)) | kwargs
    # NNX modules are read only in the job's turn, since the jobs before it may update them.
    is_module = is_nnx if nnx_is_in_use() else None
    # Arguments without arrays are not rebuilt, so a list that `fn` fills stays the caller's.
    carrying = [key for key, value in given.items() if _has_arrays(leaves_of(value, is_module))]
    if not carrying:
        return functools.partial(fn, *args, **kwargs)
    tree = check_tree(
        [given[key] for key in carrying], numbers=False, opens_unknown=False, is_leaf=is_module
    )
    call = functools.partial(_call, fn, given | dict.fromkeys(carrying), carrying)
    return functools.partial(_call_placed, call, tree.snapshot(pin=pin))


def _has_arrays(leaves: list[Any]) -> bool:
    return any(kind_of(leaf) in ARRAYS or is_nnx(leaf) for leaf in leaves)


def _call_placed(call: Callable[[list[Any]], Any], tree: SourceTree) -> Any:
    to = place_destination(current_place())
    leaves = send_leaves(tree, to)
    if len(tree.sources) == len(leaves) or not (modules := list(filter(is_nnx, leaves))):
        return call(tree.structure.unflatten(leaves))
    return call_with_copies(functools.partial(_call_with, call, tree, leaves), modules, to)


def _call_with(
    call: Callable[[list[Any]], Any], tree: SourceTree, leaves: list[Any], modules: list[Any]
) -> Any:
    each = iter(modules)
    return call(tree.structure.unflatten([next(each) if is_nnx(x) else x for x in leaves]))


def _call(fn: Callable[..., Any], given: dict[Any, Any], keys: list[Any], placed: list[Any]) -> Any:
    values = given | dict(zip(keys, placed, strict=True))
    args = [value for key, value in values.items() if isinstance(key, int)]
    return fn(*args, **{key: value for key, value in values.items() if isinstance(key, str)})


class Submission(Job):
    def __init__(self, work: Callable[[], Any], state: thread_state.State) -> None:
        self.future: Future[Any] = Future()
        self._work = [work]
        self.state = state
        self._request = frames.current_stack()

    def run(self) -> None:
        future = self.future
        try:
            executables.watch(future)
            if future.claim():
                # Popped, so that the arguments are freed before the future completes.
                future.set_result(self._result(self._work.pop()))
        except BaseException as error:
            if not future.done():  # Else it came from one of the future's callbacks.
                future.set_exception(outcomes.clear_frame_locals(error))
        finally:
            executables.stop_watching(future)
            del self, future  # The error's traceback holds this frame.

    def _result(self, work: Callable[[], Any]) -> Any:
        thread_state.adopt(self.state)
        result = work()
        outcomes.wait_until_ready(result, self._request)
        return result

    def cancel(self) -> None:
        if self.future.cancel():
            self._work.clear()
            self.future.claim()  # Only this wakes concurrent.futures.wait.


class Taker(Job):
    """Runs calls from a queue that several devices share, until it is empty."""

    def __init__(self, calls: collections.deque[Submission], state: thread_state.State) -> None:
        self._calls = calls
        self._state = state

    def run(self) -> None:
        for call in iter(self._next, None):
            call.state = self._state
            call.run()
            del call  # Frees the result if nobody holds the future.

    def cancel(self) -> None:
        for call in self._calls.copy():
            call.cancel()
        self._calls.clear()

    def _next(self) -> Submission | None:
        try:
            return self._calls.popleft()
        except IndexError:
            return None
