"""A future whose lock an interrupt cannot leave held: that would block its worker forever."""

import concurrent.futures
from typing import Any, TypeVar

from jplace._base.lifetime.monitor import Monitor

_T = TypeVar("_T")


class Future(concurrent.futures.Future[_T]):
    _condition: Any

    def __init__(self) -> None:
        super().__init__()
        self._condition = Monitor()

    def result(self, timeout: float | None = None) -> _T:
        try:
            self._wait(timeout)
            return super().result()
        finally:
            self = None  # type: ignore[assignment]  # The error's traceback holds this frame.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception()

    def _wait(self, timeout: float | None) -> None:
        with self._condition:
            if not self._condition.wait_for(self.done, timeout):
                raise TimeoutError

    def claim(self) -> bool:
        """`set_running_or_notify_cancel`, but safe to repeat: only the first call can give True."""
        with self._condition:
            return self._state in ("PENDING", "CANCELLED") and self.set_running_or_notify_cancel()
