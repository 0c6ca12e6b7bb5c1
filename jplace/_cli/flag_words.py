"""Flags from the command line and from `--flagfile`, each checked and spelled `--name=value`.

absl reads such files too, but stops in silence at a line that does not start with a dash.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jplace._base.errors import SettingsError, suggestion
from jplace._cli.usage import UsageError

_FILE, _ALLOW_UNKNOWN = "flagfile", "undefok"  # absl's own two, which are not among its flags.
_COMMENT = re.compile(r"(^|\s)(#|//).*")
_NAME_AND_VALUE = re.compile(r"([^\s=]*)(?:\s*=\s*|\s+)(.*)")


class Given(NamedTuple):
    name: str
    value: str | None
    where: str = ""  # Opens an error about it: the file and line.


def take(values: Any, words: list[str]) -> Given:
    """Removes the first flag from a command line, with its value if that is the next word."""
    name, has_value, value = words.pop(0).partition("=")
    name = _without_dashes(name)
    if not has_value and _needs_value(values, name) and words:
        return Given(name, words.pop(0))
    return Given(name, value if has_value else None)


def checked(values: Any, given: list[Given]) -> list[str]:
    """The words for absl to parse, with each file's flags in its place."""
    flags = list(_with_files(values, given, ()))
    lists = [flag.value or "" for flag in flags if flag.name == _ALLOW_UNKNOWN]
    allowed = {no + name.strip() for name in ",".join(lists).split(",") for no in ("", "no")}
    return [
        _spelled(values, flag)
        for flag in flags
        if flag.name != _ALLOW_UNKNOWN
        and (_is_known(values, flag.name) or not flag.name or flag.name not in allowed)
    ]


def _spelled(values: Any, flag: Given) -> str:
    name, value, where = flag
    if not _is_known(values, name):
        close = suggestion(f"--{name}", (f"--{each}" for each in values)) if name else ""
        raise UsageError(f"{where}{'--' + name!r} is not a flag.{close} See jplace --help.")
    if value is None:
        return f"--{name}"
    if name not in values:
        raise UsageError(f"{where}--{name} takes no value, got {value!r}. Leave that out.")
    try:
        values[name].parser.parse(value)
    except SettingsError as error:
        raise UsageError(f"{where}{error}") from error
    except ValueError as error:  # From absl's own parser of switches.
        raise UsageError(
            f"{where}--{name}={value!r} is neither on nor off. Give true or false."
        ) from error
    return f"--{name}={value}"


def _with_files(values: Any, given: list[Given], reading: tuple[Path, ...]) -> Iterator[Given]:
    for flag in given:
        if flag.value is None and _needs_value(values, flag.name):
            raise UsageError(
                f"{flag.where}Missing value for --{flag.name}. Write --{flag.name}=VALUE."
            )
        if flag.name != _FILE:
            yield flag
        elif flag.value:  # As in absl, an empty value names no file.
            path = Path(os.path.expanduser(flag.value))
            inside = _flags_in(values, _read(path, flag.where), path)
            if path.resolve() in reading:
                raise UsageError(f"{flag.where}{str(path)!r} includes itself. Remove this line.")
            yield from _with_files(values, inside, (*reading, path.resolve()))


def _read(path: Path, where: str) -> str:
    cannot = f"{where}The flags file {str(path)!r} cannot be read"
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{cannot}: line {line} is not UTF-8. Save it as UTF-8.") from error
    except OSError as error:
        raise UsageError(
            f"{cannot}: {error.strerror}. Give the path of a text file, from the working directory."
        ) from error


def _flags_in(values: Any, text: str, path: Path) -> list[Given]:
    found: list[Given] = []
    for number, line in enumerate(text.split("\n"), 1):
        where = f"{path}, line {number}: "
        if "\0" in line:
            raise UsageError(f"{where}It has a NUL byte, as UTF-16 does. Save the file as UTF-8.")
        for item in filter(None, re.split(r"\s+(?=--)", _COMMENT.sub("", line).strip())):
            last = found[-1] if found else None
            awaits = last and last.value is None and _needs_value(values, last.name)
            if awaits and not item.startswith("-"):  # As absl: a value on the line after its flag.
                found[-1] = found[-1]._replace(value=_unquoted(item))
            elif parts := _NAME_AND_VALUE.fullmatch(item):
                found.append(Given(_without_dashes(parts[1]), _unquoted(parts[2]), where))
            else:
                found.append(Given(_without_dashes(item), None, where))
    return found


def _without_dashes(word: str) -> str:
    return word.removeprefix("-").removeprefix("-")


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] in "'\"" else value


def _needs_value(values: Any, name: str) -> bool:
    return name in (_FILE, _ALLOW_UNKNOWN) or (name in values and not values[name].boolean)


def _is_known(values: Any, name: str) -> bool:
    switch = name.removeprefix("no")
    return name in values or (switch in values and values[switch].boolean)
