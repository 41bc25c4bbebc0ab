"""Multiplies a run-time matrix by a few vectors (GEMV), as dot products along its rows.

A GEMM would first transpose the matrix, which takes longer than so few products do.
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
from roundel.lang.shuffles import reduce_each
from roundel.lang.targets import Target

_MAX_VECTORS = 4
#: Enough independent accumulators to hide the latency of an addition.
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
    """A batched matrix-vector product. Its rows are the matrix's rows."""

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
                    accumulators = self._dot_products(
                        builder, batch, vector, [row + n for n in range(count)]
                    )
                    writer = EpilogueWriter(builder, self.epilogue, [*batch, vector, row])
                    writer.write([OutputVector((), ChannelBlock.of(count), accumulators)])

    def _dot_products(
        self, builder: KernelBuilder, batch: list[Index], vector: Index, rows: list[Index]
    ) -> Value:
        """Returns the vector's dot product with each of the rows, one to a lane."""
        lanes, matrix = builder.isa.lanes, self.matrix
        zeros = builder.constant(loaded_type(matrix.view).of(lanes), 0)
        accumulators = [builder.variable(zeros) for _ in rows]
        for entry, length in builder.sweep(0, require_static(matrix.view.shape[-1]), lanes):
            block = ChannelBlock(0, length, lanes)
            x = ReduceOp.SUM.masked(
                self.vectors.load(builder, [*batch, vector, entry], block), length
            )
            for accumulator, row in zip(accumulators, rows, strict=True):
                accumulator.value = x.muladd(
                    matrix.load(builder, [*batch, row, entry], block), accumulator.value
                )
        return reduce_each(
            [accumulator.value for accumulator in accumulators], ReduceOp.SUM.combine
        )


def suits_gemv(target: Target, x: View, operands: GemmOperands) -> bool:
    """Checks that one operand is only a few vectors, and that both are contiguous along K."""
    if operands.is_packable or operands.wide or target.isa.lanes == 1:
        return False
    if target.options.strict and operands.is_float:
        return False
    (rows, depth), weights = x.shape[-2:], operands.weights
    is_deep = (
        isinstance(depth, int) and depth >= 2 * target.isa.lanes and depth == weights.shape[-1]
    )
    is_few = isinstance(rows, int) and rows <= _MAX_VECTORS
    return (
        is_deep and x.strides[-1] == weights.strides[-1] == 1 and (is_few or weights.shape[-4] == 1)
    )


def gemv(x: View, operands: GemmOperands, make_epilogue: Callable[[Expression], Epilogue]) -> Gemv:
    """Builds the kernel from `matmul`'s arguments. If the weights are one vector, sides swap."""
    weights = operands.weights.at(0, operands.weights.rank - 2).at(0, operands.weights.rank - 3)
    weights = weights.broadcast((*x.shape[:-2], *weights.shape[-2:]))
    sides = (
        GemvOperand(x, operands.input_zero_point),
        GemvOperand(weights, operands.weight_zero_point),
    )
    accumulators = (
        add(RESULT, operands.initial_accumulators) if operands.initial_accumulators else RESULT
    )
    shape = (*x.shape[:-1], weights.shape[-2])
    epilogue = make_epilogue(operands.output_expression(accumulators)).changed(
        lambda view: view.reshaped(shape)
    )
    output = epilogue.output
    if output.shape[-1] == 1 and output.strides[-2] == 1:
        return Gemv(sides[1], sides[0], epilogue.changed(View.adjoint))
    return Gemv(*sides, epilogue)
