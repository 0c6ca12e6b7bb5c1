"""Spreads a tree of options, such as targets, over the leaves of a tree that it is a prefix of."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jax.tree_util import tree_flatten, tree_leaves

from jplace._base.trees.containers import (
    CANNOT_FLATTEN,
    Level,
    is_container_type,
    open_known,
    open_unknown,
)
from jplace._base.trees.flatten import Predicate, root_of
from jplace._base.trees.structure import Branch, Node, Path, Structure, leaves_under, path_name

_SUBTREE = object()


class MismatchError(Exception):
    """Its message completes a sentence that starts with the name of the prefix."""


def spread(
    prefix: Any,
    is_option: Predicate,
    structure: Any,
    leaves: Sequence[Any],
    needed: Collection[int],
) -> list[Any]:
    """One option for each leaf. Only the leaves at the positions in `needed` must have one.

    Containers match by their keys, whatever their types, so a dict serves a dataclass too.
    """
    if not isinstance(structure, Structure):
        options = _spread_by_jax(prefix, is_option, structure, leaves)
        if options is not None:
            return options
    root, needed = root_of(structure, leaves), set(needed)
    found: dict[int, Any] = {}
    extra = []
    for position, each, path in _matches(prefix, root, (), is_option):
        if position is None:
            extra.append(path)
        elif each is not _SUBTREE:
            # A tied weight has several paths, and needs an option at one of them.
            found[position] = found.get(position) if each is None else each
        elif position in needed:
            raise MismatchError(f"has a container where {path_name(path)} is a single array")
    if missing := needed - found.keys():
        path = next(path for position, path in leaves_under(root) if position in missing)
        instead = f", and names {path_name(extra[0])}, which the data lacks" if extra else ""
        raise MismatchError(f"has nothing for {path_name(path)}{instead}")
    if extra:
        raise MismatchError(f"names {path_name(extra[0])}, which the data lacks")
    return [found.get(position) for position in range(len(leaves))]


def _spread_by_jax(
    prefix: Any, is_option: Predicate, structure: Any, leaves: Sequence[Any]
) -> list[Any] | None:
    """Faster, where the containers' types match too."""
    outline: Any
    try:
        options, outline = tree_flatten(prefix)
        if outline != structure:  # To JAX, None is a container.
            options, outline = tree_flatten(prefix, lambda each: each is None)
            subtrees = outline.flatten_up_to(structure.unflatten(leaves))
            counts = map(len, map(tree_leaves, subtrees))
            options = [each for each, n in zip(options, counts, strict=True) for _ in range(n)]
    except CANNOT_FLATTEN:
        return None
    one_of_each = dict(zip(map(type, options), options, strict=True))
    if any(is_container_type(cls) and not is_option(each) for cls, each in one_of_each.items()):
        return None
    return options


def _matches(
    prefix: Any, node: Node, path: Path, is_option: Predicate
) -> Iterator[tuple[int | None, Any, Path]]:
    """Each leaf's position, option and path. The position is None for a key that the data lacks."""
    if (level := _opened(prefix, is_option)) is None:
        yield from ((position, prefix, path) for position, _ in leaves_under(node))
    elif isinstance(node, int):
        yield node, _SUBTREE, path
    elif isinstance(node, Branch):
        children = dict(
            zip(map(_name, node.keys), zip(node.keys, node.children, strict=True), strict=True)
        )
        for key, each in zip(level.keys, level.children, strict=True):
            if _name(key) in children:
                own_key, child = children[_name(key)]
                yield from _matches(each, child, (*path, own_key), is_option)
            else:
                yield None, each, (*path, key)


def _opened(prefix: Any, is_option: Predicate) -> Level | None:
    cls: type = type(prefix)
    if prefix is None or is_option(prefix):
        return None
    return open_known(prefix) or (open_unknown(prefix) if is_container_type(cls) else None)


def _name(key: Any) -> Any:
    """The key, index or attribute name in an entry of a key path."""
    return next((getattr(key, each) for each in ("key", "idx", "name") if hasattr(key, each)), key)
