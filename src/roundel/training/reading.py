"""Reads training samples and targets from any source into memory-mapped temporary files."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from roundel.compiler.program import Port
from roundel.data import Data, Description, Sample, for_model, open_data
from roundel.errors import InputError, located
from roundel.files import temporary_file_errors
from roundel.formats.arrays import read_arrays
from roundel.ir import Array
from roundel.ir.dims import format_shape, shape_hint
from roundel.training.examples import Examples, ShapeGroup
from roundel.training.network import Network, Shapes

#: Each distinct shape of input costs a compile.
MAX_SHAPES = 64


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

    def to_array(self) -> Array:
        self._file.flush()
        return np.asarray(np.memmap(self._file, self._dtype, "r", shape=(self.count, *self._shape)))


def read_examples(
    network: Network, data: object, targets: object = None, description: Description | None = None
) -> Examples:
    """Reads the data, with a stack of `targets` for each output or else with its own labels."""
    request = for_model(
        data, description or Description(network.model), "trained" if targets is None else "unused"
    )
    if targets is None and _is_pair(request.source, len(network.inputs)):
        request.source, targets = request.source  # type: ignore[misc]
    if _is_pair([request.source, targets], len(network.inputs)) and len(network.inputs) > 1:
        request.source = dict(zip((t.name for t in network.inputs), request.source, strict=True))  # type: ignore[call-overload]
    if targets is None:
        request.source = _labelled_items(request.source, [t.name for t in network.inputs])
    stacks = None if targets is None else _target_stacks(targets, len(network.outputs))
    if stacks is None and len(network.outputs) > 1:
        raise InputError(
            f"the model has {len(network.outputs)} outputs",
            remedy="give targets for each, with --targets or targets=",
        )
    columns: dict[Shapes, list[_Column]] = {}
    count = 0
    with temporary_file_errors("the samples"), ExitStack() as files:
        for sample, shapes, inputs in _rows(network, request):
            first, count = count, count + len(inputs[0])
            if stacks and count > len(stacks[0]):
                continue
            with located(sample.name):
                wanted = (
                    [s[first:count] for s in stacks]
                    if stacks
                    else [_target_of(sample, count - first)]
                )
                arrays = [*inputs, *(np.asarray(t, np.float32) for t in wanted)]
                if shapes not in columns:
                    _expect_room(columns)
                    opened = (files.enter_context(tempfile.TemporaryFile()) for _ in arrays)
                    columns[shapes] = list(map(_Column, opened, arrays))
                for column, array in zip(columns[shapes], arrays, strict=True):
                    column.append(array)
        arrays_by_shape = {shapes: [c.to_array() for c in own] for shapes, own in columns.items()}
    if stacks and (count > len(stacks[0]) or (count < len(stacks[0]) and not request.limit)):
        raise InputError(f"there are {len(stacks[0])} targets for {count} samples")
    split = len(network.inputs)
    groups = [
        ShapeGroup(shapes, arrays[:split], arrays[split:])
        for shapes, arrays in arrays_by_shape.items()
    ]
    return Examples(groups, [np.arange(len(group.inputs[0])) for group in groups])


def _expect_room(columns: dict[Shapes, list[_Column]]) -> None:
    if len(columns) == MAX_SHAPES:
        raise InputError(
            f"the samples come in more than {MAX_SHAPES} shapes", remedy="pad them to a few lengths"
        )


def _target_of(sample: Sample, rows: int) -> Array:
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
    """Yields each item with the shapes of its run and its inputs, whose first axis is samples."""
    declared = tuple(shape_hint(tensor.shape) for tensor in network.inputs)
    ports = list(map(Port.of, network.inputs))
    if any(port.dtype.numpy.kind == "O" for port in ports):
        raise InputError("a model that takes strings cannot be trained")
    fixed = declared[0][0] if ports[0].shape[:1] == declared[0][:1] != () else 1
    is_split = fixed > 1 and network.rows(declared) > 0
    if is_split:
        ports = [port._replace(shape=(1, *port.shape[1:])) for port in ports]
    for sample in open_data(request, ports):
        shapes = tuple(array.shape for array in sample.arrays)
        if is_split or network.rows(shapes):
            yield sample, tuple((fixed, *shape[1:]) for shape in shapes), sample.arrays
        else:
            yield sample, shapes, [array[np.newaxis] for array in sample.arrays]


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_pair(source: object, inputs: int) -> bool:
    """Whether it is (inputs, targets), each a stack or a list of stacks."""
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    x = source[0]
    if inputs == 1:
        return _is_array(x)
    return isinstance(x, tuple | list) and len(x) == inputs and all(map(_is_array, x))


def _labelled_items(source: object, names: Sequence[str]) -> object:
    """Turns an iterable's items that end in a target into mappings, with the target as `y`."""
    source = source() if callable(source) and not isinstance(source, Iterable) else source
    if not isinstance(source, Iterable) or isinstance(source, str | bytes | Mapping):
        return source
    is_paths = isinstance(source, list | tuple) and all(map(_is_path, source))
    if is_paths or _is_array(source):
        return source

    def items(value: Any) -> Iterator[object]:
        for item in value:
            has_target = isinstance(item, tuple | list) and len(item) == len(names) + 1
            yield dict(zip([*names, "y"], item, strict=True)) if has_target else item

    return items(source)


def _target_stacks(targets: object, outputs: int) -> list[Array]:
    """Returns the targets of each output, from arrays or their files."""
    is_list = isinstance(targets, list | tuple)
    listed: Sequence[Any] = targets if is_list else [targets]  # type: ignore[assignment]
    if outputs == 1 and len(listed) != 1 and not any(map(_is_path, listed)):
        listed = [targets]
    stacks: list[Array] = []
    for value in listed:
        if _is_path(value):
            stacks += read_arrays(value).values()
            continue
        try:
            stacks.append(np.asarray(value))
        except (ValueError, TypeError) as error:
            raise InputError(f"the targets cannot be made an array: {error}") from error
    if len(stacks) != outputs:
        raise InputError(f"there are {len(stacks)} arrays of targets for {outputs} outputs")
    if any(not stack.ndim or stack.dtype.kind not in "biuf" for stack in stacks):
        raise InputError("the targets must be numbers, with an entry for each sample")
    if len(counts := {len(stack) for stack in stacks}) > 1:
        raise InputError(f"the outputs have different numbers of targets: {sorted(counts)}")
    return stacks
