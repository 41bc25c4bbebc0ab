"""Declares the operator with which the compiler turns computed integers into dimensions."""

from roundel.ir import Tensor
from roundel.ops.core.checks import INDEX_TYPES
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.registry import operator


@operator("READ_DIMS")
class ReadDims(Operator):
    """Gives each symbol that the node binds the value of one element. No file has this operator."""

    x: Tensor

    signatures = ((INDEX_TYPES,),)
    output_count = 0

    def infer_all(self) -> list[InferredShape]:
        return []
