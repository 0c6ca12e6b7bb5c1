"""The indices of ops that slide a window: convolutions, pooling, padding and strided slices.

A tile takes a halo of its operand, in which the rows of the padding are masked.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jplace._offload.ir.graph import Node
from jplace._offload.rules import products
from jplace._offload.rules.index import Index, Span, Tile, along, in_jax, with_params


class _Halo(NamedTuple):
    span: Span  # Of the operand.
    scale: int  # Positions of the window in one step.
    padding: tuple[int, int]  # What is left for the tile's own op to add.
    has_padding: bool  # Whether the whole op reads outside its operand.

    def operand(self, tile: Tile, fill: Any, position: int = 0) -> Any:
        return tile.masked(position, fill) if self.has_padding else tile.inputs[position]


def _halo(axis: int, window: int, stride: int, padding: Sequence[int], dilation: int = 1) -> _Halo:
    """`dilation` is the operand's. The window's own is part of its size."""
    common, before = math.gcd(stride, dilation), int(padding[0])
    scale, low, end = (
        int(stride // common),
        -int(before // dilation),
        int(window - 1 - stride - before),
    )
    high = max(end // int(dilation) + 1, low + 1 - scale)
    left = before + low * dilation, end - (high - 1) * dilation
    return _Halo(Span(axis, scale, low, high), int(dilation // common), left, max(padding) > 0)


def _sliding(
    node: Node, halo: _Halo, axis: int, function: Callable[..., Any], count: int = 1
) -> Index:
    """For `function(halo, tile)`, with a halo of the first `count` operands."""
    size = -(-node.outputs[0].shape[axis] // halo.scale)
    outputs = dict.fromkeys(range(len(node.outputs)), Span(axis, halo.scale))
    return Index(size, dict.fromkeys(range(count), halo.span), outputs, in_jax(function, halo))


def _with(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def _dilated(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1


def pad(node: Node) -> list[Index]:
    config = node.op.params["padding_config"]

    def padded(halo: _Halo, tile: Tile) -> list[Any]:
        axis, fill = halo.span.axis, tile.inputs[1]
        own = _with(config, axis, (*halo.padding, config[axis][2]))
        return [lax.pad(halo.operand(tile, fill), fill, own)]

    return [
        _sliding(node, _halo(n, 1, 1, each[:2], each[2] + 1), n, padded)
        if any(each)
        else along(node, [n])[0]
        for n, each in enumerate(config)
    ]


def strided_slice(node: Node) -> list[Index]:
    params = node.op.params
    starts, limits, strides = params["start_indices"], params["limit_indices"], params["strides"]

    def sliced(halo: _Halo, tile: Tile) -> list[Any]:
        axis, (array,) = halo.span.axis, tile.inputs
        return [
            lax.slice(
                array, _with(starts, axis, 0), _with(limits, axis, array.shape[axis]), strides
            )
        ]

    halos = (_halo(n, 1, stride, (-starts[n], 0)) for n, stride in enumerate(strides))
    return [_sliding(node, halo, n, sliced) for n, halo in enumerate(halos)]


def convolution(node: Node) -> list[Index]:
    params, (image, kernel), shape = node.op.params, node.inputs, node.outputs[0].shape
    of_image, of_kernel, of_output = params["dimension_numbers"]
    found = []
    if params["batch_group_count"] == 1:
        found.append(Index(shape[of_output[0]], {0: Span(of_image[0])}, {0: Span(of_output[0])}))
    for n, (axis, own, new) in enumerate(
        zip(of_image[2:], of_kernel[2:], of_output[2:], strict=True)
    ):
        stride, spacing = params["window_strides"][n], params["rhs_dilation"][n]
        rest = params["padding"][n], params["lhs_dilation"][n]

        def convolved(halo: _Halo, tile: Tile, n: int = n) -> Sequence[Any]:
            operands = halo.operand(tile, 0), tile.inputs[1]
            padding = _with(params["padding"], n, halo.padding)
            if tile.state:
                return products.add_product(tile, *operands, padding=padding)
            return tile.apply(*operands, padding=padding)

        halo = _halo(axis, _dilated(kernel.shape[own], spacing), stride, *rest)
        found.append(_sliding(node, halo, new, convolved))
        # In a kernel's gradient the window is as large as the image, and is summed in parts.
        halo = _halo(axis, _dilated(shape[new], stride), spacing, *rest)
        if kernel.shape[own] > shape[new] and kernel.shape[own] % halo.scale == 0:
            spans = {0: halo.span, 1: Span(own, halo.scale)}
            size = kernel.shape[own] // halo.scale
            found.append(products.summed(node, size, spans, in_jax(convolved, halo)))
    for name, axis in (("batch_group_count", of_image[0]), ("feature_group_count", of_image[1])):
        if (groups := params[name]) > 1:
            features = shape[of_output[1]] // groups
            spans = {0: Span(axis, image.shape[axis] // groups), 1: Span(of_kernel[0], features)}
            tile = with_params(lambda tile, name=name: {name: tile.length})  # type: ignore[misc]
            found.append(Index(groups, spans, {0: Span(of_output[1], features)}, tile))
    if params["batch_group_count"] == params["feature_group_count"] == 1:
        found.append(Index(shape[of_output[1]], {1: Span(of_kernel[0])}, {0: Span(of_output[1])}))
    if params["feature_group_count"] == 1:
        spans = {0: Span(of_image[1]), 1: Span(of_kernel[1])}
        found.append(products.summed(node, image.shape[of_image[1]], spans))
    return found


def convolution_flops(node: Node) -> float:
    kernel, features = node.inputs[1], node.op.params["dimension_numbers"][1][0]
    return float(2 * node.outputs[0].size * kernel.size / kernel.shape[features])


def _pooled_axes(node: Node) -> list[_Halo | None]:
    """None for an axis that the window leaves alone."""
    params, rank = node.op.params, len(node.outputs[0].shape)
    names = "window_dimensions", "window_dilation", "window_strides", "base_dilation"
    axes = zip(*(params.get(name, (1,) * rank) for name in names), params["padding"], strict=True)
    return [
        _halo(n, _dilated(size, spacing), stride, padding, dilation)
        if (size, stride, dilation, *padding) != (1, 1, 1, 0, 0)
        else None
        for n, (size, spacing, stride, dilation, padding) in enumerate(axes)
    ]


def lowest(dtype: Any) -> Any:
    return _extreme(dtype, -1)


def highest(dtype: Any) -> Any:
    return _extreme(dtype, 1)


def _extreme(dtype: Any, sign: int) -> Any:
    if jnp.issubdtype(dtype, jnp.integer):
        bounds = jnp.iinfo(dtype)  # type: ignore[no-untyped-call]
        return bounds.max if sign > 0 else bounds.min
    if not jnp.issubdtype(dtype, jnp.inexact):
        return sign > 0
    has_infinity = np.isinf(np.array(np.inf).astype(dtype))
    return sign * (np.inf if has_infinity else float(jnp.finfo(dtype).max))  # type: ignore[no-untyped-call]


def pooling(identity: Callable[[Any], Any] | None) -> Callable[[Node], list[Index]]:
    """`identity` is by dtype. None means that the op's last operands are the identities."""

    def pooled(halo: _Halo, tile: Tile) -> Sequence[Any]:
        count = len(tile.node.outputs)
        given = tile.inputs[count:]
        fills = given if identity is None else [identity(tile.inputs[0].dtype)]
        operands = (halo.operand(tile, fill, n) for n, fill in enumerate(fills))
        padding = _with(tile.node.op.params["padding"], halo.span.axis, halo.padding)
        return tile.apply(*operands, *given, padding=padding)

    return lambda node: [
        along(node, [n])[0] if halo is None else _sliding(node, halo, n, pooled, len(node.outputs))
        for n, halo in enumerate(_pooled_axes(node))
    ]


def _never_selected(tile: Tile) -> Any:
    is_largest = tile.node.op.params["select_prim"] is lax.ge_p
    return (lowest if is_largest else highest)(tile.inputs[1].dtype)


def pooling_tangent(node: Node) -> list[Index]:
    """`select_and_gather_add`, of the tangents and the operand."""

    def gathered(halo: _Halo, tile: Tile) -> Sequence[Any]:
        operands = halo.operand(tile, 0), halo.operand(tile, _never_selected(tile), 1)
        return tile.apply(
            *operands, padding=_with(node.op.params["padding"], halo.span.axis, halo.padding)
        )

    return [
        along(node, [n])[0] if halo is None else _sliding(node, halo, n, gathered, 2)
        for n, halo in enumerate(_pooled_axes(node))
    ]


def pooling_gradient(node: Node) -> list[Index]:
    """`select_and_scatter_add`. A tile takes each window that meets it, and all of their rows."""
    params, found = node.op.params, []

    def scattered(axis: int, tile: Tile) -> list[Any]:
        operands = tile.masked(0, 0), tile.masked(1, _never_selected(tile))
        (wide,) = tile.apply(*operands, padding=_with(params["padding"], axis, (0, 0)))
        first = -tile.index.inputs[1].low
        config = [(0, 0, 0)] * wide.ndim  # A stride can leave rows that no window meets.
        config[axis] = -first, first + tile.shape()[axis] - wide.shape[axis], 0
        return [lax.pad(wide, np.zeros((), wide.dtype), config)]

    for axis, halo in enumerate(_pooled_axes(node)):
        if halo is None:
            found += along(node, [axis])
            continue
        size, stride = int(params["window_dimensions"][axis]), int(params["window_strides"][axis])
        before = int(params["padding"][axis][0])
        high = (before - 1) // stride + 1
        low = min(-((size - 1 - before) // stride), high)
        rows = Span(axis, stride, low * stride - before, (high - 1) * stride - before + size)
        steps = -(-node.outputs[0].shape[axis] // stride)
        spans = {0: Span(axis, 1, low, high), 1: rows}
        found.append(Index(steps, spans, {0: Span(axis, stride)}, in_jax(scattered, axis)))
    return found
