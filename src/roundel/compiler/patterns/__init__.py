"""Several operators that one kernel computes, where no operator of the file says so."""

from collections.abc import Sequence

from roundel.compiler.patterns.attention import SpelledAttention
from roundel.compiler.patterns.bcq_matmul import CodedProduct
from roundel.compiler.patterns.filter_gradient import FilterGradient
from roundel.compiler.patterns.in_place_update import updated_in_place
from roundel.compiler.patterns.lookup_table import ByteFunction
from roundel.compiler.patterns.use_def import Wiring
from roundel.ir import Graph
from roundel.ops import Operator, bind

_FINDERS = (updated_in_place, SpelledAttention.around, CodedProduct.around, FilterGradient.around)


def with_fused_patterns(graph: Graph) -> Sequence[Operator]:
    """The graph's operators in order, with each idiom in the place of those that spell it."""
    wiring = Wiring([bind(node) for node in graph.nodes], graph.outputs)
    # The others sum floats in an order of their own.
    finders = (updated_in_place,) if graph.strict else _FINDERS
    for op in list(wiring.operators):
        for find in finders:
            if wiring.is_free(op):
                find(op, wiring)
    # From the end, so that each is as long as it can be.
    for op in reversed(wiring.operators):
        if wiring.is_free(op):
            ByteFunction.ending_in(op, wiring)
    return wiring.rewritten()
