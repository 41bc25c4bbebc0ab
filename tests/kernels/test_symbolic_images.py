"""One program serves every size of a resize, pool, transposed convolution, reduction or copy."""

import numpy as np
import pytest

from roundel.errors import InputError
from roundel.ir import DType, Quantization, Symbol, Tensor
from roundel.ops.core.shapes import Padding
from roundel.runtime.session import Session
from tests.support.engines import HOST_TARGETS, assert_agree
from tests.support.sketch import Sketch

F32, I8, U8, I16 = DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16
N, H, W = (Symbol(name).dim for name in ("batch", "height", "width"))
#: A batch, a height and a width.
SIZES = [(1, 1, 1), (2, 3, 17), (1, 16, 15), (0, 4, 4), (1, 33, 8), (3, 7, 64), (1, 2, 65)]
EMPTY_IMAGES = [(1, 0, 3), (2, 5, 0)]


def ints(*numbers):
    return np.array(numbers, np.int32)


@pytest.fixture
def check(compiles):
    """Compares a sketch's only program with the reference, at each shape of its first input."""

    def run(sketch, outputs, shapes, threads=1, target=None):
        model, before = sketch.model(*outputs), len(compiles)
        native, judge = (
            Session(model, threads=threads, target=target),
            Session(model, engine="reference"),
        )
        for number, shape in enumerate(shapes):
            x = sketch.random(model.main.inputs[0].dtype, shape)
            assert_agree(native.run(x), judge.run(x), str(shape))
            before = before if number else len(compiles)
        assert len(compiles) == before > 0
        return native

    return run


def with_channels(sizes, channels):
    return [(*size, channels) for size in sizes]


def results(*dtypes):
    return [Tensor(f"result{number}", dtype, ()) for number, dtype in enumerate(dtypes)]


def shape_tensor(sketch, *dims):
    return sketch.shape_value(dims).tensor


@pytest.mark.parametrize("dtype", [F32, I8, U8, I16])
@pytest.mark.parametrize("op", ["RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"])
def test_resizes(op, dtype, check):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([N, H, W, 3])
    outputs = [
        sketch.add(op, x, shape_tensor(sketch, *size), quantization=x.quantization, **options)
        for options in ({}, {"align_corners": True}, {"half_pixel_centers": True})
        for size in ([2 * H, 4 * W], [W, (2 * H + 2) // 3], [7, 1])
    ]
    session = check(sketch, outputs, with_channels(SIZES, 3))
    with pytest.raises(InputError, match="height"):
        session.run(sketch.random(dtype, [1, 0, 2, 3]))


def test_a_float_resize_has_the_bits_of_the_fixed_shape():
    def resized(shape):
        sketch = Sketch(dtype=F32)
        x = sketch.operand(shape)
        y = sketch.add("RESIZE_BILINEAR", x, ints(23, 9), half_pixel_centers=True)
        return Session(sketch.model(y)).run(image)

    image = Sketch().random(F32, [1, 7, 13, 5])
    assert_agree(resized([1, H, W, 5]), resized(image.shape), tolerance=0)


@pytest.mark.parametrize("dtype", [F32, I8])
def test_pools(dtype, check):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([N, H, W, 19])

    def pool(op, padding, rows, columns):
        window = {"filter_height": rows[0], "filter_width": columns[0]}
        strides = {"stride_h": rows[1], "stride_w": columns[1]}
        return sketch.add(op, x, padding=padding, quantization=x.quantization, **window, **strides)

    windows = [((3, 2), (3, 2)), ((2, 2), (5, 3)), ((1, 3), (4, 1))]
    ops = "MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"
    outputs = [pool(op, Padding.SAME, *window) for op in ops for window in windows]
    check(sketch, outputs, with_channels(SIZES + EMPTY_IMAGES, 19))
    outputs = [pool(op, Padding.VALID, (2, 2), (3, 2)) for op in ops]
    session = check(sketch, outputs, with_channels(SIZES[1:], 19))
    with pytest.raises(InputError, match="width"):
        session.run(sketch.random(dtype, [1, 2, 2, 19]))


@pytest.mark.parametrize("dtype", [F32, I8])
@pytest.mark.parametrize(
    ("filters", "stride", "padding", "size"),
    [
        ((8, 2, 2), 2, Padding.VALID, (2 * H, 2 * W)),
        ((1, 2, 2), 2, Padding.VALID, (2 * H, 2 * W)),
        ((8, 4, 3), 2, Padding.SAME, (2 * H, 2 * W)),
        ((17, 3, 5), 2, Padding.VALID, (2 * H + 1, 2 * W + 3)),
        ((8, 1, 2), 3, Padding.SAME, (3 * H, 3 * W)),
        ((8, 5, 3), 2, Padding.SAME, (W, H)),
    ],
)
def test_transposed_convolutions(filters, stride, padding, size, dtype, check):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([N, H, W, 5])
    before = [shape_tensor(sketch, N, *size, filters[0])]
    options = {"padding": padding, "stride_h": stride, "stride_w": stride}
    y = sketch.weighted("TRANSPOSE_CONV", x, [*filters, 5], before=before, **options)
    check(sketch, [y], with_channels(SIZES + EMPTY_IMAGES, 5))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", [F32, I8, U8, I16])
def test_sums_and_means(dtype, threads, check):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([N, H, W, 5])
    outputs = [
        sketch.add(op, x, ints(*axes), quantization=sketch.quantization(scale))
        for op, scale in (("SUM", 1), ("MEAN", 0.02), ("MEAN", 1e-5))
        for axes in ([1, 2], [2, 3], [0])
    ]
    check(sketch, outputs, with_channels([*SIZES, *EMPTY_IMAGES, (1, 40, 700)], 5), threads)


def test_a_quantized_mean_whose_sum_passes_32_bits():
    sketch = Sketch(dtype=I16)
    x = sketch.input(I16, [W], Quantization.of(1.0))
    model = sketch.model(sketch.add("MEAN", x, ints(0), quantization=x.quantization))
    assert Session(model).run(np.full(100_000, 30_000, np.int16)) == [30_000]


@pytest.mark.parametrize("dtype", [F32, I8])
def test_softmaxes_and_norms(dtype, check):
    sketch = Sketch(dtype=dtype)
    x, gain = sketch.operand([N, H, W]), sketch.operand([1], F32, constant=True)
    outputs = [
        sketch.add(op, x, *operands, quantization=sketch.quantization(0.02), **options)
        for op, operands, options in [
            ("SOFTMAX", [], {"beta": 1.0}),
            ("LOG_SOFTMAX", [], {}),
            ("L2_NORMALIZATION", [], {}),
            ("RMS_NORM", [gain], {"epsilon": 1e-3}),
            ("INSTANCE_NORM", [gain, gain], {"epsilon": 1e-3}),
        ]
    ]
    lengths = [(1, 2, length) for length in (*range(2, 34), 20_000)]
    check(sketch, outputs, SIZES + EMPTY_IMAGES + lengths)


def test_a_gain_must_have_the_symbolic_channel_count(check):
    sketch = Sketch(dtype=F32)
    y = sketch.add("RMS_NORM", sketch.operand([H, W]), sketch.operand([6], constant=True))
    session = check(sketch, [y], [(2, 6), (5, 6)])
    with pytest.raises(InputError, match="width"):
        session.run(sketch.random(F32, [2, 7]))


@pytest.mark.parametrize("dtype", [F32, I8])
@pytest.mark.parametrize("channels", [3, 24])
def test_transposes(channels, dtype, check):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([N, H, W, channels])
    orders = [0, 3, 1, 2], [0, 2, 3, 1], [3, 0, 2, 1], [2, 1, 0, 3], [1, 2, 3, 0]
    outputs = [sketch.add("TRANSPOSE", x, ints(*o), quantization=x.quantization) for o in orders]
    check(sketch, outputs, with_channels(SIZES + EMPTY_IMAGES, channels))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", [F32, I8])
@pytest.mark.parametrize("channels", [1, 3, 40])
def test_maps_and_copies_with_a_short_last_row(channels, dtype, threads, check):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([N, H, W, channels])
    shifted = sketch.binary("ADD", x, sketch.operand([channels], constant=True))
    edges = [(1, 1, width) for width in (383, 384, 385, 1023, 1024, 1025, 50_001)]
    shapes = with_channels(SIZES + EMPTY_IMAGES + edges, channels)
    check(sketch, [shifted, sketch.binary("MUL", x, x), x], shapes, threads)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", [F32, I8])
@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (1, 1)])
def test_layers_are_fused_by_rows_at_any_size(taps, stride, dtype, threads, check, compiles):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([N, H, W, 3])
    x = sketch.weighted("CONV_2D", x, [48, taps, taps, 3], stride_h=1, stride_w=1)
    y = sketch.weighted("DEPTHWISE_CONV_2D", x, [1, 3, 3, 48], stride_h=stride, stride_w=stride)
    check(sketch, [y], with_channels([*SIZES, *EMPTY_IMAGES, (2, 50, 9), (3, 35, 4)], 3), threads)
    assert any("Banded" in source for source in compiles)


@pytest.mark.parametrize("target", HOST_TARGETS)
@pytest.mark.parametrize("dtype", [F32, I8])
def test_the_tails_of_rows_on_each_target(dtype, target, check):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([N, H, W])
    means = [
        sketch.add("MEAN", x, ints(a), quantization=x.quantization, keep_dims=True) for a in (1, 2)
    ]
    outputs = [
        *(sketch.binary("MUL", x, mean) for mean in means),
        sketch.add("SOFTMAX", x, beta=1.0, quantization=sketch.quantization(0.004)),
        sketch.add("TRANSPOSE", x, ints(0, 2, 1), quantization=x.quantization),
        sketch.add("PAD", x, ints(0, 0, 0, 0, 1, 2).reshape(3, 2), quantization=x.quantization),
    ]
    check(sketch, outputs, [(2, 3, width) for width in range(70)], target=target)


def test_blocks_of_pixels(check):
    sketch = Sketch(dtype=F32)
    x, block, edges = sketch.operand([N, H, W, 4]), ints(2, 2), ints(0, 2, 1, 1).reshape(2, 2)
    batched = sketch.add("SPACE_TO_BATCH_ND", x, block, edges)
    outputs = [
        sketch.add("SPACE_TO_DEPTH", x, block_size=2),
        sketch.add("DEPTH_TO_SPACE", x, block_size=2),
        batched,
        sketch.add("BATCH_TO_SPACE_ND", sketch.add("NEG", batched), block, edges),
    ]
    session = check(sketch, outputs, [(1, 2, 2, 4), (2, 6, 34, 4), (1, 0, 2, 4), (3, 18, 8, 4)])
    with pytest.raises(InputError, match="width"):
        session.run(sketch.random(F32, [1, 2, 3, 4]))


def test_operators_with_several_outputs(check):
    sketch = Sketch(dtype=F32)
    x, ones = sketch.operand([N, H, W, 3]), np.ones(3, np.float32)
    window = {"ksize": (1, 3, 2, 1), "strides": (1, 2, 2, 1), "padding": "SAME"}
    outputs = [
        *sketch.add_all("FusedBatchNormV3", [x, *[ones] * 4], results(F32, F32, F32)),
        *sketch.add_all("MaxPoolWithArgmax", [x], results(F32, DType.INT32), **window),
    ]
    check(sketch, outputs, with_channels(SIZES, 3))


def test_strict_floats_have_the_references_bits_at_every_size():
    sketch = Sketch(dtype=F32)
    x = sketch.operand([N, H, W])
    outputs = [
        sketch.add("SOFTMAX", x, beta=1.0),
        *(sketch.add("MEAN", x, ints(*axes)) for axes in ([1], [2], [1, 2])),
    ]
    # Integers that depend on rounded floats make the graph strict.
    rounded = sketch.add("QUANTIZE", outputs[0], dtype=I8, quantization=Quantization.of(0.01))
    model = sketch.model(*outputs, rounded)
    native, judge = Session(model), Session(model, engine="reference")
    for shape in SIZES:
        image = sketch.random(F32, shape)
        assert_agree(native.run(image), judge.run(image), str(shape), tolerance=0)
