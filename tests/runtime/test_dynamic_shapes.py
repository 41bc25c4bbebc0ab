"""One program for all shapes: its guards, its variants, its memory and its data-dependent sizes."""

import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import roundel
from roundel.errors import InputError
from roundel.ir import DType, Model, Symbol
from roundel.ir.state import State
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.linking import link
from roundel.ops.core.value import concatenate
from roundel.runtime import executable, partitioned
from roundel.runtime.host import LazyTarget
from roundel.runtime.lazy_graph import GraphPart
from roundel.runtime.native import NativeEngine
from tests.support.dims import random_expression, random_values
from tests.support.engines import assert_agree
from tests.support.models.control_flow import choice, counted, like
from tests.support.sketch import Sketch

SYMBOLS = Symbol("rows"), Symbol("columns")
ROWS, COLUMNS = (symbol.dim for symbol in SYMBOLS)


def model_of(build, **inputs):
    """Takes each input's shape, or its type and shape."""
    builder, values = GraphBuilder(), []
    for name, shape in inputs.items():
        dtype, shape = shape if isinstance(shape, tuple) else (DType.FLOAT32, shape)
        values.append(builder.value(builder.input(dtype, shape, name=name)))
    return roundel.Model(builder.model(*(value.tensor for value in build(*values))))


def floats(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


@pytest.fixture
def programs(code_cache, monkeypatch):
    """A list of the programs that are loaded. Running any part of a model in Python fails."""
    loaded, load = [], executable.Executable.__init__

    def counting(self, *arguments):
        loaded.append(self)
        load(self, *arguments)

    monkeypatch.setattr(executable.Executable, "__init__", counting)
    monkeypatch.setattr(partitioned.PartitionedGraph, "run", lambda *_: pytest.fail("in Python"))
    return loaded


@pytest.fixture
def allocations(monkeypatch):
    sizes, allocate = [], executable.aligned_bytes
    monkeypatch.setattr(executable, "aligned_bytes", lambda n: sizes.append(n) or allocate(n))
    return sizes


def assert_agrees(model, samples):
    native, reference = roundel.Session(model), roundel.Session(model, engine="reference")
    for sample in samples:
        assert_agree(native.run(*sample), reference.run(*sample))


def test_generated_code_computes_dimensions_as_python_does(programs):
    rng = random.Random(0)
    expressions = [random_expression(rng, 3, SYMBOLS) for _ in range(60)]
    model = model_of(
        lambda x: [x.builder.shape_value([dim for dim, _ in expressions])], x=[ROWS, COLUMNS]
    )
    session = roundel.Session(model)
    for values in (random_values(rng, SYMBOLS) for _ in range(100)):
        (results,) = session.run(floats(*values.values()))
        assert results.tolist() == [compute(values) for _, compute in expressions]
    assert len(programs) == 1


def test_an_axis_that_turns_out_to_broadcast_costs_one_variant(programs):
    model = model_of(lambda a, b: [a + b], a=[ROWS, 4], b=[COLUMNS, 4])
    assert_agrees(model, [(floats(n, 4), floats(n, 4)) for n in range(6)])
    assert len(programs) == 1
    assert_agrees(model, [(floats(n, 4), floats(m, 4)) for n in range(2, 30) for m in (1, n)])
    assert len(programs) == 3, "the first from the cache, and the variant"


@pytest.mark.parametrize(
    ("build", "shapes", "message"),
    [
        (
            lambda a, b: [concatenate([a, b], 1)],
            [(3, 4), (5, 4)],
            r"axis 0 of input 'a' \(rows\) is 3 and axis 0 of input 'b' \(columns\) is 5, "
            r"but node 0 CONCATENATION 'concatenation0' needs columns == rows",
        ),
        (
            lambda a, b: [a.reshape([-1, 12]), b],
            [(4, 4), (1, 4)],
            r"axis 0 of input 'a' \(rows\) is 4, but node 0 RESHAPE .* needs .*rows//3"
            r".*; try a size of 3 or 6$",
        ),
        (
            lambda a, b: [a.reshape([-1, 1]) * b.reshape([1, -1])],
            [(20_000, 4), (20_000, 4)],
            r"input 'a' \(rows\) is 20000 and .* within 4 GiB",
        ),
    ],
)
def test_a_broken_guard_names_the_input_the_axis_and_the_rule(programs, build, shapes, message):
    session = roundel.Session(model_of(build, a=[ROWS, 4], b=[COLUMNS, 4]))
    with pytest.raises(InputError, match=message):
        session.run(*(floats(*shape) for shape in shapes))
    assert len(session.run(floats(3, 4), floats(3, 4))) == len(session.outputs)
    assert len(programs) == 1


def test_dimensions_of_one_name_may_differ_if_no_operator_minds(programs):
    model = model_of(lambda a, b: [a * 2.0, b * 3.0], a=[ROWS, 2], b=[ROWS, 2])
    assert_agrees(model, [(floats(n, 2), floats(m, 2)) for n in range(5) for m in range(5)])
    assert len(programs) == 2


def softmaxes():
    return model_of(lambda x: [x.apply("SOFTMAX").transpose([1, 0]).apply("SOFTMAX")], x=[ROWS, 64])


def test_the_arena_grows_only_for_a_larger_shape(code_cache, allocations):
    session = roundel.Session(softmaxes())
    session.run(floats(300, 64))
    entries = sorted(code_cache.rglob("*"))
    for rows in range(200):
        session.run(floats(rows, 64))
        session.run(x=floats(rows, 64))
    assert len(allocations) == 1
    for rows in range(300, 600):
        session.run(floats(rows, 64))
    assert len(allocations) <= 3
    assert sorted(code_cache.rglob("*")) == entries


def test_threads_with_different_shapes_have_an_arena_each(programs):
    session, samples = roundel.Session(softmaxes()), [floats(9000 + 7 * n, 64) for n in range(12)]
    expected = [session.run(sample) for sample in samples]
    with ThreadPoolExecutor(4) as pool:
        for results, wanted in zip(pool.map(session.run, samples * 2), expected * 2, strict=True):
            np.testing.assert_array_equal(results[0], wanted[0])
    assert len(programs) == 1


def test_a_run_without_memory_raises_and_the_next_one_works(monkeypatch):
    def refuse(size):
        raise roundel.RoundelError("no memory")

    session = roundel.Session(softmaxes())
    with monkeypatch.context() as patch:
        patch.setattr(executable, "aligned_bytes", refuse)
        with pytest.raises(roundel.RoundelError, match="no memory"):
            session.run(floats(5, 64))
    assert session.run(floats(5, 64))[0].shape == (64, 5)


def test_a_size_that_data_decides_stays_in_one_program(programs):
    def build(x):
        found = (x > 0.0).apply("WHERE", dtype=DType.INT64)
        return [found, x.take(found.ravel()).apply("EXP")]

    samples = [[floats(n) + shift] for n in (0, 1, 17, 300) for shift in (-9, 0, 9)]
    assert_agrees(model_of(build, x=[ROWS]), samples)
    assert len(programs) == 1


def test_a_shape_that_is_an_input_stays_in_one_program(programs):
    model = model_of(
        lambda dims: [
            dims.builder.apply("FILL", dims, np.array(2, np.float32), dtype=DType.FLOAT32) + 1.0
        ],
        dims=(DType.INT32, [2]),
    )
    assert_agrees(model, [[np.int32([n, m])] for n in (0, 1, 40) for m in (0, 3, 700)])
    assert len(programs) == 1


def test_branches_may_differ_in_size(programs):
    x = floats(2, 3)
    model = choice(x, lambda s, x: s.add("CONCATENATION", x, x, axis=0), lambda s, x: x)
    assert_agrees(roundel.Model(model), [[np.array([taken]), x] for taken in (False, True, False)])
    assert len(programs) == 1


def test_loop_values_may_grow_and_trade_places(programs):
    def body(sketch, a, b):
        return [sketch.add("CONCATENATION", b, a, axis=0), a]

    x = floats(2, 3)
    model = roundel.Model(counted(9, [x, x], body, dynamic=[0]))
    assert_agrees(model, [[np.int32(start), x, -x] for start in (9, 8, 0, 5)])
    assert len(programs) == 1


def test_a_guard_holds_in_a_branch_of_which_only_the_shape_is_used():
    def first_row_added(sketch, x):
        return sketch.add("ADD", x, sketch.add("SLICE", x, np.int32([0, 0]), np.int32([1, 3])))

    outer, then, otherwise = (Sketch(dtype=DType.FLOAT32) for _ in range(3))
    condition = outer.input(DType.BOOL, [1])
    x, *inner = (s.input(DType.FLOAT32, [ROWS, 3]) for s in (outer, then, otherwise))
    options = {"then_subgraph_index": 1, "else_subgraph_index": 2}
    (result,) = outer.add_all("IF", [condition, x], like(x), **options)
    main = outer.graph(outer.add("SHAPE", result, dtype=DType.INT32))
    graphs = main, then.graph(first_row_added(then, inner[0])), otherwise.graph(inner[1])
    session = roundel.Session(roundel.Model(Model(graphs)))
    assert session.run(np.array([False]), floats(0, 3))[0].tolist() == [0, 3]
    with pytest.raises(InputError, match="rows >= 1"):
        session.run(np.array([True]), floats(0, 3))


def test_python_passes_an_unpickled_array_on_to_compiled_code():
    model = counted(2, [floats(2, 3)], lambda sketch, x: [sketch.add("ADD", x, x)])
    target, state = LazyTarget(None, 1, bf16=False), State()
    parts = partitioned.PartitionedGraph(
        link(model), lambda part: NativeEngine(GraphPart(part), target, state).run, state
    )
    inputs = pickle.loads(pickle.dumps([np.array(0, np.int32), floats(2, 3)]))
    np.testing.assert_array_equal(parts.run(inputs)[1], 4 * floats(2, 3))


def test_large_outputs_are_aligned_writable_and_freed():
    sketch = Sketch(dtype=DType.FLOAT32)
    model, (x,) = sketch.case(sketch.add("NEG", sketch.operand([3, 11_000])))
    session = roundel.Session(roundel.Model(model))
    first, second = (session.run(each)[0] for each in (x, -x))
    assert_agree([first, second], [-x, x])
    assert first.ctypes.data % 64 == 0
    assert first.flags.carray
    memory = weakref.ref(first.base)
    del first
    assert memory() is None
