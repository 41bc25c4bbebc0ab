"""Splits stacked arrays into samples, guided by the shapes of a model's inputs."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple, TypeAlias

import numpy as np

from roundel.compiler.program import Port
from roundel.data.dataset import Sample
from roundel.data.images import holds_pixels
from roundel.errors import InputError, located
from roundel.formats.arrays import StoredArray
from roundel.ir import Array
from roundel.ir.dims import format_shape, is_static, size_hint, surely_differ

Stack: TypeAlias = Array | StoredArray


class SampleRecord(NamedTuple):
    """An array for each input, which may hold one sample or many."""

    name: str
    stacks: Sequence[Stack]
    labels: Stack | None = None
    #: What the samples are called.
    names: Stack | None = None
    #: For each input that is an image, the type in which its file stores a pixel value.
    image_types: Sequence[str | None] = ()


class _Split(NamedTuple):
    #: How many entries of the first axis make a sample. With 0, the whole array is one.
    rows: int
    shape: tuple[int, ...]

    def count_in(self, stack: Stack) -> int:
        return stack.shape[0] // self.rows if self.rows else 1


class SampleSplitter:
    """Splits a record into samples. With `stacked`, a possible batch counts as many samples."""

    def __init__(self, record: SampleRecord, ports: Sequence[Port], *, stacked: bool) -> None:
        self.record = record
        with located(record.name):
            if len(record.stacks) != len(ports):
                raise InputError(
                    f"the model takes {len(ports)} input{'' if len(ports) == 1 else 's'} "
                    f"({', '.join(map(str, ports))}), but got {len(record.stacks)}"
                )
            pairs = list(zip(record.stacks, ports, strict=True))
            self._splits = [_choose_split(stack, port, stacked) for stack, port in pairs]
            counts = list(map(_Split.count_in, self._splits, record.stacks))
            if len(set(counts)) > 1:
                raise InputError(f"the inputs have different numbers of samples: {counts}")
            self.count = counts[0]
            self._labelled_rows = self._rows_of_labels()

    def _rows_of_labels(self) -> int:
        """Returns how many labels each sample has."""
        labels, split = self.record.labels, self._splits[0]
        if labels is None or labels.dtype.kind not in "biuf":
            return 0
        entries = labels.shape[0] if labels.shape else 1
        if not split.rows:
            return entries if entries in (1, *split.shape[:1]) else 0
        if entries != self.record.stacks[0].shape[0]:
            raise InputError(
                f"there are {entries} labels for {self.record.stacks[0].shape[0]} samples"
            )
        return split.rows

    def samples(self) -> Iterator[Sample]:
        record, rows = self.record, self._splits[0].rows
        if rows and (spare := record.stacks[0].shape[0] % rows):
            warnings.warn(
                f"{record.name}: the last {spare} rows do not fill a batch of {rows}, "
                "and are left out",
                stacklevel=1,
            )
        columns = [
            _blocks(s, split.rows) for s, split in zip(record.stacks, self._splits, strict=True)
        ]
        targets: Iterator[Array | None] = repeat(None)
        if record.labels is not None and record.labels.dtype.kind in "biuf":
            targets = _blocks(record.labels, rows if record.labels.shape else 0)
        for name, target, *blocks in zip(self._names(), targets, *columns, strict=False):
            classes = _class_indices(target) if target is not None and self._labelled_rows else ()
            arrays = (b.reshape(split.shape) for b, split in zip(blocks, self._splits, strict=True))
            yield Sample(name, tuple(arrays), classes, target)

    def _names(self) -> Iterator[str]:
        name, names = self.record.name, self.record.names
        if names is not None and names.shape == (self.count,) and names.dtype.kind == "U":
            return (f"{name}, sample {n} ({b[0]})" for n, b in enumerate(_blocks(names, 1)))
        if self.count == 1:
            return iter([name])
        return (f"{name}, sample {number}" for number in range(self.count))


def _choose_split(stack: Stack, port: Port, stacked: bool) -> _Split:
    shape = stack.shape
    is_whole = not stacked or len(port.shape) == 1
    if is_whole and len(shape) == len(port.shape) and _fit_shape(shape, port) == shape:
        return _Split(0, shape)
    if shape and (fitted := _fit_shape(shape[1:], port)) is not None:
        return _Split(1, fitted)
    if (fitted := _fit_shape(shape, port)) is not None:
        return _Split(0, fitted)
    batch = size_hint(port.shape[0]) if len(port.shape) > 1 else 0
    if shape and 1 < batch < shape[0] and (fitted := _fit_shape((batch, *shape[1:]), port)):
        return _Split(batch, fitted)
    raise InputError(
        f"input {port} got the shape {format_shape(shape)}", remedy=_shape_remedy(stack, port)
    )


def _shape_remedy(stack: Stack, port: Port) -> str:
    if len(port.shape) == 4 and holds_pixels(stack):
        return "to fit these images to it, give --resize stretch or --resize crop"
    if len(port.shape) == 4 and len(stack.shape) >= 3:
        height, width, channels = port.shape[1:]
        if stack.shape[-3:] in ((channels, height, width), (width, channels, height)):
            return "the channels seem to be on another axis, so transpose the data"
    has_batch = len(port.shape) > 1 and not surely_differ(port.shape[0], 1)
    sample = port.shape[1:] if has_batch else port.shape
    return f"give that shape, or a stack such as {format_shape(('N', *sample))}"


def _fit_shape(shape: tuple[int, ...], port: Port) -> tuple[int, ...] | None:
    """Returns the shape as the input wants it, if the two differ only in dimensions of 1."""
    for tried in (shape, (1, *shape)):
        if len(tried) == len(port.shape) and not any(map(surely_differ, port.shape, tried)):
            return tried
    dims = tuple(map(size_hint, port.shape))
    if is_static(port.shape[1:]):
        dims = dims if is_static(port.shape) else (1, *dims[1:])
        if [n for n in shape if n != 1] == [n for n in dims if n != 1]:
            return dims
    return None


def _blocks(stack: Stack, rows: int) -> Iterator[Array]:
    if isinstance(stack, StoredArray):
        return stack.blocks(rows)
    if not rows:
        return iter([np.asarray(stack)])
    starts = range(0, stack.shape[0] - rows + 1, rows)
    return (np.asarray(stack[start : start + rows]) for start in starts)


def _class_indices(labels: Array) -> tuple[int, ...]:
    """Decodes class indices or one-hot rows. Any other target, such as a mask, gives none."""
    if labels.ndim > 2 or not labels.size:
        return ()
    rows = labels.reshape(len(labels) if labels.ndim else 1, -1)
    if rows.shape[1] == 1:
        whole = np.isfinite(rows).all() and (rows == np.floor(rows)).all()
        return tuple(map(int, rows[:, 0])) if whole else ()
    one_hot = np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all()
    return tuple(map(int, rows.argmax(axis=1))) if one_hot else ()
