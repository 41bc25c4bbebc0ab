"""Declares the operators on the diagonals of matrices, which are the last two axes."""

import numpy as np

from roundel.ir import Array, Tensor
from roundel.ir.dims import minimum
from roundel.ir.guards import must_equal
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.checks import expect, expect_one_element, expect_rank
from roundel.ops.core.declaration import InferredShape
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.traits import Forms, Support, ValueFlow
from roundel.ops.tensor.base import (
    DATA,
    INDEX,
    UnaryDataMovement,
    each_type,
    filled,
    scalar_like,
    zero_of,
)


def _with_diagonal(matrices: Array, diagonal: Array) -> Array:
    places = np.arange(diagonal.shape[-1])
    matrices[..., places, places] = diagonal
    return matrices


@operator("MATRIX_DIAG", options="MatrixDiagOptions")
class MatrixDiag(UnaryDataMovement):
    """Square matrices with the given diagonals. Elsewhere they store 0, whatever the zero point."""

    signatures = each_type(DATA, DATA)
    value_flow = ValueFlow.COMPUTED
    quantized_forms = Forms.NONE
    ignores_scales = True
    litert = Support("numbers uint32")

    def check(self) -> None:
        expect_rank(self.x, 1, MAX_RANK)

    def infer(self) -> InferredShape:
        return [*self.x.shape, self.x.shape[-1]]

    def arrange(self, x: Array) -> Array:
        return _with_diagonal(filled(self.output, scalar_like(self.output)), x)


@operator("MATRIX_SET_DIAG", options="MatrixSetDiagOptions")
class MatrixSetDiag(UnaryDataMovement):
    """Replaces the main diagonals."""

    diagonal: Tensor

    signatures = each_type(DATA, DATA, DATA)
    value_flow = ValueFlow.COMPUTED
    quantized_forms = Forms.NONE
    litert = Support("numbers uint32")

    def check(self) -> None:
        expect_rank(self.x, 2, MAX_RANK)
        *batch, rows, columns = self.x.shape
        length = minimum(rows, columns)
        expect(
            self.diagonal.rank == self.x.rank - 1
            and all(map(must_equal, self.diagonal.shape, [*batch, length])),
            f"tensor {self.diagonal} does not have the shape of the diagonals of tensor {self.x}",
        )

    def infer(self) -> InferredShape:
        return self.x.shape

    def arrange(self, x: Array, diagonal: Array) -> Array:
        return _with_diagonal(x.copy(), diagonal)


@custom_operator("MatrixBandPart")
class MatrixBandPart(UnaryDataMovement):
    """Zeroes all but `lower` diagonals below the main one and `upper` above. -1 keeps all."""

    lower: Tensor
    upper: Tensor

    signatures = each_type(DATA, INDEX, INDEX, DATA)
    value_flow = ValueFlow.COMPUTED
    quantized_forms = Forms.NONE

    def check(self) -> None:
        expect_rank(self.x, 2, MAX_RANK)
        expect_one_element(self.lower, self.upper)
        zero_of(self.output)

    def infer(self) -> InferredShape:
        return self.x.shape

    def arrange(self, x: Array, lower: Array, upper: Array) -> Array:
        diagonal = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, np.newaxis]
        below, above = lower.item(), upper.item()
        kept = ((below < 0) | (-diagonal <= below)) & ((above < 0) | (diagonal <= above))
        return np.where(kept, x, zero_of(self.output))
