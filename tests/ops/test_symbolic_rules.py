"""Slices, ranges, pads and reshapes whose bounds are symbolic come from one program."""

from itertools import product

import numpy as np
import pytest

from roundel.ir import DType, Symbol, Tensor
from roundel.ir.dims import evaluate
from roundel.ir.guards import ShapeEnv
from roundel.ops import bind, make_node

LAST = 2**31 - 1


def vector(*dims):
    return Tensor("", DType.INT64, (len(dims),), symbolic_value=dims)


def guarded_shape(name, inputs, symbols, **options):
    env = ShapeEnv(symbols)
    with env.active(), env.scope("") as scope:
        shape = bind(make_node(name, inputs, Tensor("y", DType.FLOAT32, ()), **options)).infer()
    return shape, list(scope.guards.values())


def sliced(length, begin, end, step, symbols):
    x = Tensor("x", DType.FLOAT32, (length,))
    steps = Tensor.constant("", np.array([step]))
    return guarded_shape("STRIDED_SLICE", (x, vector(begin), vector(end), steps), symbols)


def test_the_last_entry_of_a_symbolic_axis_is_a_static_one():
    n = Symbol("n", 8)
    shape, guards = sliced(n.dim, -1, LAST, 1, [n])
    assert shape == [1]
    assert [(str(guard), guard.is_assumption) for guard in guards] == [("n >= 1", True)]
    assert sliced(n.dim, 0, 2**63 - 1, 1, [n]) == ([n.dim], [])


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_bounds_that_are_read_from_data_need_no_assumption(step):
    symbols = n, begin, end = Symbol("n", 8), *(Symbol(s, 2, -np.inf) for s in "be")
    (count,), guards = sliced(n.dim, begin.dim, end.dim, step, symbols)
    assert not guards
    for values in product((0, 1, 5), range(-7, 8), range(-7, 8)):
        expected = len(range(values[0])[values[1] : values[2] : step])
        assert evaluate(count, dict(zip(symbols, values, strict=True))) == expected


@pytest.mark.parametrize(
    ("asked", "expected"),
    [((-1, 4), [3, 4]), ((0, -1), [2, 6]), ((12, 1), [12, 1]), ((-1, -1), None), ((5, -1), None)],
)
def test_a_shape_that_is_read_from_data_may_hold_minus_one_or_zero(asked, expected):
    symbols = [Symbol(name, 64, -np.inf) for name in "ab"]
    inputs = Tensor("x", DType.FLOAT32, (2, 6)), vector(*(s.dim for s in symbols))
    shape, guards = guarded_shape("RESHAPE", inputs, symbols)
    values = dict(zip(symbols, asked, strict=True))
    assert not any(guard.is_assumption for guard in guards)
    holds = all(guard.holds(values) for guard in guards)
    assert ([evaluate(dim, values) for dim in shape] if holds else None) == expected
