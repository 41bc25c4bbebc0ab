"""Bounds each scalar integer by interval analysis, which decides where C needs a cast."""

from itertools import product
from typing import TypeAlias

from roundel.lang.syntax import Operation
from roundel.lang.types import I32, Kind, Type
from roundel.lang.values import Value

Range: TypeAlias = tuple[int, int]


def is_scalar_integer(type: Type) -> bool:
    return type.lanes == 1 and type.kind not in (Kind.FLOAT, Kind.POINTER)


def wrapped(type: Type, number: float) -> int:
    """Returns the number as an integer of the type holds it, after wraparound."""
    if type.kind is Kind.BOOL:
        return int(bool(number))
    least, greatest = type.limits
    return (int(number) - least) % (greatest - least + 1) + least


def _limits(type: Type) -> Range:
    return (0, 1) if type.kind is Kind.BOOL else type.limits


class Ranges:
    """The least and the greatest value of each scalar integer in a function, where known."""

    def __init__(self) -> None:
        self._known: dict[str, Range] = {}

    def of(self, value: Value) -> Range:
        if isinstance(value.literal, int | float):
            number = wrapped(value.type, value.literal)
            return number, number
        return self._known.get(value.name) or _limits(value.type)

    def fits(self, result: Value) -> bool:
        """Returns whether the operation that defines `result` is known not to overflow."""
        return result.name in self._known

    def only_value(self, result: Value) -> int | None:
        """Returns the result's value, if its range has only one."""
        least, greatest = self._known.get(result.name, (0, 1))
        return least if least == greatest else None

    def record(self, operation: Operation) -> None:
        """Records the range of an operation's result."""
        result = operation.result
        if result is None or not all(
            is_scalar_integer(v.type) for v in (result, *operation.arguments)
        ):
            return
        exact = _exact(operation.name, *map(self.of, operation.arguments))
        # An index may have as few as 32 bits.
        least, greatest = _limits(I32 if result.type.kind is Kind.INDEX else result.type)
        if exact and least <= exact[0] and exact[1] <= greatest:
            self._known[result.name] = exact

    def outcome(self, comparison: Operation) -> bool | None:
        """Returns a comparison's result if that is constant, since C compilers warn of those."""
        if len(comparison.arguments) != 2:
            return None
        left, right = comparison.arguments
        if left.literal is None and left.name == right.name:
            if left.type.is_float and comparison.name not in ("less", "greater"):
                return None
            low = high = 0
        elif is_scalar_integer(left.type):
            a, b = self.of(left), self.of(right)
            low, high = a[0] - b[1], a[1] - b[0]
        else:
            return None
        always, never = {
            "less": (high < 0, low >= 0),
            "less_or_equal": (high <= 0, low > 0),
            "greater": (low > 0, high <= 0),
            "greater_or_equal": (low >= 0, high < 0),
            "equal": (low == high == 0, low > 0 or high < 0),
            "not_equal": (low > 0 or high < 0, low == high == 0),
        }.get(comparison.name, (False, False))
        return always if always or never else None


def _exact(name: str, *operands: Range) -> Range | None:
    """Returns the range of a result, assuming that nothing overflows."""
    match name, operands:
        case "convert" | "reinterpret", (a,):
            return a
        case "select", (_, a, b):
            ends = [*a, *b]
        case "min" | "max", (a, b):
            ends = list(map(min if name == "min" else max, a, b))
        case "add", (a, b):
            ends = [a[0] + b[0], a[1] + b[1]]
        case "subtract", (a, b):
            ends = [a[0] - b[1], a[1] - b[0]]
        case "multiply", (a, b):
            ends = [x * y for x, y in product(a, b)]
        case "shift_left", (a, b) if a[0] >= 0 and b[0] >= 0 and b[1] < 64:
            ends = [a[0] << b[0], a[1] << b[1]]
        case "shift_right", (a, b):
            ends = [x >> min(max(bits, 0), 63) for x, bits in product(a, b)]
        case "divide", (a, b) if b[0] > 0:
            ends = [abs(x) // y * (-1 if x < 0 else 1) for x, y in product(a, b)]
        case "and", (a, b) if a[0] >= 0 or b[0] >= 0:
            ends = [0, min(high for low, high in (a, b) if low >= 0)]
        case _:
            return None
    return min(ends), max(ends)
