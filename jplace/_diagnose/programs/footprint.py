"""What a program asks one device for: XLA's figures, and the arrays that go in and come out."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from jplace._backend.jax import hlo
from jplace._backend.jax.arrays import is_key
from jplace._backend.jax.executables import Executable, Sizes
from jplace._backend.jax.hlo import HloType


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Pinned arrays are in `sizes.host` alone. The types are None if JAX does not give them."""

    sizes: Sizes
    arguments: tuple[HloType, ...] | None = None
    # The sizes of the results that reuse no donated buffer.
    new_results: tuple[int, ...] | None = None

    @property
    def total_bytes(self) -> int:
        sizes = self.sizes
        return sizes.arguments + sizes.results - sizes.donated + sizes.temporaries

    def match(self, arrays: Iterable[Any]) -> tuple[list[int], list[Any]]:
        """Pairs arguments with `arrays` by type.

        Returns each argument's size (0 if it was matched), and the unmatched arrays.
        """
        if self.arguments is None:
            present = sum(_shard_bytes(array) for array in arrays)
            return [max(0, self.sizes.arguments - present)], []
        wanted = collections.defaultdict(list)
        for position, type_ in enumerate(self.arguments):
            wanted[type_.shape, type_.dtype].append(position)
        missing, others = [type_.nbytes for type_ in self.arguments], []
        for array in arrays:
            if positions := wanted[_shard_type(array)]:
                missing[positions.pop()] = 0
            else:
                others.append(array)
        return missing, others

    def allocations(self, missing: list[int]) -> list[int]:
        """The sizes that a call allocates, in order."""
        results = self.sizes.results - self.sizes.donated
        arrays = sorted(self.new_results or (), reverse=True)
        return [*missing, *arrays, max(0, results - sum(arrays)), self.sizes.temporaries]


def _shard_type(array: Any) -> tuple[tuple[int, ...], str]:
    shape = tuple(array.sharding.shard_shape(array.shape))
    if is_key(array.dtype):
        return (*shape, array.dtype.itemsize // 4), "uint32"
    return shape, str(array.dtype)


def _shard_bytes(array: Any) -> int:
    return int(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize)


def footprint_of(sizes: Sizes, executable: Executable) -> Footprint:
    with contextlib.suppress(Exception):  # `profile_of` reports the error.
        return _with_types(sizes, executable.module)
    return Footprint(sizes)


def _with_types(sizes: Sizes, module: hlo.Message) -> Footprint:
    arguments = [hlo.array_type(shape) for shape in module.signature.parameters]
    results = hlo.array_types(module.signature.result)
    donated = {entry.output[0] if entry.output else 0 for entry in module.donations.entries}
    if not sizes.host:  # The CPU client counts pinned arrays with the device's.
        pinned = [
            sum(each.nbytes for each in types if each.is_on_host)
            for types in (arguments, results, [results[n] for n in donated])
        ]
        sizes = sizes._replace(
            arguments=sizes.arguments - pinned[0],
            results=sizes.results - pinned[1],
            donated=sizes.donated - pinned[2],
            host=pinned[0] + pinned[1] - pinned[2],
        )
    new = [each for n, each in enumerate(results) if n not in donated]
    return Footprint(
        sizes,
        tuple(each for each in arguments if not each.is_on_host),
        tuple(each.nbytes for each in new if not each.is_on_host),
    )
