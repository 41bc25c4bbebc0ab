"""Builds the losses as graph nodes: squared and absolute error, and cross-entropy."""

from collections.abc import Mapping

import numpy as np

from roundel.errors import OptionError
from roundel.ir import DType, Node, Tensor
from roundel.ops import bind
from roundel.ops.core.value import Value, int32s
from roundel.ops.nn.activations import Logistic
from roundel.ops.nn.softmax import Softmax
from roundel.ops.tensor.reshape import Reshaping, Transpose
from roundel.training.heads import moved_axis
from roundel.training.objectives import Objective, without_axis
from roundel.training.settings import BINARY, CATEGORICAL, MAE, MSE, SPARSE

#: Keeps the logarithm of a probability finite.
LEAST_PROBABILITY = 1e-7


def target_for(objective: Objective, output: Tensor, name: str) -> Tensor:
    loss, axis, _ = objective
    if loss in (SPARSE, CATEGORICAL) and (output.rank < 2 or output.shape[axis] == 1):
        raise OptionError(
            f"{loss} needs a score for each of several classes, but the output is {output}",
            remedy=f"choose {BINARY} or {MSE}",
        )
    if loss == SPARSE:
        return Tensor(name, DType.INT32, without_axis(output.shape, axis))
    return Tensor(name, DType.FLOAT32, output.shape)


def sample_losses(
    objective: Objective, y: Value, target: Value, producers: Mapping[Tensor, Node]
) -> Value:
    """Returns a loss for each sample: the mean over its elements, or over its positions."""
    loss, axis, is_logits = objective
    if loss in (MSE, MAE):
        losses = y.apply("SQUARED_DIFFERENCE", target) if loss == MSE else (y - target).apply("ABS")
    else:
        logits = y if is_logits else _logits(y, objective, producers)
        losses = (
            _binary(y, logits, target) if loss == BINARY else _categorical(y, logits, target, axis)
        )
    return losses.reshape([y.shape[0], -1]).mean(1, keepdims=True).reshape([y.shape[0]])


def _logits(y: Value, objective: Objective, producers: Mapping[Tensor, Node]) -> Value | None:
    """Returns the input of the final softmax or sigmoid, in the output's layout.

    Its gradient does not vanish where that of the probabilities does.
    """
    moves: list[Reshaping | Transpose] = []
    last = bind(producers[y.tensor]) if y.tensor in producers else None
    while isinstance(last, Reshaping | Transpose):
        moves.insert(0, last)
        last = bind(producers[last.x]) if last.x in producers else None
    if not isinstance(last, Softmax | Logistic):
        return None
    if isinstance(last, Logistic) != (objective.loss == BINARY):
        return None
    logits = y.builder.value(last.x)
    axis: int | None = -1
    for move in moves:
        axis = moved_axis(move, move.x, axis, move.output) if axis else None
        if isinstance(move, Transpose):
            logits = logits.transpose(move.order)
        else:
            logits = logits.reshape(move.output.static_shape)
    if isinstance(last, Logistic):
        return logits
    return logits * last.beta if axis == objective.class_axis else None


def _log(probabilities: Value) -> Value:
    return probabilities.apply("MAXIMUM", LEAST_PROBABILITY).apply("LOG")


def _categorical(y: Value, logits: Value | None, target: Value, axis: int) -> Value:
    classes_last = [*without_axis(range(y.rank), axis), y.rank + axis]
    if target.tensor.dtype is DType.INT32:
        on, off = np.array(1, np.float32), np.array(0, np.float32)
        target = y.builder.apply(
            "ONE_HOT", target, int32s(y.shape[axis]), on, off, dtype=DType.FLOAT32
        )
    else:
        target = target.transpose(classes_last)
    scores = (logits or y).transpose(classes_last)
    return -((scores.apply("LOG_SOFTMAX") if logits else _log(scores)) * target).sum(
        y.rank - 1, keepdims=True
    )


def _binary(y: Value, logits: Value | None, target: Value) -> Value:
    if logits is None:
        return -(_log(y) * target + _log(1 - y) * (1 - target))
    # max(logit, 0) is written as (logit + |logit|) / 2, so that the slope at 0 is the true one.
    size = logits.apply("ABS")
    return ((-size).apply("EXP") + 1).apply("LOG") + (logits + size) * 0.5 - logits * target
