"""A call's arguments: the arrays among them, and a key for all that is static."""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial, keystr, tree_flatten, tree_flatten_with_path

from jplace._base.errors import ArgumentError, TransferError, UnsupportedError
from jplace._base.trees.kinds import Kind, is_array, is_nnx, kind_of, nnx_is_in_use
from jplace._offload.front import nnx_modules
from jplace._transfer import leaves as checks

_PLAIN_NUMPY = (np.ndarray, np.memmap)


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    weak: bool


class TracerArgumentError(Exception):
    """The call is under a transformation."""


class Arguments:
    """Flattens (the function if it holds arrays, args, kwargs), then its NNX modules' state."""

    def __init__(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tree = callee, args, kwargs
        self._is_leaf = is_nnx if nnx_is_in_use() else None
        self.leaves, self.structure = tree_flatten(self._tree, self._is_leaf)
        self.own_count = len(self.leaves)  # The others are the modules'.
        self.module_positions = (
            [n for n, x in enumerate(self.leaves) if is_nnx(x)] if self._is_leaf else []
        )
        self.modules_static: Any = None
        self.state_structure: Any = None

    def read(self) -> None:
        """Raises for a leaf that can be neither an array nor static."""
        if self.module_positions:
            self.modules_static, self._state = nnx_modules.split(
                [self.leaves[n] for n in self.module_positions]
            )
            found, self.state_structure = tree_flatten(self._state)
            self.leaves += found
        self.positions: list[int] = []  # Of the arrays among the leaves.
        self.arrays: list[Any] = []
        self.types: list[ArrayType] = []
        static = []
        for position, leaf in enumerate(self.leaves):
            try:
                found_array = _as_array(leaf, is_state=position >= self.own_count)
            except checks.BadLeafError as reason:
                raise TransferError(f"{self.name_of(position)} {reason}") from None
            if found_array is not None:
                self.positions.append(position)
                self.arrays.append(found_array[0])
                self.types.append(found_array[1])
            elif not is_nnx(leaf):
                static.append(self._static(position, leaf))
        structures = self.structure, self.modules_static, self.state_structure
        refs = tuple(n for n in self.positions if type(self.leaves[n]) is jax.Ref)
        self.key = *structures, tuple(self.positions), tuple(self.types), tuple(static), refs

    def _static(self, position: int, leaf: Any) -> object:
        if isinstance(leaf, float | complex):
            return repr(leaf)  # 0.0 == -0.0, and NaN != NaN.
        if isinstance(leaf, np.datetime64 | np.timedelta64):
            return leaf.dtype, leaf.tobytes()  # One minute == 60 seconds, and NaT != NaT.
        try:
            hash(leaf)
        except TypeError:
            raise UnsupportedError(
                f"{self.name_of(position)} is a {type(leaf).__name__}, which is neither an array "
                "nor a pytree. It would be static, but cannot be hashed. Pass its arrays in a "
                "dict, register its class with jax.tree_util, or bind it with functools.partial."
            ) from None
        return type(leaf), leaf

    @functools.cached_property
    def paths(self) -> list[tuple[Any, ...]]:
        """The key path of each leaf. A path into a module's state starts with the module's path."""
        found = [path for path, _ in tree_flatten_with_path(self._tree, self._is_leaf)[0]]
        if self.module_positions:
            for (number, *path), _ in tree_flatten_with_path(self._state)[0]:
                found.append((*found[self.module_positions[number.key]], *path))
        return found

    def name_of(self, position: int) -> str:
        part, *path = self.paths[position]
        return ("fn", "args", "kwargs")[part.idx] + keystr(tuple(path))

    def donated(self, numbers: Sequence[int], names: Sequence[str]) -> list[bool]:
        """For each array, whether it is in a donated argument."""
        count = len(self._tree[1])
        wanted = {(1, n + count if n < 0 else n) for n in numbers} | {(2, name) for name in names}
        paths = (self.paths[position] for position in self.positions)
        return [len(path) > 1 and (path[0].idx, _key_of(path[1])) in wanted for path in paths]


def _key_of(entry: Any) -> Any:
    return getattr(entry, "idx", getattr(entry, "key", None))


@functools.lru_cache(maxsize=1024)
def _strong_type(shape: tuple[int, ...], dtype: Any) -> ArrayType:
    return ArrayType(shape, dtype, False)


def _as_array(leaf: Any, *, is_state: bool) -> tuple[Any, ArrayType] | None:
    if type(leaf) in _PLAIN_NUMPY and leaf.dtype in checks.COMMON_DTYPES:  # Most weights.
        return leaf, _strong_type(leaf.shape, leaf.dtype)
    kind = kind_of(leaf)
    if kind is Kind.DLPACK:
        kind = kind_of(leaf := checks.from_dlpack(leaf))
    if kind is Kind.JAX:
        if leaf.is_deleted():
            checks.require_usable(leaf)
        return leaf, ArrayType(leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False))
    if kind is Kind.TRACER:
        raise TracerArgumentError
    if isinstance(leaf, jax.ShapeDtypeStruct):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return leaf, ArrayType(leaf.shape, dtype, leaf.weak_type)
    if isinstance(leaf, jax.Ref):
        return leaf, ArrayType(leaf.shape, leaf.dtype, False)
    # A number in an NNX variable is state, such as a count, and would be traced anew each time.
    is_data = kind is Kind.NUMPY or (kind is Kind.SCALAR and (is_state or is_array(leaf)))
    if not is_data:
        return None
    data, weak = (leaf, False) if type(leaf) is np.ndarray else checks.as_numpy(leaf)
    data = leaf if type(leaf) is np.memmap else data  # Caches find it again by identity.
    dtype = data.dtype if data.dtype in checks.COMMON_DTYPES else checks.device_dtype(data)
    return data, ArrayType(data.shape, dtype, weak)


def as_pytree(function: Any) -> Any:
    """The function as a pytree of the arrays that it holds, or None if it is not one."""
    if isinstance(function, types.MethodType) and _is_container(function.__self__):
        return Partial(function.__func__, function.__self__)
    if type(function) is functools.partial:
        inner = as_pytree(function.func)
        bound = jax.tree.leaves((function.args, function.keywords), is_nnx)
        if inner is not None or any(map(is_nnx, bound)):
            return Partial(
                operator.call,
                function.func if inner is None else inner,
                *function.args,
                **function.keywords,
            )
    return function if _is_container(function) else None


def _is_container(value: Any) -> bool:
    return is_nnx(value) or not jax.tree_util.all_leaves([value])


def donation_of(function: Callable[..., Any], given: Any) -> tuple[list[int], list[str]]:
    """Reads `donate_argnums`: the positions, and the names that they may be passed by."""
    try:
        each = [] if given is None else given if np.iterable(given) else [given]
        numbers = list(map(operator.index, each))
    except TypeError:
        numbers = None
    if numbers is None or any(isinstance(n, bool) for n in each):
        raise ArgumentError(
            f"donate_argnums={given!r} does not name arguments. Give a position, or several as in "
            "(0, 1)."
        )
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return numbers, []
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if all(p.kind is not p.VAR_POSITIONAL for p in parameters):
        for number in numbers:
            if not -len(positional) <= number < len(positional):
                raise ArgumentError(
                    f"donate_argnums={given!r} names argument {number}, but the function takes "
                    f"{len(positional)}: {', '.join(positional) or 'none'}. Count from 0."
                )
    return numbers, [positional[n] for n in numbers if 0 <= n < len(positional)]
