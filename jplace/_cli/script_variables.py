"""For `jplace run`: a script's assignments to `os.environ`, which come after JAX's import here.

Many scripts set `JAX_*` variables above `import jax`. JAX reads those once, at import, and jplace
has imported it already. Others set XLA's fraction, which beside jplace's would disable the GPU.
Starting the script before JAX is imported would cure only the first: JAX's plugin reads the
fraction much later, and `--place` starts JAX before the script.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax

from jplace._backend import startup
from jplace._backend.jax import backends, virtual

_READ_AT_START = ("XLA_", "CUDA_VISIBLE_DEVICES", "JAX_PLATFORM")
_ON, _OFF = ("y", "yes", "t", "true", "on", "1"), ("n", "no", "f", "false", "off", "0")  # As JAX.
_PRINT_OPTION = "import sys, pickle, jax; print(pickle.dumps(jax.config.values[sys.argv[1]]).hex())"

_tell: Callable[[str], None] = print
# The environment when JAX was imported here; None once the script has imported JAX.
_as_jax_read: dict[str, str] | None = None
_started_early = False
_for_children: set[str] = set()  # Changed too late to matter in this process.
_reported: set[str] = set()


def watch(tell: Callable[[str], None]) -> None:
    """From now on, such assignments apply or are reported."""
    global _tell, _as_jax_read, _started_early
    _tell, _as_jax_read, _started_early = tell, dict(os.environ), backends.started()
    os.environ.__class__ = _WatchedEnviron


class _WatchedEnviron(os._Environ[str]):
    def __setitem__(self, name: str, text: str) -> None:
        changed = os.environ.get(name) != text
        if changed and _is_read_later(name) and startup.outranks(name, text):
            _tell(f"{name}={text!r} is ignored: a jplace setting outranks it.")
            return
        super().__setitem__(name, text)
        if changed and not _is_read_later(name):
            _for_children.add(name)
        elif changed and _started_early and name.startswith(_READ_AT_START):
            _tell(f"{name}={text!r} comes after JAX has started (--place starts it), to no effect.")
        if name == "XLA_FLAGS" and _is_read_later(name):
            report_missing_devices()

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        if not _is_read_later(name):
            _for_children.add(name)


def _is_read_later(name: str) -> bool:
    """Whether, under plain Python, JAX might have yet to read the variable."""
    if _as_jax_read is not None:
        return True
    return not name.startswith("JAX_") and (_started_early or not backends.started())


def apply_to_jax() -> None:
    """Called at the script's first `import jax`: JAX takes its variables as they are now."""
    global _as_jax_read
    before, _as_jax_read = _as_jax_read or {}, None
    for option in list(jax.config.values):
        text = os.environ.get(name := option.upper())
        is_too_late = _started_early and name.startswith(_READ_AT_START)  # Reported already.
        if text != before.get(name) and not is_too_late and not startup.outranks(name, text):
            try:
                _update(option, text)
            except RuntimeError as error:
                _tell(f"{name}={text!r} could not be applied: {error}")


def _update(option: str, text: str | None) -> None:
    with contextlib.suppress(ValueError, TypeError):
        jax.config.update(option, _typed(text, startup.option(option)))
        return
    jax.config.update(option, _as_a_new_jax_reads(option))


def _typed(text: str | None, current: Any) -> Any:
    if text is None or (isinstance(current, bool) and text.lower() not in _ON + _OFF):
        raise ValueError(text)
    if isinstance(current, bool):
        return text.lower() in _ON
    return type(current)(text) if type(current) in (int, float) else text


def _as_a_new_jax_reads(option: str) -> Any:
    """JAX keeps neither an option's default nor its parser, so a child process imports it anew."""
    command = [sys.executable, "-c", _PRINT_OPTION, option]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:  # As the script's import would have failed.
        raise ValueError(done.stderr.strip().rpartition("\n")[2].removeprefix("ValueError: "))
    return pickle.loads(bytes.fromhex(done.stdout.split()[-1]))


def report_at_end() -> None:
    report_missing_devices()  # On a GPU machine, the shortfall is known only now.
    for problem in startup.overwritten(but=_for_children):
        _tell(problem)


def report_missing_devices() -> None:
    """Says, once, if XLA_FLAGS ask for more devices than `jax.devices()` gives or will give."""
    flags = os.environ.get("XLA_FLAGS", "")
    asked = startup.devices_asked_for(flags)
    if asked is None or flags in _reported or "XLA_FLAGS" in _for_children:
        return
    if not (why := _why_fewer(asked)):
        return
    _reported.add(flags)
    _tell(f"XLA_FLAGS ask for {asked} CPU devices, but {why}")


def _why_fewer(asked: int) -> str | None:
    if 0 < (count := startup.option("jax_num_cpu_devices")) < asked:
        setting = (
            "cpu_devices" if startup.our_option("jax_num_cpu_devices") else "jax_num_cpu_devices"
        )
        return f"the program gets {count}: {setting} outranks them. Leave it unset, or raise it."
    if virtual.requested() and virtual.count() < asked:
        return (
            f"jax.devices() gives {virtual.count()}, since virtual GPUs are the default devices. "
            f"Pass --virtual_gpus={asked}, or use jax.devices('cpu')."
        )
    if not backends.started() or jax.local_device_count() >= asked:
        return None
    gives = f"jax.devices() gives {jax.local_device_count()}"
    if jax.default_backend() != "cpu":
        return f"{gives}, the accelerators. Pass --selected_gpus=none, or use jax.devices('cpu')."
    return f"{gives}: JAX had started before they were set. Pass --cpu_devices={asked}."
