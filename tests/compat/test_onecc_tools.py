"""Each of ONE's tools produces what it does in ONE."""

import json
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel.compat.onecc.plan import TOOLS
from roundel.ops.core.fused_activation import Activation
from tests.support.engines import assert_agree, interpret
from tests.support.models.onnx_models import onnxruntime_session, write_onnx
from tests.support.onecc import MODEL, SAMPLES, ops, read
from tests.support.sketch import F32, Sketch

QUANTIZE = "quantize -i model.circle -o q.circle -d data.h5"


@pytest.fixture
def lab(desk):
    desk.add_samples()
    return desk


def tensors(path):
    return {tensor.name: tensor for tensor in read(path).main.tensors}


def types(path):
    return {node.outputs[0].name: node.outputs[0].dtype for node in read(path).main.nodes}


def test_each_command_has_help_with_an_example(desk):
    for command in ["", *(name[4:].replace("-", " ") for name in TOOLS), "create-quant-dataset"]:
        shown = " ".join(desk.passes(f"{command} --help").out.split())
        assert f"Example: roundel onecc {command}" in shown


def test_tensorflow_gets_the_names_and_shapes(desk):
    desk.passes("import tf -i model.pb -I a,b -s 1,4:2 -O y -o m.circle --save_intermediate")
    desk.passes("import tf -i bin --saved_model --v2 -o n.circle")
    assert desk.tensorflow.calls == [
        ("v1", "model.pb", ["a", "b"], ["y"], {"a": [1, 4], "b": [2]}),
        ("v2", "bin"),
    ]
    assert Path("m.tflite").read_bytes() == Path("model.tflite").read_bytes()
    assert not Path("n.tflite").exists()
    assert_agree(interpret(read("m.circle"), SAMPLES[:1]), interpret(MODEL, SAMPLES[:1]))


def test_tensorflows_absence_and_failures_are_told(desk, monkeypatch):
    line = "import tf -I a -O y -o m.circle -i"
    assert "TensorFlow cannot convert model.circle: " in desk.fails(f"{line} model.circle")
    assert "input_arrays lists 1 and input_shapes 2" in desk.fails(f"{line} model.pb -s 1:2")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert "needs TensorFlow, which is not installed" in desk.fails(f"{line} model.pb")


def test_binary_codes_reach_the_pass(desk, rng):
    line = "import bcq -i bcq.pb -I Placeholder -O MatMul -o a.circle"
    desk.passes(line)
    desk.passes("optimize -i a.circle -o b.circle --fuse_bcq")
    x = [rng.normal(size=(1, 32)).astype(np.float32)]
    assert "BCQ_FULLY_CONNECTED" in ops("b.circle")
    assert_agree(interpret(read("b.circle"), x), interpret(read("a.circle"), x)[1:2])
    Path("bcq.pb").write_text(Path("bcq.pb").read_text().replace("alpha", "beta"))
    assert "incomplete without the node 'w/bcqinfo_alpha'" in desk.fails(line)


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("LSTM", 4)])
def test_onnx_layers_are_unrolled_on_request(desk, op, gates, rng):
    w, r, x = (
        rng.normal(size=shape).astype(np.float32)
        for shape in ((2, 2 * gates, 5), (2, 2 * gates, 2), (3, 1, 5))
    )
    layer = f'y, h = {op} <hidden_size=2, direction="bidirectional"> (x, w, r)'
    text = f"g (float[3,1,5] x) => (float[3,2,1,2] y, float[2,1,2] h) {{ {layer} }}"
    path = write_onnx(Path("m.onnx"), text, w=w, r=r)
    desk.passes("import onnx -i m.onnx -o a.circle")
    desk.passes(f"import onnx -i m.onnx -o b.circle --unroll_{op.lower()}")
    assert ("WHILE" in ops("a.circle"), "WHILE" in ops("b.circle")) == (True, False)
    assert_agree(interpret(read("b.circle"), [x]), onnxruntime_session(path)(x))


def test_an_onnx_model_gets_one_batch_and_nhwc_on_request(desk):
    desk.add_onnx()
    desk.passes("import onnx -i model.onnx -o a.circle --dynamic_batch_to_single_batch")
    line = "optimize -i a.circle -o b.circle --nchw_to_nhwc_input_shape"
    assert "no effect without convert_nchw_to_nhwc" in desk.passes(line).err
    assert read("b.circle").main.inputs[0].shape == (1, 3, 4, 4)
    desk.passes(f"{line} --convert_nchw_to_nhwc")
    assert read("b.circle").main.inputs[0].shape == (1, 4, 4, 3)


def test_the_rewrites_that_one_makes_unasked(desk):
    sketch = Sketch(dtype=F32)
    x = sketch.add("PAD", sketch.operand([1, 2, 2, 1]), np.int64([[0, 0], [1, 0], [1, 0], [0, 0]]))
    options = {"before": [np.int32([1, 6, 3, 2])], "fused_activation_function": Activation.RELU6}
    model, inputs = sketch.case(
        sketch.weighted("TRANSPOSE_CONV", x, [2, 3, 3, 1], stride_h=2, **options)
    )
    roundel.Model(model).save("a.circle")
    desk.passes("optimize -i a.circle -o b.circle")
    desk.passes("optimize -i a.circle -o c.circle --exp_disable_sep_transposeconv_actfunc")
    assert ops("b.circle") == [*ops("c.circle"), "RELU6"]
    assert read("b.circle").main.nodes[0].inputs[1].dtype == "int32"
    assert_agree(interpret(read("b.circle"), inputs), interpret(model, inputs))


def test_profile_data_leads_back_to_the_first_model(lab):
    lab.passes("optimize -i model.circle -o a.circle -p -O1")
    lab.passes("quantize -i a.circle -o b.circle -d data.h5 -p --input_type float32")
    lab.passes("optimize -i b.circle -o c.circle")
    tables = dict(read("b.circle").metadata)
    assert tables["ONE_source_table"].startswith(struct.pack("<3I", 4, 0, 5) + b"conv\0")
    rows = np.frombuffer(tables["ONE_op_table"], np.uint32)[1:].reshape(-1, 3).tolist()
    assert rows[-2:] == [[2, 1, 2], [3, 1, 3]]
    assert read("c.circle").metadata == ()


@pytest.mark.parametrize("mode", ["percentile", "moving_average"])
def test_scales_follow_ones_formulas(lab, mode):
    lab.passes(f"{QUANTIZE} --mode {mode} --save_intermediate")
    lows, highs = SAMPLES.min(axis=(1, 2, 3, 4)), SAMPLES.max(axis=(1, 2, 3, 4))
    low, high = np.percentile(lows, 1), np.percentile(highs, 99)
    if mode == "moving_average":
        low = 0.9 * lows[:16].min() + 0.1 * lows[16:].min()
        high = 0.9 * highs[:16].max() + 0.1 * highs[16:].max()
    conv = read("q.circle").main.nodes[0]
    x, weights, _ = conv.inputs
    assert (x.dtype, x.zero_point) == ("uint8", round(-255 * low / (high - low)))
    assert x.scale == pytest.approx((high - low) / 255, rel=1e-6)
    assert weights.scales == pytest.approx([np.ptp(MODEL.main.nodes[0].inputs[1].value) / 255])

    # Calibration saw the rounded weights.
    rounded = read("model.weights_fake_quant.circle")
    steps = rounded.main.nodes[0].inputs[1].value / weights.scale + weights.zero_point
    np.testing.assert_allclose(steps, weights.value, atol=1e-3)
    greatest = [interpret(rounded, [sample])[0].max() for sample in SAMPLES]
    recorded = tensors("model.minmax_recorded.circle")["scores"].quantization
    if mode == "percentile":
        assert recorded.maximum == pytest.approx([np.percentile(greatest, 99)], rel=1e-5)


def test_every_form_of_data_gives_the_same_model(lab):
    lab.passes(QUANTIZE)
    lab.passes("create-quant-dataset -i rawdata -l data.txt -p raw.h5")
    for data in ("data.txt -f filelist", "raw -f dir", "raw.h5"):
        lab.passes(f"quantize -i model.circle -o other.circle -d {data}")
        assert Path("other.circle").read_bytes() == Path("q.circle").read_bytes()
    assert not list(Path().glob("model.*.circle"))


def test_types_come_from_the_keys_and_then_from_the_configuration(lab):
    layers = [{"name": "scores", "dtype": "uint8", "granularity": "channel"}]
    config = {"default_quantization_dtype": "int16", "default_granularity": "channel"}
    Path("c.json").write_text(json.dumps(config | {"layers": layers}))
    lab.passes(f"{QUANTIZE} --quant_config c.json --output_type float32 --TF-style_maxpool")
    found, model = tensors("q.circle"), read("q.circle")
    assert (found["conv"].dtype, found["scores"].dtype) == ("int16", "uint8")
    assert model.main.outputs[0].dtype == "float32"
    assert found["pool"].scale == found["relu"].scale
    lab.passes(f"{QUANTIZE} --quant_config c.json --quantized_dtype uint8 --save_min_max")
    conv = tensors("q.circle")["conv"]
    assert (conv.dtype, conv.quantization.minimum.size) == ("uint8", 1)


def test_the_result_is_evaluated_through_its_fake_quantized_form(lab):
    prints = "--print_mae --print_mse --print_mape --print_top5_match"
    shown = lab.passes(f"{QUANTIZE} --evaluate_result --test_data data.h5 {prints}").out
    lab.passes("quantize -i q.circle -o f.circle --fake_quantize")
    faked, plain = (roundel.Session(n).run_many(SAMPLES)[0] for n in ("f.circle", "model.circle"))
    figures = dict(line.split(" for scores is ") for line in shown.splitlines()[1:])
    assert list(figures) == ["MAE", "MAPE", "MSE", "Mean Top-5 match ratio"]
    assert float(figures["MAE"]) == pytest.approx(np.abs(faked - plain).mean(), rel=1e-3)
    assert shown in Path("q.circle.log").read_text()


def test_bisection_widens_the_side_that_it_is_told_or_that_visq_blames(lab):
    sketch = Sketch(dtype=F32)
    front = sketch.add("ADD", sketch.operand([1, 4, 4, 3]), np.float32([1, 2, 3]), name="front")
    back = sketch.add("SUB", front, np.float32([3, 1, 2]), name="back")
    roundel.Model(sketch.model(back)).save("model.circle")
    line = f"{QUANTIZE} --ampq --ampq_qerror_ratio 0.99 --input_type float32 --output_type float32"
    lab.passes(f"{line} --bisection_type i16_back --save_intermediate")
    assert (types("q.circle")["front"], types("q.circle")["back"]) == ("uint8", "int16")
    assert "back" in Path("FinalConfiguration.mpq.json").read_text()
    Path("v.json").write_text('{"error": [{"front": 9, "back": 1}]}')
    lab.passes(f"{line} --ampq_bisection_visq v.json")
    assert types("q.circle")["front"] == "int16"


def test_a_pattern_is_widened(desk):
    sketch = Sketch(dtype=F32)
    roundel.Model(sketch.model(sketch.add("SOFTMAX", sketch.operand([1, 8])))).save("a.circle")
    desk.passes("optimize -i a.circle -o b.circle --decompose_softmax")
    pattern = "--ampq --ampq_algorithm pattern --u8_softmax_with_s16_sub_exp"
    desk.passes(f"quantize -i b.circle -o c.circle {pattern}")
    wide = {n.op for n in read("c.circle").main.nodes if n.outputs[0].dtype == "int16"}
    assert wide == {"QUANTIZE", "SUB", "EXP"}


def test_parameters_are_forced_copied_and_requantized(lab):
    lab.passes(f"{QUANTIZE} --quantized_dtype int8")
    for line in (
        "--force_quantparam --tensor_name conv --scale 0.25 --zero_point -3",
        "--copy_quantparam --src_tensor_name conv --dst_tensor_name scores",
        "--requantize --input_model_dtype int8 --quantized_dtype uint8",
    ):
        lab.passes(f"quantize -i q.circle -o q.circle {line}")
    scores = tensors("q.circle")["scores"]
    assert (scores.dtype, scores.scale, scores.zero_point) == ("uint8", 0.25, 125)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--mode percentil", 2, "did you mean 'percentile'?"),
        ("--min_percentile 0,5", 2, "'0,5' is not a number"),
        ("--max_percentile 101", 2, "101"),
        ("--force_quantparam --tensor_name a --scale 1", 2, "needs tensor_name, scale, zero_point"),
        ("--requantize", 2, "requantize needs input_model_dtype=int8"),
        ("--quantized_dtype int16 --granularity layer", 1, "use `channel`"),
        ("--evaluate_result --test_data absent.h5", 1, "cannot read absent.h5"),
    ],
)
def test_quantize_refuses(lab, options, status, message):
    assert message in lab.fails(f"{QUANTIZE} {options}", status)
    assert not Path("q.circle").exists()
