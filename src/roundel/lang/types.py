"""Defines the types of the kernel language: scalars, SIMD vectors and pointers."""

from __future__ import annotations

from enum import Enum
from functools import cache
from typing import NamedTuple


class Kind(Enum):
    #: Integer arithmetic wraps.
    INT = "i"
    UINT = "u"
    FLOAT = "f"
    BFLOAT = "bf"
    #: The result of a comparison. `bits` is the width of what was compared.
    BOOL = "b"
    #: A signed integer as wide as an address, which must not overflow.
    INDEX = "index"
    POINTER = "pointer"

    # Types are hashed for every operation, and Enum's own hash is written in Python.
    __hash__ = object.__hash__


class Type(NamedTuple):
    """A scalar if it has one lane. Otherwise a vector, whose lanes are a power of two."""

    kind: Kind
    bits: int
    lanes: int = 1
    pointee: Type | None = None

    def of(self, lanes: int) -> Type:
        """Returns the type with this element and the given number of lanes."""
        return self if lanes == self.lanes else _with_lanes(self, lanes)

    @property
    def scalar(self) -> Type:
        return self.of(1)

    @property
    def pointer(self) -> Type:
        return Type(Kind.POINTER, 64, 1, self)

    @property
    def bytes(self) -> int:
        return self.bits // 8 * self.lanes

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def is_signed(self) -> bool:
        return self.kind in (Kind.INT, Kind.INDEX)

    @property
    def limits(self) -> tuple[int, int]:
        """The minimum and maximum value of an integer lane."""
        least = -(1 << (self.bits - 1)) if self.is_signed else 0
        return least, least + (1 << self.bits) - 1


@cache
def _with_lanes(type: Type, lanes: int) -> Type:
    assert lanes > 0 and lanes & (lanes - 1) == 0, lanes
    return type._replace(lanes=lanes)


I8, I16, I32, I64 = (Type(Kind.INT, bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type(Kind.UINT, bits) for bits in (8, 16, 32, 64))
F32, F64 = Type(Kind.FLOAT, 32), Type(Kind.FLOAT, 64)
#: Only for passing to an instruction, and only LLVM is printed for it.
BF16 = Type(Kind.BFLOAT, 16)
#: Only for a target with the `float16` option, and only LLVM is printed for it.
F16 = Type(Kind.FLOAT, 16)
BOOL = Type(Kind.BOOL, 32)
INDEX = Type(Kind.INDEX, 64)


def lanes_for(count: int) -> int:
    """Returns the fewest lanes that hold `count` elements."""
    return 1 << (count - 1).bit_length()
