"""`jplace run`: an unmodified program, under the settings."""

import builtins
import importlib.util
import os
import pkgutil
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from typing import Any

from jplace._backend.jax import backends
from jplace._cli import first_import, output, script_variables, usage
from jplace._cli.usage import UsageError
from jplace._diagnose.oom import note
from jplace._diagnose.reports.report import memory_report
from jplace._diagnose.reports.sampler import Sampler
from jplace._memory import ledger
from jplace._memory.stats import auto_place
from jplace._place.current import places, set_place
from jplace._settings.state import reread_variables


def prepare(words: list[str], place: str | None) -> Callable[[], None]:
    """Checks the command line, and returns what starts the program as `python` would."""
    as_module = bool(words) and words[0].startswith("-m")
    if as_module:
        words = [words[0][2:], *words[1:]] if words[0] != "-m" else words[1:]
    if not words:
        raise UsageError("run needs a program: jplace run script.py, or jplace run -m module.")
    name = words[0]
    path = os.getcwd() if name == "." else os.path.join(os.getcwd(), name)
    if not as_module and not os.path.exists(path):
        raise UsageError(f"There is no file {path!r}. For a module, use jplace run -m {name}.")
    if place is not None:  # Only this starts JAX before the program can configure it.
        set_place(auto_place() if place.strip().lower() == "auto" else place)

    def start() -> None:
        # A folder or a zip file has an importer, and is run through its __main__.py.
        importer = None if as_module else pkgutil.get_importer(path)
        if not sys.flags.safe_path:
            del sys.path[0]
        if importer is not None:
            sys.path.insert(0, path)
        elif not sys.flags.safe_path:
            sys.path.insert(
                0, os.getcwd() if as_module else os.path.dirname(os.path.realpath(path))
            )
        sys.argv = ["-m", *words[1:]] if as_module else words
        program = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(program).update(__builtins__=builtins, __annotations__={})
        script_variables.watch(output.tell)
        first_import.watch(("jax", "jplace"), _read_variables)
        if as_module:
            spec = _find_module(name)
            sys.argv[0] = spec.origin or spec.name
            _run_module(spec, vars(program))
        elif importer is None:
            _run_file(path, vars(program))
        elif (found := importer.find_spec("__main__")) is not None:
            _run_module(found, vars(program))
        else:
            raise UsageError(f"{path!r} has no __main__.py. Name the script to run.")

    return start


def _read_variables(package: str) -> None:
    """jax and jplace each read their environment variables when they are imported."""
    if package == "jax":
        script_variables.apply_to_jax()
    else:
        importlib.import_module("jax")
        reread_variables()


def _find_module(name: str) -> ModuleSpec:
    """Imports the packages above the module, as `python -m` does."""
    try:
        spec = importlib.util.find_spec(name) if name.partition(".")[0] else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # One of the program's packages failed to import another module.
        spec = None
    if spec is None:
        raise UsageError(f"There is no module {name!r}. For a file, leave out -m.")
    return spec if spec.submodule_search_locations is None else _find_module(f"{name}.__main__")


# Neither function uses runpy: it restores `__main__` while threads and exit handlers need ours.
def _run_module(spec: ModuleSpec, names: dict[str, Any]) -> None:
    names.update(__file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader)
    names.update(__package__=spec.parent, __spec__=spec)
    code = getattr(spec.loader, "get_code", lambda _: None)(spec.name)
    if code is None:
        raise UsageError(f"The module {spec.name!r} has no Python code to run. Name another.")
    exec(code, names)


def _run_file(path: str, names: dict[str, Any]) -> None:
    is_compiled = path.endswith(".pyc")
    loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
    names.update(__file__=path, __cached__=None, __loader__=loader)
    try:
        data = loader.get_data(path)
    except OSError as error:
        raise UsageError(
            f"{path!r} cannot be read: {error.strerror}. Name another file."
        ) from error
    code: Any = loader.get_code("__main__") if is_compiled else compile(data, path, "exec")
    exec(code, names)


def main(start: Callable[[], None], *, report: bool) -> int:
    sampler = Sampler(_all_accounts)
    if report:
        sampler.start()
    try:
        with note.explain_oom():
            start()
    except UsageError as error:
        return usage.report(error)
    except SystemExit:
        raise
    except BaseException as error:
        error.__traceback__ = _from_the_program(error.__traceback__)
        if isinstance(error, KeyboardInterrupt):
            _report_from(error.__traceback__)
            raise  # Python then ends by the signal, which a shell's loop relies on.
        # As for any uncaught error: queued work is dropped at exit.
        sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
        if sys.version_info >= (3, 12):
            sys.last_exc = error
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    finally:
        script_variables.report_at_end()
        if report:
            sampler.stop()
            text = memory_report() if backends.started() else "The program did not start JAX."
            output.tell(f"peak memory, and what is alive at the end\n{text}", before="\n")
    return 0


def _report_from(frames: types.TracebackType | None) -> None:
    """Has the error that is on its way out printed without jplace's frames."""
    hook = sys.excepthook
    sys.excepthook = lambda kind, error, _: hook(kind, error.with_traceback(frames), frames)


def _all_accounts() -> list[ledger.Account]:
    return [ledger.account_of(place) for place in places()] if backends.started() else []


def _from_the_program(frames: types.TracebackType | None) -> types.TracebackType | None:
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return frames
