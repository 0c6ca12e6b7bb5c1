"""A traced function within a budget, and the functions that JAX's transformations derive from it.

A derivative takes the function's own arguments and computes all else again. So no value inside the
function is a residual, and the compiler plans a backward pass together with what it repeats.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from jplace._backend.jax import jaxprs, staged_call, thread_state
from jplace._base.errors import UnsupportedError
from jplace._memory import origins
from jplace._offload.staged import expansion
from jplace._offload.staged.expansion import Request

_T = TypeVar("_T")


class _Primal(NamedTuple):
    """What a function is the tangent of. It takes that one's operands, and then their tangents."""

    jaxpr: Any
    inputs: tuple[int, ...]  # Those that have tangents.
    outputs: tuple[int, ...]


@dataclasses.dataclass(eq=False, repr=False)
class Callee:
    """See `staged_call.Callee`. It keeps what it derives, so that eager calls compile once.

    Attributes:
      request: or, as a text, why it cannot be compiled. It can still be traced and transformed,
        for `jax.eval_shape` and for an offloaded function around it, whose plan covers it.
      is_derivative: if so, it computes again what another call has, without that call's effects.
      gradients: the programs of all the function's backward passes. A refusal allows for them.
    """

    name: str
    jaxpr: Any
    request: Request | str
    enables_x64: bool
    is_derivative: bool = False
    primal: _Primal | None = None
    gradients: list[Any] = dataclasses.field(default_factory=list)
    _derived: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        with self._options():
            return self._jitted(*arrays)  # type: ignore[no-any-return]

    @functools.cached_property
    def _jitted(self) -> Any:
        # Of a copy: JAX keeps a trace while its function lives, and this object keeps that.
        copy = dataclasses.replace(self)

        def call(*arrays: Any) -> list[Any]:
            return staged_call.bind(copy, *arrays)

        call.__name__ = self.name
        return jax.jit(call)

    def _options(self) -> contextlib.AbstractContextManager[None]:
        return thread_state.options(enable_x64=self.enables_x64, disable_jit=False)

    def lowering(self) -> contextlib.AbstractContextManager[Any]:
        return expansion.without_explicit_axes()

    def expand(self, platforms: Sequence[str], *tracers: Any) -> Sequence[Any]:
        if isinstance(self.request, str):
            raise UnsupportedError(self.request)
        name = f"The derivative of {self.name}" if self.is_derivative else self.name
        programs = [self.jaxpr, *(each for each in self.gradients if each is not self.jaxpr)]
        with self._options():
            return expansion.expand(name, programs, self.request, platforms, tracers)

    def giving(self, used: tuple[bool, ...]) -> "Callee | None":
        if not (any(used) or jaxprs.side_effects(self.jaxpr) or isinstance(self.request, str)):
            return None
        return self if all(used) else self._once(Callee._giving, used)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        forward, tangent = self._once(Callee._jvp, _types(tangents))
        results = staged_call.bind(forward, *primals)
        outputs = tangent.primal.outputs if tangent.primal else ()
        found = staged_call.bind(tangent, *primals, *_present(tangents)) if outputs else ()
        return results, _placed([None] * len(results), outputs, found)

    def transpose(self, operands: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
        nothing = [None] * len(operands)
        if not _present(cotangents):
            return nothing
        transposed = self._once(Callee._transposed, _types(operands), _types(cotangents))
        found = staged_call.bind(transposed, *_present(operands), *_present(cotangents))
        return _placed(nothing, _absent(operands), found)

    def vmap(self, operands: Sequence[Any], axes: Sequence[Any], size: int, name: Any) -> Any:
        function = _function(self.jaxpr)
        batched = jax.vmap(function, tuple(axes), axis_name=name, axis_size=size)
        refusal = (
            f"offload({self.name}) was called under vmap, or under jacfwd, jacrev or hessian, "
            f"which would take its budget {size} times. Move that inside, as in "
            f"offload(jax.vmap({self.name})), or loop with jax.lax.map."
        )
        with self._options():
            jaxpr = _traced(batched, _types(operands))
        request = self.request if size == 1 else refusal
        return staged_call.bind(self._like(jaxpr, request=request), *operands)

    def _once(self, derive: Callable[..., _T], *arguments: Hashable) -> _T:
        if (key := (derive, *arguments)) not in self._derived:
            with self._options():
                self._derived[key] = derive(self, *arguments)
        return self._derived[key]  # type: ignore[no-any-return]

    def _like(self, jaxpr: Any, **changes: Any) -> "Callee":
        return dataclasses.replace(self, **{"jaxpr": jaxpr, "primal": None, **changes})

    def _giving(self, used: tuple[bool, ...]) -> "Callee":
        if (primal := self.primal) is not None:
            primal = primal._replace(outputs=tuple(itertools.compress(primal.outputs, used)))
        return self._like(staged_call.pruned(self.jaxpr, used, True), primal=primal)

    def _jvp(self, tangents: tuple[Any, ...]) -> tuple["Callee", "Callee"]:
        """One call for the results and one for the tangents, as JAX transposes only the second."""
        inputs, outputs = _positions(tangents), list[int]()
        count, results = len(tangents), len(self.jaxpr.out_avals)

        def both(*arrays: Any) -> list[Any]:
            def function(*moving: Any) -> tuple[list[Any], list[Any]]:
                found = _function(self.jaxpr)(*_placed(arrays[:count], inputs, moving))
                outputs[:] = [n for n, x in enumerate(found) if staged_call.has_tangent(x)]
                return [found[n] for n in outputs], found

            primals = tuple(arrays[n] for n in inputs)
            _, derivatives, found = jax.jvp(function, primals, arrays[count:], has_aux=True)
            return [*found, *derivatives]

        jaxpr = _traced(both, [*self.jaxpr.in_avals, *_present(tangents)])
        if jaxprs.makes_refs(jaxpr):  # JAX gives each Ref a tangent, whatever is written to it.
            jaxpr, outputs = _without_zeros(jaxpr, count, outputs)
        is_result = [n < results for n in range(len(jaxpr.out_avals))]
        tangent = self._repeated(jaxpr, [not each for each in is_result])
        if self.is_derivative and not jaxprs.side_effects(self.jaxpr):
            jaxpr = self._repeated(jaxpr, [True] * len(is_result))
        # The results are those of the custom rules, if they can be had without the tangents.
        forward = staged_call.pruned(
            jaxpr, is_result, [n < count for n in range(len(jaxpr.in_avals))]
        )
        primal = _Primal(self.jaxpr, inputs, tuple(outputs))
        return (
            self._like(forward) if len(forward.in_avals) == count else self,
            self._like(tangent, is_derivative=True, primal=primal),
        )

    def _transposed(self, operands: tuple[Any, ...], cotangents: tuple[Any, ...]) -> "Callee":
        """A linear function's transpose is its `vjp` at any point. A tangent's is its primal's."""
        jaxpr, inputs, outputs = self.jaxpr, _absent(operands), _positions(cotangents)
        if self.primal is not None and min(inputs) >= (count := len(self.primal.jaxpr.in_avals)):
            jaxpr, inputs = self.primal.jaxpr, tuple(self.primal.inputs[n - count] for n in inputs)
            outputs = tuple(self.primal.outputs[n] for n in outputs)
        known = _positions(operands)

        def forward(*given: Any) -> Any:
            arrays = _placed(operands, known, given)[: len(jaxpr.in_avals)]
            pairs = zip(arrays, jaxpr.in_avals, strict=True)
            arrays = [staged_call.zeros(aval) if x is None else x for x, aval in pairs]

            def function(*moving: Any) -> list[Any]:
                found = _function(jaxpr)(*_placed(arrays, inputs, moving))
                return [found[n] for n in outputs]

            return jax.vjp(function, *(arrays[n] for n in inputs))[1]

        first, pullback = jax.make_jaxpr(forward, return_shape=True)(*_present(operands))
        first = self._repeated(first, [True] * len(first.out_avals))
        structure = jax.tree.structure(pullback)

        def both(*arrays: Any) -> Any:
            residuals = _function(first)(*arrays[: len(known)])
            return jax.tree.unflatten(structure, residuals)(list(arrays[len(known) :]))

        whole = _traced(both, [*_present(operands), *_present(cotangents)])
        self.gradients.append(whole := staged_call.pruned(whole, [True] * len(inputs), True))
        return self._like(whole, is_derivative=True)

    def _repeated(self, jaxpr: Any, used: Sequence[bool]) -> Any:
        """Those results, without the effects, which have happened in the call itself."""
        silent, silenced = jaxprs.without_side_effects(jaxpr)
        silent = staged_call.pruned(silent, used, True)
        for eqn in jaxprs.equations(silent) if silenced else ():
            if eqn.primitive in silenced:
                where = origins.label(eqn.source_info.traceback) or self.name
                raise UnsupportedError(
                    f"The derivative of offload({self.name}) computes the function again, and "
                    f"needs the result of {eqn.primitive.name} at {where}, which may run only "
                    "once. Call that outside, and pass its result as an argument."
                )
        return silent


def _without_zeros(jvp: Any, count: int, outputs: list[int]) -> tuple[Any, list[int]]:
    """Drops the tangents, which come last, that need only the first `count` operands."""
    numbers = range(len(jvp.out_avals))
    is_primal, first = [n < count for n in range(len(jvp.in_avals))], len(numbers) - len(outputs)
    alone = (staged_call.pruned(jvp, [m == n for m in numbers], is_primal) for n in numbers[first:])
    used = [len(each.in_avals) > count for each in alone]
    pruned = staged_call.pruned(jvp, [*[True] * first, *used], True)
    return pruned, list(itertools.compress(outputs, used))


def _function(jaxpr: Any) -> Callable[..., list[Any]]:
    return functools.partial(jax.core.eval_jaxpr, *jaxprs.opened(jaxpr))


def _traced(function: Callable[..., Any], types: Iterable[Any]) -> Any:
    return jax.make_jaxpr(lambda *arrays: function(*arrays))(*types)


def _types(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(None if x is None else jax.typeof(x) for x in values)


def _present(values: Sequence[Any]) -> list[Any]:
    return [x for x in values if x is not None]


def _positions(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(n for n, x in enumerate(values) if x is not None)


def _absent(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(n for n, x in enumerate(values) if x is None)


def _placed(values: Sequence[Any], positions: Sequence[int], new: Iterable[Any]) -> list[Any]:
    found = dict(zip(positions, new, strict=True))
    return [found.get(n, x) for n, x in enumerate(values)]
