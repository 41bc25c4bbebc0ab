"""Rewrites float attention to int8, with scales that are taken at run time.

Each query, key and value is rounded to int8 against its own peak. As in SageAttention, the keys
first lose their mean, which changes no probability. The products and the softmax stay float
operators, so any runtime runs the model, and Roundel's compiler fuses it into integer kernels
(`compiler/patterns/int8_rows.py`). TFLite's hybrid BATCH_MATMUL would not do: with one
scale for a long row of probabilities, most of them round to zero.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from roundel.compiler.patterns.attention import match_attention
from roundel.compiler.patterns.operator_graph import OperatorGraph
from roundel.ir import Graph, Node
from roundel.ir.dims import size_hint
from roundel.ops import OPERATORS
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.value import Value
from roundel.ops.nn.matmul import BatchMatMul
from roundel.ops.numerics.hybrid import INT8_PEAK, MIN_ROW_PEAK

#: With fewer queries, quantizing the keys and values takes longer than it saves.
_MIN_QUERIES = 32


class Attention(NamedTuple):
    softmax: Node
    #: The BATCH_MATMULs before and after the softmax.
    scores: Node
    mix: Node
    macs: int

    @property
    def name(self) -> str:
        return self.softmax.outputs[0].name


def find_attentions(graph: Graph) -> list[Attention]:
    """Returns the float attentions that int8 would make faster."""
    operators = [OPERATORS[node.kind](node) for node in graph.nodes if node.kind in OPERATORS]
    dataflow, found = OperatorGraph(operators, graph.outputs), []
    for op in operators:
        if (parts := match_attention(op, dataflow)) is None or parts.operands(dataflow)[0].is_int8:
            continue
        queries = parts.first.lhs_matrix[0]
        if not isinstance(queries, int) or queries >= _MIN_QUERIES:
            macs = size_hint(parts.first.macs() + parts.second.macs())
            found.append(Attention(op.node, parts.first.node, parts.second.node, macs))
    return found


def with_int8_attention(graph: Graph, names: Collection[str] | None = None) -> Graph:
    """Rewrites the attentions of these names, or all. The graph's own tensors stay as they are."""
    chosen = [found for found in find_attentions(graph) if names is None or found.name in names]
    scores, mixes = {found.scores for found in chosen}, {found.mix for found in chosen}
    builder = GraphBuilder("")
    for node in graph.nodes:
        if node in scores or node in mixes:
            builder.derive_from(node, "/int8")
            op = BatchMatMul(node)
            lhs, rhs = builder.value(op.lhs), builder.value(op.rhs)
            # The axis of the right operand that is contracted, and its other one.
            inner, outer = (-1, -2) if op.adjoint_rhs else (-2, -1)
            if node in scores:
                lhs = fake_quantized(lhs, -2 if op.adjoint_lhs else -1)
                rhs = fake_quantized(rhs - rhs.mean(outer, keepdims=True), inner)
            else:
                rhs = fake_quantized(rhs, outer)
            builder.add_unchecked(replace(node, inputs=(lhs.tensor, rhs.tensor)))
        else:
            builder.nodes.append(node)
    return replace(graph, nodes=tuple(builder.nodes))


def row_codes(x: Value, axis: int = -1) -> tuple[Value, Value]:
    """Returns the int8 codes of x, as floats, and their scale for each row along the axis.

    QUANTIZE has only fixed scales, and would make all of the model's float layers strict.
    """
    peaks = abs(x).reduce("REDUCE_MAX", axis, keepdims=True).maximum(MIN_ROW_PEAK)
    scales = peaks * (1 / INT8_PEAK)
    return (x / scales).apply("ROUND"), scales


def fake_quantized(x: Value, axis: int) -> Value:
    codes, scales = row_codes(x, axis)
    return codes * scales
