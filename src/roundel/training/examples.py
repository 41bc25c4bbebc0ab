"""Samples with their targets, kept so that any of them can be read in any order."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import IO, NamedTuple

import numpy as np
from blake3 import blake3

from roundel.compiler.program import Port
from roundel.data import Data, Sample, open_data
from roundel.errors import FileError, InputError, located
from roundel.ir import Array
from roundel.ir.dims import example_shape, format_shape
from roundel.training.network import Network, Shapes
from roundel.training.targets import given_stacks, is_pair, labelled_items

#: Each costs a compile.
MAX_SHAPES = 64


class Group(NamedTuple):
    """The samples of one shape. Each array has an entry for each of them."""

    shapes: Shapes
    inputs: Sequence[Array]
    targets: Sequence[Array]


class Batch(NamedTuple):
    group: Group
    numbers: Array


@dataclass(frozen=True)
class Examples:
    groups: Sequence[Group]
    #: For each group, the numbers of the samples that are in use.
    members: Sequence[Array]

    def __len__(self) -> int:
        return sum(map(len, self.members))

    def batches(self, size: int, seed: Sequence[int] | None = None) -> list[Batch]:
        """Shuffled, if there is a seed. The last of each group may be short."""
        # Unlike a Generator, this gives the same numbers in every release of NumPy.
        random = np.random.RandomState(seed or 0)
        batches = []
        for group, numbers in zip(self.groups, self.members, strict=True):
            order = random.permutation(numbers) if seed else numbers
            batches += [Batch(group, order[n : n + size]) for n in range(0, len(order), size)]
        mixes = seed and len(self.groups) > 1
        return [batches[n] for n in random.permutation(len(batches))] if mixes else batches

    def split(self, share: float, seed: int) -> tuple["Examples", "Examples"]:
        """The rest, and a random share."""
        count = max(round(len(self) * share), 1)
        if count >= len(self):
            raise InputError(f"validation leaves none of the {len(self)} samples to train on")
        is_held = np.random.RandomState(seed).permutation(len(self)) < count
        masks = np.split(is_held, np.cumsum(list(map(len, self.members)))[:-1])
        pairs = list(zip(self.members, masks, strict=True))
        rest, held = [m[~mask] for m, mask in pairs], [m[mask] for m, mask in pairs]
        return replace(self, members=rest), replace(self, members=held)

    def with_targets(self, change: Callable[[Group], Sequence[Array]]) -> "Examples":
        return replace(self, groups=[g._replace(targets=change(g)) for g in self.groups])

    def digest(self) -> str:
        digest = blake3()
        for group, numbers in zip(self.groups, self.members, strict=True):
            for array in (*group.inputs, *group.targets, numbers.astype(np.int64)):
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


class _Column:
    """An array that grows in a temporary file."""

    def __init__(self, file: IO[bytes], first: Array) -> None:
        self._file, self._dtype, self._shape, self.count = file, first.dtype, first.shape[1:], 0

    def append(self, rows: Array) -> None:
        if rows[0].size != np.prod(self._shape):
            raise InputError(
                f"its target has the shape {format_shape(rows.shape[1:])}, "
                f"but earlier ones have {format_shape(self._shape)}"
            )
        self._file.write(rows.tobytes())
        self.count += len(rows)

    def finished(self) -> Array:
        self._file.flush()
        return np.asarray(np.memmap(self._file, self._dtype, "r", shape=(self.count, *self._shape)))


def read_examples(network: Network, data: object, targets: object = None) -> Examples:
    """`targets` holds a stack for each output. Without it, the data's own labels serve."""
    request = copy.copy(data) if isinstance(data, Data) else Data(data)
    if targets is None and is_pair(request.source, len(network.inputs)):
        request.source, targets = request.source  # type: ignore[misc]
    if is_pair([request.source, targets], len(network.inputs)) and len(network.inputs) > 1:
        request.source = dict(zip((t.name for t in network.inputs), request.source, strict=True))  # type: ignore[call-overload]
    if targets is None:
        request.source = labelled_items(request.source, [t.name for t in network.inputs])
    stacks = None if targets is None else given_stacks(targets, len(network.outputs))
    if stacks is None and len(network.outputs) > 1:
        raise InputError(
            f"the model has {len(network.outputs)} outputs",
            remedy="give targets for each, with --targets or targets=",
        )
    columns: dict[Shapes, list[_Column]] = {}
    count = 0
    try:
        with ExitStack() as files:
            for sample, shapes, inputs in _rows(network, request):
                first, count = count, count + len(inputs[0])
                if stacks and count > len(stacks[0]):
                    continue
                with located(sample.name):
                    wanted = (
                        [s[first:count] for s in stacks]
                        if stacks
                        else [_own(sample, count - first)]
                    )
                    arrays = [*inputs, *(np.asarray(t, np.float32) for t in wanted)]
                    if shapes not in columns:
                        _expect_room(columns)
                        opened = (files.enter_context(tempfile.TemporaryFile()) for _ in arrays)
                        columns[shapes] = list(map(_Column, opened, arrays))
                    for column, array in zip(columns[shapes], arrays, strict=True):
                        column.append(array)
            finished = {shapes: [c.finished() for c in own] for shapes, own in columns.items()}
    except OSError as error:
        raise FileError(
            f"cannot keep the samples in a temporary file: {error.strerror}",
            remedy="set TMPDIR to a folder with more room",
        ) from error
    if stacks and (count > len(stacks[0]) or (count < len(stacks[0]) and not request.limit)):
        raise InputError(f"there are {len(stacks[0])} targets for {count} samples")
    split = len(network.inputs)
    groups = [Group(shapes, arrays[:split], arrays[split:]) for shapes, arrays in finished.items()]
    return Examples(groups, [np.arange(len(group.inputs[0])) for group in groups])


def _expect_room(columns: dict[Shapes, list[_Column]]) -> None:
    if len(columns) == MAX_SHAPES:
        raise InputError(
            f"the samples come in more than {MAX_SHAPES} shapes", remedy="pad them to a few lengths"
        )


def _own(sample: Sample, rows: int) -> Array:
    target = sample.target
    if target is None:
        raise InputError(
            "it has no target", remedy="store targets as `y`, or give --targets or targets="
        )
    if target.dtype.kind not in "biuf":
        raise InputError(f"its target is {target.dtype}, and not numbers")
    if rows > 1 and target.shape[:1] != (rows,):
        raise InputError(
            f"its targets have the shape {format_shape(target.shape)}, for {rows} samples"
        )
    return target if target.shape[:1] == (rows,) else target[np.newaxis]


def _rows(network: Network, request: Data) -> Iterator[tuple[Sample, Shapes, Sequence[Array]]]:
    """With each item, the shapes of its run and its inputs, whose first axis counts samples."""
    declared = tuple(example_shape(tensor.shape) for tensor in network.inputs)
    ports = list(map(Port.of, network.inputs))
    if any(port.dtype.numpy.kind == "O" for port in ports):
        raise InputError("a model that takes strings cannot be trained")
    fixed = declared[0][0] if ports[0].shape[:1] == declared[0][:1] != () else 1
    is_cut = fixed > 1 and network.rows(declared) > 0
    if is_cut:
        ports = [port._replace(shape=(1, *port.shape[1:])) for port in ports]
    for sample in open_data(request, ports):
        shapes = tuple(array.shape for array in sample.arrays)
        if is_cut or network.rows(shapes):
            yield sample, tuple((fixed, *shape[1:]) for shape in shapes), sample.arrays
        else:
            yield sample, shapes, [array[np.newaxis] for array in sample.arrays]
