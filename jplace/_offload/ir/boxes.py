"""Rectangular parts of arrays."""

from typing import Any, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Range: TypeAlias = tuple[int, int]  # Start and stop.
Box: TypeAlias = tuple[Range, ...]  # One for each axis.


def whole(shape: Shape) -> Box:
    return tuple((0, length) for length in shape)


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def along(shape: Shape, axis: int, start: int, stop: int) -> Box:
    return tuple((start, stop) if n == axis else (0, length) for n, length in enumerate(shape))


def overlap(first: Box, second: Box) -> Box | None:
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return common if all(start < stop for start, stop in common) else None


def meet(first: Box, second: Box) -> bool:
    return overlap(first, second) is not None  # That of two scalars is (), which is false.


def relative(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    return tuple((a - corner, b - corner) for (a, b), (corner, _) in zip(box, outer, strict=True))


def absolute(box: Box, outer: Box) -> Box:
    """The inverse of `relative`."""
    return tuple((a + corner, b + corner) for (a, b), (corner, _) in zip(box, outer, strict=True))


def index(box: Box) -> tuple[Any, ...]:
    """For NumPy. The ellipsis makes even a scalar's a view."""
    return (*(slice(start, stop) for start, stop in box), ...)


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
