"""Every error is a `JplaceError` and the built-in type that a caller would catch anyway."""

import contextlib
import difflib
import os
import sys
import warnings
from collections.abc import Iterable

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")


class JplaceError(Exception):
    """Base class of jplace's errors. Each is also a built-in type, such as `ValueError`."""


class PlaceError(JplaceError, ValueError):
    """A place is misspelled, absent or of no use for the call, or targets do not match the data."""


class SettingsError(JplaceError, ValueError):
    """A setting, size or count is invalid, or comes too late to apply."""


class TransferError(JplaceError, ValueError):
    """A leaf cannot be moved intact, or `dtype` or `donate` is invalid."""


class OutOfMemoryError(JplaceError, MemoryError):
    """A transfer, an offloaded call or the smallest batch does not fit a device, limit or budget.

    XLA's own errors keep their type. `is_out_of_memory` knows both kinds.
    """


class EngineError(JplaceError, RuntimeError):
    """An engine, context, stream, prefetcher, store or offloaded function is misused or closed."""


class ArgumentError(EngineError, TypeError):
    """Work was handed over with an argument of the wrong type."""


class UnsupportedError(JplaceError, TypeError):
    """`offload` cannot run a function as it is written, or as it is called."""


class FallbackWarning(UserWarning):
    """A `PreferredMemory` was not granted; the text says why, and where the data went."""


def warn(text: str, category: type[Warning]) -> None:
    """Warns at the line that called jplace."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, category, stacklevel=level)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error, if one of `choices` is close to `word`."""
    close = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {close[0]!r}?" if close else ""


def annotate(error: BaseException, note: str) -> None:
    """Adds a note, once. An error that rejects notes, such as a frozen dataclass, is left as is."""
    with contextlib.suppress(Exception):
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def require_callable(fn: object) -> None:
    if not callable(fn):
        raise ArgumentError(
            f"Expected a function, got an object of type {type(fn).__name__}, which is not "
            "callable. Pass the function itself, not the result of calling it."
        )
