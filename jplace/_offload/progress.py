"""A bar on the terminal, for a first call that turns out to be long."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeVar

from jplace._base.lifetime.threads import import_off_main_thread

_T = TypeVar("_T")
_QUIET_S = 1.0
_REFRESH_S = 0.1


class Progress:
    """Starts no thread, and leaves nothing on the screen."""

    def __init__(self, name: str, *, is_wanted: bool = True) -> None:
        self._name = name
        self._is_wanted = is_wanted and sys.stderr is not None and sys.stderr.isatty()
        self._due = time.monotonic() + _QUIET_S
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def track(self, activity: str, items: Sequence[_T]) -> Iterator[_T]:
        for done, item in enumerate(items):
            if self._is_wanted and time.monotonic() >= self._due:
                self._show(activity, done, len(items))
                self._due = time.monotonic() + _REFRESH_S
            yield item

    def _show(self, activity: str, done: int, total: int) -> None:
        if self._bar is None:
            import_off_main_thread("rich.console", "rich.progress")
            from rich import console, progress  # Imported here: it would slow `import jplace`.

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                console=console.Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task("")
            self._bar.start()
        (task,) = self._bar.task_ids
        self._bar.update(task, description=f"{activity} {self._name}", completed=done, total=total)
        self._bar.refresh()
