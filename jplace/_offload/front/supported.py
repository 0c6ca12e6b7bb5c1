"""Refuses what no plan can run, with the user's line and what to write instead."""

from typing import Any, NoReturn

import jax

from jplace._backend.jax import jaxprs
from jplace._backend.jax.frames import Stack
from jplace._base.errors import UnsupportedError
from jplace._memory import origins
from jplace._offload.front.arguments import Arguments

_ONE_DEVICE = "but offload computes on one device"
_HOST = jax.memory.Space.Host


def stacks_of(eqn: Any, around: tuple[Stack, ...]) -> tuple[Stack, ...]:
    """An equation's own stack ends at the nearest `jit`, which may be a library's."""
    return (eqn.source_info.traceback, *around) if eqn.source_info.traceback else around


def refuse_transformation(name: str) -> NoReturn:
    raise UnsupportedError(
        f"The plan of offload({name}) was asked for under jit or another transformation, where the "
        "call is part of its caller's program. Ask outside, as in "
        f"offload(jax.grad({name})).plan(...), or use jplace.estimate_memory on the caller."
    )


def check_staged(call: Arguments, name: str) -> None:
    """For the arguments of a call under a transformation."""
    for position, array in zip(call.positions, call.arrays, strict=True):
        if isinstance(array, jax.ShapeDtypeStruct):
            problem = "is a ShapeDtypeStruct, which has no data. Pass it to the transformation."
        elif any(map(jax.export.is_symbolic_dim, array.shape)):
            problem = f"has the symbolic shape {array.shape}, but blocks need sizes. Fix them."
        elif isinstance(array, jax.Array) and jax.typeof(array).memory_space == _HOST:
            problem = (
                "is in host memory, from which only a call outside any transformation can stream. "
                "Put it on the device, or move the transformation inside, as in "
                f"offload(jax.grad({name}))."
            )
        else:
            continue
        raise UnsupportedError(f"In offload({name}), {call.name_of(position)} {problem}")


def check(
    closed: Any,
    name: str,
    platform: str | None = None,
    around: tuple[Stack, ...] = (),
    seen: set[int] | None = None,
    *,
    is_staged: bool = False,
) -> None:
    """Of `lax.platform_dependent`'s branches it checks only the platform's, once that is known."""
    seen = set() if seen is None else seen
    if id(closed) in seen:
        return
    seen.add(id(closed))
    jaxpr, constants = jaxprs.opened(closed)
    if any(jaxprs.is_ref(var.aval) for var in jaxpr.constvars) and len(constants):
        raise UnsupportedError(
            f"{name} closes over a Ref, whose updates offload could not return. Pass the Ref as an "
            "argument."
        )
    for eqn in jaxpr.eqns:
        if (problem := _problem(eqn, is_staged)) is not None:
            where = origins.label(*stacks_of(eqn, around)) or name
            raise UnsupportedError(f"{where} uses {eqn.primitive.name}, {problem}")
        for each in jaxprs.inner(eqn.params, platform):
            check(each, name, platform, stacks_of(eqn, around), seen, is_staged=is_staged)


def _problem(eqn: Any, is_staged: bool) -> str | None:
    params = eqn.params
    if eqn.primitive.name in ("shard_map", "xla_pmap"):
        if is_staged:
            return "which offload cannot cut into blocks. Offload the function that it maps."
        return (
            f"{_ONE_DEVICE}. Call the mapped function itself, or jax.vmap of it. To use several "
            "devices, shard the weights with jplace.put and use jax.jit."
        )
    shardings = [params.get("sharding")]
    for each in ("devices", "in_shardings", "out_shardings"):
        shardings += params[each] if isinstance(params.get(each), tuple) else ()
    is_spread = any(isinstance(x, jax.sharding.Sharding) and x.num_devices > 1 for x in shardings)
    if is_spread and not is_staged:
        return f"with a sharding of several devices, {_ONE_DEVICE}. Leave that sharding out."
    if eqn.primitive.name == "scan":
        sliced = eqn.invars[sum(jaxprs.scan_counts(params)) :]
        if any(jaxprs.is_ref(var.aval) for var in sliced):
            return "over a Ref, which offload cannot slice. Close over the Ref, and index it."
    for var in eqn.outvars:
        if not isinstance(getattr(var.aval, "inner_aval", var.aval), jax.core.ShapedArray):
            return (
                f"whose result is a {var.aval}, and offload can keep only arrays between its "
                "steps. Use arrays, order callbacks with ordered=True, or move that part out of "
                "the offloaded function."
            )
    return None
