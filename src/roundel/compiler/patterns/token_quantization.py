"""Quantizes each token once for all the hybrid layers that read it, fused with the work before.

A hybrid FULLY_CONNECTED splits into QUANTIZE_TOKENS and an integer product. The former takes in
what `token_inputs` finds, so a row is normalized, rotated and rounded without leaving the L1 cache.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.compiler.patterns.token_inputs import (
    Rotation,
    TokenInput,
    data_operands,
    find_token_input,
)
from roundel.ir import Dim, DType, Tensor
from roundel.ir.dims import product
from roundel.kernels.arithmetic.fitted_activations import coarse_gelu
from roundel.kernels.arithmetic.formulas import add, multiply, rsqrt, square
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.hybrid import DynamicQuantized, byte_input, quantized_type
from roundel.kernels.gemm.matmul import as_filters, matmul
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.nn.layer_operands import LayerOperands, plain_bias
from roundel.kernels.lowering.registry import LoweringContext, always, expression_of, lowers
from roundel.kernels.map import Map
from roundel.kernels.rowwise.hadamard import RotateRows
from roundel.kernels.rowwise.means import RowMeans
from roundel.kernels.view import View, require_static
from roundel.lang import U8
from roundel.lang.targets import Target
from roundel.ops import Operator
from roundel.ops.math.elementwise import Mul
from roundel.ops.math.reduction import Mean
from roundel.ops.nn.activations import Gelu
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.nn.normalization import RmsNorm
from roundel.ops.nn.weighted import Arithmetic
from roundel.ops.tensor.reshape import Reshaping


class QuantizeTokens(FusedOp):
    """Quantizes each row of a hybrid layer's input, after the operators that are fused before it.

    Its outputs are the values, the scales, any zero points, and the floats that others need.
    """

    name = "QUANTIZE_TOKENS"

    def __init__(
        self, layer: FullyConnected, source: TokenInput, kept: Sequence[Tensor], target: Target
    ) -> None:
        self.x, self.source, self.kept = layer.x, source, kept
        self.asymmetric, dot_input = layer.quantizes_asymmetrically, byte_input(target.isa)
        self.stored_unsigned = dot_input == U8
        rows = product(layer.output.shape[:-1])
        dtype = quantized_type(asymmetric=self.asymmetric, dot_input=dot_input)
        self.values = Tensor(layer.x.name, dtype, (rows, layer.weights.shape[1]))
        self.row_parameters = [Tensor("", DType.FLOAT32, (rows,))]
        if self.asymmetric and dot_input:
            self.row_parameters.append(Tensor("", dtype, (rows,)))
        computed = {op.output for op in source.operators}
        operands = [layer.x, *(t for op in source.operators for t in data_operands(op))]
        inputs = dict.fromkeys(tensor for tensor in operands if tensor not in computed)
        anchor = source.norm or (source.rotation.layer if source.rotation else layer)
        super().__init__(
            anchor, source.operators, inputs, (self.values, *self.row_parameters, *kept)
        )

    def quantized(self, context: LoweringContext) -> DynamicQuantized:
        scales, *zero_points = map(context.view, self.row_parameters)
        values, *zero_points = (
            replace(view, stored_unsigned=self.stored_unsigned)
            for view in (context.view(self.values), *zero_points)
        )
        return DynamicQuantized(values, scales, next(iter(zero_points), None))


class TokenProduct(FusedOp):
    """A hybrid FULLY_CONNECTED whose input is quantized already."""

    name = "HYBRID_FULLY_CONNECTED"

    def __init__(self, layer: FullyConnected, tokens: QuantizeTokens) -> None:
        self.layer, self.tokens = layer, tokens
        inputs = tokens.values, *tokens.row_parameters, layer.weights, layer.bias
        super().__init__(layer, [], inputs, layer.outputs)

    def macs(self) -> Dim:
        return self.layer.macs()


def fuse_token_quantization(first: Operator, dataflow: OperatorGraph, target: Target) -> None:
    """Splits a hybrid layer, and with it the later ones that quantize its input the same way."""
    if not isinstance(first, FullyConnected) or not _is_plain_hybrid(first):
        return
    width = require_static(first.weights.shape[1])
    layers = [
        op
        for op in dict.fromkeys(dataflow.consumers(first.x))
        if isinstance(op, FullyConnected)
        and dataflow.is_available(op)
        and op.x is first.x
        and _is_plain_hybrid(op)
        and op.weights.shape[1] == width
        and op.quantizes_asymmetrically == first.quantizes_asymmetrically
    ]
    source = find_token_input(first.x, layers, width, dataflow)
    if not source.operators and len(layers) == 1:
        return
    fused = {*source.operators, *layers}
    kept = [
        op.output
        for op in source.operators
        if dataflow.is_output(op.output) or not fused.issuperset(dataflow.consumers(op.output))
    ]
    tokens = QuantizeTokens(first, source, kept, target)
    replacements: dict[Operator, list[Operator]] = {op: [TokenProduct(op, tokens)] for op in layers}
    replacements.setdefault(source.norm or first, []).insert(0, tokens)
    for op in (*source.operators, *layers):
        dataflow.replace([], op, *replacements.get(op, ()))


def _is_plain_hybrid(op: FullyConnected) -> bool:
    """Whether it has int8 weights that can be packed as they are, and something to compute."""
    return (
        op.arithmetic is Arithmetic.HYBRID
        and op.weights.dtype is DType.INT8
        and not (op.has_blocks or op.has_shuffled_weights or op.node.touches_state)
        and all(tensor.is_constant for tensor in op.node.operands[1:])
        and 0 not in (*op.x.shape, *op.weights.shape)
    )


class _RowLowering:
    """Turns the fused operators into passes over a matrix, and expressions between those."""

    def __init__(self, op: QuantizeTokens, context: LoweringContext) -> None:
        self.context, self.kept, self._operators = context, op.kept, op.source.operators
        self.rows, self.width = op.values.shape[0], require_static(op.values.shape[1])
        self.passes: list[Kernel] = []
        self.temporaries: list[View] = []
        self._known: dict[Tensor, Expression] = {}
        matrices = (t for t in (*op.node.operands, *op.kept) if t.size == op.values.size)
        self._streamed = tuple(context.view(t).reshaped(op.values.shape) for t in matrices)

    def expression(self, tensor: Tensor) -> Expression:
        if tensor in self._known:
            return self._known[tensor]
        view = self.context.view(tensor)
        is_one_row = tensor.size in (1, self.width)
        return view.reshaped([1, tensor.size] if is_one_row else [self.rows, self.width])

    def stored(self, expression: Expression, into: View | None = None) -> View:
        """Returns the expression as a matrix in memory."""
        if isinstance(expression, View) and into is None:
            return expression.broadcast((self.rows, self.width))
        into = into or self._temporary(self.width)
        self.passes.append(Map(Epilogue.of(into, expression)))
        return into

    def add(self, op: Operator) -> None:
        operands = [self.expression(tensor) for tensor in data_operands(op)]
        if isinstance(op, Reshaping):
            result = operands[0]
        elif isinstance(op, Mean):
            result = self._row_mean(operands[0], RESULT)
        elif isinstance(op, RmsNorm):
            x, gamma = operands
            factor = self._row_mean(square(x), rsqrt(add(RESULT, op.epsilon)))
            result = multiply(multiply(x, factor), gamma)
        elif isinstance(op, Gelu) and not op.node.strict and self._is_only_scaled(op):
            result = coarse_gelu(*operands, op.approximate)
        else:
            result = expression_of(op, self.context.target, *operands)
        if op.output in self.kept:
            matrix = self.context.view(op.output).reshaped([self.rows, self.width])
            result = self.stored(result, matrix)
        self._known[op.output] = result

    def rotate(self, rotation: Rotation) -> None:
        """Adds the rotation but for its gain, which changes only the scales of the rows."""
        x, size = self.expression(rotation.layer.x), len(rotation.factors)
        affine = (multiply, rotation.factors, 1), (add, rotation.offsets, 0)
        for formula, values, identity in affine:
            if (values != identity).any():
                row = np.tile(values.astype(np.float32), self.width // size)
                x = formula(x, View.constant(row))
        rotated = self._known[rotation.layer.output] = self._temporary(self.width)
        self.passes.append(RotateRows(Epilogue.of(rotated, x), size, self._streamed))

    def _is_only_scaled(self, op: Operator) -> bool:
        """Whether its result is just multiplied and rotated before it is rounded to eight bits."""
        later = self._operators[self._operators.index(op) + 1 :]
        return not self.kept and all(isinstance(o, Mul | Reshaping | FullyConnected) for o in later)

    def _temporary(self, width: int) -> View:
        self.temporaries.append(View.scratch(DType.FLOAT32, (self.rows, width)))
        return self.temporaries[-1]

    def _row_mean(self, term: Expression, finish: Expression) -> View:
        means = self._temporary(1)
        self.passes.append(RowMeans.of(term, self.width, Epilogue(means, finish)))
        return means


@lowers(QuantizeTokens)
def quantize_tokens(op: QuantizeTokens, context: LoweringContext) -> list[Kernel]:
    rows, rotation = _RowLowering(op, context), op.source.rotation
    for part in op.source.operators:
        if rotation and part is rotation.layer:
            rows.rotate(rotation)
        else:
            rows.add(part)
    x = rows.stored(rows.expression(op.x))
    # A rotation's sums already differ from the reference's in their last bits.
    options = {"asymmetric": op.asymmetric, "is_exact": rotation is None}
    return [
        op.quantized(context).filled(context.target, x, rows.passes, rows.temporaries, **options)
    ]


@lowers(TokenProduct, fuses_epilogue=always)
def token_product(op: TokenProduct, context: LoweringContext) -> list[Kernel]:
    layer, rotation = op.layer, op.tokens.source.rotation
    bias = plain_bias(layer.bias, context, []).reshaped([layer.channels]) if layer.bias else None
    filters, inputs = as_filters(context.view(layer.weights)), op.tokens.quantized(context)
    x, gemm, finish, _, _ = LayerOperands.of_hybrid(
        layer, context, inputs, filters, bias, (), rotation.gain if rotation else 1.0
    )
    return matmul(context.target, x, gemm, finish)
