"""Replaces patterns of operators by fused operators that exist only inside the compiler.

Each module holds one pattern and its lowering. `operator_graph` is the graph that they search.
"""

from collections.abc import Sequence

from roundel.compiler.patterns.attention import FusedAttention
from roundel.compiler.patterns.bcq_matmul import FusedBcqMatmul
from roundel.compiler.patterns.channel_gate import ChannelGate
from roundel.compiler.patterns.channel_shuffle import ChannelShuffle
from roundel.compiler.patterns.filter_gradient import FilterGradient
from roundel.compiler.patterns.gated_activation import GatedActivation
from roundel.compiler.patterns.gated_map import GatedMap
from roundel.compiler.patterns.gathers import GatherOfConcatenated, GatherOfRuns
from roundel.compiler.patterns.in_place_update import fuse_in_place_update
from roundel.compiler.patterns.int8_cache import fuse_int8_cache_update
from roundel.compiler.patterns.layer_norm import LayerNorm
from roundel.compiler.patterns.lookup_table import FusedLookupTable
from roundel.compiler.patterns.operator_graph import OperatorGraph
from roundel.compiler.patterns.reductions import SumOfTerms, UnboundedExtreme
from roundel.compiler.patterns.shared_weights import share_weights
from roundel.compiler.patterns.tied_embedding import fuse_tied_embedding
from roundel.compiler.patterns.token_quantization import fuse_token_quantization
from roundel.compiler.patterns.transpose_chain import TransposeChain
from roundel.compiler.patterns.value_range import ValueRange
from roundel.ir import Graph
from roundel.lang.targets import TARGETS, Target
from roundel.ops import Operator, bind

_FINDERS = (
    fuse_in_place_update,
    fuse_int8_cache_update,
    FusedAttention.fuse_at,
    FusedBcqMatmul.fuse_at,
    FilterGradient.fuse_at,
    GatedMap.fuse_at,
    ValueRange.fuse_at,
    fuse_tied_embedding,
)
#: These change no bit of any result, so they suit strict graphs too.
_EXACT_FINDERS = ChannelShuffle.fuse_at, ChannelGate.fuse_at, TransposeChain.fuse_ending_at
_SMALL_FINDERS = (
    *_EXACT_FINDERS,
    GatherOfConcatenated.fuse_at,
    GatherOfRuns.fuse_ending_at,
    SumOfTerms.fuse_at,
    UnboundedExtreme.fuse_at,
    LayerNorm.fuse_at,
)


def with_fused_patterns(graph: Graph, target: Target = TARGETS["portable"]) -> Sequence[Operator]:
    """Returns the graph's operators in order, with a fused operator in place of each pattern."""
    dataflow = OperatorGraph([bind(node) for node in graph.nodes], graph.outputs)
    # The other fused kernels change the order of float sums.
    finders = (fuse_in_place_update,) if graph.strict else _FINDERS
    for op in list(dataflow.operators):
        for find in finders:
            if dataflow.is_available(op):
                find(op, dataflow)
    for op in () if graph.strict and not target.has_fast_vectors else dataflow.operators:
        if dataflow.is_available(op):
            fuse_token_quantization(op, dataflow, target)
    for op in () if graph.strict else dataflow.operators:
        if dataflow.is_available(op):
            GatedActivation.fuse_ending_at(op, dataflow)
    if target.options.minimize_ram:
        share_weights(dataflow)
    # From the end, so that each table covers as many operators as it can.
    for op in reversed(dataflow.operators):
        if dataflow.is_available(op):
            FusedLookupTable.fuse_ending_at(op, dataflow)
    # These come last, so that they take no part of a larger pattern.
    for op in reversed(dataflow.operators) if target.has_fast_vectors else ():
        for find_small in _EXACT_FINDERS if graph.strict else _SMALL_FINDERS:
            if dataflow.is_available(op):
                find_small(op, dataflow)
    return dataflow.live_operators()
