"""Implements the integer LSTM cell. Gates are Q3.12 before their activation, and Q0.15 after.

tflite-micro defines the plain layer. One with any optional weights follows LiteRT, which has its
own logistic and tanh, and rounds in other places.
"""

from dataclasses import dataclass, replace
from math import inf, log2

import numpy as np
import numpy.typing as npt

from roundel.errors import UnsupportedError
from roundel.ir import Array, DType, Tensor
from roundel.ops.core.checks import expect, expect_quantized
from roundel.ops.numerics.fixed_point import Multiplier, rounding_shift, wrap32
from roundel.ops.numerics.fixed_point_functions import inverse_root
from roundel.ops.numerics.int16_luts import logistic_int16, tanh_int16
from roundel.ops.recurrent import gemmlowp_activations
from roundel.ops.recurrent.lstm_layer import Gate, LstmLayer
from roundel.ops.recurrent.projection import Projection, Values

_INT16_LIMITS = DType.INT16.limits
GATE_FRACTION_BITS = 12


def _single_factor(a: npt.ArrayLike, b: float, divisor: npt.ArrayLike) -> Multiplier:
    """Returns the multiplier a * b / divisor, computed in float32."""
    with np.errstate(over="ignore"):
        return Multiplier.of(
            np.ravel(np.asarray(a, np.float32) * b / np.asarray(divisor, np.float32))
        )


def _quantized_bounds(bounds: tuple[float, float], tensor: Tensor) -> tuple[int, int]:
    if bounds[1] == inf:
        return tensor.dtype.limits
    clip = int(min(bounds[1] / tensor.scale, tensor.dtype.limits[1]))
    return -clip, clip


def _toward_zero(x: Array, divisor: int) -> Array:
    return np.asarray(np.sign(x) * (np.abs(x) // divisor))


@dataclass(frozen=True)
class IntegerLstmLayer(LstmLayer):
    #: The scales of the gates' sums before normalization, then of the state before projection.
    intermediates: tuple[Tensor, ...]
    is_plain: bool

    def check(self) -> None:
        super().check()
        expect_quantized(self.cell)
        if not self.is_plain:
            if self.recurrent.x.dtype is DType.INT16:
                raise UnsupportedError("in int16, other than a plain layer over a sequence")
            if len(self.intermediates) > 5:
                raise UnsupportedError("with 8-bit gates")
            needed = bool(self.norms or self.projection)
            expect(len(self.intermediates) == 5 or not needed, "it lacks its 5 intermediates")
            expect_quantized(self.unprojected, *(self.intermediates[gate] for gate in self.norms))
            expect(
                self.unprojected.dtype is DType.INT8, f"tensor {self.unprojected} should be int8"
            )
        least, most = (0, 24) if self.is_plain else (9, 15)
        expect(
            least <= self.cell_fraction_bits <= most,
            f"the scale of its cell state {self.cell} should be from 2^-{most} to 2^-{least}",
        )
        self.hidden_multiplier()
        for gate in self.peepholes:
            self.peephole_multiplier(gate)
        for gate in self.norms:
            self.norm_multiplier(gate)

    def prepared(self) -> "IntegerLstmLayer":
        scales = [[self.gate_scale(gate)] for gate in self.gates]

        def scaled(product: Projection, bounds: tuple[int, int]) -> Projection:
            multiplier = _single_factor(product.weight_scales, product.x.scale, scales)
            return replace(product, multiplier=multiplier, bounds=bounds)

        hidden, projection = self.recurrent.x, self.projection
        if projection:
            factor = _single_factor(projection.weight_scales, self.unprojected.scale, hidden.scale)
            projection = replace(
                projection,
                x=self.unprojected,
                multiplier=factor,
                zero_point=hidden.zero_point,
                bounds=_quantized_bounds(projection.bounds, hidden),
            )
        return replace(
            self,
            input_projections=tuple(scaled(feed, _INT16_LIMITS) for feed in self.input_projections),
            # LiteRT saturates only the total, which a term beyond 17 bits is sure to do.
            recurrent=scaled(self.recurrent, _INT16_LIMITS if self.is_plain else (-(2**16), 2**16)),
            projection=projection,
            cell_bounds=_quantized_bounds(self.cell_bounds, self.cell),
        )

    @property
    def unprojected(self) -> Tensor:
        """The tensor whose scale the hidden state has before any projection."""
        described = not self.is_plain and len(self.intermediates) == 5
        return self.intermediates[4] if described else self.recurrent.x

    @property
    def cell_fraction_bits(self) -> int:
        return -round(log2(self.cell.scale))

    def gate_scale(self, gate: Gate) -> float:
        return self.intermediates[gate].scale if self.norms else 2.0**-GATE_FRACTION_BITS

    def peephole_multiplier(self, gate: Gate) -> Multiplier:
        cell_scale = 2.0**-self.cell_fraction_bits
        return _single_factor(self.peepholes[gate].scale, cell_scale, self.gate_scale(gate))

    def norm_multiplier(self, gate: Gate) -> Multiplier:
        return Multiplier.of(self.norms[gate][0].scale * 2**GATE_FRACTION_BITS)

    def least_variance(self, gate: Gate) -> int:
        """Returns the value that replaces a variance below one."""
        return max(int(np.float32(10000 * self.norms[gate][0].scale)), 1)

    def cell_multipliers(self) -> tuple[Multiplier, Multiplier]:
        """Returns the multipliers of the forget gate's term and of the input gate's."""
        if self.is_plain:
            return Multiplier.of(2.0**-15), Multiplier.of(2.0**-30 / self.cell.scale)
        return Multiplier.shift(15), Multiplier.shift(30 - self.cell_fraction_bits)

    def hidden_multiplier(self) -> Multiplier:
        scale = self.unprojected.scale
        return (
            Multiplier.of(2.0**-30 / scale) if self.is_plain else _single_factor(1, 2.0**-30, scale)
        )

    @property
    def gate_one(self) -> int:
        return _INT16_LIMITS[1]

    def stored(self, sums: Array) -> Array:
        return np.asarray(np.clip(sums, *_INT16_LIMITS), np.int64)

    def peephole_term(self, gate: Gate, cell: Array, values: Values) -> Array:
        products = cell.astype(np.int64) * values[self.peepholes[gate]].reshape(-1)
        return self.peephole_multiplier(gate).apply(products)

    def normalized(self, gate: Gate, sums: Array, weights: Array, bias: Array) -> Array:
        count = sums.shape[1]
        # The mean has 10 bits of fraction.
        mean = _toward_zero(sums.sum(axis=1, keepdims=True) << 10, count)
        variance = ((sums**2).sum(axis=1, keepdims=True) * (2**20 // count) - mean**2) >> 20
        mantissa, shift = inverse_root(np.where(variance < 1, self.least_variance(gate), variance))
        deviations = Multiplier(mantissa, -shift).apply((sums << 10) - mean)
        weighted = rounding_shift(wrap32(deviations * weights + bias), 10)
        return self.norm_multiplier(gate).apply(weighted)

    def gate_activation(self, sums: Array) -> Array:
        if self.is_plain:
            return logistic_int16(sums, 2.0**-GATE_FRACTION_BITS)
        return gemmlowp_activations.logistic(sums)

    def _tanh(self, x: Array, fraction_bits: int) -> Array:
        if self.is_plain:
            return tanh_int16(x, 2.0**-fraction_bits)
        return gemmlowp_activations.tanh(x, fraction_bits)

    def candidate(self, sums: Array) -> Array:
        return self._tanh(sums, GATE_FRACTION_BITS)

    def update_cell(self, forget: Array, cell: Array, input_gate: Array, candidate: Array) -> Array:
        of_kept, of_added = self.cell_multipliers()
        kept, added = of_kept.apply(forget * cell), of_added.apply(input_gate * candidate)
        return self.stored(kept) + self.stored(added)

    def hidden_output(self, output_gate: Array, cell: Array) -> Array:
        quantized = self.hidden_multiplier().apply(
            output_gate * self._tanh(cell, self.cell_fraction_bits)
        )
        hidden = self.unprojected
        return np.asarray(np.clip(wrap32(quantized + hidden.zero_point), *hidden.dtype.limits))
