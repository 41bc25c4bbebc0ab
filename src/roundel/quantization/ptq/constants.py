"""Makes the quantized copies of a model's constants."""

from dataclasses import replace
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary
from zlib import crc32

import numpy as np

from roundel.ir import Array, DType, Model, Quantization, Tensor
from roundel.ops.numerics.fixed_point import round_half_away
from roundel.quantization.editing import NameAllocator
from roundel.quantization.floats import value_of
from roundel.quantization.ptq.qparams import QParams, extremes

#: The accumulator's limit, by the type of the bias: half of what it can hold, which leaves room
#: for a corrected bias. 64-bit sums are multiplied by a 16-bit mantissa, so hold 47 bits.
_MAX_ACCUMULATOR = {DType.INT32: 2.0**30, DType.INT64: 2.0**46}
#: A requantization multiplier that is much smaller counts as zero.
_MIN_MULTIPLIER = 2.0**-31


def _bias_type(x: Tensor) -> DType:
    return DType.INT64 if x.dtype is DType.INT16 else DType.INT32


class FilterSummary(NamedTuple):
    """What decides the scale of each output channel's weights."""

    #: The least and the greatest weight, zero included.
    low: Array
    high: Array
    #: The sum of the weights' magnitudes, and their number.
    magnitude: Array
    length: int


#: A search plans the same layers many times, and reading their weights would be most of its work.
_summaries: WeakKeyDictionary[Tensor, dict[int, FilterSummary]] = WeakKeyDictionary()


def filter_summary(weights: Tensor, axis: int) -> FilterSummary:
    known = _summaries.setdefault(weights, {})
    if axis not in known:
        rows = np.moveaxis(value_of(weights), axis, 0)
        with np.errstate(over="ignore"):
            magnitude = np.abs(rows).sum(axis=tuple(range(1, rows.ndim)), dtype=np.float64)
        known[axis] = FilterSummary(*extremes(rows, 0), magnitude, prod(rows.shape[1:]))
    return known[axis]


def overflow_safe_scales(
    filters: FilterSummary, bias: Array, x: Tensor, output_scale: float
) -> Array:
    """Returns the least scale for each filter with which no accumulator can overflow."""
    least, greatest = x.dtype.limits
    max_input = max(x.zero_point - least, greatest - x.zero_point)
    largest = np.abs(bias.astype(np.float64)) / x.scale + max_input * filters.magnitude
    # Rounding can add half a step to each weight, and at most doubles it.
    headroom = _MAX_ACCUMULATOR[_bias_type(x)]
    headroom = max(headroom - max_input * filters.length / 2, headroom / 2)
    return np.asarray(np.maximum(largest / headroom, _MIN_MULTIPLIER * output_scale / x.scale))


#: Each constant's latest rounding, since a search would round an embedding table on every try.
_roundings: WeakKeyDictionary[Tensor, tuple[object, Array]] = WeakKeyDictionary()


def _rounded(source: Tensor, qparams: QParams) -> Array:
    key, known = (qparams.key, qparams.limits), _roundings.get(source)
    if known is None or known[0] != key:
        known = _roundings[source] = key, qparams.round(value_of(source))
    return known[1]


class QuantizedConstants:
    """The first copy of a constant keeps its name. Uses that store it alike share a copy."""

    def __init__(self, model: Model, *, save_min_max: bool) -> None:
        self.names = NameAllocator(tensor.name for tensor in model.all_tensors)
        self._with_range = save_min_max
        self._copied: set[Tensor] = set()
        self._rounded: dict[tuple[Tensor, object], Tensor] = {}
        self._contents: dict[tuple[int, int], Array] = {}
        self._copies: dict[object, Tensor] = {}

    def name_for(self, source: Tensor) -> str:
        is_first = source not in self._copied
        self._copied.add(source)
        return source.name if is_first else self.names.fresh(source.name)

    def stored(self, source: Tensor, qparams: QParams, stored: Array) -> Tensor:
        tensor = qparams.constant(self.name_for(source), stored, with_range=self._with_range)
        return self._interned(source, tensor)

    def _interned(self, source: Tensor, tensor: Tensor) -> Tensor:
        """Returns an equal copy of the source if there is one. Equal bytes share their memory."""
        assert tensor.data is not None
        data = self._contents.setdefault((tensor.data.size, crc32(tensor.data.data)), tensor.data)
        if not np.array_equal(data, tensor.data):
            return tensor
        quantization = tensor.quantization
        assert quantization is not None
        scales = quantization.scales.tobytes(), quantization.zero_points.tobytes()
        key = source, id(data), tensor.dtype, *scales
        return self._copies.setdefault(key, replace(tensor, data=data))

    def quantize(self, source: Tensor, qparams: QParams, *, as_float: bool = False) -> Tensor:
        if (key := (source, qparams.key)) not in self._rounded:
            stored = _rounded(source, qparams)
            self._rounded[key] = tensor = self.stored(source, qparams, stored)
            if as_float:
                rounded = Tensor.constant(tensor.name, qparams.real(stored), tensor.quantization)
                self._rounded[key] = rounded
        return self._rounded[key]

    def as_scales(self, source: Tensor, dtype: DType) -> Tensor:
        """Stores a per-channel vector as ONE does: magnitudes as scales, and signs as the data."""
        values = value_of(source)
        is_negative = values < 0
        if dtype is DType.UINT8:
            stored, zero_points = np.where(is_negative, 0, 1), is_negative.reshape(-1)
        else:
            stored, zero_points = np.where(is_negative, -1, 1), np.zeros(values.size, bool)
        qparams = QParams.of(dtype, np.abs(values).reshape(-1), zero_points, values.ndim - 1)
        return qparams.constant(self.name_for(source), qparams.clamped(stored))

    def bias(self, source: Tensor, values: Array, x: Tensor, weights: QParams) -> Tensor:
        dtype = _bias_type(x)
        scales = np.float32(x.scale) * weights.scales
        quantized = round_half_away(values * (np.float32(1) / scales))
        stored = np.clip(
            quantized, -1.5 * _MAX_ACCUMULATOR[dtype], 1.5 * _MAX_ACCUMULATOR[dtype]
        ).astype(dtype.numpy)
        quantization = replace(Quantization.of(scales), axis=max(values.ndim - 1, 0))
        tensor = Tensor.constant(self.name_for(source), stored.reshape(values.shape), quantization)
        return self._interned(source, tensor)
