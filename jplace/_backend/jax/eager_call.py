"""Runs a function on the concrete arrays behind the tracers of a bare grad or vmap."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import jax

from jplace._backend.jax.fast_paths import expect, fast_path
from jplace._backend.jax.probing import probe_array

# (move, move_tangent, tracers). `move(*arrays)` must return arrays with the same values, and
# `move_tangent(n, tangent)` does the same for the tangent of the nth.
EagerCall: TypeAlias = Callable[[Callable[..., Any], Callable[..., Any], Sequence[Any]], list[Any]]


class BeingRecordedError(Exception):
    """A tracer has no array behind it, as under `jax.ensure_compile_time_eval` inside jit."""


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise BeingRecordedError


@fast_path("limits under vmap and grad")
def EAGER_CALL() -> EagerCall:
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching

    primitive = Primitive("jplace_put")
    primitive.multiple_results = True
    primitive.def_impl(lambda *arrays, move, move_tangent: move(*arrays))
    primitive.def_abstract_eval(_refuse)

    def batch(arrays: Sequence[Any], axes: Any, **functions: Any) -> Any:
        return primitive.bind(*arrays, **functions), axes

    def differentiate(arrays: Sequence[Any], tangents: Sequence[Any], **functions: Any) -> Any:
        moved = primitive.bind(*arrays, **functions)
        return moved, [
            ad.Zero(jax.typeof(array).to_tangent_aval())
            if type(tangent) is ad.Zero
            else functions["move_tangent"](n, tangent)
            for n, (array, tangent) in enumerate(zip(moved, tangents, strict=True))
        ]

    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = differentiate

    def call(move: Any, move_tangent: Any, tracers: Sequence[Any]) -> list[Any]:
        return list(primitive.bind(*tracers, move=move, move_tangent=move_tangent))

    with probe_array() as array:
        seen: list[Any] = []

        def move(x: Any) -> list[Any]:
            seen.append(x)
            return [x]

        def note(x: Any) -> Any:
            return call(move, lambda _, tangent: tangent, [x])[0]

        jax.vmap(note)(array)
        jax.jvp(note, [1.0], [1.0])
        expect(seen[0] is array and len(seen) == 2, "runs a primitive on the arrays behind tracers")
    return call
