"""Parses the command line and runs one command."""

import sys
from collections.abc import Sequence
from typing import Any

# Not absl.app: it defines global flags, which could clash with those of a script.
from absl import flags

from jplace import __version__
from jplace._base.errors import JplaceError, PlaceError, SettingsError, suggestion
from jplace._cli import bench, demo, flag_words, info, output, run, usage
from jplace._cli.usage import UsageError
from jplace._settings.absl_flags import SettingFlags
from jplace._settings.table import TABLE

_HELP = """\
usage: jplace [info] [--json]          places, memory, settings, and why a GPU is missing
       jplace run [flags] script.py [args]
       jplace run [flags] -m module [args]
                                       run a JAX program under the settings
           --place=PLACE               its default device: a place, or auto
           --report                    print peak memory to stderr when it ends
       jplace demo                     the main job end to end, checked against NumPy
       jplace bench [--json]           each direction's speed, beside jax.device_put
       jplace --version

Every command takes the settings, as --NAME or --jplace_NAME, or one a line in --flagfile=PATH:
"""
_COMMAND_FLAGS = {"info": ["json"], "run": ["place", "report"], "demo": [], "bench": ["json"]}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    try:
        values = _define_flags()
        command, program = _parse(values, list(sys.argv[1:] if argv is None else argv))
        if command != "run" or values.help or values.version:
            return output.finish(_print_only(command, values))
        start = run.prepare(program, values.place)
    except (UsageError, flags.Error, PlaceError, SettingsError) as error:
        return output.finish(usage.report(error))
    except JplaceError as error:
        output.tell(error)
        return output.finish(1)
    except OSError as error:
        if error.errno not in output.WRITE_ERRORS:
            raise
        return output.finish(1, error)
    return run.main(start, report=values.report)  # The program's own errors are not ours to tidy.


def _print_only(command: str, values: Any) -> int:
    """Every command but `run`."""
    if values.help:
        settings = (f"  --{name:<31}{spec.help}" for name, spec in TABLE.items())
        print(_HELP + "\n".join(settings))
        return 0
    if values.version:
        print(f"jplace {__version__}")
        return 0
    if command == "info":
        return info.main(as_json=values.json)
    return bench.main(as_json=values.json) if command == "bench" else demo.main()


def _define_flags() -> Any:
    values = flags.FlagValues()
    SettingFlags(values, bare=TABLE)
    flags.DEFINE_string("place", None, "The program's default device.", flag_values=values)
    for name in ("json", "report", "version"):
        flags.DEFINE_bool(name, False, name, flag_values=values)
    flags.DEFINE_bool("help", False, "help", short_name="h", flag_values=values)
    return values


def _parse(values: Any, words: list[str]) -> tuple[str, list[str]]:
    """Parses our flags, which end at a script or `-m`. Returns the command and the rest."""
    command, ours = None, []
    while words and not words[0].startswith("-m"):
        if words[0] == "--":
            del words[0]
            break
        if words[0].startswith("-") and words[0] != "-":
            ours.append(flag_words.take(values, words))
        elif command is None:
            command = words.pop(0).strip().lower()
        else:
            break
    command = command or "info"
    if command == "help":
        command, ours = "info", [flag_words.Given("help", None)]
    if command not in _COMMAND_FLAGS:
        raise UsageError(
            f"{command!r} is not a command.{suggestion(command, _COMMAND_FLAGS)} "
            f"Choose {', '.join(_COMMAND_FLAGS)}, or see jplace --help."
        )
    if words and command != "run":
        raise UsageError(f"{command} takes no argument, got {words[0]!r}. See jplace --help.")
    values(["jplace", *flag_words.checked(values, ours)])
    for name in ("json", "place", "report"):
        if values[name].present and name not in _COMMAND_FLAGS[command]:
            raise UsageError(f"--{name} is not a flag of {command}. See jplace --help.")
    return command, words
