"""Flax NNX modules across the trace, by the protocol that NNX's own transformations use."""

import importlib
from collections.abc import Callable
from typing import Any

from jplace._base.lifetime.blocks import Block, Scope
from jplace._base.trees.nnx import module_lock

_TAG = "jplace.offload"


def _nnx() -> Any:
    return importlib.import_module("flax.nnx")


def tracking() -> Block[None]:
    """Within it, `merge` outside the trace updates the modules that `split` took apart."""
    return Block(_track)


def _track(scope: Scope) -> None:
    entered = [_nnx().update_context(_TAG)]
    entered[0].__enter__()
    scope.undo(_leave, entered)


def _leave(entered: list[Any]) -> None:
    if entered:
        entered.pop().__exit__(None, None, None)


def split(modules: Any, *, is_tracked: bool = True) -> tuple[Any, Any]:
    """The static part, and a tree of the arrays. Its first keys are those of `modules`."""
    with module_lock:
        context = _nnx().split_context(_TAG if is_tracked else None)
        return _within(context, lambda inside: inside.split(modules))  # type: ignore[no-any-return]


def can_change(module: Any) -> bool:
    """NNX lets a transformation change only the variables that were made under it."""
    nnx = _nnx()
    with module_lock:
        variables = [x for _, x in nnx.iter_graph(module) if isinstance(x, nnx.Variable)]
        try:
            for variable in variables:
                variable.set_raw_value(variable.get_raw_value())
        except importlib.import_module("flax.errors").TraceContextError:
            return False
    return True


def clone(modules: Any) -> Any:
    return merge(*split(modules, is_tracked=False), is_inside=True, is_tracked=False)


def merge(static: Any, state: Any, *, is_inside: bool, is_tracked: bool = True) -> Any:
    arguments = (_TAG, is_inside) if is_tracked else ()

    def merged() -> Any:
        return _within(_nnx().merge_context(*arguments), lambda inside: inside.merge(static, state))

    with module_lock:
        try:
            return merged()
        except KeyboardInterrupt:
            if not is_inside:  # The caller's modules would stay half updated, or empty.
                merged()
            raise


def _within(context: Any, work: Callable[[Any], Any]) -> Any:
    try:
        with context as inside:
            return work(inside)
    except KeyboardInterrupt:
        if (generator := getattr(context, "gen", None)) is not None:
            generator.close()  # Else it would pop NNX's stack later, under another call.
        raise
