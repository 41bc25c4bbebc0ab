"""Image files, as pixels in the size and layout that a model's input has."""

import os
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from roundel.compiler.program import Port
from roundel.data.listing import folder_entries
from roundel.data.request import Resize
from roundel.errors import FileError, InputError, OptionError, located
from roundel.extras import require
from roundel.files import reading
from roundel.formats.arrays import StoredArray
from roundel.ir import Array, Dim
from roundel.ir.dims import surely_differ

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_MODES: dict[Dim, str] = {1: "L", 3: "RGB", 4: "RGBA"}
#: How many folders deep images are looked for.
_DEEPEST = 8


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def find_images(folder: Path) -> list[tuple[Path, int | None]]:
    """Each image with its class, if they all lie in folders of their own and there are several.

    Classes take turns, so that the first few samples are not all alike.
    """
    entries = folder_entries(folder)
    classes = {path.name: list(_within(path, 1)) for path in filter(os.path.isdir, entries)}
    loose = list(filter(is_image, filter(os.path.isfile, entries)))
    if loose or sum(map(bool, classes.values())) < 2:
        return [(path, None) for paths in (loose, *classes.values()) for path in paths]
    # Training libraries number the classes in this order.
    names = sorted(classes)
    numbered = all(name.isdecimal() and len(name) < 10 for name in names)
    columns = [
        [(path, int(name) if numbered else position) for path in classes[name]]
        for position, name in enumerate(names)
    ]
    return [image for row in zip_longest(*columns) for image in row if image]


def _within(folder: Path, depth: int) -> Iterator[Path]:
    for path in folder_entries(folder):
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises if it may not be read)
            yield from [path] if is_image(path) else ()
        elif depth < _DEEPEST and not path.is_symlink():
            yield from _within(path, depth + 1)


def read_image(path: Path, port: Port, resize: Resize | None) -> Array:
    """Upright, in uint8, and without a batch axis. A dynamic height or width is the image's."""
    require("reading images", "PIL")
    from PIL import Image, ImageOps

    with reading(path) as file:
        try:
            image = ImageOps.exif_transpose(Image.open(file))
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit grey, and not scale it.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGBA")
        except (Image.DecompressionBombError, MemoryError) as error:
            raise FileError(f"{path} is too large an image: {error}") from error
        except Exception as error:  # Pillow's readers trip over damage in any number of ways.
            raise FileError(f"{path} is not a whole image of a known kind") from error
    with located(path):
        return _fitted(image, port, resize or "stretch")


def holds_pixels(stack: Array | StoredArray) -> bool:
    """Whether it could be an image or a stack of them, with the channels last."""
    shape = stack.shape
    return stack.dtype == np.uint8 and len(shape) >= 3 and shape[-1] in _MODES and 0 not in shape


def fit_pixels(pixels: Array, port: Port, resize: Resize) -> Array:
    """As `read_image`, for an array of height, width and channels."""
    require("resizing images", "PIL")
    from PIL import Image

    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    return _fitted(image, port, resize)


def _fitted(image: "Image", port: Port, resize: Resize) -> Array:
    height, width, channels, channels_first = _layout(port)
    image = _resized(image.convert(_MODES[channels]), height, width, resize)
    pixels = np.atleast_3d(np.asarray(image))
    pixels = pixels.transpose(2, 0, 1) if channels_first else pixels
    return pixels if len(port.shape) == 4 or channels != 1 else pixels.reshape(image.size[::-1])


def _resized(image: "Image", height: Dim, width: Dim, resize: Resize) -> "Image":
    from PIL.Image import Resampling

    wanted = (width, height)
    scaled: Sequence[float] = image.size
    if isinstance(resize, tuple):
        by_side = [round(length * resize[0] / min(image.size)) for length in image.size]
        scaled = by_side if len(resize) == 1 else resize[::-1]
    size = [w if isinstance(w, int) else int(s) for w, s in zip(wanted, scaled, strict=True)]
    if resize == "stretch":
        scaled = size
    elif resize == "crop":
        growth = max(size[0] / image.width, size[1] / image.height)
        scaled = [length * growth for length in image.size]
    elif size[0] > scaled[0] or size[1] > scaled[1]:
        raise OptionError(
            f"resized to {scaled[1]}x{scaled[0]}, it is smaller than the input's {height}x{width}"
        )
    left, top = (
        max(n * (1 - s / t) / 2, 0) for n, s, t in zip(image.size, size, scaled, strict=True)
    )
    middle = (left, top, image.width - left, image.height - top)
    return image.resize((size[0], size[1]), Resampling.BILINEAR, middle)


def _layout(port: Port) -> tuple[Dim, Dim, Dim, bool]:
    """Height, width, channels, and whether the channels come first."""
    shape = port.shape
    if len(shape) == 3 and shape[2] not in _MODES and not surely_differ(shape[0], 1):
        return shape[1], shape[2], 1, False
    if len(shape) in (3, 4) and 0 not in shape:
        first, middle, last = shape[-3:]
        if last in _MODES:
            return first, middle, last, False
        if first in _MODES:
            return middle, last, first, True
    raise InputError(
        f"input {port} does not take an image",
        remedy="images suit NHWC or NCHW, with 1, 3 or 4 channels",
    )
