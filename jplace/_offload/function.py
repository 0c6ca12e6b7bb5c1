"""`offload`, and the function that it returns."""

import functools
import math
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypedDict, Unpack, overload

import jax

from jplace._backend import devices
from jplace._backend.jax import thread_state
from jplace._backend.jax.jit import JitOptions
from jplace._base.errors import (
    ArgumentError,
    EngineError,
    OutOfMemoryError,
    PlaceError,
    SettingsError,
    annotate,
    require_callable,
)
from jplace._base.lifetime.blocks import Block, Scope
from jplace._base.sizes import Size, format_bytes, parse_size
from jplace._diagnose.oom import note
from jplace._memory import ledger, stats
from jplace._offload.cache import Traced, Traces, has_tracers
from jplace._offload.front import nnx_modules, supported
from jplace._offload.front.arguments import Arguments
from jplace._offload.front.options import Options
from jplace._offload.front.trace import inline, is_tracing
from jplace._offload.ir.program import Program
from jplace._offload.passes import results
from jplace._offload.passes.compiler import Compiler
from jplace._offload.passes.planner import Placement, Planner
from jplace._offload.progress import Progress
from jplace._offload.report.plan import OffloadPlan, report
from jplace._offload.runtime import nans
from jplace._offload.runtime.host_room import require_host_room
from jplace._offload.runtime.runner import Runner
from jplace._offload.staged.call import Staged
from jplace._offload.timing.hardware import Hardware
from jplace._place.current import as_place
from jplace._place.place import Place, PlaceLike
from jplace._place.spelling import AllocationType
from jplace._transfer.calls import put

_DEFAULT_SHARE = 0.9


class _Options(TypedDict, total=False):
    budget: Size | None
    hardware: Hardware | PlaceLike | None
    static_argnums: int | Sequence[int] | None
    static_argnames: str | Iterable[str] | None
    donate_argnums: int | Sequence[int] | None
    donate_argnames: str | Iterable[str] | None


@overload
def offload(
    fn: Callable[..., Any], place: PlaceLike | None = None, **options: Unpack[_Options]
) -> "Offloaded": ...
@overload
def offload(
    fn: None = None, place: PlaceLike | None = None, **options: Unpack[_Options]
) -> Callable[[Callable[..., Any]], "Offloaded"]: ...
def offload(
    fn: Callable[..., Any] | None = None,
    place: PlaceLike | None = None,
    *,
    budget: Size | None = None,
    hardware: Hardware | PlaceLike | None = None,
    static_argnums: int | Sequence[int] | None = (),
    static_argnames: str | Iterable[str] | None = (),
    donate_argnums: int | Sequence[int] | None = (),
    donate_argnames: str | Iterable[str] | None = (),
) -> "Offloaded | Callable[[Callable[..., Any]], Offloaded]":
    """`jax.jit` for a function whose arrays do not fit the device.

    A large intermediate is computed block by block, and never exists whole. Arrays on the host
    (NumPy, mapped, on the CPU or pinned) are sent as they are needed. Arrays on the place stay
    there, outside the budget. As under `jit`, `fn` is traced once for each signature, Python
    numbers are traced, and what `fn` closes over is fixed at the trace. Strings, functions and
    other immutable values are static. Take gradients inside `fn`.

    Args:
      fn: any jittable function, or a callable Flax NNX or Equinox module. A `jax.jit` keeps its
        static and donated arguments. Without `fn`, `offload` returns a decorator.
      place: the device that computes. None is the place that is current at the first call.
      budget: the most that a call may take of the device's memory, in bytes or as in "6GiB". None
        is nine tenths of the room on the place at the first call. On a GPU, the workspace of
        cuBLAS and cuDNN, up to 32 MiB, comes on top.
      hardware: the rates to plan for: a `Hardware`, or a card's name such as "rtx4090". None is
        the place's own card. They decide what is kept, sent or computed again.
      static_argnums, static_argnames: the arguments that `fn` gets as they are, such as a size or
        a flag. They must be hashable, and each new value is traced anew.
      donate_argnums, donate_argnames: the arguments whose JAX arrays a call may overwrite with its
        results.

    Returns:
      A function that returns once its work is done. Small results, and those that replace a donated
      argument on the place, are on the place; the rest are on the host. Its `plan(*args)` gives a
      call's figures and runs nothing. `close()`, or the end of a `with`, frees what it keeps.

    Raises:
      OutOfMemoryError: from a call that cannot fit, before anything runs, with a budget that would;
        or from one that needs more host memory than is available.
      TypeError: from a call under `jit` or `grad`, with a mutable object that is no container, or
        of a function that uses several devices.
      TransferError: from a call whose mapped weights' file has been overwritten.

    Example:
      >>> @jplace.offload(place="gpu:0", budget="1MiB", static_argnames="axis")
      ... def largest(table, scale, axis):
      ...     return (scale * table).sum(axis).max()
      >>> table = np.ones((2048, 256), np.float32)  # 2 MiB
      >>> print(largest(table, 2.0, axis=1))
      512.0
      >>> largest.close()
    """
    make = functools.partial(
        Offloaded,
        budget=None if budget is None else parse_size(budget, "budget"),
        hardware=None if hardware is None else Hardware.of(hardware),
        place=None if place is None else _computing(_named(place)),
        options=JitOptions(static_argnums, static_argnames, donate_argnums, donate_argnames),
    )
    return make if fn is None else make(fn)


class Offloaded:
    """What `offload` returns. Safe from any thread: calls take turns, as they share one budget."""

    def __init__(
        self,
        fn: Any,
        *,
        place: Place | None,
        budget: int | None,
        hardware: Hardware | None,
        options: JitOptions,
    ) -> None:
        if isinstance(fn, str | Place):
            raise ArgumentError(
                f"offload takes the function first, and got {fn!r}. As a decorator, give it the "
                f"place by name: @offload(place={fn!r})."
            )
        require_callable(fn)
        self._options = Options(fn, options)
        self._budget, self._place, self._hardware = budget, place, hardware
        self._spare_bytes = math.inf  # The room that a default budget leaves.
        functools.update_wrapper(self, fn, updated=())
        self._function = fn
        self._name: str = getattr(fn, "__name__", None) or type(fn).__name__
        self._lock = threading.RLock()
        self._traces = Traces(self._name)
        self._staged = Staged(self._name, self._traces, (place,) if place else (), budget, hardware)
        self._parts: tuple[Runner, Compiler] | None = None
        self._is_closed = False

    def __repr__(self) -> str:
        where = "" if self._place is None else f" on {ledger.describe(self._place)}"
        within = "" if self._budget is None else f" within {format_bytes(self._budget)}"
        return f"<{'closed ' * self._is_closed}offload of {self._name}{where}{within}>"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the resident and pinned weights, and the plans. Later calls raise."""
        with self._lock:
            self._is_closed = True
            if self._parts is not None:
                self._parts[0].release()
            self._traces.clear()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._arguments(args, kwargs)
        if is_tracing():
            return inline(call)
        if thread_state.staging():
            return self._staged(call)
        try:
            return self._call(call)
        except _TransformedError:
            pass
        return self._staged(self._arguments(args, kwargs))

    def _call(self, call: Arguments) -> Any:
        with self._lock, Block(self._prepare, call) as traced:
            if jax.ShapeDtypeStruct in map(type, call.arrays):
                position = next(
                    n for n in call.positions if type(call.leaves[n]) is jax.ShapeDtypeStruct
                )
                raise ArgumentError(
                    f"{call.name_of(position)} is a ShapeDtypeStruct, which has no data. Pass an "
                    "array, or call .plan() for the figures."
                )
            arrays = [x[...] if type(x) is jax.Ref else x for x in call.arrays]
            outputs = (self._debugged if nans.debugged() else self._run)(traced, arrays)
            result, refs = traced.trace.result(call, outputs)
            for position, value in refs.items():
                ref = call.leaves[position]
                ref[...] = put(value, ref.sharding)
            return result

    def plan(self, /, *args: Any, **kwargs: Any) -> OffloadPlan:
        """The figures of a call with these arguments. It compiles, and runs nothing.

        Args:
          *args, **kwargs: those of a call. A `jax.ShapeDtypeStruct` stands for a read-only array
            on the host, unless its sharding names the place.

        Returns:
          A plan with the call's memory, copies and estimated time. It prints, and has `plot()`.

        Raises:
          OutOfMemoryError: if the budget is too small, with one that would do.
        """
        call = self._arguments(args, kwargs)
        if thread_state.staging():
            supported.refuse_transformation(self._name)
        with self._lock, Block(self._prepare, call) as traced, Progress(self._name) as progress:
            placement = self._start()[0].placement(traced.trace, call.arrays)
            program = self._program(traced, placement, progress, is_call=False)
        assert self._place is not None and self._budget is not None and self._hardware is not None
        title = f"{self._name} on {ledger.describe(self._place)}"
        return report(program, title, self._budget, self._hardware)

    def _arguments(self, args: Any, kwargs: Any) -> Arguments:
        devices.refuse_forked()
        return Arguments(self._function, self._options, args, kwargs)

    def _prepare(self, scope: Scope, call: Arguments) -> Traced:
        scope.enter(thread_state.on_one_device())
        if call.module_positions:
            scope.enter(nnx_modules.tracking())
        if self._is_closed:
            raise EngineError(f"This offload of {self._name} has been closed. Make a new one.")
        call.read()
        if has_tracers(call.arrays):
            raise _TransformedError
        if has_tracers((traced := self._traces.find(call)).trace.constants):
            raise _TransformedError
        return traced

    def _run(self, traced: Traced, arrays: list[Any], *, donates: bool = True) -> list[Any]:
        runner, _ = self._start()
        placement = runner.placement(traced.trace, arrays, donates=donates)
        assert self._budget is not None
        known = traced.plans.get(self._key(traced, placement))
        is_first = known is None or not known.has_run
        with Progress(self._name, is_wanted=is_first) as progress:
            program = self._program(traced, placement, progress, is_call=True)
            require_host_room(program, arrays, self._name)
            if is_first:
                self._require_room(program, runner)
            outputs = self._explained(program, traced.trace, arrays, placement, progress)
        program.has_run = True
        return outputs

    def _explained(self, *run: Any) -> list[Any]:
        try:
            return self._start()[0].run(*run)
        except Exception as error:
            assert self._place is not None
            note.explain_offloaded(error, self._place)
            raise

    def _debugged(self, traced: Traced, arrays: list[Any]) -> list[Any]:
        """Under `jax.debug_nans`. Like `jit` it donates nothing: the search needs the arguments."""
        kinds = nans.debugged()
        with thread_state.options(debug_nans=False, debug_infs=False):
            outputs = self._run(traced, arrays, donates=False)
            if not (found := [kind for kind in kinds if nans.is_among(kind, outputs)]):
                return outputs
            del outputs
            search, quiet = nans.Search(found[0], self._name), Progress(self._name, is_wanted=False)
            placement = self._start()[0].placement(traced.trace, arrays, donates=False)
            program = self._program(traced, placement, quiet, is_call=True)
            assert self._budget is not None
            if not nans.fits_unfused(program, self._budget):
                tiled = self._planner(quiet).in_tiles(traced.trace, placement, self._budget)
                program = tiled or program
            self._explained(program, traced.trace, arrays, placement, quiet, search.launch)
        raise search.not_found()

    def _start(self) -> tuple[Runner, Compiler]:
        if self._parts is None:
            place = self._place or _computing(as_place(None))
            if self._budget is None:
                if (room := _room_on(place)) is None:
                    raise SettingsError(
                        f"The room on {place} is unknown, so offload has no default budget. Give "
                        "one, such as budget='4GiB'."
                    )
                self._budget = max(1, int(_DEFAULT_SHARE * room))
                self._spare_bytes = max(0, room - self._budget)
            self._hardware = self._hardware or Hardware.of(place)
            self._place, self._parts = place, (Runner(place), Compiler(place.sharding))
        return self._parts

    def _program(
        self, traced: Traced, placement: Placement, progress: Progress, *, is_call: bool
    ) -> Program:
        def make() -> Program:
            assert self._budget is not None
            planner = self._planner(progress, may_evict=is_call)
            return planner.plan(
                traced.trace, placement, self._budget, self._name, self._spare_bytes
            )

        key = self._key(traced, placement)
        return traced.plans.get(key) or traced.plans.add(key, make())

    def _key(self, traced: Traced, placement: Placement) -> Placement:
        assert self._budget is not None
        return placement.ignoring(results.replaced_by_small(traced.trace.outputs, self._budget))

    def _planner(self, progress: Progress, *, may_evict: bool = False) -> Planner:
        runner, compiler = self._start()

        def evict(nbytes: int) -> bool:
            if is_enough := may_evict and runner.resident_bytes() >= max(1, nbytes):
                runner.evict()
            return is_enough

        assert self._place is not None and self._hardware is not None
        return Planner(self._place, self._hardware, compiler, runner.home_of, progress, evict)

    def _require_room(self, program: Program, runner: Runner) -> None:
        """Checks for room up front: a failure in mid-call would lose the donated arguments."""
        assert self._place is not None
        if (room := _room_on(self._place)) is None:
            return
        workspace = program.workspace_bytes
        if (needed := program.peak_bytes + workspace) > (room := room + runner.resident_bytes()):
            beside = f", and {format_bytes(workspace)} of workspace for CUDA's libraries"
            error = OutOfMemoryError(
                f"{self._name} is planned to take {format_bytes(program.peak_bytes)} of its "
                f"{format_bytes(self._budget)} budget{beside if workspace else ''}, but "
                f"{ledger.describe(self._place)} has room for {format_bytes(room)}. Give a budget "
                f"below {format_bytes(room - workspace) if 0 < workspace < room else 'that'}, or "
                "free some arrays."
            )
            note.explain_offloaded(error, self._place, needed)
            raise error


class _TransformedError(Exception):
    pass


def _named(place: PlaceLike) -> Place:
    try:
        return as_place(place)
    except PlaceError as error:
        annotate(error, "offload takes the place second, and its budget by name: budget='4GiB'.")
        raise


def _computing(place: Place) -> Place:
    if place.type is AllocationType.GPUPINNED:
        raise PlaceError(f"{place} is host memory. Name the GPU that computes.")
    return place


def _room_on(place: Place) -> int | None:
    figures = stats.memory_stats(place)
    return stats.room(figures, stats.usage_of(place, lambda: figures.in_use_bytes))
