"""The errors of an engine that is never closed: there is no caller left to raise them to."""

import contextlib
import sys
import traceback
import weakref

from jplace._backend import devices
from jplace._executors import exiting
from jplace._executors.engine.variables import Failure

_alive: set[weakref.ref["Unseen"]] = set()


class Unseen:
    """Failures that no caller has seen, printed when this is collected or the process exits.

    Only the scheduler holds it: an error can refer to a var, and so to the scheduler.
    """

    def __init__(self) -> None:
        self.failures: dict[Failure, None] = {}
        _alive.add(weakref.ref(self, _alive.discard))

    def print(self) -> None:
        failures, self.failures = self.failures, {}
        for failure in failures:
            if not (devices.forked() or isinstance(failure.error, exiting.ExitingError)):
                text = "".join(traceback.format_exception(failure.as_first_raised()))
                with contextlib.suppress(OSError, ValueError, AttributeError):  # No stderr is left.
                    sys.stderr.write(_HEADING + text)

    __del__ = print


_HEADING = "jplace: an engine operation failed, and nobody waited for it:\n"


@exiting.after_work.append
def _print_all() -> None:
    for reference in _alive.copy():
        if (unseen := reference()) is not None:
            unseen.print()
