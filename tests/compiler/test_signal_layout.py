"""1-D convolutions of long signals, which the compiler lays out as columns."""

import numpy as np
import pytest

import roundel
from roundel.compiler.pipeline import run_stages_as_declared
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from tests.support.engines import assert_agree
from tests.support.models.onnx_models import onnxruntime_session, write_onnx

VOCODER = """g (float[{batch}, 6, {length}] x, float[1, 8, 1] style) => (float y, float up) {{
    up = ConvTranspose<strides=[2], pads=[1, 1]>(x, spread)
    normal = InstanceNormalization(up, gain, gain)  styled = Mul(normal, style)  snake = Sin(styled)
    dilated = Conv<dilations=[3], pads=[6, 6]>(snake, wide)  sum = Add(dilated, up)
    causal = Pad(sum, pads)  mixed = Conv<group=8, strides=[2]>(causal, each)  y = Tanh(mixed) }}"""


def floats(*shape):
    return np.random.default_rng(shape).normal(0, 0.4, shape).astype(np.float32)


def vocoder(folder, **dims):
    weights = {"spread": floats(6, 8, 4), "wide": floats(8, 8, 5), "each": floats(8, 1, 3)}
    text = VOCODER.format(**dims)
    return write_onnx(folder / "m.onnx", text, gain=floats(8), pads=[0, 0, 2, 0, 0, 0], **weights)


@pytest.mark.parametrize(
    ("batch", "length", "sizes"), [("b", "n", [(1, 1), (2, 9), (1, 3001)]), (2, 1030, [(2, 1030)])]
)
def test_a_vocoder_gives_what_onnxruntime_does(tmp_path, batch, length, sizes):
    path = vocoder(tmp_path, batch=batch, length=length)
    session, judge = roundel.Session(path), onnxruntime_session(path)
    for count, samples in sizes:
        inputs = floats(count, 6, samples), floats(1, 8, 1)
        assert_agree(session.run(*inputs), judge(*inputs))


def test_operators_fuse_with_its_layers_and_transposes_stay_at_its_ends(tmp_path):
    graph = link(roundel.load(vocoder(tmp_path, batch="b", length="n"))._ir)
    stages = run_stages_as_declared(graph, TARGETS["portable"])
    steps = ["+".join(step.info.operators) for step in stages.lowered.steps]
    assert {"CONV_2D+ADD", "PAD+DEPTHWISE_CONV_2D+TANH"} <= set(steps), steps
    assert steps.count("TRANSPOSE") == 3
