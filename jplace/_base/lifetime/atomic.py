"""Finalizers that run no Python code: Python code there would swallow an interrupt, half done."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")
Step = Callable[[], object]


def _in_one_call(steps: tuple[Step, ...]) -> Callable[[Any], object]:
    """Runs the steps, once, with no Python code between them.

    The result never touches its argument: that is a weakref callback's reference, which a step may
    have freed.
    """
    return functools.partial(next, map(list, [map(operator.call, steps)]))


def at_once(*steps: Step) -> Step:
    """One call that runs these, once. No interrupt comes between those that are written in C."""
    return functools.partial(_in_one_call(steps), None)


def on_death(value: _T, *steps: Step) -> weakref.ref[_T]:
    """A weak reference that, while it is kept, runs the steps at once when `value` dies."""
    return weakref.ref(value, _in_one_call(steps))


class Finalized:
    """Calls `_when_collected` as its finalizer, and runs no Python code of its own for that."""

    _when_collected: Step = staticmethod(int)
    __del__: Any = property(operator.attrgetter("_when_collected"))
