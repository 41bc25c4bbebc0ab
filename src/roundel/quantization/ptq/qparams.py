"""Computes quantization parameters (scales and zero points), and rounds values by them."""

from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from roundel.ir import Array, DType, Quantization, Tensor
from roundel.ops.numerics.fixed_point import round_half_away

#: The greatest magnitude that each type stores where it is symmetric.
_SYMMETRIC_MAX = {DType.INT4: 7, DType.INT8: 127, DType.INT16: 32767}
#: A large table is rounded in pieces, whose float64 temporaries stay in the cache.
_CHUNK_VALUES = 1 << 13


@dataclass(frozen=True, eq=False)
class QParams:
    """Affine quantization parameters, per tensor or per channel along `axis`."""

    dtype: DType
    scales: Array
    zero_points: Array
    #: The least and greatest stored value.
    limits: tuple[int, int]
    axis: int = 0

    @classmethod
    def of(
        cls, dtype: DType, scale: npt.ArrayLike, zero_point: npt.ArrayLike = 0, axis: int = 0
    ) -> "QParams":
        quantization = Quantization.of(scale, zero_point)
        limits = (-8, 7) if dtype is DType.INT4 else dtype.limits
        return cls(dtype, quantization.scales, quantization.zero_points, limits, axis)

    @classmethod
    def symmetric(
        cls, dtype: DType, low: npt.ArrayLike, high: npt.ArrayLike, least: npt.ArrayLike
    ) -> "QParams":
        """Covers a range with a zero point of 0, and a scale of at least `least`."""
        qmax = _SYMMETRIC_MAX[dtype]
        magnitude = np.maximum(np.abs(low), np.abs(high), dtype=np.float64)
        return replace(cls.of(dtype, np.maximum(magnitude / qmax, least)), limits=(-qmax, qmax))

    @classmethod
    def asymmetric(
        cls, dtype: DType, low: npt.ArrayLike, high: npt.ArrayLike, least: npt.ArrayLike
    ) -> "QParams":
        """The range is stretched to take in zero, then moved so that zero falls on a step."""
        first, last = dtype.limits
        low, high = np.minimum(low, 0, dtype=np.float64), np.maximum(high, 0, dtype=np.float64)
        scales = np.maximum((high - low) / (last - first), least)
        return cls.of(dtype, scales, round_half_away(-low / scales) + first)

    def _broadcastable(self, numbers: Array, rank: int) -> Array:
        return numbers.reshape([-1] + [1] * (rank - 1 - self.axis) if numbers.size > 1 else [])

    def round(self, values: Array) -> Array:
        """Quantizes to the nearest stored values, by ONE's float32 arithmetic."""
        if self.scales.size == 1 and values.size > _CHUNK_VALUES:
            chunks = np.array_split(values.reshape(-1), values.size // _CHUNK_VALUES + 1)
            return np.concatenate(list(map(self.round, chunks))).reshape(values.shape)
        scales, zero_points = (
            self._broadcastable(n, values.ndim) for n in (self.scales, self.zero_points)
        )
        with np.errstate(over="ignore"):
            if self.dtype is DType.UINT8:
                # The shift comes first, so ties round upward even below zero.
                shifted = values + (zero_points * scales).astype(np.float32)
                quantized = round_half_away(shifted * (np.float32(1) / scales))
            else:
                quantized = round_half_away(values * (np.float32(1) / scales)) + zero_points
        return self.clamped(quantized)

    def clamped(self, stored: Array) -> Array:
        """Clamps to the stored type's limits. 4-bit values are held in int8."""
        container = DType.INT8 if self.dtype is DType.INT4 else self.dtype
        return np.asarray(np.clip(stored, *self.limits), container.numpy)

    def real(self, stored: Array) -> Array:
        scales, zero_points = (
            self._broadcastable(n, stored.ndim) for n in (self.scales, self.zero_points)
        )
        return np.asarray((stored - zero_points) * scales, np.float32)

    @property
    def key(self) -> tuple[DType, bytes, bytes, int]:
        """A hashable value that is equal for equal parameters."""
        return self.dtype, self.scales.tobytes(), self.zero_points.tobytes(), self.axis

    @property
    def ends(self) -> list[Array]:
        """The least and the greatest real number, for each scale."""
        return [((end - self.zero_points) * self.scales).astype(np.float32) for end in self.limits]

    def quantization(self, *, with_range: bool = False) -> Quantization:
        low, high = self.ends if with_range else (None, None)
        return Quantization(self.scales, self.zero_points, self.axis, low, high)

    def constant(self, name: str, stored: Array, *, with_range: bool = False) -> Tensor:
        quantization = self.quantization(with_range=with_range)
        make = Tensor.int4_constant if self.dtype is DType.INT4 else Tensor.constant
        return make(name, stored, quantization)


def extremes(values: Array, axis: int | None = None) -> tuple[Array, Array]:
    """Returns the least and greatest value, zero included, per tensor or per channel."""
    others = tuple(n for n in range(values.ndim) if n != axis)
    return values.min(others, initial=0).reshape(-1), values.max(others, initial=0).reshape(-1)
