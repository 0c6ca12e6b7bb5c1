"""JAX's thread-local settings: read on one thread, applied on another."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from jplace._backend.devices import Device
from jplace._backend.jax.fast_paths import expect, fast_path
from jplace._base.lifetime.blocks import Block, Scope
from jplace._base.lifetime.threads import call_on_new_thread

State: TypeAlias = tuple[Any, ...]  # The mesh or None, the default device, then `_BEHAVIOUR`.

# Every option that this JAX has a public context manager for: its name there, and in jax.config.
_OPTIONS = {
    name: option
    for name, value in vars(jax).items()
    for option in (name, f"jax_{name}")
    if type(value) is type(jax.enable_x64) and option in jax.config.values
}
_BEHAVIOUR = sorted(_OPTIONS.keys() - {"default_device"})
_NAMES = ("default_device", *_BEHAVIOUR)
# Once entered, this option applies to every thread and a second entry raises. So only its value is
# copied to other threads.
_THREAD_GUARD = "thread_guard"
_GUARDS = [name for name in _OPTIONS if name.startswith("transfer_guard_")]
_NOTHING = contextlib.nullcontext()


@fast_path("thread settings")
def _OPTION_INSIDES() -> Callable[[], State]:
    option: Any = jax.enable_x64
    option.get_global(), option.set_local(option.get_local())
    # The getter itself: an engine operation reads every option twice.
    value_of, options = type(option).value.fget, [getattr(jax, name) for name in _BEHAVIOUR]
    found = tuple(map(value_of, options))
    expect(found == _public_read(jax.config), "keeps an option's value with it")
    return lambda: tuple(map(value_of, options))


_public_read = operator.attrgetter(*(_OPTIONS[name] for name in _BEHAVIOUR))
_AT_IMPORT: State = _public_read(jax.config)


class _Worker(threading.local):
    has_adopted = False


_worker = _Worker()


def behaviour() -> State:
    read = _OPTION_INSIDES.found
    return _public_read(jax.config) if read is None else read()


def current_mesh() -> jax.sharding.Mesh | None:
    """None inside `shard_map` too, where there is none to pass on."""
    abstract = jax.sharding.get_abstract_mesh()
    if abstract.empty or abstract.manual_axes:
        return None
    with eagerly(), contextlib.suppress(ValueError):  # There is only an abstract one.
        if _TRACES.found is not None:
            return jax.sharding.get_mesh()
        with unguarded():  # get_mesh raises under any transformation.
            return jax.device_put(np.empty(0, np.bool_), jax.P()).sharding.mesh  # type: ignore[no-any-return]
    return None


def capture() -> State:
    return (current_mesh(), jax.config.jax_default_device, *behaviour())  # type: ignore[attr-defined]


def capture_for(device: Device) -> State:
    """This thread's settings, with `device` as the default and no mesh, which would override it."""
    return (None, device, *behaviour())


def adopt(state: State) -> None:
    """Applies `state` without restoring it later: a worker's next job usually wants the same.

    Every option is set on the thread, so that no process-wide change reaches a running job.
    """
    is_new = not _worker.has_adopted
    if is_new or (current := capture()) != state:
        for n, name in enumerate(_NAMES, start=1):
            if is_new or current[n] != state[n]:
                _set_for_good(name, state[n])
        if is_new or current[0] != state[0]:
            jax.set_mesh(state[0])
        _worker.has_adopted = True


def _set_for_good(name: str, value: Any) -> None:
    if name != _THREAD_GUARD:
        getattr(jax, name)(value).__enter__()
    elif _OPTION_INSIDES.found is not None:
        getattr(jax, name).set_local(value)


def applied(state: State) -> contextlib.AbstractContextManager[None]:
    """Applies `state` for a block, outside any transformation that is being traced."""
    return _entered(state[0], dict(zip(_NAMES, state[1:], strict=True)), sets_mesh=True)


def neutral(mesh: Any = None, **values: Any) -> contextlib.AbstractContextManager[None]:
    """For jplace's own JAX calls: a block with import-time options and no mesh, unless given."""
    now = zip(_NAMES, (None, *_AT_IMPORT), capture()[1:], strict=True)
    changes = {name: wanted for name, wanted, current in now if wanted != current}
    sets_mesh = mesh is not None or not jax.sharding.get_abstract_mesh().empty
    return _entered(mesh, changes | values, sets_mesh=sets_mesh)


def on_one_device() -> contextlib.AbstractContextManager[None]:
    """A block free of this thread's mesh, in which `jit` compiles."""
    values = {"disable_jit": False} if jax.config.jax_disable_jit else {}  # type: ignore[attr-defined]
    return _entered(None, values, sets_mesh=not jax.sharding.get_abstract_mesh().empty)


def options(**values: Any) -> contextlib.AbstractContextManager[None]:
    """`with jax.enable_x64(True)` and the like, but an interrupt cannot leave the option set."""
    return Block(_enter_options, values) if values else _NOTHING


def unguarded() -> contextlib.AbstractContextManager[None]:
    """`jax.transfer_guard("allow")`."""
    guarded = [name for name in _GUARDS if getattr(jax.config, _OPTIONS[name])]
    return options(**dict.fromkeys(guarded, "allow"))


def _entered(
    mesh: Any, values: dict[str, Any], *, sets_mesh: bool
) -> contextlib.AbstractContextManager[None]:
    return Block(_enter, mesh, values, sets_mesh) if values or sets_mesh else eagerly()


def _enter(scope: Scope, mesh: Any, values: dict[str, Any], sets_mesh: bool) -> None:
    scope.enter(eagerly())
    _enter_options(scope, values)
    if sets_mesh:
        with contextlib.suppress(ValueError):  # JAX lets nobody leave a shard_map's mesh.
            scope.undo(_on_thread, threading.get_ident(), _set_mesh, current_mesh())
            # `jax.set_mesh` takes effect before it returns its context. The undo step above covers
            # that gap, and is replaced here.
            scope.steps[-1] = _exit_of(jax.set_mesh(mesh))


def _set_mesh(mesh: Any) -> None:
    with contextlib.suppress(ValueError):
        jax.set_mesh(mesh)


def _exit_of(context: Any) -> Callable[[], None]:
    return functools.partial(_on_thread, threading.get_ident(), context.__exit__, None, None, None)


def _on_thread(ident: int, step: Callable[..., object], *args: Any) -> None:
    """Runs `step` only on thread `ident`: an abandoned block can be collected on any thread."""
    if threading.get_ident() == ident:
        step(*args)


def _enter_options(scope: Scope, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if name not in _OPTIONS:
            scope.enter(getattr(jax, name)(value))
        elif name != _THREAD_GUARD:
            option = getattr(jax, name)
            before = option.get_local() if _OPTION_INSIDES.found else _value_of(name)
            context = option(value)
            scope.undo(_on_thread, threading.get_ident(), _leave, name, context, before)
            context.__enter__()


def _value_of(name: str) -> Any:
    return getattr(jax.config, _OPTIONS[name])


def _leave(name: str, context: Any, before: Any) -> None:
    try:
        context.__exit__(None, None, None)
    except AttributeError:  # An interrupt came before the context had saved the old value.
        if _OPTION_INSIDES.found is not None:
            getattr(jax, name).set_local(before)
        elif _value_of(name) != before:
            _set_for_good(name, before)


def x64_enabled() -> bool:
    return jax.config.jax_enable_x64  # type: ignore[attr-defined,no-any-return]


def guards_explicit(*directions: str) -> bool:
    """Whether a transfer guard logs or refuses even explicit transfers in one of the directions."""
    levels = [getattr(jax.config, f"jax_transfer_guard_{each}") for each in directions]
    return "log_explicit" in levels or "disallow_explicit" in levels


def process_wide_precision() -> str | None:
    """`jax_default_matmul_precision`, past any context that is open on this thread."""
    if _OPTION_INSIDES.found is not None:
        return jax.default_matmul_precision.get_global()  # type: ignore[no-any-return]
    values = call_on_new_thread(lambda: jax.config.values)
    return values["jax_default_matmul_precision"]  # type: ignore[no-any-return]


@fast_path("trace check")
def _TRACES() -> tuple[Callable[[Any], object], object]:
    """A function that returns the current trace, and the eager trace to compare that with."""
    from jax.extend.core import find_top_trace

    with jax.core.eval_context():
        return find_top_trace, find_top_trace(())


def transforming() -> bool:
    """Whether this thread may be inside jit, grad, vmap or the like."""
    if (traces := _TRACES.found) is None:
        return True
    trace = traces[0](())
    return trace is not traces[1] and trace is not None


def staging() -> bool:
    """Whether operations are being recorded (jit, scan, shard_map), not run (grad, vmap)."""
    if not transforming():
        return False
    # Only a staging trace returns a tracer for a value that depends on none of its inputs.
    with unguarded():
        return isinstance(jax.device_put(np.empty(0, np.bool_)), jax.core.Tracer)


def current_trace() -> object:
    """For `records_into`. None if it is unknown."""
    return None if (traces := _TRACES.found) is None else traces[0](())


def records_into(trace: object) -> bool:
    """False inside a `jit`, a loop's body or the like, which has a program of its own."""
    with unguarded():
        return trace is None or getattr(jax.device_put(np.empty(0)), "_trace", trace) is trace


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """A context in which operations on concrete arrays run at once, even under jit."""
    if _TRACES.found is None:
        # Only while staging: this context also constant-folds the programs traced inside it.
        return jax.ensure_compile_time_eval() if staging() else contextlib.nullcontext()
    return jax.core.eval_context() if transforming() else contextlib.nullcontext()
