"""Holds training samples and targets for random access, and shuffles them into minibatches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from roundel.errors import InputError
from roundel.ir import Array
from roundel.training.network import Shapes


class OneHot(NamedTuple):
    """The one-hot targets that class numbers stand for."""

    axis: int
    classes: int


class ShapeGroup(NamedTuple):
    """The samples of one shape. Each array has an entry for each of them."""

    shapes: Shapes
    inputs: Sequence[Array]
    targets: Sequence[Array]
    #: By output. One-hot targets are made for a batch at a time, since all of them could be far
    #: larger than the data.
    one_hot: Mapping[int, OneHot] = MappingProxyType({})


class Minibatch(NamedTuple):
    group: ShapeGroup
    numbers: Array

    def read(self) -> tuple[list[Array], list[Array]]:
        """Returns the inputs and the targets."""
        group, numbers = self
        inputs, targets = (
            [array.take(numbers, 0) for array in side] for side in (group.inputs, group.targets)
        )
        for output, (axis, classes) in group.one_hot.items():
            is_class = targets[output][..., None] == np.arange(classes)
            targets[output] = np.ascontiguousarray(np.moveaxis(is_class, -1, axis), np.float32)
        return inputs, targets


@dataclass(frozen=True)
class Examples:
    groups: Sequence[ShapeGroup]
    #: For each group, the numbers of the samples that are in use.
    members: Sequence[Array]

    def __len__(self) -> int:
        return sum(map(len, self.members))

    def batches(self, size: int, seed: Sequence[int] | None = None) -> list[Minibatch]:
        """Returns the minibatches, shuffled if there is a seed. A group's last may be short."""
        # Unlike a Generator, this gives the same numbers in every release of NumPy.
        random = np.random.RandomState(seed or 0)
        batches = []
        for group, numbers in zip(self.groups, self.members, strict=True):
            order = random.permutation(numbers) if seed else numbers
            batches += [Minibatch(group, order[n : n + size]) for n in range(0, len(order), size)]
        mixes_groups = seed and len(self.groups) > 1
        return [batches[n] for n in random.permutation(len(batches))] if mixes_groups else batches

    def split(self, share: float, seed: int) -> tuple["Examples", "Examples"]:
        """Returns the samples to train on, and a random share that is held out."""
        count = max(round(len(self) * share), 1)
        if count >= len(self):
            raise InputError(f"validation leaves none of the {len(self)} samples to train on")
        is_held = np.random.RandomState(seed).permutation(len(self)) < count
        masks = np.split(is_held, np.cumsum(list(map(len, self.members)))[:-1])
        pairs = list(zip(self.members, masks, strict=True))
        rest, held = [m[~mask] for m, mask in pairs], [m[mask] for m, mask in pairs]
        return replace(self, members=rest), replace(self, members=held)

    def digest(self) -> str:
        digest = blake3()
        for group, numbers in zip(self.groups, self.members, strict=True):
            for array in (*group.inputs, *group.targets, numbers.astype(np.int64)):
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()
