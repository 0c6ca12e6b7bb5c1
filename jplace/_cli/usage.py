"""Usage errors: one line on stderr, exit code 2, no traceback."""

import os
import sys

from jplace._cli import output


class UsageError(Exception):
    """The command line is wrong."""


def report(error: BaseException) -> int:
    output.tell(error)
    return 2


def exit_if_command(error: BaseException) -> None:
    """A bad variable fails `import jplace`, which the command goes through before its `main`."""
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    # While `python -m` imports a package, argv has "-m" where the module's name stood.
    module = sys.orig_argv[-len(sys.argv)] if program == "-m" else ""
    if program in ("jplace", "jplace.exe") or module in ("jplace", "-mjplace"):
        sys.exit(report(error))
