"""Mirrors onert's data loader, which yields batches in order and pads the last with repeats."""

import os
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path

import numpy as np
import numpy.typing as npt

from roundel.files import PathLike
from roundel.ir import Array

Source = Sequence[Array] | Array | PathLike


class DataLoader:
    """Batches inputs and expected outputs.

    Each source is a list with an array of samples for each input or output, or one such array. It
    may also be a `.npy` file, or a `.bin` or `.raw` one of the given shape and type.
    """

    def __init__(
        self,
        input_dataset: Source,
        expected_dataset: Source,
        batch_size: int,
        input_shape: Sequence[int] | None = None,
        expected_shape: Sequence[int] | None = None,
        dtype: npt.DTypeLike = np.float32,
    ) -> None:
        self.inputs = _load_arrays(input_dataset, input_shape, dtype)
        self.expecteds = _load_arrays(expected_dataset, expected_shape, dtype)
        self.batch_size, self.num_samples = batch_size, len(self.inputs[0])
        if len(counts := {len(array) for array in (*self.inputs, *self.expecteds)}) > 1:
            raise ValueError(f"the arrays have different numbers of samples: {sorted(counts)}")
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}, but must be 1 or more")

    def __iter__(self) -> Iterator[tuple[list[Array], list[Array]]]:
        for first in range(0, self.num_samples, self.batch_size):
            numbers = first + np.arange(self.batch_size) % (self.num_samples - first)
            yield [x[numbers] for x in self.inputs], [y[numbers] for y in self.expecteds]

    def split(self, validation_split: float) -> tuple["DataLoader", "DataLoader"]:
        """Returns training and validation loaders. The validation samples come from the end."""
        if not 0 <= validation_split <= 1:
            raise ValueError(f"validation_split is {validation_split}, but must be from 0 to 1")
        cut = int(self.num_samples * (1 - validation_split))
        first, second = (
            DataLoader(
                [x[part] for x in self.inputs], [y[part] for y in self.expecteds], self.batch_size
            )
            for part in (slice(cut), slice(cut, None))
        )
        return first, second


def _load_arrays(source: Source, shape: Sequence[int] | None, dtype: npt.DTypeLike) -> list[Array]:
    if isinstance(source, np.ndarray):
        return [source]
    if not isinstance(source, str | os.PathLike):
        if not source or not all(isinstance(array, np.ndarray) for array in source):
            raise ValueError("expected arrays, or the path of one")
        return list(source)
    path = Path(source)
    if path.suffix.lower() == ".npy":
        return [np.load(path)]
    if path.suffix.lower() not in (".bin", ".raw") or shape is None:
        raise ValueError(f"{path} must be a .npy file, or a .bin or .raw one that is given a shape")
    if (size := path.stat().st_size) != (expected := prod(shape) * np.dtype(dtype).itemsize):
        raise ValueError(f"{path} has {size} bytes, but the shape {shape} takes {expected}")
    return [np.fromfile(path, dtype).reshape(shape)]
