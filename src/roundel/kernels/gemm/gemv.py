"""A matrix that comes at run time times a few vectors, summed along its rows as they lie.

A contraction would first transpose the matrix, which takes longer than so few products.
"""

from collections.abc import Callable
from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.arithmetic.formulas import add
from roundel.kernels.epilogue import Epilogue, Piece, Writer, load_block
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.microkernels.base import Block
from roundel.kernels.gemm.operands import Linear
from roundel.kernels.kernel import Frame, Kernel
from roundel.kernels.reductions.fold import Fold, loaded_type
from roundel.kernels.view import View, static
from roundel.lang import Index, Value
from roundel.lang.shuffles import fold_each
from roundel.lang.targets import Target

_MOST_VECTORS = 4
#: Enough sums to hide the latency of an addition.
_ROWS_IN_A_TILE = 8


@dataclass(frozen=True)
class Factor:
    #: [*batch, row, depth]
    view: View
    zero_point: int

    def load(self, frame: Frame, position: list[Index], block: Block) -> Value:
        address = frame.pointer(self.view, position)
        return load_block(frame, self.view, address, block) - self.zero_point


@dataclass(frozen=True)
class RowDots(Kernel):
    """Its rows are those of the matrices."""

    vectors: Factor
    matrix: Factor
    #: [*batch, vector, row of the matrix]
    epilogue: Epilogue

    @property
    def rows(self) -> Dim:
        return self.epilogue.output.shape[-1]

    @property
    def grain(self) -> int:
        return _ROWS_IN_A_TILE

    def emit(self, frame: Frame) -> None:
        *batches, vectors, _ = self.epilogue.output.shape
        tile = min(_ROWS_IN_A_TILE, frame.target.lanes)
        with frame.nest(batches) as batch:
            for row, count in frame.sweep(frame.start, frame.stop, tile):
                with frame.loop(0, frame.size(vectors)) as vector:
                    sums = self._sums(frame, batch, vector, [row + n for n in range(count)])
                    writer = Writer(frame, self.epilogue, [*batch, vector, row])
                    writer.write([Piece((), Block.of(count), sums)])

    def _sums(self, frame: Frame, batch: list[Index], vector: Index, rows: list[Index]) -> Value:
        """With a lane for each row."""
        lanes, matrix = frame.target.lanes, self.matrix
        zeros = frame.constant(loaded_type(matrix.view).of(lanes), 0)
        sums = [frame.variable(zeros) for _ in rows]
        for entry, length in frame.sweep(0, static(matrix.view.shape[-1]), lanes):
            block = Block(0, length, lanes)
            x = Fold.SUM.masked(self.vectors.load(frame, [*batch, vector, entry], block), length)
            for total, row in zip(sums, rows, strict=True):
                total.value = x.muladd(matrix.load(frame, [*batch, row, entry], block), total.value)
        return fold_each([total.value for total in sums], Fold.SUM.combine)


def suits_row_dots(target: Target, x: View, linear: Linear) -> bool:
    """Whether either operand of a matrix product is a few vectors, and the rest allows it."""
    if linear.is_packable or linear.wide or target.lanes == 1:
        return False
    if target.strict and linear.is_float:
        return False
    (rows, depth), weights = x.shape[-2:], linear.weights
    is_deep = isinstance(depth, int) and depth >= 2 * target.lanes and depth == weights.shape[-1]
    is_few = isinstance(rows, int) and rows <= _MOST_VECTORS
    return (
        is_deep and x.strides[-1] == weights.strides[-1] == 1 and (is_few or weights.shape[-4] == 1)
    )


def row_dots(x: View, linear: Linear, finish: Callable[[Expression], Epilogue]) -> RowDots:
    """Takes what `matrix_product` does."""
    weights = linear.weights.at(0, linear.weights.rank - 2).at(0, linear.weights.rank - 3)
    weights = weights.broadcast((*x.shape[:-2], *weights.shape[-2:]))
    factors = Factor(x, linear.input_zero_point), Factor(weights, linear.weight_zero_point)
    sums = add(RESULT, linear.start) if linear.start else RESULT
    shape = (*x.shape[:-1], weights.shape[-2])
    epilogue = finish(linear.finished(sums)).changed(lambda view: view.reshaped(shape))
    output = epilogue.output
    if output.shape[-1] == 1 and output.strides[-2] == 1:
        return RowDots(factors[1], factors[0], epilogue.changed(View.adjoint))
    return RowDots(*factors, epilogue)
