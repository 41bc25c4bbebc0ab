"""Finds each input's array among named ones, or in an item of a Python iterable."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from roundel.compiler.program import Port
from roundel.data.names import InputNames
from roundel.data.sample_splitting import SampleRecord, Stack
from roundel.errors import InputError, located
from roundel.formats.arrays import StoredArray
from roundel.ir import Array

_LABELS = ("y", "label", "labels")
_NAMES = "names"


class RecordSource(NamedTuple):
    """The records of one file, folder or iterable."""

    records: Callable[[], Iterable[SampleRecord]]
    #: The number of samples, if it is known in advance.
    length: int | None
    #: Whether an array that could be one large batch is taken as many samples.
    stacked: bool = False


def named_record(name: str, arrays: Mapping[Any, Any], inputs: InputNames) -> SampleRecord:
    with located(name):
        keys = _input_keys(list(arrays), inputs)
        others = {key: arrays[key] for key in (*_LABELS, _NAMES) if key in arrays.keys() - keys}
        labels = next((others[key] for key in _LABELS if key in others), None)
        return SampleRecord(
            name,
            [_as_stack(arrays[key]) for key in keys],
            None if labels is None else _as_stack(labels),
            _as_stack(others[_NAMES]) if _NAMES in others else None,
        )


def _input_keys(keys: list[Any], inputs: InputNames) -> list[Any]:
    ports = inputs.ports
    names = [port.name for port in ports]
    for wanted in (names, ["x"]):
        if len(set(wanted) & set(keys)) == len(ports):
            return list(wanted)
    if len(keys) == len(ports) == 1 and keys[0] not in (*_LABELS, _NAMES):
        return keys
    named = {inputs.named(key): key for key in keys}
    rest = [key for key in keys if key not in (*_LABELS, _NAMES) or inputs.named(key) is not None]
    if len(rest) != len(ports) and named.keys() >= set(range(len(ports))):
        rest = [key for key in rest if inputs.named(key) is not None]
    if len(rest) == len(ports):
        claimed = inputs.matches(rest)
        others = [port for number, port in enumerate(ports) if number not in claimed]
        unnamed = rest == [f"arr_{number}" for number in range(len(ports))]
        # In the wrong order, inputs that all differ in shape would be refused and not misread.
        if unnamed or len({port.shape for port in others}) == len(others):
            return [rest[position] for position in inputs.order(rest)]
    wanted_names = ", ".join(map(repr, names))
    if len(ports) == 1 and names != ["x"]:
        wanted_names += " or 'x'"
    found = f"the arrays {', '.join(map(repr, keys)):.200}" if keys else "no arrays"
    if keys == [""]:
        found = f"one array, but the model takes {len(ports)} inputs"
    raise InputError(f"it has {found}", remedy=f"give arrays named {wanted_names}")


def item_record(name: str, item: object, inputs: InputNames) -> SampleRecord:
    """Converts a mapping, one array, or a list of one array per input and perhaps a label."""
    if isinstance(item, Mapping):
        return named_record(name, item, inputs)
    ports, fields = inputs.ports, getattr(item, "_fields", ())
    if isinstance(item, tuple) and len(fields) >= len(ports) > 1:
        order = inputs.order(fields[: len(ports)])
        item = [*(item[position] for position in order), *item[len(ports) :]]
    with located(name):
        if not isinstance(item, list | tuple):
            return SampleRecord(name, [_as_array(item)])
        arrays = list(map(_as_array, item))
        if len(arrays) == len(ports) + 1 and _is_label(arrays[-1], arrays[0], ports):
            return SampleRecord(name, arrays[:-1], arrays[-1])
        is_nested_list = all(isinstance(part, list) or np.isscalar(part) for part in item)
        if len(ports) == 1 < len(item) and is_nested_list:
            return SampleRecord(name, [_as_array(item)])
        return SampleRecord(name, arrays)


def _is_label(last: Array, first: Array, ports: Sequence[Port]) -> bool:
    """Whether `last` is a class index, or one for each row of a batch, as data loaders give."""
    batched = first.ndim >= len(ports[0].shape) and last.shape[:1] == first.shape[:1]
    is_element = len(ports) == 1 and not first.ndim and first.dtype.kind in "iuf"
    fits = last.size == 1 or (batched and last.ndim == 1)
    return last.dtype.kind in "iu" and fits and not is_element


def stack_record(name: str, stack: object) -> SampleRecord:
    with located(name):
        return SampleRecord(name, [_as_stack(stack)])


def _as_stack(value: Any) -> Stack:
    """Returns an array, except that a lazy one, such as h5py's or Zarr's, is left unread."""
    dtype = getattr(value, "dtype", None)
    is_lazy = isinstance(dtype, np.dtype) and dtype.kind in "biufc" and np.ndim(value) > 0
    stack: Stack = value if is_lazy or isinstance(value, StoredArray) else _as_array(value)
    return stack


def _as_array(value: object) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"a {type(value).__name__} cannot be made an array: {error}") from error
    if array.dtype == object and not all(isinstance(text, str | bytes) for text in array.flat):
        raise InputError(f"expected an array, but got {value!r:.60}")
    return array
