"""CUDA_VISIBLE_DEVICES as the user left it, and hiding cards where JAX cannot select them.

JAX 0.11.2 starts on the cards that its option names, but compiles nothing for one whose number is
past their count. There jplace hides the others from CUDA, and keeps the user's value in a second
variable, so that it and its child processes go on counting the cards as the user does.
"""

import json
import os
from collections.abc import Sequence

import jax

VARIABLE = "CUDA_VISIBLE_DEVICES"
_RECORD = "_JPLACE_HIDDEN_FROM"

jax_cannot_select = (0, 11) <= jax.__version_info__ < (0, 12, 1)


def _record() -> tuple[str | None, list[int]] | None:
    """The user's value and the selection, if the variable is still the one that jplace wrote."""
    written, users, ids = json.loads(os.environ.get(_RECORD, "[null, null, null]"))
    return (users, ids) if ids and written == os.environ.get(VARIABLE) else None


def users_value() -> str | None:
    return record[0] if (record := _record()) else os.environ.get(VARIABLE)


def hidden_but() -> list[int] | None:
    return record[1] if (record := _record()) else None


def needs_hiding(ids: Sequence[int]) -> bool:
    return _record() is not None or (jax_cannot_select and ids[-1] >= len(ids))


def variables_that_leave(ids: Sequence[int]) -> dict[str, str]:
    users = users_value()
    names = [name.strip() for name in users.split(",")] if users is not None else None
    written = ",".join(str(n) if names is None else names[n] for n in ids)
    return {VARIABLE: written, _RECORD: json.dumps([written, users, list(ids)])}
