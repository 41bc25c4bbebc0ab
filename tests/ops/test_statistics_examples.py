"""Worked examples and refusals for reductions, pools, norms, resizes, ranking and detection."""

import numpy as np
import pytest

import roundel
from roundel.ir import DType, Quantization, Tensor
from roundel.ops.core.shapes import Padding
from roundel.runtime.session import Session
from tests.support.engines import HOST_TARGETS, assert_native_agrees
from tests.support.sketch import F32, I8, Sketch

I32, U8, I16 = DType.INT32, DType.UINT8, DType.INT16
DETECTOR = {
    "num_classes": 2,
    "max_detections": 3,
    "nms_iou_threshold": 0.5,
    **dict.fromkeys(["y_scale", "x_scale", "h_scale", "w_scale"], 1.0),
}


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int32)


def case_of(op, x, *others, types=None, scales=(None, None), at_run_time=False, **options):
    sketch = Sketch()
    given, wanted = (pair and Quantization.of(*pair) for pair in scales)
    first = sketch.given(x, given)
    outputs = [Tensor(f"y{n}", t, (), wanted) for n, t in enumerate(types or [first.dtype])]
    others = map(sketch.given, others) if at_run_time else others
    return sketch.case(*sketch.add_all(op, [first, *others], outputs, **options))


def run(*arguments, **options):
    results = assert_native_agrees(*case_of(*arguments, **options), HOST_TARGETS[:1])
    return results if len(results) > 1 else results[0]


@pytest.mark.parametrize("at_run_time", [False, True])
def test_nearest_neighbour_with_aligned_corners_rounds(at_run_time):
    x, options = floats(0, 3, 6, 9).reshape(1, 1, 4, 1), {"at_run_time": at_run_time}
    resized = run("RESIZE_NEAREST_NEIGHBOR", x, ints(1, 10), align_corners=True, **options)
    assert resized.reshape(-1).tolist() == [0, 0, 3, 3, 3, 6, 6, 6, 9, 9]


def test_bilinear_rescales_and_stays_inside_the_image():
    x = np.array([10, 30], np.int8).reshape(1, 1, 2, 1)
    resized = run("RESIZE_BILINEAR", x, ints(1, 3), align_corners=True, scales=[(1, 0), (0.5, 5)])
    assert resized.reshape(-1).tolist() == [25, 45, 65]
    # The step of 2/3000 is rounded up to 1/1024, which takes TFLite past the last pixel.
    assert (run("RESIZE_BILINEAR", x, ints(1, 3000))[0, 0, 1024:] == 30).all()


def test_int8_mean_over_the_last_axis():
    x = np.array([[[10, 20, 30, 40], [-128, -128, -128, -128]]], np.int8)
    assert run("MEAN", x, ints(-1), scales=[(0.5, 5), (1, -3)]).tolist() == [[7, -70]]


def test_integer_means_go_toward_zero_and_do_not_overflow():
    x = ints([-3, -4], [2**31 - 1, 2**31 - 1])
    assert run("MEAN", x, ints(1)).tolist() == [-3, 2**31 - 1]


@pytest.mark.parametrize("dtype", [F32, U8, DType.INT64])
def test_ties_go_to_the_lower_index(dtype):
    x = np.array([[1, 7, 0, 7, 0, *[3] * 30, 7], [5] * 36], dtype)
    assert run("ARG_MAX", x, ints(1), types=[I32]).tolist() == [1, 0]
    assert run("ARG_MIN", x.T.copy(), ints(0), types=[I32]).tolist() == [2, 0]
    values, indices = run("TOPK_V2", x, ints(4), types=[dtype, I32])
    assert values.tolist() == [[7, 7, 7, 3], [5] * 4]
    assert indices.tolist() == [[1, 3, 35, 5], [0, 1, 2, 3]]


def test_nan_loses_an_arg_max_but_leads_a_top_k():
    x = floats(np.nan, -0.0, -1, 0.0, -np.nan)
    assert run("ARG_MAX", x, ints(0), types=[I32]) == 1
    assert run("TOPK_V2", x, ints(5), types=[F32, I32])[1].tolist() == [0, 4, 1, 3, 2]


def test_top_k_of_a_long_row_for_any_k(compiles):
    x = np.arange(200_000, dtype=np.float32)
    model, _ = case_of("TOPK_V2", x, np.array(1, np.int32), types=[F32, I32], at_run_time=True)
    session = Session(model)
    for k in (3, 0, len(x), 77):
        np.testing.assert_array_equal(session.run(x, np.array(k, np.int32))[0], x[::-1][:k])
    assert len(compiles) == 1
    with pytest.raises(roundel.RoundelError, match="k is 200001, but must be from 0 to"):
        session.run(x, np.array(len(x) + 1, np.int32))


def test_quantized_running_sums_start_from_zero():
    """tflite-micro's start from minus the zero point."""
    x = np.array([15, 25, 35], np.int8)
    sums = run("CUMSUM", x, ints(0), exclusive=True, reverse=True, scales=[(1, 5), (2, 1)])
    assert sums.tolist() == [26, 16, 1]


@pytest.mark.parametrize(
    ("op", "dtype", "expected"),
    [
        ("SUM", F32, 0),
        ("REDUCE_PROD", DType.INT64, 1),
        ("REDUCE_PROD", I8, 7),
        ("REDUCE_MAX", F32, np.finfo(np.float32).min),
        ("REDUCE_MIN", I16, 2**15 - 1),
        ("REDUCE_ALL", DType.BOOL, True),
    ],
)
def test_reducing_nothing(op, dtype, expected):
    scales = [(0.25, 3) if dtype is I8 else None] * 2
    assert run(op, np.zeros((2, 0), dtype), ints(1), scales=scales).tolist() == [expected] * 2


def test_an_average_is_rounded_once_to_a_finer_scale():
    x = np.array([0, 0, 0, 1], np.uint8).reshape(1, 2, 2, 1)
    window = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2}
    assert run("AVERAGE_POOL_2D", x, scales=[(1, 0), (0.01, 3)], **window).item() == 28


@pytest.mark.parametrize("side", [11, 12, 300])
def test_averages_of_large_int16_windows_are_exact(side, rng):
    """These are divided as floats, as 32-bit integers and as 64-bit ones."""
    x = rng.integers(2**15 - 4, 2**15, (1, side, side, 5)).astype(np.int16) * np.int16(-1)
    window = {"filter_height": side, "filter_width": side, "padding": Padding.VALID}
    means = run("AVERAGE_POOL_2D", x, scales=[(1, 0)] * 2, **window)
    assert np.abs(means - x.mean(axis=(1, 2))).max() <= 0.5


def test_max_pool_with_argmax_numbers_elements_through_the_batch():
    x = floats(1, 9, 5, 9, 5, 2, 3, 0, 0, 4, 8, 4).reshape(2, 1, 3, 2)
    options = {"ksize": [1, 1, 2, 1], "strides": [1] * 4, "padding": "VALID", "types": [F32, I32]}
    values, indices = run("MaxPoolWithArgmax", x, include_batch_in_index=True, **options)
    assert values.reshape(-1).tolist() == [5, 9, 5, 9, 3, 4, 8, 4]
    assert indices.reshape(-1).tolist() == [2, 1, 2, 3, 6, 9, 10, 9]
    assert run("MaxPoolWithArgmax", x, **options)[1][1].reshape(-1).tolist() == [0, 3, 4, 3]


def test_softmax_at_ones_scale_and_of_many_classes():
    x = np.array([200, 0], np.uint8)
    assert (
        run("SOFTMAX", np.full(3, 9, np.uint8), scales=[(1, 0), (1 / 255, 0)]).tolist() == [85] * 3
    )
    assert run("SOFTMAX", x, scales=[(1, 0), (1 / 255, 0)]).tolist() == [255, 0]
    many = np.zeros(2**14, np.int8)
    assert (run("SOFTMAX", many, types=[I16], scales=[(1, 0), (2**-16, -(2**15))]) == -32764).all()
    logarithms = run("LOG_SOFTMAX", many, scales=[(1, 0), (1 / 16, 127)])
    assert (logarithms == 127 - round(16 * np.log(len(many)))).all()


def test_long_float_sums_do_not_drift():
    x = np.full(2**20, 0.1, np.float32)
    assert run("CUMSUM", x, ints(0))[-1] == pytest.approx(0.1 * len(x))
    window = dict.fromkeys(["filter_height", "filter_width", "stride_h", "stride_w"], 1024)
    assert run("AVERAGE_POOL_2D", x.reshape(1, 1024, 1024, 1), **window) == pytest.approx(0.1)
    x[0] = 0.3
    assert run("SOFTMAX", x).sum(dtype=np.float64) == pytest.approx(1)


def test_a_large_mean_does_not_swamp_the_variance():
    x = floats([[1e6, 1e6 + 0.0625] * 50, [0.1] * 100]).reshape(1, 2, 100)
    normal = run("INSTANCE_NORM", x, floats(2, 3), floats(10, 20), epsilon=1e-12)
    np.testing.assert_allclose(normal[0], [[8, 12] * 50, [20] * 100], atol=1e-5)


@pytest.mark.parametrize(("depth", "expected"), [(1, 0), (4, 64), (2**14, 127)])
def test_l2_normalization_of_bytes_whose_squares_sum_to_little_or_much(depth, expected):
    x = np.array([[255] * depth, [0] * depth], np.uint8)
    normal = run("L2_NORMALIZATION", x, scales=[(1, 255), (1 / 128, 128)])
    assert normal.tolist() == [[128] * depth, [expected] * depth]


def test_rms_norm():
    normal = run("RMS_NORM", floats([1, -7], [0, 0]), floats(5, 10), epsilon=75.0)
    np.testing.assert_allclose(normal, [[0.5, -7], [0, 0]], rtol=1e-6)


def test_batch_norm_takes_the_batchs_statistics_only_in_training():
    operands = floats(1, 5).reshape(2, 1, 1, 1), floats(2), floats(10), floats(1), floats(16)
    y, mean, unbiased = run("FusedBatchNormV3", *operands, types=[F32] * 3, epsilon=0.0)
    assert (y.reshape(-1).tolist(), mean, unbiased) == ([8, 12], 3, 8)
    y = run("FusedBatchNormV3", *operands, epsilon=0.0, is_training=False)
    assert y.reshape(-1).tolist() == [10, 12]


def test_suppression_with_all_its_inputs_at_run_time():
    boxes, scores = floats([0, 0, 1, 1], [0, 0, 1, 2], [5, 5, 4, 4]), floats(0.9, 0.8, 0.8)
    model, inputs = case_of(
        "NON_MAX_SUPPRESSION_V5",
        *(boxes, scores, ints(4), floats(0.6), floats(0), floats(0.5)),
        types=[I32, F32, I32],
        at_run_time=True,
    )
    indices, final, count = assert_native_agrees(model, inputs, HOST_TARGETS[:1])
    assert (indices.tolist(), count) == ([0, 2, 1, 0], 3)
    np.testing.assert_allclose(final, [0.9, 0.8, 0.8 * np.exp(-0.25), 0], rtol=1e-6)
    for engine in ("native", "reference"):
        session = Session(model, engine=engine)
        assert session.run(boxes, scores, ints(0), *inputs[3:])[2] == 0
        with pytest.raises(roundel.InputError, match="'input5' holds a negative sigma"):
            session.run(*inputs[:-1], floats(-1))


@pytest.mark.parametrize(
    ("regular", "classes", "scores"), [(False, [1, 0, 0], [9, 5, 0]), (True, [1, 0, 0], [9, 8, 5])]
)
def test_detection_suppresses_across_classes_only_in_its_fast_form(regular, classes, scores):
    anchors = floats([1, 1, 2, 2], [1, 1, 2, 2], [9, 9, 2, 4])
    boxes, *others = run(
        "TFLite_Detection_PostProcess",
        np.zeros((1, 3, 4), np.float32),
        floats([[99, 0, 9], [99, 8, 0], [99, 5, 4]]),
        anchors,
        types=[F32] * 4,
        nms_score_threshold=5.0,
        use_regular_nms=regular,
        **DETECTOR,
    )
    assert [output[0].tolist() for output in others] == [classes, scores, 2 + regular]
    assert boxes[0, 1 + regular].tolist() == [8, 7, 10, 11]


_IMAGE = np.zeros((1, 2, 2, 3), np.float32)
_BOXES = np.zeros((1, 5, 4), np.float32)
_DETECTION = "TFLite_Detection_PostProcess", _BOXES, _BOXES[..., :3].copy(), _BOXES[0]
_FOUR = {"types": [F32] * 4, **DETECTOR}


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("SUM", _IMAGE, ints(4)), {}, "axis 4 is outside tensor 'input0'"),
        (("SUM", _IMAGE.astype(np.uint8), ints(0)), {}, "has no scale and zero point"),
        (("CUMSUM", _IMAGE, ints(0, 1)), {}, "should hold one axis"),
        (("ARG_MAX", _IMAGE[:, :0], ints(1)), {"types": [I32]}, "axis 1 of tensor .* is empty"),
        (("TOPK_V2", _IMAGE, ints(-1)), {"types": [F32, I32]}, "k is -1"),
        (("RESIZE_BILINEAR", _IMAGE, ints(0, 4)), {}, r"the size is \[0, 4\], but each dimension"),
        (("RESIZE_BILINEAR", _IMAGE[:, :0], ints(4, 4)), {}, "has no pixels to resize"),
        (
            ("RESIZE_BILINEAR", _IMAGE, ints(4, 4)),
            {"align_corners": True, "half_pixel_centers": True},
            "cannot both be set",
        ),
        (("RMS_NORM", _IMAGE, floats(1, 2)), {}, "one element, or one for each entry of axis 3"),
        (("INSTANCE_NORM", _IMAGE[0, 0], floats(1), floats(1)), {}, "should have rank 3 to 4"),
        (("LOCAL_RESPONSE_NORMALIZATION", _IMAGE), {"radius": -1}, "`radius` is -1"),
        (
            ("MaxPoolWithArgmax", _IMAGE),
            {"types": [F32, I32], "padding": "SAME", "ksize": [2, 2]},
            "must be four positive numbers",
        ),
        (_DETECTION, _FOUR | {"num_classes": 7}, "should have 7 classes"),
        (_DETECTION, _FOUR | {"nms_iou_threshold": 1.5}, "must be above 0 and at most 1"),
        (_DETECTION, _FOUR | {"h_scale": 0.0}, "must be finite and not 0"),
    ],
)
def test_wrong_nodes_are_refused_with_the_cause(arguments, options, message):
    with pytest.raises(roundel.ModelError, match=message):
        case_of(*arguments, **options)
