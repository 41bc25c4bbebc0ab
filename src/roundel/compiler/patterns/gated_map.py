"""Fuses a SPLIT and the elementwise operators on its pieces into one map (multi-output fusion).

This is the cell of an LSTM or a GRU, however a model writes it: a product is split into gates,
which are activated and combined with the old state. The pieces are read where they lie, and only
the values that other operators need are stored.
"""

from collections.abc import Mapping, Sequence

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.compiler.selections import Selection
from roundel.ir import DType, Tensor
from roundel.kernels.control import Action
from roundel.kernels.expression import Expression
from roundel.kernels.joint_map import assign
from roundel.kernels.lowering.registry import (
    LoweringContext,
    expression_of,
    has_expression,
    lowers,
)
from roundel.ops import Operator
from roundel.ops.tensor.split import SplitWithAxisInput

#: An expression repeats each value that it uses twice, so its size can double with each operator.
_MAX_EXPRESSION_NODES = 256
#: The most operators, fused or not, from the first of a map to its last.
_MAX_SPAN = 64
_CELL_TYPES = DType.FLOAT32, DType.INT16


class GatedMap(FusedOp):
    """Elementwise operators on matrices of one shape. An output may overwrite an input."""

    name = "GATED_MAP"
    #: The SPLIT that gives each operand that is a piece.
    splits: Mapping[Tensor, SplitWithAxisInput]

    @classmethod
    def fuse_at(cls, first: Operator, dataflow: OperatorGraph) -> None:
        if not _is_cell_map(first) or not any(_split_of(t, dataflow) for t in first.node.operands):
            return
        parts = _grow_region(first, dataflow)
        computed = [op.output for op in parts]
        operands = [t for op in parts for t in op.node.operands if t not in computed]
        splits = {t: split for t in operands if (split := _split_of(t, dataflow))}
        outputs = tuple(
            tensor
            for tensor in computed
            if dataflow.is_output(tensor)
            or any(op not in parts for op in dataflow.consumers(tensor))
        )
        inputs = dict.fromkeys(splits[t].x if t in splits else t for t in operands)
        fused = cls(first, parts[1:], inputs, outputs)
        fused.splits = splits
        dataflow.fuse(fused)


@lowers(GatedMap)
def gated_map(op: GatedMap, context: LoweringContext) -> Sequence[Action]:
    known: dict[Tensor, Expression] = {}
    for piece, split in op.splits.items():
        known[piece] = Selection(split, split.x, piece).within(context.view(split.x))
    for part in op.parts:
        operands = (known[t] if t in known else context.view(t) for t in part.node.operands)
        known[part.output] = expression_of(part, context.target, *operands)
    return assign(*((context.view(tensor), known[tensor]) for tensor in op.outputs))


def _is_cell_map(op: Operator) -> bool:
    if not has_expression(op):
        return False
    # Images keep to epilogues, which can write the borders that convolutions read.
    return op.output.dtype in _CELL_TYPES and op.output.rank == 2 and not op.node.touches_state


def _split_of(tensor: Tensor, dataflow: OperatorGraph) -> SplitWithAxisInput | None:
    op = dataflow.producer(tensor)
    if not isinstance(op, SplitWithAxisInput) or op.axis.value is None:
        return None
    is_plain = op.x.dtype in _CELL_TYPES and not (op.x.is_variable or op.converts(op.x, tensor))
    return op if is_plain else None


def _grow_region(first: Operator, dataflow: OperatorGraph) -> list[Operator]:
    """Returns the operators to fuse, up to the first other operator that needs their results."""
    parts: list[Operator] = []
    expression_nodes: dict[Tensor, int] = {}
    start = dataflow.positions[first]
    for op in dataflow.operators[start : start + _MAX_SPAN]:
        operands = op.node.operands
        needs_result = any(tensor in expression_nodes for tensor in operands)
        size = 1 + sum(expression_nodes.get(tensor, 1) for tensor in operands)
        if (
            dataflow.is_available(op)
            and _is_cell_map(op)
            and op.output.shape == first.output.shape
            and size <= _MAX_EXPRESSION_NODES
            and (needs_result or any(_split_of(tensor, dataflow) for tensor in operands))
        ):
            parts.append(op)
            expression_nodes[op.output] = size
        elif needs_result:
            break
    return parts
