"""Checks each output's targets, and converts them to the form that its loss takes."""

from dataclasses import replace

import numpy as np

from roundel.errors import InputError, located
from roundel.ir import Array
from roundel.ir.dims import format_shape
from roundel.training.examples import Examples, OneHot, ShapeGroup
from roundel.training.network import Network
from roundel.training.objectives import (
    LabelledHead,
    Objective,
    objectives,
    with_objectives,
    without_axis,
)
from roundel.training.settings import BINARY, CATEGORICAL, SPARSE, Settings

#: The class number that leaves its position out of the loss.
IGNORED = -1


def infer_objectives(examples: Examples, network: Network, settings: Settings) -> Settings:
    """Fills in the losses and class axes that suit the model and all the targets."""
    by_group = [_labelled(group, network) for group in examples.groups]
    heads = network.heads(examples.groups[0].shapes)
    return with_objectives(settings, heads, list(zip(*by_group, strict=True)))


def prepare_targets(examples: Examples, network: Network, settings: Settings) -> Examples:
    def change(group: ShapeGroup) -> ShapeGroup:
        heads = network.heads(group.shapes)
        wanted = objectives(settings, heads)
        targets = list(map(_convert_targets, _labelled(group, network), wanted))
        one_hot = {
            output: OneHot(axis, heads[output].shape[axis])
            for output, (loss, axis, _) in enumerate(wanted)
            if targets[output].dtype == np.int32 and loss != SPARSE
        }
        return group._replace(targets=targets, one_hot=one_hot)

    return replace(examples, groups=list(map(change, examples.groups)))


def _labelled(group: ShapeGroup, network: Network) -> list[LabelledHead]:
    return list(map(LabelledHead, network.heads(group.shapes), group.targets))


def _convert_targets(labelled: LabelledHead, objective: Objective) -> Array:
    """Returns float rows, or int32 class numbers if they came as those or the loss is sparse."""
    (head, targets), (loss, axis, _) = labelled, objective
    with located(f"the targets of {head.name!r}"):
        _expect(np.isfinite(targets), targets, "mend the sample or leave it out")
        if labelled.has_classes(axis):
            least, count = IGNORED if loss in (SPARSE, CATEGORICAL) else 0, head.shape[axis]
            is_class = (targets == np.floor(targets)) & (targets >= least) & (targets < count)
            _expect(is_class, targets, f"the classes are 0 to {count - 1}")
            return targets.astype(np.int32).reshape(len(targets), *without_axis(head.shape, axis))
        if not labelled.has_rows():
            raise InputError(
                f"each has the shape {format_shape(targets.shape[1:])}",
                remedy=f"give {format_shape(head.shape)} for each sample, or class numbers",
            )
        rows = labelled.rows
        if loss in (BINARY, CATEGORICAL):
            _expect((rows >= 0) & (rows <= 1), rows, f"{loss} takes probabilities from 0 to 1")
        if loss != SPARSE or axis not in head.long_axes:
            return rows
        if not (((rows == 0) | (rows == 1)).all() and labelled.has_distributions(axis)):
            raise InputError(
                "they are neither class numbers nor one-hot", remedy=f"choose {CATEGORICAL}"
            )
        return np.asarray(rows.argmax(axis), np.int32)


def _expect(is_right: Array, targets: Array, remedy: str) -> None:
    if not is_right.all():
        place = np.unravel_index(is_right.argmin(), targets.shape)
        raise InputError(f"sample {place[0]} has {targets[place]:g}", remedy=remedy)
