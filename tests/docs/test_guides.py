"""Each page of docs/guides works as it is written, on tiny stand-ins for its models and data."""

import ctypes
import re
from pathlib import Path

import numpy as np

import roundel
from tests.support.firmware import rig_for
from tests.support.guides import GUIDES, follow
from tests.support.models.llama import tiny_llama
from tests.support.models.onnx_models import onnxruntime_session, write_onnx
from tests.support.onecc import SAMPLES
from tests.support.sketch import F32, Sketch
from tests.support.tools import package, program

BRIEFLY = {"--seconds 2": "--seconds 0.01"}
CLASSIFIER = """g (float[1,3,224,224] x) => (float[1,10] logits) {
    features = Conv<strides = [32, 32]>(x, filters)
    active = Relu(features)
    pooled = GlobalAveragePool(active)
    row = Flatten(pooled)
    logits = Gemm<transB = 1>(row, weights)
}"""


def test_every_guide_has_a_test():
    assert all(f'"{page.name}"' in Path(__file__).read_text() for page in GUIDES.iterdir())


def test_a_pytorch_image_model_to_int8(desk, rng):
    """An ONNX file of five operators stands in for the PyTorch module."""
    image = package("PIL.Image")
    package("ai_edge_litert")
    filters, weights = (rng.normal(size=s).astype(np.float32) for s in ((8, 3, 1, 1), (10, 8)))
    write_onnx(Path("resnet18.onnx"), CLASSIFIER, filters=filters, weights=weights)
    pictures = rng.integers(0, 256, (3, 12, 16, 3), np.uint8)
    # So few cover no other picture's range, so the one that is judged is among them.
    places = {"photos/0": 0, "photos/1": 1, "held_out/0": 2, "cat": 0}
    for name, number in places.items():
        Path(name).parent.mkdir(exist_ok=True)
        image.fromarray(pictures[number]).save(f"{name}.jpg")
    module = '(module, "resnet18.circle", example=(torch.zeros(1, 3, 224, 224),))'
    stand_ins = {"import torch": "", module: '("resnet18.onnx", "resnet18.circle")', **BRIEFLY}

    printed, names = follow("pytorch-to-int8.md", desk.roundel, stand_ins)

    (port,) = roundel.load("resnet18.tflite").inputs
    assert (port.dtype, port.shape) == ("int8", (1, 224, 224, 3))
    assert "as fast as litert" in printed[-1]
    original = onnxruntime_session("resnet18.onnx")
    (expected,) = original(np.float32(names["pixels"].transpose(2, 0, 1)[None]))
    np.testing.assert_allclose(names["logits"], expected, atol=0.05 * np.abs(expected).max())


def test_a_keyword_spotter_to_cortex_m4(desk, rng):
    """Every line is run. The model has two layers, and labels the noise that is its data."""
    rig_for("cortex-m4", "zig")
    sketch = Sketch(dtype=F32)
    features = sketch.operand([1, 49, 10, 1])
    x = sketch.weighted("CONV_2D", features, [4, 3, 3, 1], stride_h=7, stride_w=5)
    roundel.Model(sketch.model(sketch.weighted("FULLY_CONNECTED", x, [12, 56]))).save(
        "float.tflite"
    )
    clips = rng.normal(size=(40, 49, 10, 1)).astype(np.float32)
    labels = roundel.Session("float.tflite", engine="reference").run(clips)[0].argmax(axis=1)
    np.savez("clips.npz", x=clips[:32], y=labels[:32])
    np.savez("held_out.npz", x=clips[32:], y=labels[32:])

    printed, _ = follow("keyword-spotter.md", desk.roundel, {})

    winners = [scores.argmax() for scores in np.load("scores.npz").values()]
    assert len(set(winners)) > 1
    assert f": {sum(winners == labels[32:])} of 8 labels" in printed[1]
    assert "equals the reference in 8 runs on QEMU's mps2-an386" in printed[2]
    assert Path("update/kws.image").read_bytes().startswith(b"RNDI")
    spot = ctypes.CDLL(Path("spotter.so").absolute()).spot
    assert [spot(ctypes.c_void_p(clip.ctypes.data)) for clip in clips[32:]] == winners


def test_a_model_into_an_arm_application(desk, rng):
    """Every line is run. The model has one int8 layer, and is tuned for one thread to save time."""
    package("ziglang")
    program("aarch64-linux-gnu-g++")
    sketch = Sketch()
    scores = sketch.weighted("FULLY_CONNECTED", sketch.operand([1, 49, 10, 1]), [12, 490])
    roundel.Model(sketch.model(scores)).save("kws.tflite")
    np.save("clips.npy", rng.normal(0, 2, (12, 49, 10, 1)))

    printed, names = follow("arm-app.md", desk.roundel, {"-o kws ": "-o kws --threads 1 "})

    assert len(set(names["classes"])) > 1
    assert [list(map(int, text.split())) for text in printed[-2:]] == [names["classes"]] * 2


def test_a_one_project_moved_over(desk):
    """Every line is run, on a model of four layers."""
    desk.add_samples("calibration.h5")
    Path("held_out.h5").write_bytes(Path("calibration.h5").read_bytes())
    np.save("sample.npy", SAMPLES[0])

    _, names = follow("moving-from-one.md", desk.roundel, BRIEFLY)

    (expected,) = roundel.Session("model.tflite", engine="reference").run(SAMPLES[0])
    np.testing.assert_allclose(names["scores"], expected, atol=0.05 * np.abs(expected).max())
    assert not np.array_equal(names["scores"], expected)
    assert roundel.load("model.int8.circle").inputs[0].dtype == "int8"


def test_a_language_model_to_4_bits_and_text(desk):
    """Every line is run. A folder with the hub's name holds a random Llama of one layer."""
    folder = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tiny_llama(folder, num_hidden_layers=1, max_position_embeddings=2048)
    Path("prose.txt").write_text("The sky is blue because air scatters short waves most.")

    printed, names = follow("language-model.md", desk.roundel, {})

    assert Path("smol-q4_0.circle").stat().st_size < Path("smol.circle").stat().st_size / 3
    before, after = map(float, re.findall(r"\.circle +([\d.]+)", printed[2].replace(",", "")))
    assert 0 < abs(after / before - 1) < 0.2
    assert printed[3].strip()
    assert [message["role"] for message in names["messages"]] == ["user", "assistant"] * 2
