"""Finds the host weights that a function closes over, so that it can be traced with tracers.

Otherwise NumPy would compute `weight.astype(...)` once, into a stale copy, and refuse
`table[tokens]`; and JAX would refuse a pinned weight. The user's own objects are not changed.
"""

import dis
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jplace._backend import devices
from jplace._base.trees.containers import CANNOT_FLATTEN
from jplace._base.trees.kinds import Kind, is_array, is_nnx, kind_of
from jplace._memory import origins
from jplace._transfer import leaves

_Build: TypeAlias = Callable[[Sequence[Any]], Any]  # A copy, with these in place of the weights.
_LEAST_INTEGER_BYTES = 4096  # Smaller ones are most often shapes and indices, for NumPy to use.


class Closure:
    def __init__(self, function: Any) -> None:
        self.weights: list[Any] = []
        # Keeps each value, so that its id is not reused.
        self._builds: dict[int, tuple[_Build | None, Any]] = {}
        self._copies: list[
            tuple[Any, Any]
        ] = []  # Each container that was built, and its structure.
        self._build = self._visit(function)

    def with_weights(self, weights: Sequence[Any]) -> Any:
        assert self._build is not None
        return self._build(weights)

    def was_changed(self) -> bool:
        """Whether the function has changed one of the copies, meaning to change the original."""
        return any(_contents(copy) != before for copy, before in self._copies)

    def _visit(self, value: Any) -> _Build | None:
        """None for a value that holds no weight."""
        if id(value) not in self._builds:
            self._builds[id(value)] = None, value  # For a function that calls itself.
            self._builds[id(value)] = self._open(value), value
        return self._builds[id(value)][0]

    def _open(self, value: Any) -> _Build | None:
        if kind_of(value) is not Kind.OTHER:
            if not _is_weight(value):
                return None
            self.weights.append(value)
            position = len(self.weights) - 1
            return lambda weights: weights[position]
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return self._around([value.__func__, value.__self__], lambda *x: types.MethodType(*x))
        if type(value) is functools.partial:
            parts = [value.func, value.args, value.keywords]
            return self._around(parts, lambda f, args, named: functools.partial(f, *args, **named))
        return self._container(value)

    def _around(self, parts: Sequence[Any], make: Callable[..., Any]) -> _Build | None:
        builds = list(map(self._visit, parts))
        if not any(builds):
            return None
        pairs = list(zip(builds, parts, strict=True))
        return lambda weights: make(*(build(weights) if build else x for build, x in pairs))

    def _container(self, value: Any) -> _Build | None:
        try:
            # NNX modules stay leaves: a copy would lose their updates.
            found, structure = jax.tree.flatten(value, is_nnx)
        except CANNOT_FLATTEN:
            return None
        if len(found) == 1 and found[0] is value:
            return None

        def make(*items: Any) -> Any:
            copy = _in_order_of(value, jax.tree.unflatten(structure, items))
            self._copies.append((copy, _contents(copy)))
            return copy

        return self._around(found, make)

    def _function(self, function: types.FunctionType) -> _Build | None:
        code = function.__code__
        if not origins.is_users(code.co_filename):
            return None
        instructions = list(_instructions(code))
        if any(each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for each in instructions):
            instructions = []  # It writes globals, so it must keep its module's own dict.
        read = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
        names = sorted(read & function.__globals__.keys())
        cells = function.__closure__ or ()
        held = [*map(_cell_contents, cells), *(function.__globals__[name] for name in names)]

        def make(defaults: Any, *values: Any) -> Any:
            pairs = zip(cells, held, values, strict=False)
            own_cells = tuple(
                cell if new is old else types.CellType(new) for cell, old, new in pairs
            )
            scope = function.__globals__
            if names:
                scope = scope | dict(zip(names, values[len(cells) :], strict=True))
            copy = types.FunctionType(code, scope, function.__name__, defaults, own_cells)
            copy.__kwdefaults__ = function.__kwdefaults__
            copy.__dict__ = function.__dict__
            return copy

        return self._around([function.__defaults__, *held], make)


def _is_weight(value: Any) -> bool:
    if kind_of(value) is Kind.JAX:
        return not value.is_deleted() and value.sharding.memory_kind == devices.PINNED_MEMORY
    if type(value) not in (np.ndarray, np.memmap) or not is_array(value):
        return False
    try:
        dtype = leaves.device_dtype(value)
    except leaves.BadLeafError:
        return False
    return leaves.is_float(dtype) or dtype.kind == "c" or value.nbytes >= _LEAST_INTEGER_BYTES


def _in_order_of(original: Any, copy: Any) -> Any:
    """JAX sorts a dict's keys, but the function may go through them in their own order."""
    if copy is original or type(copy) is not type(original):
        return copy
    if isinstance(copy, dict):
        for key in original:
            copy[key] = _in_order_of(original[key], copy.pop(key))
    elif isinstance(copy, list | tuple):
        for pair in zip(original, copy, strict=True):
            _in_order_of(*pair)
    return copy


def _contents(container: Any) -> tuple[list[int], Any]:
    found, structure = jax.tree.flatten(container, is_nnx)
    return list(map(id, found)), structure


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None
