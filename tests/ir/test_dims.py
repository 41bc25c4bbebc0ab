"""Symbolic dimensions against Python's integers, on random expressions."""

import pickle
import random
from math import inf

import pytest

from roundel.compiler.manifest_json import from_json, to_json
from roundel.ir import Symbol
from roundel.ir.dims import (
    always_at_most,
    bounds,
    ceil_div,
    divide_exactly,
    evaluate,
    format_shape,
    maximum,
    minimum,
    substitute,
)
from tests.support.dims import SYMBOLS, random_expression, random_values

H, W = Symbol("height", 224).dim, Symbol("width", 224).dim


@pytest.mark.parametrize("seed", range(8))
def test_simplifying_keeps_the_value(seed):
    rng = random.Random(seed)
    for _ in range(60):
        dim, compute = random_expression(rng, depth=4)
        low, high = bounds(dim)
        for values in (random_values(rng) for _ in range(12)):
            assert evaluate(dim, values) == substitute(dim, values) == compute(values)
            assert low <= compute(values) <= high


def test_what_is_proved_holds():
    rng, proofs = random.Random(0), 0
    for _ in range(1500):
        (a, first), (b, second) = (random_expression(rng, depth=2) for _ in range(2))
        if always_at_most(a, b):
            proofs += 1
            assert all(first(v) <= second(v) for v in (random_values(rng) for _ in range(30)))
    assert proofs > 100


def test_exact_division_undoes_multiplication():
    rng = random.Random(1)
    for _ in range(200):
        (a, _), (b, _) = (random_expression(rng, depth=2) for _ in range(2))
        assert divide_exactly(a * b, b) == (a if b != 0 else None)
    assert divide_exactly(H * W + 1, H) is None


def test_sizes_that_networks_compute_come_out_equal():
    assert ceil_div(ceil_div(ceil_div(H, 2), 2), 2) == ceil_div(H, 8)
    assert ceil_div(2 * ceil_div(H, 32), 2) == ceil_div(H, 32)
    assert ceil_div(H, 2) == (H + 2 - 3) // 2 + 1
    assert (H * W * 12) // 4 == 3 * H * W
    assert minimum(minimum(H, 448), H) == minimum(448, H)
    assert maximum(H - minimum(H, 5), 0) == H - minimum(H, 5)
    assert always_at_most(ceil_div(H, 2), H)
    assert not always_at_most(H, W)


def test_dimensions_print_as_formulas():
    assert format_shape([H - 2, 2 - W, ceil_div(H, 2), 3]) == (
        "[height-2, -width+2, ((height+1)//2), 3]"
    )


def test_deep_definitions_stay_cheap_to_name_store_and_evaluate():
    dim, number = H, 100
    for step in range(30):
        dim = minimum(dim + W, maximum(dim, 1) * 2 - step)
        number = min(number + 7, max(number, 1) * 2 - step)
    values = {H.terms[0][0][0]: 100, W.terms[0][0][0]: 7}
    assert len(str(dim)) < 200
    assert len(to_json(dim)) < 50_000
    for copy in (dim, from_json(to_json(dim)), pickle.loads(pickle.dumps(dim))):
        assert evaluate(copy, values) == number


def test_a_value_read_from_data_may_be_negative():
    signed = next(symbol for symbol in SYMBOLS if symbol.low == -inf).dim
    assert not always_at_most(0, signed)
    assert evaluate(signed // 4, dict.fromkeys(SYMBOLS, -5)) == -2
