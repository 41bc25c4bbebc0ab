"""Finds the targets among what the user gave, chooses a loss for them, and fits them to it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from roundel.errors import InputError, located
from roundel.formats.arrays import read_arrays
from roundel.ir import Array
from roundel.ir.dims import format_shape
from roundel.ops import Operator
from roundel.ops.nonlinear import Logistic
from roundel.ops.softmax import Softmax
from roundel.training.settings import BINARY, CATEGORICAL, MSE, SPARSE

#: In place of a class, this leaves its position out of the loss.
IGNORED = -1


def _is_array(given: object) -> bool:
    return hasattr(given, "__array__")


def is_pair(source: object, inputs: int) -> bool:
    """Whether it is (inputs, targets), each a stack or a list of stacks."""
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    x = source[0]
    if inputs == 1:
        return _is_array(x)
    return isinstance(x, tuple | list) and len(x) == inputs and all(map(_is_array, x))


def labelled_items(source: object, names: Sequence[str]) -> object:
    """An iterable's items that end in a target, with that named as the data's labels are."""
    source = source() if callable(source) and not isinstance(source, Iterable) else source
    is_items = isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping)
    if (
        not is_items
        or _is_array(source)
        or (
            isinstance(source, list | tuple)
            and all(isinstance(item, str | os.PathLike) for item in source)
        )
    ):
        return source

    def items(given: Any) -> Iterator[object]:
        for item in given:
            has_target = isinstance(item, tuple | list) and len(item) == len(names) + 1
            yield dict(zip([*names, "y"], item, strict=True)) if has_target else item

    return items(source)


def given_stacks(targets: object, outputs: int) -> list[Array]:
    """From arrays or their files, one for each output."""
    is_list = isinstance(targets, list | tuple)
    listed: Sequence[Any] = targets if is_list else [targets]  # type: ignore[assignment]
    if (
        outputs == 1
        and len(listed) != 1
        and not any(isinstance(t, str | os.PathLike) for t in listed)
    ):
        listed = [targets]
    stacks: list[Array] = []
    for given in listed:
        if isinstance(given, str | os.PathLike):
            stacks += read_arrays(given).values()
            continue
        try:
            stacks.append(np.asarray(given))
        except (ValueError, TypeError) as error:
            raise InputError(f"the targets cannot be made an array: {error}") from error
    if len(stacks) != outputs:
        raise InputError(f"there are {len(stacks)} arrays of targets for {outputs} outputs")
    if any(not stack.ndim or stack.dtype.kind not in "biuf" for stack in stacks):
        raise InputError("the targets must be numbers, with an entry for each sample")
    if len(counts := {len(stack) for stack in stacks}) > 1:
        raise InputError(f"the outputs have different numbers of targets: {sorted(counts)}")
    return stacks


def _fits(targets: Array, shape: Sequence[int]) -> bool:
    return [n for n in targets.shape[1:] if n != 1] == [n for n in shape if n != 1]


def _are_classes(targets: Array, shape: Sequence[int]) -> bool:
    return bool(shape) and shape[-1] > 1 and _fits(targets, shape[:-1])


def _is_one_hot(rows: Array) -> bool:
    return bool(((rows == 0) | (rows == 1)).all() and (rows.sum(-1) == 1).all())


def suggested_loss(targets: Array | None, shape: Sequence[int], last: Operator | None) -> str:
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


def fitted(targets: Array, shape: Sequence[int], loss: str, output: str) -> Array:
    """As the loss takes them. Class numbers and one-hot rows stand in for each other."""
    with located(f"the targets of {output!r}"):
        _expect(np.isfinite(targets), targets, "mend the sample or leave it out")
        if _are_classes(targets, shape):
            least = IGNORED if loss in (SPARSE, CATEGORICAL) else 0
            is_class = (targets == np.floor(targets)) & (targets >= least) & (targets < shape[-1])
            _expect(is_class, targets, f"the classes are 0 to {shape[-1] - 1}")
            classes = targets.astype(np.int32).reshape(len(targets), *shape[:-1])
            if loss == SPARSE:
                return classes
            return np.asarray(classes[..., np.newaxis] == np.arange(shape[-1]), np.float32)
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
