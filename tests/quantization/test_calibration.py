"""The ranges that each method finds, however many samples there are and wherever they run."""

from functools import reduce
from operator import add

import numpy as np
import pytest

import roundel
from roundel.api.model import ir_of
from roundel.errors import InputError, OptionError
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import serialize
from roundel.ir import DType, Tensor
from roundel.quantization.calibration.collect import METHODS
from roundel.quantization.calibration.ranges import recorded_ranges
from roundel.quantization.calibration.statistics import Histogram
from tests.support.executors import executor  # noqa: F401
from tests.support.quantizing import normal, perceptron, random_layers, relative_error
from tests.support.sketch import F32, Sketch

LAYERS = random_layers(16, 12, 4)
MODEL, SAMPLES = perceptron(*LAYERS), normal(70, 16)


def ranges(model, data, **options):
    found = recorded_ranges(ir_of(roundel.calibrate(model, data, **options)))
    return {tensor.name: extremes for tensor, extremes in found.items()}


def chain(*ops, width=16):
    s = Sketch(dtype=F32)
    x = s.input(F32, [1, width], name="x")
    for op in ops:
        x = s.add(op, x, name=op.lower(), **({"beta": 1.0} if op == "SOFTMAX" else {}))
    return roundel.Model(s.model(x))


def moving_average(extremes, pick, batch=16, weight=0.1):
    average, *rest = (pick(extremes[at : at + batch]) for at in range(0, len(extremes), batch))
    for new in rest:
        average += weight * (new - average)
    return average


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({"method": "minmax"}, np.min, np.max),
        ({"method": "percentile"}, lambda a: np.percentile(a, 1), lambda a: np.percentile(a, 99)),
        ({"method": "percentile", "percentiles": (50, 100)}, np.median, np.max),
        (
            {"method": "Moving-Average"},
            lambda a: moving_average(a, min),
            lambda a: moving_average(a, max),
        ),
        (
            {"method": "moving_average", "moving_average": (5, 0.5)},
            lambda a: moving_average(a, min, 5, 0.5),
            lambda a: moving_average(a, max, 5, 0.5),
        ),
    ],
    ids=range(5),
)
def test_a_method_is_its_statistic_of_each_samples_extremes(options, low, high):
    hidden = np.maximum(SAMPLES @ LAYERS[0][0].T + LAYERS[0][1], 0)
    tensors = {"x": SAMPLES, "layer0": hidden, "layer1": hidden @ LAYERS[1][0].T + LAYERS[1][1]}
    found = ranges(MODEL, SAMPLES, **options)
    assert found.keys() == tensors.keys()
    for name, values in tensors.items():
        expected = low(values.min(axis=1)), high(values.max(axis=1))
        assert found[name] == pytest.approx(expected, 1e-5), name


def test_histograms_merge_exactly():
    values = normal(1000) ** 3
    whole, parts = Histogram.of(values), Histogram.of(values[:300]) + Histogram.of(values[300:])
    np.testing.assert_array_equal([parts.bins, parts.counts], [whole.bins, whole.counts])
    centres = np.repeat(whole.centres, whole.counts)
    np.testing.assert_allclose(np.sort(centres), np.sort(values), 0.008)


def test_the_histogram_cuts_off_an_outlier_unless_it_is_the_answer():
    samples = normal(128, 1 << 15)
    samples[5, 0] = 12
    summed = perceptron(*random_layers(1 << 15, 2))
    assert 5 < ranges(summed, samples)["x"][1] < 11
    assert ranges(chain("NEG", width=1 << 15), samples)["x"][1] == 12


def test_few_samples_leave_room_for_unseen_ones():
    seen, found = SAMPLES[:4], ranges(chain("NEG"), SAMPLES[:4])["x"]
    assert 2 * seen.min() <= found[0] < seen.min()
    assert seen.max() < found[1] <= 2 * seen.max()


def test_no_steps_go_where_the_reader_is_flat():
    low, high = ranges(chain("LOGISTIC"), SAMPLES * 100)["x"]
    assert -low == high == pytest.approx(6.24, abs=0.01)


def test_pixels_are_stored_exactly(rng):
    pixels = np.float32(rng.integers(0, 201, (30, 16)) / 255)
    (port,) = roundel.quantize(MODEL, pixels).inputs
    assert (port.scale, port.zero_point) == (pytest.approx(1 / 255), -128)


def test_int16_has_room_for_twice_what_was_seen():
    (port,) = roundel.quantize(chain("NEG"), SAMPLES, "int16").inputs
    assert port.scale * 32767 == pytest.approx(2 * np.abs(SAMPLES).max())


def test_recorded_ranges_outlast_a_file_and_take_the_place_of_data(tmp_path):
    roundel.calibrate(MODEL, SAMPLES, method="minmax").save(tmp_path / "ranges.circle")
    model = roundel.quantize(tmp_path / "ranges.circle")
    assert model.inputs[0].scale == pytest.approx(np.ptp(SAMPLES) / 255)
    assert relative_error(model, MODEL, SAMPLES) < 0.03


@pytest.mark.parametrize("method", ["histogram", "percentile"])
def test_the_model_does_not_depend_on_the_executor(executor, method):  # noqa: F811
    def stored(data, **options):
        model = roundel.quantize(MODEL, data, method=method, **options)
        return serialize(ir_of(model), Dialect.CIRCLE)

    assert stored(([x] for x in SAMPLES), executor=executor) == stored(SAMPLES)


@pytest.mark.parametrize("method", METHODS)
def test_a_sample_on_which_the_model_computes_nan_is_named(method):
    samples = np.abs(SAMPLES[:20])
    samples[17] = -1
    with pytest.raises(InputError, match=r"sample 17: the model computes (only )?NaN .* 'sqrt'"):
        roundel.calibrate(chain("SQRT"), samples, method=method)


def test_ones_methods_skip_some_nan_with_one_warning():
    with pytest.warns(UserWarning, match="sample 0: .* NaN .* skipped") as caught:
        found = ranges(chain("SQRT"), SAMPLES, method="percentile", percentiles=(0, 100))
    assert len(caught) == 1
    assert found["sqrt"][1] == pytest.approx(np.sqrt(SAMPLES.max()))


def test_an_overflow_is_named():
    with pytest.raises(InputError, match=r"sample \d: the model computes infinity in tensor 'exp'"):
        roundel.quantize(chain("EXP"), SAMPLES * 1e4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "histgram"}, "did you mean 'histogram'"),
        ({"percentiles": (5, 95)}, "the method is histogram"),
        ({"method": "percentile", "percentiles": 99}, "must be two numbers"),
        ({"method": "percentile", "percentiles": (1, 101)}, "from 0 to 100"),
        ({"method": "moving_average", "moving_average": (0, 0.1)}, "a whole number from 1 up"),
    ],
    ids=range(5),
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(OptionError, match=message):
        roundel.calibrate(MODEL, SAMPLES, **options)


@pytest.mark.parametrize(("to", "method"), [("int8", "histogram"), ("uint8", "percentile")])
def test_a_model_that_remembers_is_calibrated_and_evaluated_with_its_memory(to, method):
    s = Sketch(dtype=F32)
    (handle,) = s.add_all("VAR_HANDLE", [], [Tensor("handle", DType.RESOURCE, ())], shared_name="h")
    (before,) = s.add_all("READ_VARIABLE", [handle], [Tensor("before", F32, (1, 8))])
    after = s.add("ADD", s.add("MUL", before, np.float32([0.9])), s.input(F32, [1, 8]))
    s.add_all("ASSIGN_VARIABLE", [handle, after], [])
    model, stream = roundel.Model(s.model(after)), normal(60, 8)
    quantized = roundel.quantize(model, stream, to, method=method)

    def streamed(model):
        session = roundel.Session(model, engine="reference", float_io=True)
        return np.array([session.run(x[np.newaxis]) for x in stream])

    error = np.linalg.norm(streamed(quantized) - streamed(model)) / np.linalg.norm(streamed(model))
    assert error < 0.05
    (measured,) = roundel.diff(model, quantized, stream, layers=False).outputs
    assert 10 ** (-measured.sqnr / 20) == pytest.approx(error, rel=0.01)


@pytest.mark.parametrize("floor", [-np.inf, 0])
def test_a_sampled_histogram_has_exact_tails(rng, floor):
    values = np.maximum(rng.laplace(size=200_003), floor).astype(np.float32)
    sampled = Histogram.of(values)
    exact = reduce(add, map(Histogram.of, np.array_split(values, 10)))
    assert sampled.counts.sum() == pytest.approx(values.size)

    def beyond(histogram, bound):
        return histogram.counts[np.abs(histogram.centres) > bound].sum()

    assert beyond(sampled, 9) == beyond(exact, 9) > 5
    assert beyond(sampled, 1) == pytest.approx(beyond(exact, 1), rel=0.1)
