"""The call stacks that JAX records with its arrays."""

import contextlib
import pathlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax

from jplace._backend.jax.fast_paths import expect, fast_path

Stack: TypeAlias = Any  # Hashable, and holds code objects only: no frames, so no variables.
_CALLBACK_FILES = [("jax", "_src", "callback.py"), ("jax", "_src", "debugging.py")]


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number} in {self.function}"


@fast_path("raw call stacks")
def _RAW() -> Callable[[], Stack | None]:
    from jaxlib import _jax

    current: Callable[[], Stack | None] = _jax.Traceback.get_traceback
    if (stack := current()) is not None:
        expect(_raw_line(*next(zip(*stack.raw_frames(), strict=True))).number, "records lines")
    return current


def current_stack() -> Stack | None:
    if (current := _RAW.found) is not None:
        return current()
    with contextlib.suppress(ImportError, AttributeError):
        from jax.extend import source_info_util

        return source_info_util.current().traceback
    return None


def stack_of(leaf: object) -> Stack | None:
    return stack_of_array(leaf) if isinstance(leaf, jax.Array) else None


def stack_of_array(array: jax.Array) -> Stack | None:
    return getattr(array, "traceback", None)


def lines(stack: Stack | None, is_wanted: Callable[[str], bool]) -> Iterator[Line]:
    """The calls in files that are wanted, innermost first."""
    if stack is not None and _RAW.found is not None:
        calls = zip(*stack.raw_frames(), strict=True)
        return (_raw_line(code, at) for code, at in calls if is_wanted(code.co_filename))
    return (
        Line(frame.file_name, frame.line_num, frame.function_name.rpartition(".")[2])
        for frame in getattr(stack, "frames", ())
        if is_wanted(frame.file_name)
    )


def _raw_line(code: Any, instruction: int) -> Line:
    numbers = (number for start, end, number in code.co_lines() if start <= instruction < end)
    return Line(code.co_filename, next(numbers, None) or 0, code.co_name)


def is_in_callback() -> bool:
    """Whether JAX runs this code for a compiled program, which cannot end before it has."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return any(pathlib.PurePath(file).parts[-3:] in _CALLBACK_FILES for file in files)
