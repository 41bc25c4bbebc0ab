"""Elementwise operators that together turn each byte into another, as a quantized SiLU does."""

import numpy as np

from roundel.compiler.patterns.use_def import FusedOp, Wiring
from roundel.ir import Array, DType, Tensor
from roundel.kernels.arithmetic.lookup_tables import by_table
from roundel.kernels.expression import Expression
from roundel.kernels.lowering.registry import EXPRESSIONS, expresses
from roundel.ops import Operator

_BYTES = DType.INT8, DType.UINT8
_MOST_PARTS = 16


class ByteFunction(FusedOp):
    """Its chief is the last of them, and the other parts go back from there."""

    name = "FUSED_TABLE"

    @classmethod
    def ending_in(cls, last: Operator, wiring: Wiring) -> None:
        if not _is_by_element(last) or last.output.dtype not in _BYTES:
            return
        parts, found = [last], None
        while len(parts) < _MOST_PARTS and (earlier := _latest_feeding(parts, wiring)):
            parts.append(earlier)
            match _sources(parts):
                case [x] if x.dtype in _BYTES and x.shape == last.output.shape:
                    found = cls(last, parts[1:], [x], last.outputs)
        if found:
            wiring.adopt(found)

    def meaning(self, x: Array) -> Array:
        values = {self.node.operands[0]: x}
        for op in reversed(self.parts):
            operands = (
                values[t] if t.value is None else t.value.reshape(()) for t in op.node.operands
            )
            values[op.output] = np.asarray(op.evaluate(*operands))
        return values[self.output]


@expresses(ByteFunction)
def looked_up(op: ByteFunction, x: Expression) -> Expression:
    return by_table(op.meaning, x, op.node.operands[0].dtype)


def _is_by_element(op: Operator) -> bool:
    """Whether it does the same at every place, whatever the shapes are."""
    if (
        op.name not in EXPRESSIONS
        or isinstance(op, FusedOp)
        or not EXPRESSIONS[op.name].applies(op)
    ):
        return False
    tensors = *op.node.operands, op.output
    return all(t.size == 1 and t.value is not None for t in tensors if t.is_constant) and all(
        t.scales.size == 1 for t in tensors if t.is_quantized
    )


def _sources(parts: list[Operator]) -> list[Tensor]:
    made = {op.output for op in parts}
    read = dict.fromkeys(tensor for op in parts for tensor in op.node.operands)
    return [tensor for tensor in read if tensor not in made and not tensor.is_constant]


def _latest_feeding(parts: list[Operator], wiring: Wiring) -> Operator | None:
    """Of the operators whose results only the parts need."""
    makers = (wiring.maker(tensor, private=False) for tensor in _sources(parts))
    private = (
        op
        for op in makers
        if op and _is_by_element(op) and not wiring.is_output(op.output)
        if all(reader in parts for reader in wiring.readers[op.output])
    )
    return max(private, key=wiring.places.__getitem__, default=None)
