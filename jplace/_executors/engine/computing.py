"""`Engine.compute`: a function of values, turned into moves and one operation."""

import functools
from collections.abc import Callable
from typing import Any

from jplace._backend.jax import frames
from jplace._backend.jax.frames import Stack
from jplace._base.trees.flatten import flatten, leaves_of
from jplace._base.trees.kinds import ARRAYS, Kind, kind_of
from jplace._executors import outcomes
from jplace._executors.engine.variables import Var
from jplace._place.place import Place
from jplace._transfer.calls import copy
from jplace._transfer.destination import place_destination
from jplace._transfer.sending import send
from jplace._transfer.sources import check_tree


class Computation:
    """A call whose inputs are vars. Other arrays get a var of their own if they have to move."""

    def __init__(
        self, owner: object, fn: Callable[..., Any], args: tuple[Any, ...], place: Place
    ) -> None:
        self.place = place
        self.inputs: dict[Var, Var] = {}  # Each input, and the var that has its value on the place.
        self._fn = fn
        self._request = frames.current_stack()
        self._args = [self._taken(owner, f"argument {n}", arg) for n, arg in enumerate(args)]

    def _taken(self, owner: object, name: str, arg: Any) -> Any:
        if isinstance(arg, Var):
            self.inputs[arg] = arg
            return arg
        if _has_vars(arg):
            return _map(functools.partial(self._taken, owner, name), arg)
        if not _has_arrays(arg):
            return arg
        arg = check_tree(arg, numbers=False, opens_unknown=False).snapshot().unflatten()
        if needs_moving(arg, self.place):
            return self._taken(owner, name, Var(owner, arg, name))
        return arg

    def run(self, out: Var) -> None:
        result = self._fn(*map(self._value_of, self._args))
        # An input that `fn` hands back may be a copy that later calls share. Donating the result
        # must not take it from them.
        copies = [moved._value for var, moved in self.inputs.items() if var not in (moved, out)]
        shared = {id(leaf) for leaf in leaves_of(copies) if kind_of(leaf) is Kind.JAX}
        if shared and any(id(leaf) in shared for leaf in leaves_of(result)):
            result = _map(lambda x: copy(x, self.place) if id(x) in shared else x, result)
        outcomes.wait_until_ready(result, self._request)
        out._value = result

    def _value_of(self, arg: Any) -> Any:
        if isinstance(arg, Var):
            arg = self.inputs[arg]._value
        elif _has_vars(arg):
            return _map(self._value_of, arg)
        # Commits the value. That is a copy only if its producer left it on another place.
        return _put(arg, self.place)

    def mover(self, source: Var, moved: Var) -> Callable[[], None]:
        return functools.partial(_move, source, moved, self.place, self._request)


def _has_vars(arg: Any) -> bool:
    return any(isinstance(leaf, Var) for leaf in leaves_of(arg))


def _has_arrays(value: Any) -> bool:
    return any(kind_of(leaf) in ARRAYS for leaf in leaves_of(value))


def _map(fn: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree, opens_unknown=False)
    return structure.unflatten(list(map(fn, leaves)))


def _move(source: Var, moved: Var, place: Place, request: Stack | None) -> None:
    value = _put(source._value, place)
    outcomes.wait_until_ready(value, request)
    moved._value = value


def _put(value: Any, place: Place) -> Any:
    if not _has_arrays(value):
        return value
    return send(check_tree(value, numbers=False, opens_unknown=False), place_destination(place))


def needs_moving(value: Any, place: Place) -> bool:
    sharding = place.sharding
    for leaf in leaves_of(value):
        kind = kind_of(leaf)
        if kind in (Kind.NUMPY, Kind.DLPACK) or (kind is Kind.JAX and leaf.sharding != sharding):
            return True
    return False
