"""The losses, recorded after a model's own nodes."""

from collections.abc import Mapping

import numpy as np

from roundel.errors import OptionError
from roundel.ir import DType, Node, Tensor
from roundel.ops import bind
from roundel.ops.conversion import Cast, Dequantize, Quantize
from roundel.ops.logic import Extreme
from roundel.ops.movement import Reshaping
from roundel.ops.moving import Moving
from roundel.ops.nonlinear import Logistic
from roundel.ops.softmax import Softmax
from roundel.ops.terms import Term, int32s
from roundel.training.settings import BINARY, CATEGORICAL, MAE, MSE, SPARSE

#: Keeps the logarithm of a probability finite.
LEAST_PROBABILITY = 1e-7


def ending(output: Tensor, makers: Mapping[Tensor, Node]) -> Softmax | Logistic | None:
    """The operator that makes the output's elements into probabilities, if one does.

    They may since have been moved, converted or clamped.
    """
    op = bind(makers[output]) if output in makers else None
    while isinstance(op, Moving | Cast | Quantize | Dequantize | Extreme):
        source = op.sources[0] if isinstance(op, Moving) else op.node.operands[0]
        op = bind(makers[source]) if source in makers else None
    return op if isinstance(op, Softmax | Logistic) else None


def target_for(loss: str, output: Tensor, name: str) -> Tensor:
    if loss in (SPARSE, CATEGORICAL) and (output.rank < 2 or output.shape[-1] == 1):
        raise OptionError(
            f"{loss} needs a score for each of several classes, but the output is {output}",
            remedy=f"choose {BINARY} or {MSE}",
        )
    if loss == SPARSE:
        return Tensor(name, DType.INT32, output.shape[:-1])
    return Tensor(name, DType.FLOAT32, output.shape)


def sample_losses(
    loss: str, y: Term, target: Term, is_logits: bool, makers: Mapping[Tensor, Node]
) -> Term:
    """One for each entry of the first axis: the mean over its elements, or over its rows."""
    if loss in (MSE, MAE):
        each = y.apply("SQUARED_DIFFERENCE", target) if loss == MSE else (y - target).apply("ABS")
    else:
        logits = y if is_logits else _logits(y, ending(y.tensor, makers), loss, makers)
        each = _binary(y, logits, target) if loss == BINARY else _categorical(y, logits, target)
    return each.reshaped([y.shape[0], -1]).mean(1).reshaped([y.shape[0]])


def _logits(
    y: Term, last: Softmax | Logistic | None, loss: str, makers: Mapping[Tensor, Node]
) -> Term | None:
    """What the probabilities were made from, whose gradient does not vanish where theirs does."""
    if last is None or isinstance(last, Logistic) != (loss == BINARY):
        return None
    tensor = y.tensor
    while isinstance(op := bind(makers[tensor]), Reshaping):
        tensor = op.x
    if tensor is not last.output:
        return None
    logits = y.tape.term(last.x)
    if isinstance(last, Logistic):
        return logits.reshaped(y.shape)
    return logits.reshaped(y.shape) * last.beta if logits.shape[-1] == y.shape[-1] else None


def _log(probabilities: Term) -> Term:
    return probabilities.apply("MAXIMUM", LEAST_PROBABILITY).apply("LOG")


def _categorical(y: Term, logits: Term | None, target: Term) -> Term:
    if target.tensor.dtype is DType.INT32:
        on, off = np.array(1, np.float32), np.array(0, np.float32)
        target = y.tape.apply("ONE_HOT", target, int32s(y.shape[-1]), on, off)
    return -((logits.apply("LOG_SOFTMAX") if logits else _log(y)) * target).sum(y.rank - 1)


def _binary(y: Term, logits: Term | None, target: Term) -> Term:
    if logits is None:
        return -(_log(y) * target + _log(1 - y) * (1 - target))
    # With the larger of the logit and 0 as a mean, the slope at 0 is the true one.
    size = logits.apply("ABS")
    return ((-size).apply("EXP") + 1).apply("LOG") + (logits + size) * 0.5 - logits * target
