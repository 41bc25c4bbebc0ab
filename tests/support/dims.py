"""Random symbolic dimensions, each with a function that computes it on plain integers."""

import operator
from math import inf

from roundel.ir import Symbol
from roundel.ir.dims import maximum, minimum

SYMBOLS = Symbol("n", 1), Symbol("m", 9), Symbol("read", 4, -inf)
_OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (minimum, min),
    (maximum, max),
    (lambda a, b: a // maximum(b, 1), lambda a, b: a // max(b, 1)),
]


def random_values(rng, symbols=SYMBOLS):
    return {symbol: rng.randint(max(symbol.low, -12), rng.choice([2, 40])) for symbol in symbols}


def random_expression(rng, depth, symbols=SYMBOLS):
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([*symbols, *symbols, rng.randint(-4, 9)])
        return (leaf, lambda _: leaf) if isinstance(leaf, int) else (leaf.dim, lambda v: v[leaf])
    a, first = random_expression(rng, depth - 1, symbols)
    if rng.random() < 0.3:
        divisor = rng.choice([2, 3, 4, 6, -2])
        divide = rng.choice([operator.floordiv, operator.floordiv, operator.mod])
        return divide(a, divisor), lambda values: divide(first(values), divisor)
    b, second = random_expression(rng, depth - 1, symbols)
    symbolic, plain = rng.choice(_OPERATIONS)
    return symbolic(a, b), lambda values: plain(first(values), second(values))
