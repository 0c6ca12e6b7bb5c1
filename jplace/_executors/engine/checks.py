"""Checks of what is pushed, made on the pusher's thread before anything changes."""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from jplace._base.errors import ArgumentError, EngineError
from jplace._executors.engine.variables import FnProperty, Operator, Var

_ROLES = {
    FnProperty.NORMAL: "compute",
    FnProperty.NO_SKIP: "compute",
    FnProperty.COPY_FROM_GPU: "copy",
    FnProperty.COPY_TO_GPU: "copy",
    FnProperty.CPU_PRIORITIZED: "priority",
    FnProperty.GPU_PRIORITIZED: "priority",
    FnProperty.ASYNC: "priority",
}

Vars = Iterable[Var] | Var


def split(owner: object, reads: Vars, writes: Vars) -> tuple[set[Var], set[Var]]:
    """The reads and the writes, as sets. A var in both is a write."""
    written = own_vars(owner, writes)
    if type(reads) is tuple and not reads:  # The default, which is worth a shortcut on every push.
        return set(), written
    read = own_vars(owner, reads)
    read -= written
    return read, written


def own_vars(owner: object, given: Vars) -> set[Var]:
    try:
        found = {given} if isinstance(given, Var) else set(given)
    except TypeError:
        raise ArgumentError(
            f"Expected vars from engine.new_variable(), got {given!r:.80}."
        ) from None
    for var in found:
        if type(var) is not Var:
            raise ArgumentError(f"{var!r:.80} is no Var. Make one with engine.new_variable().")
        if var._owner is not owner:
            raise EngineError(f"{var!r} belongs to another engine. Make a var on this one.")
    return found


def function_of(owner: object, op: Operator) -> Callable[..., Any]:
    if not isinstance(op, Operator):
        raise ArgumentError(f"{op!r} is no Operator. Make one with engine.new_operator().")
    if op._owner is not owner:
        raise EngineError(f"{op!r} belongs to another engine. Make an operator on this one.")
    if op._fn is None:
        raise EngineError(f"{op!r} has been deleted. Make a new operator.")
    return op._fn


def role(prop: FnProperty) -> str:
    """Which of a device's lanes takes operations with this property."""
    if prop is FnProperty.NORMAL:  # An enum hashes slowly, and this is on every push.
        return "compute"
    if not isinstance(prop, FnProperty):
        raise ArgumentError(f"prop={prop!r} is no FnProperty. Use FnProperty.NORMAL or the like.")
    return _ROLES[prop]


def priority(given: Any) -> int:
    if type(given) is not int and not isinstance(given, numbers.Integral):
        raise ArgumentError(f"priority={given!r} is no whole number. Higher ones go first.")
    return int(given)


def timeout(given: Any) -> float | None:
    if given is not None and (not isinstance(given, numbers.Real) or math.isnan(given)):
        raise ArgumentError(f"timeout={given!r} is no number. Give seconds, or None.")
    return None if given in (None, math.inf) else float(given)


def name(fn: Any, given: str | None) -> str:
    if given is None:  # A partial has no name, but its function does.
        given = getattr(fn, "__name__", None) or getattr(
            getattr(fn, "func", None), "__name__", None
        )
    return "operation" if given is None else str(given)
