"""Finds each input's array among named ones, or in an item of a Python iterable."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from roundel.compiler.program import Port
from roundel.data.stacks import Record, Stack
from roundel.errors import InputError, located
from roundel.formats.arrays import StoredArray
from roundel.ir import Array, DType

_LABELS = ("y", "label", "labels")
_NAMES = "names"
# What TensorFlow's converter makes of the name of a function's argument.
_DECORATED = re.compile(r"(?:serving_default_)?(.*?)(?::0)?", re.DOTALL)


def named_record(name: str, arrays: Mapping[Any, Any], ports: Sequence[Port]) -> Record:
    with located(name):
        keys = _input_keys(list(arrays), ports)
        others = {key: arrays[key] for key in (*_LABELS, _NAMES) if key in arrays.keys() - keys}
        labels = next((others[key] for key in _LABELS if key in others), None)
        return Record(
            name,
            [_as_stack(arrays[key]) for key in keys],
            None if labels is None else _as_stack(labels),
            _as_stack(others[_NAMES]) if _NAMES in others else None,
        )


def _input_keys(keys: list[Any], ports: Sequence[Port]) -> list[Any]:
    names = [port.name for port in ports]
    plain = [_DECORATED.fullmatch(name).expand(r"\1") for name in names]  # type: ignore[union-attr]
    for wanted in (names, plain, ["x"]):
        if len(set(wanted) & set(keys)) == len(ports):
            return list(wanted)
    rest = [key for key in keys if key not in (*_LABELS, _NAMES)]
    unnamed = rest == [f"arr_{number}" for number in range(len(ports))]
    # In the wrong order, inputs that all differ in shape would be refused and not misread.
    distinct = len({port.shape for port in ports}) == len(ports)
    if unnamed or (distinct and len(rest) == len(ports)):
        return rest
    wanted_names = ", ".join(map(repr, names)) + " or 'x'" * (len(ports) == 1)
    found = f"the arrays {', '.join(map(repr, keys)):.200}" if keys else "no arrays"
    if keys == [""]:
        found = f"one array, but the model takes {len(ports)} inputs"
    raise InputError(f"it has {found}", remedy=f"give arrays named {wanted_names}")


def item_record(name: str, item: object, ports: Sequence[Port]) -> Record:
    """From a mapping, one array, or a list of an array for each input and perhaps then a label."""
    if isinstance(item, Mapping):
        return named_record(name, item, ports)
    with located(name):
        listed = isinstance(item, list | tuple) and (
            len(ports) > 1 or len(item) == 1 or any(np.ndim(_as_array(part)) for part in item[:1])
        )
        if not isinstance(item, list | tuple) or not listed:
            return Record(name, [_as_array(item)])
        arrays = list(map(_as_array, item))
        if len(arrays) == len(ports) + 1 and _is_label(arrays[-1], arrays[0], ports):
            return Record(name, arrays[:-1], arrays[-1])
        if len(ports) == 1 and all(isinstance(part, list) for part in item):
            return Record(name, [_as_array(item)])
        return Record(name, arrays)


def _is_label(last: Array, first: Array, ports: Sequence[Port]) -> bool:
    """A number, or one for each row of a batch, as a training loop's loader gives them."""
    batched = first.ndim >= len(ports[0].shape) and last.shape[:1] == first.shape[:1]
    is_text = ports[0].dtype is DType.STRING
    return last.dtype.kind in "iu" and (last.size == 1 or (batched and last.ndim == 1) or is_text)


def _as_stack(given: object) -> Stack:
    return given if isinstance(given, StoredArray) else _as_array(given)


def _as_array(given: object) -> Array:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"a {type(given).__name__} cannot be made an array: {error}") from error
    if array.dtype == object and not all(isinstance(text, str | bytes) for text in array.flat):
        raise InputError(f"expected an array, but got {given!r:.60}")
    return array
