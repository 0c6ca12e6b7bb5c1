"""What differs between JAX's releases in a traced program."""

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params
from jax.sharding import AbstractMesh

# The primitives that only call a program, with the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "offload": "jaxpr",
}


# Those that run one of their programs on all their operands, and mean more only to transformations.
WRAPPERS = {
    "composite": ("jaxpr", "call_jaxpr"),
    "custom_vmap_call": ("call",),
    "linear_call": ("callee",),
    "remat_opt": ("fwd_jaxpr",),
}
EXPANDED = ("custom_linear_solve", "call_hi_primitive")


def called(eqn: Any, operands: list[Any]) -> tuple[Any, list[Any]] | None:
    """The program that an equation stands for, if there is one, and that program's operands."""
    name, params = eqn.primitive.name, eqn.params
    if name in CALLS:
        return params[CALLS[name]], operands
    if name in WRAPPERS:
        return next(params[each] for each in WRAPPERS[name] if each in params), operands
    if name == "custom_linear_solve":
        counts = params["const_lengths"]
        own = operands[counts.matvec + counts.vecmat :][: counts.solve]
        return params["jaxprs"].solve, [*own, *operands[sum(counts) :]]
    if name == "call_hi_primitive" and not any(is_ref(var.aval) for var in eqn.invars):
        expand = jax.make_jaxpr(lambda *arrays: eqn.primitive.to_lojax(*arrays, **params))
        avals = (var.aval for var in eqn.invars)
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals)
        with eqn.ctx.manager:
            return expand(*types), operands
    return None


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A program and its constants. They are one object from JAX 0.12 on."""
    return (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())


def inner(params: Mapping[str, Any], platform: str | None) -> Iterator[Any]:
    """The programs among an equation's parameters, less the branches for other platforms."""
    if params.get("branches_platforms") is not None:
        if (branch := platform_branch(params, platform)) is not None:
            yield branch
        return
    for value in params.values():
        for each in value if isinstance(value, tuple) else (value,):
            if hasattr(each, "eqns"):
                yield each


def platform_branch(params: Mapping[str, Any], platform: str | None) -> Any | None:
    """For the `cond` of a `lax.platform_dependent`, the branch that the platform takes, if any."""
    if platform is None or (named := params.get("branches_platforms")) is None:
        return None
    pairs = zip(params["branches"], named, strict=True)
    return next((each for each, names in pairs if names is None or platform in names), None)


def platform_of(device: Any) -> str:
    """The name by which JAX chooses a device's lowering rules."""
    if device.platform != "gpu":
        return str(device.platform)
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def with_constants(closed: Any, replacement: Callable[[Any], Any]) -> Any:
    """The program with `replacement(x)` for each constant and literal, in inner programs too."""
    done: dict[int, Any] = {}

    def atoms(old: Sequence[Any]) -> list[Any]:
        return [literal(each) if isinstance(each, Literal) else each for each in old]

    def literal(old: Literal) -> Literal:
        return old if (value := replacement(old.val)) is old.val else Literal(value, old.aval)

    def parameter(old: Any) -> Any:
        if isinstance(old, tuple):
            new = tuple(map(parameter, old))
            return old if _are_same(new, old) else getattr(old, "_make", tuple)(new)
        if not hasattr(old, "eqns"):
            return old
        if id(old) not in done:
            done[id(old)] = program(old)
        return done[id(old)]

    def equation(old: Any) -> Any:
        operands, params = atoms(old.invars), {k: parameter(v) for k, v in old.params.items()}
        is_same = _are_same((*operands, *params.values()), (*old.invars, *old.params.values()))
        return old if is_same else old.replace(invars=operands, params=params)

    def program(old: Any) -> Any:
        jaxpr, constants = opened(old)
        eqns, results = list(map(equation, jaxpr.eqns)), atoms(jaxpr.outvars)
        new = list(map(replacement, constants))
        # JAX's caches know a program by its identity, so one that has not changed is kept.
        if _are_same((*eqns, *results, *new), (*jaxpr.eqns, *jaxpr.outvars, *constants)):
            return old
        body = jaxpr.replace(eqns=eqns, outvars=results)
        return ClosedJaxpr(body, new) if new or jaxpr is not old else body

    return program(closed)


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return all(map(operator.is_, first, second))


def equations(closed: Any) -> Iterator[Any]:
    """In inner programs too."""
    for eqn in opened(closed)[0].eqns:
        yield eqn
        for each in jaxprs_in_params(eqn.params):
            yield from equations(each)


def _is_of(effect: Any, *classes: str) -> bool:
    """JAX does not export the classes of its effects."""
    return any(cls.__name__ in classes for cls in type(effect).__mro__)


def outer_effects(closed: Any) -> set[Any]:
    """Those that its caller sees, if it takes no Ref."""
    own = "JaxprInputEffect", "InternalMutableArrayEffect"
    return {effect for effect in closed.effects if not _is_of(effect, *own)}


def side_effects(closed: Any) -> set[Any]:
    """Of a program or an equation. JAX also counts a collective's axis as an effect."""
    return {effect for effect in outer_effects(closed) if not _is_of(effect, "NamedAxisEffect")}


def makes_refs(closed: Any) -> bool:
    return any(_is_of(effect, "InternalMutableArrayEffect") for effect in closed.effects)


def axis_names(closed: Any) -> set[Hashable]:
    """Those that its collectives use."""
    return {effect.name for effect in closed.effects if _is_of(effect, "NamedAxisEffect")}


def without_side_effects(closed: Any) -> tuple[Any, set[Any]]:
    """Drops the effects that give no result. Those that give one are only marked as pure.

    Also returns the primitives of those, which the caller must see pruned.
    """
    silenced: set[Any] = set()

    def parameter(old: Any) -> Any:
        if isinstance(old, tuple):
            new = tuple(map(parameter, old))
            return old if _are_same(new, old) else getattr(old, "_make", tuple)(new)
        return program(old) if hasattr(old, "eqns") else old

    def equation(old: Any) -> Iterator[Any]:
        is_call = any(map(side_effects, jaxprs_in_params(old.params)))
        if not (effects := side_effects(old)):
            yield old
        elif is_call or old.outvars:
            silenced.update(() if is_call else [old.primitive])
            params = {name: parameter(value) for name, value in old.params.items()}
            yield old.replace(params=params, effects=old.effects - effects)

    def program(old: Any) -> Any:
        if not (effects := side_effects(old)):
            return old
        jaxpr, constants = opened(old)
        eqns = [new for eqn in jaxpr.eqns for new in equation(eqn)]
        body = jaxpr.replace(eqns=eqns, effects=jaxpr.effects - effects)
        return ClosedJaxpr(body, constants) if len(constants) or jaxpr is not old else body

    return program(closed), silenced


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def placements(closed: Any) -> list[Any]:
    """For each result, the sharding that `device_put` or a constraint last gave it, or None."""
    jaxpr, _ = opened(closed)
    placed: dict[Any, Any] = {}
    for eqn in jaxpr.eqns:
        given = [placed.get(each) for each in eqn.invars if not isinstance(each, Literal)]
        targets = [next(filter(None, given), None)] * len(eqn.outvars)
        if eqn.primitive.name == "device_put":
            targets = list(eqn.params["devices"])
        elif eqn.primitive.name == "sharding_constraint":
            targets = [eqn.params["sharding"]]
        elif targets and targets[0] is not None and len(targets[0].device_set) > 1:
            continue  # Only the compiler knows how the results are split.
        for var, target in zip(eqn.outvars, targets, strict=True):
            if isinstance(target, jax.Device):
                target = jax.sharding.make_single_device_sharding(target)
            mesh = getattr(target, "mesh", None)
            if isinstance(target, jax.sharding.Sharding) and not isinstance(mesh, AbstractMesh):
                placed[var] = target
    return [None if isinstance(each, Literal) else placed.get(each) for each in jaxpr.outvars]


def is_ref(aval: Any) -> bool:
    return hasattr(aval, "inner_aval")


def bind(primitive: Any, params: Mapping[str, Any], context: Any, *operands: Any) -> list[Any]:
    """Applies an equation's primitive to other operands."""
    with context.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def params_key(name: str, params: Mapping[str, Any]) -> Hashable:
    """Equal for equations that compute the same, even if they were traced apart."""
    if name in ("jit", "custom_jvp_call", "custom_vjp_call"):  # The rest is names and derivatives.
        return _program_key(params[CALLS[name]])
    return tuple((each, _key(value)) for each, value in sorted(params.items()))


class ByIdentity:
    def __init__(self, value: Any) -> None:
        self.value = value  # Kept, so that its id is not used again.

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value


def _key(value: Any) -> object:
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    if isinstance(value, float | complex | np.generic):  # 0.0 == -0.0, and NaN != NaN.
        return type(value), repr(value)
    if hasattr(value, "eqns"):
        return _program_key(value)
    try:
        hash(value)
    except TypeError:
        return ByIdentity(value)
    return type(value), value


def _program_key(closed: Any) -> Hashable:
    jaxpr, constants = opened(closed)
    numbers: dict[Any, Hashable] = {
        var: n for n, var in enumerate((*jaxpr.constvars, *jaxpr.invars))
    }

    def operand(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return numbers[atom]

    key: list[Hashable] = [*map(ByIdentity, constants), *(var.aval for var in numbers)]
    for eqn in jaxpr.eqns:
        params = params_key(eqn.primitive.name, eqn.params)
        key.append((eqn.primitive, params, eqn.ctx, *map(operand, eqn.invars)))
        numbers.update({var: (len(key), n) for n, var in enumerate(eqn.outvars)})
    return (*key, *map(operand, jaxpr.outvars))
