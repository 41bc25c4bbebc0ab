"""Sessions as users meet them, above all when something is wrong."""

import gc
import os
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import roundel
from roundel.ir import DType, Graph, Model, Node, Symbol, Tensor
from tests.support.engines import assert_agree, interpret
from tests.support.models.networks import small_classifier
from tests.support.sketch import F32, I8, Sketch

MODEL, (X,) = small_classifier()


@pytest.fixture(params=["native", "reference"])
def open_session(request):
    return lambda model, **options: roundel.Session(
        roundel.Model(model), engine=request.param, **options
    )


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((), r"takes 1 input \('input0' int8\[batch, 9, 7, 3\]\), but got 0"),
        ((X, X), "takes 1 input .* but got 2"),
        (([X],), r"came in a list; pass each .* run\(a, b\)"),
        ((X[0],), r"'input0' .* got the shape \[9, 7, 3\]; add the batch axis"),
        ((X[:, :8].copy(),), r"'input0' .* got the shape \[1, 8, 7, 3\]"),
        (
            (X.astype(np.float32),),
            r"'input0' .* got float32 data; use Session\(..., float_io=True\)",
        ),
        ((X.view(np.uint8),), "got uint8 data; it takes int8 with scale"),
        ((None,), "got a NoneType; pass a NumPy array"),
        (("text",), "got a str"),
        ((np.array("text"),), "got str128 data"),
    ],
)
def test_wrong_inputs_are_named(open_session, inputs, message):
    session = open_session(MODEL)
    with pytest.raises(roundel.InputError, match=message):
        session.run(*inputs)
    assert_agree(session.run(X), interpret(MODEL, [X]))


def test_float64_is_not_narrowed_silently(open_session):
    model, (x,) = small_classifier(F32)
    with pytest.raises(roundel.InputError, match=r"got float64 data; .*astype\(np.float32\)"):
        open_session(model).run(x.astype(np.float64))


def test_arrays_in_any_arrangement_work(open_session):
    model, (x,) = small_classifier(F32)
    read_only = x.copy()
    read_only.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    strided = np.repeat(x, 2, axis=3)[..., ::2]
    backwards = x[:, ::-1].copy()[:, ::-1]
    others = [
        np.asfortranarray(x),
        x.astype(">f4"),
        pickle.loads(pickle.dumps(x)),
        x.view(np.recarray),
    ]
    session = open_session(model)
    for array in (read_only, unaligned, strided, backwards, *others):
        assert_agree(session.run(array), interpret(model, [x]))
        np.testing.assert_array_equal(array, x)


def test_outputs_are_new_arrays(open_session):
    sketch = Sketch(dtype=F32)
    x, constant = sketch.operand([2, 3]), sketch.operand([2], constant=True)
    flat = sketch.add("RESHAPE", x, np.array([6], np.int32))
    computed = sketch.add("RELU", x)
    model, (given,) = sketch.case(x, constant, flat, computed, computed)
    session = open_session(model)
    first = session.run(given)
    kept = [array.copy() for array in first]
    for array in session.run(given + 1):
        array[...] = 9
    del session
    gc.collect()
    assert_agree(first, kept)
    assert_agree(first, [given, constant.value, given.ravel(), *[given.clip(0)] * 2])
    assert not any(np.shares_memory(a, b) for i, a in enumerate(first) for b in [given, *first[:i]])


def test_float_io_quantizes_and_dequantizes(open_session):
    session = open_session(MODEL, float_io=True)
    (source,), (scores,) = MODEL.main.inputs, MODEL.main.outputs
    real = np.float32(source.scale) * (X.astype(np.float32) - source.zero_point)
    expected = np.float32(scores.scale) * (
        interpret(MODEL, [X])[0].astype(np.float32) - scores.zero_point
    )
    np.testing.assert_array_equal(session.run(real)[0], expected, strict=True)
    assert [port.dtype for port in (*session.inputs, *session.outputs)] == [F32, F32]


@pytest.mark.parametrize("index", [5, -1, 2**40, -(2**63)])
def test_an_index_out_of_range_is_named(open_session, index):
    sketch = Sketch(dtype=F32)
    table = Tensor.constant("table", sketch.random(F32, [3, 5]))
    ids = sketch.input(DType.INT64, [2], name="ids")
    session = open_session(sketch.model(sketch.add("GATHER", table, ids, axis=1, name="lookup")))
    with pytest.raises(roundel.InputError) as error:
        session.run(np.array([0, index]))
    assert str(error.value) == (
        f"node 0 GATHER 'lookup': tensor 'ids' holds index {index}, "
        "but axis 1 of 'table' has 5 entries; keep indices from 0 to below 5"
    )
    np.testing.assert_array_equal(session.run(np.array([4, 0]))[0], table.value[:, [4, 0]])


def test_gather_nd_checks_each_axis_and_not_just_the_offset(open_session):
    sketch = Sketch(dtype=F32)
    output = sketch.add(
        "GATHER_ND", sketch.operand([4, 3]), sketch.given(np.int32([[1, 1], [0, 3]]))
    )
    model, inputs = sketch.case(output)
    with pytest.raises(roundel.InputError, match="index 3, but axis 1 of 'input0' has 3 entries"):
        open_session(model).run(*inputs)


def test_all_unsupported_operators_are_listed_at_once(open_session):
    tensors = [Tensor(f"t{n}", DType.FLOAT64, (2,)) for n in range(6)]
    kinds = ["STABLEHLO_CBRT", "CUSTOM", "STABLEHLO_CBRT", "RELU", "BUILTIN_999"]
    nodes = tuple(
        Node(
            op,
            (tensors[n],),
            (tensors[n + 1],),
            origin=n,
            custom_code="Mine" if op == "CUSTOM" else None,
        )
        for n, op in enumerate(kinds)
    )
    with pytest.raises(roundel.UnsupportedError) as error:
        open_session(Model((Graph((tensors[0],), (tensors[-1],), nodes),)))
    assert str(error.value) == (
        "unsupported operators: STABLEHLO_CBRT (node 0 and 1 more), CUSTOM 'Mine' (node 1), "
        "RELU from float64 to float64 (node 3), BUILTIN_999 (node 4); "
        "a custom one can be defined with roundel.register_operator"
    )


def test_dynamic_dimensions_are_checked_when_they_are_known(open_session):
    sketch = Sketch(dtype=F32)
    x = sketch.operand([Symbol("batch").dim, 6])
    session = open_session(sketch.model(sketch.add("RESHAPE", x, np.array([2, 3], np.int32))))
    assert session.run(np.ones((1, 6), np.float32))[0].shape == (2, 3)
    with pytest.raises(roundel.InputError, match=r"inputs of shape \[4, 6\]: node 0 RESHAPE"):
        session.run(np.ones((4, 6), np.float32))


def test_fill_takes_its_dims_at_run_time(open_session):
    sketch = Sketch()
    dims, value = sketch.input(DType.INT32, [2]), sketch.input(DType.UINT8, [])
    session = open_session(sketch.model(sketch.add("FILL", dims, value, dtype=DType.UINT8)))
    for shape in ([2, 3], [1, 70], [0, 4]):
        (filled,) = session.run(np.int32(shape), np.uint8(200))
        np.testing.assert_array_equal(filled, np.full(shape, 200, np.uint8), strict=True)
    for shape, message in (([2, -3], "negative dimension"), ([2**30, 2**30], "over the limit")):
        with pytest.raises(roundel.RoundelError, match=f"node 0 FILL .* {message}"):
            session.run(np.int32(shape), np.uint8(200))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "fast"}, "no engine 'fast'; choose native or reference"),
        ({"target": "z80"}, "no target 'z80'; choose from .*portable"),
        ({"threads": 0}, "threads is 0"),
        ({"model": 3}, "expected a Model or the path of one"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(roundel.OptionError, match=message):
        roundel.Session(**{"model": roundel.Model(MODEL)} | options)


def test_a_target_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr("roundel.runtime.host.features", frozenset)
    with pytest.raises(roundel.OptionError, match="this CPU cannot run the target 'avx2'"):
        roundel.Session(roundel.Model(MODEL), target="avx2")


def test_threads_can_share_a_session():
    sketch = Sketch(dtype=F32)
    x = sketch.operand([1, 40, 40, 32])
    for _ in range(2):
        x = sketch.weighted("CONV_2D", x, [32, 3, 3, 32])
    session = roundel.Session(roundel.Model(sketch.model(x)))
    inputs = [sketch.random(F32, [1, 40, 40, 32]) for _ in range(8)] * 20
    expected = [session.run(array)[0] for array in inputs]
    with ThreadPoolExecutor(4) as pool:
        for (got,), wanted in zip(pool.map(session.run, inputs), expected, strict=True):
            np.testing.assert_array_equal(got, wanted)


def test_runs_leak_no_references():
    sketch = Sketch(dtype=F32)
    model, (x, ids) = sketch.case(
        sketch.add("GATHER", sketch.operand([4]), sketch.given(np.int32([1])))
    )
    run = roundel.Session(roundel.Model(model)).run

    def exercise(times):
        for _ in range(times):
            run(x, ids)
            with pytest.raises(roundel.InputError):
                run(x, ids + 9)
        gc.collect()
        return sys.getallocatedblocks(), sys.getrefcount(x), sys.getrefcount(x.dtype)

    before, after = exercise(100), exercise(2000)
    assert after[0] - before[0] < 500
    assert after[1:] == before[1:]


def test_the_code_lives_exactly_as_long_as_its_run_function(monkeypatch):
    from roundel.runtime import executable

    libraries, make = [], executable.load_library

    def noting(*arguments):
        library = make(*arguments)
        libraries.append(weakref.ref(library))
        return library

    monkeypatch.setattr(executable, "load_library", noting)
    run = roundel.Session(roundel.Model(MODEL)).run
    gc.collect()
    assert_agree(run(X), interpret(MODEL, [X]))
    del run
    assert [library() for library in libraries] == [None]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_run_and_compile():
    session = roundel.Session(roundel.Model(MODEL))
    (expected,) = session.run(X)
    if (child := os.fork()) == 0:
        try:
            fresh = roundel.Session(roundel.Model(replace(MODEL)), target="portable")
            os._exit(int(any((s.run(X)[0] != expected).any() for s in (session, fresh))))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_subclass_can_wrap_run():
    class Doubling(roundel.Session):
        def run(self, *inputs):
            return super().run(*inputs) * 2

    assert [array.dtype for array in Doubling(roundel.Model(MODEL)).run(X)] == [I8.numpy] * 2
