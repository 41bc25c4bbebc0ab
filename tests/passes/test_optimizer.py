"""Checks the rewrite driver, its verifier and its command, also on random graphs."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import roundel
from roundel.cli.main import app
from roundel.ir import Model, Signature
from roundel.ops.math.elementwise import Add, Sub
from roundel.passes.engine import registry
from roundel.passes.engine.driver import Log
from roundel.passes.engine.registry import REWRITES, Effect
from tests.support.engines import assert_agree, assert_native_agrees, interpret, litert_reference
from tests.support.models.control_flow import accumulator, choice, counted
from tests.support.models.rewrite_patterns import tangle
from tests.support.optimizing import assert_same_results, operators, optimized, reasons
from tests.support.sketch import F32, I8, Sketch

ZEROS = np.zeros(3, np.float32)
seeds = st.integers(0, 2**32)


@settings(max_examples=8 * settings().max_examples)
@given(seeds)
def test_the_default_pipeline_keeps_a_random_graphs_results(seed):
    assert_same_results(*tangle(seed))


@settings(max_examples=4 * settings().max_examples)
@given(seeds, st.data())
def test_any_pass_that_claims_to_keeps_them(seed, data):
    changing = {name for r in REWRITES if r.effect > Effect.ROUNDING for name in r.names}
    names = sorted({name for r in REWRITES for name in r.names} - changing)
    try:
        assert_same_results(*tangle(seed), data.draw(st.lists(st.sampled_from(names), max_size=25)))
    except roundel.OptionError as error:
        assert "undo each other" in str(error)  # noqa: PT017 (only some choices do)


def test_a_reshape_stays_before_a_constant_that_enlarges_its_result():
    sketch = Sketch()
    row = sketch.add("RESHAPE", sketch.given(np.float32([1, 2, 3])), np.int32([1, 3]))
    case = sketch.case(sketch.add("ADD", np.arange(6, dtype=np.float32).reshape(2, 3), row))
    result = assert_same_results(*case, ["forward_reshape_to_unaryop"])
    assert [node.op for node in result.main.nodes] == ["RESHAPE", "ADD"]


@given(seeds)
def test_a_session_keeps_them(seed):
    assert_native_agrees(*tangle(seed), ["host"])


def test_random_graphs_give_the_passes_work():
    log = Log()
    for seed in range(40):
        optimized(tangle(seed).model, log=log)
    assert len(Counter(log.applied)) >= 10


def _padded_out():
    sketch = Sketch(dtype=F32)
    x = sketch.add("SOFTMAX", sketch.add("ADD", sketch.operand([2, 3]), ZEROS))
    sketch.add("TANH", x)
    return sketch.case(sketch.add("ADD", ZEROS, x, name="result"))


def test_outputs_signatures_and_metadata_are_kept():
    model, inputs = _padded_out()
    signature = Signature("go", 0, (("x", *model.main.inputs),), (("y", *model.main.outputs),))
    model = replace(model, signatures=(signature,), metadata=(("note", b"kept"),))
    result = assert_same_results(model, inputs)
    assert operators(result) == {"SOFTMAX": 1}
    assert result.signatures[0].outputs == (("y", *result.main.outputs),)
    assert result.metadata == model.metadata


def test_a_rule_says_why_it_declines():
    sketch = Sketch(dtype=F32)
    model, _ = sketch.case(
        sketch.add("ADD", sketch.operand([3]), ZEROS, fused_activation_function=1)
    )
    assert any("activation" in reason for reason in reasons(model, "remove_unnecessary_add"))


def test_subgraphs_are_optimized_and_state_keeps_its_order():
    def padded(s, x):
        return s.add("SOFTMAX", s.add("ADD", x, ZEROS))

    x = np.ones((2, 3), np.float32)
    for model, inputs in (
        (choice(x, padded, padded), [np.array([True]), x]),
        (counted(3, [x], lambda s, value: [padded(s, value)]), [np.int32(0), x]),
    ):
        result = assert_same_results(model, inputs)
        assert [node.op for node in result.graphs[2].nodes if node.outputs[0].rank] == ["SOFTMAX"]
    session = roundel.Session(roundel.optimize(roundel.Model(accumulator()), verify=True))
    assert session.run_many(np.float32([[1, 1], [2, 2]]))[1].tolist() == [[11, 21], [13, 23]]


def test_a_subgraph_whose_shapes_change_is_not_rewritten_for_the_first_ones():
    def turn(s, x):
        return [s.add("CONCATENATION", s.add("RESHAPE", x, np.int32([-1, 3])), x, axis=0)]

    x = np.ones((1, 3), np.float32)
    assert_same_results(counted(3, [x], turn), [np.int32(0), x])


@pytest.fixture
def rule(monkeypatch):
    before = list(REWRITES)
    yield registry.rule
    REWRITES[:] = before


def test_verify_names_the_first_pass_that_changes_a_result(rule):
    @rule("careless", Sub)
    def careless(op, g):
        return g.add("ADD", op.a, op.b)

    sketch = Sketch(dtype=F32)
    x = sketch.operand([3])
    for op in ("ADD", "ADD", "SUB", "ADD", "ADD"):
        x = sketch.add("TANH", sketch.add(op, x, ZEROS + (op == "SUB")))
    model, inputs = sketch.case(x)
    for verify in (True, [inputs]):
        with pytest.raises(
            roundel.VerificationError, match=r"pass careless .* output 'tanh9' differs"
        ):
            roundel.optimize(
                roundel.Model(model), ["remove_unnecessary_add", "careless"], verify=verify
            )


def test_verify_does_not_pass_on_results_that_are_all_nan():
    sketch = Sketch(dtype=F32)
    x = sketch.add("SUB", np.float32([-1, -1]), sketch.add("ABS", sketch.operand([2])))
    with pytest.raises(roundel.InputError, match="no numbers on random inputs"):
        roundel.optimize(roundel.Model(sketch.model(sketch.add("SQRT", x))), verify=True)


def test_passes_that_undo_each_other_are_stopped(rule, monkeypatch):
    monkeypatch.setattr("roundel.passes.engine.driver._MAX_REWRITES_PER_NODE", 5)
    rule("there", Add)(lambda op, g: g.add("SUB", op.a, -op.b.value))
    rule("back", Sub)(lambda op, g: g.add("ADD", op.a, -op.b.value))
    sketch = Sketch(dtype=F32)
    model = sketch.model(sketch.add("ADD", sketch.operand([3]), ZEROS + 1))
    with pytest.raises(roundel.OptionError, match=r"passes \w+ and \w+ undo each other"):
        roundel.optimize(roundel.Model(model), ["there", "back"])


def test_pass_names_as_users_type_them():
    model = roundel.Model(_padded_out().model)
    assert operators(roundel.optimize(model, "--Remove-Unnecessary-Add")._ir) == {"SOFTMAX": 1}
    with pytest.raises(roundel.OptionError, match="did you mean 'remove_unnecessary_add"):
        roundel.optimize(model, ["remove_unecessary_add"])


def test_the_command_says_what_changed(tmp_path):
    model, inputs = _padded_out()
    source, result = tmp_path / "in.circle", tmp_path / "out.tflite"
    roundel.Model(model).save(source)
    np.save(tmp_path / "x.npy", inputs[0])

    def command(*more):
        done = CliRunner().invoke(
            app, ["optimize", str(source), "-o", str(result), *map(str, more)]
        )
        assert done.exit_code == 0, done.output
        return done.output

    report = json.loads(command("--json", "-i", tmp_path / "x.npy"))
    assert report["passes"] == {"remove_unnecessary_add": 2, "remove_dead_nodes": 1}
    assert (report["operators"]["ADD"], report["nodes"], report["verified"]) == (
        [2, 0],
        [4, 1],
        True,
    )
    assert_agree(roundel.Session(result).run(*inputs), interpret(model, inputs))
    assert "same on random inputs" in command("--verify", "--pass", "fold_cast,fuse_gelu")
    assert "fuse_bcq" in command("--list")

    sketch = Sketch(dtype=F32)
    model, inputs = sketch.case(sketch.add("MUL", sketch.operand([3]), np.float32([0, 2, 0])))
    roundel.Model(model).save(source)
    command("--sparsify-tensor", "mul0_1", "--sparsify-format", "S")
    assert any("sparsity" in tensor.extras for tensor in roundel.load(result)._ir.main.tensors)
    assert_agree(roundel.Session(result).run(*inputs), interpret(model, inputs))


def test_a_model_that_no_pass_changes_is_untouched():
    sketch = Sketch(dtype=F32)
    model = sketch.model(sketch.add("SOFTMAX", sketch.operand([2, 3])))
    assert roundel.optimize(roundel.Model(model))._ir.graphs == Model(model.graphs).graphs


@pytest.mark.parametrize("dtype", [F32, I8])
def test_litert_runs_a_saved_convolution_that_had_no_bias(dtype, tmp_path):
    sketch = Sketch(dtype=dtype)
    x = sketch.weighted("CONV_2D", sketch.operand([1, 3, 3, 2]), [4, 2, 2, 2], bias=False)
    x = sketch.weighted("DEPTHWISE_CONV_2D", x, [1, 2, 2, 4], bias=False)
    model, inputs = sketch.case(sketch.add("BROADCAST_TO", x, np.int32([2, 3, 3, 4])))
    roundel.Model(model).save(tmp_path / "model.tflite")
    theirs = litert_reference((tmp_path / "model.tflite").read_bytes(), inputs)
    assert_agree(theirs, interpret(model, inputs))
