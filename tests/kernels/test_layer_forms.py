"""Checks the special lowerings for layers that the usual kernel would make slow or too large."""

import numpy as np
import pytest

from roundel.compiler.pipeline import compile_declared
from roundel.ir import DType, Quantization
from roundel.kernels.gemm.tiling import choose_tile
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from roundel.ops.core.shapes import Padding
from tests.support.engines import HOST_TARGETS, assert_agree, assert_native_agrees, interpret
from tests.support.sketch import F32, I8, Sketch
from tests.support.standalone import run_as_c

BEST = HOST_TARGETS[:1]


def compiled(model):
    return compile_declared(link(model), TARGETS["avx512-vnni"])


def kernels_of(model):
    return {name.split("_")[0] for name in compiled(model).kernels}


def upsampling(dtype, size, channels, taps, strides, lengths, padding=Padding.SAME):
    sketch = Sketch(dtype=dtype)
    x, shape = sketch.operand([2, *size, 5]), np.int32([2, *lengths, channels])
    options = {
        "before": [shape],
        "padding": padding,
        "stride_h": strides[0],
        "stride_w": strides[1],
    }
    y = sketch.weighted("TRANSPOSE_CONV", x, [channels, *taps, 5], **options)
    return sketch.case(sketch.binary("ADD", y, sketch.operand(y.shape)))


@pytest.mark.parametrize(
    ("dtype", "taps", "strides", "lengths", "padding"),
    [(F32, (5, 2), (2, 1), (5, 4), Padding.SAME), (I8, (1, 4), (1, 3), (3, 14), Padding.VALID)],
)
def test_transposed_convolution_by_phases(dtype, taps, strides, lengths, padding):
    case = upsampling(dtype, (3, 4), 6, taps, strides, lengths, padding)
    assert kernels_of(case.model) == {"ConvGemm"}
    assert_native_agrees(*case, BEST)


@pytest.mark.parametrize(("dtype", "channels"), [(F32, 1), (I8, 3)])
def test_transposed_filters_that_lie_side_by_side(dtype, channels):
    case = upsampling(dtype, (5, 7), channels, (2, 3), (2, 3), (10, 21))
    assert_native_agrees(*case, BEST)


def test_a_transposed_convolution_needs_no_room_for_each_tap():
    case = upsampling(I8, (128, 128), 16, (9, 9), (1, 1), (128, 128))
    assert sum(each.size for each in compiled(case.model).manifest.temporaries) < 100_000


@pytest.mark.parametrize(("dtype", "classes"), [(F32, 3), (I8, 2), (I8, 7)])
def test_softmax_of_few_classes_at_many_places(dtype, classes):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([203, classes], scale=0.03)
    if dtype is F32:
        sketch.values[0][[1, 20, 202], 1] = np.nan, np.inf, -np.inf
    output = Quantization.of(1 / 256, -128) if dtype is I8 else None
    case = sketch.case(sketch.add("SOFTMAX", x, quantization=output))
    assert all(name.startswith("Narrow") for name in kernels_of(case.model))
    assert_native_agrees(*case, HOST_TARGETS[-2:-1] + BEST)


@pytest.mark.parametrize(
    ("dtype", "classes", "scale"), [(I8, 16, 0.03), (DType.UINT8, 83, 0.2), (I8, 4095, 1e-4)]
)
@pytest.mark.parametrize("op", ["SOFTMAX", "LOG_SOFTMAX"])
def test_softmax_of_bytes_in_bands_of_rows(op, dtype, classes, scale):
    sketch, (low, high) = Sketch(dtype=dtype), dtype.limits
    x = sketch.operand([21, classes], scale=scale)
    output = Quantization.of(1 / 256, low) if op == "SOFTMAX" else Quantization.of(1 / 16, high)
    case = sketch.case(sketch.add(op, x, quantization=output))
    assert kernels_of(case.model) == {f"BandedByte{op.title().replace('_', '')}"}
    assert_native_agrees(*case, HOST_TARGETS[-2:-1] + BEST)


def test_log_softmax_of_rows_whose_sums_pass_32_bits():
    sketch = Sketch(dtype=I8)
    x = sketch.operand([4, 9001], scale=1e-4)
    case = sketch.case(sketch.add("LOG_SOFTMAX", x, quantization=Quantization.of(1 / 16, 127)))
    assert kernels_of(case.model) == {"BandedByteLogSoftmax"}
    assert_native_agrees(*case, HOST_TARGETS[-2:-1] + BEST)


@pytest.mark.parametrize(("dtype", "classes"), [(F32, 3), (I8, 8), (DType.BOOL, 2)])
def test_argmax_of_few_classes_at_many_places(dtype, classes):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([53, classes])
    sketch.values[0][7] = sketch.values[0][7, 1]
    if dtype is F32:
        sketch.values[0][[1, 20, 52], [0, 1, 2]] = np.nan, np.inf, -np.inf
    found = [
        sketch.add(op, x, np.int32(1), dtype=DType.INT32, output_type=2)
        for op in ("ARG_MAX", "ARG_MIN")
    ]
    assert_native_agrees(*sketch.case(*found), HOST_TARGETS[-2:-1] + BEST)


@pytest.mark.parametrize(("dtype", "rows", "width"), [(F32, 43, 4), (I8, 3, 2), (F32, 2, 8)])
def test_extremes_of_narrow_columns(dtype, rows, width):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([3, rows, width])
    if dtype is F32:
        sketch.values[0][1, -1, 1] = np.nan
    found = [sketch.add(op, x, np.int32([1])) for op in ("REDUCE_MAX", "REDUCE_MIN")]
    assert_native_agrees(*sketch.case(*found), HOST_TARGETS[-2:-1] + BEST)


def test_sums_of_repeated_addends_do_not_multiply_into_one_expression():
    sketch = Sketch(dtype=F32)
    x = sketch.operand([5])
    for _ in range(6):
        x = sketch.add("ADD_N", *[x] * 8)
    case = sketch.case(x)
    assert len(compiled(case.model).manifest.steps) == 6
    assert_native_agrees(*case, BEST)


@pytest.mark.parametrize("batch", [1, 2])
def test_hybrid_padding_holds_each_images_own_zero_point(batch):
    sketch = Sketch(dtype=F32)
    x = sketch.operand([batch, 3, 3, 5])
    sketch.values[0][-1] += 2
    y = sketch.weighted("CONV_2D", x, [6, 3, 3, 5], weights_type=I8)
    assert_native_agrees(*sketch.case(y), BEST)


@pytest.mark.parametrize(("depth", "is_crowded"), [(1024, True), (1040, False)])
def test_a_tiles_inputs_do_not_crowd_one_set_of_the_cache(depth, is_crowded, monkeypatch):
    tiles = []

    def noting(*arguments):
        tiles.append(choose_tile(*arguments))
        return tiles[-1]

    monkeypatch.setattr("roundel.kernels.gemm.conv_gemm_plan.choose_tile", noting)
    sketch = Sketch(dtype=F32)
    y = sketch.weighted("CONV_2D", sketch.operand([1, 2, 14, depth]), [32, 1, 1, depth])
    compiled(sketch.model(y))
    (tile,) = tiles
    assert (tile.rows * tile.columns < 8) == is_crowded


@pytest.mark.parametrize(("dtype", "rows", "channels"), [(F32, 11, 1), (I8, 2, 11)])
def test_a_matrix_given_at_run_time_times_few_vectors_is_not_transposed(dtype, rows, channels):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([rows, 37])
    case = sketch.case(sketch.weighted("FULLY_CONNECTED", x, [channels, 37], constant=False))
    assert kernels_of(case.model) == {"Gemv"}
    assert_native_agrees(*case, BEST)


def operators_by_step(model):
    return [step.operators for step in compiled(model).manifest.steps]


def silu(sketch, x):
    gate = sketch.add("LOGISTIC", x, quantization=Quantization.of(1 / 256, -128))
    return sketch.add("MUL", x, gate, quantization=sketch.quantization(x.scale / 2)), gate


def test_a_quantized_silu_is_one_look_up_after_its_layer():
    sketch = Sketch()
    x = sketch.weighted("CONV_2D", sketch.operand([1, 9, 9, 5]), [20, 3, 3, 5])
    case = sketch.case(silu(sketch, x)[0])
    assert operators_by_step(case.model) == [("CONV_2D", "FUSED_TABLE")]
    assert_native_agrees(*case)


def test_a_table_takes_in_floats_and_leaves_what_others_read():
    sketch = Sketch()
    x = sketch.given(np.arange(-128, 128, dtype=np.int8), Quantization.of(0.05, 3))
    y, gate = silu(sketch, x)
    wave = sketch.add(
        "SIN", sketch.add("MUL", sketch.add("DEQUANTIZE", y, dtype=F32), np.float32([3]))
    )
    z = sketch.add("QUANTIZE", wave, dtype=I8, quantization=Quantization.of(1 / 127))
    for outputs, steps in (
        ([z], [("FUSED_TABLE",)]),
        ([z, gate], [("LOGISTIC",), ("MUL", "FUSED_TABLE")]),
    ):
        case = sketch.case(*outputs)
        assert operators_by_step(case.model) == steps
        assert_native_agrees(*case, BEST)


@pytest.mark.parametrize(("dtype", "width"), [(F32, 24), (I8, 128), (I8, 7)])
def test_a_mean_for_each_of_few_channels_is_taken_from_many_pixels_at_once(dtype, width):
    sketch = Sketch(dtype=dtype)
    x = sketch.binary("SUB", sketch.operand([1, 5, width, 3]), sketch.operand([3], constant=True))
    assert_native_agrees(*sketch.case(sketch.weighted("CONV_2D", x, [4, 3, 3, 3])), BEST)


@pytest.mark.parametrize(
    ("dtype", "left", "right", "transposed"),
    [
        (I8, (2, 3, 13, 16), (2, 3, 37, 16), True),
        (I8, (2, 9, 37), (37, 21), False),
        (DType.UINT8, (8, 9), (3, 9, 70), False),
    ],
)
def test_two_run_time_int8_matrices_use_the_int16_dot(dtype, left, right, transposed):
    sketch = Sketch(dtype=dtype)
    a, b = sketch.operand(left), sketch.operand(right)
    output = sketch.output_quantization(a.scale * b.scale, 4000 * left[-1] ** 0.5)
    case = sketch.case(
        sketch.add("BATCH_MATMUL", a, b, quantization=output, adjoint_rhs=transposed)
    )
    assert "Map" in kernels_of(case.model)
    assert_native_agrees(*case)
    assert_agree(run_as_c(*case, BEST[0]), interpret(*case))


def test_activations_that_read_their_input_twice_join_the_epilogue():
    sketch = Sketch(dtype=F32)
    per_channel = sketch.operand([19], constant=True)
    gates = (
        lambda x: sketch.add("LOGISTIC", sketch.add("MUL", x, per_channel)),
        lambda x: sketch.add("TANH", sketch.add("ABS", sketch.add("EXP", x))),
    )
    x = sketch.operand([1, 5, 4, 19])
    for gate in gates:
        x = sketch.weighted("CONV_2D", x, [19, 1, 1, 19])
        x = sketch.add("MUL", gate(x), x)
    case = sketch.case(x)
    assert len(compiled(case.model).manifest.steps) == 2
    assert_native_agrees(*case, BEST)
