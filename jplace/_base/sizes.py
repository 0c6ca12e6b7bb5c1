"""Sizes and counts as people type them."""

import numbers
import re
from decimal import Decimal
from typing import TypeAlias

from jplace._base.errors import SettingsError

Size: TypeAlias = int | str

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SIZE = re.compile(r"((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*([a-z]*)", re.ASCII)


def parse_size(value: object, what: str, *, allow_zero: bool = False) -> int:
    """The bytes in `value`; `what` names the argument in the error."""
    nbytes = _bytes_in(value)
    if nbytes is None:
        raise SettingsError(
            f"{what}={value!r} is not a size. Give whole bytes, or a number with a unit such as "
            "'512MiB', '1.5 GB' or '4g'."
        )
    if nbytes < (0 if allow_zero else 1):
        raise SettingsError(
            f"{what}={value!r} is too small: it must be "
            f"{'zero or more' if allow_zero else 'at least one byte'}. Give a size like '512MiB'."
        )
    return nbytes


def _bytes_in(value: object) -> int | None:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and (match := _SIZE.fullmatch(" ".join(value.lower().split()))):
        number, unit = Decimal(match[1]), _UNITS.get(match[2])
        # "1.5" is a forgotten unit, not one byte.
        if unit is not None and (unit > 1 or number == int(number)):
            return int(number * unit)
    return None


def parse_count(value: object, what: str, *, least: int = 1, most: int | None = None) -> int:
    """A whole number within bounds; `what` names the argument in the error."""
    count = None
    if (isinstance(value, numbers.Integral) and not isinstance(value, bool)) or (
        isinstance(value, str) and value.strip().isdecimal()
    ):
        count = int(value)
    if count is None or count < least or (most is not None and count > most):
        bounds = f"of {least} or more" if most is None else f"from {least} to {most}"
        raise SettingsError(f"{what}={value!r} is not allowed. Give a whole number {bounds}.")
    return count


def format_bytes(nbytes: int | None) -> str:
    if nbytes is None:
        return "unknown"
    size = float(nbytes)
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1023.95 or unit == "TiB":
            break
        size /= 1024
    return f"{nbytes} B" if unit == "B" else f"{size:.1f} {unit}"
