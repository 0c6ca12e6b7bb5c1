"""Interleaved timing, and the rows that every benchmark prints."""

import dataclasses
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any


def seconds_of(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def interleave(
    *calls: Callable[[], Any], rounds: int, self_timed: bool = False
) -> list[list[float]]:
    """Each call's seconds in each round, after one round of warming up. The order rotates.

    A `self_timed` call returns its own seconds, to leave its setting up out.
    """
    times: list[list[float]] = [[] for _ in calls]
    gc.collect()
    for turn in range(rounds + 1):
        for offset in range(len(calls)):
            n = (turn + offset) % len(calls)
            times[n].append(calls[n]() if self_timed else seconds_of(calls[n]))
    return [each[1:] for each in times]


@dataclasses.dataclass
class Row:
    work: str
    peer: str
    ours_seconds: float
    peer_seconds: float
    ratio: float
    meaning: str  # "speed": the peer's time over ours. "cost" or "size": ours over the peer's.
    target: float | None

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        return self.ratio >= self.target if self.meaning == "speed" else self.ratio <= self.target

    def __str__(self) -> str:
        bound = "at least" if self.meaning == "speed" else "at most"
        verdict = f" ({bound} {self.target}: {'met' if self.met else 'MISSED'})"
        times = f"; {_duration(self.ours_seconds)} against {_duration(self.peer_seconds)}"
        return (
            f"{self.work}: {self.ratio:.2f}x the {self.meaning} of {self.peer}"
            f"{'' if self.target is None else verdict}{'' if self.meaning == 'size' else times}"
        )


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def report(
    work: str,
    ours: list[float],
    peer: str,
    theirs: list[float],
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    is_cost: bool = False,
    per: int = 1,
) -> None:
    """Prints the median of the rounds' ratios; as JSON, if the command line says --json."""
    speed = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
    seconds = statistics.median(ours) / per, statistics.median(theirs) / per
    if at_most is None and not is_cost:
        row = Row(work, peer, *seconds, speed, "speed", at_least)
    else:
        row = Row(work, peer, *seconds, 1 / speed, "cost", at_most)
    _print(row)


def report_size(work: str, nbytes: int, whole: str, of: int, at_most: float | None = None) -> None:
    _print(Row(work, whole, 0, 0, nbytes / of, "size", at_most))


def _print(row: Row) -> None:
    print(json.dumps(vars(row)) if "--json" in sys.argv else row, flush=True)


def use_gpu() -> str:
    """A real GPU if the command line says --gpu, else a virtual one."""
    import jplace

    if "--gpu" not in sys.argv:
        jplace.configure(virtual_gpus=1, virtual_gpu_memory="8GiB")
    return "gpu:0"
