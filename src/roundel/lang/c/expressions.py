"""Prints operations as C expressions, with no more casts and parentheses than they need."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from roundel.lang.c import helium, microcontroller
from roundel.lang.c.prelude import Prelude
from roundel.lang.c.ranges import Ranges, is_scalar_integer, wrapped
from roundel.lang.syntax import Operation
from roundel.lang.types import F32, I32, Kind, Type
from roundel.lang.values import Value

_SYMBOLS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "remainder": "%",
    "shift_left": "<<",
    "shift_right": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_COMPARISONS = {
    "less": "<",
    "less_or_equal": "<=",
    "greater": ">",
    "greater_or_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_MAY_WRAP = {"add", "subtract", "multiply", "shift_left"}


class Precedence(IntEnum):
    """From the tightest. Operators that compilers want parentheses around all count as BITWISE."""

    ATOM = 0
    PREFIX = 1
    PRODUCT = 2
    SUM = 3
    COMPARISON = 4
    BITWISE = 5
    CONDITIONAL = 6


class Code(NamedTuple):
    """A C expression. A scalar narrower than an int may have any type that holds its value."""

    text: str
    precedence: Precedence = Precedence.ATOM
    #: The two sides of a binary operator, and its symbol.
    parts: tuple[Code, str, Code] | None = None

    def within(self, loosest: Precedence) -> str:
        """Returns the text, in parentheses if it binds more loosely than `loosest`."""
        return self.text if self.precedence <= loosest else f"({self.text})"

    def cast(self, type: str) -> Code:
        return Code(f"({type}){self.within(Precedence.PREFIX)}", Precedence.PREFIX)


def number(text: str | int) -> Code:
    return Code(str(text), Precedence.PREFIX if str(text).startswith("-") else Precedence.ATOM)


def called(name: str, *arguments: Code) -> Code:
    return Code(f"{name}({', '.join(argument.text for argument in arguments)})")


def binary(a: Code, symbol: str, b: Code) -> Code:
    if symbol == "+" and b.text.startswith("-") and b.text[1:].isdecimal():
        symbol, b = "-", Code(b.text[1:])
    if symbol == "-" and a.text == "0":
        return Code(f"-{b.within(Precedence.ATOM)}", Precedence.PREFIX)
    if symbol in ("*", "/", "%"):
        precedence, left, right = Precedence.PRODUCT, Precedence.PRODUCT, Precedence.PREFIX
    elif symbol in ("+", "-"):
        precedence, left, right = Precedence.SUM, Precedence.SUM, Precedence.PRODUCT
    elif symbol in _COMPARISONS.values():
        precedence, left, right = Precedence.COMPARISON, Precedence.SUM, Precedence.SUM
    elif symbol in ("&&", "||"):
        precedence, left, right = Precedence.BITWISE, Precedence.COMPARISON, Precedence.COMPARISON
    else:
        precedence, left, right = Precedence.BITWISE, Precedence.PREFIX, Precedence.PREFIX
    return Code(f"{a.within(left)} {symbol} {b.within(right)}", precedence, (a, symbol, b))


def advanced(pointer: Code, elements: Code) -> Code:
    """Adds to a pointer. Offsets are summed first, so that no intermediate leaves the buffer."""
    if elements.text == "0":
        return pointer
    base, distance = _split(pointer)
    distance = binary(distance, "+", elements) if distance else elements
    text = f"{base.within(Precedence.PREFIX)} + {distance.within(Precedence.PRODUCT)}"
    return Code(text, Precedence.SUM, (base, "[", distance))


def element(pointer: Code, offset: int) -> Code:
    base, distance = _split(advanced(pointer, number(offset)))
    return Code(f"{base.within(Precedence.ATOM)}[{distance.text if distance else 0}]")


def _split(pointer: Code) -> tuple[Code, Code | None]:
    return pointer.parts[::2] if pointer.parts else (pointer, None)


class ExpressionPrinter:
    def __init__(self, prelude: Prelude, ranges: Ranges) -> None:
        self._prelude, self._ranges = prelude, ranges

    def literal(self, value: Value, *, converted: bool = False) -> Code:
        """Formats a literal. A small integer needs no suffix where it is `converted` implicitly."""
        type, literal = value.type, value.literal
        assert literal is not None
        if not isinstance(literal, tuple) and type.lanes == 1:
            is_plain = converted and is_scalar_integer(type) and abs(wrapped(type, literal)) < 2**31
            return number(
                wrapped(type, literal) if is_plain else self._prelude.number(type, literal)
            )
        numbers = literal if isinstance(literal, tuple) else (literal,) * type.lanes
        lanes = [self._prelude.number(type, lane) for lane in numbers]
        return (
            vector_literal(self._prelude.type(type), lanes) if type.lanes > 1 else number(lanes[0])
        )

    def result(self, operation: Operation, codes: Sequence[Code], declared: str) -> Code:
        """Formats an operation, given its arguments as `codes` and its C type as `declared`."""
        assert operation.result is not None
        type, prelude = operation.result.type, self._prelude
        match operation.name, operation.arguments:
            case name, (a, _) if name in _COMPARISONS:
                if prelude.for_helium and a.type.is_float and a.lanes > 1:
                    return called(
                        helium.comparison(prelude, name, _COMPARISONS[name], a.type), *codes
                    )
                truth = binary(codes[0], _COMPARISONS[name], codes[1])
                return truth if type.lanes == 1 else truth.cast(declared)
            case name, _ if name in _SYMBOLS:
                return self._arithmetic(operation, operation.result, *codes)
            case "load", _:
                return element(codes[0], operation.detail.offset)
            case "read", _:
                return codes[0]
            case "advance", _:
                return advanced(*codes)
            case "convert", (value,):
                if prelude.for_helium and F32 in (type.scalar, value.type.scalar):
                    return self._guarded_conversion(codes[0], value.type, type)
                return self._conversion(codes[0], value.type, type)
            case "reinterpret" | "after_loads", (value,):
                types = value.type, type
                if (
                    type.pointee
                    or all(map(is_scalar_integer, types))
                    or 1 not in (type.lanes, value.lanes)
                ):
                    return codes[0].cast(declared)
                return called(prelude.bit_cast(*types), codes[0])
            case "select", (condition, *_):
                return self._selection(condition.type, type, *codes)
            case "min" | "max", _:
                return called(prelude.extreme(operation.name, type), *codes)
            case "splat", _:
                lane = f"-{codes[0].text}" if type.kind is Kind.BOOL else codes[0].text
                return vector_literal(declared, [lane] * type.lanes)
            case "shuffle", _:
                picks = (number(pick or 0) for pick in operation.detail)
                return called("__builtin_shufflevector", *codes, *picks)
            case "lane", _:
                lane = f"{codes[0].within(Precedence.ATOM)}[{operation.detail}]"
                return binary(Code(lane), "!=", number(0)) if type.kind is Kind.BOOL else Code(lane)
            case "math", _:
                function = prelude.library(f"{operation.detail}f")
                if type.lanes == 1:
                    return called(function, codes[0])
                lanes = [f"{function}({codes[0].text}[{lane}])" for lane in range(type.lanes)]
                return vector_literal(declared, lanes)
            case "muladd", (_, _, addend):
                # VFMA overwrites its addend, so for a constant one it would only be slower.
                if type == F32 and prelude.for_cortex_fpu and addend.literal is None:
                    return called(microcontroller.fused_scalar(prelude), *codes)
                if fused := prelude.fused(type):
                    return called(fused, *codes)
                return binary(codes[2], "+", binary(codes[0], "*", codes[1]))
            case "intrinsic", _:
                return self.intrinsic(operation, codes).cast(declared)
        raise AssertionError(operation.name)

    def intrinsic(self, operation: Operation, codes: Sequence[Code]) -> Code:
        if operation.detail.header:
            self._prelude.headers.add(operation.detail.header)
        if definition := operation.detail.definition:
            self._prelude.declarations[definition] = definition
        return Code(operation.detail.c.format(*(code.within(Precedence.ATOM) for code in codes)))

    def _arithmetic(self, operation: Operation, result: Value, a: Code, b: Code) -> Code:
        name, type, symbol = operation.name, result.type, _SYMBOLS[operation.name]
        declared = self._prelude.type(type)
        if type.kind is Kind.BOOL and type.lanes == 1:
            return binary(a, {"&": "&&", "|": "||", "^": "!="}[symbol], b)
        if type.kind not in (Kind.INT, Kind.UINT):
            return binary(a, symbol, b)
        if type.lanes > 1:
            if name not in _MAY_WRAP or not type.is_signed:
                return binary(a, symbol, b)
            unsigned = self._prelude.type(type._replace(kind=Kind.UINT))
            return binary(a.cast(unsigned), symbol, b.cast(unsigned)).cast(declared)
        if self._ranges.fits(result):
            return binary(a, symbol, b)
        if type.bits < 32:
            # The operands become ints, which only a shift or a product of uint16 can overflow.
            if name in ("multiply", "shift_left"):
                return binary(a.cast("uint32_t"), symbol, b.cast("uint32_t")).cast(declared)
            return binary(a, symbol, b).cast(declared)
        if name in _MAY_WRAP and type.is_signed:
            return called(self._prelude.wrapping(name, symbol, type.bits), a, b)
        return binary(a, symbol, b)

    def _conversion(self, code: Code, source: Type, wanted: Type) -> Code:
        declared = self._prelude.type(wanted)
        if wanted.lanes > 1:
            if source.kind is Kind.BOOL and wanted.kind is not Kind.BOOL:
                code = Code(f"-{code.within(Precedence.ATOM)}")
            return called("__builtin_convertvector", code, Code(declared))
        is_promoted = source.kind is Kind.BOOL or (is_scalar_integer(source) and source.bits < 32)
        if is_promoted and (wanted == I32 or wanted.kind is Kind.BOOL):
            return code._replace(parts=None)
        return code.cast(declared)

    def _guarded_conversion(self, code: Code, source: Type, wanted: Type) -> Code:
        """Converts with an optimization barrier on the float side: see `helium.barrier`."""
        if source.scalar == F32:
            opaque = called(helium.barrier(self._prelude, source), code)
            return self._conversion(opaque, source, wanted)
        return called(helium.barrier(self._prelude, wanted), self._conversion(code, source, wanted))

    def _selection(self, test: Type, type: Type, condition: Code, yes: Code, no: Code) -> Code:
        if test.lanes == 1:
            sides = (code.within(Precedence.COMPARISON) for code in (condition, yes, no))
            return Code("{} ? {} : {}".format(*sides), Precedence.CONDITIONAL)
        mask_type = Type(Kind.BOOL, type.bits, type.lanes)
        bits = self._prelude.type(mask_type)
        mask = condition if test == mask_type else self._conversion(condition, test, mask_type)
        inverse = Code(f"~{mask.within(Precedence.ATOM)}", Precedence.PREFIX)
        chosen = binary(binary(mask, "&", yes.cast(bits)), "|", binary(inverse, "&", no.cast(bits)))
        return chosen.cast(self._prelude.type(type))


def vector_literal(vector: str, lanes: Sequence[str]) -> Code:
    """Formats a vector literal, in parentheses since it may become the argument of a macro."""
    return Code(f"(({vector}){{{', '.join(lanes)}}})")
