"""A function written the plain way, its arguments' shapes, and what an expert makes of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Workload(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]  # Of ShapeDtypeStructs.
    expert: Callable[..., Any] | None = None
    expert_bytes: float | None = None  # Both directions together, in a steady call.
    donate: tuple[int, ...] = ()


def array(*shape: int, dtype: str = "float32") -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def size_of(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
