"""Pass 1: a call becomes a jaxpr over its arrays, and a recipe for the call's result."""

import collections
import dataclasses
import inspect
import keyword
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jplace._backend.jax import jaxprs, thread_state
from jplace._base.errors import UnsupportedError, annotate
from jplace._base.trees.flatten import flatten, key_paths
from jplace._base.trees.kinds import Kind, is_nnx, kind_of, nnx_is_in_use
from jplace._base.trees.structure import Path, path_name
from jplace._offload.front import constants, nnx_modules, statics, supported
from jplace._offload.front.arguments import Arguments, ArrayType, is_traced

_thread = threading.local()
_MOST_NAMED = 4


class _FromInput(NamedTuple):
    """A leaf of a module's state that the function has left as it was."""

    position: int  # Among the call's leaves.


class _FromOutput(NamedTuple):
    number: int


class _Module(NamedTuple):
    number: int  # Among the NNX modules that the function returns.


class Output(NamedTuple):
    type: ArrayType
    variable: int  # Its index among the jaxpr's outputs.
    replaces: int | None = None  # The input that it is the new value of.


@dataclasses.dataclass(eq=False)
class Trace:
    jaxpr: Any = None  # Takes the call's arrays.
    constants: Sequence[Any] = ()  # The arrays that it closes over, in inner programs too.
    donated: Sequence[bool] = ()
    outputs: list[Output] = dataclasses.field(default_factory=list)
    # Of the result, then of (modules' state, Refs' values). Each is static, or says its source.
    leaves: list[Any] = dataclasses.field(default_factory=list)
    result_count: int = 0
    result_structure: Any = None
    updates_structure: Any = None
    modules_static: Any = None  # None if no module is changed or returned.
    keeps_structure: bool = True  # Whether no module is returned, or changed but for its arrays.
    keeps_given: bool = True  # Whether those that were passed keep their attributes and types.

    def result(self, call: Arguments, outputs: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
        """Updates the caller's modules. Returns the result, and each Ref's value by position."""

        def resolved(leaf: Any) -> Any:
            if type(leaf) is _FromOutput:
                return outputs[leaf.number]
            return call.leaves[leaf.position] if type(leaf) is _FromInput else leaf

        leaves = list(map(resolved, self.leaves))
        state, refs = self.updates_structure.unflatten(leaves[self.result_count :])
        del leaves[self.result_count :]
        if self.modules_static is not None:
            returned = call.update_modules(self.modules_static, state)
            leaves = [returned[x.number] if type(x) is _Module else x for x in leaves]
        return self.result_structure.unflatten(leaves), refs

    def changed_module(self, call: Arguments, positions: Sequence[int]) -> int | None:
        """The first of the call's modules at those positions that the function may change."""
        if self.modules_static is None:
            return None
        olds = (output.replaces for output in self.outputs if output.replaces is not None)
        paths = [call.paths[call.positions[n]] for n in olds]
        for position in positions:
            own = call.paths[position]
            if not self.keeps_given or any(path[: len(own)] == own for path in paths):
                return position
        return None


def is_tracing() -> bool:
    """Whether this thread is inside a function that `offload` is tracing.

    False in an inner `jit` or loop. JAX keeps their traces, and may use them again with no plan
    around them, so a call there is staged. The outer plan sees through that.
    """
    traces: Sequence[object] = getattr(_thread, "traces", ())
    return bool(traces) and thread_state.records_into(traces[-1])


def inline(call: Arguments) -> Any:
    """A call inside another offloaded function, whose plan covers it. It is traced as by `jit`."""
    leaves = [
        jax.device_put(leaf) if is_traced(leaf) and kind_of(leaf) is not Kind.TRACER else leaf
        for leaf in call.leaves
    ]
    try:
        return call.call(leaves)
    except Exception as error:
        _explain(error, call)
        raise


def trace(name: str, call: Arguments) -> Trace:
    """Runs the user's function, once."""
    found, outer = Trace(), getattr(_thread, "traces", ())
    try:
        paths = _record(found, name, call)
    except Exception as error:
        _explain(error, call)
        raise
    finally:
        _thread.traces = outer
    found.jaxpr, found.constants = constants.fix(found.jaxpr)
    supported.check(found.jaxpr, name, is_staged=call.is_staged)
    _find_outputs(found, call, paths)
    return found


def _explain(error: Exception, call: Arguments) -> None:
    """Adds the way out to JAX's and Flax's errors, whose own advice is for `jit`."""
    if type(error).__name__ == "TraceContextError":
        annotate(error, "Pass an NNX module that the function changes as an argument.")
    if isinstance(error, jax.errors.TracerArrayConversionError):
        annotate(error, "If a NumPy weight is indexed there, pass the weight as an argument.")
    if "<host>" in str(error):
        annotate(error, "If the function closes over a pinned array, pass it as an argument.")
    # JAX and Python raise many types for a tracer that stands where a number is needed.
    if (numbers := call.numbers()) and re.search("(?i)tracer|traced", f"{error!r}"):
        names = [call.parameter_path(n) for n in numbers[:_MOST_NAMED]]
        listed = ", ".join(names + ["..."] * (len(numbers) > _MOST_NAMED))
        hint = call.static_hint(numbers)
        annotate(error, f"Like jit, offload traces Python numbers (here {listed}). {hint}")


def _record(found: Trace, name: str, call: Arguments) -> list[Path]:
    """Fills in the jaxpr and the recipe. Returns the path of each of the recipe's leaves."""
    paths: list[Path] = []

    def flat(*tracers: Any) -> list[Any]:
        _thread.traces = (*getattr(_thread, "traces", ()), thread_state.current_trace())
        leaves, refs = list(call.leaves), {}
        for position, tracer in zip(call.positions, tracers, strict=True):
            if isinstance(leaves[position], jax.Ref):
                tracer = refs[position] = jax.new_ref(tracer)
            leaves[position] = tracer
        given = _modules_inside(call, leaves)
        before = _static_part(given)
        result = call.call(leaves)
        is_leaf = is_nnx if nnx_is_in_use() else None
        leaves, found.result_structure = flatten(result, True, is_leaf, traced=True)
        found.result_count = len(leaves)
        result_paths = key_paths(result, found.result_structure, is_leaf)
        returned = _without_modules(leaves, result_paths)
        state = None
        if given or returned:
            found.keeps_given = _static_part(given) == before
            found.modules_static, state = nnx_modules.split(
                (given, returned), is_tracked=bool(given)
            )
            found.keeps_structure = found.keeps_given and not returned
        pairs, found.updates_structure = jax.tree.flatten_with_path(
            (state, {position: jax.freeze(ref) for position, ref in refs.items()})
        )
        leaves += [leaf for _, leaf in pairs]
        paths[:] = [*result_paths, *(path for path, _ in pairs)]
        found.leaves = list(map(_in_recipe, leaves))
        return list(filter(_is_output, leaves))

    # JAX's own errors take their names from these.
    flat.__name__ = flat.__qualname__ = name
    if inspect.isfunction(call.function):  # JAX would print a partial, with all its arrays.
        flat.__wrapped__ = call.function  # type: ignore[attr-defined]
    flat.__signature__ = _signature(call)  # type: ignore[attr-defined]
    found.jaxpr = jax.make_jaxpr(flat)(*call.abstract_values())
    return paths


def _signature(call: Arguments) -> inspect.Signature:
    names: dict[str, None] = {}
    for position in call.positions:
        name = re.sub(r"\W+", "_", call.parameter_path(position)).rstrip("_")
        while name in names or keyword.iskeyword(name) or not name.isidentifier():
            name = f"{name}_" if name.isidentifier() else f"argument_{position}"
        names[name] = None
    return inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    )


def _is_output(leaf: Any) -> bool:
    """float0, the gradient of an integer, has no data."""
    return is_traced(leaf) and getattr(leaf, "dtype", None) != jax.dtypes.float0


def _in_recipe(leaf: Any) -> Any:
    """It keeps no tracer. `_find_outputs` numbers the outputs."""
    if _is_output(leaf):
        return _FromOutput(-1)
    return np.zeros(leaf.shape, jax.dtypes.float0) if is_traced(leaf) else leaf


def _modules_inside(call: Arguments, leaves: list[Any]) -> list[Any]:
    """Puts copies that hold tracers in place of the call's modules, and returns them."""
    if not call.module_positions:
        return []
    state = call.state_structure.unflatten(leaves[call.own_count :])
    copies: list[Any] = nnx_modules.merge(call.modules_static, state, is_inside=True)
    for position, copy in zip(call.module_positions, copies, strict=True):
        leaves[position] = copy
    return copies


def _static_part(given: list[Any]) -> Any:
    if not given:
        return None
    static, state = nnx_modules.split(given, is_tracked=False)
    return static, jax.tree.structure(state)


def _without_modules(leaves: list[Any], paths: list[Path]) -> list[Any]:
    """Takes the NNX modules out of a result's leaves. Refuses a leaf that no call could return."""
    returned: list[Any] = []
    for n, leaf in enumerate(leaves):
        if is_nnx(leaf):
            leaves[n] = _Module(len(returned))
            returned.append(leaf)
        elif not is_traced(leaf):
            try:
                statics.key_of(leaf)
            except statics.NotStaticError as reason:
                raise UnsupportedError(
                    f"{path_name(paths[n], 'result')} {reason}. The function runs once, so every "
                    f"call would return that one object. {statics.way_out(leaf)}"
                ) from None
    return returned


def _find_outputs(found: Trace, call: Arguments, paths: list[Path]) -> None:
    """Says where each traced leaf comes from, and which input it replaces."""
    inputs = {call.paths[position]: n for n, position in enumerate(call.positions)}
    passed_on, avals = _passed_on(found.jaxpr), found.jaxpr.out_avals
    traced = [n for n, leaf in enumerate(found.leaves) if type(leaf) is _FromOutput]
    in_state = {n for n in range(found.result_count, len(paths)) if paths[n][0].idx == 0}
    own_paths = []
    for variable, n in enumerate(traced):
        path, replaces = paths[n] if n < found.result_count else paths[n][1:], None
        if n in in_state and path[0].key == 0:  # In the state of a module that was passed.
            replaces = inputs.get((*call.paths[call.module_positions[path[1].key]], *path[2:]))
        elif n >= found.result_count and n not in in_state:
            replaces = call.positions.index(path[0].key)
        if n in in_state and replaces is not None and passed_on[variable] == replaces:
            found.leaves[n] = _FromInput(call.positions[replaces])
            continue
        type_ = ArrayType(avals[variable].shape, avals[variable].dtype, avals[variable].weak_type)
        if replaces is not None and call.types[replaces][:2] != type_[:2]:
            replaces, found.keeps_given = None, False
        found.leaves[n] = _FromOutput(len(found.outputs))
        found.outputs.append(Output(type_, variable, replaces))
        own_paths.append(path)
    if found.keeps_structure and all(type(found.leaves[n]) is _FromInput for n in in_state):
        found.modules_static = None
    kept = {leaf.position for leaf in found.leaves if type(leaf) is _FromInput}
    found.donated = [
        is_donated and at not in kept
        for is_donated, at in zip(call.donated(), call.positions, strict=True)
    ]
    _match_donations(found, call, own_paths)


def _match_donations(found: Trace, call: Arguments, paths: list[Path]) -> None:
    """Pairs each donated input with an output of its type: by key path, or else in order."""
    free = dict.fromkeys(n for n, is_donated in enumerate(found.donated) if is_donated)
    for output in found.outputs:
        free.pop(output.replaces, None)  # type: ignore[arg-type]
    # An argument's path starts with two entries, and an output's with up to one.
    for skipped in (1, 0, None):
        waiting: dict[Any, collections.deque[int]] = collections.defaultdict(collections.deque)
        for n in free:
            name = None if skipped is None else call.paths[call.positions[n]][2:]
            waiting[call.types[n][:2], name].append(n)
        for number, (output, path) in enumerate(zip(found.outputs, paths, strict=True)):
            matches = waiting[output.type[:2], None if skipped is None else path[skipped:]]
            if output.replaces is None and matches:
                found.outputs[number] = output._replace(replaces=matches[0])
                del free[matches.popleft()]


def _passed_on(closed: Any) -> list[int | None]:
    """For each output, the input that it forwards, if any. An inner `nnx.jit` forwards them all."""
    jaxpr, _ = jaxprs.opened(closed)
    inputs: dict[int, int | None] = {id(var): n for n, var in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in jaxprs.CALLS:
            inner = _passed_on(eqn.params[jaxprs.CALLS[eqn.primitive.name]])
            for var, n in zip(eqn.outvars, inner, strict=True):
                inputs[id(var)] = None if n is None else inputs.get(id(eqn.invars[n]))
    return [inputs.get(id(var)) for var in jaxpr.outvars]
