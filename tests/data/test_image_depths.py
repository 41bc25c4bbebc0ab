"""Images keep their pixel values, whatever their depth, transparency or suffix."""

from pathlib import Path

import numpy as np
import pytest

from roundel.data import Data, open_data
from roundel.errors import FileError, InputError
from tests.support.models.with_metadata import port
from tests.support.tools import package

RAMP = np.arange(48).reshape(6, 8)
COLOUR = np.uint16(np.dstack([RAMP, 1000 + RAMP, 65535 - RAMP]))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pillow():
    return package("PIL.Image")


def read(path, *shape, dtype="float32", **options):
    scale = {"mean": 0} if dtype == "float32" else {}
    (sample,) = open_data(Data(path, **scale | options), [port(1, *shape, dtype=dtype)])
    return sample.arrays[0][0]


def assert_keeps(path, levels):
    levels = np.atleast_3d(levels)
    np.testing.assert_array_equal(read(path, *levels.shape), np.float32(levels))
    # Away from the edges, halving a ramp gives the mean of each block of four.
    halved = levels.reshape(3, 2, 4, 2, -1).mean(axis=(1, 3), dtype=float)
    np.testing.assert_allclose(read(path, *halved.shape)[1, 1:3], halved[1, 1:3], rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"compression": "lzw", "byteorder": ">"}])
@pytest.mark.parametrize(
    "levels",
    [
        np.float32(RAMP / 64),
        np.float16(RAMP / 64),
        np.float64(RAMP * 4 - 300),
        np.int8(RAMP - 20),
        np.int16(RAMP * 8 - 1024),
        np.int32(RAMP - 100_000),
        np.uint32(RAMP * 2**26),
        COLOUR,
        np.float32(COLOUR) / 7,
    ],
    ids=lambda levels: f"{levels.dtype}-{levels.ndim}",
)
def test_deep_tiffs(levels, options):
    photometric = "rgb" if levels.ndim == 3 else "minisblack"
    package("tifffile").imwrite("a.tif", levels, photometric=photometric, **options)
    assert_keeps("a.tif", levels)


@pytest.mark.parametrize("tag", [b"\x11\x01\4\0", b"\x53\x01\3\0"], ids=["offsets", "format"])
def test_a_deep_tiff_with_a_damaged_tag_is_refused(tag):
    package("tifffile").imwrite("a.tif", np.float32(RAMP))
    Path("a.tif").write_bytes(Path("a.tif").read_bytes().replace(tag, tag[:2] + b"\xff\0"))
    with pytest.raises(FileError, match="is not a whole image"):
        read("a.tif", 6, 8, 1)


def test_tiffs_of_many_bands():
    bands = np.uint16([RAMP * n for n in range(1, 6)])
    package("tifffile").imwrite("a.tif", bands, photometric="minisblack", planarconfig="separate")
    np.testing.assert_array_equal(read("a.tif", 5, 6, 8), bands)
    with pytest.raises(InputError, match="it has 5 bands"):
        read("a.tif", 6, 8, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_16_bit_image_follows_its_exif_orientation(pillow, orientation):
    exif = pillow.Exif()
    exif[274] = orientation
    pillow.fromarray(np.uint8(RAMP)).save("a.png", exif=exif)
    package("tifffile").imwrite("a.tif", np.int16(RAMP), extratags=[(274, "H", 1, orientation)])
    shape = (8, 6, 1) if orientation > 4 else (6, 8, 1)
    np.testing.assert_array_equal(read("a.tif", *shape), read("a.png", *shape))


@pytest.mark.parametrize("levels", [COLOUR[..., 1].copy(), COLOUR], ids=["grey", "colour"])
def test_sixteen_bits(levels):
    codecs = package("imagecodecs")
    Path("a.png").write_bytes(codecs.png_encode(levels))
    Path("a.jp2").write_bytes(codecs.jpeg2k_encode(levels, reversible=True))
    binary, plain = (6, 3) if levels.ndim == 3 else (5, 2)
    header = f" 8 6 {levels.max()}\n"
    Path("a.pnm").write_bytes(f"P{binary}{header}".encode() + levels.astype(">u2").tobytes())
    Path("b.pnm").write_text(f"P{plain}{header}" + " ".join(map(str, levels.flat)))
    for name in ("a.png", "a.jp2", "a.pnm", "b.pnm"):
        assert_keeps(name, levels)
    assert read("a.png", 3, 4, 1, dtype="int32").min() > 1000


def test_a_scale_for_another_depth_is_refused(pillow):
    pillow.fromarray(COLOUR[..., 2]).save("deep.png")
    with pytest.raises(InputError, match=r"give --mean 32767\.5 --std 32767\.5"):
        read("deep.png", 6, 8, 1, mean=127.5, deviation=127.5)
    with pytest.raises(InputError, match="uint16 levels, from 65488 to 65535"):
        read("deep.png", 6, 8, 1, mean=None)
    pillow.fromarray(np.uint8(RAMP)).save("plain.png")
    with pytest.raises(InputError, match="both uint16 and uint8 levels"):
        read(".", 6, 8, 1, deviation=65535)


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize("form", ["RGBA", "LA", "palette", "deep"])
def test_ink_on_a_transparent_ground(pillow, form, ink):
    alpha = np.uint8(RAMP * 5)
    pixels = np.dstack([np.full_like(alpha, ink)] * 3 + [alpha])
    if form == "palette":
        image = pillow.fromarray(np.uint8(RAMP))
        image.putpalette([ink] * 3 * 48)
        image.save("a.png", transparency=alpha.tobytes())
    elif form == "deep":
        Path("a.png").write_bytes(package("imagecodecs").png_encode(np.uint16(pixels) * 257))
    else:
        pillow.fromarray(pixels).convert(form).save("a.png")
    scale = {"deviation": 257} if form == "deep" else {}
    expected = np.atleast_3d(alpha if ink else 255 - alpha)
    for channels in (1, 3):
        found = read("a.png", 6, 8, channels, **scale)
        np.testing.assert_allclose(found, expected.repeat(channels, 2), atol=1e-3)
    np.testing.assert_array_equal(read("a.png", 6, 8, 4, **scale), pixels)


def test_no_image_is_skipped(pillow):
    formats = {"a.jfif": "JPEG", "b.JPE": "JPEG", "c.pcx": "PCX", "d.tga": "TGA", "e": "PNG"}
    formats |= {"f.jpg_large": "JPEG", "g.sgi": "SGI", "h.avif": "PNG"}
    for name, form in formats.items():
        pillow.new("RGB", (4, 4), "white").save(name, form)
    Path("README.md").write_text("Pictures")
    data, ports = Data(".", mean=0), [port(1, 4, 4, 3)]
    found = {sample.name: sample.arrays[0].min() for sample in open_data(data, ports)}
    assert found == dict.fromkeys(formats, 255)
    Path("i.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(FileError, match=r"i\.heic is not a whole image of a known kind"):
        list(open_data(data, ports))
