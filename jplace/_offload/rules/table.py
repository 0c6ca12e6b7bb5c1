"""One row for each op. The passes ask this table, and never look at an op's name."""

import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jplace._offload.ir.graph import Node, Runs, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.rules import (
    indexing,
    loops,
    picks,
    products,
    random,
    reductions,
    rewrites,
    shapes,
    windows,
)
from jplace._offload.rules.index import Index

if TYPE_CHECKING:
    from jplace._offload.passes.lower import Lowering


class Trait(enum.Flag):
    NONE = 0
    CHEAP = enum.auto()  # It costs no more than reading its operands, so it may be done twice.
    PRODUCT = enum.auto()
    SHRINKS = enum.auto()  # A reduction.
    REPEATS = enum.auto()  # Its output is a pattern, which XLA never stores.
    TOUCHES_PART = enum.auto()  # Of its first operand, it reads or writes only some.
    SLICES = enum.auto()  # It takes a box of its first operand, at the starts that follow.
    ELEMENTWISE = enum.auto()  # Its output may overwrite any operand of its type.
    UPDATES = enum.auto()  # Its output may overwrite its first operand.
    ALIASES = enum.auto()  # Its output is its operand's buffer, so it needs no kernel.
    COMPARES = enum.auto()  # The last bit of an operand can change its result.
    EQUATES = enum.auto()
    SELECTS = enum.auto()  # Its output is made of the largest or smallest elements, unchanged.
    ADDS = enum.auto()


def _elementwise_flops(node: Node) -> float:
    return max((value.size for value in (*node.inputs, *node.outputs)), default=0)


def _no_flops(_: Node) -> float:
    return 0


def _update_flops(node: Node) -> float:
    return max(value.size for value in node.inputs[1:])


class Rule(NamedTuple):
    indices: Callable[[Node], list[Index]] = lambda _: []
    traits: Trait = Trait.NONE
    flops: Callable[[Node], float] = _elementwise_flops
    # Adds simpler nodes in its place and gives their outputs, or gives None.
    rewrite: "Callable[[Lowering, Node, Limits], Sequence[Value] | None] | None" = None
    # The same as a view, or as an op of the host. It too may give None.
    on_host: "Callable[[Lowering, Node], Value | None] | None" = None
    # Each group of operands in which it is linear, while the others are fixed.
    linear: Sequence[slice] = ()
    position: Callable[..., Any] | None = None  # Of the element that a reduction selects.


def rule_of(node: Node) -> Rule:
    return RULES.get(node.op.name, _WHOLE) if node.op.runs is Runs.ON_DEVICE else _WHOLE


def has(node: Node, traits: Trait) -> bool:
    """Whether it has any of them."""
    return bool(rule_of(node).traits._value_ & traits._value_)  # Flag's own & is slow.


def indices_of(node: Node, *, with_sums: bool = False) -> list[Index]:
    """Effects and callbacks must happen once and in order, which only a scan's own steps see to.

    Args:
      with_sums: whether a loop also has the axes over which its body sums.
    """
    runs_once = node.op.has_effects or _calls_back(node)

    def is_usable(index: Index) -> bool:
        cut = *(node.inputs[n] for n in index.inputs), *(node.outputs[n] for n in index.outputs)
        is_long = index.size > 1 or any(index.shifts(node, n) for n in index.inputs)
        return is_long and all(x.nbytes for x in cut) and (bool(index.direction) or not runs_once)

    if node.op.loop is None and not all(x.nbytes for x in (*node.inputs, *node.outputs)):
        return []
    if with_sums and node.op.loop and node.op.runs is Runs.ON_DEVICE:
        return list(filter(is_usable, loops.indices(indices_of, node, _linear_of)))
    return list(filter(is_usable, rule_of(node).indices(node)))


def _linear_of(node: Node) -> Sequence[slice]:
    """Not of a slice, which finds its rows in one tile and does not add them up."""
    return () if has(node, Trait.SLICES) else rule_of(node).linear


def _calls_back(node: Node) -> bool:
    bodies = node.op.loop.bodies if node.op.loop else ()
    return node.op.name == "pure_callback" or any(_calls_back(x) for b in bodies for x in b.nodes)


def has_any_tile(node: Node, output: Value, limits: Limits) -> bool:
    """Whether a tile of that output, along any axis, needs only tiles of the largest operands."""
    large = {n for n, value in enumerate(node.inputs) if not limits.can_hold(value)}
    usable = (x for x in indices_of(node) if large <= x.inputs.keys() and not x.is_exact)
    spans = filter(None, (index.outputs.get(node.outputs.index(output)) for index in usable))
    return {n for n, length in enumerate(output.shape) if length > 1} <= {x.axis for x in spans}


def flops_of(node: Node) -> float:
    return rule_of(node).flops(node)


def is_repeatable(node: Node) -> bool:
    """Whether it may run twice. An op with no row may be a callback, which declares no effect."""
    if (loop := node.op.loop) is None:
        return rule_of(node) is not _WHOLE and not node.op.has_effects
    return loop.trips is not None and all(is_repeatable(x) for b in loop.bodies for x in b.nodes)


def _loop_flops(node: Node) -> float:
    """A while loop counts as one trip, and a branch as its costliest body."""
    trips = [sum(map(flops_of, body.nodes)) for body in node.loop.bodies]
    return max(trips) if node.loop.picks else sum(map(operator.mul, trips, node.loop.counts()))


def _factorization(cubes: float) -> Rule:
    """For one of about `cubes` times n³ FLOPs."""

    def flops(node: Node) -> float:
        return cubes * node.inputs[0].size * min(node.inputs[0].shape[-2:])

    return Rule(shapes.batched(2), flops=flops)


def _solving_flops(node: Node) -> float:
    return node.outputs[0].size * node.inputs[0].shape[-1]


def _sorting_flops(node: Node) -> float:
    return _elementwise_flops(node) * math.log2(max((2, *node.inputs[0].shape)))


def _rows(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_WHOLE = Rule()
_IN_ALL, _IN_FIRST, _IN_EITHER = [slice(None)], [slice(1)], [slice(1), slice(1, 2)]
_EXTREME = Trait.SHRINKS | Trait.SELECTS
_UPDATING = Trait.CHEAP | Trait.UPDATES | Trait.TOUCHES_PART


def _pointwise(traits: Trait = Trait.NONE, **more: Any) -> Rule:
    return Rule(shapes.elementwise, Trait.CHEAP | Trait.ELEMENTWISE | traits, **more)


def _moves(indices: Callable[[Node], list[Index]], traits: Trait = Trait.NONE, **more: Any) -> Rule:
    return Rule(indices, Trait.CHEAP | traits, _no_flops, **more)


def _scatter(combine: Callable[[Any, Any], Any] | None) -> Rule:
    return Rule(indexing.scatter, _UPDATING, _update_flops, picks.scatter(combine))


RULES: dict[str, Rule] = {
    **_rows(
        """
        abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
        bessel_i1e cbrt ceil clz complex conj convert_element_type copy cos cosh cospi digamma
        erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd igamma igamma_grad_a igammac imag
        integer_pow is_finite lgamma log log1p log2 log2p1 logistic mulhi nextafter not
        one_minus_square or polygamma polynomial population_count pow random_clone random_gamma_grad
        real reduce_precision regularized_incomplete_beta rem round rsqrt shift_left
        shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square tan tanh tanpi
        xla_metadata_value xor zeta
        """,
        _pointwise(),
    ),
    "eq": _pointwise(Trait.COMPARES | Trait.EQUATES),
    **_rows("eq_to ge gt le le_to lt lt_to ne", _pointwise(Trait.COMPARES)),
    **_rows("clamp max min", _pointwise(Trait.SELECTS)),
    **_rows("add add_any", _pointwise(Trait.ADDS, linear=_IN_ALL)),
    **_rows("neg sub", _pointwise(linear=_IN_ALL)),
    "div": _pointwise(linear=_IN_FIRST),
    "mul": _pointwise(linear=_IN_EITHER),
    "select_n": _pointwise(linear=[slice(1, None)]),
    **_rows("threefry2x32 threefry4x32 philox2x32 philox4x32", Rule(shapes.elementwise)),
    "optimization_barrier": _moves(
        shapes.barrier, Trait.ELEMENTWISE | Trait.ALIASES, rewrite=rewrites.barrier
    ),
    # Rearranging.
    "bitcast_convert_type": _moves(shapes.common_axes, Trait.ALIASES),
    "broadcast_in_dim": _moves(
        shapes.broadcast, Trait.REPEATS, rewrite=rewrites.broadcast, linear=_IN_ALL
    ),
    "unpack": _moves(lambda _: [], Trait.ALIASES),
    "concatenate": _moves(
        shapes.concatenate,
        rewrite=rewrites.concatenate,
        on_host=rewrites.concatenate_on_host,
        linear=_IN_ALL,
    ),
    "iota": _moves(shapes.iota, Trait.REPEATS),
    "pad": _moves(windows.pad, linear=_IN_ALL),
    "reshape": _moves(
        shapes.reshape,
        Trait.ALIASES,
        rewrite=rewrites.reshape,
        on_host=rewrites.reshape_on_host,
        linear=_IN_ALL,
    ),
    "rev": _moves(shapes.but_for("dimensions"), on_host=rewrites.reverse_on_host, linear=_IN_ALL),
    "slice": _moves(windows.strided_slice, linear=_IN_ALL),
    "transpose": _moves(shapes.transpose, rewrite=rewrites.transpose, linear=_IN_ALL),
    **_rows("empty empty2 zeros", _moves(shapes.zeros, Trait.REPEATS)),
    # Indexing.
    "dynamic_slice": _moves(
        indexing.dynamic_slice,
        Trait.TOUCHES_PART | Trait.SLICES,
        rewrite=picks.dynamic_slice,
        on_host=picks.window_on_host,
        linear=_IN_FIRST,
    ),
    "dynamic_update_slice": _moves(indexing.dynamic_update, _UPDATING),
    "gather": Rule(indexing.gather, Trait.TOUCHES_PART, _no_flops, picks.gather),
    "scatter": _scatter(None),
    "scatter-add": _scatter(jnp.add),
    "scatter-max": _scatter(lax.max),
    "scatter-min": _scatter(lax.min),
    "scatter-mul": _scatter(jnp.multiply),
    "scatter-sub": _scatter(lax.sub),
    # Reducing.
    "argmax": Rule(reductions.arg_reduction(lax.reduce_max, lax.gt)),
    "argmin": Rule(reductions.arg_reduction(lax.reduce_min, lax.lt)),
    "reduce": Rule(reductions.custom_reduction, Trait.SHRINKS),
    "reduce_and": Rule(reductions.reduction(lax.bitwise_and), Trait.SHRINKS),
    "reduce_max": Rule(reductions.reduction(lax.max), _EXTREME, position=lax.argmax),
    "reduce_min": Rule(reductions.reduction(lax.min), _EXTREME, position=lax.argmin),
    "reduce_or": Rule(reductions.reduction(lax.bitwise_or), Trait.SHRINKS),
    "reduce_prod": Rule(reductions.reduction(lax.mul), Trait.SHRINKS),
    "reduce_sum": Rule(reductions.reduction(lax.add), Trait.SHRINKS, linear=_IN_ALL),
    "reduce_xor": Rule(reductions.reduction(lax.bitwise_xor), Trait.SHRINKS),
    "cumlogsumexp": Rule(reductions.cumulative(jnp.logaddexp)),
    "cummax": Rule(reductions.cumulative(lax.max), Trait.SELECTS),
    "cummin": Rule(reductions.cumulative(lax.min), Trait.SELECTS),
    "cumprod": Rule(reductions.cumulative(lax.mul)),
    "cumsum": Rule(reductions.cumulative(lax.add)),
    "approx_top_k": Rule(shapes.but_for("reduction_dimension"), Trait.SELECTS, _sorting_flops),
    "sort": Rule(shapes.but_for("dimension"), Trait.SELECTS, _sorting_flops),
    "top_k": Rule(reductions.top_k, Trait.SELECTS, _sorting_flops),
    # Products and windows.
    "conv_general_dilated": Rule(windows.convolution, Trait.PRODUCT, windows.convolution_flops),
    "dot_general": Rule(
        products.dot, Trait.PRODUCT, products.dot_flops, rewrites.dot, linear=_IN_EITHER
    ),
    "ragged_dot_general": Rule(products.ragged_dot, Trait.PRODUCT, products.ragged_dot_flops),
    "reduce_window": Rule(windows.pooling(None)),
    "reduce_window_max": Rule(windows.pooling(windows.lowest), Trait.SELECTS),
    "reduce_window_min": Rule(windows.pooling(windows.highest), Trait.SELECTS),
    "reduce_window_sum": Rule(windows.pooling(lambda _: 0)),
    "select_and_gather_add": Rule(windows.pooling_tangent),
    "select_and_scatter_add": Rule(windows.pooling_gradient),
    # Transforms and factorizations.
    "fft": Rule(shapes.fft, flops=_sorting_flops),
    "lu_pivots_to_permutation": Rule(shapes.batched(1)),
    "cholesky": _factorization(1 / 3),
    "lu": _factorization(2 / 3),
    "cholesky_update": Rule(shapes.batched(2)),
    **_rows(
        "geqp3 geqrf householder_product qr symmetric_product tridiagonal", _factorization(4 / 3)
    ),
    **_rows("eig eigh hessenberg schur svd", _factorization(10)),
    **_rows("ormqr triangular_solve", Rule(shapes.solve, flops=_solving_flops)),
    "tridiagonal_solve": Rule(shapes.solve),
    # Random numbers.
    **_rows("random_bits random_split", Rule(random.bits)),
    "random_fold_in": Rule(random.folded_in),
    **_rows("random_gamma random_poisson random_seed raw_bits", Rule(random.by_key)),
    **_rows("random_unwrap random_wrap", _moves(shapes.common_axes, Trait.ALIASES)),
    "loop": Rule(functools.partial(loops.indices, indices_of), flops=_loop_flops),
}

# Why each of JAX's other primitives has no row. `lower` leaves none of the calls and loops.
REASONS = {
    "Only its author knows which of its elements depend on which.": """
        call_exported cudnn_fusion custom_partitioning ffi_call pallas_call pure_callback
        dot_product_attention_bwd dot_product_attention_bwd_wrapper dot_product_attention_fp8_bwd
        dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd
        dot_product_attention_fp8_fwd_wrapper dot_product_attention_fwd
        dot_product_attention_fwd_wrapper
        """,
    "Its operands are in a card's own layout of blocks and scales.": """
        dot_general_ext scaled_dot scaled_matmul scaled_matmul_wrapper
        """,
    "It is an effect, which must happen once and in order.": """
        check dce_sink debug_callback debug_print inspect_sharding io_callback log_extend log_read
        new_log shape_assertion
        """,
    "Its numbers depend on the shape of the whole array.": "rng_bit_generator rng_uniform",
    "It reads or writes a Ref, with indices in a form that JAX keeps private.": """
        accum_grad_in_ref addupdate box_get box_set broadcast_to core_map create_linear empty_ref
        free_ref get new_box pin run_state swap unpin
        """,
    "It asks XLA for a layout, memory or metadata of the whole array.": """
        layout_constraint relayout reshard with_memory_space_constraint xla_metadata_call
        """,
    "It has no array to cut.": """
        after_all axis_index create_token dim_as_value dimension_size platform_index
        """,
    "It needs several devices, which offload refuses.": """
        all_gather all_gather_done all_gather_invariant all_gather_reduced all_gather_reduced_start
        all_gather_start all_to_all all_to_all_done all_to_all_start pbroadcast pbroadcast_done
        pbroadcast_dynamic pbroadcast_start pmax pmax_scatter pmin pmin_scatter ppermute
        ppermute_done ppermute_start precv preduced psend psum psum_done psum_invariant
        psum_invariant_start psum_start pvary pxor ragged_all_to_all reduce_scatter
        reduce_scatter_done reduce_scatter_start reduced_vary_cast reduced_vary_cast_p shard_map
        unreduced_pmax unreduced_pmin unreduced_psum unreduced_psum_start unreduced_reduce_scatter
        unreduced_reduce_scatter_start vary_unreduced_cast vary_unreduced_cast_p
        """,
    "JAX uses it only while it transforms or lowers a program.": """
        call call_hi_primitive_linearized custom_jvp_call_jaxpr custom_lin
        dynamic_update_slice_async_done dynamic_update_slice_async_start from_edtype iota_2x32_shape
        select_and_scatter stage tie to_edtype unreachable zeros_like
        """,
}
