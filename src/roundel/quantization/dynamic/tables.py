"""Stores an embedding table in int8, with a scale for each row."""

import numpy as np

from roundel.ir import DType, Node, Quantization, Tensor
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.value import Value
from roundel.ops.tensor.gather import Gather
from roundel.quantization.calibration.ranges import HUGE
from roundel.quantization.editing import option
from roundel.quantization.floats import is_constant, value_of

#: A smaller table would save too few bytes to be worth its error.
_MIN_ELEMENTS = 1 << 16
_MIN_COLUMNS = 16


def looks_up_embeddings(node: Node) -> bool:
    """Checks for a GATHER of whole rows from a large float constant."""
    if node.op != Gather.name or option(node, "axis") or option(node, "batch_dims"):
        return False
    table = node.operands[0]
    if not is_constant(table) or table.dtype is not DType.FLOAT32 or table.rank != 2:
        return False
    values = value_of(table)
    is_large = values.size >= _MIN_ELEMENTS and values.shape[1] >= _MIN_COLUMNS
    return is_large and bool(max(values.max(), -values.min()) < HUGE)


def quantized_table(table: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the table's integers, whose own scale is 1, and a column of the rows' scales."""
    values = value_of(table)
    peaks = np.maximum(values.max(axis=1), -values.min(axis=1))[:, np.newaxis]
    scales = np.maximum(peaks / np.float32(127), np.finfo(np.float32).tiny)
    stored = np.rint(values / scales).astype(np.int8)
    return (
        Tensor.constant(table.name, stored, Quantization.of(1.0)),
        Tensor.constant(f"{table.name}_scales", scales),
    )


def emit_lookup(builder: GraphBuilder, indices: Tensor, stored: Tensor, scales: Tensor) -> Value:
    rows, factors = (builder.add(Gather.name, table, indices) for table in (stored, scales))
    real = builder.add("DEQUANTIZE", rows, dtype=DType.FLOAT32)
    return builder.value(real) * builder.value(factors)
