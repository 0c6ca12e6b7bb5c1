"""Writing to a stdout or stderr that nobody may be reading."""

import contextlib
import errno
import os
import sys
from typing import TextIO

CLOSED_PIPE = 141  # What a shell gives for a command that SIGPIPE has ended.
WRITE_ERRORS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def tell(text: object, *, before: str = "") -> None:
    """Writes jplace's message to stderr. A failure to do so never changes the exit code."""
    if sys.stderr is not None:
        try:
            print(f"{before}jplace: {text}", file=sys.stderr, flush=True)
        except (OSError, ValueError):  # ValueError: a program has closed it.
            discard(sys.stderr)


def finish(code: int, failed_write: OSError | None = None) -> int:
    """Flushes now, since at exit Python would report a failure itself. Returns the exit code."""
    if isinstance(error := _flush(sys.stdout) or failed_write, BrokenPipeError):
        code = CLOSED_PIPE
    elif error is not None:
        tell(f"The output could not be written: {error.strerror}. Send it elsewhere.")
        code = 1
    _flush(sys.stderr)
    return code


def _flush(stream: TextIO | None) -> OSError | None:
    try:
        if stream is not None:
            stream.flush()
    except OSError as error:
        discard(stream)
        return error
    return None


def discard(stream: TextIO | None) -> None:
    """Sends what `stream` still holds, and all that follows, to the null device."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as null:
        if stream is not None:
            os.dup2(null.fileno(), stream.fileno())
