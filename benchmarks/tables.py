"""A benchmark's rows, and the tables that docs/performance.md makes of them."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Literal


@dataclasses.dataclass
class Row:
    work: str
    peer: str
    ratio: float
    # "speed": the peer's time over ours. "cost" or "size": ours over the peer's. "count": no peer.
    meaning: Literal["speed", "cost", "size", "count"]
    target: float | None = None
    ours_seconds: float | None = None
    peer_seconds: float | None = None
    nbytes: int | None = None

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        return self.ratio >= self.target if self.meaning == "speed" else self.ratio <= self.target

    def cells(self) -> list[str]:
        digits = 0 if self.meaning == "count" else 2 if self.ratio < 10 else 1
        figure = f"{self.ratio:z.{digits}f}"
        unit = {"speed": " times as fast", "cost": " times as long", "size": " of it", "count": ""}
        result = (figure if self.met else f"**{figure}**") + unit[self.meaning]
        bound = "at least" if self.meaning == "speed" else "at most"
        target = "" if self.target is None else f"{bound} {self.target:g}"
        return [self.work, self._amount(), self.peer, result, target]

    def _amount(self) -> str:
        if self.ours_seconds is not None:
            scale, unit = next(
                (each for each in ((1, "s"), (1e-3, "ms")) if self.ours_seconds >= each[0]),
                (1e-6, "µs"),
            )
            return f"{_short(self.ours_seconds / scale)} {unit}"
        return "" if self.nbytes is None else f"{_short(self.nbytes / 2**20)} MiB"


def _short(number: float) -> str:
    return f"{number:z,.{1 if abs(number) < 10 else 0}f}"


def line(cells: Sequence[str]) -> str:
    return "|" + "|".join(f" {cell} " if cell else " " for cell in cells) + "|"


def table(conditions: str, rows: Sequence[Row]) -> str:
    """A row with another peer for the same work leaves the work and its amount blank."""
    lines = [line([conditions, "Takes", "Beside", "Result", "Target"]), "|---" * 5 + "|"]
    for n, row in enumerate(rows):
        cells = row.cells()
        lines.append(line(["", "", *cells[2:]] if n and row.work == rows[n - 1].work else cells))
    return "\n".join(lines)


def with_table(page: str, heading: str, new: str) -> str:
    """`page`, with `new` in place of the first table under that heading."""
    found = re.search(rf"^#+ {re.escape(heading)}\n(?:(?![#|]).*\n)*((?:\|.*\n)+)", page, re.M)
    if found is None:
        raise LookupError(f"The page has no table under the heading {heading!r}.")
    return f"{page[: found.start(1)]}{new}\n{page[found.end(1) :]}"
