"""Resizes and converts images to a model input's size, channels and layout, at full depth."""

from collections.abc import Sequence

import numpy as np

from roundel.compiler.program import Port
from roundel.data.decoding import DecodedImage, full_scale
from roundel.data.request import Resize
from roundel.data.values import takes_reals
from roundel.errors import InputError, OptionError
from roundel.extras import require
from roundel.formats.arrays import StoredArray
from roundel.ir import Array, Dim
from roundel.ir.dims import surely_differ

#: The channel counts of grey, RGB and RGBA.
_CHANNELS = (1, 3, 4)
#: ITU-R 601, as in Pillow.
_LUMA = np.array([0.299, 0.587, 0.114])
#: Ink that is nowhere darker than this share of white would fade into a white background.
_LIGHT_INK = 0.75

Size = tuple[int, int]
Box = tuple[float, float, float, float]


def holds_pixels(stack: Array | StoredArray) -> bool:
    """Whether it could be an image or a stack of them, with the channels last."""
    shape = stack.shape
    return stack.dtype == np.uint8 and len(shape) >= 3 and shape[-1] in _CHANNELS and 0 not in shape


def fit_image(decoded: DecodedImage, port: Port, resize: Resize | None) -> Array:
    """Returns the pixels without a batch axis. A dynamic height or width is the image's own."""
    require("resizing images", "PIL")
    rows, columns, bands = decoded.pixels.shape
    height, width, channels, channels_first = _layout(port, bands)
    size, box = _geometry((columns, rows), height, width, resize or "stretch")
    pixels = _resize(_with_channels(decoded, channels, port), size, box)
    if pixels.dtype.kind == "f" and decoded.pixels.dtype.kind != "f" and not takes_reals(port):
        pixels = np.rint(pixels)
    if channels == 1 and len(port.shape) == 3 and port.shape[2] != 1:
        return pixels[..., 0]
    return pixels.transpose(2, 0, 1) if channels_first else pixels


def _with_channels(decoded: DecodedImage, channels: Dim, port: Port) -> DecodedImage:
    from PIL import Image

    pixels = decoded.pixels
    if pixels.shape[2] == channels:
        return decoded
    colour = pixels[..., :-1] if decoded.has_alpha else pixels
    if colour.shape[2] not in (1, 3) or channels not in _CHANNELS:
        raise InputError(f"it has {pixels.shape[2]} bands, but input {port} takes {channels}")
    if channels == 4:
        opaque = np.full_like(pixels[..., :1], full_scale(pixels))
        alpha = pixels[..., -1:] if decoded.has_alpha else opaque
        return DecodedImage(np.dstack([*[colour] * (3 // colour.shape[2]), alpha]), has_alpha=True)
    if decoded.has_alpha:
        colour = _composite(colour, pixels[..., -1:])
    if colour.shape[2] == channels:
        return DecodedImage(colour)
    if channels == 3:
        return DecodedImage(colour.repeat(3, axis=2))
    if colour.dtype == np.uint8:
        return DecodedImage.of(np.asarray(Image.fromarray(colour).convert("L")))
    return DecodedImage.of(colour @ _LUMA)


def _composite(colour: Array, alpha: Array) -> Array:
    """Composites the image over white, or over black if all that shows of it is light."""
    white = full_scale(colour)
    if alpha.min() >= white:
        return colour
    visible = colour[alpha[..., 0] > 0]
    brightness = visible @ _LUMA if visible.shape[1] == 3 else visible
    background = 0 if visible.size and brightness.min() > _LIGHT_INK * white else white
    opacity = alpha / np.float32(white)
    blended: Array = colour * opacity + background * (1 - opacity)
    return np.rint(blended).astype(np.uint8) if colour.dtype == np.uint8 else blended


def _resize(decoded: DecodedImage, size: Size, box: Box) -> Array:
    """Resizes bilinearly with antialiasing. Above 8 bits, Pillow takes only float planes."""
    from PIL import Image

    def resized(pixels: Array) -> Array:
        return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR, box))

    pixels = decoded.pixels
    if size == pixels.shape[1::-1] and box == (0, 0, *size):
        return pixels
    planes = np.moveaxis(pixels, 2, 0)
    if pixels.dtype == np.uint8:
        is_colour = len(planes) == 3 + decoded.has_alpha
        return resized(pixels) if is_colour else np.dstack(list(map(resized, planes)))
    # Large 32-bit integers that differ only in their last bits would be equal as float32.
    offset = np.float64(0 if pixels.dtype.kind == "f" else pixels.min())
    # A float image may hold signalling NaNs, or doubles beyond the range of float32.
    with np.errstate(invalid="ignore", over="ignore"):
        shifted = np.dstack([resized((plane - offset).astype(np.float32)) for plane in planes])
        return np.asarray(shifted + offset)


def _geometry(original: Size, height: Dim, width: Dim, resize: Resize) -> tuple[Size, Box]:
    """Returns the width and height of the result, and the crop box within the image."""
    wanted = (width, height)
    scaled: Sequence[float] = original
    if isinstance(resize, tuple):
        by_side = [round(side * resize[0] / min(original)) for side in original]
        scaled = by_side if len(resize) == 1 else resize[::-1]
    size = [w if isinstance(w, int) else int(s) for w, s in zip(wanted, scaled, strict=True)]
    if resize == "stretch":
        scaled = size
    elif resize == "crop":
        growth = max(size[0] / original[0], size[1] / original[1])
        scaled = [side * growth for side in original]
    elif size[0] > scaled[0] or size[1] > scaled[1]:
        raise OptionError(
            f"resized to {scaled[1]}x{scaled[0]}, it is smaller than the input's {height}x{width}"
        )
    left, top = (
        max(n * (1 - s / t) / 2, 0) for n, s, t in zip(original, size, scaled, strict=True)
    )
    middle = (left, top, original[0] - left, original[1] - top)
    return (size[0], size[1]), middle


def _layout(port: Port, bands: int) -> tuple[Dim, Dim, Dim, bool]:
    """Returns the input's height, width and channels, and whether the channels come first."""
    shape, known = port.shape, (*_CHANNELS, bands)
    if len(shape) == 3 and shape[2] not in known and not surely_differ(shape[0], 1):
        return shape[1], shape[2], 1, False
    if len(shape) in (3, 4) and 0 not in shape:
        first, middle, last = shape[-3:]
        if last in known:
            return first, middle, last, False
        if first in known:
            return middle, last, first, True
    raise InputError(
        f"input {port} does not take an image",
        remedy="images suit NHWC or NCHW, with 1, 3 or 4 channels",
    )
