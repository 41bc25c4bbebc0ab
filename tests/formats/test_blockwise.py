"""Blockwise quantized weights stay packed through saving, compiling and running."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import settings

import roundel
from roundel.formats.flatbuffer.blockwise import with_block_records
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import serialize
from roundel.formats.onnx.blockwise import blockwise_constant
from roundel.ir import DType, Symbol
from roundel.ir.blockwise import Blocks
from roundel.ops.core.builder import GraphBuilder
from tests.support.engines import HOST_TARGETS, assert_agree, interpret
from tests.support.firmware import assert_exports_agree
from tests.support.models.onnx_models import run_litert


def network(bits, depth, size, *, exact, zero_points=False, half=False, rows=None, channels=70):
    """A lookup, and a layer with the same weights."""
    rng, g = np.random.default_rng(bits), GraphBuilder()
    shape = Blocks.shape_for((channels, depth), size)
    codes = rng.integers(-128, 128, (channels, depth), np.int8) >> (8 - bits)
    scales = rng.uniform(0.01, 0.03, shape).astype(np.float16 if half else np.float32)
    zeros = rng.uniform(-1, 1, shape).astype(np.float32) if zero_points else None
    weights = blockwise_constant("weights", codes, bits, size, scales, zeros)
    picks = g.input(DType.INT32, [rows or Symbol("rows").dim])
    x = g.add("EMBEDDING_LOOKUP", picks, weights, dtype=DType.FLOAT32)
    matrix = g.add("DEQUANTIZE", weights, dtype=DType.FLOAT32) if exact else weights
    bias = rng.standard_normal(channels, np.float32)
    return g.model(g.add("RELU", g.add("FULLY_CONNECTED", x, matrix, bias)), x)


def picks(count):
    return [np.arange(count, dtype=np.int32) * 5 % 70]


FORMS = [
    {"bits": 4, "depth": 64, "size": 32, "exact": False, "half": True},
    {"bits": 2, "depth": 128, "size": 64, "exact": False, "zero_points": True},
    {"bits": 8, "depth": 64, "size": 64, "exact": False},
    {"bits": 4, "depth": 37, "size": 11, "exact": True, "zero_points": True},
    {"bits": 2, "depth": 48, "size": 16, "exact": False, "half": True},
    {"bits": 8, "depth": 20, "size": 32, "exact": True},
]


@pytest.mark.parametrize("number", range(len(FORMS)))
def test_kernels_equal_the_reference_and_never_decode_the_matrix(number, monkeypatch):
    expected = {n: interpret(network(**FORMS[number]), picks(n)) for n in (1, 13)}
    monkeypatch.setattr(Blocks, "real", None)
    for target in (
        HOST_TARGETS if not settings().derandomize else [HOST_TARGETS[number % len(HOST_TARGETS)]]
    ):
        session = roundel.Session(roundel.Model(network(**FORMS[number])), target=target, threads=2)
        for count, outputs in expected.items():
            assert_agree(session.run(*picks(count)), outputs, target)


@pytest.mark.parametrize("suffix", ["circle", "recipe"])
@pytest.mark.parametrize("form", FORMS[:4])
def test_saving_keeps_the_codes(form, suffix, tmp_path):
    model, path = network(**form), tmp_path / f"m.{suffix}"
    roundel.optimize(roundel.Model(model)).save(path)
    loaded = roundel.load(path)
    assert [t.dtype for t in loaded._ir.main.tensors if t.blocks] == [f"int{form['bits']}"]
    assert_agree(interpret(loaded._ir, picks(3)), interpret(model, picks(3)), tolerance=0)
    loaded.save(tmp_path / "again.circle")
    assert len(roundel.load(tmp_path / "again.circle")._ir.main.tensors) == len(
        loaded._ir.main.tensors
    )


@pytest.mark.parametrize("form", [*FORMS, {**FORMS[0], "bits": 2}, {**FORMS[0], "exact": True}])
def test_litert_runs_what_is_saved_for_it(form, tmp_path):
    model, path = network(**form, rows=3), tmp_path / "m.tflite"
    roundel.Model(model).save(path)
    # LiteRT quantizes whole rows of the input, and Roundel each block.
    assert_agree(run_litert(path, picks(3)), interpret(model, picks(3)), tolerance=0.02)
    is_packed = any(tensor.blocks for tensor in roundel.load(path)._ir.main.tensors)
    assert is_packed == (form.get("half", False) and form["size"] == 32)


def test_quantizing_to_int8_unpacks_the_blocks():
    model = network(**FORMS[5], rows=3)
    quantized = roundel.quantize(roundel.Model(model), [picks(3)], to="int8")
    assert not any(tensor.blocks for tensor in quantized._ir.main.tensors)
    got = roundel.Session(quantized, engine="reference", float_io=True).run(*picks(3))
    assert_agree(got, interpret(model, picks(3)), tolerance=0.03)


def test_exported_c_agrees():
    cases = [(network(**form, rows=3, channels=7), [np.int32([6, 0, 3])]) for form in FORMS[:4]]
    assert_exports_agree(cases, "portable", runs=1)


@pytest.mark.parametrize(
    "change",
    [{"scales": 99}, {"scales": 0}, {"zero_points": 1}, {"block_size": 0}, {"block_size": 16}],
)
def test_a_damaged_record_is_an_error(change, tmp_path):
    model = with_block_records(network(**FORMS[0]))
    (weights,) = (t for t in model.main.tensors if t.quantization)
    details = weights.quantization.details
    damaged = replace(
        weights.quantization, details=details._replace(fields=details.fields | change)
    )
    content = serialize(
        model.rewired({weights: replace(weights, quantization=damaged)}), Dialect.TFLITE
    )
    (tmp_path / "m.tflite").write_bytes(content)
    with pytest.raises(roundel.RoundelError, match="blocks"):
        roundel.load(tmp_path / "m.tflite")
