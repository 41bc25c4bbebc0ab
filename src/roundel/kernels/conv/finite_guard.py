"""Guards fast convolutions that are right only for finite inputs, with a dense fallback.

Skipping a zero weight would lose the NaN that it makes of an infinite or NaN input.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from roundel.ir import DType
from roundel.kernels.control import Action, Branch, ReadFlag
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression
from roundel.kernels.gemm.conv_gemm_plan import conv_gemm
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View
from roundel.lang import F32, Value
from roundel.lang.targets import Target


@dataclass(frozen=True)
class FiniteGuard:
    """A flag that a kernel sets on seeing a NaN or an infinity."""

    non_finite: View

    @classmethod
    def new(cls) -> "FiniteGuard":
        return cls(View.scratch(DType.BOOL, (1,)))

    @contextmanager
    def watching(self, builder: KernelBuilder) -> Iterator[Callable[[Value], None]]:
        """Yields a function that checks whole vectors: x - x is NaN unless x is finite."""
        zeros = builder.variable(builder.constant(F32.of(builder.isa.lanes), 0))

        def watch(vector: Value) -> None:
            zeros.value += vector - vector

        yield watch
        total = ReduceOp.SUM.across_lanes(zeros.value)
        with builder.when(total.not_equal(total)):
            builder.pointer(self.non_finite).store(1)

    def around(
        self,
        kernels: Sequence[Kernel],
        target: Target,
        window: Window,
        operands: GemmOperands,
        make_epilogue: Callable[[Expression], Epilogue],
    ) -> list[Action]:
        """Runs the kernels, and then recomputes the layer by a plain GEMM if the flag is set."""
        fallback = conv_gemm(target, window, operands, make_epilogue, small=True)
        return [
            Copy.filling(self.non_finite, False),
            *kernels,
            Branch(ReadFlag(self.non_finite), fallback, []),
        ]
