"""Replaces patterns of operators by fused operators that exist only inside the compiler.

Each module holds one pattern and its lowering. `operator_graph` is the graph that they search.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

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

#: Fuses its pattern, if it finds that at the operator.
_Finder: TypeAlias = Callable[[Operator, OperatorGraph], None]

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
    forward, backward = dataflow.operators, dataflow.operators[::-1]

    def apply(finders: Sequence[_Finder], operators: Iterable[Operator]) -> None:
        for op in operators:
            for find in finders:
                if dataflow.is_available(op):
                    find(op, dataflow)

    # The other fused kernels change the order of float sums.
    apply([fuse_in_place_update] if graph.strict else _FINDERS, forward)
    if target.has_fast_vectors or not graph.strict:
        apply([partial(fuse_token_quantization, target=target)], forward)
    if not graph.strict:
        apply([GatedActivation.fuse_ending_at], forward)
    if target.options.minimize_ram:
        share_weights(dataflow)
    # Going backward lets each table cover as many operators as it can.
    apply([FusedLookupTable.fuse_ending_at], backward)
    # These come last, so that they take no part of a larger pattern.
    if target.has_fast_vectors:
        apply(_EXACT_FINDERS if graph.strict else _SMALL_FINDERS, backward)
    return dataflow.live_operators()
