"""Scan: running sums along an axis."""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.epilogue import Epilogue, Piece, Writer, load_block
from roundel.kernels.gemm.microkernels.base import Block
from roundel.kernels.kernel import Frame, Kernel
from roundel.kernels.reductions.fold import Folding, stretches
from roundel.kernels.view import View
from roundel.lang import Index


@dataclass(frozen=True)
class Scan(Kernel):
    #: [outer, the axis, inner], as is the output.
    x: View
    epilogue: Epilogue
    folding: Folding
    exclusive: bool
    reverse: bool

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def emit(self, frame: Frame) -> None:
        lanes = frame.target.lanes
        with frame.loop(frame.start, frame.stop) as row:
            for column, count in frame.sweep(0, frame.size(self.x.shape[2]), lanes):
                self._scan(frame, row, column, Block.of(count))

    def _scan(self, frame: Frame, row: Index, column: Index, block: Block) -> None:
        length, combine = frame.size(self.x.shape[1]), self.folding.fold.combine
        nothing = self.folding.start(frame, self.x, block.lanes)
        earlier = frame.variable(nothing)
        for start, count in stretches(frame, length):
            partial = frame.variable(nothing)
            with frame.loop(start, start + count) as turn:
                position = [row, length - 1 - turn if self.reverse else turn, column]
                loaded = load_block(frame, self.x, frame.pointer(self.x, position), block)
                before = partial.value
                partial.value = combine(before, self.folding.term_of(frame, self.x, loaded, {}))
                total = combine(earlier.value, before if self.exclusive else partial.value)
                Writer(frame, self.epilogue, position).write([Piece((), block, total)])
            earlier.value = combine(earlier.value, partial.value)
