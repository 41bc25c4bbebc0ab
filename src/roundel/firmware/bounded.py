"""Gives the result of NMS a fixed size for C: the most rows that it can have, and their count.

That is right only if every later operator treats each row alone, so that the padding rows change
nothing but padding rows.
"""

from collections.abc import Sequence
from dataclasses import replace

from roundel.ir import Dim, DType, Graph, Node, Shape, Tensor
from roundel.ir.dims import is_static, product
from roundel.ops import OPERATORS, Operator
from roundel.ops.tensor.concat import Concatenation, Pack
from roundel.ops.tensor.gather import GatherBase
from roundel.ops.tensor.reshape import Reshaping, Transpose
from roundel.ops.tensor.slicing import StridedSlice
from roundel.ops.tensor.split import Split, SplitV, Unpack
from roundel.ops.vision.batched_nms import NMS_CODE, PADDED_NMS_CODE
from roundel.passes.simplify import simplify


def with_padded_nms(graph: Graph, shapes: Sequence[Shape]) -> tuple[Graph, list[str]]:
    """Returns the graph with one more output for each NMS that it pads, and notes on them."""
    if not any(node.custom_code == NMS_CODE for node in graph.nodes):
        return graph, []
    inference, nodes = simplify(graph, shapes), list(graph.nodes)
    counts, notes = [], []
    for position, node in enumerate(graph.nodes):
        found = inference.tensors.get(node.outputs[0]) if node.custom_code == NMS_CODE else None
        if found is None or is_static(found.shape):
            continue
        rows = found.shape[0]
        readers = (n for n in inference.graph.nodes if any(rows in t.shape for t in n.operands))
        if all(_keeps_rows(n, rows) and inference.undecided.isdisjoint(n.outputs) for n in readers):
            count = Tensor(f"{found.name}_count", DType.INT64, ())
            outputs = (*node.outputs, count)
            nodes[position] = replace(node, custom_code=PADDED_NMS_CODE, outputs=outputs)
            counts.append(count)
            notes.append(
                f"The extra output {count.name[:80]!r} is the number of boxes that NMS keeps. "
                "The other outputs have room for the most, and their later rows mean nothing."
            )
    return replace(graph, nodes=tuple(nodes), outputs=(*graph.outputs, *counts)), notes


def _keeps_rows(node: Node, rows: Dim) -> bool:
    """Whether each output has the rows as its one dynamic axis, each from the same input row."""
    outputs = ([dim for dim in t.shape if not isinstance(dim, int)] for t in node.outputs)
    if node.subgraphs or any(dims != [rows] for dims in outputs):
        return False
    op: Operator = OPERATORS[node.kind](node)
    if isinstance(op, GatherBase):
        return all(op.params.shape[axis] != rows for axis in op.indexed_axes)
    if isinstance(op, StridedSlice):
        return op.strides.value is not None and bool((op.strides.value > 0).all())
    if isinstance(op, Reshaping):
        before, after = (product(t.shape[: t.shape.index(rows)]) for t in (op.x, op.output))
        return before == after
    moves = isinstance(op, Transpose | Concatenation | Pack | Split | SplitV | Unpack)
    return moves or op.is_elementwise
