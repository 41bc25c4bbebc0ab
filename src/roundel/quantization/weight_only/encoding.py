"""Encodes a stack of matrices, a bounded number of rows at a time."""

from collections.abc import Iterator, Mapping

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ops.nn.bcq import WORD_BITS
from roundel.quantization.gptq import BlockDiagonalGptq
from roundel.quantization.weight_only.bcq import Planes, encode_planes, group_borders
from roundel.quantization.weight_only.emit import BcqMatrix
from roundel.quantization.weight_only.ggml import encode_blocks
from roundel.quantization.weight_only.matrices import Matrix, MatrixStack
from roundel.quantization.weight_only.sensitivity import split_rows

#: Each column costs a few NumPy calls, so a band has many rows; each weight costs some 30 bytes.
_BAND_WEIGHTS = 1 << 22
_LEAST_BAND_ROWS = 256
#: Smaller binary-coded layers keep float inputs, since the nodes that round them take a kilobyte.
_MIN_INT8_WEIGHTS = 1 << 16


def _bands(stack: MatrixStack) -> Iterator[tuple[slice, Array]]:
    weights = np.concatenate([m.weights for m in stack]) if len(stack) > 1 else stack[0].weights
    step = max(_BAND_WEIGHTS // stack[0].columns, _LEAST_BAND_ROWS)
    for start in range(0, len(weights), step):
        yield slice(start, start + step), weights[start : start + step]


def as_blocks(stack: MatrixStack, dtype: DType, gptq: BlockDiagonalGptq | None) -> list[Tensor]:
    rows = np.concatenate([encode_blocks(band, dtype, gptq) for _, band in _bands(stack)])
    rows.flags.writeable = False
    return [
        Tensor(matrix.tensor.name, dtype, matrix.tensor.shape, data=own.reshape(-1))
        for matrix, own in zip(stack, split_rows(stack, rows), strict=True)
    ]


def _multiplies_in_int8(stack: MatrixStack) -> bool:
    return (
        any(matrix.products for matrix in stack)
        and stack[0].columns % WORD_BITS == 0
        and sum(matrix.size for matrix in stack) >= _MIN_INT8_WEIGHTS
    )


def as_codes(
    stack: MatrixStack,
    planned: Mapping[Matrix, Array],
    group: int | None,
    gptq: BlockDiagonalGptq | None,
) -> list[BcqMatrix]:
    borders = group_borders(stack[0].columns, group or stack[0].columns)
    bits = np.concatenate([planned[matrix] for matrix in stack])
    is_int8 = _multiplies_in_int8(stack)
    bands = [
        encode_planes(band, bits[rows], borders, gptq, is_int8=is_int8)
        for rows, band in _bands(stack)
    ]
    groups = [
        Planes(*map(np.concatenate, zip(*pieces, strict=True)))
        for pieces in zip(*bands, strict=True)
    ]
    codes, start = [], 0
    for matrix in stack:
        own = slice(start, start + int(planned[matrix].sum()))
        start = own.stop
        planes = [Planes(scales[own], words[own]) for scales, words in groups]
        code = BcqMatrix.of(matrix.tensor.name, planned[matrix], borders, planes)
        codes.append(code._replace(is_int8=is_int8))
    return codes
