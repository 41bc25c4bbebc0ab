"""From a float model, and samples if there are any, to one with encoded matrices."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from roundel.analysis.comparison import compare
from roundel.analysis.optimization import optimize
from roundel.analysis.parallel import Progress
from roundel.data import Data
from roundel.errors import UnsupportedError, located
from roundel.ir import DType, Model, Tensor
from roundel.quantization.codes.binary import encode_planes, group_borders
from roundel.quantization.codes.blocks import BLOCK, encode_blocks
from roundel.quantization.codes.budget import share_bits
from roundel.quantization.codes.matrices import Matrix, find_matrices, with_plain_products
from roundel.quantization.codes.request import BLOCK_TYPES, MOST_BITS, Request
from roundel.quantization.codes.spelling import Code, with_encoded
from roundel.quantization.floats import to_float
from roundel.quantization.outcome import Outcome


@dataclass(frozen=True)
class Encoded(Outcome):
    to: str = ""
    #: Over the encoded matrices, with their scales and clusters.
    bits_per_weight: float = 0

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"to": self.to, "bits_per_weight": self.bits_per_weight}


def encode(
    original: Model,
    data: object,
    request: Request,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Encoded:
    plain = to_float(original)
    model = with_plain_products(optimize(plain).model if request.optimize else plain)
    matrices, left = find_matrices(model)
    for matrix in matrices:
        if not request.is_binary and matrix.columns % BLOCK:
            reason = f"its rows of {matrix.columns} are no multiple of {BLOCK}"
            left |= dict.fromkeys(matrix.nodes, reason)
    matrices = [matrix for matrix in matrices if matrix.nodes[0] not in left]
    if not matrices:
        raise UnsupportedError(f"the model has no matrix that {request.to} can encode")
    encoded: dict[Matrix, Tensor | Code] = {}
    for number, matrix in enumerate(matrices):
        matrix.check_finite()
        with located(matrix.nodes[0]):
            encoded[matrix] = _encoded(matrix, request)
        if progress:
            progress(number / len(matrices))
    result = with_encoded(model, encoded)
    has_data = (data.source if isinstance(data, Data) else data) is not None
    comparison = compare(plain, result, data, layers=False, executor=executor) if has_data else None
    size = sum(each.size_in_bytes for each in encoded.values())
    bits = 8 * size / sum(matrix.size for matrix in matrices)
    return Encoded(result, None, left, {}, comparison, request.to, bits)


def _encoded(matrix: Matrix, request: Request) -> Tensor | Code:
    tensor = matrix.tensor
    if not request.is_binary:
        dtype = DType.GGML_Q8_0 if matrix.is_head else BLOCK_TYPES[request.to]
        data = encode_blocks(matrix.weights, dtype)
        return replace(tensor, dtype=dtype, quantization=None, data=data)
    mean = request.head_bits or min(request.bits + 1, MOST_BITS) if matrix.is_head else request.bits
    (bits,) = share_bits([np.ones(matrix.rows)], [matrix.columns], mean)
    borders = group_borders(matrix.columns, request.group or matrix.columns)
    return Code.of(tensor.name, bits, borders, encode_planes(matrix.weights, bits, borders))
