"""Chooses each output's loss and class axis, from the model's graph and from the targets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from roundel.errors import InputError, OptionError, located
from roundel.ir import Array
from roundel.ir.dims import format_shape
from roundel.ops.core.traits import ActivationKind
from roundel.training.heads import Head
from roundel.training.settings import BINARY, CATEGORICAL, MSE, SPARSE, Settings

_Dim = TypeVar("_Dim")
#: How far from 1 the sum of a soft label may be. It allows for labels stored as float16.
_SUM_TOLERANCE = 2e-3
_NAME_THE_AXIS = "name it with --class-axis or class_axis=, such as 1 for NCHW or -1 for NHWC"


class Objective(NamedTuple):
    """How one output is compared with its targets."""

    loss: str
    #: Counted from the end.
    class_axis: int
    is_logits: bool


class LabelledHead(NamedTuple):
    """An output for one shape of input, and the targets of the samples of that shape."""

    head: Head
    targets: Array

    def has_rows(self) -> bool:
        """Whether there is a target for each element of the output."""
        return self._fits(self.head.shape)

    def has_classes(self, axis: int) -> bool:
        """Whether there is a target for each position, if the classes lie along the axis."""
        return axis in self.head.long_axes and self._fits(without_axis(self.head.shape, axis))

    def _fits(self, shape: Sequence[int]) -> bool:
        return [n for n in self.targets.shape[1:] if n != 1] == [n for n in shape if n != 1]

    @property
    def rows(self) -> Array:
        return self.targets.reshape(len(self.targets), *self.head.shape)

    def has_distributions(self, axis: int) -> bool:
        """Whether the targets are one-hot or soft labels along the axis."""
        if not self.has_rows() or axis not in self.head.long_axes or self.targets.min() < 0:
            return False
        return bool((np.abs(self.rows.sum(axis) - 1) <= _SUM_TOLERANCE).all())


def without_axis(shape: Sequence[_Dim], axis: int) -> tuple[_Dim, ...]:
    return (*shape[:axis], *shape[axis:][1:])


def objectives(settings: Settings, heads: Sequence[Head]) -> list[Objective]:
    """Returns each output's objective. The settings must name the loss, and may omit the axis."""
    found = []
    for head, loss, axis in zip(
        heads, settings.losses(len(heads)), settings.class_axes(len(heads)), strict=True
    ):
        is_logits = settings.from_logits
        if is_logits is None:
            is_squashed = head.activation is ActivationKind.RECTIFIER and loss == BINARY
            is_logits = not is_squashed and head.activation not in (
                ActivationKind.SOFTMAX,
                ActivationKind.LOGISTIC,
            )
        found.append(Objective(loss, _negative_axis(head, axis) or _usual_axis(head), is_logits))
    return found


def with_objectives(
    settings: Settings, heads: Sequence[Head], data: Sequence[Sequence[LabelledHead]] | None = None
) -> Settings:
    """Fills in each loss and class axis that the settings leave open. `data` is by output."""
    count = len(heads)
    stated = settings.losses(count) if settings.loss else [None] * count
    losses, axes = [], []
    for head, loss, requested, labelled in zip(
        heads, stated, settings.class_axes(count), data or [()] * count, strict=True
    ):
        with located(f"output {head.name!r}"):
            axis = _negative_axis(head, requested) or _axis_of_targets(head, labelled, loss)
            losses.append(loss or _default_loss(head, labelled, axis, settings.from_logits))
            if axis is None and losses[-1] in (SPARSE, CATEGORICAL):
                _expect_evident_axis(head)
        axis = axis or _usual_axis(head)
        axes.append(axis if axis == -1 else axis + head.rank)
    return replace(
        settings,
        loss=settings.loss or (",".join(losses) if len(set(losses)) > 1 else losses[0]),
        class_axis=tuple(axes) if len(set(axes)) > 1 else axes[0],
    )


def _negative_axis(head: Head, axis: int | None) -> int | None:
    if axis is None:
        return None
    from_end = axis - head.rank if axis >= 0 else axis
    if not -max(len(head.shape), 1) <= from_end < 0:
        raise OptionError(
            f"class_axis is {axis}, but the output has {head.rank} axes "
            f"and a sample of it has the shape {format_shape(head.shape)}"
        )
    return from_end


def _usual_axis(head: Head) -> int:
    return head.channel_axis or (head.long_axes[0] if len(head.long_axes) == 1 else -1)


def _expect_evident_axis(head: Head) -> None:
    # After a softmax, the sum of -t log p over a sample is the same along any axis.
    if (
        head.channel_axis is None
        and len(head.long_axes) > 1
        and head.activation is not ActivationKind.SOFTMAX
    ):
        raise _ambiguous(head)


def _ambiguous(head: Head) -> OptionError:
    return OptionError(
        f"neither the model nor the targets show which axis of {format_shape(head.shape)} "
        "holds the classes",
        remedy=_NAME_THE_AXIS,
    )


def _axis_of_targets(head: Head, data: Sequence[LabelledHead], loss: str | None) -> int | None:
    """Returns the axis that class numbers leave out, or along which the targets sum to 1."""
    if not data:
        return None
    own, every = head.channel_axis, range(-len(head.shape), 0)
    fitting = [a for a in every if all(d.has_classes(a) or d.has_distributions(a) for d in data)]
    if own in fitting or not fitting:
        return own if fitting else None
    if data[0].has_rows():
        is_elementwise = head.activation is ActivationKind.LOGISTIC or (
            head.has_one_channel and len(head.long_axes) > 1
        )
        if loss not in (SPARSE, CATEGORICAL) and (loss or is_elementwise):
            return None
    if own is not None:
        # Targets in another layout, such as NHWC for NCHW, fit by accident if two dimensions agree.
        may_be_transposed = any(head.shape[axis] == head.shape[own] for axis in fitting)
        if head.is_normalized or may_be_transposed:
            raise InputError(
                f"the model has its classes on axis {own + head.rank}, "
                f"but the targets have theirs on axis {fitting[-1] + head.rank}",
                remedy="transpose the targets, or choose with --class-axis or class_axis=",
            )
    # Labels of 0 and 1 in the wrong shape would pass for class numbers along a foreign axis.
    is_foreign = (own is not None or head.has_one_channel) and not data[0].has_rows()
    if len(fitting) > 1 or (
        is_foreign and head.shape[fitting[0]] > 2 and _are_all_either(data, 0, 1)
    ):
        raise _ambiguous(head)
    return fitting[0]


def _default_loss(
    head: Head, data: Sequence[LabelledHead], axis: int | None, from_logits: bool | None
) -> str:
    if not data:
        return _loss_without_targets(head)
    if axis and data[0].has_classes(axis):
        return BINARY if head.activation is ActivationKind.LOGISTIC else SPARSE
    if head.activation is ActivationKind.SOFTMAX:
        return CATEGORICAL
    are_probabilities = all(0 <= d.targets.min() <= d.targets.max() <= 1 for d in data)
    if head.activation is ActivationKind.LOG_SOFTMAX:
        return CATEGORICAL if are_probabilities else MSE
    if head.activation is ActivationKind.LOGISTIC and are_probabilities:
        return BINARY
    # Stating from_logits, either way, asks for a cross-entropy.
    is_stated = from_logits is not None
    may_be_logits = head.activation is ActivationKind.LINEAR or is_stated
    are_bits = _are_all_either(data, 0, 1)
    if axis and all(d.has_distributions(axis) for d in data) and (are_bits or may_be_logits):
        return CATEGORICAL
    if may_be_logits and (are_bits or (is_stated and are_probabilities)):
        return BINARY
    if (may_be_logits or head.activation is ActivationKind.LOGISTIC) and _are_all_either(
        data, 0, 255
    ):
        raise InputError(
            "its targets are all 0 or 255, as in masks that were saved as images",
            remedy="divide them by 255, or choose the loss mse for regression",
        )
    return MSE


def _loss_without_targets(head: Head) -> str:
    if head.activation is ActivationKind.LINEAR:
        raise OptionError(
            "it may hold logits or the values of a regression, which need different losses",
            remedy="give --data, or --loss: sparse for classes, binary for labels of 0 and 1, "
            "or mse for regression",
        )
    if head.is_normalized:
        return SPARSE
    return BINARY if head.activation is ActivationKind.LOGISTIC else MSE


def _are_all_either(data: Sequence[LabelledHead], low: int, high: int) -> bool:
    return all(((d.targets == low) | (d.targets == high)).all() for d in data)
