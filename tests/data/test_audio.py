"""WAV files as waveforms."""

import wave
from pathlib import Path

import numpy as np
import pytest

from roundel.data import Data, Description, for_model, open_data
from roundel.errors import FileError, InputError
from tests.support.models.with_metadata import BATCH, LENGTH, colour_classifier, described, port
from tests.support.tools import package

PCM = np.int16([[0, 256], [16384, -512], [-32768, 0], [32512, 1024], [256, 256]])
WAVE = PCM / 32768


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    package("soundfile")
    monkeypatch.chdir(tmp_path)


def record(name, pcm=PCM[:, :1], rate=16000):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with wave.open(name, "wb") as file:
        file.setparams((pcm.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(pcm.astype("<i2").tobytes())


def read(wanted, **options):
    (sample,) = open_data(Data("a.wav", **options), [wanted])
    return sample.arrays[0]


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT"])
def test_every_depth_has_one_scale(subtype):
    package("soundfile").write("a.wav", WAVE[:, 0], 16000, subtype)
    np.testing.assert_array_equal(read(port(1, 5)), [WAVE[:, 0]])
    np.testing.assert_array_equal(read(port(1, 5, dtype="int16")), [PCM[:, 0]])


def test_an_input_made_for_pcm_values_asks_for_the_scale():
    record("a.wav")
    wanted = port(5, dtype="int16", scale=1.0)
    with pytest.raises(InputError, match=r"give --std 3\.0517578125e-05"):
        read(wanted)
    np.testing.assert_array_equal(read(wanted, deviation=3.0517578125e-05), PCM[:, 0])


def test_channels():
    record("a.wav", PCM)
    for shape in ((1, 5, 2), (BATCH, LENGTH, 2)):
        np.testing.assert_array_equal(read(port(*shape)), [WAVE])
    for shape in ((1, 2, 5), (1, 2, LENGTH)):
        np.testing.assert_array_equal(read(port(*shape)), [WAVE.T])
    for shape in ((5,), (LENGTH,), (BATCH, 5), (BATCH, LENGTH), (1, 1, 5), (5, 1), (LENGTH, 1)):
        np.testing.assert_array_equal(read(port(*shape)).ravel(), WAVE.mean(axis=1))
    with pytest.raises(InputError, match="does not take a waveform of 2 channels; if it takes"):
        read(port(1, 49, 10, 1))


def test_lengths_change_only_on_request():
    record("a.wav")
    with pytest.raises(InputError, match=r"5 samples at 16000 Hz, but .* takes 3; .*--resize crop"):
        read(port(1, 3))
    assert read(port(3), resize="crop").tolist() == [*WAVE[:3, 0]]
    assert read(port(7), resize="crop").tolist() == [*WAVE[:, 0], 0, 0]


def test_class_folders_and_sample_rates():
    record("d/yes/a.wav")
    record("d/no/a.WAV")
    assert [sample.labels for sample in open_data("d", [port(1, 5)])] == [(0,), (1,)]
    model = Description(described(colour_classifier(), sample_rate=8000))
    with pytest.raises(InputError, match="16000 Hz, but the model's metadata asks for 8000 Hz"):
        list(open_data(for_model("d", model, "unused"), [port(1, 5)]))
    record("d/yes/b.wav", rate=44100)
    with pytest.raises(InputError, match=r"b\.wav: .* 44100 Hz, but earlier recordings have 16000"):
        list(open_data("d", [port(1, 5)]))


def test_a_damaged_file_is_named():
    Path("a.wav").write_bytes(b"RIFF\0\0\0\0WAVE")
    with pytest.raises(FileError, match=r"a\.wav is not a whole WAV file"):
        read(port(5))
