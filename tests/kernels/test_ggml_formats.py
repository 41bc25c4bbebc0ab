"""Checks each GGML format: its meaning against the `gguf` library, its kernels and its storage."""

import gc
import weakref

import gguf
import numpy as np
import pytest
from hypothesis import settings

import roundel
from roundel.compiler.pipeline import compile_declared
from roundel.errors import ModelError, UnsupportedError
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import serialize
from roundel.formats.onnx.blockwise import blockwise_constant
from roundel.ir import DType
from roundel.ir.ggml_blocks import GgmlFormat
from roundel.kernels.low_bit.ggml_packing import panels_of
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from tests.support.cases.language import GGML_TYPES, block_matrix, tokens_by
from tests.support.engines import HOST_TARGETS, assert_agree, assert_native_agrees, interpret
from tests.support.sketch import F32, Sketch
from tests.support.standalone import ARM_CPUS, ARMV7, run_as_c, run_on_emulated_arm, side_by_side


def layer(dtype, tokens=2):
    sketch = Sketch(dtype=F32)
    weights = block_matrix(sketch, dtype, 32, 512 // gguf.GGML_QUANT_SIZES[gguf_type(dtype)][0])
    x = tokens_by(sketch, tokens, 512, dynamic=False)
    # Inputs that all round to 127 make the largest sums.
    sketch.values[0][0] = 1
    picked = sketch.add("GATHER", weights, sketch.given(np.int32([31, 0, 18])), dtype=F32)
    return sketch.case(sketch.add("FULLY_CONNECTED", x, weights, None), picked)


def gguf_type(dtype):
    return gguf.GGMLQuantizationType[dtype.name.removeprefix("GGML_")]


def some_types(number):
    """A quick run gives each target a few of the types, and a thorough run all."""
    return GGML_TYPES[number % 4 :: 4] if settings().derandomize else GGML_TYPES


@pytest.mark.parametrize("dtype", GGML_TYPES)
def test_values_equal_those_of_the_gguf_library(dtype):
    weights = block_matrix(Sketch(), dtype, 5, 3)
    expected = gguf.dequantize(weights.data.reshape(5, -1), gguf_type(dtype))
    np.testing.assert_array_equal(weights.decoded.value, expected, strict=True)


@pytest.mark.parametrize("dtype", GGML_TYPES)
def test_packing_grows_a_matrix_by_at_most_a_fifth(dtype):
    weights = block_matrix(Sketch(), dtype, 32, 3)
    packed = panels_of(weights.decoded, TARGETS["avx2"].isa).stream.buffer.value
    assert weights.data.size <= packed.nbytes <= 1.2 * weights.data.size


def test_packing_does_not_keep_a_matrix_alive():
    codes, scales = np.ones((8, 32), np.int8), np.ones((8, 1), np.float32)
    matrices = [
        blockwise_constant("weights", codes, 4, 32, scales, None).decoded,
        block_matrix(Sketch(), DType.GGML_Q4_0, 8, 1).decoded,
    ]
    references = list(map(weakref.ref, matrices))
    while matrices:
        panels_of(matrices.pop(), TARGETS["avx2"].isa)
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_large_table_that_is_also_the_head_is_packed_once_and_never_decoded(monkeypatch):
    sketch = Sketch(dtype=F32)
    table = block_matrix(sketch, DType.GGML_Q8_0, 2048, 16)
    rows = sketch.add("GATHER", table, sketch.given(np.int32([7, 0])), dtype=F32)
    model = sketch.model(sketch.add("FULLY_CONNECTED", rows, table, None))
    monkeypatch.delattr(GgmlFormat, "real")
    program = compile_declared(link(model), TARGETS["avx512-zen5"])
    assert len(program.constants) < 1.2 * table.data.size


@pytest.mark.parametrize(("number", "target"), list(enumerate(HOST_TARGETS)))
def test_kernels_equal_the_reference(number, target):
    assert_native_agrees(*side_by_side(list(map(layer, some_types(number)))), [target])


@pytest.mark.parametrize(("number", "target"), list(enumerate([*ARM_CPUS, ARMV7])))
def test_arm_kernels_equal_the_reference(number, target):
    case = side_by_side(list(map(layer, some_types(number))))
    assert_agree(run_on_emulated_arm(*case, target, "llvm"), interpret(*case))


@pytest.mark.parametrize("target", sorted({"portable", HOST_TARGETS[0]}))
def test_c_is_clean_and_equals_the_reference(target):
    case = side_by_side([layer(DType.GGML_Q3_K, 1), layer(DType.GGML_IQ4_XS, 1)])
    assert_agree(run_as_c(*case, target), interpret(*case))


@pytest.mark.parametrize("suffix", ["circle", "recipe"])
def test_a_saved_model_keeps_its_blocks(suffix, tmp_path):
    model, _ = side_by_side([layer(DType.GGML_Q3_K), layer(DType.GGML_IQ4_NL)])
    roundel.Model(model).save(path := tmp_path / f"model.{suffix}", weights=True)

    def blocks(model):
        packed = (t for t in model.graphs[0].tensors if t.dtype in GGML_TYPES)
        return [(t.dtype, t.shape, t.data.tobytes()) for t in packed]

    assert blocks(roundel.load(path)._ir) == blocks(model) != []


@pytest.mark.parametrize(
    ("label", "error", "message"),
    [
        (b"roundel.ggml 2 ggml_q6_k", UnsupportedError, "unknown type 'roundel.ggml 2"),
        (b"roundel.ggml 1 ggml_q4_k", ModelError, "does not hold whole blocks of ggml_q4_k"),
    ],
)
def test_a_label_that_does_not_fit_is_refused(label, error, message):
    content = serialize(layer(DType.GGML_Q6_K).model, Dialect.CIRCLE)
    with pytest.raises(error, match=message):
        roundel.load(content.replace(b"roundel.ggml 1 ggml_q6_k", label))
