"""Context managers whose work is undone wherever an interrupt comes.

An interrupt can come as `__enter__` ends or `__exit__` begins, out of reach of any `finally`, and
a notebook keeps the traceback, and with it the manager. But only the `with` statement holds the
bound `__exit__`. When that object dies, the statement is over, and the remaining undo steps run.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from jplace._base.lifetime.atomic import Finalized, Step

_T = TypeVar("_T")
_R = TypeVar("_R")
_P = ParamSpec("_P")
_ATTEMPTS = 3


class Scope:
    """What one open block has to do at its end."""

    __slots__ = ("_watches", "before_exit", "steps", "thread")

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()  # None once it is closed.
        self.steps: list[Step] = []
        # Called with the block's error. May block or raise; an interrupt may skip it.
        self.before_exit: Callable[[BaseException | None], object] | None = None
        self._watches: list[weakref.ref[Any]] | None = None

    def undo(self, step: Callable[..., object], *args: Any) -> None:
        """Registers an undo step. Call this before the work to undo; steps run in reverse order.

        A step may run twice, or in a garbage collection, so it must neither raise nor wait.
        """
        self.steps.append(functools.partial(step, *args))

    def enter(self, context: AbstractContextManager[_T]) -> _T:
        """Enters `context` for this scope. Only a `Block` is sure to exit after an interrupt."""
        if isinstance(context, Block):
            return context._begin(self, *context._args)  # type: ignore[no-any-return]
        value = context.__enter__()
        self.undo(context.__exit__, None, None, None)
        return value

    def close_with(self, token: object) -> None:
        if token is not None:  # Several weakrefs: a further interrupt can cut each callback short.
            self._watches = [weakref.ref(token, self.close) for _ in range(_ATTEMPTS)]

    def close(self, _: object = None, is_finalizing: Step = sys.is_finalizing) -> None:
        # At interpreter shutdown, JAX and globals are gone.
        while self.steps and not is_finalizing():
            self.steps[-1]()
            del self.steps[-1]
        self._watches = self.before_exit = self.thread = None


class _Exit:
    """Binds `__exit__` as an object of its own, which no frame refers to."""

    def __get__(self, block: "Block[Any] | None", owner: type | None = None) -> Any:
        if block is None:
            return Block._exit
        token = functools.partial(Block._exit, block)
        block._tokens[threading.get_ident()] = weakref.ref(token)
        return token


def _no_token() -> None:
    return None


def _close_all(scopes: list[Scope]) -> None:
    for scope in scopes[::-1]:
        scope.close()


class Block(Finalized, Generic[_T]):
    """A context manager and decorator. Entering gives `begin(scope, *args)`."""

    def __init__(self, begin: Callable[..., _T], *args: Any) -> None:
        self._begin, self._args = begin, args
        self._scopes: list[Scope] = []
        self._tokens: dict[int | None, Callable[[], object]] = {}  # Threads may share a block.

    def __enter__(self) -> _T:
        scope = Scope()
        scope.close_with(self._tokens.pop(scope.thread, _no_token)())
        self._when_collected = functools.partial(_close_all, self._scopes)
        try:
            self._scopes.append(scope)
            return self._begin(scope, *self._args)
        except BaseException:
            self._close(scope)
            raise

    def _exit(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        if not (scopes := self._scopes.copy()):
            return
        if (scope := scopes[-1]).thread != (me := threading.get_ident()):
            # Prefer this thread's scope, else any open one: a generator can change threads.
            scope = max(scopes[::-1], key=lambda each: (each.thread == me, each.thread is not None))
        try:
            if scope.before_exit is not None:
                scope.before_exit(error)
        finally:
            self._close(scope)

    def _close(self, scope: Scope) -> None:
        scope.close()
        for each in self._scopes.copy():
            if each.thread is None:
                try:  # noqa: SIM105
                    self._scopes.remove(each)
                except ValueError:  # Another thread was first.
                    pass
        if not self._scopes:
            self._when_collected = int

    if TYPE_CHECKING:
        __exit__ = _exit
    else:
        __exit__ = _Exit()

    def __call__(self, fn: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(fn)
        def inside(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with Block(self._begin, *self._args):
                return fn(*args, **kwargs)

        return inside


def is_collection(error: BaseException | None) -> bool:
    """Whether a block ends because the generator around it is closed, maybe by a collection."""
    return isinstance(error, GeneratorExit)
