"""Lets kernels share a function if they differ only in which sizes from data they take.

A detector filters each of its classes with the same few operators, and each result has a length of
its own. Comparing the kernels up to a renaming of those symbols keeps the program small.
"""

from collections.abc import Hashable
from typing import Any

from roundel.ir import Dim, Polynomial, Symbol
from roundel.ir.dims import derived_symbol, from_terms, terms_of
from roundel.ir.guards import active_env, is_bound_in_run
from roundel.kernels.kernel import Kernel, may_hold_views


def without_data_symbols(kernel: Kernel) -> tuple[Hashable, list[Symbol]]:
    """Returns a key that has numbers in place of the symbols from data, and those symbols."""
    env = active_env()
    if env is None or not env.has_sizes_from_data:
        return kernel, []
    numbers: dict[Symbol, int] = {}

    def key_of(item: Any) -> Any:
        if isinstance(item, Symbol):
            if not is_bound_in_run(item.dim):
                return item
            if item in numbers:
                return Symbol, numbers[item]
            numbers[item] = len(numbers)
            return Symbol, key_of(item.definition), item.hint, item.low, item.high
        if isinstance(item, Polynomial):
            return Polynomial, key_of(item.terms)
        if isinstance(item, tuple):
            return tuple(map(key_of, item))
        kind: type = type(item)
        if may_hold_views(kind):
            return kind, *map(key_of, vars(item).values())
        return item

    key = key_of(kernel)
    return (key if numbers else kernel), list(numbers)


def renamed(symbol: Symbol, names: dict[Symbol, Symbol]) -> Symbol:
    """Replaces symbols, inside a definition too. `names` gains the derived ones that it lacks."""

    def operand(dim: Dim) -> Dim:
        return from_terms(
            (tuple(renamed(part, names) for part in symbols), factor)
            for symbols, factor in terms_of(dim)
        )

    if symbol not in names and symbol.definition and is_bound_in_run(symbol.dim):
        operation, left, right = symbol.definition
        names[symbol] = derived_symbol(operation, operand(left), operand(right))
    return names.get(symbol, symbol)
