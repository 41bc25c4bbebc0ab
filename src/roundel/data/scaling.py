"""Lists the usual pixel normalizations, and checks that a wrong one is not used."""

from collections.abc import Collection, Sequence

import numpy as np

from roundel.compiler.program import Port
from roundel.errors import InputError
from roundel.ir import Array, DType

Numbers = tuple[float, ...]
#: A mean and a deviation.
Scale = tuple[Numbers, Numbers]

_IDENTITY: Scale = (0,), (1,)
_USUAL: dict[str, Scale] = {
    "0 to 1": ((0,), (255,)),
    "-1 to 1": ((127.5,), (127.5,)),
    "ImageNet's, as in torchvision": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "0 to 255": _IDENTITY,
}
_USUAL_RANGES = ((0, 1), (-1, 1), (0, 255))
#: How far a quantized range may be from a usual one, in steps. Its zero point has been rounded.
_SLACK_STEPS = 1.5


def _flags(scale: Scale, factor: float = 1) -> str:
    mean, deviation = (",".join(f"{factor * n:.7g}" for n in numbers) for numbers in scale)
    return f"--mean {mean} --std {deviation}"


USUAL_CHOICES = "the usual ones are " + ", ".join(
    f"{_flags(scale)} ({name})" for name, scale in _USUAL.items()
)


def unknown_scale(port: Port, pixels: Array, image_type: str) -> InputError:
    choices = USUAL_CHOICES
    if image_type != "uint8":
        choices = (
            f"this image has {image_type} levels, from {pixels.min():.6g} to {pixels.max():.6g}, "
            f"and {_flags(_IDENTITY)} takes them as they are"
        )
    return InputError(
        f"input {port} does not say how pixels are scaled",
        remedy="give the mean and deviation that the model was trained with (in Python, to "
        f"roundel.Data): {choices}",
    )


def inputs_are_pixels(ports: Sequence[Port], stated: Scale | None) -> bool:
    """Whether the 256 quantized values of each input are the 256 values of a pixel.

    They are if they span the metadata's normalized black and white, or else a usual range.
    """
    ranges: Sequence[tuple[object, object]] = _USUAL_RANGES
    if stated:
        mean, deviation = map(np.array, stated)
        ranges = [(-mean / deviation, (255 - mean) / deviation)]
    # A symmetric int8 input spans -1 to 1 for pixels from 0 to 1 as well.
    elif any(port.dtype is DType.INT8 and port.zero_point == 0 for port in ports):
        return False
    return any(all(_has_range(port, ends) for port in ports) for ends in ranges)


def _has_range(port: Port, ends: tuple[object, object]) -> bool:
    if port.scale is None or port.dtype not in (DType.INT8, DType.UINT8):
        return False
    quantized = (np.asarray(end) / port.scale + port.zero_point for end in ends)
    pairs = zip(quantized, port.dtype.limits, strict=True)
    return all((abs(value - limit) <= _SLACK_STEPS).all() for value, limit in pairs)


def check_stated_scale(
    pixels: Array, image_types: Collection[str], mean: Numbers, deviation: Numbers
) -> None:
    """Refuses a normalization that was plainly meant for images of another bit depth."""
    scale = mean, deviation
    if scale == _IDENTITY:
        return
    if "uint8" in image_types and len(image_types) > 1:
        raise InputError(
            f"the images have both {' and '.join(sorted(image_types))} levels, "
            "which one mean and deviation cannot suit",
            remedy="convert them to one depth",
        )
    if "uint8" in image_types and 0 < max(mean) < 1 and max(deviation) < 1 < pixels.max(initial=0):
        raise InputError(
            "pixels run from 0 to 255, but the mean and deviation are for 0 to 1",
            remedy=f"give {_flags(scale, 255)}",
        )
    if "uint16" in image_types and scale in _USUAL.values() and pixels.max() > 255:
        raise InputError(
            "its levels run from 0 to 65535, but the mean and deviation are for 0 to 255",
            remedy=f"give {_flags(scale, 257)}",
        )
