"""Averages an elementwise expression over each row, for the statistics of a normalization."""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.expression import Expression
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import require_static
from roundel.lang import F32


@dataclass(frozen=True)
class RowMeans(Kernel):
    """Averages each row. Unlike `Reduce`, it reads any expression, several vectors at a time."""

    #: Its expression gives the terms, and nothing is stored in its output.
    terms: Epilogue
    #: [row, 1]
    epilogue: Epilogue

    @classmethod
    def of(cls, term: Expression, width: int, epilogue: Epilogue) -> "RowMeans":
        shape = epilogue.output.shape[0], width
        return cls(Epilogue.of(epilogue.output.broadcast(shape), term), epilogue)

    @property
    def rows(self) -> Dim:
        return self.epilogue.output.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        width, lanes = require_static(self.terms.output.shape[1]), builder.isa.lanes
        with builder.loop(builder.start, builder.stop) as row:
            total = builder.variable(builder.constant(F32.of(lanes), 0))
            for column, length in builder.sweep_vectors(width, lanes):
                reader = EpilogueWriter(builder, self.terms, [row, column])
                terms = [
                    ReduceOp.SUM.masked(reader.evaluate(OutputVector((), block)), block.length)
                    for block in blocks_of(length, lanes, min_lanes=lanes)
                ]
                total.value += ReduceOp.SUM.pairwise(terms)
            mean = ReduceOp.SUM.across_lanes(total.value) / float(width)
            result = OutputVector((), ChannelBlock.of(1), mean)
            EpilogueWriter(builder, self.epilogue, [row, 0]).write([result])
