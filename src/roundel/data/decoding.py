"""Decodes image files into arrays at their full bit depth.

Pillow reads 8-bit images. It clips, rescales or refuses most deeper ones, so tifffile reads
high-bit-depth TIFFs, and imagecodecs reads such PNG and JPEG 2000 in colour.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from roundel.errors import FileError, RoundelError
from roundel.extras import require
from roundel.files import reading
from roundel.ir import Array

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

#: These count as images whatever they hold, so that one which cannot be read is never skipped.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".j2k", ".jxl", ".png", ".apng", ".bmp", ".gif"),
    *(".webp", ".avif", ".heic", ".heif", ".tif", ".tiff", ".tga", ".qoi", ".exr", ".dng"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".pfm"),
}
_OTHER_SUFFIXES = {".npy", ".npz", ".wav", ".csv", ".tsv", ".txt", ".json", ".xml", ".h5", ".hdf5"}
#: Formats with a signature that raw data will not have by chance, to find under any name.
_MAGIC_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "AVIF")
#: Pillow recognizes these, but needs another program to decode them.
_STUB_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION, _BITS_PER_SAMPLE, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 274, 258, 338, 339
#: For each EXIF orientation: whether to mirror left and right, then the quarter turns to the left.
_UPRIGHT = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}
_MAX_VALUES = 1 << 29


class DecodedImage(NamedTuple):
    #: Height, width and channels.
    pixels: Array
    #: Whether the last channel is alpha, which is not premultiplied.
    has_alpha: bool = False

    @classmethod
    def of(cls, pixels: Array) -> "DecodedImage":
        """Wraps grey or RGB pixels, either of which may be followed by alpha."""
        pixels = np.atleast_3d(pixels)
        return cls(pixels, pixels.shape[2] in (2, 4))


def is_image(path: Path) -> bool:
    """Whether the file has a well-known image suffix, or content that Pillow recognizes."""
    suffix = path.suffix.lower()
    if suffix in _SUFFIXES or suffix in _OTHER_SUFFIXES or not find_spec("PIL"):
        return suffix in _SUFFIXES
    from PIL import Image

    by_suffix = Image.registered_extensions().get(suffix)
    formats = [f for f in (by_suffix, *_MAGIC_FORMATS) if f and f in Image.OPEN]
    if by_suffix in _STUB_FORMATS or not path.is_file():
        return False
    with suppress(Exception), Image.open(path, formats=formats):
        return True
    return False


def decode_image(path: Path) -> DecodedImage:
    """Returns the first frame, rotated by its EXIF orientation."""
    require("reading images", "PIL")
    from PIL import Image

    with reading(path) as file:
        try:
            return _decode(file)
        except RoundelError:
            raise
        except (Image.DecompressionBombError, MemoryError) as error:
            raise FileError(f"{path} is too large an image: {error}") from error
        except Exception as error:  # The decoders trip over damage in any number of ways.
            raise FileError(
                f"{path} is not a whole image of a known kind",
                remedy="convert it to PNG or TIFF, or leave it out",
            ) from error


def _decode(file: BinaryIO) -> DecodedImage:
    from PIL import Image, ImageOps, UnidentifiedImageError

    is_tiff = file.read(4) in _TIFF_SIGNATURES
    try:
        image = Image.open(file)
    except UnidentifiedImageError:
        if not is_tiff:
            raise
        return _deep_tiff(file)
    if is_tiff and not _is_plain_tiff(image):
        return _deep_tiff(file)
    if (deep := _deep_pixels(image, file)) is not None:
        return _apply_orientation(DecodedImage.of(deep), image.getexif().get(_ORIENTATION, 1))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return DecodedImage.of(np.asarray(image))
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return DecodedImage.of(np.asarray(image if image.mode == mode else image.convert(mode)))


def _is_plain_tiff(image: "ImageFile") -> bool:
    """Whether its samples are unsigned, of at most 8 bits, and all colour or alpha."""
    tags = image.getexif()
    bits, formats, extras = (
        np.atleast_1d(tags.get(tag, 1))
        for tag in (_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _EXTRA_SAMPLES)
    )
    return bool((bits <= 8).all() and (formats == 1).all() and extras.all())


@contextmanager
def _strict_tifffile() -> Iterator[None]:
    """Raises on damage, which tifffile would only log before filling in zeros."""

    def raise_errors(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            raise ValueError(record.getMessage())
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(raise_errors)
    try:
        yield
    finally:
        logger.removeFilter(raise_errors)


def _deep_tiff(file: BinaryIO) -> DecodedImage:
    require("reading TIFFs of more than 8 bits", "tifffile", "imagecodecs")
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

    file.seek(0)
    with _strict_tifffile(), TiffFile(file) as tiff:
        page = tiff.pages.first
        if prod(page.shape) > _MAX_VALUES:
            raise MemoryError(f"it has over {_MAX_VALUES:,} values")
        if page.photometric not in (
            PHOTOMETRIC.MINISWHITE,
            PHOTOMETRIC.MINISBLACK,
            PHOTOMETRIC.RGB,
        ):
            raise ValueError("its samples are not levels of grey, or of red, green and blue")
        pixels = page.asarray().reshape(page.shaped)
        orientation, last = page.tags.valueof(_ORIENTATION, 1), page.extrasamples[-1:]
    # The axes are planes, depth, height, width and samples. Either planes or samples is 1.
    pixels = np.concatenate(pixels[:, 0], axis=-1)
    if pixels.dtype.kind not in "iuf" or not pixels.size:
        raise ValueError("it has no real numbers")
    if EXTRASAMPLE.ASSOCALPHA in last:
        opacity = pixels[..., -1:] / full_scale(pixels)
        colour = pixels[..., :-1] / np.where(opacity > 0, opacity, 1)
        pixels[..., :-1] = colour.clip(max=None if pixels.dtype.kind == "f" else full_scale(pixels))
    return _apply_orientation(
        DecodedImage(pixels, any(last) and pixels.shape[2] in (2, 4)), int(orientation)
    )


def _deep_pixels(image: "ImageFile", file: BinaryIO) -> Array | None:
    """Returns the pixels of a PNG, JPEG 2000 or Netpbm file whose depth Pillow would change."""
    if image.format not in ("PNG", "JPEG2000", "PPM"):
        return None
    codec, _, offset, arguments = image.tile[0]
    if image.format == "PPM":
        # Pillow has parsed the header. Its "raw" codec is for the files that it does not rescale.
        if codec == "raw" and image.mode == "I":
            return np.asarray(image).astype(np.uint16)
        if codec == "raw" or not isinstance(arguments, tuple) or arguments[-1] < 256:
            return None
        file.seek(offset)
        shape = (image.height, image.width, len(image.getbands()))
        if codec == "ppm_plain":
            return np.array(file.read().split()[: prod(shape)]).astype(np.uint16).reshape(shape)
        return np.frombuffer(file.read(), ">u2", prod(shape)).astype(np.uint16).reshape(shape)
    if image.format == "PNG" and arguments not in ("RGB;16B", "RGBA;16B", "LA;16B"):
        return None
    require("reading 16-bit colour images and JPEG 2000", "imagecodecs")
    import imagecodecs

    file.seek(0)
    decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode
    pixels: Array = decode(file.read())
    return None if pixels.dtype == np.uint8 else pixels


def _apply_orientation(decoded: DecodedImage, orientation: int) -> DecodedImage:
    is_mirrored, turns = _UPRIGHT.get(orientation, (0, 0))
    pixels = decoded.pixels[:, ::-1] if is_mirrored else decoded.pixels
    return decoded._replace(pixels=np.rot90(pixels, turns))


def full_scale(pixels: Array) -> float:
    """Returns the value of white, which is also that of full opacity."""
    return 1 if pixels.dtype.kind == "f" else int(np.iinfo(pixels.dtype).max)
