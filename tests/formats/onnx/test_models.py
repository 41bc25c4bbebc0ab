"""Imported models against onnxruntime, in both engines and in LiteRT."""

import numpy as np
import pytest

import roundel
from tests.support.engines import assert_agree
from tests.support.models.onnx_models import (
    assert_imports,
    onnxruntime_session,
    operators,
    run_litert,
    write_onnx,
)
from tests.support.tools import package

EXPORTED = ["resnet_like", "mobilenet_like", "bert_like", "vit_like", "llama_like"]


def floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("name", [*EXPORTED, "llama_like_rmsnorm", "dynamic_seq"])
def test_exported_models_give_pytorchs_outputs(name, corpus, tmp_path):
    model = roundel.load(corpus / "exported" / f"{name}.onnx")
    model.save(tmp_path / "saved.tflite")
    session = roundel.Session(model, engine="reference")
    with np.load(corpus / "exported" / f"{name}.npz") as stored:
        for number in sorted({key.split("_")[0][2:] for key in stored if key.startswith("in")}):
            inputs, expected = (
                [stored[f"{side}{number}_{n}"] for n in range(len(ports))]
                for side, ports in (("in", model.inputs), ("out", model.outputs))
            )
            assert_agree(session.run(*inputs), expected)
            assert_agree(run_litert(tmp_path / "saved.tflite", inputs), expected, "LiteRT")


def test_minilm_matches_onnxruntime_at_several_sizes(corpus, rng):
    path = package("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session, judge = roundel.Session(path), onnxruntime_session(path)
    for shape in [(1, 7), (3, 16), (2, 33)]:
        mask = np.ones(shape, np.int64)
        mask[-1, shape[1] // 2 :] = 0
        inputs = rng.integers(0, 30_000, shape), mask, rng.integers(0, 2, shape)
        assert_agree(session.run(*inputs), judge(*inputs))


def test_dynamic_dimensions_keep_their_names_and_a_computed_shape_is_a_constant(path, rng):
    text = """g (float[batch, 4, 6] x, float[batch, 24] z)
        => (float[batch, 24] y, float[batch, 24] z) {
        shape = Shape(x)  rows = Gather(shape, first)  asked = Concat<axis=0>(rows, rest)
        flat = Reshape(x, asked)  y = Add(flat, z) }"""
    write_onnx(path, text, first=[0], rest=[-1])
    model = assert_imports(path, *([floats(rng, n, 4, 6), floats(rng, n, 24)] for n in (1, 3)))
    assert [port.name for port in (*model.inputs, *model.outputs)] == ["x", "z", "y", "z"]
    assert {str(port.shape[0]) for port in (*model.inputs, *model.outputs)} == {"batch"}
    assert "SHAPE" not in operators(model)


@pytest.mark.parametrize(
    ("node", "filters"),
    [
        ("Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)", (6, 4, 3, 3)),
        ('Conv<auto_pad="SAME_UPPER", strides=[2,1], group=4>(x, w)', (8, 1, 2, 3)),
        ("Conv<pads=[0,2,1,0], dilations=[2,1], group=2>(x, w, b)", (6, 2, 2, 2)),
        (
            "ConvTranspose<pads=[1,0,0,1], strides=[2,3], output_padding=[1,1]>(x, w, b)",
            (4, 6, 3, 3),
        ),
        ("ConvTranspose<strides=[2,2], dilations=[1,2], group=2>(x, w, b)", (4, 3, 3, 2)),
        ("MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)", ()),
        ("AveragePool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1], ceil_mode=1>(x)", ()),
        ("AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)", ()),
        ('Resize<mode="linear">(x, , scales)', ()),
        (
            'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x,,scales)',
            (),
        ),
        ("Resize(x, , scales)", ()),
    ],
)
@pytest.mark.parametrize("dims", ["2, 4, 8, 7", "n, 4, height, width"])
def test_windows_on_fixed_and_dynamic_images(node, filters, dims, path, rng):
    text = f"g (float[{dims}] x) => (float[?, ?, ?, ?] y) {{ y = {node} }}"
    write_onnx(
        path, text, w=floats(rng, *filters), b=floats(rng, 6), scales=np.float32([1, 1, 2, 3])
    )
    assert_imports(path, [floats(rng, 2, 4, 8, 7)])


@pytest.mark.parametrize(("op", "gates"), [("LSTM<", 4), ("GRU<linear_before_reset=1,", 3)])
def test_recurrent_layers_with_lengths_in_both_directions(op, gates, path, rng):
    text = f"""g (float[steps, batch, 3] x, int32[batch] n) => (float[?,?,?,?] y, float[?,?,?] h) {{
        y, h = {op} hidden_size=5, direction="bidirectional">(x, w, r, b, n) }}"""
    weights = {"w": (2, 5 * gates, 3), "r": (2, 5 * gates, 5), "b": (2, 10 * gates)}
    write_onnx(path, text, **{name: floats(rng, *shape) for name, shape in weights.items()})
    assert_imports(
        path, [floats(rng, 4, 2, 3), np.int32([4, 2])], [floats(rng, 2, 1, 3), np.int32([2])]
    )


def test_if_inside_a_loop_reads_outer_values(path, rng):
    text = """g (float[3] x, int64 turns, float bound) => (float[3] last, float[?, 3] all) {
        last, all = Loop(turns, yes, x) <body = b (int64 i, bool on, float[3] v)
            => (bool more, float[3] next, float[3] seen) {
          half = Mod(i, two)  odd = Cast<to=9>(half)
          next = If(odd) <then_branch = t () => (float[3] a) { a = Add(v, x) },
                          else_branch = e () => (float[3] b) { b = Add(v, v) }>
          peak = ReduceMax<keepdims=0>(next)  more = Less(peak, bound)  seen = Identity(v) }> }"""
    write_onnx(path, text, yes=True, two=2)
    x = np.float32([1, 2, 3])
    assert_imports(path, *([x, np.array(n), np.array(40, np.float32)] for n in (3, 100)))


def test_negative_indices_wrap_and_others_out_of_range_are_refused(path, rng):
    write_onnx(path, "g (float[n, 2] x, int64[3] i) => (float[3, 2] y) { y = Gather(x, i) }")
    x = floats(rng, 4, 2)
    assert_imports(path, [x, np.int64([-1, 0, -4])])
    with pytest.raises(roundel.InputError, match="holds index"):
        roundel.Session(path).run(x, np.int64([0, 0, -5]))


def test_a_spelled_out_gelu_in_a_local_function_is_one_operator(path, rng):
    text = """g (float[64] x) => (float[64] y) { y = local.gelu<root = 1.4142135>(x) }
        <domain: "local", opset_import: ["": 20]> gelu <root> (x) => (y) {
          r = Constant<value_float: float = @root>()  one = Constant<value_float=1.0>()
          half = Constant<value_float=0.5>()
          d = Div(x, r)  e = Erf(d)  s = Add(e, one)  m = Mul(x, s)  y = Mul(m, half) }"""
    assert operators(assert_imports(write_onnx(path, text), [floats(rng, 64) * 3])) == ["GELU"]


def test_a_table_cut_to_a_dynamic_length_needs_one_compile(path, rng, compiles):
    text = """g (float[batch, steps, 4] x) => (float[batch, steps, 4] y) {
        n = Shape<start=1, end=2>(x)  rows = Slice(table, zero, n)  y = Add(x, rows) }"""
    table = floats(rng, 64, 4)
    session = roundel.Session(write_onnx(path, text, table=table, zero=[0]))
    for batch, steps in [(1, 5), (3, 64), (2, 9)]:
        x = floats(rng, batch, steps, 4)
        assert_agree(session.run(x), [x + table[:steps]])
    assert len(compiles) == 1
    with pytest.raises(roundel.InputError, match="has 64 entries"):
        session.run(floats(rng, 1, 65, 4))


def test_a_length_is_divided_in_a_type_that_litert_has(path, rng):
    text = """g (float[2, n] x) => (float[2, ?] y) {
        n = Shape<start=1>(x)  half = Div(n, two)  y = Slice(x, half, n, one) }"""
    assert_imports(
        write_onnx(path, text, one=[1], two=[2]), [floats(rng, 2, 7)], [floats(rng, 2, 4)]
    )


def test_a_log_probability_near_zero_keeps_its_digits(path):
    write_onnx(path, "g (float[2, 3] x) => (float[2, 3] y) { y = LogSoftmax(x) }")
    (y,) = roundel.Session(path).run(np.float32([[0, -18, -np.inf], [5, 5, -90]]))
    np.testing.assert_allclose(y[:, 0], [-np.exp(-18), -np.log(2)], rtol=1e-5)
