"""Kernels that vectorize along rows, at sizes that cross their tiles, against the reference."""

import numpy as np
import pytest

from roundel.compiler.pipeline import run_stages_as_declared
from roundel.ir import DType, Symbol, Tensor
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from roundel.ops.core.value import int32s
from roundel.runtime.session import Session
from tests.support.engines import HOST_TARGETS, assert_agree, assert_native_agrees, next_target
from tests.support.sketch import F32, I8, Sketch

VECTOR_TARGETS = [name for name in HOST_TARGETS if TARGETS[name].has_fast_vectors]


def assert_agrees_by(kernels, case):
    """Takes the targets in turn, and shows on one of them that these kernels are the ones used."""
    stages = run_stages_as_declared(link(case.model), TARGETS["avx512"])
    assert set(kernels.split()) <= {name.partition("_")[0] for name in stages.program.kernels}
    targets = [name for name in next_target("rows") if name in VECTOR_TARGETS]
    assert_native_agrees(*case, targets or VECTOR_TARGETS[:1])


def spoiled(s, shape):
    """Floats with many ties, both zeros, infinities and NaN."""
    x = np.round(s.random(F32, shape) * 4)
    x.flat[s.rng.integers(0, x.size, 6)] = [np.nan, np.inf, -np.inf] * 2
    return s.given(x)


def pool(s, op, x, taps, stride, padding=0):
    window = {"filter_height": taps[0], "filter_width": taps[1]}
    return s.add(op, x, stride_h=stride, stride_w=stride, padding=padding, **window)


@pytest.mark.parametrize("dtype", [F32, I8])
@pytest.mark.parametrize(
    ("channels", "taps", "stride", "padding"),
    [(1, (9, 7), 1, 0), (3, (3, 3), 2, 0), (2, (2, 5), 3, 1), (1, (4, 40), 20, 0)],
)
def test_pools_of_few_channels(dtype, channels, taps, stride, padding):
    s = Sketch(dtype=dtype)
    shape = [2, 11, 83, channels]
    x = spoiled(s, shape) if dtype is F32 else s.operand(shape)
    greatest, mean = (
        pool(s, op, x, taps, stride, padding) for op in ("MAX_POOL_2D", "AVERAGE_POOL_2D")
    )
    scaled = s.binary("MUL", mean, s.operand([channels], constant=True))
    assert_agrees_by("SeparablePool", s.case(greatest, scaled))


@pytest.mark.parametrize(("channels", "stride"), [(3, 2), (17, 1)])
def test_one_program_pools_every_size(channels, stride):
    s = Sketch(dtype=F32)
    x = s.input(F32, (1, Symbol("h", 64).dim, Symbol("w", 64).dim, channels))
    model = s.model(*(pool(s, op, x, (3, 4), stride) for op in ("MAX_POOL_2D", "AVERAGE_POOL_2D")))
    native, judge = Session(model, threads=2), Session(model, engine="reference")
    for size in (1, 1), (2, 5), (9, 33), (70, 150):
        image = s.random(F32, (1, *size, channels))
        assert_agree(native.run(image), judge.run(image))


@pytest.mark.parametrize("dtype", [F32, I8, DType.UINT8])
@pytest.mark.parametrize(("channels", "width"), [(1, 151), (3, 37), (2, 9)])
def test_resizes_of_few_channels(dtype, channels, width):
    s = Sketch(dtype=dtype)
    x, size = s.operand([2, 5, 90, channels]), int32s([7, width])
    nearest = s.add("RESIZE_NEAREST_NEIGHBOR", x, size, align_corners=True)
    doubled = s.add("RESIZE_NEAREST_NEIGHBOR", x, int32s([20, 180]), half_pixel_centers=True)
    blended = s.add("RESIZE_BILINEAR", x, size, half_pixel_centers=True)
    assert_agrees_by("NearestByRows BilinearByRows Copy", s.case(nearest, doubled, blended))


@pytest.mark.parametrize("dtype", [F32, I8])
def test_one_program_resizes_every_size(dtype):
    s = Sketch(dtype=dtype)
    x = s.input(dtype, (1, Symbol("h", 64).dim, Symbol("w", 64).dim, 3), s.quantization())
    size = s.input(DType.INT32, (2,))
    shape = [1, None, None, 3]
    resizes = (
        s.add(op, x, size, shape=shape) for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    )
    model = s.model(*resizes)
    native = Session(model, threads=2, target=VECTOR_TARGETS[-1 if dtype is F32 else 0])
    for before, after in ((1, 1), (3, 2)), ((9, 300), (20, 23)), ((7, 33), (9, 64)):
        inputs = s.random(dtype, (1, *before, 3)), int32s(after)
        assert_agree(native.run(*inputs), Session(model, engine="reference").run(*inputs))


@pytest.mark.parametrize("dtype", [F32, I8])
def test_every_way_of_ranking_breaks_ties_alike(dtype):
    s, outputs = Sketch(dtype=dtype), []
    for length, k in (27, 27), (101, 3), (3001, 9):
        x = spoiled(s, [3, length]) if dtype is F32 else s.operand([3, length])
        blanks = [Tensor(f"v{k}", dtype, (), x.quantization), Tensor(f"i{k}", DType.INT32, ())]
        outputs += s.add_all("TOPK_V2", [x, int32s(k)], blanks)
    assert_agrees_by("CountedTopK SelectedTopK TopK", s.case(*outputs))


@pytest.mark.parametrize("length", [3, 37, 333])
def test_reductions_of_many_rows(length):
    s = Sketch(dtype=F32)
    x, last = spoiled(s, [37, length]), int32s([1])
    squares = s.add("MEAN", s.add("MUL", x, x), last)
    extremes = [s.add("REDUCE_MAX", x, last), s.add("REDUCE_MIN", x, int32s([0]))]
    logarithms = s.add("LOG_SOFTMAX", x)
    kernels = "Reduce FloatLogSoftmax" if length > 64 else "Reduce"
    assert_agrees_by(kernels, s.case(squares, logarithms, *extremes))


@pytest.mark.parametrize(
    ("dtype", "shape", "order"),
    [(F32, [2, 43, 29], [0, 2, 1]), (I8, [19, 21, 3], [1, 0, 2]), (I8, [70, 3], [1, 0])],
)
def test_transposes(dtype, shape, order):
    s = Sketch(dtype=dtype)
    assert_agrees_by("Copy", s.case(s.add("TRANSPOSE", s.operand(shape), int32s(order))))
