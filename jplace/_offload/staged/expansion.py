"""Turns a call into JAX's own loops, while the caller's program is lowered.

The graph knows only shapes and dtypes. JAX has checked the rest of each type, and needs it no more:
explicit mesh axes are left to XLA as automatic ones, and in `shard_map` every value is varying.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType

from jplace._base.errors import OutOfMemoryError
from jplace._offload.ir import ops
from jplace._offload.ir.evaluate import evaluate, run_loop
from jplace._offload.ir.graph import Graph, Home, Node, Op, Value
from jplace._offload.ir.limits import TooSmallError
from jplace._offload.passes import refusal
from jplace._offload.passes.lower import IDENTITIES, Lowering
from jplace._offload.passes.trim import trim
from jplace._offload.staged.loops import with_loops
from jplace._offload.timing.hardware import Hardware
from jplace._place.place import Place


class Request(NamedTuple):
    """What the user gave to `offload`."""

    budget: int
    hardware: Hardware | None
    place: Place | None


def without_explicit_axes() -> contextlib.AbstractContextManager[Any]:
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return contextlib.nullcontext()
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    return jax.sharding.use_abstract_mesh(automatic)


def expand(
    name: str,
    jaxprs: Sequence[Any],
    request: Request,
    platforms: Sequence[str],
    tracers: Sequence[Any],
) -> list[Any]:
    """Computes the first of the programs.

    Raises `OutOfMemoryError`, with a budget that would do for the others too.
    """
    platform = platforms[0] if len(platforms) == 1 else None
    hardware = request.hardware or Hardware.of(request.place)

    def within(budget: int, count: int | None = None) -> list[Graph]:
        return [
            with_loops(_lowered(each, platform), budget, hardware, platform)
            for each in jaxprs[:count]
        ]

    try:
        (graph,) = within(request.budget, 1)
    except TooSmallError as error:
        raise OutOfMemoryError(
            f"{refusal.explained(error, name, request.budget, within)} Under a transformation "
            "nothing can wait on the host. For that, move the transformation inside offload."
        ) from None
    apply = functools.partial(_apply, jax.sharding.get_abstract_mesh().manual_axes)
    return evaluate(graph.nodes, graph.inputs, graph.result_values(), tracers, apply)


def _lowered(jaxpr: Any, platform: str | None) -> Graph:
    to = _Untyped(platform, lambda _: Home.DEVICE)
    inputs = [Value(aval.shape, aval.dtype, Home.DEVICE) for aval in jaxpr.in_avals]
    return trim(to.graph(inputs, to.jaxpr(jaxpr, inputs)))


class _Untyped(Lowering):
    identities = IDENTITIES | {"pvary", "reshard"}

    @staticmethod
    def op_of(eqn: Any) -> Op:
        params = {
            name: None if isinstance(value, jax.NamedSharding) else value
            for name, value in eqn.params.items()
        }
        context = _OnMesh(eqn.ctx, jax.sharding.get_abstract_mesh())
        return ops.primitive_op(eqn.primitive, params, context, Lowering.op_of(eqn).has_effects)


class _OnMesh(NamedTuple):
    """An equation's context, but for its mesh."""

    context: Any
    mesh: AbstractMesh

    @property
    @contextlib.contextmanager
    def manager(self) -> Iterator[None]:
        with self.context.manager, jax.sharding.use_abstract_mesh(self.mesh):
            yield


def _apply(axes: Sequence[Any], node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    cast = functools.partial(_varying, axes)
    operands = list(map(cast, operands))
    if node.op.loop is not None:
        return run_loop(node.loop, functools.partial(_apply, axes), *operands, cast=cast)
    return node.op.apply(*operands)


def _varying(axes: Sequence[Any], array: Any) -> Any:
    """It changes only the type, and not even that if `check_vma` is off."""
    if not axes:
        return array
    missing = tuple(axis for axis in axes if axis not in jax.typeof(array).mat.varying)
    return lax.pcast(array, missing, to="varying") if missing else array
