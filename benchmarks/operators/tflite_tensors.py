"""Cases of TFLite's operators that move, index and create tensors, mostly of int8."""

from typing import Any

import numpy as np

from operators.catalog import Draw
from operators.tflite_graphs import pixels, scaled, tflite_cases
from roundel.ir import DType, Tensor
from roundel.ops.core.value import int32s


def _image(draw: Draw, s: Any, share: float = 1) -> Any:
    return s.operand(pixels(draw, draw.choice(3, draw.channels(), draw.channels()), share))


@tflite_cases("BROADCAST_TO EXPAND_DIMS PAD RESHAPE REVERSE_V2 SLICE SQUEEZE STRIDED_SLICE TILE")
@tflite_cases("MIRROR_PAD PADV2 TRANSPOSE", steps=0)
def rearrange(draw: Draw, s: Any, op: str) -> Any:
    x = _image(draw, s, 0.5)
    _, height, width, channels = x.shape
    paddings = [[0, 0], [1, 2], [2, 1], [0, 0]]
    vectors: dict[str, list[Any]] = {
        "BROADCAST_TO": [[2, height, width, channels]],
        "EXPAND_DIMS": [0],
        **{name: [paddings] for name in ("MIRROR_PAD", "PAD", "PADV2")},
        "RESHAPE": [[-1]],
        "REVERSE_V2": [[draw.between(1, 3)]],
        "SLICE": [[0, 1, 1, 0], [1, height - 2, width - 2, channels - draw.between(0, 1)]],
        "SQUEEZE": [],
        "STRIDED_SLICE": [[0, 0, 0, 0], x.shape, [1, 2, 2, 1]],
        "TILE": [draw.rng.permutation([1, 1, 1, 2])],
        "TRANSPOSE": [draw.choice([0, 3, 1, 2], [0, 2, 1, 3], [0, 1, 3, 2])],
    }
    value = (
        [Tensor.constant("value", np.array(5, np.int8), x.quantization)] if op == "PADV2" else []
    )
    return s.add(op, x, *map(int32s, vectors[op]), *value)


@tflite_cases("BATCH_TO_SPACE_ND DEPTH_TO_SPACE SPACE_TO_BATCH_ND SPACE_TO_DEPTH", steps=0)
def blocks(draw: Draw, s: Any, op: str) -> Any:
    _, height, width, channels = pixels(draw, draw.choice(1, 3, draw.channels()), 0.25)
    shape = {
        "BATCH_TO_SPACE_ND": [4, height, width, channels],
        "DEPTH_TO_SPACE": [1, height, width, 4 * channels],
    }.get(op, [1, 2 * height, 2 * width, channels])
    if "DEPTH" in op:
        return s.add(op, s.operand(shape), block_size=2)
    return s.add(op, s.operand(shape), int32s([2, 2]), np.zeros((2, 2), np.int32))


@tflite_cases("CONCATENATION PACK SELECT SELECT_V2", steps=0)
def join(draw: Draw, s: Any, op: str) -> Any:
    shape = pixels(draw, draw.choice(1, 3, draw.channels()), 0.5)
    a, b = (s.given(s.random(s.dtype, shape), scaled(s, 0.05)) for _ in range(2))
    if op.startswith("SELECT"):
        mask = s.given(draw.values(bool, *shape))
        return s.add(op, mask, a, b, dtype=a.dtype, quantization=a.quantization)
    if op == "PACK":
        return s.add(op, a, b, axis=draw.choice(0, 3, 4), values_count=2)
    return s.add(op, a, b, axis=draw.choice(1, 3, 3))


@tflite_cases("SPLIT SPLIT_V UNPACK", steps=0)
def split(draw: Draw, s: Any, op: str) -> Any:
    *outer, channels = pixels(draw, draw.choice(1, 3, draw.channels()), 0.5)
    x = s.operand([*outer, 2, channels] if op == "UNPACK" else [*outer, 2 * channels])
    outputs = [Tensor(name, x.dtype, (), x.quantization) for name in "ab"]
    if op == "UNPACK":
        return s.add_all(op, [x], outputs, num=2, axis=3)
    inputs = [int32s(3), x] if op == "SPLIT" else [x, int32s([channels] * 2), int32s(3)]
    return s.add_all(op, inputs, outputs, num_splits=2)


@tflite_cases("EMBEDDING_LOOKUP GATHER GATHER_ND", steps=0)
@tflite_cases("REVERSE_SEQUENCE", "float32")
def gather(draw: Draw, s: Any, op: str) -> Any:
    x = s.operand(draw.shape(3))
    axis = draw.between(0, 2) if op == "GATHER" else int(op == "REVERSE_SEQUENCE")
    count = (x.shape[0], 1) if op == "GATHER_ND" else x.shape[:1]
    indices = s.given(draw.integers(0, x.shape[axis], *count, dtype=np.int32))
    if op == "EMBEDDING_LOOKUP":
        return s.add(op, indices, x, dtype=x.dtype, quantization=x.quantization)
    options = {"GATHER": {"axis": axis}, "REVERSE_SEQUENCE": {"seq_dim": 1}}
    return s.add(op, x, indices, **options.get(op, {}))


@tflite_cases("DYNAMIC_UPDATE_SLICE", "int8 float32", steps=0)
def update(draw: Draw, s: Any, op: str) -> Any:
    x = s.operand(draw.shape(3))
    row = s.given(s.random(x.dtype, [x.shape[0], 1, x.shape[2]]), x.quantization)
    return s.add(op, x, row, s.given(int32s([0, 1, 0])))


@tflite_cases("MATRIX_DIAG MATRIX_SET_DIAG", "float32")
def diagonal(draw: Draw, s: Any, op: str) -> Any:
    side = draw.channels()
    shape = [*draw.shape(1, side**-2), side]
    matrices = [s.operand([*shape, side])] if "SET" in op else []
    return s.add(op, *matrices, s.operand(shape))


@tflite_cases("SEGMENT_SUM UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN", "float32")
@tflite_cases("SCATTER_ND UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM", "float32")
def segments(draw: Draw, s: Any, op: str) -> Any:
    x = s.operand(draw.shape(2))
    count = x.shape[0] // 4 + 1
    ids = int32s(draw.rng.permutation(x.shape[0]) % count)
    if op == "SEGMENT_SUM":
        return s.add(op, x, np.sort(ids))
    if op == "SCATTER_ND":
        return s.add(op, s.given(ids[:, None]), x, int32s([count, x.shape[1]]), dtype=x.dtype)
    return s.add(op, x, s.given(ids), int32s(count))


@tflite_cases("FILL ONE_HOT SPARSE_TO_DENSE", "float32")
def create(draw: Draw, s: Any, op: str) -> Any:
    rows, columns = draw.shape(2)
    value, zero = s.operand([]), np.array(0, np.float32)
    if op == "FILL":
        return s.add(op, int32s([rows, columns]), value, dtype=s.dtype)
    places = draw.integers(0, columns, rows, dtype=np.int32)
    if op == "ONE_HOT":
        return s.add(op, s.given(places), int32s(columns), value, zero, axis=-1, dtype=s.dtype)
    pairs = s.given(int32s(np.stack([np.arange(rows), places], 1)))
    return s.add(op, pairs, int32s([rows, columns]), value, zero, dtype=s.dtype)


@tflite_cases("BUCKETIZE HASHTABLE_LOOKUP UNIQUE WHERE", "int32", steps=0)
def search(draw: Draw, s: Any, op: str) -> Any:
    if op == "WHERE":
        return s.add(op, s.operand(draw.shape(2), DType.BOOL), dtype=DType.INT64)
    x = s.given(draw.integers(0, 1000, *draw.shape(1, 0.05), dtype=np.int32))
    if op == "BUCKETIZE":
        return s.add(op, x, boundaries=np.linspace(0, 1000, draw.channels()).tolist())
    if op == "UNIQUE":
        return s.add_all(op, [x], [Tensor(name, x.dtype, ()) for name in ("values", "places")])
    outputs = [Tensor("values", DType.FLOAT32, ()), Tensor("hits", DType.UINT8, ())]
    return s.add_all(op, [x, int32s(range(0, 1000, 2)), draw.normal(500, 8)], outputs)
