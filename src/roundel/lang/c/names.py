"""Chooses identifiers that C and C++ allow, and that say what a value is."""

import re
from collections import Counter

from roundel.lang.syntax import Operation
from roundel.lang.types import Kind

KEYWORDS = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl
    complex concept const consteval constexpr constinit continue decltype default delete do double
    else enum errno explicit export extern false float for friend goto if inline int linux long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
    register requires restrict return short signed sizeof static struct switch template this throw
    true try typedef typeid typename typeof union unix unsigned using virtual void volatile while
    xor xor_eq""".split()  # noqa: SIM905
)

_RESULTS = {
    "add": "sum",
    "muladd": "sum",
    "subtract": "difference",
    "multiply": "product",
    "divide": "quotient",
    "remainder": "rest",
    "shift_left": "shifted",
    "shift_right": "shifted",
    "and": "masked",
    "or": "merged",
    "xor": "flipped",
    "select": "chosen",
    "min": "capped",
    "max": "floored",
    "splat": "spread",
    "shuffle": "lanes",
    "lane": "lane",
    "reinterpret": "bits",
    "table": "table",
    "call": "status",
}


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def stem_of(recorded: str) -> str:
    """Returns a value's name without the number that the builder gave it."""
    return recorded.rpartition("_")[0]


def stem_for(operation: Operation, first_operand: str) -> str:
    """Returns a name for an operation's result, given the stem of its first operand."""
    assert operation.result is not None
    buffer = first_operand.removesuffix("_at")
    if operation.name == "load":
        return f"{buffer}_value"
    if operation.result.type.pointee is not None and operation.name in ("advance", "reinterpret"):
        return f"{buffer}_at"
    if operation.name in ("convert", "read"):
        return first_operand
    if operation.result.type.kind is Kind.BOOL:
        return "holds"
    return _RESULTS.get(operation.name, "value")


class Namer:
    """Numbers the second and later uses of a stem. Only file scope has names that end in _N."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter(KEYWORDS)
        self._used: set[str] = set()

    def __call__(self, stem: str) -> str:
        while True:
            self._counts[stem] += 1
            name = stem + (str(self._counts[stem]) if self._counts[stem] > 1 else "")
            if name not in self._used:
                self._used.add(name)
                return name
