"""For faster convolutions that are right only for finite numbers: others get the plain one."""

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
    spoiled: View

    @classmethod
    def new(cls) -> "FiniteGuard":
        return cls(View.scratch(DType.BOOL, (1,)))

    @contextmanager
    def watching(self, builder: KernelBuilder) -> Iterator[Callable[[Value], None]]:
        """Gives a function that takes whole vectors, any lane of which may spoil the result."""
        zeros = builder.variable(builder.constant(F32.of(builder.isa.lanes), 0))

        def watch(vector: Value) -> None:
            zeros.value += vector - vector

        yield watch
        total = ReduceOp.SUM.across_lanes(zeros.value)
        with builder.when(total.not_equal(total)):
            builder.pointer(self.spoiled).store(1)

    def around(
        self,
        kernels: Sequence[Kernel],
        target: Target,
        window: Window,
        linear: GemmOperands,
        finish: Callable[[Expression], Epilogue],
    ) -> list[Action]:
        again = conv_gemm(target, window, linear, finish, small=True)
        return [
            Copy.filling(self.spoiled, False),
            *kernels,
            Branch(ReadFlag(self.spoiled), again, []),
        ]
