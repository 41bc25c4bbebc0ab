"""A random node of each operator that moves or makes elements, and families that draw them."""

from math import prod

import numpy as np
from hypothesis import strategies as st

from roundel.ir import DType, Quantization, Tensor
from roundel.ops import OPERATORS
from roundel.ops.core.checks import MOVABLE_TYPES, QUANTIZED_TYPES
from roundel.ops.core.declaration import types_of
from tests.support.cases.common import family, seeds
from tests.support.sketch import F32, Sketch

#: By operator: a function that adds one node to an Arranger, and returns its outputs.
MAKERS = {}
_WIDE = [5, 7, 8, 9, 16, 17, 33, 70]


class Arranger(Sketch):
    """`late` is the chance that a parameter comes at run time, and `unlike` that scales differ."""

    def __init__(self, seed, dtype, late=0.0, unlike=0.0, most_rank=5, empty=0.0):
        super().__init__(seed, dtype)
        self.late, self.unlike, self.most_rank, self.empty = late, unlike, most_rank, empty
        self.usual = self.quantization()
        self.index_type = np.int32
        #: Whether to draw slices on which LiteRT goes wrong: it overruns its output with an
        #: `offset` that passes the end, and misreads an ellipsis that stands for no axis.
        self.exotic = True

    def chance(self, share=0.5):
        return self.rng.random() < share

    def between(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def shape(self, least_rank=0, most_rank=8):
        rank = self.between(least_rank, max(min(most_rank, self.most_rank), least_rank))
        shape = self.rng.integers(1, 5 if rank < 6 else 3, rank).tolist()
        if rank and self.chance(0.7):
            shape[-self.between(1, min(rank, 3))] = int(self.rng.choice(_WIDE))
        if rank and self.chance(self.empty):
            shape[self.between(0, rank - 1)] = 0
        return shape

    def axis(self, rank):
        """An axis, and what a file might call it."""
        axis = self.between(0, rank - 1)
        return axis, axis - rank * self.chance()

    def scaling(self):
        return self.quantization() if self.chance(self.unlike) else self.usual

    def random(self, dtype, shape):
        if dtype is DType.STRING:
            words = np.array([b"", b"a", b"bc", b"d\0e", "é".encode()], object)
            return words[self.rng.integers(0, 5, prod(shape))].reshape(shape)
        return super().random(dtype, shape)

    def data(self, shape):
        value = self.random(self.dtype, shape)
        self.values.append(value)
        return self.input(self.dtype, shape, self.scaling())

    def numbers(self, numbers, dtype=None, late=None):
        value = np.array(numbers, dtype or self.index_type)
        return self.given(value) if self.chance(self.late if late is None else late) else value

    def indices(self, lengths, shape):
        return self.numbers(self.rng.integers(0, lengths, shape), late=0.6)

    def node(self, op, *inputs, count=1, dtypes=None, **options):
        outputs = [
            Tensor(f"{op}{n}", dtype, (), self.scaling() if dtype is self.dtype else None)
            for n, dtype in enumerate(dtypes or [self.dtype] * count)
        ]
        return self.add_all(op, inputs, outputs, **options)


def makes(*names):
    def register(function):
        MAKERS.update({name: lambda s, name=name: function(s, name) for name in names})
        return function

    return register


def types_for(name):
    """The element types that an operator's maker can be given."""
    declaration = OPERATORS.get(name) or OPERATORS[f"CUSTOM {name!r}"]
    entry = 0 if name in ("SHAPE", "RANK", "WHERE") else len(declaration.declared_inputs)
    return list(dict.fromkeys(t for s in declaration.signatures for t in types_of(s, entry)))


@makes("CONCATENATION")
def _concatenation(s, op):
    shape = s.shape(1)
    axis, called = s.axis(len(shape))
    lengths = [s.between(1 - (s.empty > 0), 3) for _ in range(s.between(1, 4))]
    values = [s.data([*shape[:axis], n, *shape[axis + 1 :]]) for n in lengths]
    activation = s.between(0, 3) * s.chance(s.unlike) * (s.dtype in (F32, *QUANTIZED_TYPES))
    return s.node(op, *values, axis=called, fused_activation_function=activation)


@makes("PACK")
def _pack(s, op):
    shape, count = s.shape(0, s.most_rank - 1), s.between(1, 4)
    values = [s.data(shape) for _ in range(count)]
    return s.node(op, *values, values_count=count, axis=s.axis(len(shape) + 1)[1])


@makes("UNPACK", "SPLIT", "SPLIT_V", "SplitV")
def _part(s, op):
    shape, count = s.shape(1), s.between(1, 4)
    axis, called = s.axis(len(shape))
    sizes = [s.between(1 - (s.empty > 0), 5) for _ in range(count)]
    shape[axis] = {"UNPACK": count, "SPLIT": count * sizes[0]}.get(op, sum(sizes))
    if op == "UNPACK":
        return s.node(op, s.data(shape), count=count, num=count, axis=called)
    if op == "SPLIT":
        return s.node(op, s.numbers(called), s.data(shape), count=count, num_splits=count)
    if s.chance():
        sizes[s.between(0, count - 1)] = -1
    inputs = s.data(shape), s.numbers(sizes), s.numbers(called)
    return s.node(op, *inputs, count=count, num_splits=count)


@makes("SLICE")
def _slice(s, op):
    shape = s.shape(1)
    begin = [s.between(0, n // 2) for n in shape]
    size = [
        -1 if s.chance(0.15) else s.between(min(n, 1), n - b)
        for n, b in zip(shape, begin, strict=True)
    ]
    return s.node(op, s.data(shape), s.numbers(begin), s.numbers(size, late=s.late / 2))


@makes("STRIDED_SLICE")
def _strided_slice(s, op):
    shape = s.shape(1, s.most_rank - 1)
    named = s.between(1, len(shape))
    place = s.between(0, named) if s.chance(0.3) and (s.exotic or named < len(shape)) else None
    lengths = (
        shape[:named] if place is None else shape[:place] + shape[len(shape) - named + place :]
    )
    entries = []
    for n in lengths:
        step = int(s.rng.choice([1, 1, 1, -1, -1, 2, -2, 3]))
        if n and s.chance(0.2):
            entries.append((s.between(-n, n - 1), 0, 1, {"shrink_axis_mask"}))
            continue
        ends = [s.between(0, n // 3), s.between(n - n // 3, n + 2)][:: 1 if step > 0 else -1]
        ends = [end - n if end < n and s.chance(0.3) else end for end in ends]
        entries.append((*ends, step, {m for m in ("begin_mask", "end_mask") if s.chance(0.3)}))
    if place is not None:
        entries.insert(place, (0, 0, 1, {"ellipsis_mask"}))
    if s.chance(0.3):
        entries.insert(s.between(0, len(entries)), (0, 0, 1, {"new_axis_mask"}))
    begin, end, strides, marks = zip(*entries, strict=True)
    masks = {
        name: sum((name in marked) << n for n, marked in enumerate(marks))
        for name in set().union(*marks)
    }
    inputs = s.data(shape), s.numbers(begin), s.numbers(end), s.numbers(strides, late=s.late / 3)
    return s.node(op, *inputs, offset=s.exotic and s.chance(0.2), **masks)


@makes("DYNAMIC_UPDATE_SLICE")
def _update(s, op):
    shape = s.shape(1)
    start = s.numbers([s.between(-1, n) for n in shape], late=0.6)
    return s.node(op, s.data(shape), s.data([s.between(min(n, 1), n) for n in shape]), start)


@makes("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE")
def _reshape(s, op):
    shape = s.shape(1, s.most_rank - 1)
    if op == "SQUEEZE":
        return s.node(op, s.data([*shape, 1]), squeeze_dims=(-1,) * s.chance())
    parameter = {
        "RESHAPE": [-1, *shape[:0:-1]],
        "EXPAND_DIMS": s.axis(len(shape) + 1)[1],
        "TRANSPOSE": s.rng.permutation(len(shape)),
    }[op]
    return s.node(op, s.data(shape), s.numbers(parameter))


@makes("PAD", "PADV2", "MIRROR_PAD")
def _pad(s, op):
    shape, mode = s.shape(1, 6), s.between(0, 1)
    margins = s.rng.choice([0, 0, 0, 1, 1, 2, 6], (len(shape), 2))
    if op != "MIRROR_PAD":
        return s.node(
            op, s.data(shape), s.numbers(margins), *([s.data([])] if op == "PADV2" else [])
        )
    most = np.maximum(np.array(shape)[:, None] - 1 + mode, 0)
    return s.node(op, s.data(shape), s.numbers(np.minimum(margins, most)), mode=mode)


@makes("TILE")
def _tile(s, op):
    shape = s.shape(1, 6)
    return s.node(op, s.data(shape), s.numbers(s.rng.choice([1, 1, 2, 3], len(shape))))


@makes("BROADCAST_TO", "BroadcastTo")
def _broadcast(s, op):
    shape = s.shape(1)
    smaller = [1 if s.chance(0.4) else n for n in shape[s.between(0, 1) :]]
    return s.node(op, s.data(smaller), s.numbers(shape))


@makes("REVERSE_V2")
def _reverse(s, op):
    shape = s.shape(1)
    last = s.between(0, len(shape) - 1)
    return s.node(op, s.data(shape), s.numbers(range(s.between(0, last), last + 1)))


@makes("REVERSE_SEQUENCE")
def _reverse_sequence(s, op):
    shape = s.shape(2)
    batch, sequence = s.rng.permutation(len(shape))[:2].tolist()
    lengths = s.indices(shape[sequence] + 1, shape[batch])
    return s.node(op, s.data(shape), lengths, seq_dim=sequence, batch_dim=batch)


@makes("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
def _depth_blocks(s, op):
    side = s.between(1, 3)
    factors = [1, side, side, 1] if op == "SPACE_TO_DEPTH" else [1, 1, 1, side**2]
    return s.node(op, s.data(np.multiply(s.shape(4, 4), factors).tolist()), block_size=side)


@makes("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def _batch_blocks(s, op):
    batch, *grid, depth = s.shape(3, s.most_rank - 1)
    block = s.rng.integers(1, 4, len(grid))
    edges = s.rng.integers(0, (block * grid + 1)[:, None] // 2 + (s.empty > 0), (len(grid), 2))
    edges = np.minimum(edges, (block * grid // 2)[:, None]) * s.chance(0.7)
    shape = [batch, *(block * grid - edges.sum(axis=1)).tolist(), depth]
    if op == "BATCH_TO_SPACE_ND":
        shape = [batch * int(block.prod()), *grid, depth]
    return s.node(op, s.data(shape), s.numbers(block), s.numbers(edges))


@makes("SHAPE", "RANK")
def _measure(s, op):
    return s.node(
        op, s.data(s.shape()), dtypes=[DType.INT32], **({"out_type": 2} if op == "SHAPE" else {})
    )


@makes("ZEROS_LIKE", "MATRIX_DIAG", "DENSIFY")
def _of_one_input(s, op):
    return s.node(op, s.data(s.shape(1, 4)))


@makes("FILL")
def _fill(s, op):
    return s.node(op, s.numbers(s.shape(1)), s.data([]))


@makes("RANGE")
def _range(s, op):
    start, step = s.rng.uniform(-50, 50), s.rng.uniform(1, 4) * s.rng.choice([-1, 1])
    numbers = start, start + step * s.rng.uniform(0, 70), step
    return s.node(op, *(s.numbers(number, s.dtype.numpy, late=0.7) for number in numbers))


@makes("BROADCAST_ARGS")
def _broadcast_args(s, op):
    shape = s.shape(1)
    a, b = ([1 if s.chance(0.3) else n for n in shape[s.between(0, 1) :]] for _ in range(2))
    return s.node(op, *(s.numbers(n or [1], s.dtype.numpy, late=1) for n in (a, b)))


@makes("ONE_HOT")
def _one_hot(s, op):
    shape, depth = s.shape(0, s.most_rank - 1), s.between(1, 9)
    indices = s.numbers(s.rng.integers(-1, depth + 1, shape), late=1)
    axis = s.between(-1, len(shape))
    return s.node(op, indices, s.numbers(depth), s.data([]), s.data([]), axis=axis)


@makes("StatelessRandomUniform")
def _random(s, op):
    return s.node(op, s.numbers(s.shape(1)), s.given(s.random(DType(s.index_type.__name__), [2])))


@makes("MATRIX_SET_DIAG", "MatrixBandPart")
def _diagonals(s, op):
    shape = s.shape(2)
    if op == "MATRIX_SET_DIAG":
        return s.node(op, s.data(shape), s.data([*shape[:-2], min(shape[-2:])]))
    return s.node(op, s.data(shape), *(s.numbers(s.between(-1, 6)) for _ in range(2)))


@makes("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP")
def _gather(s, op):
    rows, *rest = s.shape(2, 4)
    rows, picks = rows + 1, [s.between(1, 9) for _ in range(1 if op != "GATHER" else 2)]
    if op == "GATHER_ND":
        return s.node(op, s.data([rows, 3, *rest[1:]]), s.indices([rows, 3], [*picks, 2]))
    frames = s.between(0, 2) * np.arange(picks[0])[:, None] + np.arange(picks[-1])[::-1]
    if op == "GATHER" and s.chance():
        return s.node(op, s.data([*rest, 30, 2]), s.numbers(frames), axis=-2)
    indices = s.indices(rows, picks)
    if op == "GATHER":
        return s.node(op, s.data([*rest, rows]), indices, axis=-1)
    if s.dtype is not F32 or s.chance(0.3):
        return s.node(op, indices, s.data([rows, *rest]))
    stored = s.random(DType.INT8 if s.chance() else DType.UINT8, [rows, *rest])
    scales = s.rng.uniform(0.01, 1, rows if s.chance() else 1)
    zero_points = s.rng.integers(0, 100, len(scales)) * s.chance(s.unlike)
    return s.node(op, indices, s.given(stored, Quantization.of(scales, zero_points)))


@makes("SCATTER_ND")
def _scatter(s, op):
    shape, picks = [n or 1 for n in s.shape(1, 4)], s.shape(1, 2)
    depth = s.between(1, len(shape))
    indices = s.indices(shape[:depth], [*picks, depth])
    return s.node(op, indices, s.data(picks + shape[depth:]), s.numbers(shape))


@makes("SPARSE_TO_DENSE")
def _sparse_to_dense(s, op):
    shape, (count,) = [n or 1 for n in s.shape(1, 4)], s.shape(1, 1)
    indices = s.indices(shape, [count, len(shape)] if len(shape) > 1 else [count])
    values = s.data([count] if s.chance(0.7) else [])
    return s.node(op, indices, s.numbers(shape), values, s.data([]))


@makes("SEGMENT_SUM")
def _segment_sum(s, op):
    shape = s.shape(1)
    steps = s.rng.integers(0, 2 + (s.empty > 0), shape[0])
    return s.node(op, s.data(shape), s.numbers(np.cumsum(steps) - steps[:1]))


@makes("WHERE", "UNIQUE")
def _search(s, op):
    x = s.data(s.shape(1) if op == "WHERE" else [prod(s.shape(1, 3))])
    flat = s.values[-1].reshape(-1)
    repeated = s.rng.random(flat.size) < 0.6
    flat[repeated] = 0 if op == "WHERE" else s.rng.choice(flat[:4], repeated.sum())
    if op == "WHERE":
        return s.node(op, x, dtypes=[DType.INT64])
    return s.node(op, x, dtypes=[s.dtype, DType.INT32], idx_out_type=2)


@makes("HASHTABLE_LOOKUP")
def _hashtable_lookup(s, op):
    shape = s.shape(1, 1 if s.dtype is DType.STRING else 3)
    keys = s.numbers(np.sort(s.rng.permutation(2 * shape[0] + 1)[: shape[0]]) - 3)
    asked = s.numbers(s.rng.integers(-4, 2 * shape[0], s.between(1, 9)), late=1)
    return s.node(op, asked, keys, s.data(shape), dtypes=[s.dtype, DType.UINT8])


def _any_case(draw, dtype, names):
    """Three nodes side by side, since a compile costs more than a kernel does."""
    late, unlike = draw(st.sampled_from([0, 0, 0.5])), draw(st.sampled_from([0, 0.5]))
    s = Arranger(draw(seeds), dtype, late, unlike, draw(st.sampled_from([5, 8])), empty=0.06)
    s.index_type = draw(st.sampled_from([np.int32, np.int64]))
    able = [name for name in names if dtype in types_for(name)]
    return s.case(*(output for name in s.rng.choice(able, 3) for output in MAKERS[name](s)))


_NAMES = list(MAKERS)
_COPYING = _NAMES[: _NAMES.index("SHAPE")]
#: The quantized types and float32 come up more often than the rest.
_TYPES = (*MOVABLE_TYPES, F32, F32, *QUANTIZED_TYPES)


@family(*_TYPES, mixed=True)
def arrangements(draw, dtype):
    return _any_case(draw, dtype, _COPYING)


@family(*_TYPES, mixed=True)
def creations_and_look_ups(draw, dtype):
    return _any_case(draw, dtype, [name for name in MAKERS if name not in _COPYING])
