"""Dimensions and slice bounds that change from run to run take few compiles."""

import numpy as np
import pytest

from roundel import RoundelError
from roundel.ir import DType, Model, Symbol, Tensor
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.value import stack
from roundel.runtime.session import Session
from tests.support.engines import assert_agree

F32, I32, I64 = DType.FLOAT32, DType.INT32, DType.INT64
BATCH = Symbol("batch").dim


def ints(*numbers):
    return np.array(numbers, np.int32)


def _entry(graph, vector, place):
    bounds = ints(place), ints(place + 1), ints(1)
    return graph.add("STRIDED_SLICE", vector, *bounds, shrink_axis_mask=1)


def _assert_runs(model, runs):
    """Each run is some inputs and what NumPy makes of them."""
    sessions = Session(model), Session(model, engine="reference")
    for inputs, expected in runs:
        for session in sessions:
            assert_agree(session.run(*inputs), [np.asarray(array) for array in expected])


def _batches(rng, *shape):
    return [rng.normal(size=(n, *shape)).astype(np.float32) for n in (1, 4, 2, 0, 37)]


def test_reshape_leaves_minus_1_unknown_while_an_input_length_is():
    graph = GraphBuilder()
    x = graph.input(F32, [BATCH, 3, 2])
    assert graph.add("RESHAPE", x, ints(-1, 2)).shape == (3 * BATCH, 2)
    unknown, four = graph.add("RESHAPE", x, ints(-1, 4)).shape
    assert (isinstance(unknown, int), four) == (False, 4)
    assert graph.add("RESHAPE", graph.input(F32, [2, 3, 4]), ints(-1, 4)).shape == (6, 4)


@pytest.mark.parametrize(
    "doubled",
    [
        pytest.param(lambda n: n * 2, id="n*2"),
        pytest.param(lambda n: n + n, id="n+n"),
        pytest.param(lambda n: n * 3 - n, id="n*3-n"),
        pytest.param(lambda n: n * 4 / 2, id="n*4/2"),
        pytest.param(lambda n: (n * 2).maximum(n), id="max(n*2,n)"),
    ],
)
def test_a_reshape_takes_one_compile_however_its_arithmetic_is_written(doubled, compiles, rng):
    graph = GraphBuilder()
    x = graph.value(graph.input(F32, [BATCH, 4]))
    shape = stack([doubled(x.runtime_shape().take(0)), graph.value(2, I32)], 0)
    y = -x.apply("RESHAPE", shape)
    runs = [([x], [-x.reshape(-1, 2)]) for x in _batches(rng, 4)]
    _assert_runs(graph.model(y.tensor), runs)
    assert len(compiles) == 1


def test_a_shape_that_is_made_from_a_dynamic_batch_takes_one_compile(compiles, rng):
    graph = GraphBuilder()
    x = graph.input(F32, [BATCH, 3, 4])
    shape = graph.add("SHAPE", x, dtype=I32)
    batch, rows = _entry(graph, shape, 0), _entry(graph, shape, 1)
    flat, tall = (
        graph.add("PACK", first, np.array(last, np.int32), values_count=2)
        for first, last in ((batch, -1), (graph.add("MUL", batch, rows), 4))
    )
    outputs = [
        graph.add("RESHAPE", x, flat),
        graph.add("RESHAPE", x, tall),
        graph.add("FILL", shape, np.array(2, np.float32), dtype=F32),
        shape,
        graph.add("RANK", x, dtype=I32),
    ]
    runs = [
        ([x], [x.reshape(len(x), 12), x.reshape(-1, 4), x * 0 + 2, ints(*x.shape), np.int32(3)])
        for x in _batches(rng, 3, 4)
    ]
    _assert_runs(graph.model(*outputs), runs)
    assert len(compiles) == 1


def test_copies_of_a_dynamic_batch_take_one_compile(compiles, rng):
    graph = GraphBuilder()
    x = graph.input(F32, [BATCH, 3])
    backwards = ints(0, -1), ints(0, 0), ints(-1, 1)
    outputs = [
        graph.add("CONCATENATION", x, x, axis=0),
        graph.add("PACK", x, x, values_count=2, axis=2),
        graph.add("STRIDED_SLICE", x, *backwards, begin_mask=1, end_mask=1, shrink_axis_mask=2),
        graph.add("SLICE", x, ints(0, 1), ints(-1, 2)),
        graph.add("PAD", x, ints([1, 0], [0, 1])),
        graph.add("TILE", x, ints(2, 2)),
        graph.add("GATHER", x, ints(2, 0, 1), axis=1),
    ]

    def expected(x):
        joined = np.vstack([x, x]), np.dstack([x, x])
        grown = np.pad(x, [(1, 0), (0, 1)]), np.tile(x, (2, 2))
        return [*joined, x[::-1, -1], x[:, 1:], *grown, x[:, [2, 0, 1]]]

    _assert_runs(graph.model(*outputs), [([x], expected(x)) for x in _batches(rng, 3)])
    assert len(compiles) == 1


def test_a_slice_past_the_example_length_is_checked_at_each_length():
    graph = GraphBuilder()
    x = graph.input(F32, [BATCH])
    begin = graph.add("RESHAPE", np.array(2, np.int32), ints(1))
    session = Session(graph.model(graph.add("STRIDED_SLICE", x, *[begin] * 3, shrink_axis_mask=1)))
    assert session.run(np.arange(3, dtype=np.float32)) == [2]
    with pytest.raises(RoundelError, match=r"index 2, but axis 0 of \S+ has 1 entries"):
        session.run(np.zeros(1, np.float32))


def test_a_start_at_run_time_is_part_of_one_program(compiles, rng):
    graph = GraphBuilder()
    x, start = graph.input(F32, [9, 5]), graph.input(I32, [2])
    masks = {"shrink_axis_mask": 1, "begin_mask": 2, "end_mask": 2}
    outputs = [
        graph.add("SLICE", x, start, ints(2, 3)),
        graph.add("STRIDED_SLICE", x, start, start, ints(1, 1), **masks),
    ]
    x = rng.normal(size=(9, 5)).astype(np.float32)
    runs = [([x, ints(i, i % 3)], [x[i : i + 2, i % 3 :][:, :3], x[i]]) for i in range(8)]
    _assert_runs(graph.model(*outputs), runs)
    assert len(compiles) == 1


def test_both_bounds_at_run_time_do_not_cost_a_compile_each(compiles):
    graph = GraphBuilder()
    x, begin, end = graph.input(I32, [40]), graph.input(I32, [1]), graph.input(I32, [1])
    model = graph.model(graph.add("STRIDED_SLICE", x, begin, end, ints(2)))
    x = np.arange(40, dtype=np.int32)
    bounds = [(i, i + 4) for i in range(-9, 40, 3)] + [(-50, n) for n in range(0, 50, 3)]
    _assert_runs(model, [([x, ints(a), ints(b)], [x[a:b:2]]) for a, b in bounds])
    assert len(compiles) == 1


def test_nodes_after_where_see_each_length_without_a_compile_for_each(compiles, rng):
    graph = GraphBuilder()
    mask, x = graph.input(DType.BOOL, [30]), graph.input(F32, [30, 3])
    rows = graph.add("GATHER_ND", x, graph.add("WHERE", mask, dtype=I64))
    later = graph.add("STRIDED_SLICE", rows, ints(1), ints(9), ints(1))
    model = graph.model(graph.add("ADD", later, later), graph.add("SHAPE", rows, dtype=I32))
    x = rng.normal(size=(30, 3)).astype(np.float32)

    def runs(counts):
        masks = [rng.permutation(30) < count for count in counts]
        return [([mask, x], [2 * x[mask][1:9], ints(mask.sum(), 3)]) for mask in masks]

    _assert_runs(model, runs([5, 7, 4, *range(31)]))
    assert len(compiles) == 1


def test_nodes_after_unique_see_each_length_without_a_compile_for_each(compiles):
    graph = GraphBuilder()
    outputs = [Tensor("distinct", I32, ()), Tensor("places", I32, ())]
    distinct, places = graph.add_all("UNIQUE", [graph.input(I32, [24])], outputs)
    twice = graph.add("CONCATENATION", distinct, distinct)
    model = graph.model(twice, graph.add("GATHER", distinct, places))
    numbers = np.arange(24, dtype=np.int32)
    runs = [([numbers % n], [np.tile(numbers[:n], 2), numbers % n]) for n in range(1, 25)]
    _assert_runs(model, runs)
    assert len(compiles) == 1


def _loop(step, carried_shape):
    """for i in range(n): carried = step(body, x, i, carried), as a model of n, x and carried."""
    main, condition, body = graphs = [GraphBuilder() for _ in range(3)]
    kinds = (I32, [1]), (I32, [1]), (F32, [40, 3]), (F32, carried_shape)
    values = [[graph.input(*kind) for kind in kinds] for graph in graphs]
    holds = condition.add("LESS", *values[1][:2], dtype=DType.BOOL)
    i, n, x, carried = values[2]
    turned = body.add("ADD", i, ints(1)), n, x, step(body, x, i, carried)
    results = [Tensor("result", dtype, ()) for dtype, _ in kinds]
    results = main.add_all(
        "WHILE", values[0], results, cond_subgraph_index=1, body_subgraph_index=2
    )
    return Model((main.graph(results[-1]), condition.graph(holds), body.graph(*turned)))


def test_a_loop_over_rows_is_one_program(compiles, rng):
    def add_row(body, x, i, total):
        row = body.add(
            "STRIDED_SLICE", x, i, body.add("ADD", i, ints(1)), ints(1), shrink_axis_mask=1
        )
        return body.add("ADD", total, row)

    x, zeros = rng.normal(size=(40, 3)).astype(np.float32), np.zeros(3, np.float32)
    _assert_runs(_loop(add_row, [3]), [([ints(0), ints(30), x, zeros], [x[:30].sum(axis=0)])])
    assert len(compiles) == 1


def test_a_loop_that_appends_slices_is_one_program(compiles, rng):
    def append_row(body, x, i, rows):
        row = body.add("STRIDED_SLICE", x, i, body.add("ADD", i, ints(1)), ints(1))
        return body.add("CONCATENATION", rows, row)

    x = rng.normal(size=(40, 3)).astype(np.float32)
    _assert_runs(_loop(append_row, [BATCH, 3]), [([ints(1), ints(30), x, x[:1]], [x[:30]])])
    assert len(compiles) == 1
