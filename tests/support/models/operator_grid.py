"""A one-node model for every operator and element type, and for each variation that runtimes mind.

A variation changes one thing: the rank, the type of the indices, or whether the scales agree.
"""

from dataclasses import replace
from itertools import product

import numpy as np

from roundel.errors import RoundelError
from roundel.ir import DType, Quantization, Tensor
from tests.support.engines import interpret
from tests.support.sketch import F32, I8, Sketch

BOOL, I16, I32, I64, U8 = DType.BOOL, DType.INT16, DType.INT32, DType.INT64, DType.UINT8
#: A `q` marks integers that have a scale.
KINDS = [
    "float32",
    "float16",
    "qint8",
    "quint8",
    "qint16",
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
]
KINDS += ["uint16", "uint32", "uint64", "bool", "complex64"]
VARIATIONS = {
    "": {},
    **{f"rank{rank}": {"rank": rank} for rank in (0, 1, 3, 5, 6, 7)},
    "int64-indices": {"index": np.int64},
    "int16-indices": {"index": np.int16},
    "rescaled": {"rescaled": True},
}


class Maker(Sketch):
    def __init__(self, op, kind, rank=4, index=np.int32, rescaled=False):
        super().__init__(dtype=DType(kind.removeprefix("q")))
        self.op, self.rank, self.index, self.rescaled = op, rank, index, rescaled
        self.has_scale = kind.startswith("q")
        self.shape = [2, 2, 2, 2, 4, 2, 4][7 - rank :]
        self.scales_made = 0

    def scale(self):
        if not self.has_scale:
            return None
        step = self.scales_made * self.rescaled
        self.scales_made += 1
        if self.dtype is I16:
            return Quantization.of((0.031 + 0.013 * step) / 256)
        return Quantization.of(0.031 + 0.013 * step, 128 * (self.dtype is U8) - 5 + 9 * step)

    def x(self, shape=None, *, positive=False):
        shape, scale = self.shape if shape is None else shape, self.scale()
        if self.dtype is BOOL:
            value = self.rng.random(shape) < 0.5
        elif scale:
            low, high = self.dtype.limits
            low = scale.zero_points[0] + high // 8 if positive else low
            value = self.rng.integers(low, high, shape)
        elif self.dtype.numpy.kind in "iu":
            low = 1 if positive or self.dtype.numpy.kind == "u" else -6
            value = self.rng.integers(low, 7, shape)
        else:
            value = self.rng.uniform(0.3 if positive else -3, 3, shape)
        return self.given(np.asarray(value, self.dtype.numpy), scale)

    def narrow(self, **options):
        """An operand that broadcasts along every other axis."""
        return self.x([1 if axis % 2 else n for axis, n in enumerate(self.shape)], **options)

    def flags(self, shape):
        return self.given(np.asarray(self.rng.random(shape) < 0.5))

    def ints(self, values):
        return np.array(values, self.index)

    def one(self, *inputs, **options):
        if "dtype" not in options:
            options = {"dtype": self.dtype, "quantization": self.scale()} | options
        return [self.add(self.op, *inputs, **options)]

    def many(self, count, *inputs, also=(), **options):
        scale = self.scale()
        outputs = [Tensor(f"y{n}", self.dtype, (), scale) for n in range(count)]
        outputs += [Tensor("indices", dtype, ()) for dtype in also]
        return self.add_all(self.op, inputs, outputs, **options)

    @property
    def index_type(self):
        return DType(np.dtype(self.index).name)

    def prescribed(self, scale, zero_point, int16_scale):
        """The output scale that TFLite prescribes, unless another is wanted."""
        if not self.has_scale or self.rescaled:
            return self.scale()
        if self.dtype is I16:
            return Quantization.of(int16_scale)
        return Quantization.of(scale, zero_point + 128 * (self.dtype is U8))


def _squashing(*scales, **options):
    return lambda m: m.one(m.x(), quantization=m.prescribed(*scales), **options)


_WINDOW = {"filter_height": 2, "filter_width": 2, "stride_h": 1, "stride_w": 1}
_COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
_ARITHMETIC = "ADD SUB MUL SQUARED_DIFFERENCE MAXIMUM MINIMUM PRELU LOGICAL_AND LOGICAL_OR"
_DIVISIONS = "DIV FLOOR_DIV FLOOR_MOD"
#: By operators, then after a colon any name of the form.
_FORMS = {
    "ABS NEG SQUARE SIGN EXP SIN COS FLOOR CEIL ROUND RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 ELU GELU "
    "HARD_SWISH LOGICAL_NOT ZEROS_LIKE": lambda m: m.one(m.x()),
    "SQRT RSQRT LOG": lambda m: m.one(m.x(positive=True)),
    "LEAKY_RELU": lambda m: m.one(m.x(), alpha=0.2),
    "LOGISTIC": _squashing(1 / 256, -128, 2**-15),
    "SOFTMAX": _squashing(1 / 256, -128, 2**-15, beta=1.0),
    "LOG_SOFTMAX": _squashing(1 / 16, 127, 2**-11),
    "TANH L2_NORMALIZATION": _squashing(1 / 128, 0, 2**-15),
    "LOCAL_RESPONSE_NORMALIZATION": lambda m: m.one(m.x(), radius=1, bias=1.0, alpha=0.3, beta=0.5),
    f"{_ARITHMETIC} ATAN2 ADD_N": lambda m: m.one(m.x(), m.x()),
    f"{_ARITHMETIC} ATAN2:broadcast": lambda m: m.one(m.x(), m.narrow()),
    "ADD SUB MUL DIV:relu": lambda m: m.one(m.x(), m.x(positive=True), fused_activation_function=1),
    "ADD SUB MUL DIV:tanh": lambda m: m.one(m.x(), m.x(positive=True), fused_activation_function=4),
    _DIVISIONS: lambda m: m.one(m.x(), m.x(positive=True)),
    f"{_DIVISIONS}:broadcast": lambda m: m.one(m.x(), m.narrow(positive=True)),
    "POW": lambda m: m.one(m.x(positive=True), m.x(positive=True)),
    "POW:broadcast": lambda m: m.one(m.x(positive=True), m.narrow(positive=True)),
    _COMPARISONS: lambda m: m.one(m.x(), m.x(), dtype=BOOL),
    f"{_COMPARISONS}:broadcast": lambda m: m.one(m.x(), m.narrow(), dtype=BOOL),
    "SELECT SELECT_V2": lambda m: m.one(m.flags(m.shape), m.x(), m.x()),
    "SELECT_V2:broadcast": lambda m: m.one(m.flags(m.shape[-1:]), m.x(), m.narrow()),
    "DEQUANTIZE REAL IMAG COMPLEX_ABS": lambda m: m.one(m.x(), dtype=F32),
    **{
        f"QUANTIZE:to-{to}": lambda m, to=to: m.one(
            m.x(), dtype=to, quantization=Quantization.of(0.043)
        )
        for to in (I8, U8, I16, I32)
    },
    "CAST:to-float": lambda m: m.one(m.x(), dtype=F32),
    "CAST:from-float": lambda m: m.one(m.given(np.float32([0, 1.5, 7]))),
    "SUM MEAN REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL": lambda m: m.one(
        m.x(), m.ints([m.rank - 2])
    ),
    "CUMSUM": lambda m: m.one(m.x(), m.ints(m.rank - 1)),
    "ARG_MAX ARG_MIN": lambda m: m.one(
        m.x(), m.ints(m.rank - 1), dtype=m.index_type, output_type=4 if m.index is np.int64 else 2
    ),
    "TOPK_V2": lambda m: m.many(1, m.x(), m.ints(2), also=[m.index_type]),
    "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D": lambda m: m.one(m.x(), **_WINDOW),
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": lambda m: m.one(m.x(), m.ints([8, 4])),
    "BATCH_MATMUL": lambda m: m.one(m.x(), m.x(), adjoint_rhs=True),
    "RESHAPE": lambda m: m.one(m.x(), m.ints([-1, 1])),
    "SQUEEZE": lambda m: m.one(m.narrow()),
    "EXPAND_DIMS": lambda m: m.one(m.x(), m.ints(0)),
    "TRANSPOSE": lambda m: m.one(m.x(), m.ints(range(m.rank)[::-1])),
    "PAD MIRROR_PAD": lambda m: m.one(m.x(), m.ints([[1, 0]] * m.rank).reshape(-1, 2)),
    "PADV2": lambda m: m.one(m.x(), m.ints([[1, 0]] * m.rank).reshape(-1, 2), m.x([])),
    "SPACE_TO_DEPTH DEPTH_TO_SPACE": lambda m: m.one(m.x(), block_size=2),
    "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": lambda m: m.one(
        m.x(), m.ints([2] + [1] * (m.rank - 3)), m.ints([[0, 2]] + [[0, 0]] * (m.rank - 3))
    ),
    "SHAPE": lambda m: m.one(m.x(), dtype=m.index_type, out_type=4 if m.index is np.int64 else 2),
    "RANK": lambda m: m.one(m.x(), dtype=m.index_type),
    "FILL": lambda m: m.one(m.ints(m.shape), m.x([])),
    "RANGE": lambda m: m.one(*(np.array(n, m.dtype.numpy) for n in (1, 9, 2))),
    "BROADCAST_ARGS": lambda m: m.one(*(np.array(n, m.dtype.numpy) for n in ([1, 3], [2, 1]))),
    "ONE_HOT": lambda m: m.one(m.given(m.ints([0, 2])), m.ints(3), m.x([]), m.x([]), axis=-1),
    "GATHER": lambda m: m.one(m.x(), m.given(m.ints([1, 0, 1]))),
    "GATHER_ND": lambda m: m.one(m.x(), m.given(m.ints([[1], [0]]))),
    "EMBEDDING_LOOKUP": lambda m: m.one(m.given(m.ints([1, 0, 1])), m.x()),
    "EMBEDDING_LOOKUP:to-float": lambda m: m.one(m.given(m.ints([1, 0, 1])), m.x(), dtype=F32),
    "CONCATENATION": lambda m: m.one(m.x(), m.x(), axis=0),
    "CONCATENATION:relu": lambda m: m.one(m.x(), m.x(), axis=0, fused_activation_function=1),
    "PACK": lambda m: m.one(m.x(), m.x(), axis=0, values_count=2),
    "UNPACK": lambda m: m.many(4, m.x(), axis=m.rank - 1, num=4),
    "SPLIT": lambda m: m.many(2, m.ints(m.rank - 1), m.x(), num_splits=2),
    "SPLIT_V": lambda m: m.many(2, m.x(), m.ints([1, 3]), m.ints(m.rank - 1), num_splits=2),
    "SLICE": lambda m: m.one(m.x(), m.ints([1] * m.rank), m.ints([-1] * m.rank)),
    "STRIDED_SLICE": lambda m: m.one(m.x(), *map(m.ints, ([1] * m.rank, m.shape, [2] * m.rank))),
    "DYNAMIC_UPDATE_SLICE": lambda m: m.one(m.x(), m.narrow(), m.ints([1] * m.rank)),
    "TILE": lambda m: m.one(m.narrow(), m.ints([2] * m.rank)),
    "BROADCAST_TO": lambda m: m.one(m.narrow(), m.ints(m.shape)),
    "REVERSE_V2": lambda m: m.one(m.x(), m.ints([0])),
    "REVERSE_V2:apart": lambda m: m.one(m.x(), m.ints([0, 2])),
    "REVERSE_SEQUENCE": lambda m: m.one(
        m.x(), m.ints([2, 1, 0, 2]), seq_dim=m.rank - 2, batch_dim=m.rank - 1
    ),
    "MATRIX_DIAG": lambda m: m.one(m.x()),
    "MATRIX_SET_DIAG": lambda m: m.one(m.x(), m.x(m.shape[:-1])),
    "SCATTER_ND": lambda m: m.one(m.ints([[3], [1]]), m.x([2, *m.shape]), m.ints([4, *m.shape])),
    "SEGMENT_SUM": lambda m: m.one(m.x([3, *m.shape[1:]]), m.ints([0, 0, 1])),
    "SPARSE_TO_DENSE": lambda m: m.one(
        m.ints([[0] * m.rank, [1] * m.rank]), m.ints(m.shape), m.x([2]), m.x([])
    ),
    "WHERE": lambda m: m.one(m.x(), dtype=I32 if m.index is np.int16 else I64),
    "UNIQUE": lambda m: m.many(
        1, m.x([9]), also=[m.index_type], idx_out_type=4 if m.index is np.int64 else 2
    ),
}
_FILTERS = {
    "CONV_2D": (8, 3, 3, 4),
    "CONV_2D:grouped": (8, 3, 3, 2),
    "DEPTHWISE_CONV_2D": (1, 3, 3, 8),
    "TRANSPOSE_CONV": (8, 3, 3, 4),
    "FULLY_CONNECTED": (8, 4),
}


def _packed(weights):
    """The high four bits of int8 weights."""
    nibbles = (weights.value.reshape(-1) >> 4).astype(np.uint8) & 15
    data = nibbles[::2] | nibbles[1::2] << 4
    return replace(weights, dtype=DType.INT4, data=data)


def _layer(form, dtype, weights, per_channel, bias):
    op, sketch = form.partition(":")[0], Sketch(1, dtype)
    before = {"before": [np.int32([1, 5, 5, 8])]} if op == "TRANSPOSE_CONV" else {}
    output = sketch.weighted(
        op,
        sketch.operand([1, 5, 5, 4]),
        _FILTERS[form],
        per_channel=per_channel,
        bias=bias is not None,
        bias_type=bias or I32,
        weights_type=I8 if weights is DType.INT4 else weights,
        **before,
        **({"depth_multiplier": 2} if op == "DEPTHWISE_CONV_2D" else {}),
    )
    case = sketch.case(output)
    if weights is DType.INT4:
        stored = case.model.main.nodes[0].inputs[1]
        return case._replace(model=case.model.rewired({stored: _packed(stored)}))
    return case


def _attempts():
    for forms, make in _FORMS.items():
        ops, _, form = forms.partition(":")
        for op, kind, variation in product(ops.split(), KINDS, VARIATIONS):

            def build(op=op, kind=kind, variation=variation, make=make):
                maker = Maker(op, kind, **VARIATIONS[variation])
                return maker.case(*make(maker))

            if variation != "rescaled" or kind.startswith("q"):
                yield (op, form, kind, variation), build
    weight_types = F32, DType.FLOAT16, I8, U8, I16, DType.INT4
    for layer in product(
        _FILTERS,
        (F32, I8, U8, I16),
        weight_types,
        (False, True),
        (None, F32, DType.FLOAT16, I32, I64),
    ):
        form, dtype, weights, per_channel, bias = layer
        if (dtype is F32 or weights not in weight_types[:2]) and (
            bias is None or (dtype is F32) == (bias in weight_types[:2])
        ):
            variation = f"{'per-channel' if per_channel else 'per-tensor'}-{bias or 'no'}-bias"
            yield (
                (form, f"{weights}-weights", str(dtype), variation),
                lambda layer=layer: _layer(*layer),
            )


def operator_grid(keep=lambda number: True):
    """Each name with its case and the reference's outputs, less what Roundel itself refuses."""
    seen = set()
    for number, (name, build) in enumerate(_attempts()):
        if not keep(number):
            continue
        try:
            case = build()
            (node,) = case.model.main.nodes
            tensors = *node.operands, *node.outputs
            key = name[:3], *((t.dtype, t.shape, t.is_quantized and t.scale) for t in tensors)
            if name[1].endswith("weights") or key not in seen:
                seen.add(key)
                yield name, case, interpret(case.model, case.inputs)
        except RoundelError:
            continue
