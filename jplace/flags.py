"""jplace's settings as absl flags. Import this module, and they apply when absl parses them.

Each setting is `--jplace_NAME`. The fraction is also `--fraction_of_gpu_memory_to_use`, unless the
program has a flag of that name.
"""

from typing import Any

from absl import flags as _flags

from jplace._place.place import Place, PlaceLike
from jplace._settings.absl_flags import Parser, SettingFlags
from jplace._settings.table import FRACTION
from jplace._transfer.preferred import PreferredMemory

__all__ = ["DEFINE_place", "DEFINE_preferred_memory"]

_flags.disclaim_key_flags()  # So that absl files a program's flags under the program's module.
SettingFlags(_flags.FLAGS, bare=[FRACTION])


def DEFINE_place(
    name: str,
    default: PlaceLike | None,
    help: str,
    flag_values: _flags.FlagValues = _flags.FLAGS,
    **kwargs: Any,
) -> _flags.FlagHolder[Any]:
    """Defines an absl flag whose value is a `Place`. Parsing it does not start JAX.

    Args:
      name: the flag's name, without dashes.
      default: a `Place`, a text such as "gpu:1", or None.
      help: the flag's text in `--help`.
      flag_values: the absl `FlagValues` to define it in.
      **kwargs: as for absl's `flags.DEFINE`, such as `short_name` or `required`.

    Returns:
      absl's `FlagHolder`. Once flags are parsed, its `value` is a `Place` or None.

    Raises:
      absl.flags.IllegalFlagValueError: `default` is no place. Parsing a bad value raises it too.
      absl.flags.DuplicateFlagError: there is a flag of that name already.

    Example:
      >>> import jplace.flags
      >>> from absl import flags
      >>> values = flags.FlagValues()
      >>> place = jplace.flags.DEFINE_place("place", "cpu", "Where to compute.", values)
      >>> _ = values(["program", "--place=cuda:1"])
      >>> print(place.value)
      gpu:1
    """
    return _define(Parser(Place), name, default, help, flag_values, kwargs)


def DEFINE_preferred_memory(
    name: str,
    default: PreferredMemory | str | None,
    help: str,
    flag_values: _flags.FlagValues = _flags.FLAGS,
    **kwargs: Any,
) -> _flags.FlagHolder[Any]:
    """Defines an absl flag whose value is a `PreferredMemory`: gpu:N, pinned, cpu or default.

    Args:
      name: the flag's name, without dashes.
      default: a `PreferredMemory`, one of those texts, or None.
      help: the flag's text in `--help`.
      flag_values: the absl `FlagValues` to define it in.
      **kwargs: as for absl's `flags.DEFINE`, such as `short_name` or `required`.

    Returns:
      absl's `FlagHolder`. Once flags are parsed, its `value` is a `PreferredMemory` or None.

    Raises:
      absl.flags.IllegalFlagValueError: `default` is no memory. Parsing a bad value raises it too.
      absl.flags.DuplicateFlagError: there is a flag of that name already.

    Example:
      >>> import jplace.flags
      >>> from absl import flags
      >>> values = flags.FlagValues()
      >>> memory = jplace.flags.DEFINE_preferred_memory("memory", "gpu", "For weights.", values)
      >>> _ = values(["program", "--memory=pinned"])
      >>> print(memory.value)
      gpu_pinned
    """
    parser = Parser(lambda x: x if isinstance(x, PreferredMemory) else PreferredMemory.parse(x))
    return _define(parser, name, default, help, flag_values, kwargs)


def _define(
    parser: Parser,
    name: str,
    default: Any,
    help: str,
    flag_values: _flags.FlagValues,
    kwargs: dict[str, Any],
) -> _flags.FlagHolder[Any]:
    serializer: Any = _flags.ArgumentSerializer()
    holder: _flags.FlagHolder[Any] = _flags.DEFINE(
        parser, name, default, help, flag_values, serializer, **kwargs
    )
    return holder
