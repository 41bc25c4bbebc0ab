"""A matrix that comes at run time times a few vectors, summed along its rows as they lie.

A contraction would first transpose the matrix, which takes longer than so few products.
"""

from collections.abc import Callable
from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.arithmetic.formulas import add
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp, loaded_type
from roundel.kernels.view import View, require_static
from roundel.lang import Index, Value
from roundel.lang.shuffles import fold_each
from roundel.lang.targets import Target

_MOST_VECTORS = 4
#: Enough sums to hide the latency of an addition.
_ROWS_IN_A_TILE = 8


@dataclass(frozen=True)
class GemvOperand:
    #: [*batch, row, depth]
    view: View
    zero_point: int

    def load(self, builder: KernelBuilder, position: list[Index], block: ChannelBlock) -> Value:
        address = builder.pointer(self.view, position)
        return load_block(builder, self.view, address, block) - self.zero_point


@dataclass(frozen=True)
class Gemv(Kernel):
    """Its rows are those of the matrices."""

    vectors: GemvOperand
    matrix: GemvOperand
    #: [*batch, vector, row of the matrix]
    epilogue: Epilogue

    @property
    def rows(self) -> Dim:
        return self.epilogue.output.shape[-1]

    @property
    def grain(self) -> int:
        return _ROWS_IN_A_TILE

    def emit(self, builder: KernelBuilder) -> None:
        *batches, vectors, _ = self.epilogue.output.shape
        tile = min(_ROWS_IN_A_TILE, builder.isa.lanes)
        with builder.nest(batches) as batch:
            for row, count in builder.sweep(builder.start, builder.stop, tile):
                with builder.loop(0, builder.size(vectors)) as vector:
                    sums = self._sums(builder, batch, vector, [row + n for n in range(count)])
                    writer = EpilogueWriter(builder, self.epilogue, [*batch, vector, row])
                    writer.write([OutputVector((), ChannelBlock.of(count), sums)])

    def _sums(
        self, builder: KernelBuilder, batch: list[Index], vector: Index, rows: list[Index]
    ) -> Value:
        """With a lane for each row."""
        lanes, matrix = builder.isa.lanes, self.matrix
        zeros = builder.constant(loaded_type(matrix.view).of(lanes), 0)
        sums = [builder.variable(zeros) for _ in rows]
        for entry, length in builder.sweep(0, require_static(matrix.view.shape[-1]), lanes):
            block = ChannelBlock(0, length, lanes)
            x = ReduceOp.SUM.masked(
                self.vectors.load(builder, [*batch, vector, entry], block), length
            )
            for total, row in zip(sums, rows, strict=True):
                total.value = x.muladd(
                    matrix.load(builder, [*batch, row, entry], block), total.value
                )
        return fold_each([total.value for total in sums], ReduceOp.SUM.combine)


def suits_gemv(target: Target, x: View, linear: GemmOperands) -> bool:
    """Whether either operand of a matrix product is a few vectors, and the rest allows it."""
    if linear.is_packable or linear.wide or target.isa.lanes == 1:
        return False
    if target.options.strict and linear.is_float:
        return False
    (rows, depth), weights = x.shape[-2:], linear.weights
    is_deep = (
        isinstance(depth, int) and depth >= 2 * target.isa.lanes and depth == weights.shape[-1]
    )
    is_few = isinstance(rows, int) and rows <= _MOST_VECTORS
    return (
        is_deep and x.strides[-1] == weights.strides[-1] == 1 and (is_few or weights.shape[-4] == 1)
    )


def gemv(x: View, linear: GemmOperands, finish: Callable[[Expression], Epilogue]) -> Gemv:
    """Takes what `matrix_product` does."""
    weights = linear.weights.at(0, linear.weights.rank - 2).at(0, linear.weights.rank - 3)
    weights = weights.broadcast((*x.shape[:-2], *weights.shape[-2:]))
    factors = (
        GemvOperand(x, linear.input_zero_point),
        GemvOperand(weights, linear.weight_zero_point),
    )
    sums = add(RESULT, linear.initial_accumulators) if linear.initial_accumulators else RESULT
    shape = (*x.shape[:-1], weights.shape[-2])
    epilogue = finish(linear.output_expression(sums)).changed(lambda view: view.reshaped(shape))
    output = epilogue.output
    if output.shape[-1] == 1 and output.strides[-2] == 1:
        return Gemv(factors[1], factors[0], epilogue.changed(View.adjoint))
    return Gemv(*factors, epilogue)
