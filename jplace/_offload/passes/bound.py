"""The passes that leave a graph with no large value on the device. A loop's body gets them too."""

from jplace._offload.ir.graph import Graph
from jplace._offload.ir.limits import Limits
from jplace._offload.passes import results
from jplace._offload.passes.fusion.sweep import fuse
from jplace._offload.passes.in_place import update_in_place, with_results_outside
from jplace._offload.passes.recompute.activations import recompute_activations
from jplace._offload.passes.recompute.barriers import keep_repeats_apart
from jplace._offload.passes.recompute.branches import repeat_branches
from jplace._offload.passes.recompute.constants import move_into_loops
from jplace._offload.passes.recompute.residuals import recompute_residuals
from jplace._offload.passes.recompute.sums import shrink_sums
from jplace._offload.passes.recompute.ties import steady_ties
from jplace._offload.passes.rewrite import rewrite


def bound(graph: Graph, limits: Limits) -> Graph:
    """Raises `TooSmallError` for a node that cannot be cut, and does not fit whole."""
    if not limits.has_host:
        graph = repeat_branches(graph, limits)
    graph = move_into_loops(shrink_sums(rewrite(graph, limits), limits), limits)
    if not limits.cuts_batches and (shorter := recompute_residuals(graph, limits)) is not graph:
        graph = rewrite(shorter, limits)
    graph = steady_ties(graph, limits)
    if limits.recomputes:
        graph = recompute_activations(graph, limits)
    if not (limits.has_host or limits.depth):
        graph = with_results_outside(graph)
    graph = results.keep_replacements(update_in_place(graph, limits), limits)
    graph = results.with_own_buffers(fuse(graph, limits, bound), is_body=limits.depth > 0)
    return graph if limits.has_host else keep_repeats_apart(graph, limits)
