"""The kernels of a recurrent operator's matrix product."""

from collections.abc import Callable, Sequence
from dataclasses import replace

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
from roundel.kernels.view import View, require_static
from roundel.lang.targets import Target
from roundel.ops.recurrent.projection import Projection


def _signed(weights: View) -> View:
    return replace(weights, dtype=DType.INT8) if weights.dtype is DType.UINT8 else weights


class RecurrentWeights:
    """Readies an operator's weights. Any that come at run time are gathered by `setup`."""

    def __init__(self, target: Target, view: Callable[[Tensor], View]) -> None:
        self.target, self.view = target, view
        #: To run once, before any kernel that was made here.
        self.setup: list[Kernel] = []

    def vector(self, tensor: Tensor) -> View:
        return _signed(self.view(tensor)).reshaped([tensor.size])

    def real(self, tensor: Tensor) -> View:
        """A flat view of weights that even a hybrid layer uses as floats."""
        stored = self.vector(tensor)
        if stored.dtype is DType.FLOAT32:
            return stored
        if (value := stored.value) is not None:
            return View.constant(value * np.float32(tensor.scale))
        floats = View.scratch(DType.FLOAT32, stored.shape)
        numbers = *parameters(np.float32, tensor.scale), *parameters(np.int32, 0)
        self.setup += assign((floats, formulas.dequantize(stored, *numbers)))
        return floats

    def _joined(self, tensors: Sequence[Tensor]) -> View:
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
        product: Projection,
        rows: View,
        output: View,
        then: Callable[[Expression], Expression] = lambda result: result,
    ) -> list[Kernel]:
        """From [rows, depth] to [rows, results]. `then` goes on from the product's result."""
        matrix = self._joined(product.weights).reshaped([output.shape[1], product.depth])
        bias = self._joined(product.biases) if product.biases else None

        def finish(result: Expression) -> Epilogue:
            return Epilogue.of(output, then(result))

        if product.is_hybrid:
            return hybrid_matmul(
                self.target,
                rows,
                matrix,
                product.weight_scales.reshape(-1),
                lambda sums: finish(clamp(add(sums, bias or 0), *product.bounds)),
                asymmetric=product.asymmetric,
            )
        linear = GemmOperands(as_filters(matrix), bias, product.bounds)
        if product.multiplier is not None:
            linear = replace(
                linear,
                multiplier=product.multiplier,
                input_zero_point=product.x.zero_point,
                output_zero_point=product.zero_point,
                input_limits=rows.dtype.limits,
                output_type=output.dtype,
                wide=rows.dtype is DType.INT16,
            )
        return matmul(self.target, rows, linear, finish)
