"""`quantize` to q4_0, q8_0 and binary codes, on whole models."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import roundel
from roundel.api.model import ir_of
from roundel.ir import DType, Signature, Symbol
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.inference import check_model
from roundel.passes.engine.build_helpers import int32
from tests.support.models.control_flow import counted
from tests.support.models.llama import inputs_for, tiny_llama
from tests.support.quantizing import normal, perceptron, random_layers, relative_error

F32, Q4, Q8 = DType.FLOAT32, DType.GGML_Q4_0, DType.GGML_Q8_0
PERCEPTRON = perceptron(*random_layers(64, 32, 10))
TEXT = "The quick brown fox jumps over the lazy dog, and the dog does not mind at all. " * 4


def run(model, *inputs):
    return roundel.Session(model, engine="reference").run(*inputs)[0]


def nodes(model, op):
    return [node for node in ir_of(model).main.nodes if node.op == op]


def operators(model):
    return " ".join(node.op for node in ir_of(model).main.nodes)


def row_bits(node):
    return np.repeat(*node.inputs[-1].value.T)


def assert_near(model, original, *inputs, error=0.02):
    check_model(ir_of(model))
    got, wanted = run(model, *inputs), run(original, *inputs)
    assert got.shape == wanted.shape
    assert np.linalg.norm(got - wanted) <= error * np.linalg.norm(wanted)


def dense(shape, weights, bias=None, **options):
    b = GraphBuilder()
    return roundel.Model(
        b.model(b.add("FULLY_CONNECTED", b.input(F32, shape), weights, bias, **options))
    )


def embedder(table, head=None):
    b = GraphBuilder()
    x = b.add("GATHER", table, b.input(DType.INT32, [1, Symbol("n").dim]))
    x = b.add("FULLY_CONNECTED", x, normal(64, 64, seed=2) / 8, None, keep_num_dims=True)
    x = b.add("TANH", x)
    y = x if head is None else b.add("FULLY_CONNECTED", x, head, None, keep_num_dims=True)
    return roundel.Model(b.model(y))


@given(
    st.lists(st.sampled_from([2, "a", "b"]), max_size=3),
    st.sampled_from([5, 32, 70, 128]),
    st.sampled_from([None, 32, 64]),
    st.sampled_from([Activation.NONE, Activation.RELU6, Activation.TANH]),
    st.booleans(),
    st.booleans(),
)
def test_any_dense_layer_keeps_its_meaning(leading, columns, group, activation, keeps, biased):
    shape = [Symbol(n).dim if isinstance(n, str) else n for n in leading]
    original = dense(
        [*shape, columns],
        normal(7, columns) / 10,
        normal(7) if biased else None,
        keep_num_dims=keeps,
        fused_activation_function=activation,
    )
    model = roundel.quantize(original, to="bcq4", bits=8, group=group, optimize=False)
    assert not nodes(model, "FULLY_CONNECTED")
    assert bool(nodes(model, "SHAPE")) == (keeps and len(leading) - leading.count(2) > 1)
    assert_near(model, original, normal(*({"a": 3, "b": 4}.get(n, n) for n in leading), columns))


def test_groups_have_the_form_that_the_compiler_fuses(tmp_path):
    shape = [1, Symbol("n").dim, 70]
    original = dense(
        shape, normal(6, 70), normal(6), keep_num_dims=True, fused_activation_function=1
    )
    roundel.quantize(original, to="bcq3", bits=3.5, group=64).save(tmp_path / "m.circle")
    model = roundel.load(tmp_path / "m.circle")
    assert operators(model) == (
        "RESHAPE TRANSPOSE SPLIT_V BCQ_FULLY_CONNECTED BCQ_FULLY_CONNECTED ADD_N TRANSPOSE "
        "RESHAPE RELU"
    )
    first, second = nodes(model, "BCQ_FULLY_CONNECTED")
    assert first.inputs[4] is second.inputs[4]
    assert (first.inputs[3].shape, second.inputs[3]) == ((6,), None)
    assert sorted(row_bits(first)) == [3, 3, 3, 4, 4, 4]
    x = normal(1, 5, 70)
    np.testing.assert_allclose(roundel.Session(model).run(x)[0], run(model, x), atol=1e-4)


@pytest.mark.parametrize("to", ["q8_0", "bcq4"])
@pytest.mark.parametrize("flipped", [False, True])
def test_a_product_with_a_constant_is_encoded(to, flipped):
    b, matrix = GraphBuilder(), normal(1, 64, 9)
    x = b.input(F32, [2, 3, 64])
    y = b.add("BATCH_MATMUL", x, matrix.mT if flipped else matrix, adjoint_rhs=flipped)
    original = roundel.Model(b.model(y))
    model = roundel.quantize(original, to=to, optimize=False)
    assert not nodes(model, "BATCH_MATMUL")
    assert_near(model, original, normal(2, 3, 64), error=0.12)


def test_a_layer_in_a_loop_is_encoded():
    def turn(b, x):
        return [b.add("FULLY_CONNECTED", x, normal(32, 32) / 6, None, keep_num_dims=True)]

    inputs = [int32(0), normal(1, 3, 32)]
    ir = counted(2, inputs[1:], turn)
    model = roundel.quantize(roundel.Model(ir), to="bcq4", bits=8)
    assert "BCQ_FULLY_CONNECTED" in {n.op for graph in ir_of(model).graphs for n in graph.nodes}
    got, wanted = (
        roundel.Session(m, engine="reference").run(*inputs)[-1] for m in (model, roundel.Model(ir))
    )
    np.testing.assert_allclose(got, wanted, atol=0.1)


def test_half_weights_are_encoded_and_the_models_description_survives():
    b = GraphBuilder()
    weights = b.add("DEQUANTIZE", np.float16(normal(8, 32)), dtype=F32)
    x = b.input(F32, [1, 32])
    y = b.add("FULLY_CONNECTED", x, weights, None)
    signature = Signature("serve", 0, (("in", x),), (("out", y),))
    original = roundel.Model(replace(b.model(y), signatures=(signature,), metadata=(("k", b"v"),)))
    for to in ("q4_0", "bcq4"):
        model = roundel.quantize(original, to=to)
        ir = ir_of(model)
        assert "DEQUANTIZE" not in operators(model)
        assert ir.metadata == (("k", b"v"),)
        assert ir.signatures[0][2:] == ((("in", *ir.main.inputs),), (("out", *ir.main.outputs),))
        assert_near(model, original, normal(1, 32, seed=3), error=0.2)


def test_a_tied_table_stays_one_and_gets_more_bits():
    # Even where a converter has written it twice.
    original = embedder(normal(100, 64), head=normal(100, 64))
    model = roundel.quantize(original, to="q4_0")
    (lookup,), (inner, head) = nodes(model, "GATHER"), nodes(model, "FULLY_CONNECTED")
    assert lookup.inputs[0] is head.inputs[1]
    assert (inner.inputs[1].dtype, head.inputs[1].dtype) == (Q4, Q8)

    model = roundel.quantize(original, to="bcq3", group=32, compensate=False)
    lookups, products = nodes(model, "BCQ_GATHER"), nodes(model, "BCQ_FULLY_CONNECTED")
    assert [n.inputs[1] for n in lookups] == [n.inputs[2] for n in products[2:]]
    assert [set(row_bits(node)) for node in products] == [{3}, {3}, {5}, {5}]
    assert_near(model, original, int32([[0, 99, 5]]), error=0.25)


@pytest.mark.parametrize(("rows", "dtype"), [(100, Q8), (99, Q4)])
def test_a_head_of_its_own_is_known_by_its_vocabulary(rows, dtype):
    model = roundel.quantize(embedder(normal(100, 64), normal(rows, 64, seed=3)), to="q4_0")
    assert nodes(model, "GATHER")[0].inputs[0].dtype is Q4
    assert nodes(model, "FULLY_CONNECTED")[1].inputs[1].dtype is dtype


def test_tables_of_rotations_and_masks_stay_exact():
    b = GraphBuilder()
    x, places = b.input(F32, [3, 32]), b.input(DType.INT32, [3])
    cosines = np.cos(np.outer(range(9), normal(32)), dtype=np.float32)
    mask = np.triu(np.full((9, 32), -np.inf, np.float32), 1)
    y = b.add("FULLY_CONNECTED", x, normal(32, 32), None)
    y = b.add("MUL", y, b.add("GATHER", cosines, places))
    model = roundel.Model(b.model(b.add("ADD", y, b.add("GATHER", mask, places))))
    assert [n.inputs[0].dtype for n in nodes(roundel.quantize(model, to="q4_0"), "GATHER")] == [
        F32
    ] * 2


def test_data_gives_bits_to_the_rows_that_matter_and_lowers_the_error():
    (first, bias), (second, _) = random_layers(64, 32, 10)
    second[:, :16] /= 30
    original = perceptron((first, bias), (second, np.zeros(10)))
    seen, unseen = (normal(n, 12, seed=n) @ normal(12, 64, seed=2) for n in (150, 40))
    plain = roundel.quantize(original, to="bcq3")
    with ThreadPoolExecutor(2) as pool:
        model = roundel.quantize(original, iter(seen[:, None]), to="bcq3", executor=pool)
    bits = row_bits(nodes(model, "BCQ_FULLY_CONNECTED")[0])
    assert bits[:16].max() < bits[16:].min()
    assert relative_error(model, original, unseen) < relative_error(plain, original, unseen) / 2


def test_a_fisher_job_can_be_sent_to_a_worker():
    class Pickling(ThreadPoolExecutor):
        def submit(self, function, task):
            from roundel.evaluation import map_reduce

            job = pickle.loads(pickle.dumps(map_reduce._own_jobs[task.key]))
            return super().submit(lambda: [job(task.samples)])

    with Pickling(1) as pool:
        sent = roundel.quantize(PERCEPTRON, normal(20, 64), to="q4_0", executor=pool)
    here = roundel.quantize(PERCEPTRON, normal(20, 64), to="q4_0")
    np.testing.assert_array_equal(run(sent, normal(1, 64)), run(here, normal(1, 64)))


def test_a_model_of_tokens_is_calibrated_without_data():
    table = normal(100, 64) * np.float32([30] * 3 + [1] * 61)
    original, tokens = embedder(table / 30), int32([range(100)])
    errors = [
        np.linalg.norm(
            run(roundel.quantize(original, to="bcq3", compensate=c), tokens) - run(original, tokens)
        )
        for c in (None, False)
    ]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize(
    ("weights", "to", "message"),
    [
        (np.float32([[1] * 31 + [np.nan]]), "bcq2", "holds NaN"),
        (np.float32([[1] * 31 + [-np.inf]]), "q8_0", "holds infinity"),
        (np.float32([[1] * 31 + [1e6]]), "q4_0", "1e\\+06 needs a scale beyond float16"),
        (normal(4, 32) / 1e9, "q8_0", "too small for float16 scales"),
        (normal(4, 40), "q4_0", "nothing for q4_0 to encode: .* rows of 40 are no multiple of 32"),
    ],
)
def test_weights_that_cannot_be_encoded_are_refused(weights, to, message):
    with pytest.raises(roundel.RoundelError, match=message) as raised:
        roundel.quantize(dense([1, weights.shape[1]], weights), to=to)
    assert "FULLY_CONNECTED" in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "bcq5"}, "did you mean 'bcq"),
        ({"to": "bcq3", "bits": 0.5}, "from 1 to 8"),
        ({"to": "bcq3", "head_bits": float("nan")}, "from 1 to 8"),
        ({"to": "bcq3", "group": 48}, "multiple of 32"),
        ({"to": "q4_0", "group": 32}, "only for binary codes"),
        ({"bits": 3}, "only for binary codes"),
        ({"to": "q8_0", "budget": 0.1}, "`budget` does not go with q8_0"),
        ({"to": "bcq1", "granularity": "layer"}, "`granularity` does not go"),
        ({"to": "q4_0", "compensate": True}, "needs data"),
        ({"to": "bcq2", "data": np.full((2, 64), 3e38, np.float32)}, "sample.*(infinity|NaN)"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, message):
    with pytest.raises(roundel.RoundelError, match=message):
        roundel.quantize(PERCEPTRON, **options)


def test_the_command_reports_size_bits_error_and_what_it_left(cli):
    perceptron(*random_layers(64, 20, 10)).save("float.circle")
    np.save("data.npy", normal(20, 64))
    status, out, err = cli("quantize float.circle -o out.circle --to Q4_0 --data data.npy")
    assert (status, err) == (0, "")
    for part in ("rows of 20 are no multiple", "Wrote out.circle", "4.50 bits", "on 20 samples"):
        assert part in out
    status, _, err = cli("quantize float.circle -o out.tflite --to bcq2")
    assert (status, "TFLite has no bcq2" in err) == (1, True)
    status, _, err = cli("quantize out.circle -o again.circle --to bcq1 --data data.npy")
    assert (status, "bcq1 has ruined the model" in err) == (0, True)


def test_a_language_model_takes_a_text(cli, tmp_path):
    llama = tiny_llama(tmp_path / "llama", num_hidden_layers=1, max_position_embeddings=300)
    roundel.Model(llama.model()).save("float.circle")
    Path("text.txt").write_text(TEXT)
    status, out, err = cli("quantize float.circle -o out.circle --to bcq4 --data text.txt --json")
    assert (status, err) == (0, "")
    report = json.loads(out)
    before, after = report["text"]["perplexity"]
    assert after == pytest.approx(before, rel=0.1)
    assert 4 < report["bits_per_weight"] < 7
    with pytest.raises(roundel.OptionError, match="w4 cannot be calibrated on a text"):
        roundel.quantize("float.circle", "text.txt", "w4")

    tokens = list(TEXT[:40].encode())
    plain = roundel.quantize("float.circle", to="bcq4", compensate=False, head_bits=4.5)
    careful, rough = (
        np.linalg.norm(run(model, *inputs_for(tokens))[0] - llama.logits(tokens))
        for model in ("out.circle", plain)
    )
    assert careful < rough


def test_an_operator_that_blocks_the_gradient_is_named_in_a_warning():
    b = GraphBuilder()
    dense = b.add("FULLY_CONNECTED", b.input(DType.FLOAT32, [1, 32]), normal(8, 32), None)
    model = roundel.Model(b.model(b.add("MATRIX_DIAG", dense)))
    samples = [[normal(1, 32, seed=seed)] for seed in range(4)]

    with pytest.warns(UserWarning, match="MATRIX_DIAG.* has no derivative"):
        roundel.quantize(model, samples, "bcq4")
