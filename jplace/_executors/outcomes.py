"""What every worker does with a job's result or error before it reports."""

import contextlib
import inspect
import traceback
from typing import Any

import jax

from jplace._backend.jax.frames import Stack
from jplace._base.trees.flatten import leaves_of
from jplace._base.trees.kinds import Kind, kind_of
from jplace._diagnose.oom import note
from jplace._memory import origins

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def wait_until_ready(result: Any, request: Stack | None) -> None:
    """Waits for the arrays in `result`, so that XLA's late errors are raised here."""
    arrays: list[jax.Array] = [a for a in leaves_of(result) if kind_of(a) is Kind.JAX]
    for array in arrays:
        if not array.is_deleted():
            array.block_until_ready()
    if request is not None:
        origins.credit(arrays, request)


def clear_frame_locals(error: BaseException) -> BaseException:
    """`error`, without the local variables of its frames, which would hold device memory.

    An out-of-memory error gets its note first, while those arrays are still alive.
    """
    note.explain(error)
    seen: set[int] = set()
    links: list[BaseException | None] = [error]
    while links:
        if (link := links.pop()) is None or id(link) in seen:
            continue
        seen.add(id(link))
        for frame, _ in traceback.walk_tb(link.__traceback__):
            if not frame.f_code.co_flags & _RESUMABLE:  # Clearing would close a generator.
                with contextlib.suppress(RuntimeError):  # Still running.
                    frame.clear()
        links += link.__cause__, link.__context__
        if isinstance(link, BaseExceptionGroup):
            links += link.exceptions
    return error
