"""Finds the arrays in objects that are no containers, and so pass through a transfer."""

import functools
import itertools
import types
from typing import Any

import jax

from jplace._base.trees.containers import attributes, is_container_type
from jplace._base.trees.kinds import ARRAYS, derives_from, kind_of

# Every transfer searches, so keep it shallow: the object may be a tokenizer with its vocabulary.
_DEPTH, _MOST_ITEMS = 2, 4


def why_left_behind(leaf: Any) -> str | None:
    """If the leaf hides an array, a description of the leaf and the fix, for a warning."""
    cls: type = type(leaf)
    if not _is_opaque(cls):
        is_ref = cls is not str and isinstance(leaf, jax.Ref)
        return "a mutable reference, which JAX cannot move. Move ref[...]" if is_ref else None
    if derives_from(cls, "torch", "Module"):
        return f"a torch module ({cls.__name__}), which JAX cannot run. Move its state_dict()"
    for name, value in _contents(leaf).items():
        if _shows_array(value, _DEPTH):
            return (
                f"a {cls.__name__}, which is no container, so the arrays in its .{name} are "
                "neither moved nor copied. Make it a dataclass, or register it with jax.tree_util"
            )
    return None


@functools.lru_cache(maxsize=512)
def _is_opaque(cls: Any) -> bool:
    """Whether its instances could hide data. JAX's own, such as a mesh, hide none."""
    is_jaxs = cls.__module__.partition(".")[0] in ("jax", "jaxlib")
    return not (is_jaxs or is_container_type(cls) or issubclass(cls, (str, type, types.ModuleType)))


def _contents(value: Any) -> dict[str, Any]:
    if isinstance(value, functools.partial):
        return {"args": value.args, "keywords": value.keywords}
    return attributes(value)


def _shows_array(value: Any, depth: int) -> bool:
    cls: type = type(value)
    if kind_of(value) in ARRAYS:
        return True
    if not depth:
        return False
    if cls in (list, tuple, dict):
        inside = list(itertools.islice(value.values() if cls is dict else value, _MOST_ITEMS))
    else:
        is_object = _is_opaque(cls) or is_container_type(cls)
        inside = list(_contents(value).values()) if is_object else []
    return any(_shows_array(each, depth - 1) for each in inside)
