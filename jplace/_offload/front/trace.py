"""Pass 1: a call becomes a jaxpr over its arrays, and a recipe for the call's result."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import tree_flatten, tree_flatten_with_path

from jplace._backend.jax import jaxprs
from jplace._base.errors import annotate
from jplace._base.trees.kinds import Kind, is_array, is_nnx, kind_of, nnx_is_in_use
from jplace._offload.front import nnx_modules, supported
from jplace._offload.front.arguments import Arguments, ArrayType
from jplace._offload.front.closures import Closure
from jplace._transfer import leaves as checks

_thread = threading.local()


class _FromInput(NamedTuple):
    """A leaf of a module's state that the function has left as it was."""

    position: int  # Among the call's leaves.


class _FromOutput(NamedTuple):
    number: int


class Output(NamedTuple):
    type: ArrayType
    variable: int  # Its index among the jaxpr's outputs.
    replaces: int | None = None  # The input that it is the new value of.


@dataclasses.dataclass(eq=False)
class Trace:
    jaxpr: Any = None  # Takes the call's arrays, and then `weights`.
    weights: Sequence[Any] = ()
    donated: Sequence[bool] = ()
    outputs: list[Output] = dataclasses.field(default_factory=list)
    # The tree (result, modules' state, Refs' values). A leaf is static, or says where it is from.
    leaves: list[Any] = dataclasses.field(default_factory=list)
    structure: Any = None
    modules_static: Any = None  # None if no module is changed or returned.
    keeps_structure: bool = True  # Whether no module is returned, or changed but for its arrays.

    def result(self, call: Arguments, outputs: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
        """Updates the caller's modules. Returns the result, and each Ref's value by position."""

        def resolved(leaf: Any) -> Any:
            if type(leaf) is _FromOutput:
                return outputs[leaf.number]
            return call.leaves[leaf.position] if type(leaf) is _FromInput else leaf

        result, state, refs = self.structure.unflatten(map(resolved, self.leaves))
        if self.modules_static is not None:
            is_tracked = bool(call.module_positions)
            _, returned = nnx_modules.merge(
                self.modules_static, state, is_inside=False, is_tracked=is_tracked
            )
            result = jax.tree.map(lambda x: returned[x.number] if type(x) is _Module else x, result)
        return result, refs


@dataclasses.dataclass(frozen=True)
class _Module:
    number: int  # Among those that the function returns.


def is_tracing() -> bool:
    """Whether this thread is inside a function that `offload` is tracing."""
    return getattr(_thread, "depth", 0) > 0


def trace(function: Any, name: str, call: Arguments, donated: list[bool]) -> Trace:
    """`function` is None if the callee is a pytree, and so is among `call`'s leaves."""
    depth = getattr(_thread, "depth", 0)
    try:
        _thread.depth = depth + 1
        found = _with_closure(function, name, call, donated)
    except Exception as error:
        if type(error).__name__ == "TraceContextError":
            annotate(error, "Pass an NNX module that the function changes as an argument.")
        elif isinstance(error, jax.errors.TracerArrayConversionError):
            annotate(error, "If a NumPy weight is indexed there, pass the weight as an argument.")
        raise
    finally:
        _thread.depth = depth
    supported.check(found.jaxpr, name)
    return found


def _with_closure(function: Any, name: str, call: Arguments, donated: list[bool]) -> Trace:
    """With tracers for closed-over weights if the function allows that, else as `jit` would."""
    closure, failure = Closure(function), None
    if closure.weights:
        try:
            found = _traced(closure.with_weights, closure.weights, name, call, donated)
        except Exception as error:  # It may hand a weight to NumPy.
            failure = error
        else:
            # A callback runs later, when the tracers that it closes over are of no use.
            if not (closure.was_changed() or supported.has_callbacks(found.jaxpr)):
                return found
    try:
        return _traced(lambda _: function, (), name, call, donated)
    except jax.errors.TracerArrayConversionError:
        if failure is None:
            raise
    raise failure  # The attempt with traced weights got further.


def _traced(
    function_with: Callable[[Sequence[Any]], Any],
    weights: Sequence[Any],
    name: str,
    call: Arguments,
    donated: list[bool],
) -> Trace:
    found = Trace(weights=weights, donated=donated)
    paths: list[tuple[Any, ...]] = []

    def flat(*tracers: Any) -> list[Any]:
        leaves, refs = list(call.leaves), {}
        for position, tracer in zip(call.positions, tracers, strict=False):
            if isinstance(leaves[position], jax.Ref):
                tracer = refs[position] = jax.new_ref(tracer)
            leaves[position] = tracer
        given = _modules_inside(call, leaves)
        before = _static_part(given)
        callee, args, kwargs = jax.tree.unflatten(call.structure, leaves[: call.own_count])
        function = function_with(tracers[len(call.positions) :])
        result, returned = _without_modules(
            (callee if function is None else function)(*args, **kwargs)
        )
        state = None
        if given or returned:
            is_changed = returned or _static_part(given) != before
            found.modules_static, state = nnx_modules.split(
                (given, returned), is_tracked=bool(given)
            )
            found.keeps_structure = not is_changed
        pairs, found.structure = tree_flatten_with_path(
            (result, state, {position: jax.freeze(ref) for position, ref in refs.items()})
        )
        paths[:], found.leaves = [path for path, _ in pairs], [leaf for _, leaf in pairs]
        return [leaf for leaf in found.leaves if _is_traced(leaf)]

    flat.__name__ = flat.__qualname__ = name  # For JAX's own errors.
    types = [*call.types, *map(_type_of, weights)]
    found.jaxpr = jax.make_jaxpr(flat)(
        *(jax.ShapeDtypeStruct(*t[:2], weak_type=t.weak) for t in types)
    )
    _find_outputs(found, call, paths)
    return found


def _type_of(weight: Any) -> ArrayType:
    dtype = weight.dtype if kind_of(weight) is Kind.JAX else checks.device_dtype(weight)
    return ArrayType(weight.shape, dtype, False)


def _is_traced(leaf: Any) -> bool:
    """float0, the gradient of an integer, has no data."""
    is_typed_scalar = kind_of(leaf) is Kind.SCALAR and type(leaf).__module__.startswith("jax.")
    return (is_array(leaf) or is_typed_scalar) and leaf.dtype != jax.dtypes.float0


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


def _without_modules(result: Any) -> tuple[Any, list[Any]]:
    if not nnx_is_in_use():
        return result, []
    leaves, structure = tree_flatten(result, is_nnx)
    returned: list[Any] = []
    for n, leaf in enumerate(leaves):
        if is_nnx(leaf):
            leaves[n] = _Module(len(returned))
            returned.append(leaf)
    return jax.tree.unflatten(structure, leaves), returned


def _find_outputs(found: Trace, call: Arguments, paths: list[tuple[Any, ...]]) -> None:
    """Replaces each traced leaf with where it comes from, and says which input it replaces."""
    inputs = {call.paths[position]: n for n, position in enumerate(call.positions)}
    passed_on, avals = _passed_on(found.jaxpr), found.jaxpr.out_avals
    traced = [n for n, leaf in enumerate(found.leaves) if _is_traced(leaf)]
    own_paths = []
    for variable, n in enumerate(traced):
        part, *path = paths[n]
        replaces = None
        if part.idx == 1 and path[0].key == 0:  # In the state of a module that was passed.
            replaces = inputs.get((*call.paths[call.module_positions[path[1].key]], *path[2:]))
        elif part.idx == 2:
            replaces = call.positions.index(path[0].key)
        if part.idx == 1 and replaces is not None and passed_on[variable] == replaces:
            found.leaves[n] = _FromInput(call.positions[replaces])
            continue
        type_ = ArrayType(avals[variable].shape, avals[variable].dtype, avals[variable].weak_type)
        if replaces is not None and call.types[replaces][:2] != type_[:2]:
            replaces = None
        found.leaves[n] = _FromOutput(len(found.outputs))
        found.outputs.append(Output(type_, variable, replaces))
        own_paths.append(tuple(path))
    changes_state = any(
        paths[n][0].idx == 1 and type(found.leaves[n]) is not _FromInput for n in range(len(paths))
    )
    if found.keeps_structure and not changes_state:
        found.modules_static = None
    kept = {leaf.position for leaf in found.leaves if type(leaf) is _FromInput}
    found.donated = [
        is_donated and at not in kept
        for is_donated, at in zip(found.donated, call.positions, strict=True)
    ]
    _match_donations(found, call, own_paths)


def _match_donations(found: Trace, call: Arguments, paths: list[tuple[Any, ...]]) -> None:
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
