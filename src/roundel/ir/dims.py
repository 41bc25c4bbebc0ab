"""Defines symbolic dimensions: integer expressions in `+ - * // min max`.

A dimension is a polynomial in canonical form, so equal ones compare equal. A floor division,
minimum or maximum that does not simplify becomes a *derived* symbol, which carries its definition.
Kernels therefore only ever see polynomials, and get a derived symbol's value as an argument.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from math import gcd, inf, isinf, prod
from typing import Literal, NamedTuple, TypeAlias, overload

Operation: TypeAlias = Literal["//", "min", "max"]
_OPERATIONS: dict[Operation, Callable[[int, int], int]] = {
    "//": lambda dividend, divisor: dividend // max(divisor, 1),
    "min": min,
    "max": max,
}
#: Names of nested expressions could otherwise double in length at each level.
_LONGEST_NAME = 60
#: How many derived symbols a proof may look into, one after another.
_PROOF_DEPTH = 4


class Definition(NamedTuple):
    operation: Operation
    left: Dim
    right: Dim


@dataclass(frozen=True, order=True, slots=True)
class Symbol:
    """An integer that is known only at run time. Symbols of one name and hint are equal."""

    name: str
    #: A typical value, which steers choices that affect only speed, and is what a file shows.
    hint: int = 1
    #: Bounds that always hold. A size is never negative, but a value read from a tensor may be.
    low: float = 0
    high: float = field(default=inf, compare=False)
    #: How a derived symbol follows from others.
    definition: Definition | None = field(default=None, compare=False, repr=False)
    #: Whether the hint is only the compiler's guess, which neither a file nor an input has shown.
    is_guessed: bool = field(default=False, compare=False, repr=False)

    @property
    def dim(self) -> Polynomial:
        return Polynomial((((self,), 1),))


Term: TypeAlias = tuple[tuple[Symbol, ...], int]


@dataclass(frozen=True, repr=False)
class Polynomial:
    """A sum of terms in canonical order, at least one of which has a symbol."""

    terms: tuple[Term, ...]

    def __add__(self, other: Dim) -> Dim:
        return from_terms([*self.terms, *terms_of(other)]) if other else self

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            if other == 1:
                return self
            return (
                Polynomial(tuple((s, factor * other) for s, factor in self.terms)) if other else 0
            )
        return from_terms(
            (mine + theirs, a * b) for mine, a in self.terms for theirs, b in terms_of(other)
        )

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - floor_div(self, other) * other

    def __rmod__(self, other: int) -> Dim:
        return other - floor_div(other, self) * self

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        def format_term(symbols: tuple[Symbol, ...], factor: int) -> str:
            names = [symbol.name for symbol in symbols]
            if not names or abs(factor) != 1:
                names.append(str(abs(factor)))
            return ("-" if factor < 0 else "+") + "*".join(names)

        return "".join(format_term(*term) for term in reversed(self.terms)).removeprefix("+")

    __repr__ = __str__


Dim: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Dim, ...]

#: Symbols that guards have shown to equal simpler expressions. `ir.guards.ShapeEnv` sets this.
replacements: ContextVar[Mapping[Symbol, Dim] | None] = ContextVar("replacements", default=None)


def terms_of(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Polynomial) else (((), dim),)


def from_terms(terms: Iterable[Term]) -> Dim:
    totals: dict[tuple[Symbol, ...], int] = {}
    for symbols, factor in terms:
        key = tuple(sorted(symbols)) if len(symbols) > 1 else symbols
        totals[key] = totals.get(key, 0) + factor
    kept = tuple(sorted(term for term in totals.items() if term[1]))
    return Polynomial(kept) if kept and kept[-1][0] else int(totals.get((), 0))


def as_symbol(dim: Dim) -> Symbol | None:
    """Returns the symbol if the dimension is just that."""
    (symbols, factor), *others = terms_of(dim)
    return symbols[0] if len(symbols) == factor == 1 and not others else None


def replaced(symbol: Symbol) -> Dim:
    """Returns what the symbol is known to equal, or else the symbol itself."""
    return (replacements.get() or {}).get(symbol, symbol.dim)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def divide_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    """Returns the quotient, or None unless the division is exact for every value of the symbols."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor

    def leading(dim: Dim) -> Term:
        return max(terms_of(dim), key=lambda term: (len(term[0]), term[0]))

    removed, by = leading(divisor)
    quotient: Dim = 0
    while dividend != 0:
        symbols, factor = leading(dividend)
        if factor % by or Counter(removed) - Counter(symbols):
            return None
        term = from_terms([(tuple((Counter(symbols) - Counter(removed)).elements()), factor // by)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def floor_div(dividend: Dim, divisor: Dim) -> Dim:
    """Divides and rounds down. Where a symbolic divisor is below 1, the result is arbitrary."""
    if not isinstance(divisor, int):
        exact = divide_exactly(dividend, divisor)
        return _derive("//", dividend, divisor) if exact is None else exact
    if isinstance(dividend, int):
        return dividend // divisor
    if divisor < 0:
        return floor_div(-dividend, -divisor)
    # Symbols keep their signs, and the constant that stays inside is from 0 to below the divisor.
    whole = from_terms(
        (symbols, -(-factor // divisor) if symbols and factor < 0 else factor // divisor)
        for symbols, factor in dividend.terms
    )
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    if rest.terms[-1][1] < 0:
        return whole - floor_div(divisor - 1 - rest, divisor)
    common = gcd(divisor, *(factor for symbols, factor in rest.terms if symbols))
    rest = from_terms((symbols, factor // common) for symbols, factor in rest.terms)
    divisor //= common
    for symbols, factor in terms_of(rest):
        inner = symbols[0].definition if len(symbols) == factor == 1 else None
        if inner and inner.operation == "//" and isinstance(inner.right, int):
            # (x // a + y) // b is (x + a * y) // (a * b), so chains of strides stay flat.
            flat = inner.left + (rest - symbols[0].dim) * inner.right
            return whole + floor_div(flat, inner.right * divisor)
    return whole + _derive("//", rest, divisor)


@overload
def ceil_div(dividend: int, divisor: int) -> int: ...
@overload
def ceil_div(dividend: Dim, divisor: Dim) -> Dim: ...
def ceil_div(dividend: Dim, divisor: Dim) -> Dim:
    return -(-dividend // divisor)


@overload
def minimum(a: int, b: int) -> int: ...
@overload
def minimum(a: Dim, b: Dim) -> Dim: ...
def minimum(a: Dim, b: Dim) -> Dim:
    if always_at_most(a, b):
        return a
    return b if always_at_most(b, a) else _derive("min", *sorted((a, b), key=terms_of))


@overload
def maximum(a: int, b: int) -> int: ...
@overload
def maximum(a: Dim, b: Dim) -> Dim: ...
def maximum(a: Dim, b: Dim) -> Dim:
    if always_at_most(a, b):
        return b
    return a if always_at_most(b, a) else _derive("max", *sorted((a, b), key=terms_of))


def is_negative(dim: Dim) -> Dim:
    """Returns an expression that is 1 where the dimension is below zero, and 0 elsewhere."""
    return minimum(maximum(-dim, 0), 1)


def _derive(operation: Operation, left: Dim, right: Dim) -> Dim:
    symbol = derived_symbol(operation, left, right)
    return int(symbol.low) if symbol.low == symbol.high else replaced(symbol)


def derived_symbol(operation: Operation, left: Dim, right: Dim) -> Symbol:
    """Returns the symbol for an operation, without simplifying it."""
    (a_low, a_high), (b_low, b_high) = bounds(left), bounds(right)
    if operation == "//":
        a, b = (f"{d}" if isinstance(d, int) or as_symbol(d) else f"({d})" for d in (left, right))
        name = f"({a}//{b})"
        low, high = min(a_low, 0), max(a_high, 0)
        if isinstance(right, int):
            low, high = (end if isinf(end) else end // right for end in (a_low, a_high))
    else:
        name, pick = f"{operation}({left},{right})", min if operation == "min" else max
        low, high = pick(a_low, b_low), pick(a_high, b_high)
    if len(name) > _LONGEST_NAME:
        name = f"dim_{blake2b(name.encode(), digest_size=8).hexdigest()}"
    hint = _OPERATIONS[operation](evaluate(left, {}), evaluate(right, {}))
    return Symbol(name, hint, low, high, Definition(operation, left, right))


def bounds(dim: Dim) -> tuple[float, float]:
    """Returns a lower and an upper bound, by interval arithmetic."""
    low: float = 0
    high: float = 0
    for symbols, factor in terms_of(dim):
        ends: list[float] = [factor]
        for symbol in symbols:
            # Zero times an unbounded end is zero.
            corners = [a * b if a and b else 0 for a in ends for b in (symbol.low, symbol.high)]
            ends = [min(corners), max(corners)]
        low, high = low + ends[0], high + ends[-1]
    return low, high


def always_at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b can be proved for every value of the symbols."""
    difference = b - a
    return difference >= 0 if isinstance(difference, int) else _proves(difference, _PROOF_DEPTH)


@lru_cache(4096)
def _proves(dim: Dim, depth: int) -> bool:
    """Tries to prove dim >= 0, by its bounds or by cases of one derived symbol's definition."""
    low, high = bounds(dim)
    if low >= 0 or high < 0 or depth == 0 or evaluate(dim, {}) < 0:
        return low >= 0
    for symbols, factor in reversed(terms_of(dim)):
        if len(symbols) != 1 or symbols[0].definition is None:
            continue
        operation, left, right = symbols[0].definition
        rest = dim - symbols[0].dim * factor
        if operation != "//":
            cases = (_proves(rest + operand * factor, depth - 1) for operand in (left, right))
            if any(cases) if (operation == "max") == (factor > 0) else all(cases):
                return True
        elif isinstance(right, int):
            least = left - (right - 1) if factor > 0 else left
            # The dimension is a whole number, so being above -1 is enough.
            if _proves(rest * right + least * factor + (right - 1), depth - 1):
                return True
    return False


def symbols_in(dims: Iterable[Dim]) -> set[Symbol]:
    """Returns the symbols that the polynomials name, derived ones included."""
    return {symbol for dim in dims for symbols, _ in terms_of(dim) for symbol in symbols}


def in_dependency_order(dims: Iterable[Dim]) -> list[Symbol]:
    """Returns every symbol that the dimensions depend on, each after those of its definition."""
    found: dict[Symbol, None] = {}
    pending = sorted(symbols_in(dims), reverse=True)
    while pending:
        symbol = pending[-1]
        operands = symbol.definition[1:] if symbol.definition and symbol not in found else ()
        if missing := symbols_in(operands).difference(found):
            pending += sorted(missing, reverse=True)
        else:
            found[pending.pop()] = None
    return list(found)


def free_symbols(dims: Iterable[Dim]) -> set[Symbol]:
    """Returns the symbols without a definition that the dimensions depend on."""
    return set().union(*map(_free_symbols_of, symbols_in(dims)))


@lru_cache(4096)
def _free_symbols_of(symbol: Symbol) -> frozenset[Symbol]:
    return frozenset(free_symbols(symbol.definition[1:]) if symbol.definition else [symbol])


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """Puts expressions in the place of symbols, inside definitions too, and simplifies."""
    build: dict[Operation, Callable[[Dim, Dim], Dim]]
    build = {"//": floor_div, "min": minimum, "max": maximum}
    known: dict[Symbol, Dim] = {}

    def rebuilt(dim: Dim) -> Dim:
        return sum(
            product(known[symbol] for symbol in symbols) * factor
            for symbols, factor in terms_of(dim)
        )

    for symbol in in_dependency_order([dim]):
        if symbol in values or symbol.definition is None:
            known[symbol] = values.get(symbol, symbol.dim)
        else:
            operation, left, right = symbol.definition
            known[symbol] = build[operation](rebuilt(left), rebuilt(right))
    return rebuilt(dim)


def evaluate(dim: Dim, values: Mapping[Symbol, int]) -> int:
    """Substitutes the values into `dim`. A free symbol without a value takes its hint."""
    if isinstance(dim, int):
        return dim
    known: dict[Symbol, int] = {}

    def value_of(dim: Dim) -> int:
        return sum(
            factor * prod(known.get(symbol, symbol.hint) for symbol in symbols)
            for symbols, factor in terms_of(dim)
        )

    for symbol in in_dependency_order([dim]) if values else ():
        if symbol in values or symbol.definition is None:
            known[symbol] = values.get(symbol, symbol.hint)
        else:
            operation, left, right = symbol.definition
            known[symbol] = _OPERATIONS[operation](value_of(left), value_of(right))
    return value_of(dim)


def size_hint(dim: Dim) -> int:
    """Returns a typical value of a size. Hints may break a guard, so this is kept from below 0."""
    return dim if isinstance(dim, int) else max(evaluate(dim, {}), 0)


def shape_hint(shape: Shape) -> tuple[int, ...]:
    return tuple(map(size_hint, shape))


def is_static(shape: Iterable[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in shape)


def surely_differ(a: Dim, b: Dim) -> bool:
    """Whether two static sizes differ. An operator's checks use `guards.must_equal` instead."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def format_shape(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"
