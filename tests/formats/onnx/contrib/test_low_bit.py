"""Blocked low-bit weights from ONNX stay packed, and give onnxruntime's results."""

import numpy as np
import pytest

import roundel
from roundel.ir.dims import ceil_div
from tests.formats.onnx.contrib.comparing import (
    RNG,
    Fed,
    assert_matches,
    assert_refused,
    floats,
    integers,
    narrow,
    scales,
)
from tests.support.engines import assert_agree
from tests.support.models.onnx_models import onnxruntime_session, operators, write_onnx
from tests.support.tools import package

U8, I8 = np.uint8, np.int8


def blockwise_types(model):
    return [str(tensor.dtype) for tensor in model._ir.main.tensors if tensor.blocks]


def matmul_nbits(bits, depth, size, zero_points=None, channels=5):
    count = ceil_div(depth, size)
    zeros = {
        None: None,
        "packed": integers(U8, channels, ceil_div(count * bits, 8)),
        "float": floats(channels, count) + 2 ** (bits - 1),
    }[zero_points]
    packed = integers(U8, channels, count, size * bits // 8)
    operands = [Fed(floats(2, 3, depth), "bs"), packed, scales(channels, count), zeros]
    return operands, {"K": depth, "N": channels, "bits": bits, "block_size": size}


@pytest.mark.parametrize(
    "form",
    [
        (4, 64, 32),
        (4, 37, 16, "packed"),
        (4, 96, 32, "float"),
        (2, 96, 32, "packed"),
        (2, 64, 64),
        (8, 200, 128, "packed"),
        (8, 32, 32),
    ],
)
def test_matmul_nbits(form, tmp_path):
    operands, attributes = matmul_nbits(*form)
    model = assert_matches(tmp_path, "ms.MatMulNBits", *operands, None, floats(5), **attributes)
    assert blockwise_types(model) == [f"int{form[0]}"]
    assert operators(model) == ["DEQUANTIZE", "FULLY_CONNECTED"]


def test_the_int8_accuracy_level_quantizes_the_input(tmp_path):
    operands, attributes = matmul_nbits(4, 128, 64, "packed")
    options = {"accuracy_level": 4, "tolerance": 0.01, "native": True}
    model = assert_matches(tmp_path, "ms.MatMulNBits", *operands, **attributes, **options)
    assert operators(model) == ["FULLY_CONNECTED"]


def test_reordered_groups(tmp_path):
    operands, attributes = matmul_nbits(4, 64, 16, "float")
    groups = RNG.permutation(np.arange(64, dtype=np.int32) // 16)
    assert_matches(tmp_path, "ms.MatMulNBits", *operands, groups, **attributes)


@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        ([narrow(I8, 4, 6, 40), scales(6, 3)], {}),
        ([narrow(U8, 4, 6, 40), scales(6, 3)], {}),
        ([narrow(U8, 4, 6, 33), scales(6, 3), narrow(U8, 4, 6, 3)], {"native": True}),
        ([narrow(I8, 4, 20, 6), scales(2, 6)], {"quantize_axis": 0, "gather_axis": 1}),
        ([integers(U8, 6, 24), scales(6, 3), integers(U8, 6, 2)], {"bits": 4}),
        ([integers(U8, 6, 8), scales(6, 2)], {"bits": 2}),
        ([integers(U8, 6, 32), scales(6, 2)], {"bits": 8}),
    ],
)
def test_gather_block_quantized(operands, attributes, tmp_path):
    data, *parameters = operands
    picks = Fed(np.int64([[5, 0, -2]]), ".n")
    options = {"block_size": 16, **attributes}
    model = assert_matches(tmp_path, "ms.GatherBlockQuantized", data, picks, *parameters, **options)
    assert len(blockwise_types(model)) == 1


@pytest.mark.parametrize(("kind", "bits"), [(I8, 4), (U8, 4), (I8, 2), (U8, 2)])
@pytest.mark.parametrize(
    ("layer", "axis"), [("MatMul(x, w)", 0), ("Gemm<transB=1>(x, w)", 1), ("MatMul(x, w)", 1)]
)
def test_blocked_dequantize_linear(kind, bits, layer, axis, tmp_path):
    text = f"""g (float[n, 9] x) => (float[n, 9] y) {{
        w = DequantizeLinear<axis={axis}, block_size=5>(q, s, z)  y = {layer} }}"""
    shape = (9, 2) if axis else (2, 9)
    path = write_onnx(tmp_path / "m.onnx", text, opset=25, s=scales(*shape))
    proto = package("onnx").load(path)
    constants = narrow(kind, bits, 9, 9).proto("q"), narrow(kind, bits, *shape).proto("z")
    proto.graph.initializer.extend(constants)
    path.write_bytes(proto.SerializeToString())
    model, x = roundel.load(path), floats(3, 9)
    assert_agree(roundel.Session(model, engine="reference").run(x), onnxruntime_session(path)(x))
    assert blockwise_types(model) == [f"int{bits}"]
    assert ("FULLY_CONNECTED" in operators(model)) == (axis == 0 or "Gemm" in layer)


def test_quantize_linear_saturates_to_four_bits(tmp_path):
    text = """g (float[40] x) => (float[40] y) {
        q = QuantizeLinear<output_dtype=22>(x, s)  y = DequantizeLinear(q, s) }"""
    path, x = write_onnx(tmp_path / "m.onnx", text, opset=21, s=np.float32(0.1)), floats(40)
    assert_agree(roundel.Session(path, engine="reference").run(x), onnxruntime_session(path)(x))


OPERANDS, ATTRIBUTES = matmul_nbits(4, 64, 32)


@pytest.mark.parametrize(
    ("changed", "attributes", "problem"),
    [
        ({}, {"bits": 3}, "3 bits"),
        ({}, {"K": 2**40}, "bytes of `B`"),
        ({}, {"K": 63}, "row length"),
        ({}, {"N": -5}, "N"),
        ({}, {"block_size": 0}, "block_size"),
        ({1: Fed(OPERANDS[1])}, {}, "run time"),
        ({2: scales(5, 3)}, {}, "scales"),
        ({2: integers(U8, 5, 2)}, {}, "not floats"),
        ({3: integers(U8, 4)}, {}, "zero_points"),
        ({4: np.zeros(64, np.int32)}, {}, "g_idx"),
    ],
)
def test_inconsistent_matmul_nbits(changed, attributes, problem, tmp_path):
    operands = (dict(enumerate(OPERANDS)) | changed).values()
    assert_refused(tmp_path, "ms.MatMulNBits", operands, problem, **ATTRIBUTES | attributes)


def test_inconsistent_blocks(tmp_path):
    codes = narrow(I8, 4, 4, 8)
    assert_refused(tmp_path, "DequantizeLinear", [codes, scales(4, 3)], "scales", block_size=4)
    assert_refused(tmp_path, "DequantizeLinear", [codes, scales(4, 2)], "blocks", block_size=-4)
    operands = codes, Fed(np.int64([1])), scales(4)
    assert_refused(tmp_path, "ms.GatherBlockQuantized", operands, "scales")
