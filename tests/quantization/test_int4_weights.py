"""4-bit weights with int8 activations: the file, its runtimes, and the exported C."""

import numpy as np
import pytest

import roundel
from roundel.api.model import ir_of
from roundel.compiler.static_program import compile_static
from roundel.firmware.code import target_named
from roundel.ir import DType, Quantization, Symbol, Tensor
from roundel.ops.core.linking import link
from tests.support.engines import assert_agree, interpret, litert_reference, tflite_micro
from tests.support.firmware import assert_exports_agree
from tests.support.quantizing import normal, perceptron, random_layers, relative_error
from tests.support.sketch import F32, I8, Sketch

I4 = DType.INT4
DEVICES = ["portable", "cortex-m0", "cortex-m4", "cortex-m55"]
LAYERS = perceptron(*random_layers(32, 40, 40, 4))


def weight_types(model):
    nodes = ir_of(model).main.nodes
    return [node.operands[1].dtype for node in nodes if node.op.endswith(("CONV_2D", "CONNECTED"))]


@pytest.mark.parametrize("granularity", ["channel", "layer"])
def test_every_runtime_gives_the_same_bits(tmp_path, rng, granularity):
    s = Sketch(dtype=F32)
    x = s.weighted("CONV_2D", s.input(F32, [1, 5, 5, 5]), [7, 3, 3, 5], fused_activation_function=1)
    x = s.add("RESHAPE", s.weighted("DEPTHWISE_CONV_2D", x, [1, 3, 3, 7]), np.int32([1, -1]))
    model = roundel.Model(s.model(s.weighted("FULLY_CONNECTED", x, [9, 175])))
    result = roundel.quantize(model, normal(16, 5, 5, 5), "w4a8", granularity=granularity)
    assert relative_error(result, model, normal(8, 5, 5, 5, seed=2)) < 0.25
    result.save(path := tmp_path / "w4a8.tflite")
    saved = roundel.load(path)
    assert weight_types(saved) == [I4, I8, I4]
    inputs = [rng.integers(-128, 128, (1, 5, 5, 5), np.int8)]
    expected = interpret(ir_of(saved), inputs)
    assert_agree(roundel.Session(path).run(*inputs), expected)
    assert_agree(litert_reference(path.read_bytes(), inputs), expected)
    assert_agree(tflite_micro(path.read_bytes())(inputs), expected)


def test_a_dynamic_batch_stays_dynamic():
    s = Sketch(dtype=F32)
    x = s.input(F32, [Symbol("batch", 1).dim, 32])
    model = roundel.Model(s.model(s.weighted("FULLY_CONNECTED", x, [9, 32])))
    result = roundel.quantize(model, [[normal(n, 32)] for n in (30, 40)], "w4a8")
    assert weight_types(result) == [I4]
    x = normal(5, 32, seed=2)
    (got,), (exact,) = (roundel.Session(m, float_io=True).run(x) for m in (result, model))
    assert np.linalg.norm(got - exact) < 0.2 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("to", "other", "expected"), [("int8", "w4a8", [I8, I4, I8]), ("w4a8", "int8", [I4, I8, I4])]
)
def test_a_configuration_chooses_for_each_layer(to, other, expected):
    config = {"layers": [{"name": "layer1", "dtype": other}]}
    assert weight_types(roundel.quantize(LAYERS, normal(32, 32), to, config=config)) == expected


def test_short_filters_stay_int8():
    model = perceptron(*random_layers(31, 32, 4))
    assert weight_types(roundel.quantize(model, normal(16, 31), "w4a8")) == [I8, I4]


def test_gptq_and_clipping_gain():
    samples = normal(300, 4) @ normal(4, 32, seed=2) + normal(300, 32, seed=3) / 10
    plain, refined = (
        relative_error(
            roundel.quantize(LAYERS, samples[:256], "w4a8", compensate=on), LAYERS, samples[256:]
        )
        for on in (False, True)
    )
    assert refined < 0.6 * plain


def test_a_budget_widens_only_some_weights():
    samples = normal(128, 32)
    narrow = relative_error(roundel.quantize(LAYERS, samples, "w4a8"), LAYERS, samples)
    result = roundel.quantize(LAYERS, samples, "w4a8", budget=0.8 * narrow)
    assert set(weight_types(result)) == {I4, I8}
    assert relative_error(result, LAYERS, samples) < 0.9 * narrow


def layer(image, filters, *, per_channel=True, packed=True, **options):
    s = Sketch()
    x, channels = s.operand(image), filters[0]
    scales = s.rng.uniform(0.01, 0.03, channels if per_channel else 1)
    make = Tensor.int4_constant if packed else Tensor.constant
    weights = make("w", s.rng.integers(-8, 8, filters, np.int8), Quantization.of(scales))
    bias = Tensor.constant(
        "b", s.rng.integers(-900, 900, channels, np.int32), Quantization.of(scales * x.scale)
    )
    output = Quantization.of(x.scale * 0.2 * np.sqrt(np.prod(filters[1:])), 3)
    op = "CONV_2D" if len(filters) == 4 else "FULLY_CONNECTED"
    return s.case(s.add(op, x, weights, bias, quantization=output, **options))


@pytest.mark.parametrize("target", DEVICES)
def test_exported_kernels_are_exact(target):
    cases = [
        layer([1, 5, 4, 3], [9, 3, 3, 3], stride_h=2),
        layer([1, 1, 2, 32], [67, 3, 3, 32], per_channel=False),
        layer([1, 3, 3, 1], [3, 1, 1, 1]),
        layer([1, 271], [71, 271]),
    ]
    assert_exports_agree(cases, target)


@pytest.mark.parametrize("target", DEVICES)
def test_weights_stay_packed_in_flash_and_are_not_unpacked_into_ram(target):
    packed, plain = (
        compile_static(
            link(layer([1, 4, 4, 64], [32, 3, 3, 64], packed=packed).model), target_named(target)
        )
        for packed in (True, False)
    )
    assert len(packed.program.constants) < 0.55 * len(plain.program.constants)
    # The M4's kernel widens three pixels' inputs to int16, which its int8 kernel need not do.
    widened = 3 * (3 * 3 * 64) if target == "cortex-m4" else 0
    assert packed.arena_bytes <= plain.arena_bytes + widened
