"""Draws random values, and quantizes and dequantizes them."""

import numpy as np

from roundel.ir import Array, DType, Quantization, Tensor

QUANTIZED = DType.INT8, DType.UINT8, DType.INT16


def random_value(rng: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> Array:
    if dtype is DType.BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in QUANTIZED:
        return np.asarray(rng.integers(*dtype.limits, shape, dtype.numpy, endpoint=True))
    if dtype is not DType.FLOAT32:
        return np.asarray(rng.integers(-100, 100, shape), dtype.numpy)
    numbers = rng.normal(size=shape)
    # Coarse values make ties, zeros and halves.
    return np.asarray(np.round(numbers * 4) / 4 if rng.random() < 0.15 else numbers, np.float32)


def extreme_value(rng: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> Array:
    """Returns floats of which a few are not finite, or integers at the ends of their range."""
    value = random_value(rng, dtype, shape)
    if dtype is DType.FLOAT32 and value.size:
        value.flat[rng.integers(value.size, size=2)] = rng.choice([np.nan, np.inf, -np.inf], 2)
    elif value.dtype.kind in "iu":
        value[...] = np.where(rng.random(shape) < rng.choice([0, 0.5, 1]), *dtype.limits)
    return value


def fit_quantization(rng: np.random.Generator, numbers: Array, dtype: DType) -> Quantization:
    """Returns roughly calibrated parameters. Some scales are powers of two, to provoke ties."""
    finite = numbers[np.isfinite(numbers)].astype(np.float64)
    low, high = finite.min(initial=0), finite.max(initial=0)
    low, high = (-max(-low, high), max(-low, high)) if dtype is DType.INT16 else (low, high)
    least, greatest = dtype.limits
    scale = max(high - low, 1e-3) / (greatest - least) * rng.uniform(0.6, 1.5)
    scale = 2.0 ** np.round(np.log2(scale)) if rng.random() < 0.2 else scale
    zero_point = np.round(least - low / scale)
    offset = rng.integers(-20, 40)
    if rng.random() < 0.3:
        zero_point += offset
    return Quantization.of(
        scale, 0 if dtype is DType.INT16 else np.clip(zero_point, least, greatest)
    )


def _along_axis(quantization: Quantization, rank: int) -> tuple[Array, Array]:
    shape = [-1 if axis == quantization.axis else 1 for axis in range(rank)]
    shape = shape if quantization.scales.size > 1 else []
    return quantization.scales.reshape(shape), quantization.zero_points.reshape(shape)


def quantize(numbers: Array, dtype: DType, quantization: Quantization | None) -> Array:
    if quantization:
        scales, zero_points = _along_axis(quantization, numbers.ndim)
        numbers = numbers / scales + zero_points
    if dtype.numpy.kind in "iu":
        numbers = np.clip(np.round(np.nan_to_num(numbers)), *dtype.limits)
    return np.asarray(numbers > 0 if dtype is DType.BOOL else numbers).astype(dtype.numpy)


def dequantize(tensor: Tensor, value: Array) -> Array:
    """Dequantizes the value, or returns it unchanged if the tensor is not quantized."""
    if not tensor.quantization or not tensor.is_quantized:
        return value
    scales, zero_points = _along_axis(tensor.quantization, value.ndim)
    return np.asarray((value - zero_points) * scales, np.float32)
