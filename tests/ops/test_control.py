"""Tests control flow, state, signatures, user-defined operators and the ways to pass inputs."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import roundel
from roundel.compiler.pipeline import compile_declared
from roundel.ir import DType, Model, Symbol, Tensor
from roundel.lang.targets import TARGETS
from roundel.ops import OPERATORS
from roundel.ops.core.linking import MAX_NESTING, link
from tests.support.engines import assert_agree, assert_native_agrees, interpret, litert_reference
from tests.support.models.control_flow import (
    BOOL,
    accumulator,
    choice,
    counted,
    like,
    loop,
    subgraph,
)
from tests.support.sketch import F32, Sketch
from tests.support.standalone import run_as_c
from tests.support.tools import package

X = np.arange(6, dtype=np.float32).reshape(2, 3) / 8
ZERO = np.int32(0)


@pytest.fixture(params=["native", "reference"])
def open_session(request):
    return lambda model, **options: roundel.Session(
        roundel.Model(model), engine=request.param, **options
    )


def is_one_program(model):
    return compile_declared(link(model), TARGETS["portable"]) is not None


def agrees_everywhere(model, inputs):
    expected = assert_native_agrees(model, inputs, ["host", "portable"])
    assert_agree(expected, litert_reference(model, inputs))
    return expected


@pytest.mark.parametrize("times", [0, 1, 5])
def test_a_loop_that_swaps_passes_on_and_repeats_values(times):
    def turn(s, a, b, kept, copy):
        product = s.weighted("FULLY_CONNECTED", s.add("MUL", a, kept), [3, 3])
        return [b, s.add("ADD", product, a), kept, b]

    arrays = [X, -X, X + 1, X * 0]
    model = counted(times, arrays, turn)
    assert is_one_program(model)
    expected = assert_native_agrees(model, [ZERO, *arrays], ["host", "portable"])
    # LiteRT copies the values one by one, so its second copy of `b` is of the new one.
    assert_agree(expected[:4], litert_reference(model, [ZERO, *arrays])[:4])
    np.testing.assert_array_equal(expected[4], expected[1] if times else arrays[3])
    assert expected[0] == times
    assert_agree(run_as_c(model, [np.array(ZERO), *arrays], "portable"), expected)


def test_values_from_before_a_loop_outlive_its_temporaries():
    def turn(s, x, kept):
        for _ in range(3):
            x = s.add("SOFTMAX", s.add("ADD", x, kept) if _ == 0 else x)
        return [x, kept]

    inner = counted(4, [X, X], turn)
    sketch = Sketch(dtype=F32)
    x = sketch.given(X)
    values = [Tensor.constant("zero", np.array(ZERO)), x, sketch.add("SOFTMAX", x)]
    _, result, _ = sketch.add_all(
        "WHILE", values, like(*values), cond_subgraph_index=1, body_subgraph_index=2
    )
    agrees_everywhere(Model((sketch.graph(result), *inner.graphs[1:])), [X])


def test_a_loop_whose_value_grows_does_not_compile_for_each_length(compiles):
    model = counted(30, [X], lambda s, x: [s.add("CONCATENATION", x, X[:1], axis=0)], dynamic=[0])
    assert is_one_program(model)
    (_, grown) = assert_native_agrees(model, [ZERO, X], ["host"])
    np.testing.assert_array_equal(grown, np.concatenate([X, *[X[:1]] * 30]))
    assert len(compiles) == 1


@pytest.mark.parametrize("condition", [True, False])
def test_a_branch(condition):
    inputs = [np.array([condition]), X]
    alike = choice(X, lambda s, x: s.add("SOFTMAX", x), lambda s, x: x)
    assert is_one_program(alike)
    assert_agree(run_as_c(alike, inputs, "portable"), agrees_everywhere(alike, inputs))
    unlike = choice(X, lambda s, x: s.add("MEAN", x, np.int32([0])), lambda s, x: s.add("RELU", x))
    assert agrees_everywhere(unlike, inputs)[0].shape == ((3,) if condition else (2, 3))


@pytest.mark.parametrize("invalid", [0, 1])
def test_a_branch_that_does_not_suit_the_shapes_fails_only_if_taken(invalid, open_session):
    arms = [lambda s, x: s.add("TANH", x)] * 2
    arms[invalid] = lambda s, x: s.add("RESHAPE", s.add("NEG", x), np.int32([2, 3]))
    model = choice(X, *arms)
    main, *branches = model.graphs
    wider = replace(main.inputs[1], shape=(2, 4))
    model = replace(model, graphs=(main.rewired({main.inputs[1]: wider}), *branches))
    assert is_one_program(model)
    session, x = open_session(model), np.ones((2, 4), np.float32)
    assert_agree(session.run(np.array([invalid == 1]), x), [np.tanh(x)])
    with pytest.raises(roundel.RoundelError, match="RESHAPE"):
        session.run(np.array([invalid == 0]), x)


def test_a_fault_in_a_branch_names_its_node_and_only_if_taken(open_session):
    ids = np.int32([1, 7])
    session = open_session(
        choice(ids, lambda s, i: s.add("GATHER", np.int32([4, 5]), i, name="pick"), lambda s, i: i)
    )
    assert session.run(np.array([False]), ids)[0].tolist() == [1, 7]
    with pytest.raises(roundel.InputError, match=r"GATHER 'pick'.* index 7"):
        session.run(np.array([True]), ids)


def _calls(depth, each=1):
    """Graph n calls graph n + 1, `each` times over. The last doubles its input."""
    x = Tensor("x", F32, X.shape)

    def caller(number):
        def build(s, value):
            for _ in range(each):
                (value,) = s.add_all("CALL", [value], like(value), subgraph=number + 1)
            return [value]

        return subgraph(f"g{number}", [x], build)

    last = subgraph("last", [x], lambda s, value: [s.add("ADD", value, value)])
    return Model((*map(caller, range(depth)), last))


def test_calls_nest_up_to_the_limit():
    np.testing.assert_array_equal(assert_native_agrees(_calls(2, 2), [X], ["host"])[0], X * 16)
    np.testing.assert_array_equal(
        assert_native_agrees(_calls(MAX_NESTING), [X], ["host"])[0], X * 2
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (_calls(MAX_NESTING + 1), "nest deeper than the limit of 16"),
        (_calls(100), "nest deeper than the limit of 16"),
        (_calls(15, 10), "more than the limit of 200,000 nodes"),
        (Model(_calls(2).graphs[:2]), "runs subgraph 2, but the model has 2"),
        (Model(_calls(1).graphs[:1] * 2), "subgraph 1 runs itself"),
        (
            choice(X, lambda s, x: x, lambda s, x: s.add("LESS", x, x, dtype=BOOL)),
            "'else' goes from",
        ),
        (
            loop([X], lambda s, x: s.add("LESS", x, x, dtype=BOOL), lambda s, x: [x]),
            "not one element",
        ),
    ],
)
def test_wrong_control_flow_is_refused_at_load(model, message, tmp_path):
    roundel.Model(model).save(tmp_path / "model.circle")
    with pytest.raises(roundel.ModelError, match=message):
        roundel.load(tmp_path / "model.circle")


def test_operators_that_a_subgraph_lacks_are_listed(open_session):
    model = choice(X, lambda s, x: s.add("Mine", x), lambda s, x: x)
    with pytest.raises(roundel.UnsupportedError, match="CUSTOM 'Mine'"):
        open_session(model)


_ENDLESS = """
import os, signal, sys, threading, numpy as np, roundel
session = roundel.Session(sys.argv[1], engine=sys.argv[2])
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    session.run(np.float32(1))
except KeyboardInterrupt:
    print("stopped", session.run(np.float32(-1))[0])
"""


@pytest.mark.parametrize("engine", ["native", "reference"])
def test_ctrl_c_stops_an_endless_loop(engine, tmp_path):
    zero = np.array(0, np.float32)
    model = loop([zero], lambda s, x: s.add("LESS", zero, x, dtype=BOOL), lambda s, x: [x])
    assert is_one_program(model)
    roundel.Model(model).save(tmp_path / "endless.tflite")
    printed = subprocess.check_output(
        [sys.executable, "-c", _ENDLESS, tmp_path / "endless.tflite", engine],
        timeout=60,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    assert printed == b"stopped -1.0\n"


def test_signatures_share_variables_until_a_reset(open_session):
    session = open_session(accumulator())
    add, peek = session.signature("add"), session.signature("peek")
    assert session.signatures == ("add", "peek")
    assert [port.name for port in (*add.inputs, *add.outputs)] == ["x", "old", "new"]
    for _ in range(2):
        assert peek.run()[0].tolist() == [10, 20]
        results = add.run_named(x=np.float32([1, 2]))
        assert {name: a.tolist() for name, a in results.items()} == {
            "old": [10, 20],
            "new": [11, 22],
        }
        assert session.run(np.float32([1, 1]))[1].tolist() == [12, 23]
        assert peek.run_named()["total"].tolist() == [12, 23]
        assert open_session(accumulator(), signature="peek").run()[0].tolist() == [10, 20]
        add.reset()
    with pytest.raises(roundel.OptionError, match="no signature 'sub'; choose from 'add', 'peek'"):
        session.signature("sub")


def test_variables_behave_as_in_litert_and_from_the_cache(tmp_path, compiles):
    path = tmp_path / "accumulator.tflite"
    roundel.Model(accumulator()).save(path)
    theirs = (
        package("ai_edge_litert.interpreter").Interpreter(str(path)).get_signature_runner("add")
    )
    sessions = [roundel.Session(path, signature="add") for _ in range(2)]
    assert len(compiles) == 1
    for x in X.T.copy():
        expected = theirs(x=x)["new"]
        for session in sessions:
            np.testing.assert_array_equal(session.run_named(x=x)["new"], expected)


def test_threads_take_turns_with_a_variable():
    session = roundel.Session(roundel.Model(accumulator()))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(session.run, [np.float32([1, 2])] * 2000))
    assert session.signature("peek").run()[0].tolist() == [2010, 4020]


def test_a_variable_tensor_that_an_ordinary_node_writes(open_session):
    sketch = Sketch(dtype=F32)
    total = replace(Tensor.constant("total", np.float32([5])), is_variable=True)
    x = sketch.input(F32, [1])
    graph = sketch.graph(sketch.add("ADD", x, x))
    node = replace(graph.nodes[0], inputs=(total, x), outputs=(total,))
    session = open_session(Model((replace(graph, nodes=(node,), outputs=(total,)),)))
    assert session.run_many(np.float32([1, 2, 3]))[0].tolist() == [6, 8, 11]
    session.reset()
    assert session.run(np.float32([1]))[0].tolist() == [6]


def _difference():
    sketch = Sketch(dtype=F32)
    a, b = (sketch.input(F32, [1, 3], name=name) for name in ("self", "b/1"))
    return sketch.model(sketch.add("SUB", a, b, name="gap"))


def test_inputs_by_name(open_session):
    session, (a, b) = open_session(_difference()), X[:, None]
    for outputs in (
        session.run({"b/1": b, "self": a}),
        session.run(a, **{"b/1": b}),
        session.run(**{"b/1": b}, self=a),
        [session.run_named({"self": a, "b/1": b})["gap"]],
    ):
        assert_agree(outputs, [a - b])
    for call, message in (
        (lambda: session.run(a, b=b), "no input 'b'; it has 'self', 'b/1'"),
        (lambda: session.run(a, self=b), "input 'self' .* given twice"),
        (lambda: session.run(self=a), "nothing was given for input 'b/1'"),
    ):
        with pytest.raises(roundel.InputError, match=message):
            call()


def test_a_stack_of_samples(open_session):
    session = open_session(_difference())
    assert_agree(session.run(X, X[::-1]), [X - X[::-1]])
    assert_agree(session.run_many(X, -X), [2 * X])
    assert_agree(session.run_many(X[:, None], -X[:, None]), [2 * X[:, None]])
    with pytest.raises(roundel.InputError, match=r"same number of samples, but are \[2, 3\], \[4"):
        session.run(X, np.tile(X, (2, 1)))
    with pytest.raises(roundel.InputError, match=r"sample 0: input 'self' .* shape \[1, 2\]"):
        session.run(X[:, :2], X[:, :2])


@pytest.fixture
def register():
    before = dict(OPERATORS)
    yield roundel.register_operator
    OPERATORS.clear()
    OPERATORS.update(before)


def _with_a_custom_operator():
    sketch = Sketch(dtype=F32)
    x = sketch.add("RELU", sketch.operand([Symbol("n").dim, 3]))
    results = [Tensor("kept", F32, (1,)), Tensor("count", DType.INT64, ())]
    kept, count = sketch.add_all("Above", [x], results, least=0.2, label="é", sizes=[1, 2])
    return sketch.model(sketch.add_all("ADD", [kept, kept], like(kept))[0], count)


def test_a_users_operator_runs_between_compiled_parts(open_session, register):
    def above(x, *, least, label, sizes):
        assert (label, sizes) == ("é", [1, 2])
        return x[x > least], np.int64((x > least).sum())

    register("Above", above)
    session = open_session(_with_a_custom_operator())
    for x in (X, -X, X[:1], X * 3):
        assert_agree(session.run(x), [2 * x[x > 0.2], np.array((x > 0.2).sum())])


def test_mistakes_with_a_users_operator_are_named(open_session, register):
    register("Above", lambda x: x.astype(float), options=False)
    with pytest.raises(roundel.ModelError, match=r"'Above' 'kept'.* float64, .* float32, int64"):
        open_session(_with_a_custom_operator()).run(X)
    with pytest.raises(roundel.OptionError, match="Roundel has its own CUSTOM 'MatMul'"):
        register("MatMul", np.matmul)


def test_strings_pass_through_by_the_reference(open_session):
    sketch = Sketch()
    words = sketch.input(DType.STRING, [3])
    session = open_session(sketch.model(sketch.add("GATHER", words, np.int32([2, 0]))))
    for given in (["a", "", "é"], np.array([b"a", b"", "é".encode()]), np.array(["a", "", "é"])):
        assert session.run(given)[0].tolist() == ["é".encode(), b"a"]


def test_a_fused_tanh_is_applied():
    sketch = Sketch(dtype=F32)
    x = sketch.given(X)
    model, _ = sketch.case(sketch.add("ADD", x, x, fused_activation_function=4))
    assert_agree(assert_native_agrees(model, [X], ["host"]), [np.tanh(2 * X)])


def test_a_deep_graph_needs_no_recursion(compiles):
    sketch = Sketch(dtype=F32)
    x = first = sketch.given(X)
    node = sketch.graph(sketch.add("ADD", x, x)).nodes[0]
    nodes = []
    for _ in range(2_500):
        nodes.append(replace(node, inputs=(x, first), outputs=(x := replace(first),)))
    model = Model((replace(sketch.graph(x), nodes=tuple(nodes)),))
    assert_agree(roundel.Session(roundel.Model(model)).run(X), [X * 2_501])
    assert_agree(interpret(model, [X]), [X * 2_501])
