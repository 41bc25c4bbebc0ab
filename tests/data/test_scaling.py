"""The scale of pixels comes from the user or from the model, and is never guessed."""

import re
from dataclasses import replace

import numpy as np
import pytest

import roundel
from roundel.data import Data, Description, for_model, open_data
from roundel.errors import InputError, ModelError
from tests.support.models.with_metadata import colour_classifier, described, port, saved
from tests.support.tools import package

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
MEAN, DEVIATION = [120, 110, 100], [60, 50, 40]
RUN = "--engine reference -o out.npz"


@pytest.fixture(autouse=True)
def _photo(desk, tmp_path):
    (tmp_path / "photos").mkdir()
    package("PIL.Image").fromarray(PIXELS).save("photos/a.png")
    saved(colour_classifier(), "plain.circle")
    saved(described(colour_classifier(), MEAN, DEVIATION), "described.tflite")


def given(dtype, scale, zero_point, model=None):
    ports = [port(1, 4, 4, 3, dtype=dtype, scale=scale, zero_point=zero_point)]
    data = for_model("photos", Description(model), "scored")
    return next(iter(open_data(data, ports))).arrays[0][0].astype(int)


@pytest.mark.parametrize(
    "line",
    [
        "run plain.circle -d photos",
        "quantize plain.circle -o q.circle -d photos",
        "quantize plain.circle -o q.circle -d photos --record-ranges",
        "diff plain.circle plain.circle -d photos",
        "diff plain.circle plain.circle -d photos --mean 0 --second-data photos",
        "train plain.circle -o t.circle -d photos",
        "export plain.circle -o c -d photos",
        "onecc quantize -i plain.circle -o q.circle -d photos",
    ],
)
def test_every_command_refuses_images_without_a_scale(desk, line):
    outcome = desk.roundel(line)
    assert outcome.status == 1
    assert "--mean 0 --std 255 (0 to 1)" in outcome.err


def test_the_offered_flags_do_what_they_say(desk):
    offers = re.findall(r"--mean \S+ --std \S+", desk.roundel("run plain.circle -d photos").err)
    unit = PIXELS.mean(axis=(0, 1)) / 255
    imagenet = (unit - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    for flags, expected in zip(offers, [unit, 2 * unit - 1, imagenet, 255 * unit], strict=True):
        assert desk.roundel(f"run plain.circle -d photos {flags} {RUN}").err == ""
        np.testing.assert_allclose(np.load("out.npz")["0.output_0"][0], expected, atol=1e-4)


def test_the_second_data_and_onecc_take_a_scale(desk):
    second = "--second-data photos --second-mean 9 --second-std 3"
    same = desk.roundel(f"diff plain.circle plain.circle -d photos --mean 9 --std 3 {second}")
    assert "exact" in same.out
    desk.passes("quantize -i plain.circle -o q.circle -d photos --mean 0,0,0 --std 255")
    assert roundel.load("q.circle").inputs[0].scale == pytest.approx(1 / 255, rel=0.1)


def test_metadata_gives_the_scale_and_survives(desk):
    expected = (PIXELS.mean(axis=(0, 1)) - MEAN) / DEVIATION
    for line in (
        "optimize described.tflite -o fast.circle",
        "quantize fast.circle -o q.tflite -d photos",
        "diff plain.circle q.tflite -d photos",
        "export q.tflite -o c --target host -d photos",
        "onecc quantize -i fast.circle -o one.circle -d photos",
    ):
        assert desk.roundel(line)[::2] == (0, "")
    for model, tolerance in (("fast.circle", 1e-5), ("q.tflite", 0.03), ("one.circle", 0.03)):
        assert desk.roundel(f"run {model} -d photos --float-io {RUN}").err == ""
        np.testing.assert_allclose(np.load("out.npz")["0.output_0"][0], expected, atol=tolerance)
    desk.roundel(f"run fast.circle -d photos --mean 0 {RUN}")
    np.testing.assert_allclose(np.load("out.npz")["0.output_0"][0], PIXELS.mean(axis=(0, 1)))


def test_metadata_that_cannot_be_trusted_is_refused():
    other = roundel.Model(described(colour_classifier(), [0], [255]))
    with pytest.raises(InputError, match="different scales"):
        roundel.diff("described.tflite", other, "photos")
    ((name, content),) = (model := described(colour_classifier(), [0], [1])).metadata
    with pytest.raises(ModelError, match="TFLITE_METADATA is damaged"):
        given("float32", None, 0, replace(model, metadata=((name, content[:40]),)))
    with pytest.raises(ModelError, match="TFLITE_METADATA is damaged"):
        given("float32", None, 0, described(colour_classifier(), [0, 0, 0], [1, 1]))


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point"),
    [("uint8", 1 / 128, 128), ("uint8", 1, 0), ("int8", 1 / 255, -128), ("int8", 2 / 255, -1)],
)
def test_a_usual_quantized_range_states_the_scale(dtype, scale, zero_point):
    expected = PIXELS.astype(int) + np.iinfo(dtype).min
    np.testing.assert_array_equal(given(dtype, scale, zero_point), expected)


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point"),
    [("uint8", 0.0187, 114), ("int8", 0.0187, -14), ("int8", 1 / 127, 0), ("int16", 2**-15, 0)],
)
def test_any_other_quantized_range_needs_one(dtype, scale, zero_point):
    with pytest.raises(InputError, match="does not say how pixels are scaled"):
        given(dtype, scale, zero_point)
    found = given(dtype, scale, zero_point, described(colour_classifier(), [0], [256]))
    np.testing.assert_allclose(found, PIXELS / 256 / scale + zero_point, atol=0.501)


def test_an_images_scale_is_not_given_to_the_floats_beside_it():
    np.save("speed.npy", np.float32([[30]]))
    ports = [port(1, 1, name="speed"), port(1, 4, 4, 3)]
    (sample,) = open_data(Data(["photos/a.png", "speed.npy"], deviation=255), ports)
    assert sample.arrays[0] == 30
    np.testing.assert_allclose(sample.arrays[1][0], PIXELS / 255, rtol=1e-6)
