"""Small float models for every operator that has a derivative."""

import numpy as np

from roundel.ir import Node, Tensor
from roundel.ir.analysis import remove_dead_nodes
from roundel.ops.core.linking import link
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.core.value import int32s
from tests.support.sketch import F32, Sketch

#: By the operator's name: functions that add one of it to a `Draws`.
CASES = {}


class Draws(Sketch):
    def __init__(self, seed):
        super().__init__(seed, F32)

    def number(self, least, most):
        return int(self.rng.integers(least, most, endpoint=True))

    def pick(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def flag(self):
        return self.pick(False, True)

    def shape(self, least_rank=1, most_rank=4):
        return [self.number(1, 4) for _ in range(self.number(least_rank, most_rank))]

    def real(self, *shape, spread=1.0):
        return self.given(np.asarray(self.random(F32, shape) * spread, np.float32))

    def positive(self, *shape):
        return self.given(np.asarray(self.rng.uniform(0.5, 2, shape), np.float32))

    def indices(self, below, *shape):
        return self.given(np.asarray(self.rng.integers(0, below, shape), np.int32))

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        return [self.pick(n, n, 1) for n in shape[self.pick(0, self.number(0, len(shape))) :]]

    def axis(self, rank):
        return self.number(-rank, rank - 1)

    def activation(self):
        return {"fused_activation_function": self.pick(0, 0, 1, 2, 3)}

    def window(self, depth, dilations=(1,)):
        """An image, the slides of a window that fits it, and their options."""
        down, across = (
            WindowAxis(self.number(1, 4), self.number(1, 3), self.pick(*dilations))
            for _ in range(2)
        )
        padding = self.pick(*Padding)
        size = [self.number(0, 5) + (s.span if padding else 1) for s in (down, across)]
        options = {"padding": padding, "stride_h": down.stride, "stride_w": across.stride}
        if dilations != (1,):
            options |= {"dilation_h_factor": down.dilation, "dilation_w_factor": across.dilation}
        return self.real(self.number(1, 3), *size, depth), (down.taps, across.taps), options

    def bias(self, length):
        return self.real(length) if self.flag() else None

    def several(self, op, inputs, count, **options):
        return self.add_all(op, inputs, [Tensor(f"y{n}", F32, ()) for n in range(count)], **options)


def case(*names):
    def register(function):
        CASES.update(dict.fromkeys(names, function))
        return function

    return register


@case("ABS", "NEG", "SQUARE", "SIGN", "EXP", "SIN", "COS", "Erf", "FLOOR", "CEIL", "ROUND")
@case("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "ELU", "HARD_SWISH", "LOGISTIC", "TANH")
@case("LOG_SOFTMAX", "L2_NORMALIZATION", "CAST", "ZEROS_LIKE", "DENSIFY", "SQUEEZE")
def _(s, op):
    return s.add(op, s.real(*s.shape(), 5, spread=3 if op in ("RELU6", "HARD_SWISH") else 1))


@case("SQRT", "RSQRT", "LOG")
def _(s, op):
    return s.add(op, s.positive(*s.shape(0)))


@case("LEAKY_RELU", "GELU", "SOFTMAX", "LOCAL_RESPONSE_NORMALIZATION")
def _(s, op):
    options = {
        "LEAKY_RELU": {"alpha": 0.3},
        "GELU": {"approximate": s.flag()},
        "SOFTMAX": {"beta": s.pick(1.0, 0.7)},
    }.get(op, {"radius": s.number(0, 3), "bias": 1.5, "alpha": 0.4, "beta": 0.75})
    return s.add(op, s.real(*s.shape(3, 3), 5), **options)


@case("ADD", "SUB", "MUL", "DIV")
def _(s, op):
    shape = s.shape(0)
    return s.add(op, s.real(*s.narrowed(shape)), s.positive(*s.narrowed(shape)), **s.activation())


@case("ATAN2")
@case("AddV2", "SQUARED_DIFFERENCE", "PRELU", "MAXIMUM", "MINIMUM", "POW", "FLOOR_DIV", "FLOOR_MOD")
def _(s, op):
    shape, draw = [*s.shape(), 5], s.positive if op[:3] in ("POW", "FLO") else s.real
    return s.add(op, draw(*shape), draw(*s.narrowed(shape)))


@case("ADD_N")
def _(s, op):
    shape = s.shape()
    first = s.real(*shape)
    return s.add(op, first, s.real(*shape), first)


@case("SELECT", "SELECT_V2")
def _(s, op):
    shape = s.shape()
    of_mask = s.narrowed(shape) if op == "SELECT_V2" else s.pick(shape, shape[:1])
    mask = s.given(np.asarray(s.rng.random(of_mask) < 0.5))
    return s.add(op, mask, s.real(*shape), s.real(*shape), dtype=F32)


@case("RESHAPE", "EXPAND_DIMS", "TRANSPOSE", "TILE", "REVERSE_V2")
def _(s, op):
    x = s.real(*s.shape())
    operand = {
        "RESHAPE": [-1, x.shape[0]],
        "EXPAND_DIMS": s.axis(x.rank + 1),
        "TRANSPOSE": s.rng.permutation(x.rank),
        "TILE": s.shape(x.rank, x.rank),
        "REVERSE_V2": [s.axis(x.rank)],
    }
    return s.add(op, x, int32s(operand[op]))


@case("BROADCAST_TO", "BroadcastTo")
def _(s, op):
    shape = s.shape()
    return s.add(op, s.real(*s.narrowed(shape)), int32s(shape))


@case("FILL")
def _(s, op):
    return s.add(op, int32s(s.shape()), s.real(), dtype=F32)


@case("PAD", "PADV2", "MIRROR_PAD")
def _(s, op):
    x = s.real(*s.shape())
    margins = int32s([[s.number(0, n - 1) for _ in range(2)] for n in x.shape])
    options = {"mode": s.pick(0, 1)} if op == "MIRROR_PAD" else {}
    return s.add(op, x, margins, *[s.real() for _ in range(op == "PADV2")], **options)


@case("CONCATENATION", "PACK")
def _(s, op):
    shape, count = s.shape(), s.number(1, 3)
    axis = s.axis(len(shape))
    if op == "PACK":
        return s.add(op, *(s.real(*shape) for _ in range(count)), axis=axis, values_count=count)
    values = []
    for _ in range(count):
        shape[axis] = s.number(1, 3)
        values.append(s.real(*shape))
    return s.add(op, *values, axis=axis, **s.activation())


@case("UNPACK", "SPLIT", "SPLIT_V", "SplitV")
def _(s, op):
    shape = s.shape()
    axis = s.axis(len(shape))
    shape[axis] = 4
    x = s.real(*shape)
    if op == "UNPACK":
        return s.several(op, [x], 4, num=4, axis=axis)[1:]
    if op == "SPLIT":
        return s.several(op, [int32s(axis), x], 2, num_splits=2)
    return s.several(op, [x, int32s([1, -1]), int32s(axis)], 2, num_splits=2)


@case("SLICE", "DYNAMIC_UPDATE_SLICE")
def _(s, op):
    x = s.real(*s.shape())
    begin = int32s([s.number(0, n - 1) for n in x.shape])
    size = [s.number(1, n - first) for n, first in zip(x.shape, begin, strict=True)]
    if op == "SLICE":
        return s.add(op, x, s.given(begin) if s.flag() else begin, int32s(size))
    return s.add(op, x, s.real(*size), s.given(begin + s.pick(0, 3)) if s.flag() else begin)


@case("STRIDED_SLICE")
def _(s, op):
    x = s.real(*(n + 2 for n in s.shape()))
    steps = [s.pick(1, 1, 2, 3, -1, -2) for _ in x.shape]
    begin = [s.number(0, n - 1) for n in x.shape]
    masks = {"end_mask": 15, "begin_mask": s.number(0, 15), "shrink_axis_mask": s.pick(0, 0, 1, 2)}
    return s.add(op, x, int32s(begin), int32s(begin), int32s(steps), **masks)


@case("REVERSE_SEQUENCE")
def _(s, op):
    return s.add(op, s.real(3, 4, 2), s.indices(5, 3), seq_dim=1, batch_dim=0)


@case("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
def _(s, op):
    x = s.real(*s.shape())
    if op == "REDUCE_PROD" and s.flag():
        s.values[0].flat[0] = 0
    return s.add(op, x, int32s([s.axis(x.rank) for _ in s.shape(1, 2)]), keep_dims=s.flag())


@case("CUMSUM")
def _(s, op):
    x = s.real(*s.shape())
    return s.add(op, x, int32s(s.axis(x.rank)), exclusive=s.flag(), reverse=s.flag())


@case("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
def _(s, op):
    return s.add(op, s.real(s.number(1, 2), 4, 2, 8), block_size=2)


@case("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def _(s, op):
    return s.add(op, s.real(6, 3, 4, 2), int32s([2, 3]), int32s([[1, 0], [s.pick(1, 4), 1]]))


@case("GATHER")
def _(s, op):
    x = s.real(*s.shape())
    axis = s.number(0, x.rank - 1)
    batch = s.pick(0, s.number(0, axis))
    indices = s.indices(x.shape[axis], *x.shape[:batch], *s.shape(0, 2))
    return s.add(op, x, indices, axis=axis, batch_dims=batch)


@case("GATHER_ND", "EMBEDDING_LOOKUP", "SCATTER_ND")
def _(s, op):
    if op == "GATHER_ND":
        return s.add(op, s.real(3, 3, 2), s.indices(2, *s.shape(0, 2), s.number(1, 3)))
    if op == "SCATTER_ND":
        return s.add(op, s.indices(3, 5, 1), s.real(5, 2), int32s([3, 2]), dtype=F32)
    return s.add(op, s.indices(3, 5), s.real(3, *s.shape(1, 2)), dtype=F32)


@case("RoundelScatterSlices", "RoundelScatterElements")
def _(s, op):
    rows = s.given(int32s(s.rng.permutation(4)[:2, None]))
    updates = s.real(2, 3 if op.endswith("Slices") else 1)
    return s.add(op, s.real(4, 3), rows, updates, combine=s.pick(0, 1))


@case("RoundelOverlapAdd")
def _(s, op):
    return s.add(op, s.real(2, 3, 4), strides=(s.number(1, 3),), dilations=(s.number(1, 2),))


@case("RoundelInterpolate")
def _(s, op):
    return s.add(op, s.real(1, 4, 3, 2), s.indices(4, 2, 2, 1, 5), s.real(2, 2, 1, 5))


@case("RoundelDft")
def _(s, op):
    parts = s.pick(1, 2)
    return s.add(op, s.real(2, s.number(2, 7), parts), onesided=parts == 1 and s.flag())


@case("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _(s, op):
    options = s.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    size = int32s([s.number(1, 7), s.number(1, 7)])
    return s.add(op, s.real(*s.shape(4, 4)), size, **options)


@case("RMS_NORM", "INSTANCE_NORM", "FusedBatchNormV3")
def _(s, op):
    x = s.real(s.number(1, 2), 3, 2, 4)
    if op == "RMS_NORM":
        return s.add(op, x, s.real(4), epsilon=0.1)
    if op == "INSTANCE_NORM":
        x = s.pick(x, s.real(2, 4, 5))
        return s.add(op, x, s.real(4), s.real(4), epsilon=0.1, **s.activation())
    vectors = s.real(4), s.real(4), s.real(4), s.positive(4)
    return s.add(op, x, *vectors, epsilon=0.1, is_training=s.flag())


@case("ROPE")
def _(s, op):
    return s.add(op, s.real(s.number(1, 2), 3, 4), s.real(3, 4), s.real(3, 4), mode=s.pick(0, 1))


@case("FULLY_CONNECTED")
def _(s, op):
    x, units = s.real(*s.shape()), s.number(1, 4)
    weights = s.real(units, x.shape[-1])
    return s.add(op, x, weights, s.bias(units), keep_num_dims=s.flag(), **s.activation())


@case("BATCH_MATMUL", "BatchMatMulV2", "MatMul")
def _(s, op):
    (rows, depth, columns), flips = s.shape(3, 3), (s.flag(), s.flag())
    batch = [] if op == "MatMul" else s.shape(0, 2)
    lhs, rhs = (
        s.real(*s.narrowed(batch), *matrix[:: -1 if flip else 1])
        for matrix, flip in zip(([rows, depth], [depth, columns]), flips, strict=True)
    )
    names = {"MatMul": "transpose_a transpose_b", "BatchMatMulV2": "adj_x adj_y"}
    options = dict(zip(names.get(op, "adjoint_lhs adjoint_rhs").split(), flips, strict=True))
    return s.add(op, lhs, rhs, **options)


@case("CONV_2D")
def _(s, op):
    groups, depth, units = s.pick(1, 1, 1, 2, 3), s.number(1, 3), s.pick(1, 2, 3, 19)
    x, taps, options = s.window(groups * depth, s.pick((1,), (1, 2, 3)))
    weights = s.real(groups * units, *taps, depth, spread=0.3)
    return s.add(op, x, weights, s.bias(groups * units), **options, **s.activation())


@case("DEPTHWISE_CONV_2D")
def _(s, op):
    depth, copies = s.pick(1, 2, 3, 19), s.pick(1, 1, 2)
    x, taps, options = s.window(depth, (1, 1, 2))
    weights = s.real(1, *taps, depth * copies, spread=0.3)
    return s.add(op, x, weights, s.bias(depth * copies), **options, **s.activation())


@case("TRANSPOSE_CONV")
def _(s, op):
    image, taps, options = s.window(2)
    weights = s.real(2, *taps, 3)
    small = s.add("CONV_2D", image, np.zeros((3, *taps, 2), np.float32), None, **options)
    inputs = int32s(image.shape), weights, s.real(*small.shape), s.bias(2)
    return s.add(op, *inputs, dtype=F32, **options, **s.activation())


@case("Convolution2DTransposeBias")
def _(s, op):
    inputs = s.real(1, 3, 2, 2), s.real(3, s.number(2, 3), 3, 2), s.real(3)
    stored = {"custom_options": int32s([s.pick(1, 2), 2, s.pick(1, 2)]).tobytes()}
    s.add_unchecked(
        Node("CUSTOM", inputs, (y := Tensor("y", F32, ()),), custom_code=op, extras=stored)
    )
    return y


@case("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _(s, op):
    x, (height, width), options = s.window(2)
    return s.add(op, x, filter_height=height, filter_width=width, **options, **s.activation())


@case("GRU")
def _(s, op):
    batch = s.number(1, 2)
    inputs = s.real(3, batch, 4), s.real(6, 4), s.bias(6), s.real(6, 2), s.bias(6)
    return s.add(op, *inputs, s.real(batch, 2), return_sequences=s.flag())


def _sequences(s, op):
    """An input of two sequences, and the option that says where they are."""
    if "SEQUENCE" not in op:
        return s.real(2, 3), {}
    time_major = s.flag()
    return s.real(*((4, 2) if time_major else (2, 4)), 3), {"time_major": time_major}


@case("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN")
def _(s, op):
    (x, options), ways = _sequences(s, op), 1 + op.startswith("BI")
    own = [s.real(*shape) for _ in range(ways) for shape in ((2, 3), (2, 2), (2,), (2, 2))]
    merges = ways > 1 and s.flag()
    options |= {"merge_outputs": merges} if ways > 1 else {}
    return s.several(
        op, [x, *own], ways - merges, fused_activation_function=s.pick(1, 4), **options
    )


@case("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM")
def _(s, op):
    (x, options), ways = _sequences(s, op), 1 + op.startswith("BI")
    coupled, peeks, projects, normalizes = (s.flag() for _ in range(4))
    width = 2 if projects else 4

    def gates(count, *shape):
        return [None if coupled and not n else s.real(*shape, spread=0.6) for n in range(count)]

    def layer():
        peepholes = gates(3, 4) if peeks else [None] * 3
        projection = [s.real(2, 4), s.bias(2)] if projects else [None] * 2
        return [*gates(4, 4, 3), *gates(4, 4, width), *peepholes, *gates(4, 4), *projection]

    inputs = [x, *(t for _ in range(ways) for t in layer())]
    inputs += [s.real(2, length) for _ in range(ways) for length in (width, 4)]
    inputs += gates(4, 4) if normalizes and ways == 1 else []
    clips = {"cell_clip": s.pick(0.0, 1.0), "proj_clip": s.pick(0.0, 1.0)}
    return s.several(op, inputs, ways, fused_activation_function=4, **clips, **options)


def drawn(op, seed):
    """A linked graph of the operator, and values for its inputs."""
    draws = Draws(seed)
    outputs = CASES[op](draws, op)
    model = draws.model(*(outputs if isinstance(outputs, tuple) else [outputs]))
    return remove_dead_nodes(link(model)), draws.values
