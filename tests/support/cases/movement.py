"""Operators that arrange or pick elements."""

import numpy as np
from hypothesis import strategies as st

from roundel.ir import Tensor
from roundel.ops.core.checks import MOVABLE_TYPES
from tests.support.cases.common import (
    family,
    index_types,
    mostly_true,
    shapes,
    sketches,
)


@family(*MOVABLE_TYPES, mixed=True)
def transposes(draw, dtype):
    sketch = draw(sketches(dtype))
    shape = draw(shapes(1))
    order = np.array(draw(st.permutations(range(len(shape)))), np.int32)
    return sketch.case(sketch.add("TRANSPOSE", sketch.operand(shape), order))


@family(*MOVABLE_TYPES, mixed=True)
def pads(draw, dtype):
    sketch = draw(sketches(dtype))
    shape = draw(shapes(1, 4))
    margins = sketch.rng.choice([0, 0, 1, 3], (len(shape), 2)).astype(np.int32)
    return sketch.case(sketch.add("PAD", sketch.operand(shape), margins))


@family(*MOVABLE_TYPES, mixed=True)
def reshapes(draw, dtype):
    sketch = draw(sketches(dtype))
    shape = draw(shapes(1))
    x = sketch.operand(shape)
    if draw(st.booleans()):
        ones = [axis for axis, length in enumerate(shape) if length == 1 and draw(st.booleans())]
        return sketch.case(sketch.add("SQUEEZE", x, squeeze_dims=tuple(ones)))
    return sketch.case(sketch.add("RESHAPE", x, np.array([-1, *shape[:0:-1]], np.int32)))


@family(*MOVABLE_TYPES, mixed=True)
def fills(draw, dtype):
    sketch = draw(sketches(dtype))
    dims, value = np.array(draw(shapes(1)), draw(index_types)), sketch.operand([])
    return sketch.case(
        sketch.add("FILL", dims, value, dtype=dtype, quantization=value.quantization)
    )


def _indices(draw, sketch, lengths, shape):
    values = np.asarray(sketch.rng.integers(0, lengths, shape), draw(index_types))
    return sketch.given(values) if draw(mostly_true) else Tensor.constant("indices", values)


@family(*MOVABLE_TYPES, mixed=True)
def gathers(draw, dtype):
    sketch = draw(sketches(dtype))
    shape = draw(shapes(1, 4))
    axis = draw(st.integers(0, len(shape) - 1))
    batch_dims = draw(st.integers(0, axis))
    picks = shape[:batch_dims] + draw(st.lists(st.integers(1, 4), max_size=2))
    params, indices = sketch.operand(shape), _indices(draw, sketch, shape[axis], picks)
    if batch_dims < len(picks) and draw(st.booleans()):
        axis, batch_dims = axis - len(shape), batch_dims - len(picks)
    return sketch.case(sketch.add("GATHER", params, indices, axis=axis, batch_dims=batch_dims))


@family(*MOVABLE_TYPES, mixed=True)
def gathers_nd(draw, dtype):
    sketch = draw(sketches(dtype))
    shape = draw(shapes(1, 4))
    depth = draw(st.integers(1, len(shape)))
    picks = [*draw(st.lists(st.integers(1, 4), max_size=2)), depth]
    params, indices = sketch.operand(shape), _indices(draw, sketch, shape[:depth], picks)
    return sketch.case(sketch.add("GATHER_ND", params, indices))
