"""Implements fillers, the rules by which a recipe gives a constant its bytes."""

import base64
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array, DType
from roundel.ir.dims import ceil_div
from roundel.ir.encodings import elements, pack_bits

# This filler takes an earlier operand's bytes, so the recipe's reader resolves it.
SHARED = "shared"

_NARROW_LIMITS = {DType.INT2: (-2, 1), DType.INT4: (-8, 7), DType.UINT4: (0, 15)}
_BOOLEANS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
# As in C, a number is the longest prefix that is one: "1.5" is the integer 1, and "2.0f" is 2.
_INTEGER = re.compile(r"\s*([+-]?)0*([0-9]{1,30})")
_HEXADECIMAL = re.compile(r"\s*[+-]?0x([0-9a-f]+\.?[0-9a-f]*|\.[0-9a-f]+)(p[+-]?[0-9]+)?", re.I)
_REAL = re.compile(r"\s*[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|nan)", re.I | re.A)
_SAMPLES_AT_ONCE = 1 << 16
_BYTES_PER_LINE = 3 << 10


def fill(tag: str, args: Sequence[str], dtype: DType, count: int, seed: Sequence[int]) -> Array:
    """Returns the stored bytes of `count` elements."""
    match tag.lower():
        case "explicit":
            return _explicit(args[:count], dtype, count)
        case "constant":
            # Some of ONE's own recipes give more than one value, and it uses the first.
            _expect_arguments(tag, args[:1], 1, "one value")
            return _repeated(_parse_values(args[:1], dtype), dtype, count)
        case "gaussian":
            _expect_arguments(tag, args, 2, "a mean and a standard deviation")
            return _to_bytes(_gaussian(_real(args[0]), _real(args[1]), dtype, count, seed), dtype)
        case "base64":
            return np.frombuffer(from_base64(args), np.uint8)
    raise ModelError(
        f"there is no filler {tag!r:.40}",
        remedy=f"choose explicit, constant, gaussian, base64 or {SHARED}",
    )


def explicit_arguments(data: Array, dtype: DType, count: int) -> list[str] | None:
    """Returns the arguments from which the explicit filler makes exactly these bytes, if any."""
    if not dtype.in_numpy and dtype not in _NARROW_LIMITS:
        return None
    try:
        args = _as_arguments(elements(data, dtype, count))
        return args if np.array_equal(_explicit(args, dtype, count), data) else None
    except (ModelError, UnicodeDecodeError):
        return None


def to_base64(data: bytes | Array) -> list[str]:
    starts = range(0, len(data), _BYTES_PER_LINE)
    return [base64.b64encode(bytes(data[i : i + _BYTES_PER_LINE])).decode() for i in starts]


def from_base64(lines: Sequence[str]) -> bytes:
    try:
        return base64.b64decode("".join(lines), validate=True)
    except ValueError as error:
        raise ModelError(f"its base64 text is damaged: {error}") from error


def _expect_arguments(tag: str, args: Sequence[str], count: int, wanted: str) -> None:
    if len(args) != count:
        raise ModelError(f"the {tag} filler takes {wanted}, but has {len(args)} arguments")


def _element_type(dtype: DType) -> np.dtype[Any]:
    if dtype in _NARROW_LIMITS:
        return np.dtype(np.int8)
    if dtype is DType.STRING or not dtype.in_numpy:
        tag = "explicit" if dtype is DType.STRING else "base64"
        raise ModelError(f"this filler cannot make {dtype} values", remedy=f"use the {tag} filler")
    return dtype.numpy


def _to_bytes(values: Array, dtype: DType) -> Array:
    if dtype not in _NARROW_LIMITS:
        return values.view(np.uint8)
    return pack_bits(values, 2 if dtype is DType.INT2 else 4)


def _repeated(value: Array, dtype: DType, count: int) -> Array:
    if dtype not in _NARROW_LIMITS:
        return _to_bytes(np.repeat(value, count), dtype)
    per_byte = 4 if dtype is DType.INT2 else 2
    data = np.full(ceil_div(count, per_byte), _to_bytes(np.repeat(value, per_byte), dtype)[0])
    data[count // per_byte :] = _to_bytes(np.repeat(value, count % per_byte), dtype)
    return data


def _explicit(args: Sequence[str], dtype: DType, count: int) -> Array:
    if dtype is DType.STRING:
        return _string_table([arg.encode() for arg in args], count)
    size = dtype.bytes_for(count)
    if not args and size is not None:
        return np.zeros(size, np.uint8)
    listed = _to_bytes(_parse_values(args, dtype), dtype)
    # Zeros that are never written take no memory.
    data = np.zeros(size or 0, np.uint8)
    data[: listed.size] = listed
    return data


def _string_table(strings: Sequence[bytes], count: int) -> Array:
    """Packs TFLite's string tensor: the count, the offsets of each string and the end, the text."""
    text = b"".join(strings)
    if 4 * (count + 2) + len(text) >= 1 << 31:
        raise ModelError("its strings pass the limit of 2 GiB")
    header = np.zeros(count + 2, np.int32)
    header[1 : len(strings) + 2] = [header.nbytes, *map(len, strings)]
    np.cumsum(header, out=header)
    header[0] = count
    return np.concatenate([header.view(np.uint8), np.frombuffer(text, np.uint8)])


def _parse_values(args: Sequence[str], dtype: DType) -> Array:
    element = _element_type(dtype)
    if element.kind == "b":
        return np.array([_boolean(arg) for arg in args], element)
    if element.kind in "fc":
        with np.errstate(over="ignore"):
            return np.array([_real(arg) for arg in args], element)
    numbers = [_integer(arg) for arg in args]
    if dtype in (DType.INT8, DType.UINT8):
        return np.array([number % 256 for number in numbers], np.uint8).view(element)
    low, high = _NARROW_LIMITS.get(dtype) or dtype.limits
    for number in numbers:
        if not low <= number <= high:
            raise ModelError(f"its filler has {number}, but {dtype} runs from {low} to {high}")
    return np.array(numbers, element)


def _boolean(arg: str) -> bool:
    if arg.lower() not in _BOOLEANS:
        raise ModelError(f"its filler has {arg!r:.40}, which is neither true nor false")
    return _BOOLEANS[arg.lower()]


def _integer(arg: str) -> int:
    return int("".join(_prefix(_INTEGER, arg).groups()))


def _real(arg: str) -> float:
    if hexadecimal := _HEXADECIMAL.match(arg):
        try:
            return float.fromhex(hexadecimal[0].strip())
        except OverflowError as error:
            raise ModelError(f"its filler has {arg!r:.40}, which is too large") from error
    return float(_prefix(_REAL, arg)[0])


def _prefix(pattern: re.Pattern[str], arg: str) -> re.Match[str]:
    found = pattern.match(arg)
    if found is None:
        raise ModelError(f"its filler has {arg!r:.40}, which is not a number")
    # ONE would read 1 from both "1,5" and "1, 2, 3", and no author means that.
    if re.match(r"\s*[,;\s]\s*[+-]?[0-9]", arg[found.end() :][:100]):
        raise ModelError(
            f"its filler has {arg!r:.40}, which is not one number",
            remedy="give each its own `arg`, with a point before any decimals",
        )
    return found


def _gaussian(
    mean: float, deviation: float, dtype: DType, count: int, seed: Sequence[int]
) -> Array:
    values = np.empty(count, _element_type(dtype))
    if values.dtype.kind == "b":
        raise ModelError("the gaussian filler cannot make bool values")
    if not np.isfinite([mean, deviation]).all():
        raise ModelError(f"the gaussian filler needs finite arguments, but has {mean}, {deviation}")
    if values.dtype.kind in "fc":
        high = float(np.finfo(values.dtype).max)
        low = -high
    else:
        low, greatest = _NARROW_LIMITS.get(dtype) or dtype.limits
        # The greatest 64-bit integer rounds up to a float that no longer fits.
        high = float(np.nextafter(float(greatest + 1), 0))
    # NumPy promises that this pair, unlike its newer Generator, gives the same numbers forever.
    generator = np.random.RandomState(np.random.PCG64(seed))
    for start in range(0, count, _SAMPLES_AT_ONCE):
        part = values[start : start + _SAMPLES_AT_ONCE]
        part[:] = generator.normal(mean, abs(deviation), part.size).clip(low, high)
    return values


def _as_arguments(values: Array) -> list[str]:
    if values.dtype.kind == "O":
        return [value.decode() for value in values]
    if values.dtype.kind == "b":
        return ["T" if value else "F" for value in values]
    # NumPy prints the fewest digits that tell a float from its neighbours.
    return list(values.astype(str).tolist())
