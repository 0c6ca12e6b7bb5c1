"""The primitive that stands for an offloaded function in its caller's program.

Each of its rules asks the callee. While it traces, JAX does not say whether it will go on to
differentiate or to compile, so the loops are made last, when the call is lowered.

No public call adds a primitive, so this is no fast path: where JAX has changed, it raises.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Protocol, Self

import jax

from jplace._backend.jax import jaxprs
from jplace._base.errors import UnsupportedError


class Callee(Protocol):
    """In its rules, None stands for a zero, and for an operand that is being transposed."""

    jaxpr: Any

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        """Runs it. JAX's caches also hold a parameter only weakly if it is callable."""

    def lowering(self) -> contextlib.AbstractContextManager[Any]:
        """The context of `expand`."""

    def expand(self, platforms: Sequence[str], *tracers: Any) -> Sequence[Any]:
        """Computes it with JAX's own primitives. The tracers' types have no sharding."""

    def giving(self, used: tuple[bool, ...]) -> Self | None:
        """With only those results. None if the call can be dropped."""

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]: ...

    def transpose(self, operands: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]: ...

    def vmap(self, operands: Sequence[Any], axes: Sequence[Any], size: int, name: Any) -> Any:
        """The results, each batched along its first axis."""


def bind(callee: Callee, *operands: Any) -> list[Any]:
    try:
        primitive = _primitive()
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"JAX {jax.__version__} has changed how a primitive is added ({error}), so offload "
            "cannot run under a transformation. Move that inside, as in offload(jax.grad(f))."
        ) from error
    # JAX looks among the parameters for the programs that hold callbacks and collectives.
    return list(primitive.bind(*operands, callee=callee, jaxpr=callee.jaxpr))


def pruned(closed: Any, used: Sequence[bool], kept: Sequence[bool] | bool) -> Any:
    """With only the `used` results. Of the inputs that those do not need, it has the `kept`."""
    from jax.extend.core import ClosedJaxpr
    from jax.interpreters import partial_eval

    jaxpr, constants = jaxprs.opened(closed)
    return ClosedJaxpr(partial_eval.dce_jaxpr(jaxpr, list(used), kept)[0], constants)


def has_tangent(value: Any) -> bool:
    """Inside `jax.jvp`, whether the value depends on what is differentiated."""
    from jax.interpreters import ad

    return isinstance(value, ad.JVPTracer) and _or_none(value.tangent) is not None


def zeros(aval: Any) -> Any:
    """Of that type, with its sharding and its varying axes."""
    from jax.interpreters import ad

    return ad.zeros_like_aval(aval)


def _or_none(tangent: Any) -> Any:
    from jax.interpreters import ad

    is_zero = type(tangent) is ad.Zero or jax.typeof(tangent).dtype == jax.dtypes.float0
    return None if is_zero else tangent


@functools.cache
def _primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir, partial_eval

    def types(*_: Any, callee: Callee, jaxpr: Any) -> Any:
        return jaxpr.out_avals, jaxprs.outer_effects(jaxpr)

    def lower(ctx: Any, *operands: Any, callee: Callee, jaxpr: Any) -> Any:
        platforms = ctx.platforms or ctx.module_context.platforms
        with callee.lowering():
            plain = [jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in]
            inner = ctx.replace(avals_in=plain)
            results = mlir.lower_fun(functools.partial(callee.expand, platforms))(inner, *operands)
        ctx.set_tokens_out(inner.tokens_out)
        return results

    def jvp(primals: Any, tangents: Any, *, callee: Callee, jaxpr: Any) -> Any:
        results, found = callee.jvp(primals, list(map(_or_none, tangents)))
        zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
        return results, [zero if x is None else x for x, zero in zip(found, zeros, strict=True)]

    def transpose(cotangents: Any, *operands: Any, callee: Callee, jaxpr: Any) -> Any:
        known = [None if ad.is_undefined_primal(x) else x for x in operands]
        return callee.transpose(known, list(map(_or_none, cotangents)))

    def batch(axis: Any, operands: Any, axes: Any, *, callee: Callee, jaxpr: Any) -> Any:
        if all(x is None for x in axes) and axis.name not in jaxprs.axis_names(jaxpr):
            return bind(callee, *operands), [None] * len(jaxpr.out_avals)
        return callee.vmap(operands, axes, axis.size, axis.name), [0] * len(jaxpr.out_avals)

    def prune(used: list[bool], *others: Any) -> Any:
        eqn = others[-1]  # From JAX 0.12 on, the Refs that are live come before it.
        if (callee := eqn.params["callee"].giving(tuple(used))) is None:
            return [False] * len(eqn.invars), None
        return [True] * len(eqn.invars), eqn.replace(
            outvars=[var for var, is_used in zip(eqn.outvars, used, strict=True) if is_used],
            params={"callee": callee, "jaxpr": callee.jaxpr},
            effects=jaxprs.outer_effects(callee.jaxpr),
        )

    primitive = Primitive("offload")
    primitive.multiple_results = True
    # Its lowering expands the high-level primitives in its program.
    primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]
    primitive.def_effectful_abstract_eval(types)
    primitive.def_impl(lambda *arrays, callee, jaxpr: callee(*arrays))
    mlir.register_lowering(primitive, lower)
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    batching.fancy_primitive_batchers[primitive] = batch
    partial_eval.dce_rules[primitive] = prune
    return primitive
