"""Defines symbolic dimensions: polynomials in canonical form, so equal ones compare equal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeAlias


class Symbol(NamedTuple):
    """A size known only at run time. `hint` is the value that the model file shows for it."""

    name: str
    hint: int = 1

    @property
    def dim(self) -> Polynomial:
        return Polynomial((((self,), 1),))


Term: TypeAlias = tuple[tuple[Symbol, ...], int]


@dataclass(frozen=True, repr=False)
class Polynomial:
    """A sum of terms in canonical order, at least one of which has a symbol."""

    terms: tuple[Term, ...]

    def __add__(self, other: Dim) -> Dim:
        return from_terms([*self.terms, *terms_of(other)])

    def __mul__(self, other: Dim) -> Dim:
        return from_terms(
            (mine + theirs, a * b) for mine, a in self.terms for theirs, b in terms_of(other)
        )

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        def format_term(symbols: tuple[Symbol, ...], factor: int) -> str:
            names = [symbol.name for symbol in symbols]
            return "*".join(names if names and factor == 1 else [*names, str(factor)])

        return "+".join(format_term(*term) for term in reversed(self.terms)).replace("+-", "-")

    __repr__ = __str__


Dim: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Dim, ...]


def terms_of(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Polynomial) else (((), dim),)


def from_terms(terms: Iterable[Term]) -> Dim:
    totals: Counter[tuple[Symbol, ...]] = Counter()
    for symbols, factor in terms:
        totals[tuple(sorted(symbols))] += factor
    kept = tuple(sorted(term for term in totals.items() if term[1]))
    return Polynomial(kept) if any(symbols for symbols, _ in kept) else totals[()]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def divide_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, or None unless the division is exact for every value of the symbols."""
    if divisor == dividend != 0:
        return 1
    if divisor == 0 or len(terms_of(divisor)) > 1:
        return None
    ((removed, by),) = terms_of(divisor)
    quotient = []
    for symbols, factor in terms_of(dividend):
        if factor % by or (factor and Counter(removed) - Counter(symbols)):
            return None
        quotient.append((tuple((Counter(symbols) - Counter(removed)).elements()), factor // by))
    return from_terms(quotient)


def symbols_in(dims: Iterable[Dim]) -> set[Symbol]:
    return {symbol for dim in dims for symbols, _ in terms_of(dim) for symbol in symbols}


def evaluate(dim: Dim, values: Mapping[Symbol, int]) -> int:
    """Substitutes the values into `dim`. A symbol without a value takes its hint."""
    if isinstance(dim, int):
        return dim
    return sum(
        factor * prod(values.get(symbol, symbol.hint) for symbol in symbols)
        for symbols, factor in dim.terms
    )


def size_hint(dim: Dim) -> int:
    return evaluate(dim, {})


def shape_hint(shape: Shape) -> tuple[int, ...]:
    return tuple(map(size_hint, shape))


def is_static(shape: Iterable[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in shape)


def surely_differ(a: Dim, b: Dim) -> bool:
    """Whether two static sizes differ. Symbolic ones are checked again once they are known."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def format_shape(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"
