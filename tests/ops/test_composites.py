"""STABLEHLO_COMPOSITE and the 3-D convolutions, beside LiteRT and through every tool."""

from dataclasses import replace

import numpy as np
import pytest

import roundel
from roundel.analysis.macs import count_macs
from roundel.ir import Graph, Quantization, Symbol
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.core.value import int32s
from tests.support.engines import assert_agree, interpret, litert_reference
from tests.support.models.composites import assert_runs, composite
from tests.support.optimizing import operators
from tests.support.sketch import F32, I8, Sketch

N = Symbol("n", 3).dim


def dense_block(batch=2):
    s = Sketch(dtype=F32)
    x = s.operand([batch, 8])
    hidden = s.weighted("FULLY_CONNECTED", x, [8, 8], fused_activation_function=1)
    return s.graph(s.weighted("FULLY_CONNECTED", hidden, [8, 8]), name="block")


def two_blocks(batch=2):
    s, block = Sketch(dtype=F32), dense_block(batch)
    (y,) = composite(s, block, 1, s.operand([batch, 8]))
    model, inputs = s.case(*composite(s, block, 1, y))
    return replace(model, graphs=(model.main, block)), inputs


def test_a_composite_runs_with_a_dynamic_batch_and_is_saved_as_it_was(tmp_path):
    model, inputs = two_blocks(N)
    roundel.Model(model).save(tmp_path / "m.tflite")
    saved = roundel.load(tmp_path / "m.tflite")._ir
    assert operators(saved) == {"STABLEHLO_COMPOSITE": 2}
    assert saved.main.nodes[0].options.fields["name"] == b"test.block"
    assert_runs(saved, inputs, [np.ones((5, 8), np.float32)])
    resized = roundel.Model(two_blocks()[0]).with_input_shapes([[7, 8]])
    assert roundel.optimize(resized).outputs[0].shape == (7, 8)


def test_optimize_quantize_and_train_see_through_composites():
    model, inputs = two_blocks()
    optimized = roundel.optimize(roundel.Model(model), verify=True)._ir
    assert len(optimized.graphs) == 1
    assert set(operators(optimized)) == {"FULLY_CONNECTED"}
    quantized = roundel.quantize(roundel.Model(model), [inputs], to="int8")._ir
    layers = [node for node in quantized.main.nodes if node.op == "FULLY_CONNECTED"]
    assert layers
    assert {node.outputs[0].dtype for node in layers} == {I8}
    targets = np.zeros((2, 8), np.float32)
    trained = roundel.train(
        roundel.Model(model), inputs[0], targets, loss="mse", epochs=5, engine="reference"
    )
    before, after = (np.abs(interpret(m, inputs)[0]).mean() for m in (model, trained.model._ir))
    assert after < before


def test_nested_composites_may_return_inputs_constants_and_one_result_twice():
    inner = Sketch(dtype=F32)
    x = inner.operand([3])
    y = inner.add("NEG", x)
    leaf = inner.graph(y, x, y, inner.operand([2], constant=True))
    middle = Sketch(dtype=F32)
    wrapper = middle.graph(*composite(middle, leaf, 2, middle.operand([3])))
    s = Sketch(dtype=F32)
    model, (x,) = s.case(*composite(s, wrapper, 1, s.operand([3])))
    model = replace(model, graphs=(model.main, wrapper, leaf))
    assert_runs(model, [x], expected=[-x, x, -x, leaf.outputs[3].value])


def test_a_decomposition_reads_stored_values_by_its_own_scales():
    inner = Sketch()
    leaf = inner.graph(
        inner.add("DEQUANTIZE", inner.input(I8, [4], Quantization.of(0.5)), dtype=F32)
    )
    s = Sketch()
    model, (x,) = s.case(*composite(s, leaf, 1, s.operand([4])))
    assert_runs(replace(model, graphs=(model.main, leaf)), [x], expected=[x.astype("f4") / 2])


@pytest.mark.parametrize(
    ("index", "block", "problem"),
    [
        (0, dense_block(), "runs itself"),
        (7, dense_block(), "subgraph 7"),
        (1, Graph((), (), ()), "goes from"),
    ],
)
def test_a_damaged_composite_is_refused(index, block, problem):
    s = Sketch(dtype=F32)
    model, _ = s.case(*composite(s, dense_block(), index, s.operand([2, 8])))
    with pytest.raises(roundel.ModelError, match=problem):
        roundel.Session(roundel.Model(replace(model, graphs=(model.main, block))))


def volume_options(strides, dilations, padding):
    options = {f"stride_{axis}": n for axis, n in zip("dhw", strides, strict=True)}
    options |= {f"dilation_{axis}_factor": n for axis, n in zip("dhw", dilations, strict=True)}
    return options | {"padding": padding}


WINDOWS = [
    ((3, 3, 3), (1, 1, 1), (1, 1, 1), Padding.SAME),
    ((3, 2, 4), (2, 2, 3), (1, 1, 1), Padding.SAME),
    ((2, 3, 1), (3, 2, 2), (1, 1, 1), Padding.VALID),
    ((1, 1, 2), (2, 1, 1), (1, 1, 1), Padding.SAME),
    ((2, 2, 3), (2, 1, 1), (2, 3, 1), Padding.VALID),
]


@pytest.mark.parametrize(("taps", "strides", "dilations", "padding"), WINDOWS)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_conv_3d_equals_litert(taps, strides, dilations, padding, is_dynamic):
    s = Sketch(dtype=F32)
    depth = Symbol("depth", 6).dim if is_dynamic else 6
    x = s.operand([N if is_dynamic else 2, depth, 5, 7, 2])
    weights, bias = (s.operand(shape, constant=True) for shape in ([*taps, 2, 3], [3]))
    options = volume_options(strides, dilations, padding)
    model, inputs = s.case(
        s.add("CONV_3D", x, weights, bias, fused_activation_function=1, **options)
    )
    others = [[s.random(F32, [1, 7, 5, 7, 2])]] if is_dynamic else []
    assert_runs(model, inputs, *others, native=strides == (2, 2, 3))


@pytest.mark.parametrize(("taps", "strides", "dilations", "padding"), WINDOWS)
@pytest.mark.parametrize("is_computed", [False, True])
def test_conv_3d_transpose_equals_litert(taps, strides, dilations, padding, is_computed):
    s, sizes = Sketch(dtype=F32), (7, 6, 8)
    axes = map(WindowAxis, taps, strides, dilations)
    x = s.operand([2, *(a.outputs(n, padding) for a, n in zip(axes, sizes, strict=True)), 2])
    shape = s.given(int32s([2, *sizes, 3])) if is_computed else int32s([2, *sizes, 3])
    weights, bias = (s.operand(dims, constant=True) for dims in ([*taps, 3, 2], [3]))
    options = volume_options(strides, dilations, padding)
    y = s.add("CONV_3D_TRANSPOSE", shape, weights, x, bias, dtype=F32, **options)
    assert_runs(*s.case(y), native=strides == (2, 2, 3))


def test_conv_3d_is_quantized_to_integer_layers():
    s = Sketch(dtype=F32)
    x, weights = s.operand([1, 4, 5, 5, 2]), s.operand([3, 3, 3, 2, 4], constant=True)
    model, inputs = s.case(s.add("CONV_3D", x, weights))
    quantized = roundel.quantize(roundel.Model(model), [inputs], to="int8")
    assert {n.outputs[0].dtype for n in quantized._ir.main.nodes if "CONV" in n.op} == {I8}
    got = roundel.Session(quantized, float_io=True, engine="reference").run(*inputs)
    assert_agree(got, litert_reference(model, inputs), tolerance=0.05)


def test_conv_3d_has_the_macs_of_its_planes():
    s = Sketch(dtype=F32)
    x, weights = s.operand([1, 4, 5, 5, 2]), s.operand([3, 3, 3, 2, 4], constant=True)
    model, _ = s.case(s.add("CONV_3D", x, weights))
    assert count_macs(model, [x.shape]).by_kind == {"CONV_3D": 100 * weights.size}
