"""Spreads a tree of options, such as targets, over the leaves of a tree that it is a prefix of."""

from collections.abc import Collection, Sequence
from typing import Any

from jax.tree_util import tree_flatten, tree_leaves

from jplace._trees.containers import CANNOT_FLATTEN, is_container_type, open_known, open_unknown
from jplace._trees.flatten import Predicate, root_of
from jplace._trees.structure import Branch, Node, Path, Static, Structure, leaves_under, path_name


class MismatchError(Exception):
    """The end of a sentence that starts with the name of the prefix."""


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
    options = [None] * len(leaves)
    _spread(prefix, root_of(structure, leaves), (), is_option, set(needed), options)
    return options


def _spread_by_jax(
    prefix: Any, is_option: Predicate, structure: Any, leaves: Sequence[Any]
) -> list[Any] | None:
    """Ten times as fast, where the containers' types match too."""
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


def _spread(
    prefix: Any, node: Node, path: Path, is_option: Predicate, needed: set[int], options: list[Any]
) -> None:
    if isinstance(node, Static):
        return
    level = None if prefix is None or is_option(prefix) else open_known(prefix)
    cls: type = type(prefix)
    if level is None and is_container_type(cls) and not is_option(prefix):
        level = open_unknown(prefix)
    if level is None:
        for position, _ in leaves_under(node):
            options[position] = prefix
        return
    if not isinstance(node, Branch):
        if node in needed:
            raise MismatchError(f"has a {cls.__name__} where {path_name(path)} is a single array")
        return
    given = dict(
        zip(map(_name, level.keys), zip(level.keys, level.children, strict=True), strict=True)
    )
    for key, child in zip(node.keys, node.children, strict=True):
        if _name(key) in given:
            _spread(given.pop(_name(key))[1], child, (*path, key), is_option, needed, options)
        elif any(position in needed for position, _ in leaves_under(child)):
            raise MismatchError(f"has nothing for {path_name((*path, key))}")
    for key, _ in given.values():
        raise MismatchError(f"names {path_name((*path, key))}, which the data does not have")


def _name(key: Any) -> Any:
    """The key, index or attribute name in an entry of a key path."""
    return next((getattr(key, each) for each in ("key", "idx", "name") if hasattr(key, each)), key)
