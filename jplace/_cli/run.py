"""`jplace run`: an unmodified program, under the settings."""

import builtins
import importlib.util
import os
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader

from jplace._cli import usage
from jplace._cli.usage import UsageError
from jplace._memory import ledger
from jplace._memory.report import memory_report
from jplace._memory.sampler import Sampler
from jplace._memory.stats import auto_place
from jplace._oom import note
from jplace._place.current import places, set_place
from jplace._runtime import backends, script_variables, startup


def prepare(words: list[str], place: str | None) -> Callable[[], None]:
    """Checks the command line, and returns what starts the program as `python` would."""
    as_module = bool(words) and words[0].startswith("-m")
    if as_module:
        words = [words[0][2:], *words[1:]] if words[0] != "-m" else words[1:]
    if not words:
        raise UsageError("run needs a program: jplace run script.py, or jplace run -m module.")
    name = words[0]
    path = os.path.abspath(os.path.join(name, "__main__.py") if os.path.isdir(name) else name)
    if not as_module and not os.path.isfile(path):
        raise UsageError(f"There is no file {path!r}. For a module, use jplace run -m {name}.")
    if place is not None:  # Only this starts JAX before the program can configure it.
        set_place(auto_place() if place.strip().lower() == "auto" else place)

    def start() -> None:
        sys.argv = words
        if not sys.flags.safe_path:
            sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(path))
        script_variables.watch()
        _execute(_find_module(name) if as_module else None, path)

    return start


def _find_module(name: str) -> ModuleSpec:
    """Imports the packages above the module, as `python -m` does."""
    try:
        spec = importlib.util.find_spec(name) if name.partition(".")[0] else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # A package of the program's lacks something else.
        spec = None
    if spec is None:
        raise UsageError(f"There is no module {name!r}. For a file, leave out -m.")
    return spec if spec.submodule_search_locations is None else _find_module(f"{name}.__main__")


def _execute(spec: ModuleSpec | None, path: str) -> None:
    """Not through runpy, which takes `__main__` back while threads and exit handlers need it."""
    program = types.ModuleType("__main__")
    vars(program).update(__file__=path, __builtins__=builtins)
    if spec is None:
        loader = SourceFileLoader("__main__", path)
        code = loader.source_to_code(loader.get_data(path), path)
    else:
        code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
        vars(program).update(__file__=spec.origin, __package__=spec.parent, __spec__=spec)
        sys.argv[0] = spec.origin or spec.name
    sys.modules["__main__"] = program
    exec(code, vars(program))


def main(start: Callable[[], None], *, report: bool) -> int:
    sampler = Sampler(_all_accounts)
    if report:
        sampler.start()
    try:
        with note.explain_oom():
            start()
    except UsageError as error:
        return usage.report(error)
    except Exception as error:
        error.__traceback__ = _from_the_program(error.__traceback__)
        sys.last_value = error  # As for any uncaught error: queued work is dropped at exit.
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    finally:
        script_variables.report_missing_devices()  # On a GPU machine it shows only now.
        for problem in startup.overwritten():
            print(f"jplace: {problem}", file=sys.stderr)
        if report:
            sampler.stop()
            text = memory_report() if backends.started() else "The program did not start JAX."
            print(f"\njplace: peak memory, and what is alive at the end\n{text}", file=sys.stderr)
    return 0


def _all_accounts() -> list[ledger.Account]:
    return [ledger.account_of(place) for place in places()] if backends.started() else []


def _from_the_program(frames: types.TracebackType | None) -> types.TracebackType | None:
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return frames
