"""Multiplies blocks of each row by a Hadamard matrix, as a fast Walsh-Hadamard transform.

Sylvester's matrix of size n factors into log2(n) stages of butterflies, each of which replaces two
elements by their sum and their difference. Stages within a vector are a shuffle and a multiply-add
by ±1. The others pair whole vectors, as many at a time as the registers hold.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from roundel.ir import Dim
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import CACHE_LINE, View, require_static
from roundel.lang import Index, Pointer, Value

#: This many vectors hide the latency of a long expression, such as GELU.
_INTERLEAVED = 8
#: This is about one band of rows.
_PREFETCH_BYTES = 16 << 10


@dataclass(frozen=True)
class RotateRows(Kernel):
    """Evaluates an expression on a matrix, and stores the unnormalized transform of each block."""

    epilogue: Epilogue
    #: The size of a block: a power of two that divides the rows' length.
    size: int
    #: Matrices that other passes stream through. This pass has time to prefetch their next rows.
    streamed: tuple[View, ...] = ()

    @property
    def rows(self) -> Dim:
        return self.epilogue.output.shape[0]

    @property
    def _width(self) -> int:
        return require_static(self.epilogue.output.shape[1])

    def emit(self, builder: KernelBuilder) -> None:
        lanes = min(builder.isa.lanes, self.size)
        # Half of the registers are left for the expression and the butterflies' temporaries.
        radix = 1 << ((builder.isa.registers // 2).bit_length() - 1)
        span = min(radix * lanes, self.size)
        with builder.loop(builder.start, builder.stop) as row:
            step = max(span, min(radix, _INTERLEAVED) * lanes)
            for column, length in builder.sweep(0, self._width, step):
                self._prefetch(builder, [row, column], length)
                vectors = builder.interleave(
                    partial(self._evaluate, builder, [row, column], block)
                    for block in blocks_of(length, lanes)
                )
                first = builder.pointer(self.epilogue.output, [row, column])
                for start in range(0, length, span):
                    group = vectors[start // lanes : (start + span) // lanes]
                    _store_transformed(first + start, lanes, group)
            while span < self.size:
                count = min(radix, self.size // span)
                self._merge(builder, row, span, count, lanes)
                span *= count

    def _evaluate(
        self, builder: KernelBuilder, origin: Sequence[Index], block: ChannelBlock
    ) -> Value:
        """Returns one vector of the expression, after the stages that lie within it."""
        writer = EpilogueWriter(builder, self.epilogue, origin)
        return _within_vector(writer.evaluate(OutputVector((), block)))

    def _merge(self, builder: KernelBuilder, row: Index, span: int, count: int, lanes: int) -> None:
        """Combines, in place, each `count` transforms of `span` elements into a longer one."""
        with builder.loop(0, self._width, count * span) as start, builder.loop(0, span, lanes) as i:
            first = builder.pointer(self.epilogue.output, [row, start + i])
            _store_transformed(first, span, [(first + n * span).load(lanes) for n in range(count)])

    def _prefetch(self, builder: KernelBuilder, origin: Sequence[Index], length: int) -> None:
        if builder.isa.lanes == 1:
            return
        for view in self.streamed:
            for offset in range(0, length * view.element.bytes, CACHE_LINE):
                builder.pointer(view, origin).prefetch(_PREFETCH_BYTES + offset)


def _distances(size: int) -> list[int]:
    """Returns how far apart the two elements of a butterfly are, in each stage."""
    return [1 << stage for stage in range(size.bit_length() - 1)]


def _within_vector(x: Value) -> Value:
    for distance in _distances(x.lanes):
        signs = tuple(-1.0 if lane & distance else 1.0 for lane in range(x.lanes))
        partners = x.shuffle([lane ^ distance for lane in range(x.lanes)])
        x = x.muladd(x.builder.constant(x.type, signs), partners)
    return x


def _store_transformed(first: Pointer, stride: int, vectors: list[Value]) -> None:
    """Runs the stages across the vectors, and stores them `stride` elements apart."""
    for distance in _distances(len(vectors)):
        vectors = [
            vectors[n ^ distance] - x if n & distance else x + vectors[n ^ distance]
            for n, x in enumerate(vectors)
        ]
    for n, x in enumerate(vectors):
        (first + n * stride).store(x)
