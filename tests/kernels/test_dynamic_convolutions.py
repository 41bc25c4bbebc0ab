"""Runs convolutions at many image sizes from one compile, and compares with the reference."""

import numpy as np
import pytest

from roundel.errors import InputError
from roundel.ir import DType, Symbol, Tensor
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.runtime import native
from roundel.runtime.session import Session
from tests.support.engines import HOST_TARGETS, assert_agree, next_target
from tests.support.models.convolutions import VECTOR_TARGET, dense_3x3, kernels_of, pruned
from tests.support.sketch import F32, I8, Sketch
from tests.support.standalone import run_as_c, run_on_emulated_arm

BATCH, HEIGHT, WIDTH = (Symbol(name).dim for name in ("batch", "height", "width"))
#: Every remainder of the common tiles, with empty images, one pixel, and several bands.
SIZES = [
    *((1, 1 + width * 5 % 9, width) for width in range(1, 18)),
    *[(1, 1, 1), (3, 6, 7), (0, 4, 4), (1, 0, 5), (2, 5, 0), (1, 41, 33), (1, 4, 301)],
]


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    """Lists the programs that are loaded or compiled."""
    seen, load = [], native.load_or_compile

    def counting(subject, target, variant, *others, **options):
        seen.append(variant)
        return load(subject, target, variant, *others, **options)

    monkeypatch.setattr(native, "load_or_compile", counting)
    return seen


@pytest.fixture
def eager(monkeypatch, code_cache):
    monkeypatch.setattr("roundel.kernels.conv.winograd.MAX_RELATIVE_COST", np.inf)
    monkeypatch.setattr("roundel.kernels.conv.sparse.MAX_RELATIVE_COST", np.inf)


def inputs_for(model, size, sketch):
    values = dict(zip((BATCH, HEIGHT, WIDTH), size, strict=True))
    return [
        sketch.random(tensor.dtype, [values.get(dim, dim) for dim in tensor.shape])
        for tensor in model.main.inputs
    ]


def assert_one_program_agrees(model, compiles, sizes=SIZES, threads=1, targets=None):
    reference, sketch = Session(model, engine="reference"), Sketch()
    for target in targets or next_target("dynamic convolutions"):
        compiles.clear()
        session = Session(model, target=target, threads=threads)
        for size in sizes:
            inputs = inputs_for(model, size, sketch)
            assert_agree(session.run(*inputs), reference.run(*inputs), f"{target} at {size}")
        assert compiles == [None]


def layers(dtype, shape, *specs, **common):
    """Each layer is given as its filter's shape and its options. The first reads no border."""
    sketch = Sketch(1, dtype)
    x = sketch.operand(shape)
    for filters, options in specs:
        op = "DEPTHWISE_CONV_2D" if filters[0] == 1 else "CONV_2D"
        x = sketch.weighted(op, x, filters, **options, **common)
    return sketch.model(x)


STRIDED = {"stride_h": 2, "stride_w": 2}
UNEVEN = {"stride_h": 3, "stride_w": 2, "dilation_w_factor": 2}
NETWORKS = {
    "dense": [([20, 3, 3, 4], {}), ([70, 1, 1, 20], {}), ([3, 2, 3, 70], {})],
    "strided": [([16, 5, 5, 4], STRIDED), ([24, 3, 4, 16], UNEVEN), ([8, 1, 1, 24], STRIDED)],
    "grouped": [([18, 3, 3, 2], {"dilation_h_factor": 2}), ([6, 3, 3, 6], STRIDED)],
    "depthwise": [([1, 3, 3, 8], {}), ([1, 5, 5, 72], STRIDED), ([1, 4, 3, 72], UNEVEN)],
}


@pytest.mark.parametrize("dtype", [F32, I8, DType.UINT8, DType.INT16])
@pytest.mark.parametrize("network", NETWORKS)
def test_one_program_serves_every_size(compiles, network, dtype):
    model = layers(dtype, [BATCH, HEIGHT, WIDTH, 4], *NETWORKS[network])
    assert_one_program_agrees(model, compiles)


@pytest.mark.parametrize("network", ["strided", "depthwise"])
@pytest.mark.parametrize("batch", [1, BATCH])
def test_hybrid_layers(compiles, network, batch):
    model = layers(F32, [batch, HEIGHT, WIDTH, 4], NETWORKS[network][0], weights_type=I8)
    assert_one_program_agrees(model, compiles)


@pytest.mark.parametrize(
    "shape", [(BATCH, 1, WIDTH), (1, HEIGHT, 1), (1, HEIGHT, 9), (1, 7, WIDTH)]
)
@pytest.mark.parametrize("threads", [1, 3])
def test_one_dynamic_side(compiles, shape, threads):
    specs = ([96, 1, 5, 4], STRIDED), ([1, 3, 3, 96], STRIDED), ([80, 3, 1, 96], {})
    assert_one_program_agrees(layers(F32, [*shape, 4], *specs), compiles, threads=threads)


def test_weights_that_are_inputs(compiles):
    model = layers(F32, [1, HEIGHT, WIDTH, 4], *NETWORKS["strided"][:1], constant=False)
    assert_one_program_agrees(model, compiles)


@pytest.mark.parametrize("dtype", [F32, I8])
def test_a_fused_pad_surrounds_even_an_empty_image(compiles, dtype):
    sketch = Sketch(2, dtype)
    x = sketch.weighted("CONV_2D", sketch.operand([BATCH, HEIGHT, WIDTH, 4]), [8, 1, 1, 4])
    pads = Tensor.constant("pads", np.int32([[0, 0], [2, 1], [1, 3], [0, 0]]))
    x = sketch.add("PAD", x, pads, quantization=x.quantization)
    model = sketch.model(sketch.weighted("CONV_2D", x, [8, 3, 3, 8], padding=1, **STRIDED))
    assert "Copy" not in kernels_of(model)
    assert_one_program_agrees(model, compiles)


def test_a_valid_window_must_fit():
    session = Session(layers(F32, [1, HEIGHT, WIDTH, 4], ([8, 3, 3, 4], {"padding": 1})))
    assert session.run(np.ones((1, 3, 3, 4), np.float32))[0].shape == (1, 1, 1, 8)
    with pytest.raises(InputError, match="width >= 3"):
        session.run(np.ones((1, 3, 2, 4), np.float32))


@pytest.mark.parametrize("axis", [WindowAxis(3, 2), WindowAxis(4, 3, 2), WindowAxis(2, 5)])
def test_the_most_padding_covers_every_size(axis):
    pads = [axis.pads(size, Padding.SAME) for size in range(20)]
    assert axis.most_pads(WIDTH, Padding.SAME) == tuple(np.max(pads, axis=0))


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("in_chunks", [True, False])
def test_winograd(eager, compiles, monkeypatch, side, in_chunks):
    monkeypatch.setattr("roundel.kernels.conv.winograd.TILE_SIDES", [side])
    if not in_chunks:
        monkeypatch.setattr("roundel.kernels.conv.winograd._CHUNKED_WEIGHTS", 0)
    model = dense_3x3((HEIGHT, WIDTH), 20, 20, BATCH).model
    assert ("WinogradChunks" if in_chunks else "WinogradOutputTransform") in kernels_of(model)
    assert_one_program_agrees(model, compiles, threads=side // 2)


@pytest.mark.parametrize("shape", [(1, HEIGHT, WIDTH), (BATCH, 9, 10)])
def test_winograd_on_an_input_with_no_border(eager, compiles, shape):
    model = layers(F32, [*shape, 40], ([24, 3, 3, 40], {}))
    assert "WinogradChunks" in kernels_of(model)
    assert_one_program_agrees(model, compiles)


def test_integer_winograd(eager, compiles):
    model = layers(I8, [BATCH, HEIGHT, WIDTH, 5], ([9, 3, 3, 5], {}))
    assert "WinogradChunks" in kernels_of(model)
    assert_one_program_agrees(model, compiles, threads=2)


@pytest.mark.skipif("avx2" not in HOST_TARGETS, reason="this CPU has no AVX2")
@pytest.mark.parametrize("by_channels", [False, True])
def test_byte_pairs(compiles, monkeypatch, code_cache, by_channels):
    plan = "roundel.kernels.gemm.byte_pair_plan"
    monkeypatch.setattr(f"{plan}.MAX_RELATIVE_COST", np.inf)
    monkeypatch.setattr(f"{plan}._BAND_SIZES", (0, 0))
    monkeypatch.setattr(f"{plan}.divides_by_panels", lambda *_: by_channels)
    model = layers(I8, [BATCH, HEIGHT, WIDTH, 5], ([40, 3, 3, 5], STRIDED))
    assert "BytePairGemm" in kernels_of(model, "avx2")
    assert_one_program_agrees(model, compiles, threads=2, targets=["avx2"])


def test_sparse_layers(eager, compiles):
    model = pruned((HEIGHT, WIDTH), 24, 20, batch=BATCH).model
    assert "SparseConv" in kernels_of(model)
    assert_one_program_agrees(model, compiles, threads=2)


@pytest.mark.parametrize("make", [dense_3x3, pruned])
def test_special_values_spread_no_further_than_in_the_reference(eager, make):
    model = make((HEIGHT, WIDTH)).model
    session, reference = Session(model), Session(model, engine="reference")
    for size, special in [((1, 13, 10), np.nan), ((1, 6, 7), np.inf), ((1, 5, 21), np.nan)]:
        inputs = inputs_for(model, size, Sketch())
        inputs[0][0, -1, -1, 7] = inputs[0][0, 2, 3, 1] = special
        assert_agree(session.run(*inputs), reference.run(*inputs))


#: A strided GEMM, a depthwise layer, and a layer that Winograd takes in float.
MIXED = ([8, 3, 3, 4], STRIDED), ([1, 3, 3, 8], {}), ([5, 3, 3, 8], {})


def assert_standalone_agrees(run, dtype, *arguments):
    model = layers(dtype, [BATCH, HEIGHT, WIDTH, 4], *MIXED)
    inputs = inputs_for(model, (2, 9, 34), Sketch())
    assert_agree(run(model, inputs, *arguments), Session(model, engine="reference").run(*inputs))


def test_tails_stay_within_their_buffers(eager):
    assert_standalone_agrees(run_as_c, F32, VECTOR_TARGET)


@pytest.mark.parametrize(("target", "dtype"), [("neon", F32), ("neon", I8), ("neon-i8mm", I8)])
def test_on_arm(eager, target, dtype):
    assert_standalone_agrees(run_on_emulated_arm, dtype, target, "llvm")
