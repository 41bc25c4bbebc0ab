"""Fuses elementwise operators from one byte to another, as in a quantized SiLU, into a table."""

import numpy as np

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.ir import Array, DType, Tensor
from roundel.kernels.arithmetic.lookup_tables import by_table
from roundel.kernels.expression import Expression
from roundel.kernels.lowering.registry import expresses, has_expression
from roundel.ops import Operator

_BYTES = DType.INT8, DType.UINT8
_MAX_PARTS = 16


class FusedLookupTable(FusedOp):
    """A lookup table of 256 entries. Its parts are listed last first, from the anchor back."""

    name = "FUSED_TABLE"

    @classmethod
    def fuse_ending_at(cls, last: Operator, dataflow: OperatorGraph) -> None:
        if not _is_uniform_elementwise(last) or last.output.dtype not in _BYTES:
            return
        parts, found = [last], None
        while len(parts) < _MAX_PARTS and (earlier := _last_private_producer(parts, dataflow)):
            parts.append(earlier)
            match _sources(parts):
                case [x] if x.dtype in _BYTES and x.shape == last.output.shape:
                    found = cls(last, parts[1:], [x], last.outputs)
        if found:
            dataflow.fuse(found)

    def apply_parts(self, x: Array) -> Array:
        """Evaluates the fused operators in NumPy, which gives the table's entries."""
        values = {self.node.operands[0]: x}
        for op in reversed(self.parts):
            operands = (
                values[t] if t.value is None else t.value.reshape(()) for t in op.node.operands
            )
            values[op.output] = np.asarray(op.evaluate(*operands))
        return values[self.output]


@expresses(FusedLookupTable)
def looked_up(op: FusedLookupTable, x: Expression) -> Expression:
    return by_table(op.apply_parts, x, op.node.operands[0].dtype)


def is_byte_lookup(op: Operator) -> bool:
    """Whether each byte of the output is one and the same function of one byte of the input."""
    variables = [tensor for tensor in op.node.operands if not tensor.is_constant]
    return (
        (isinstance(op, FusedLookupTable) or _is_uniform_elementwise(op))
        and len(variables) == 1
        and {variables[0].dtype, op.output.dtype}.issubset(_BYTES)
        and variables[0].shape == op.output.shape
    )


def _is_uniform_elementwise(op: Operator) -> bool:
    """Whether the operator applies one and the same function to every element."""
    if isinstance(op, FusedOp) or not has_expression(op):
        return False
    tensors = *op.node.operands, op.output
    return all(t.size == 1 and t.value is not None for t in tensors if t.is_constant) and all(
        t.scales.size == 1 for t in tensors if t.is_quantized
    )


def _sources(parts: list[Operator]) -> list[Tensor]:
    """Returns the parts' operands that are neither constants nor computed among them."""
    produced = {op.output for op in parts}
    read = dict.fromkeys(tensor for op in parts for tensor in op.node.operands)
    return [tensor for tensor in read if tensor not in produced and not tensor.is_constant]


def _last_private_producer(parts: list[Operator], dataflow: OperatorGraph) -> Operator | None:
    """Returns the last elementwise operator whose result only the parts use."""
    producers = (dataflow.producer(tensor) for tensor in _sources(parts))
    candidates = (
        op
        for op in producers
        if op and _is_uniform_elementwise(op) and not dataflow.is_output(op.output)
        if all(consumer in parts for consumer in dataflow.consumers(op.output))
    )
    return max(candidates, key=dataflow.positions.__getitem__, default=None)
