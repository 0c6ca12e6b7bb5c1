"""Chrome's trace format, for Perfetto: a row per worker of a lane, a slice per operation."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterable
from typing import Any, TextIO

from jplace._executors.engine.variables import Var


class Span:
    def __init__(self, name: str, reads: Iterable[Var], writes: Iterable[Var], row: str) -> None:
        self.row = row
        self.name = name
        self.details: dict[str, Any] = {
            "reads": [var.name for var in reads],
            "writes": [var.name for var in writes],
            "status": "running",
        }
        self.began = time.perf_counter()
        self.ended: float | None = None

    def end(self, status: str) -> None:
        self.ended = time.perf_counter()
        self.details["status"] = status


class ChromeTrace:
    def __init__(self) -> None:
        self._origin = time.perf_counter()
        self._spans: list[Span] = []

    def begin(
        self, name: str, reads: Iterable[Var], writes: Iterable[Var], on_worker: bool
    ) -> Span:
        row = threading.current_thread().name.removeprefix("jplace ") if on_worker else "caller"
        span = Span(name, reads, writes, row)
        self._spans.append(span)
        return span

    def write(self, file: TextIO) -> None:
        spans, now, pid = list(self._spans), time.perf_counter(), os.getpid()
        rows = {row: tid for tid, row in enumerate(sorted({span.row for span in spans}), start=1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": row}}
            for row, tid in rows.items()
        ]
        events += [
            {
                "ph": "X",
                "name": span.name,
                "pid": pid,
                "tid": rows[span.row],
                "ts": round((span.began - self._origin) * 1e6, 3),
                "dur": round(((span.ended or now) - span.began) * 1e6, 3),
                "args": span.details,
            }
            for span in spans
        ]
        json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)
