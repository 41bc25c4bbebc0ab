"""Chooses a loss for each output's targets, and brings the targets into the form that it takes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from roundel.errors import InputError, located
from roundel.ir import Array
from roundel.ir.dims import format_shape
from roundel.ops import Operator
from roundel.ops.nonlinear import Logistic
from roundel.ops.softmax import Softmax
from roundel.training.examples import Examples, Group
from roundel.training.network import Network, Shapes
from roundel.training.settings import BINARY, CATEGORICAL, MSE, SPARSE, Settings

#: In place of a class, this leaves its position out of the loss.
IGNORED = -1


def with_losses(
    settings: Settings, network: Network, shapes: Shapes, targets: Sequence[Array] = ()
) -> Settings:
    """Unless the settings name the loss, each output gets the one that suits it and any targets."""
    if settings.loss:
        return settings
    outputs = zip_longest(targets, network.sample_shapes(shapes)[1], network.endings(shapes))
    losses = [_suggested_loss(*output) for output in outputs]
    return replace(settings, loss=",".join(losses) if len(set(losses)) > 1 else losses[0])


def for_losses(examples: Examples, network: Network, settings: Settings) -> Examples:
    losses = settings.losses(len(network.outputs))

    def change(group: Group) -> Group:
        shapes, names = network.sample_shapes(group.shapes)[1], [t.name for t in network.outputs]
        targets = list(map(_fitted, group.targets, shapes, losses, names))
        one_hot = {
            output: shape[-1]
            for output, shape in enumerate(shapes)
            if targets[output].dtype == np.int32 and losses[output] != SPARSE
        }
        return group._replace(targets=targets, one_hot=one_hot)

    return replace(examples, groups=list(map(change, examples.groups)))


def _fits(targets: Array, shape: Sequence[int]) -> bool:
    return [n for n in targets.shape[1:] if n != 1] == [n for n in shape if n != 1]


def _are_classes(targets: Array, shape: Sequence[int]) -> bool:
    return bool(shape) and shape[-1] > 1 and _fits(targets, shape[:-1])


def _is_one_hot(rows: Array) -> bool:
    return bool(((rows == 0) | (rows == 1)).all() and (rows.sum(-1) == 1).all())


def _suggested_loss(targets: Array | None, shape: Sequence[int], last: Operator | None) -> str:
    """For an output whose samples have that shape, and that ends in the operator."""
    if targets is None:
        return SPARSE if isinstance(last, Softmax) else BINARY if last else MSE
    if _are_classes(targets, shape):
        return BINARY if isinstance(last, Logistic) else SPARSE
    if isinstance(last, Logistic):
        return BINARY if 0 <= targets.min() <= targets.max() <= 1 else MSE
    has_classes = bool(shape) and shape[-1] > 1 and _fits(targets, shape)
    is_choice = has_classes and (last or _is_one_hot(targets.reshape(-1, shape[-1])))
    return CATEGORICAL if is_choice else MSE


def _fitted(targets: Array, shape: Sequence[int], loss: str, output: str) -> Array:
    """Float rows, or int32 class numbers if they came as those or the loss is sparse."""
    with located(f"the targets of {output!r}"):
        _expect(np.isfinite(targets), targets, "mend the sample or leave it out")
        if _are_classes(targets, shape):
            least = IGNORED if loss in (SPARSE, CATEGORICAL) else 0
            is_class = (targets == np.floor(targets)) & (targets >= least) & (targets < shape[-1])
            _expect(is_class, targets, f"the classes are 0 to {shape[-1] - 1}")
            return targets.astype(np.int32).reshape(len(targets), *shape[:-1])
        if not _fits(targets, shape):
            raise InputError(
                f"each has the shape {format_shape(targets.shape[1:])}",
                remedy=f"give {format_shape(shape)} for each sample, or class numbers",
            )
        rows = targets.reshape(len(targets), *shape)
        if loss in (BINARY, CATEGORICAL):
            _expect((rows >= 0) & (rows <= 1), rows, f"{loss} takes shares from 0 to 1")
        if loss != SPARSE or not shape or shape[-1] == 1:
            return rows
        if not _is_one_hot(rows):
            raise InputError(
                "they are neither class numbers nor one-hot", remedy=f"choose {CATEGORICAL}"
            )
        return np.asarray(rows.argmax(-1), np.int32)


def _expect(is_right: Array, targets: Array, remedy: str) -> None:
    if not is_right.all():
        place = np.unravel_index(is_right.argmin(), targets.shape)
        raise InputError(f"sample {place[0]} has {targets[place]:g}", remedy=remedy)
