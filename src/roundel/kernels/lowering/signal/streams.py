"""Lowers streaming operators to copies between their input, their history and their output."""

from collections.abc import Sequence

from roundel.ir import DType, Symbol
from roundel.kernels.arithmetic.formulas import add, clamp, minimum
from roundel.kernels.control import Action, Repeat
from roundel.kernels.copy import Copy
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.joint_map import assign
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.view import View, require_static
from roundel.lang import I32, Value, select
from roundel.lang.targets import Isa
from roundel.lang.values import Operand
from roundel.ops.signal.streams import Delay, Framer, OverlapAdd, Stacker, Streaming

_FRAME = Symbol("frame")


@Formula
def _equals(_: Isa, x: Value, number: int) -> Value:
    return x.equals(number).to(I32)


@Formula
def _if_equal(_: Isa, x: Value, number: int, then: Operand, otherwise: Value) -> Value:
    return select(x.equals(number), then, otherwise)


def _copies(*pairs: tuple[View, View]) -> list[Kernel]:
    return [Copy.of(source, into) for source, into in pairs if 0 not in into.shape]


def _memory(op: Streaming, context: LoweringContext) -> tuple[View, View, Sequence[Action]]:
    """Returns the history of each stream, the counter, and the actions that set them up."""
    assert op.memory is not None
    memory, setup = context.state(op.memory)
    length = op.streams * op.history
    return memory.restrided([op.streams, op.history], [op.history, 1]), memory.at(length), setup


def _append_to_history(
    op: Streaming, context: LoweringContext, history: View
) -> tuple[View, list[Kernel]]:
    """Returns each stream's history followed by x, whose end becomes the new history."""
    length = require_static(op.x.shape[-1])
    whole = View.scratch(op.x.dtype, (op.streams, op.history + length))
    return whole, _copies(
        (history, whole.sliced(1, 0, op.history)),
        (context.view(op.x).reshaped([op.streams, length]), whole.sliced(1, op.history, length)),
        (whole.sliced(1, length, op.history), history),
    )


@lowers(Delay)
def delay(op: Delay, context: LoweringContext) -> list[Action]:
    history, _, setup = _memory(op, context)
    whole, moves = _append_to_history(op, context, history)
    oldest = whole.sliced(1, 0, op.x.shape[-1])
    return [*setup, *moves, *_copies((oldest, context.view(op.output).reshaped(oldest.shape)))]


@lowers(Framer)
def framer(op: Framer, context: LoweringContext) -> list[Action]:
    history, seen, setup = _memory(op, context)
    whole, moves = _append_to_history(op, context, history)
    output, filled = map(context.view, op.outputs)
    shape = op.streams, op.frames, op.frame_size
    frames = whole.restrided(shape, [whole.strides[0], op.frame_step, 1])
    counted = minimum(add(seen, min(op.frames, op.unfilled)), op.unfilled)
    return [
        *setup,
        *moves,
        *_copies((frames, output.reshaped(shape))),
        *assign((filled, _equals(seen, op.unfilled)), (seen, counted)),
    ]


@lowers(Stacker)
def stacker(op: Stacker, context: LoweringContext) -> list[Action]:
    history, counter, setup = _memory(op, context)
    whole, moves = _append_to_history(op, context, history)
    output, due = map(context.view, op.outputs)
    earlier = history.reshaped([op.context, op.num_channels])
    wait = _if_equal(counter, 0, op.stacker_right_context + 1, counter)
    next_wait = _if_equal(wait, 1, op.stacker_step, add(wait, -1))
    return [
        *setup,
        *assign((earlier, _if_equal(counter, 0, context.view(op.x), earlier))),
        *moves,
        Copy.of(whole.at(0), output),
        *assign((due, _equals(wait, 1)), (counter, next_wait)),
    ]


@lowers(OverlapAdd)
def overlap_add(op: OverlapAdd, context: LoweringContext) -> list[Action]:
    history, _, setup = _memory(op, context)
    count, size = map(require_static, op.x.shape[-2:])
    if not op.streams * count:
        return []
    length = count * op.frame_step
    stream = View.scratch(op.x.dtype, (op.streams, length + op.history))
    span = stream.sliced(1, _FRAME.dim * op.frame_step, size)
    total: Expression = add(
        span, context.view(op.x).reshaped([op.streams, count, size]).at(_FRAME.dim, 1)
    )
    if op.x.dtype is DType.INT16:
        total = clamp(total, *DType.INT16.limits)
    return [
        *setup,
        *_copies((history, stream.sliced(1, 0, op.history))),
        Copy.filling(stream.sliced(1, op.history, length), 0),
        Repeat(_FRAME, count, assign((span, total))),
        Copy.of(
            stream.sliced(1, 0, length), context.view(op.output).reshaped([op.streams, length])
        ),
        *_copies((stream.sliced(1, length, op.history), history)),
    ]
