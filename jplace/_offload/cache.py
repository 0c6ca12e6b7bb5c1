"""The traces and plans that an offloaded function keeps. The least recently used go first."""

import dataclasses
import threading
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

from jplace._backend.jax import jit
from jplace._base.errors import annotate
from jplace._base.trees.kinds import Kind, kind_of_type
from jplace._offload.front.arguments import Arguments
from jplace._offload.front.trace import Trace, trace
from jplace._offload.passes import results
from jplace._transfer.mapped_files import ChangedFileError, require_unchanged

_T = TypeVar("_T")
_MOST_TRACES = 32
_MOST_PLANS_OF_A_TRACE = 4


class Recent(Generic[_T]):
    """A mapping of limited size. Safe from any thread, and no lookup waits for a value's making."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.RLock()
        self._values: dict[Hashable, _T] = {}

    def get(self, key: Hashable) -> _T | None:
        with self._lock:
            if (found := self._values.pop(key, None)) is not None:
                self._values[key] = found
            return found

    def add(self, key: Hashable, value: _T) -> _T:
        with self._lock:
            self._values[key] = value
            while len(self._values) > self._most:
                del self._values[next(iter(self._values))]
        return value

    def values(self) -> list[_T]:
        with self._lock:
            return list(self._values.values())

    def clear(self) -> None:
        with self._lock:
            self._values.clear()


class _Signature:
    """A key that is hashed once: the user may change a static object that the cache still holds."""

    __slots__ = ("_hash", "_key")

    def __init__(self, call: Arguments) -> None:
        key = call.key, jit.trace_key()
        # The modules' static part is only compared, as `jit` compares a pytree's static fields.
        self._key, self._hash = (key, call.modules_static), hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Signature) and self._key == other._key


@dataclasses.dataclass(eq=False)
class Traced:
    """A trace, and what has been planned for it."""

    trace: Trace
    plans: Recent[Any] = dataclasses.field(default_factory=lambda: Recent(_MOST_PLANS_OF_A_TRACE))
    _fed_back: tuple[int, set[int]] = (0, set())

    def fed_back(self, budget: int) -> set[int]:
        """The inputs that small results replace."""
        if (known := self._fed_back)[0] != budget:
            known = self._fed_back = budget, results.replaced_by_small(self.trace.outputs, budget)
        return known[1]


class Traces:
    """By the signature of a call that has been read. Safe from any thread."""

    def __init__(self, name: str) -> None:
        self._name, self._known = name, Recent[Traced](_MOST_TRACES)
        self._tracing = threading.RLock()

    def get(self, call: Arguments) -> Traced | None:
        """Raises if a mapped file that the function closes over has changed."""
        if (found := self._known.get(_Signature(call))) is not None:
            _require_constants(found.trace)
        return found

    def find(self, call: Arguments) -> Traced:
        """Traces the function if it must. Closed-over tracers are valid for this call only."""
        if (found := self.get(call)) is not None:
            return found
        with self._tracing:
            if (found := self.get(call)) is not None:
                return found
            for each in self._known.values():  # The function's NumPy code may read their arrays.
                _require_constants(each.trace)
            signature = _Signature(call)
            found = Traced(trace(self._name, call))
            if not has_tracers(found.trace.constants):
                self._known.add(signature, found)
        _require_constants(found.trace)
        return found

    def clear(self) -> None:
        self._known.clear()


def has_tracers(arrays: Iterable[Any]) -> bool:
    return any(kind_of_type(cls) is Kind.TRACER for cls in set(map(type, arrays)))


def _require_constants(trace: Trace) -> None:
    try:
        require_unchanged(trace.constants)
    except ChangedFileError as error:
        annotate(error, "The function closes over those arrays, so call offload again too.")
        raise
