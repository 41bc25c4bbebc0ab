"""Mutates one field of a model at a time (structure-aware fuzzing), so the file still parses."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from random import Random
from typing import Any

import flatbuffers
import numpy as np
from circle_schema import circle

from fuzz.readers.generic_mutators import (
    INTEGERS,
    NAMES,
    REALS,
    WIDE_INTEGERS,
    a_few,
    mutate_bytes,
    mutate_json,
    mutate_text,
    rearrange,
)
from roundel.formats.recipe.grammar import parse_recipe, print_recipe

#: What the libraries raise for a value that its field cannot hold.
_UNFIT = (TypeError, ValueError, OverflowError, AttributeError)


def mutate_flatbuffer(content: bytes, rng: Random) -> bytes:
    model = circle.Model.ModelT.InitFromPackedBuf(content, 0)
    for _ in a_few(rng):
        table = _one_of_a_kind(list(_tables(model)), rng)
        fields = vars(table)
        # Most fields are left at their defaults, and the others matter more.
        used = [name for name, value in fields.items() if value is not None]
        if names := rng.choice([used, used, list(fields)]):
            name = rng.choice(names)
            setattr(table, name, _other_value(fields[name], rng))
    with suppress(*_UNFIT):
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), content[4:8])
        return bytes(builder.Output())
    return mutate_bytes(content, rng)


def _one_of_a_kind(items: list[Any], rng: Random) -> Any:
    """Picks an item. Half of the time each type is equally likely, however rare."""
    if rng.random() < 0.5:
        return rng.choice(items)
    kind = rng.choice(list(dict.fromkeys(map(type, items))))
    return rng.choice([item for item in items if type(item) is kind])


def _tables(item: Any) -> Iterator[Any]:
    if isinstance(item, list):
        for entry in item:
            yield from _tables(entry)
    elif hasattr(item, "Pack"):
        yield item
        yield from _tables(list(vars(item).values()))


def _other_number(number: Any, rng: Random) -> Any:
    if isinstance(number, bool):
        return not number
    if isinstance(number, float):
        return rng.choice(REALS)
    return rng.choice([number + 1, number - 1, rng.randrange(20), rng.choice(INTEGERS)])


def _other_value(value: Any, rng: Random) -> Any:
    if value is None:
        return rng.choice([[rng.choice(INTEGERS)], [1, 1], []])
    if isinstance(value, int | float):
        return _other_number(value, rng)
    if isinstance(value, bytes):
        return rng.choice(NAMES).encode(errors="surrogatepass")
    if isinstance(value, np.ndarray) and rng.random() < 0.9:
        return _other_vector(value, rng)
    if isinstance(value, list) and rng.random() < 0.9:
        rearrange(value, rng)
        return list(map(copy, value))
    return None


def _other_vector(vector: Any, rng: Random) -> Any:
    if vector.dtype == np.uint8 and vector[:2].tobytes() == b'{"':
        with suppress(ValueError):
            return np.frombuffer(mutate_json(vector.tobytes(), rng), np.uint8)
    # A constant's bytes are mostly axes, dimensions and indices.
    is_int32 = vector.dtype == np.uint8 and vector.size % 4 == 0 and rng.random() < 0.8
    entries = vector.view(np.int32) if is_int32 else vector
    numbers = entries.tolist()
    if numbers and rng.random() < 0.75:
        place = rng.randrange(len(numbers))
        numbers[place] = _other_number(numbers[place], rng)
    else:
        rearrange(numbers, rng)
    with np.errstate(all="ignore"):
        return np.array(numbers).astype(entries.dtype).view(vector.dtype)


def mutate_onnx(content: bytes, rng: Random) -> bytes:
    import onnx

    model = onnx.ModelProto.FromString(content)
    _change_fields(model, rng)
    return bytes(model.SerializeToString())


def mutate_recipe(content: bytes, rng: Random) -> bytes:
    if rng.random() < 0.25:
        return mutate_text(content, rng)
    recipe = parse_recipe(content)
    _change_fields(recipe, rng)
    return print_recipe(recipe, compact=True)


def _change_fields(root: Any, rng: Random) -> None:
    for _ in a_few(rng):
        messages = [message for message in _messages(root) if message.DESCRIPTOR.fields]
        message = _one_of_a_kind(messages, rng)
        used = [field for field, _ in message.ListFields() if field.name != "doc_string"]
        field = rng.choice(used if used and rng.random() < 0.85 else message.DESCRIPTOR.fields)
        peers = [getattr(m, field.name) for m in messages if type(m) is type(message)]
        with suppress(*_UNFIT):
            _change_field(message, field, peers, rng)


def _messages(message: Any) -> Iterator[Any]:
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if hasattr(value, "add") else [value]:
                yield from _messages(inner)


def _change_field(message: Any, field: Any, peers: list[Any], rng: Random) -> None:
    """Mutates a field. `peers` is what the same field holds elsewhere in the model."""
    value = getattr(message, field.name)
    is_repeated = hasattr(value, "extend")
    if is_repeated and not field.message_type and (not value or rng.random() < 0.7):
        place = rng.randrange(len(value) or 1)
        old = value[place] if value else rng.choice([0, 0.0, ""])
        value[place : place + 1] = [_other_scalar(old, [x for peer in peers for x in peer], rng)]
    elif is_repeated:
        rearrange(value, rng)
    elif field.enum_type:
        setattr(message, field.name, rng.choice(field.enum_type.values).number)
    elif field.message_type or rng.random() < 0.1:
        message.ClearField(field.name)
    elif field.name == "op_type":
        from roundel.formats.onnx.converters import CONVERTERS

        message.op_type = rng.choice(sorted(CONVERTERS))
    else:
        setattr(message, field.name, _other_scalar(value, peers, rng))


def _other_scalar(value: Any, peers: list[Any], rng: Random) -> Any:
    if isinstance(value, str):
        return rng.choice(
            peers if peers and rng.random() < 0.8 else [*NAMES, "-1", "9" * 30, "nan"]
        )
    if isinstance(value, bytes):
        if not value or len(value) % 8 or rng.random() < 0.3:
            return mutate_bytes(value, rng)
        numbers = np.frombuffer(value, np.int64).copy()
        numbers[rng.randrange(numbers.size)] = rng.choice(WIDE_INTEGERS)
        return numbers.tobytes()
    return rng.choice(WIDE_INTEGERS) if rng.random() < 0.15 else _other_number(value, rng)
