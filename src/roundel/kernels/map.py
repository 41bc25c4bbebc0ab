"""Map: a fused elementwise expression with broadcasting."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from roundel.ir import Dim
from roundel.ir.dims import example, product
from roundel.kernels.epilogue import Epilogue, Piece, Writer
from roundel.kernels.kernel import Frame, Kernel, views_in
from roundel.kernels.reach import Reach
from roundel.kernels.view import View, as_rows
from roundel.lang.targets.product import blocks_of


@dataclass(frozen=True)
class Map(Kernel):
    epilogue: Epilogue

    @classmethod
    def of(cls, epilogue: Epilogue) -> "Map":
        return cls(epilogue.rearranged(as_rows))

    @classmethod
    def by_image_rows(cls, epilogue: Epilogue) -> "Map":
        """With the rows that a convolution would have, so that the two can take turns."""
        width = example(product(epilogue.output.shape[2:]))
        return cls(epilogue.rearranged(partial(as_rows, widths=[width] if width >= 16 else ())))

    @property
    def rows(self) -> Dim:
        return self.epilogue.output.shape[0]

    @property
    def overwritable(self) -> Sequence[View]:
        return self.epilogue.operands

    def by_row(self) -> list[Reach]:
        return [Reach.of(view, 1) for view in views_in(self.epilogue)]

    def emit(self, frame: Frame) -> None:
        output = self.epilogue.output
        *outer, width = output.shape
        lanes = frame.target.lanes if output.strides[-1] == 1 else 1
        with frame.nest(outer, ranged=True) as position:
            for column, length in frame.sweep_vectors(width, lanes):
                writer = Writer(frame, self.epilogue, [*position, column])
                writer.write([Piece((), block) for block in blocks_of(length, lanes)])
