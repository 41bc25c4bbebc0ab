"""Builds the matmuls of a recurrent layer, with the weights of all gates concatenated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from roundel.ir import DType, Tensor
from roundel.kernels.arithmetic import formulas
from roundel.kernels.arithmetic.formulas import add, clamp
from roundel.kernels.arithmetic.requantize import parameters
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression
from roundel.kernels.gemm.hybrid import hybrid_matmul
from roundel.kernels.gemm.matmul import as_filters, matmul
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.joint_map import assign
from roundel.kernels.kernel import Kernel
from roundel.kernels.recurrent.device_product import gate_product, vector_product
from roundel.kernels.recurrent.state_product import state_product, suits_state_product
from roundel.kernels.view import View, require_static
from roundel.lang.targets import Target
from roundel.ops.recurrent.projection import Projection


def _signed(weights: View) -> View:
    return replace(weights, dtype=DType.INT8) if weights.dtype is DType.UINT8 else weights


@dataclass(frozen=True)
class Accumulate:
    """The epilogue that adds a product to earlier sums, and saturates the total."""

    earlier: Expression = 0
    limits: tuple[float, float] = (-inf, inf)

    def __call__(self, product: Expression) -> Expression:
        total = add(product, self.earlier)
        return total if self.limits == (-inf, inf) else clamp(total, *self.limits)


class RecurrentWeights:
    """Prepares a layer's weights. The kernels in `setup` prepare any that come at run time."""

    def __init__(self, target: Target, view: Callable[[Tensor], View]) -> None:
        self.target, self.view = target, view
        #: To run once, before any kernel that was made here.
        self.setup: list[Kernel] = []
        #: For the products of a loop over time, an int32 that is 0 and 1 in alternate steps.
        self.parity: View | None = None

    @property
    def projects_each_step(self) -> bool:
        """Whether inputs are projected inside the loop, which needs scratch for only one step."""
        return self.target.options.minimize_ram

    def vector(self, tensor: Tensor) -> View:
        return _signed(self.view(tensor)).reshaped([tensor.size])

    def real(self, tensor: Tensor) -> View:
        """Returns a flat float view, for weights that even a hybrid layer uses as floats."""
        stored = self.vector(tensor)
        if stored.dtype is DType.FLOAT32:
            return stored
        if (value := stored.value) is not None:
            return View.constant(value * np.float32(tensor.scale))
        floats = View.scratch(DType.FLOAT32, stored.shape)
        numbers = *parameters(np.float32, tensor.scale), *parameters(np.int32, 0)
        self.setup += assign((floats, formulas.dequantize(stored, *numbers)))
        return floats

    def _concatenated(self, tensors: Sequence[Tensor]) -> View:
        parts = list(map(self.vector, tensors))
        values = [value for part in parts if (value := part.value) is not None]
        if len(parts) == 1:
            return parts[0]
        if len(values) == len(parts):
            return View.constant(np.concatenate(values))
        length = require_static(parts[0].shape[0])
        whole = View.scratch(parts[0].dtype, (len(parts) * length,))
        self.setup += [Copy.of(p, whole.sliced(0, n * length, length)) for n, p in enumerate(parts)]
        return whole

    def multiply(
        self,
        projection: Projection,
        rows: View,
        output: View,
        then: Callable[[Expression], Expression] = lambda result: result,
    ) -> list[Kernel]:
        """Multiplies [rows, depth] into [rows, results], with `then` fused as the epilogue."""
        matrix = self._concatenated(projection.weights).reshaped(
            [output.shape[1], projection.depth]
        )
        bias = self._concatenated(projection.biases) if projection.biases else None

        def make_epilogue(result: Expression) -> Epilogue:
            return Epilogue.of(output, then(result))

        if projection.is_hybrid:
            return hybrid_matmul(
                self.target,
                rows,
                matrix,
                projection.weight_scales.reshape(-1),
                lambda sums: make_epilogue(clamp(add(sums, bias or 0), *projection.bounds)),
                asymmetric=projection.asymmetric,
            )
        operands = GemmOperands(as_filters(matrix), bias, projection.bounds)
        if projection.multiplier is not None:
            operands = replace(
                operands,
                multiplier=projection.multiplier,
                input_zero_point=projection.x.zero_point,
                output_zero_point=projection.zero_point,
                input_limits=rows.dtype.limits,
                output_type=output.dtype,
                wide=rows.dtype is DType.INT16,
            )
        kernels = None
        if then in (Accumulate(), Accumulate(output, DType.INT16.limits)):
            accumulates = then != Accumulate()
            kernels = gate_product(self.target, rows, operands, output, accumulates=accumulates)
        if kernels := kernels or vector_product(self.target, rows, operands, make_epilogue):
            return kernels
        if self.parity and suits_state_product(self.target, rows, operands):
            return [state_product(self.target, rows, operands, make_epilogue, self.parity)]
        return matmul(self.target, rows, operands, make_epilogue)
