"""Lowers a custom operator to a call of the host, which calls the application's function."""

from collections.abc import Hashable
from dataclasses import dataclass

from roundel.ir import DType
from roundel.kernels.control import Action
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.view import View
from roundel.lang import I32, I64, U8
from roundel.ops.control.custom_call import CALLEE, CallCustom

#: The host supplies this function, which takes the handle and the frame.
_CALL_CUSTOM = "roundel_call_custom"


@dataclass(frozen=True)
class CallHost(Kernel):
    """Writes each operand's address, rank and sizes in a frame of 64-bit words, and calls."""

    handle: View
    operands: tuple[View, ...]
    frame: View

    def emit(self, builder: KernelBuilder) -> None:
        word = frame = builder.pointer(self.frame)
        for view in self.operands:
            word.to(U8.pointer).store(builder.pointer(view).to(U8).value)
            for number in (view.rank, *view.shape):
                word += 1
                word.store(builder.index(builder.size(number)).to(I64))
            word += 1
        builder.call(_CALL_CUSTOM, I32, builder.pointer(self.handle).value, frame.value)


@dataclass(frozen=True)
class DirectCall(Kernel):
    """Stands for a call that exported C makes in its entry function, and so has no code."""

    callee: Hashable
    handle: View
    operands: tuple[View, ...]

    def emit(self, builder: KernelBuilder) -> None:
        pass


@lowers(CallCustom)
def call_custom(op: CallCustom, context: LoweringContext) -> list[Action]:
    operands = tuple(map(context.view, (*op.arguments, *op.outputs)))
    if callee := op.node.extras[CALLEE]:
        return [DirectCall(callee, context.view(op.handle), operands)]
    frame = View.scratch(DType.INT64, (sum(2 + view.rank for view in operands),))
    return [CallHost(context.view(op.handle), operands, frame)]
