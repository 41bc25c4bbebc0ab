"""Multiplies a vector by a constant banded matrix, such as a filter bank, skipping its zeros."""

from dataclasses import dataclass

import numpy as np

from roundel.ir import Array, Dim
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import INDEX


@dataclass(frozen=True)
class BandedProduct(Kernel):
    """Each output adds its products in order, in the output's type."""

    x: View
    #: For each output: its first input, its first weight, and how many it has.
    bands: View
    weights: View
    output: View

    @classmethod
    def of(cls, matrix: Array, x: View, output: View) -> "BandedProduct":
        bands, weights = [], [np.zeros(0, matrix.dtype)]
        total = 0
        for row in matrix:
            weights.append(np.trim_zeros(row))
            bands.append((len(row) - len(np.trim_zeros(row, "f")), total, len(weights[-1])))
            total += len(weights[-1])
        # A constant may not be empty.
        stored = np.concatenate(weights) if total else np.zeros(1, matrix.dtype)
        return cls(x, View.constant(np.array(bands, np.int32)), View.constant(stored), output)

    @property
    def rows(self) -> Dim:
        return self.output.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        element = self.output.element
        with builder.loop(builder.start, builder.stop) as row:
            first, offset, count = (
                builder.pointer(self.bands, [row, field]).load().to(INDEX) for field in range(3)
            )
            x, weights = builder.pointer(self.x, [first]), builder.pointer(self.weights, [offset])
            total = builder.variable(builder.constant(element, 0))
            with builder.loop(0, count) as step:
                term, weight = ((pointer + step).load().to(element) for pointer in (x, weights))
                total.value = term.muladd(weight, total.value)
            builder.pointer(self.output, [row]).store(total.value)
