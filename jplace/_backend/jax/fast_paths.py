"""Each use of JAX's private names is a fast path: probed once, and off where JAX has changed.

A probe imports its names itself and tries them, so that no JAX release can stop `import jplace`.
Whoever uses a fast path takes a public route where `found` is None.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

DISABLE = "JPLACE_DISABLE_FAST_PATHS"

_T = TypeVar("_T")


def are_disabled() -> bool:
    return os.environ.get(DISABLE, "").strip().lower() not in ("", "0", "false", "no", "off")


class FastPath(Generic[_T]):
    """`probe` raises if JAX has changed, and gives None on a machine that has no use for it."""

    def __init__(self, name: str, probe: Callable[[], _T | None]) -> None:
        self.name = name
        self.why_off: str | None = None
        self._probe = probe
        _all.append(self)

    @functools.cached_property
    def found(self) -> _T | None:
        if are_disabled():
            self.why_off = f"{DISABLE} is set"
            return None
        try:
            return self._probe()
        except Exception as error:
            self.why_off = f"{type(error).__name__}: {error}".splitlines()[0]
            return None


_all: list[FastPath[Any]] = []


def fast_path(name: str) -> Callable[[Callable[[], _T | None]], FastPath[_T]]:
    return lambda probe: FastPath(name, probe)


def expect(holds: object, what: str) -> None:
    """For a probe: raises unless `holds`. A private name may still exist but behave differently."""
    if not holds:
        raise RuntimeError(f"this JAX no longer {what}")


def switched_off() -> dict[str, str]:
    """Why each fast path that is off is so, by name. Probes them all, so JAX must have started."""
    return {path.name: path.why_off for path in _all if path.found is None and path.why_off}
