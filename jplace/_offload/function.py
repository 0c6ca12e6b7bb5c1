"""`offload`, and the function that it returns."""

import enum
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias, TypedDict, TypeVar, Unpack, overload

import jax

from jplace._backend import devices
from jplace._backend.jax import thread_state
from jplace._backend.jax.jit import JitOptions
from jplace._base.errors import (
    ArgumentError,
    EngineError,
    PlaceError,
    annotate,
    require_callable,
)
from jplace._base.lifetime.blocks import Block, Scope
from jplace._base.lifetime.monitor import Monitor
from jplace._base.sizes import Size, format_bytes, parse_size
from jplace._memory import ledger
from jplace._offload.cache import Traces, has_tracers
from jplace._offload.dispatch import Dispatcher, FunctionStats
from jplace._offload.front import nnx_modules, supported
from jplace._offload.front.arguments import Arguments
from jplace._offload.front.options import Options
from jplace._offload.front.trace import inline, is_tracing
from jplace._offload.report.plan import OffloadPlan, report
from jplace._offload.runtime import nans
from jplace._offload.runtime.calls import Call
from jplace._offload.runtime.runner import NoRoomError
from jplace._offload.staged.call import Staged
from jplace._offload.timing.hardware import Hardware
from jplace._place.current import as_place
from jplace._place.place import Place, PlaceLike
from jplace._place.spelling import AllocationType
from jplace._transfer.calls import put

_T = TypeVar("_T")
_Places: TypeAlias = PlaceLike | Sequence[PlaceLike] | None
# A call starts again if another has run while it planned, or if the room has shrunk.
_MOST_RESTARTS = 4


class _Options(TypedDict, total=False):
    budget: Size | None
    hardware: Hardware | PlaceLike | None
    static_argnums: int | Sequence[int] | None
    static_argnames: str | Iterable[str] | None
    donate_argnums: int | Sequence[int] | None
    donate_argnames: str | Iterable[str] | None


@overload
def offload(
    fn: Callable[..., Any], place: _Places = None, **options: Unpack[_Options]
) -> "Offloaded": ...
@overload
def offload(
    fn: None = None, place: _Places = None, **options: Unpack[_Options]
) -> Callable[[Callable[..., Any]], "Offloaded"]: ...
def offload(
    fn: Callable[..., Any] | None = None,
    place: _Places = None,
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
    other immutable values are static.

    Under `jit`, `grad`, `scan` or `shard_map`, a call becomes loops in the caller's program. That
    takes an explicit budget, which covers only the call's temporaries, and nothing streams. To
    train weights that stay on the host, take the gradient inside `fn`.

    Args:
      fn: any jittable function, or a callable Flax NNX or Equinox module. A `jax.jit` keeps its
        static and donated arguments. Without `fn`, `offload` returns a decorator.
      place: the device that computes. None is the place that is current at the first call. With a
        list, the weights are spread over those devices, and work runs where its weights are.
      budget: the most that a call may take of each device's memory, in bytes or as in "6GiB". None
        is nine tenths of the room on the place, where functions with such budgets take turns. On a
        GPU, the workspace of cuBLAS and cuDNN, up to 32 MiB, comes on top.
      hardware: the rates to plan for: a `Hardware`, or a card's name such as "rtx4090". None is
        the place's own card. They decide what is kept, sent or computed again.
      static_argnums, static_argnames: the arguments that `fn` gets as they are, such as a size or
        a flag. They must be hashable, and each new value is traced anew.
      donate_argnums, donate_argnames: the arguments whose JAX arrays a call may overwrite with its
        results.

    Returns:
      A function that returns once its work is done. Small results, and those that replace a donated
      argument on the place, are on the place; the rest are on the host. Its `plan(*args)` gives a
      call's figures and runs nothing, and `stats()` what has happened so far. `close()`, or the end
      of a `with`, frees what it keeps.

    Raises:
      OutOfMemoryError: from a call that cannot fit, before anything runs, with a budget that would;
        or from one that needs more host memory than is available.
      TypeError: from a call under `vmap`, or under `jit` or `grad` with no budget; with a mutable
        object that is no container; or of a function that shards its own arrays.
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
        places=() if place is None else _named(place),
        options=JitOptions(static_argnums, static_argnames, donate_argnums, donate_argnames),
    )
    return make if fn is None else make(fn)


class Offloaded:
    """What `offload` returns. Safe from any thread: calls take turns, as they share one budget."""

    def __init__(
        self,
        fn: Any,
        *,
        places: tuple[Place, ...],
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
        self._budget, self._places, self._hardware = budget, places, hardware
        functools.update_wrapper(self, fn, updated=())
        self._function = fn
        self._name: str = getattr(fn, "__name__", None) or type(fn).__name__
        self._turn, self._turns = Monitor(), 0
        self._traces = Traces(self._name)
        self._staged = Staged(self._name, self._traces, places, budget, hardware)
        self._dispatcher: Dispatcher | None = None
        self._is_closed = False

    def __repr__(self) -> str:
        places, budgets = self._places, [self._budget] if self._budget else []
        if self._dispatcher is not None:
            places = tuple(target.place for target in self._dispatcher.targets)
            budgets = list(dict.fromkeys(target.budget for target in self._dispatcher.targets))
        where = f" on {', '.join(map(ledger.describe, places))}" if places else ""
        within = f" within {', '.join(map(format_bytes, budgets))}" if budgets else ""
        return f"<{'closed ' * self._is_closed}offload of {self._name}{where}{within}>"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the plans, and the weights that no other function shares. Later calls raise."""
        with self._turn:
            self._is_closed = True
            if self._dispatcher is not None:
                self._dispatcher.release()
            self._traces.clear()

    def stats(self) -> FunctionStats:
        """What has really happened so far. It moves nothing, and waits for no call.

        Returns:
          Its `calls`, `to_device_bytes`, `to_host_bytes`, `resident_bytes` and `peak_bytes`.
        """
        return FunctionStats() if self._dispatcher is None else self._dispatcher.stats()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._arguments(args, kwargs)
        if is_tracing():
            return inline(call)
        self._require_open()
        if not thread_state.staging():
            with self._turn:
                for restarts in itertools.count():
                    with Block(self._read, call):
                        outcome = self._try_call(call, may_restart=restarts < _MOST_RESTARTS)
                    if outcome is not _Outcome.RESTART and outcome is not _Outcome.TRANSFORMED:
                        return outcome
                    call = self._arguments(args, kwargs)
                    if outcome is _Outcome.TRANSFORMED:
                        break
        return self._staged(call)

    def _try_call(self, call: Arguments, *, may_restart: bool) -> Any:
        """The result, or an `_Outcome`."""
        if has_tracers(call.arrays):
            return _Outcome.TRANSFORMED
        _require_data(call)
        dispatcher, turns = self._start(), self._turns
        dispatcher.regain()
        if (traced := self._traces.get(call)) is None:
            traced = self._aside(functools.partial(self._traces.find, call), may_restart)
            if has_tracers(traced.trace.constants):
                return _Outcome.TRANSFORMED
        if self._turns != turns:  # That call may have changed this one's modules.
            return _Outcome.RESTART
        arrays = [x[...] if type(x) is jax.Ref else x for x in call.arrays]
        # Like `jit`, it donates nothing under `jax.debug_nans`: the search needs the arguments.
        placement = dispatcher.placement(traced.trace, arrays, donates=not nans.debugged())
        if (plan := dispatcher.find(traced, placement)) is None:
            make = functools.partial(dispatcher.plan, traced, placement, is_call=True)
            plan = self._aside(make, may_restart)
            if self._turns != turns:
                return _Outcome.RESTART
        self._turns += 1
        try:
            outputs = dispatcher.run(Call(plan, traced.trace, arrays, placement.donors), placement)
        except NoRoomError as error:
            lack = error.with_traceback(None)
        else:
            result, refs = traced.trace.result(call, outputs)
            for position, value in refs.items():
                ref = call.leaves[position]
                ref[...] = put(value, ref.sharding)
            return result
        dispatcher.shrink(lack, may_retry=may_restart)
        return _Outcome.RESTART

    def _aside(self, work: Callable[[], _T], lets_others_run: bool = True) -> _T:
        """Traces or compiles, while the calls that have their plans take their turns."""
        if not lets_others_run:
            return work()
        found: list[_T] = []
        self._turn.call_unlocked(lambda: found.append(work()))
        if self._is_closed:
            self._traces.clear()
        self._require_open()
        return found[0]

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
        with self._turn, Block(self._read, call):
            if has_tracers(call.arrays):
                supported.refuse_transformation(self._name)
            dispatcher = self._start()
            traced = self._aside(functools.partial(self._traces.find, call))
            if has_tracers(traced.trace.constants):
                supported.refuse_transformation(self._name)
            placement = dispatcher.placement(traced.trace, call.arrays)
            plan = self._aside(functools.partial(dispatcher.plan, traced, placement, is_call=False))
        return report(plan, self._name, dispatcher.targets)

    def _arguments(self, args: Any, kwargs: Any) -> Arguments:
        devices.refuse_forked()
        return Arguments(self._function, self._options, args, kwargs)

    def _read(self, scope: Scope, call: Arguments) -> None:
        """The caller has the turn."""
        scope.enter(thread_state.on_one_device())
        if call.module_positions:
            scope.enter(nnx_modules.tracking())
        self._require_open()
        call.read()

    def _require_open(self) -> None:
        if self._is_closed:
            raise EngineError(f"This offload of {self._name} has been closed. Make a new one.")

    def _start(self) -> Dispatcher:
        if self._dispatcher is None:
            places = self._places or (_computing(as_place(None)),)
            self._dispatcher = Dispatcher(self._name, places, self._budget, self._hardware)
        return self._dispatcher


class _Outcome(enum.Enum):
    RESTART = enum.auto()
    TRANSFORMED = enum.auto()  # It has tracers, of a transformation that stages nothing.


def _require_data(call: Arguments) -> None:
    if jax.ShapeDtypeStruct in map(type, call.arrays):
        position = next(n for n in call.positions if type(call.leaves[n]) is jax.ShapeDtypeStruct)
        raise ArgumentError(
            f"{call.name_of(position)} is a ShapeDtypeStruct, which has no data. Pass an array, or "
            "call .plan() for the figures."
        )


def _named(given: PlaceLike | Sequence[PlaceLike]) -> tuple[Place, ...]:
    try:
        several = given if isinstance(given, list | tuple) else [given]
        places = tuple(map(as_place, several))
    except PlaceError as error:
        annotate(
            error,
            "offload takes the place second, or a list such as ['gpu:0', 'gpu:1'], and its budget "
            "by name: budget='4GiB'.",
        )
        raise
    kinds = {_computing(place).type for place in places}
    if len(kinds) != 1 or len(set(places)) < len(places) or any(x is None for x in several):
        raise PlaceError(
            f"offload cannot spread its work over {given!r}. Give one or more devices of one kind, "
            "each once, as in ['gpu:0', 'gpu:1']. What fits on none stays on the host."
        )
    return places


def _computing(place: Place) -> Place:
    if place.type is AllocationType.GPUPINNED:
        raise PlaceError(f"{place} is host memory. Name the GPU that computes.")
    return place
