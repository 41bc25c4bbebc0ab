"""Elementwise operators in every type. `elementwise` has the commonest, in more depth."""

import numpy as np
from hypothesis import strategies as st

from roundel import reference
from roundel.ir import DType, Quantization, Tensor
from roundel.ops import OPERATORS, make_node
from roundel.ops.core.checks import MOVABLE_TYPES, NUMBER_TYPES, QUANTIZED_TYPES
from roundel.ops.core.declaration import types_of
from roundel.ops.math.elementwise import Binary, dequantized
from roundel.ops.math.logic import Comparison, Pairwise
from roundel.ops.math.unary import UnaryFunction
from tests.support.cases.common import broadcast_from, family, mostly_true, shapes, sketches
from tests.support.sketch import F32, I8

STORED_TYPES = (*QUANTIZED_TYPES, DType.INT32)
_DIVISIONS = ("DIV", "FLOOR_DIV", "FLOOR_MOD")
#: The output scales that TFLite prescribes, and their zero points in uint8.
_PRESCRIBED = {"LOGISTIC": (1 / 256, 0), "TANH": (1 / 128, 128)}


def _names(*bases):
    return [kind for kind, declaration in OPERATORS.items() if issubclass(declaration, bases)]


FUNCTIONS = _names(UnaryFunction)
PAIRINGS = [*_names(Binary, Pairwise), "PRELU"]


def types_taken(name):
    dtypes = [dtype for signature in OPERATORS[name].signatures for dtype in types_of(signature, 0)]
    return [dtype for dtype in dtypes if dtype is not DType.STRING]


def takes_plain_integers(name):
    return getattr(OPERATORS[name], "takes_plain_integers", True)


def _options(sketch, name):
    declared = OPERATORS[name].declared_options if name.isupper() else {}
    choices = {
        "fused_activation_function": int(sketch.rng.choice([0, 0, 0, 1, 2, 3])),
        "alpha": float(np.float32(sketch.rng.choice([0.2, 0.01, 1.5, -0.3]))),
        "approximate": bool(sketch.rng.integers(2)),
    }
    return {option: choices[option] for option in declared}


def _real(sketch, tensor):
    values = dict(zip(sketch.graph().inputs, sketch.values, strict=True))
    return dequantized(values.get(tensor, tensor.value), tensor)


def apply(sketch, name, *operands, **options):
    """A quantized output gets a scale that suits most of what the operator gives."""
    code = name.removeprefix("CUSTOM ").strip("'")
    options = _options(sketch, name) | options
    dtype = operands[0].dtype
    if issubclass(OPERATORS[name], Comparison):
        return sketch.add(code, *operands, dtype=DType.BOOL)
    if not operands[0].is_quantized or OPERATORS[name].ignores_scales:
        return sketch.add(code, *operands, **options)
    if name in _PRESCRIBED and sketch.regime != "tiny":
        scale, zero_point = _PRESCRIBED[name]
        fixed = (2.0**-15, 0) if dtype is DType.INT16 else (scale, zero_point + dtype.limits[0])
        return sketch.add(code, *operands, quantization=Quantization.of(*fixed))
    floats = [Tensor.constant("", _real(sketch, tensor)) for tensor in operands]
    node = make_node(code, floats, Tensor("", F32, ()), **options)
    sizes = np.abs(reference.evaluate(node)[0])
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    typical = np.quantile(sizes, 0.8) if sizes.size else 1
    scale = np.clip(typical / 80, 1e-3, 1e3) * (300 if sketch.regime == "tiny" else 1)
    if dtype is DType.INT16:
        output = sketch.quantization(scale, dtype)
    else:
        output = Quantization.of(
            sketch.scale_near(scale), dtype.limits[0] + sketch.rng.integers(90, 166)
        )
    return sketch.add(code, *operands, quantization=output, **options)


def operand(sketch, name, shape, dtype, *, plain=False, second=False, constant=False):
    """Values in the operator's domain, with many ties between operands."""
    value = sketch.random(dtype, shape)
    quantization = None if plain else sketch.quantization(0.02 if name == "POW" else 0.05, dtype)
    if dtype is F32:
        value = np.where(sketch.rng.random(shape) < 0.3, np.round(value * 4) / 2, value * 3)
    elif quantization is None and dtype is not DType.BOOL:
        value = value >> sketch.rng.integers(0, 8 * value.itemsize, shape).astype(value.dtype)
        if second and name in _DIVISIONS:
            value = np.where(value == 0, 7, value)
        elif second and name == "POW":
            value = np.maximum(value, 0)
    value = np.asarray(value, dtype.numpy)
    if constant:
        return Tensor.constant("constant", value, quantization)
    return sketch.given(value, quantization)


def pairing(sketch, name, dtype, first, second, *, plain=False, constant=False):
    a = operand(sketch, name, first, dtype, plain=plain)
    b = operand(sketch, name, second, dtype, plain=plain, second=True, constant=constant)
    return apply(sketch, name, a, b)


def by_channel(sketch, dtype, shape, axis, scale=0.05):
    """A quantization with a scale and a zero point for each entry of the axis."""
    each = [sketch.quantization(scale, dtype) for _ in range(shape[axis])]
    if dtype is DType.INT32:
        each = [sketch.quantization(scale / 256, DType.INT16) for _ in each]
    scales, zero_points = zip(*((q.scales[0], q.zero_points[0]) for q in each), strict=True)
    return Quantization.of(scales, zero_points, axis)


def conversion(sketch, source, wanted, shape, axis=None):
    """QUANTIZE or DEQUANTIZE. With an axis, its one or two integer ends go by channel."""

    def quantization(dtype):
        if dtype not in STORED_TYPES:
            return None
        return by_channel(sketch, dtype, *(([1], 0) if axis is None else (shape, axis)))

    x = sketch.given(sketch.random(source, shape), quantization(source))
    name = "DEQUANTIZE" if wanted is F32 else "QUANTIZE"
    return sketch.add(name, x, dtype=wanted, quantization=quantization(wanted))


def spread(sketch, dtype, shape):
    """Numbers of every size, and for floats also the ones that are none."""
    value = sketch.random(dtype, shape)
    if value.dtype.kind in "iu":
        bits = sketch.rng.integers(0, 8 * value.itemsize, shape)
        return np.asarray(value >> bits.astype(value.dtype))
    if value.dtype.kind == "b":
        return value
    factors = [0, np.nan, np.inf, *2.0 ** np.arange(-27, 70, 3)]
    with np.errstate(all="ignore"):
        return np.asarray(value * sketch.rng.choice(factors, shape), dtype.numpy)


def _with_type(draw, names, dtype):
    name = draw(st.sampled_from([name for name in names if dtype in types_taken(name)]))
    return name, takes_plain_integers(name) and draw(st.sampled_from([False, False, False, True]))


@family(*NUMBER_TYPES, mixed=True)
def functions(draw, dtype):
    sketch, (name, plain) = draw(sketches(dtype)), _with_type(draw, FUNCTIONS, dtype)
    x = operand(sketch, name, draw(shapes()), dtype, plain=plain)
    return sketch.case(apply(sketch, name, x))


@family(*NUMBER_TYPES, DType.BOOL, mixed=True)
def pairings(draw, dtype):
    sketch, (name, plain) = draw(sketches(dtype)), _with_type(draw, PAIRINGS, dtype)
    shape = draw(shapes())
    first, second = draw(broadcast_from(shape)), draw(broadcast_from(shape))
    constant = draw(st.booleans())
    return sketch.case(pairing(sketch, name, dtype, first, second, plain=plain, constant=constant))


@family(F32, I8, DType.INT16, DType.INT64, mixed=True)
def many_operands(draw, dtype):
    """ADD_N, and the two SELECTs."""
    sketch, shape = draw(sketches(dtype)), draw(shapes(most_rank=3))
    name = draw(st.sampled_from(["ADD_N", "SELECT", "SELECT_V2"]))
    if name == "ADD_N":
        addends = [sketch.operand(shape) for _ in range(draw(st.sampled_from([1, 3, 10])))]
        return sketch.case(apply(sketch, name, *addends))
    if name == "SELECT":
        condition, *arms = draw(st.sampled_from([shape, shape[:1], []])), shape, shape
    else:
        condition, *arms = (draw(broadcast_from(shape)) for _ in range(3))
    operands = sketch.operand(condition, DType.BOOL), *map(sketch.operand, arms)
    return sketch.case(sketch.add(name, *operands, dtype=dtype, quantization=sketch.quantization()))


@family(*MOVABLE_TYPES, mixed=True)
def changes_of_type(draw, dtype):
    sketch, shape = draw(sketches(dtype)), draw(shapes())
    if dtype in (F32, *STORED_TYPES) and draw(st.booleans()):
        wanted = draw(st.sampled_from([*STORED_TYPES, F32][: 4 if dtype is F32 else 5]))
        axis = draw(st.sampled_from([None, *range(len(shape))]))
        return sketch.case(conversion(sketch, dtype, wanted, shape, axis))
    x = sketch.given(spread(sketch, dtype, shape))
    return sketch.case(sketch.add("CAST", x, dtype=draw(st.sampled_from(MOVABLE_TYPES))))


@family(F32, I8, mixed=True)
def fused_chains(draw, dtype):
    """Tables and smooth functions in the epilogue of a convolution, which may write a border."""
    sketch = draw(sketches(dtype))
    channels = draw(st.sampled_from([1, 5, 20]))
    x = sketch.weighted("CONV_2D", sketch.operand([1, 2, 3, 4]), [channels, 1, 2, 4])
    smooth = st.sampled_from(["HARD_SWISH", "LOGISTIC", "TANH", "ELU", "GELU", "NEG", "SIN"])
    for name in draw(st.lists(smooth, min_size=1, max_size=2)):
        x = sketch.add(name, x, quantization=sketch.quantization(0.02))
    x = sketch.add("PRELU", x, sketch.operand([channels], constant=True, scale=0.004))
    if not draw(mostly_true):
        x = sketch.weighted("DEPTHWISE_CONV_2D", x, [1, 1, 2, channels])
    return sketch.case(x)
