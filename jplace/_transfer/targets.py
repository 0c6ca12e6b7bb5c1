"""What users give as a target, and the destination that it means for each leaf."""

import enum
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.sharding import PartitionSpec, Sharding

from jplace._backend import devices
from jplace._backend.jax import thread_state
from jplace._base.errors import PlaceError
from jplace._base.trees.containers import is_container_type
from jplace._base.trees.kinds import derives_from
from jplace._base.trees.prefix import MismatchError, spread
from jplace._place.current import as_place
from jplace._place.place import Place
from jplace._transfer.destination import Destination, destination_of, place_destination
from jplace._transfer.preferred import MemoryType, PreferredMemory
from jplace._transfer.sources import Owner, Source, SourceTree

Space = jax.memory.Space
TargetLike: TypeAlias = Any  # A pytree, as well as each of the single targets.


class Relative(enum.Enum):
    """A target that depends on where each leaf is, and on the thread's mesh or current place."""

    STAY = enum.auto()
    DEVICE_SPACE = enum.auto()
    HOST_SPACE = enum.auto()
    MESH = enum.auto()


class TargetTree(NamedTuple):
    """As the user gave it. Which of its leaves are targets shows only beside the data."""

    prefix: Any


Choice: TypeAlias = Destination | PreferredMemory
Choices: TypeAlias = Choice | list[Choice]  # One for all of a tree's sources, or one for each.
Target: TypeAlias = Choice | Relative | TargetTree

_SPACES = {Space.Device: Relative.DEVICE_SPACE, Space.Host: Relative.HOST_SPACE}
MEMORY_KINDS = {
    Relative.DEVICE_SPACE: devices.DEVICE_MEMORY,
    Relative.HOST_SPACE: devices.PINNED_MEMORY,
    Relative.MESH: devices.DEVICE_MEMORY,
}


def as_target(target: TargetLike) -> Target:
    """Resolves a place now, so that an absent one raises here; a `PreferredMemory` only on use."""
    if isinstance(target, (str, Place, jax.Device)):
        return place_destination(target)
    if target is None:
        has_mesh = thread_state.current_mesh() is not None
        return Relative.MESH if has_mesh else place_destination(as_place(None))
    if isinstance(target, Sharding):
        return destination_of(target)
    if isinstance(target, PreferredMemory):
        return Relative.STAY if target.memory_type is MemoryType.DEFAULT else target
    if isinstance(target, PartitionSpec):
        return destination_of(on_current_mesh(target))
    if isinstance(target, Space):
        if target not in _SPACES:
            raise PlaceError(f"{target} names no memory. Use jax.memory.Space.Device or .Host.")
        return _SPACES[target]
    if is_format(target):
        return _with_layout(target)
    return TargetTree(target) if is_tree(target) else place_destination(as_place(target))


def is_format(target: object) -> bool:
    """JAX's pair of a layout and a sharding, whose module is still experimental."""
    cls: type = type(target)
    return derives_from(cls, "jax", "Format")


def _with_layout(target: Any) -> Target:
    if target.layout is None:
        return Relative.STAY if target.sharding is None else destination_of(target.sharding)
    if target.sharding is None:
        raise PlaceError(f"{target} has a layout but no sharding. Add one, such as place.sharding.")
    return destination_of(target.sharding, False, target)


def is_tree(target: TargetLike) -> bool:
    cls: type = type(target)
    if target is None or _is_single(target):
        return False
    return is_container_type(cls) or not jax.tree_util.all_leaves([target])


def is_place(target: TargetLike) -> bool:
    """Whether a single target can only be meant as a place."""
    is_other = isinstance(target, Sharding | PreferredMemory | PartitionSpec | Space | None)
    return not (is_other or is_format(target))


def _is_single(target: object) -> bool:
    return isinstance(target, (str, Place, Sharding, PreferredMemory, PartitionSpec))


def on_current_mesh(spec: PartitionSpec, *, may_be_abstract: bool = False) -> Sharding:
    mesh: Any = thread_state.current_mesh()
    if mesh is None and may_be_abstract:
        mesh = jax.sharding.get_abstract_mesh()
    if mesh is None or mesh.empty:
        raise PlaceError(
            f"The PartitionSpec {spec} needs a mesh, and this thread has none. Make the call under "
            "jax.set_mesh(mesh), or give jax.NamedSharding(mesh, spec)."
        )
    try:
        return _named(mesh, spec)
    except Exception as error:  # JAX has an error class of its own for an axis that is used twice.
        raise PlaceError(
            f"The PartitionSpec {spec} does not suit the current mesh, whose axes are "
            f"{mesh.axis_names}: {error}"
        ) from None


@devices.cleared_with_backends
@functools.lru_cache(maxsize=1024)
def _named(mesh: Any, spec: PartitionSpec) -> Sharding:
    return jax.NamedSharding(mesh, spec)


def check_present(target: TargetLike) -> None:
    """For data that is yet to come: raises now for a target that could not be resolved."""
    for each in _singles(target):
        as_target(each)


def check_spelling(target: TargetLike) -> None:
    """As much of `check_present` as needs neither JAX nor a mesh."""
    for each in _singles(target):
        if is_place(each):
            Place(each)


def _singles(target: TargetLike) -> Iterator[TargetLike]:
    """The targets inside plain containers only: a dataclass may have fields that are no targets."""
    if type(target) in (dict, list, tuple):
        for each in target.values() if type(target) is dict else target:
            yield from _singles(each)
    elif not is_tree(target):
        yield target


def for_each_leaf(tree: SourceTree, prefix: Any, positions: Collection[int]) -> list[TargetLike]:
    """A tree of targets as a list, as long as the leaves. Those at `positions` need one."""
    try:
        return spread(prefix, _is_single, tree.structure, tree.leaves, positions)
    except MismatchError as reason:
        raise PlaceError(
            f"The tree of targets {reason}. It must match the data, but one target may stand for "
            "a whole subtree, and None leaves a JAX array where it is."
        ) from None


def targets_at(tree: SourceTree, target: Target, positions: list[int]) -> list[Choice | Relative]:
    if not isinstance(target, TargetTree):
        single: Choice | Relative = target
        return [single] * len(positions)
    given = for_each_leaf(tree, target.prefix, positions)
    known: dict[int, Any] = {id(None): Relative.STAY}
    found: list[Any] = []
    for position in positions:
        if (resolved := known.get(id(each := given[position]))) is None:
            try:
                resolved = known[id(each)] = as_target(each)
            except PlaceError as error:
                raise PlaceError(f"The target of {tree.path(position)}: {error}") from None
        found.append(resolved)
    return found


def choices_for(tree: SourceTree, target: Target) -> Choices:
    """Resolves `target` for each source, using this thread's mesh and current place."""
    if isinstance(target, (Destination, PreferredMemory)):
        return target
    found: list[Any] = targets_at(tree, target, [source.position for source in tree.sources])
    if Relative not in set(map(type, found)):
        return found
    mesh = thread_state.current_mesh()
    default = as_place(None).sharding if mesh is None else _named(mesh, PartitionSpec())
    return [
        _beside(source, each, default) if type(each) is Relative else each
        for source, each in zip(tree.sources, found, strict=True)
    ]


def _beside(source: Source, target: Relative, default: Sharding) -> Destination:
    keeps = source.owner is Owner.JAX and _keeps_its_devices(source.data, target, default)
    return _in_memory(source.data.sharding if keeps else default, MEMORY_KINDS.get(target))


def _keeps_its_devices(array: Any, target: Relative, default: Sharding) -> bool:
    if target is Relative.MESH:
        return works_with(array.sharding, default.mesh)  # type: ignore[attr-defined]
    # An uncommitted array works with any mesh, and would not once committed to its one device.
    has_mesh = isinstance(default, jax.NamedSharding)
    return bool(array.committed) or (target is Relative.STAY and not has_mesh)


def works_with(sharding: Sharding, mesh: Any) -> bool:
    if not isinstance(sharding, jax.NamedSharding):
        return False
    own: Any = sharding.mesh
    are_auto = own.are_all_axes_auto and mesh.are_all_axes_auto
    return bool(own == mesh or (are_auto and list(own.devices.flat) == list(mesh.devices.flat)))


@devices.cleared_with_backends
@functools.lru_cache(maxsize=1024)
def _in_memory(sharding: Sharding, memory_kind: str | None) -> Destination:
    is_there = memory_kind in (None, sharding.memory_kind)
    return destination_of(sharding if is_there else sharding.with_memory_kind(memory_kind))  # type: ignore[arg-type]


def distinct(choices: Choices) -> Iterable[Choice]:
    return dict.fromkeys(choices) if isinstance(choices, list) else (choices,)


def may_be_cuda(choices: Choices) -> bool:
    """Whether pinned host memory could speed the transfer up."""
    if isinstance(choices, Destination):
        return choices.is_cuda
    if isinstance(choices, list):
        return any(map(may_be_cuda, distinct(choices)))
    return choices.memory_type is not MemoryType.CPU and "cuda" in devices.topology().backends
