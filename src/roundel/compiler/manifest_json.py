"""Writes a program's manifest as JSON, and reads it back."""

import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from roundel.compiler.program import Manifest, Port, StateBuffer, StepInfo, Temporary
from roundel.ir import DType, Polynomial, Symbol
from roundel.ir.dims import Definition, in_dependency_order
from roundel.ir.guards import Guard

_RECORDS = Definition, DType, Guard, Manifest, Port, StateBuffer, StepInfo, Temporary
_DECODERS: dict[str, Callable[..., object]] = {
    **{kind.__name__: kind for kind in _RECORDS},
    "Polynomial": lambda *terms: Polynomial(terms),
    "tuple": lambda *items: items,
}


def to_json(item: object) -> str:
    """Encodes a manifest or its parts, alone or in tuples.

    The symbols come first, each after those in its definition, and are then cited by number.
    """
    numbers: dict[Symbol, int] = {}
    symbols: list[object] = []

    def encode_fields(part: Any) -> object:
        return {type(part).__name__: [encode(getattr(part, f.name)) for f in fields(part)]}

    def encode(part: Any) -> object:
        if isinstance(part, DType):
            return {"DType": [part.value]}
        if isinstance(part, Symbol):
            for symbol in () if part in numbers else in_dependency_order([part.dim]):
                if symbol not in numbers:
                    symbols.append(encode_fields(symbol))
                    numbers[symbol] = len(numbers)
            return {"Cited": [numbers[part]]}
        if isinstance(part, tuple | Polynomial):
            items = part.terms if isinstance(part, Polynomial) else part
            return {type(part).__name__: [encode(element) for element in items]}
        return encode_fields(part) if isinstance(part, Manifest) else part

    encoded = encode(item)
    return json.dumps([symbols, encoded], separators=(",", ":"))


def from_json(text: bytes) -> Any:
    symbols: list[Symbol] = []

    def decode(tagged: dict[str, list[Any]]) -> object:
        ((kind, items),) = tagged.items()
        if kind == "Symbol":
            symbols.append(Symbol(*items))
            return symbols[-1]
        return symbols[items[0]] if kind == "Cited" else _DECODERS[kind](*items)

    return json.loads(text, object_hook=decode)[1]
