"""The host's memory, within the container's limit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")
# The limit's file, the usage's file, and the statistic for file cache that can be dropped.
_V2 = ("memory.max", "memory.current", "inactive_file")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")

_last_total = 0


def memory() -> tuple[int, int]:
    """(available, total) bytes."""
    global _last_total
    machine = psutil.virtual_memory()
    available, total = machine.available, machine.total
    for folder, (limit_file, usage_file, cache_key) in _control_groups():
        with contextlib.suppress(OSError, ValueError):  # No such controller, or a limit of "max".
            limit = int((folder / limit_file).read_text())
            total = min(total, limit)
            used = int((folder / usage_file).read_text()) - _statistic(folder, cache_key)
            available = min(available, max(0, limit - used))
    _last_total = total
    return min(available, total), total


def total_bytes() -> int:
    """The total as last read, for callers that cannot afford to read it each time."""
    return _last_total or memory()[1]


def _statistic(folder: Path, key: str) -> int:
    with contextlib.suppress(OSError, ValueError):
        words = (folder / "memory.stat").read_text().split()
        return int(words[words.index(key) + 1])
    return 0


def _control_groups() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """This process's groups and their ancestors, any of which may hold the limit."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, files = (_ROOT / "memory", _V1) if controllers else (_ROOT, _V2)
        group = Path(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            yield root / ancestor, files
