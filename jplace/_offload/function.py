"""`offload`, and the function that it returns."""

import collections
import dataclasses
import functools
import logging
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeVar

import jax

from jplace._backend import devices
from jplace._backend.jax import thread_state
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
from jplace._offload.front import arguments, nnx_modules, supported
from jplace._offload.front.arguments import Arguments
from jplace._offload.front.trace import Trace, is_tracing, trace
from jplace._offload.ir.program import Program
from jplace._offload.passes import results
from jplace._offload.passes.compiler import Compiler
from jplace._offload.passes.planner import Placement, Planner
from jplace._offload.plan_report import OffloadPlan, report
from jplace._offload.progress import Progress
from jplace._offload.runtime.runner import Runner
from jplace._place.current import as_place
from jplace._place.place import Place, PlaceLike
from jplace._place.spelling import AllocationType
from jplace._transfer.calls import put

_T = TypeVar("_T")
_MOST_TRACES = 32
_MOST_PLANS_OF_A_TRACE = 4
_DEFAULT_SHARE = 0.9
_FLOATS_BEFORE_A_HINT = 3


def offload(
    fn: Callable[..., Any],
    place: PlaceLike | None = None,
    *,
    budget: Size | None = None,
    donate_argnums: int | Sequence[int] = (),
) -> "Offloaded":
    """`jax.jit` for a function whose arrays do not fit the device.

    Arrays on the host (NumPy, mapped, on the CPU or pinned) are sent as they are needed, whether
    they are arguments, closed over or inside `fn`. Arrays on the place stay there, outside the
    budget. Leaves that are not arrays are static. Take gradients inside `fn`. Truncating the file
    of a mapped array ends the process with SIGBUS.

    Args:
      fn: any jittable function, or a callable Flax NNX or Equinox module.
      place: the device that computes. None is the place that is current at the first call.
      budget: the most that a call may take of the device's memory, in bytes or as in "6GiB". None
        is nine tenths of the room on the place at the first call.
      donate_argnums: the arguments whose JAX arrays a call may overwrite with its results.

    Returns:
      A function that returns once its work is done. Small results, and those that replace a donated
      argument on the place, are on the place; the rest are on the host. Its `plan(*args)` gives a
      call's figures and runs nothing. `close()`, or the end of a `with`, frees what it keeps.

    Raises:
      OutOfMemoryError: from a call that cannot fit, before anything runs, with a budget that would.
      TypeError: from a call under `jit` or `grad`, or of a function that uses several devices.

    Example:
      >>> table = np.ones((2048, 256), np.float32)  # 2 MiB
      >>> with jplace.offload(lambda table: (2 * table).max(), "gpu:0", budget="1MiB") as largest:
      ...     print(largest(table))
      2.0
    """
    return Offloaded(fn, place, budget, donate_argnums)


@dataclasses.dataclass
class _Traced:
    trace: Trace
    fed_back: set[int]  # The inputs that small results replace.
    programs: dict[Placement, Program] = dataclasses.field(default_factory=dict)


class Offloaded:
    """What `offload` returns. Safe from any thread: calls take turns, as they share one budget."""

    def __init__(self, fn: Any, place: Any, budget: Any, donate_argnums: Any) -> None:
        require_callable(fn)
        self._donation = arguments.donation_of(fn, donate_argnums)
        self._budget = None if budget is None else parse_size(budget, "budget")
        self._place = None if place is None else _computing(_named(place))
        functools.update_wrapper(self, fn, updated=())
        self._function = fn
        self._name: str = getattr(fn, "__name__", None) or type(fn).__name__
        self._lock = threading.RLock()
        self._traces: dict[Hashable, _Traced] = {}
        self._parts: tuple[Runner, Compiler] | None = None
        self._floats: dict[int, set[str]] = collections.defaultdict(set)  # By leaf.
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():  # The outer function's plan covers this one.
            return self._function(*args, **kwargs)
        call = self._arguments(args, kwargs)
        with self._lock, Block(self._prepare, call) as (traced, runner):
            if jax.ShapeDtypeStruct in map(type, call.arrays):
                position = next(
                    n for n in call.positions if type(call.leaves[n]) is jax.ShapeDtypeStruct
                )
                raise ArgumentError(
                    f"{call.name_of(position)} is a ShapeDtypeStruct, which has no data. Pass an "
                    "array, or call .plan() for the figures."
                )
            arrays = [x[...] if type(x) is jax.Ref else x for x in call.arrays]
            arrays += traced.trace.weights
            placement = runner.placement(traced.trace, arrays)
            program = traced.programs.get(placement.ignoring(traced.fed_back))
            is_first = program is None or not program.has_run
            with Progress(self._name, is_wanted=is_first) as progress:
                program = self._program(traced, placement, progress)
                if is_first:
                    self._require_room(program, runner)
                try:
                    outputs = runner.run(program, traced.trace, arrays, placement, progress)
                except Exception as error:
                    assert self._place is not None
                    note.explain_offloaded(error, self._place)
                    raise
            program.has_run = True
            result, refs = traced.trace.result(call, outputs)
            for position, value in refs.items():
                ref = call.leaves[position]
                ref[...] = put(value, ref.sharding)
            return result

    def plan(self, *args: Any, **kwargs: Any) -> OffloadPlan:
        """The figures of a call with these arguments. It compiles, and runs nothing.

        Args:
          *args, **kwargs: those of a call. A `jax.ShapeDtypeStruct` stands for a read-only array
            on the host, unless its sharding names the place.

        Returns:
          A plan that prints as a table, and has `plot()`.

        Raises:
          OutOfMemoryError: if the budget is too small, with one that would do.
        """
        call = self._arguments(args, kwargs)
        with (
            self._lock,
            Block(self._prepare, call) as (traced, runner),
            Progress(self._name) as progress,
        ):
            placement = runner.placement(traced.trace, [*call.arrays, *traced.trace.weights])
            program = self._program(traced, placement, progress)
        assert self._place is not None and self._budget is not None
        return report(program, f"{self._name} on {ledger.describe(self._place)}", self._budget)

    def _arguments(self, args: Any, kwargs: Any) -> Arguments:
        devices.refuse_forked()
        if thread_state.staging():
            supported.refuse_transformation(self._name)
        return Arguments(arguments.as_pytree(self._function), args, kwargs)

    def _prepare(self, scope: Scope, call: Arguments) -> tuple[_Traced, Runner]:
        """The caller holds the lock."""
        scope.enter(thread_state.on_one_device())
        if call.module_positions:
            scope.enter(nnx_modules.tracking())
        if self._is_closed:
            raise EngineError(f"This offload of {self._name} has been closed. Make a new one.")
        try:
            call.read()
        except arguments.TracerArgumentError:
            supported.refuse_transformation(self._name)
        runner, _ = self._start()

        def make() -> _Traced:
            self._note_floats(call)
            function = self._function if arguments.as_pytree(self._function) is None else None
            found = trace(function, self._name, call, call.donated(*self._donation))
            return _Traced(found, results.replaced_by_small(found.outputs, self._budget or 0))

        key = call.key, thread_state.behaviour()
        return _cached(self._traces, key, make, _MOST_TRACES), runner

    def _note_floats(self, call: Arguments) -> None:
        """Warns of a Python float that keeps changing: `jit` traces it, but here it is static."""
        for position, leaf in enumerate(call.leaves):
            if type(leaf) is float and len(seen := self._floats[position]) < _FLOATS_BEFORE_A_HINT:
                seen.add(repr(leaf))
                if len(seen) == _FLOATS_BEFORE_A_HINT:
                    hint = "%s compiles anew for each value of %s. Pass it as np.float32(...)."
                    logging.getLogger("jplace").warning(hint, self, call.name_of(position))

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
            self._place, self._parts = place, (Runner(place), Compiler(place.sharding))
        return self._parts

    def _program(self, traced: _Traced, placement: Placement, progress: Progress) -> Program:
        def make() -> Program:
            assert self._budget is not None and self._place is not None
            runner, compiler = self._start()
            planner = Planner(self._place, compiler, runner.home_of, progress)
            return planner.plan(traced.trace, placement, self._budget, self._name)

        return _cached(
            traced.programs, placement.ignoring(traced.fed_back), make, _MOST_PLANS_OF_A_TRACE
        )

    def _require_room(self, program: Program, runner: Runner) -> None:
        """Checks for room up front: a failure in mid-call would lose the donated arguments."""
        assert self._place is not None
        if (room := _room_on(self._place)) is None:
            return
        if program.peak_bytes > (room := room + runner.resident_bytes()):
            error = OutOfMemoryError(
                f"{self._name} is planned to take {format_bytes(program.peak_bytes)} of its "
                f"{format_bytes(self._budget)} budget, but {ledger.describe(self._place)} has room "
                f"for {format_bytes(room)}. Give a budget below that, or free some arrays."
            )
            note.explain_offloaded(error, self._place, program.peak_bytes)
            raise error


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


def _cached(cache: dict[Any, _T], key: Hashable, make: Callable[[], _T], most: int) -> _T:
    """The least recently used entry goes first."""
    if (found := cache.get(key)) is None:
        found = make()
    else:
        del cache[key]
    cache[key] = found
    while len(cache) > most:
        del cache[next(iter(cache))]
    return found
