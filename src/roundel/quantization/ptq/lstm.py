"""Quantizes an LSTM to TFLite's integer form, in the plain variant that tflite-micro runs."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil, log2

import numpy as np

from roundel.ir import DType, Graph, Node, Quantization, Tensor
from roundel.ir.analysis import UseDef
from roundel.ops.core.fused_activation import Activation
from roundel.ops.recurrent.integer_lstm import GATE_FRACTION_BITS
from roundel.ops.recurrent.lstm import SequenceLstm
from roundel.quantization.editing import with_inputs
from roundel.quantization.floats import is_constant, value_of
from roundel.quantization.ptq.constants import (
    QuantizedConstants,
    filter_summary,
    overflow_safe_scales,
)
from roundel.quantization.ptq.conventions import TFLITE
from roundel.quantization.ptq.qparams import QParams, extremes

_GATES = ("input", "forget", "cell", "output")
#: The input, two matrices and a bias for each gate, and two states.
_PLAIN_OPERANDS = 15
#: The greatest magnitude of the cell state, unless it is clipped to less. Its tanh is flat long
#: before.
_MAX_CELL_STATE = 32.0


def obstacles(node: Node, use_def: UseDef, graph: Graph) -> Iterator[str]:
    """Yields the reasons why an LSTM must stay float."""
    lstm = SequenceLstm(node)
    states = lstm.hidden, lstm.cell
    if len(node.operands) != _PLAIN_OPERANDS or not (lstm.input_to_input and lstm.input_bias):
        yield "tflite-micro has no LSTM with CIFG, peepholes, a projection or normalization"
    if lstm.fused_activation_function is not Activation.TANH:
        yield "an integer LSTM has no activation but TANH"
    if lstm.x.is_variable or not all(map(is_constant, node.operands[1:-2])):
        yield "it is given its weights at run time"
    for state in states:
        is_shared = len(use_def.consumers(state)) > 1 or state in (*graph.inputs, *graph.outputs)
        if is_shared or not state.is_variable or state.data is not None:
            yield f"its state {state.name!r} is no variable of its own that starts at zero"


def integer_lstm(node: Node, x: Tensor, output: Tensor, constants: QuantizedConstants) -> Node:
    """Returns the integer node.

    Each matrix has one scale, and the hidden state is stored as the output is.
    """
    lstm = SequenceLstm(node)
    cell_limit = (
        min(max(lstm.cell_clip, 1), _MAX_CELL_STATE) if lstm.cell_clip > 0 else _MAX_CELL_STATE
    )
    cell_scale = Quantization.of(2.0 ** (ceil(log2(cell_limit)) - 15))
    inputs = {
        "x": x,
        "hidden": replace(lstm.hidden, dtype=output.dtype, quantization=output.quantization),
        "cell": replace(lstm.cell, dtype=DType.INT16, quantization=cell_scale),
    }
    for gate in _GATES:
        bias = getattr(lstm, f"{gate}_bias")
        for name, source in ((f"recurrent_to_{gate}", output), (f"input_to_{gate}", x)):
            weights = getattr(lstm, name)
            offsets = value_of(bias).reshape(-1) if source is x else np.zeros(1)
            safe_scales = overflow_safe_scales(
                filter_summary(weights, 0), offsets, source, 2.0**-GATE_FRACTION_BITS
            )
            least = safe_scales.max(initial=TFLITE.least_scale[DType.INT8])
            qparams = QParams.symmetric(DType.INT8, *extremes(value_of(weights)), least)
            inputs[name] = constants.quantize(weights, qparams)
        inputs[f"{gate}_bias"] = constants.bias(bias, value_of(bias), x, qparams)
    # LiteRT wants five, and reads the scale of the last.
    intermediates = [
        Tensor(constants.names.fresh(f"{output.name}_{gate}_gate"), DType.FLOAT32, (0,))
        for gate in _GATES
    ]
    last = replace(output, name=constants.names.fresh(f"{output.name}_hidden"), shape=(0,))
    node = with_inputs(node, **inputs)
    return replace(node, outputs=(output,), intermediates=(*intermediates, last))
