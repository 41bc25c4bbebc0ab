"""Writes a program's manifest as JSON, and reads it back."""

import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from roundel.compiler.program import Manifest, Port, StateBuffer, StepInfo, Temporary
from roundel.ir import DType, Polynomial, Symbol
from roundel.ir.dims import Definition
from roundel.ir.guards import Guard

_RECORDS = Definition, DType, Guard, Manifest, Port, StateBuffer, StepInfo, Temporary
_DECODERS: dict[str, Callable[..., object]] = {
    **{kind.__name__: kind for kind in _RECORDS},
    "Polynomial": lambda *terms: Polynomial(terms),
    "tuple": lambda *items: items,
}


def to_json(item: object) -> str:
    """Encodes a manifest or its parts, alone or in tuples.

    A symbol is written once, and later by its number, since definitions nest.
    """
    numbers: dict[Symbol, int] = {}

    def encode(part: Any) -> object:
        if isinstance(part, DType):
            return {"DType": [part.value]}
        if isinstance(part, Symbol) and part in numbers:
            return {"Again": [numbers[part]]}
        if isinstance(part, Symbol | Manifest):
            items = [getattr(part, field.name) for field in fields(part)]
        elif isinstance(part, tuple | Polynomial):
            items = list(part.terms if isinstance(part, Polynomial) else part)
        else:
            return part
        encoded = {type(part).__name__: [encode(element) for element in items]}
        if isinstance(part, Symbol):
            numbers[part] = len(numbers)
        return encoded

    return json.dumps(encode(item), separators=(",", ":"))


def from_json(text: bytes) -> Any:
    symbols: list[Symbol] = []

    def decode(tagged: dict[str, list[Any]]) -> object:
        ((kind, items),) = tagged.items()
        if kind == "Symbol":
            symbols.append(Symbol(*items))
            return symbols[-1]
        return symbols[items[0]] if kind == "Again" else _DECODERS[kind](*items)

    return json.loads(text, object_hook=decode)
