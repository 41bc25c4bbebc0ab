"""Folders of images."""

import numpy as np
import pytest

from roundel.data import Data, open_data
from roundel.errors import FileError, InputError, OptionError
from tests.support.models.with_metadata import BATCH, LENGTH, port
from tests.support.tools import package

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


@pytest.fixture
def save(tmp_path):
    image = package("PIL.Image")

    def save(name, pixels=PIXELS, mode=None, **options):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        image.fromarray(pixels).convert(mode).save(tmp_path / name, **options)

    return save


def first(folder, *shape, dtype="uint8", scale=1.0, zero_point=0, **options):
    ports = [port(*shape, dtype=dtype, scale=scale, zero_point=zero_point)]
    return next(iter(open_data(Data(folder, **options), ports))).arrays[0]


def test_the_model_decides_the_layout(save, tmp_path):
    save("a.PNG")
    np.testing.assert_array_equal(first(tmp_path, 1, 4, 6, 3), [PIXELS])
    np.testing.assert_array_equal(first(tmp_path, BATCH, LENGTH, LENGTH, 3), [PIXELS])
    np.testing.assert_array_equal(first(tmp_path / "a.PNG", 4, 6, 3), PIXELS)
    np.testing.assert_array_equal(first(tmp_path, 1, 3, 4, 6), [PIXELS.transpose(2, 0, 1)])
    for shape in ((1, 4, 6, 1), (1, 1, 4, 6), (1, 4, 6)):
        grey = first(tmp_path, *shape)
        assert grey.shape == shape
        np.testing.assert_allclose(grey.reshape(4, 6), PIXELS @ [0.299, 0.587, 0.114], atol=0.51)
    with pytest.raises(InputError, match="does not take an image"):
        first(tmp_path, 1, 72)


def test_scaling(save, tmp_path):
    save("a.png")
    scaling = {"dtype": "float32", "scale": None, "mean": [1, 2, 3], "deviation": [2, 4, 8]}
    expected = (PIXELS - [1.0, 2, 3]) / [2, 4, 8]
    np.testing.assert_array_equal(first(tmp_path, 1, 4, 6, 3, **scaling)[0], expected)
    planes = first(tmp_path, 1, 3, 4, 6, **scaling)[0]
    np.testing.assert_array_equal(planes, expected.transpose(2, 0, 1))


def test_resizing(save, tmp_path):
    save("a.png")
    np.testing.assert_array_equal(first(tmp_path, 4, 4, 3, resize="crop"), PIXELS[:, 1:5])
    for size in (4, "4x6", (4, 6)):
        np.testing.assert_array_equal(first(tmp_path, 2, 2, 3, resize=size), PIXELS[1:3, 2:4])
    assert first(tmp_path, LENGTH, LENGTH, 3, resize=8).shape == (8, 12, 3)
    with pytest.raises(OptionError, match="resized to 2x3, it is smaller than the input's 4x4"):
        first(tmp_path, 4, 4, 3, resize=2)
    save("a.png", np.repeat([[0, 0, 200, 200]], 2, 0).astype(np.uint8))
    assert first(tmp_path, 1, 1, 8, 1).ravel().tolist() == [0, 0, 0, 50, 150, 200, 200, 200]


def test_arrays_of_pixels_are_images_on_request(tmp_path):
    np.savez(tmp_path / "d.npz", x=[PIXELS, PIXELS[::-1]], y=[7, 3])
    ports = [port(BATCH, 3, 4, 2)]
    dataset = open_data(Data(tmp_path / "d.npz", resize="crop", deviation=2), ports)
    assert (dataset.count, [sample.labels for sample in dataset]) == (2, [(7,), (3,)])
    expected = PIXELS[None, ::-1, 2:4].transpose(0, 3, 1, 2) / 2
    np.testing.assert_array_equal(list(dataset)[1].arrays[0], expected)
    grey = first([PIXELS[..., :1]], 1, 4, 4, 3, resize="crop")
    np.testing.assert_array_equal(grey, PIXELS[None, :, 1:5, [0, 0, 0]])
    with pytest.raises(InputError, match="give --resize"):
        open_data(tmp_path / "d.npz", ports)


def test_a_photo_is_turned_upright(save, tmp_path):
    exif = package("PIL.Image").Exif()
    exif[0x0112] = 6
    save("a.png", np.rot90(PIXELS), exif=exif)
    np.testing.assert_array_equal(first(tmp_path, 4, 6, 3), PIXELS)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK"])
def test_other_modes(save, tmp_path, mode):
    grey = PIXELS[..., 0]
    save("a.tiff", grey, mode)
    np.testing.assert_array_equal(first(tmp_path, 4, 6, 3), np.dstack([grey] * 3))


def test_bad_folders(save, tmp_path):
    save("a.png")
    np.save(tmp_path / "b.npy", PIXELS)
    with pytest.raises(FileError, match="has both arrays and images; choose with --data-format"):
        first(tmp_path, 4, 6, 3)
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:60])
    with pytest.raises(FileError, match=r"a\.png is not a whole image"):
        first(tmp_path, 4, 6, 3, format="images")


def test_a_tiff_with_text_for_an_offset_is_named(save, tmp_path):
    save("odd.tiff")
    path, strip_offsets = tmp_path / "odd.tiff", b"\x11\x01"
    path.write_bytes(path.read_bytes().replace(strip_offsets + b"\4\0", strip_offsets + b"\2\0"))
    with pytest.raises(FileError, match=r"odd\.tiff is not a whole image"):
        first(tmp_path, 1, 4, 6, 3)
