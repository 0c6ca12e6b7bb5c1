"""The other processes on a card."""

import contextlib
import os
from typing import NamedTuple

import psutil

from jplace._backend.cuda import nvml
from jplace._base.sizes import format_bytes


class OtherProcess(NamedTuple):
    pid: int
    nbytes: int | None
    name: str | None
    user: str | None

    def __str__(self) -> str:
        details = ", ".join(filter(None, (self.name, self.user)))
        who = f"process {self.pid} ({details})" if details else f"process {self.pid}"
        return who if self.nbytes is None else f"{who} holds {format_bytes(self.nbytes)}"


def others_on(card: nvml.Card, own_bytes: int = 0) -> list[OtherProcess]:
    """The largest first. `own_bytes` is the least that this process is known to hold there."""
    held = nvml.processes(card.uuid)
    if os.getpid() in held:
        del held[os.getpid()]
    elif own_bytes:  # In a container NVML gives the host's ids, so one of them is this process.
        large_enough = [pid for pid in held if (held[pid] or 0) >= own_bytes]
        if large_enough:
            del held[min(large_enough, key=lambda pid: held[pid] or 0)]
    found = [_described(pid, nbytes) for pid, nbytes in held.items()]
    return sorted(found, key=lambda each: -(each.nbytes or 0))


def _described(pid: int, nbytes: int | None) -> OtherProcess:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return OtherProcess(pid, nbytes, process.name(), process.username())
    return OtherProcess(pid, nbytes, None, None)
