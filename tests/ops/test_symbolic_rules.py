"""Slices, ranges, pads and reshapes whose bounds are symbolic come from one program."""

from functools import partial
from itertools import product

import numpy as np
import pytest

from fuzz.differential.case import Case
from fuzz.differential.engines import Engine
from fuzz.differential.shapes import ONE_PROGRAM, at_every_shape
from fuzz.differential.verdict import judge
from roundel.ir import DType, Model, Symbol, Tensor
from roundel.ir.dims import evaluate
from roundel.ir.guards import ShapeEnv
from roundel.ops import bind, make_node
from roundel.runtime.session import Session
from tests.support.engines import HOST_TARGETS
from tests.support.sketch import Sketch

pytestmark = pytest.mark.filterwarnings("ignore:.*fork\\(\\) may lead to deadlocks")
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


def test_a_slice_of_one_entry_at_an_index_from_data_is_static():
    index = Symbol("i", 64, -np.inf)
    shape, guards = sliced(10, index.dim, index.dim + 1, 1, [index])
    assert shape == [1]
    assert [all(g.holds({index: i}) for g in guards) for i in (-1, 0, 9, 10)] == [0, 1, 1, 0]


def assert_served_by_one_program(model, samples, refused):
    case = Case(model, samples, refused)
    verdict = judge(Engine(partial(at_every_shape, target=HOST_TARGETS[0]), 1), case)
    assert (verdict.fault, verdict.serving, verdict.refusals) == ("", ONE_PROGRAM, len(refused))


def test_a_range_of_floats_has_its_length_computed_in_generated_code():
    sketch = Sketch(dtype=DType.FLOAT32)
    bounds = [sketch.operand([]) for _ in range(3)]
    model = sketch.model(sketch.add("RANGE", *bounds, shape=[None]))
    valid, invalid = (
        [[np.array(bound, np.float32) for bound in run] for run in runs]
        for runs in (
            [(0, 2, 0.25), (1, 1, -1), (3, -4.5, -2)],
            [(1, 0, 4), (0, 1, 0), (1, 1, 0), (0, np.inf, 1), (0, np.nan, 1)],
        )
    )
    assert_served_by_one_program(model, valid, invalid)


def test_segment_sums_have_their_count_computed_in_generated_code():
    sketch, n = Sketch(dtype=DType.FLOAT32), Symbol("n", 3).dim
    operands = sketch.operand([n, 2]), sketch.operand([n], DType.INT32)
    model = sketch.model(sketch.add("SEGMENT_SUM", *operands, shape=[None, 2]))
    valid, invalid = (
        [[np.ones((len(ids), 2), np.float32), np.int32(ids)] for ids in runs]
        for runs in ([[0, 0, 3], [], [2]], [[1, 0], [-1, 2]])
    )
    assert_served_by_one_program(model, valid, invalid)


def test_pads_from_data_cannot_overflow():
    sketch = Sketch(dtype=DType.FLOAT32)
    operands = sketch.operand([4]), sketch.operand([1, 2], DType.INT64)
    model = sketch.model(sketch.add("PAD", *operands, shape=[None]))
    valid, invalid = ([[np.ones(4, np.float32), np.int64([[n, n]])]] for n in (1, 2**63 - 1))
    assert_served_by_one_program(model, valid, invalid)


def test_a_loop_may_outgrow_the_size_that_a_later_guard_gives_its_result():
    step, test, sketch = (Sketch(dtype=DType.FLOAT32) for _ in range(3))
    n, m, grown = (Symbol(name, 4).dim for name in ("n", "m", "grown"))
    x = step.operand([grown, 64])
    body = step.graph(step.add("CONCATENATION", x, x, axis=0))
    length = test.add("SHAPE", test.operand([grown, 64]), dtype=DType.INT32)
    rows = test.add("GATHER", length, np.int32(0))
    condition = test.graph(test.add("LESS", rows, np.int32(4096), dtype=DType.BOOL))
    result = Tensor("result", DType.FLOAT32, (grown, 64))
    options = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    sketch.add_unchecked(make_node("WHILE", [sketch.operand([n, 64])], result, **options))
    total = sketch.add("ADD", result, sketch.operand([m, 64]))
    valid, invalid = ([[np.ones((k, 64), np.float32) for k in (4, size)]] for size in (4096, 3))
    assert_served_by_one_program(Model((sketch.graph(total), condition, body)), valid, invalid)


@pytest.mark.parametrize("engine", ["native", "reference"])
def test_a_dead_node_refuses_no_shape(engine):
    inner, sketch = (Sketch(dtype=DType.FLOAT32) for _ in range(2))
    n = Symbol("n", 4).dim
    x = inner.operand([n])
    inner.add("RESHAPE", x, np.int32([-1, 2]))
    result = Tensor("result", DType.FLOAT32, (n,))
    sketch.add_unchecked(make_node("CALL", [sketch.operand([n])], result, subgraph=1))
    model = Model((sketch.graph(result), inner.graph(inner.add("NEG", x))))
    (y,) = Session(model, engine=engine).run(np.ones(3, np.float32))
    assert y.tolist() == [-1] * 3


def test_a_convolution_follows_a_computed_pad_and_a_shape_from_data():
    sketch = Sketch(dtype=DType.FLOAT32)
    x, shape, pads = sketch.operand([48]), *(sketch.operand(s, DType.INT32) for s in ([4], [4, 2]))
    image = sketch.add("RESHAPE", x, shape, shape=[None] * 4)
    padded = sketch.add("PAD", image, pads, shape=[None] * 4)
    weights = sketch.operand([2, 2, 2, 4], constant=True)
    model = sketch.model(sketch.add("CONV_2D", padded, weights, None, shape=[None] * 3 + [2]))
    amounts = np.int32([[0, 0], [1, 0], [0, 2], [0, 0]])
    *valid, invalid = (
        [sketch.values[0], np.int32(asked), amounts]
        for asked in ([1, 3, 4, 4], [2, -1, 2, 4], [1, 4, 4, 3])
    )
    assert_served_by_one_program(model, valid, [invalid])
