"""A call's arguments: the arrays and numbers that are traced, and a key for all that is static."""

import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import keystr, tree_flatten, tree_flatten_with_path

from jplace._base.errors import ArgumentError, TransferError, UnsupportedError
from jplace._base.trees.flatten import flatten, key_paths
from jplace._base.trees.kinds import PYTHON_NUMBERS, Kind, is_array, is_nnx, kind_of, nnx_is_in_use
from jplace._base.trees.nnx import module_lock
from jplace._base.trees.structure import Path
from jplace._offload.front import callee, nnx_modules, statics
from jplace._offload.front.options import Options
from jplace._transfer import leaves as checks
from jplace._transfer.mapped_files import require_unchanged

_PLAIN_NUMPY = (np.ndarray, np.memmap)


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    weak: bool


class _Named:
    """An argument that is named static. It is one leaf, whatever it holds."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class Arguments:
    """Flattens (the callee's modules, args, kwargs), and then the state of the NNX modules."""

    def __init__(
        self, function: Any, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.function, self._options = function, options
        if static := options.static.keys(len(args)):
            args = tuple(_Named(x) if n in static else x for n, x in enumerate(args))
            kwargs = {name: _Named(x) if name in static else x for name, x in kwargs.items()}
        self._tree = callee.modules_of(function), args, kwargs
        self._is_leaf = is_nnx if nnx_is_in_use() else None
        self.leaves, self._structure = flatten(self._tree, True, self._is_leaf, traced=True)
        self.own_count = len(self.leaves)  # The others are the modules'.
        self.module_positions = (
            [n for n, x in enumerate(self.leaves) if is_nnx(x)] if self._is_leaf else []
        )
        self.modules_static: Any = None
        self.state_structure: Any = None

    def call(self, leaves: list[Any]) -> Any:
        """Calls the function with these in place of its own leaves."""
        given = [leaf.value if type(leaf) is _Named else leaf for leaf in leaves[: self.own_count]]
        modules, args, kwargs = self._structure.unflatten(given)
        return callee.with_modules(self.function, modules)(*args, **kwargs)

    def update_modules(self, static: Any, state: Any) -> list[Any]:
        """Writes a call's changes to the caller's NNX modules. Gives the ones that it returns."""
        with module_lock:
            order = callee.order_of(self._tree[0])
            _, returned = nnx_modules.merge(
                static, state, is_inside=False, is_tracked=bool(self.module_positions)
            )
            callee.reorder(self._tree[0], order)
        return returned  # type: ignore[no-any-return]

    def detach_outer_modules(self) -> list[int]:
        """Puts copies in place of the NNX modules from outside the current transformation.

        Returns their positions. Call it before `read`.
        """
        outer = [n for n in self.module_positions if not nnx_modules.can_change(self.leaves[n])]
        if outer:
            copies = nnx_modules.clone([self.leaves[n] for n in outer])
            for position, copy in zip(outer, copies, strict=True):
                self.leaves[position] = copy
        return outer

    def read(self, *, is_staged: bool = False) -> None:
        """Raises for a leaf that can be neither traced nor static.

        Args:
          is_staged: whether the call is part of its caller's program. Its arrays' types then keep
            what they say of a mesh.
        """
        self.is_staged = is_staged
        if self.module_positions:
            self.modules_static, self._state = nnx_modules.split(
                [self.leaves[n] for n in self.module_positions]
            )
            found, self.state_structure = tree_flatten(self._state)
            self.leaves += found
        require_unchanged(self.leaves)
        self.positions: list[int] = []  # Of the arrays among the leaves.
        self.arrays: list[Any] = []
        self.types: list[ArrayType] = []
        static: list[Hashable] = []
        for position, leaf in enumerate(self.leaves):
            try:
                found_array = _as_array(leaf)
            except checks.BadLeafError as reason:
                hint = f" {self.static_hint([position])}" * (type(leaf) is int)
                raise TransferError(f"{self.name_of(position)} {reason}{hint}") from None
            if found_array is not None:
                self.positions.append(position)
                self.arrays.append(found_array[0])
                self.types.append(found_array[1])
            elif not is_nnx(leaf):
                static.append(self._static(position, leaf))
        try:
            structure = statics.structure_key(self._structure)
        except statics.NotStaticError as reason:
            raise UnsupportedError(
                f"An element of an array of objects {reason}. Take that array out of the arguments."
            ) from None
        self._on_mesh = tuple(_types_on_a_mesh(self.arrays)) if is_staged else ()
        self.key = (  # With `modules_static`, which may not be hashable.
            (structure, self.state_structure, self._on_mesh),
            (tuple(self.positions), tuple(self.types), tuple(static), self._refs()),
        )

    def abstract_values(self) -> list[Any]:
        """The types to trace with."""
        on_mesh = dict(self._on_mesh)
        return [
            on_mesh.get(n) or jax.ShapeDtypeStruct(shape, dtype, weak_type=weak)
            for n, (shape, dtype, weak) in enumerate(self.types)
        ]

    def operands(self) -> list[Any]:
        """The arrays as JAX takes them, with their weak types and with a Ref's value."""
        return [
            x[...] if isinstance(x, jax.Ref) else x.item() if t.weak and _is_numpy(x) else x
            for x, t in zip(self.arrays, self.types, strict=True)
        ]

    def _static(self, position: int, leaf: Any) -> Hashable:
        if type(leaf) is _Named:
            if kind_of(leaf.value) is Kind.TRACER:
                raise ArgumentError(
                    f"{self.name_of(position)} is named static, but is traced by a transformation "
                    "around the call, such as jax.eval_shape. Bind it with functools.partial."
                )
            if (error := statics.why_unhashable(leaf.value)) is not None:
                raise ArgumentError(
                    f"{self.name_of(position)} is named static, but cannot be hashed ({error}). "
                    "Use a tuple or a frozen dataclass. Arrays cannot be static."
                )
            return statics.named_key(leaf.value)
        try:
            return statics.key_of(leaf)
        except statics.NotStaticError as reason:
            path, way_out = self.paths[position], statics.way_out(leaf)
            if path[0].idx and len(path) == 2 and statics.why_unhashable(leaf) is None:
                way_out += f" If it never changes, name it static: {self._option([position])}."
            raise UnsupportedError(f"{self.name_of(position)} {reason}. {way_out}") from None

    def _refs(self) -> tuple[int, ...]:
        first: dict[int, int] = {}
        for position, array in zip(self.positions, self.arrays, strict=True):
            if isinstance(array, jax.Ref) and first.setdefault(id(array), position) != position:
                raise TransferError(
                    f"{self.name_of(first[id(array)])} and {self.name_of(position)} are the same "
                    "Ref, so one update would be lost. Pass it once."
                )
        return tuple(first.values())

    @functools.cached_property
    def paths(self) -> list[Path]:
        """The key path of each leaf. A path into a module's state starts with the module's path."""
        found = key_paths(self._tree, self._structure, self._is_leaf)
        if self.state_structure is not None:
            for (number, *path), _ in tree_flatten_with_path(self._state)[0]:
                found.append((*found[self.module_positions[number.key]], *path))
        return found

    def name_of(self, position: int) -> str:
        part, *path = self.paths[position]
        return ("fn", "args", "kwargs")[part.idx] + keystr(tuple(path[not part.idx :]))

    def parameter_path(self, position: int) -> str:
        """Like `name_of`, but from the name of the function's parameter where that is known."""
        parameter = self._parameter(position)
        if not isinstance(parameter, str):
            return self.name_of(position)
        return parameter + keystr(self.paths[position][2:])

    def _parameter(self, position: int) -> int | str | None:
        """Its name or, among `*args`, its position. None for a leaf of the callee."""
        if not self.paths[position][0].idx:
            return None
        key, names = _key_of(self.paths[position][1]), self._options.positional
        return names[key] if isinstance(key, int) and key < len(names) else key

    def numbers(self) -> list[int]:
        """The positions of the Python numbers that are traced."""
        own = enumerate(self.leaves[: self.own_count])
        return [position for position, leaf in own if type(leaf) in PYTHON_NUMBERS]

    def static_hint(self, positions: list[int]) -> str:
        """How to make those numbers static."""
        whole = [n for n in positions if len(self.paths[n]) == 2]
        if not whole:
            return (
                "To use a number as a size, an axis or a condition, pass it as an argument of its "
                "own, and name that in static_argnames."
            )
        return (
            "To use a number as a size, an axis or a condition, name its argument in "
            f"static_argnames, as in {self._option(whole)}."
        )

    def _option(self, positions: list[int]) -> str:
        # A float is seldom a size or a condition.
        first = self._parameter(min(positions, key=lambda n: type(self.leaves[n]) is float))
        return f"static_{'argnames' if isinstance(first, str) else 'argnums'}={first!r}"

    def donated(self) -> list[bool]:
        """For each array, whether it is in a donated argument."""
        wanted = self._options.donated.keys(len(self._tree[1]))
        paths = (self.paths[position] for position in self.positions)
        return [bool(path[0].idx) and _key_of(path[1]) in wanted for path in paths]


def _is_numpy(array: Any) -> bool:
    return isinstance(array, np.ndarray) and not array.ndim


def _types_on_a_mesh(arrays: list[Any]) -> Iterator[tuple[int, Any]]:
    for n, array in enumerate(arrays):
        if isinstance(array, jax.Array | jax.Ref):
            aval = getattr(aval := jax.typeof(array), "inner_aval", aval)
            if not aval.sharding.mesh.empty:
                yield n, aval


def _key_of(entry: Any) -> int | str:
    return entry.idx if hasattr(entry, "idx") else entry.key  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def _strong_type(shape: tuple[int, ...], dtype: Any) -> ArrayType:
    return ArrayType(shape, dtype, False)


def is_traced(leaf: Any) -> bool:
    """Whether it is an array or a number. A NumPy date or string is neither."""
    return is_array(leaf) or (kind_of(leaf) is Kind.SCALAR and not isinstance(leaf, np.generic))


def _as_array(leaf: Any) -> tuple[Any, ArrayType] | None:
    if type(leaf) in _PLAIN_NUMPY and leaf.dtype in checks.COMMON_DTYPES:  # Most weights.
        return leaf, _strong_type(leaf.shape, leaf.dtype)
    kind = kind_of(leaf)
    if kind is Kind.DLPACK:
        kind = kind_of(leaf := checks.from_dlpack(leaf))
        require_unchanged([leaf])
    if kind is Kind.JAX or kind is Kind.TRACER:
        if kind is Kind.JAX and leaf.is_deleted():
            checks.require_usable(leaf)
        return leaf, ArrayType(leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False))
    if isinstance(leaf, jax.ShapeDtypeStruct):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return leaf, ArrayType(leaf.shape, dtype, leaf.weak_type)
    if isinstance(leaf, jax.Ref):
        return leaf, ArrayType(leaf.shape, leaf.dtype, False)
    if not (kind is Kind.NUMPY or is_traced(leaf)):
        return None
    data, weak = (leaf, False) if type(leaf) is np.ndarray else checks.as_numpy(leaf)
    data = leaf if type(leaf) is np.memmap else data  # Caches find it again by identity.
    dtype = data.dtype if data.dtype in checks.COMMON_DTYPES else checks.device_dtype(data)
    return data, ArrayType(data.shape, dtype, weak)
