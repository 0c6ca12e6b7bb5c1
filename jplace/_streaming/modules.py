"""Flax NNX modules across the trace, by the protocol that NNX's own transformations use."""

import contextlib
import importlib
import threading
from collections.abc import Iterator
from typing import Any

_TAG = "jplace.offload"
# NNX empties a module for a moment as it updates it, and several functions may share one.
_lock = threading.RLock()


def _nnx() -> Any:
    return importlib.import_module("flax.nnx")


@contextlib.contextmanager
def tracking(has_modules: bool) -> Iterator[None]:
    """Within it, `merge` outside the trace updates the modules that `split` took apart."""
    with _nnx().update_context(_TAG) if has_modules else contextlib.nullcontext():
        yield


def split(modules: Any, *, is_tracked: bool = True) -> tuple[Any, Any]:
    """The static part, and a tree of the arrays. Its first keys are those of `modules`."""
    with _lock, _nnx().split_context(_TAG if is_tracked else None) as context:
        static, state = context.split(modules)
    return static, state


def merge(static: Any, state: Any, *, is_inside: bool, is_tracked: bool = True) -> Any:
    arguments = (_TAG, is_inside) if is_tracked else ()
    with _lock, _nnx().merge_context(*arguments) as context:
        return context.merge(static, state)
