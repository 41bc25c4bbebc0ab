"""Builds small random models, with scales fitted so that the outputs are not all saturated."""

from typing import NamedTuple

import numpy as np

from roundel.ir import DType, Model, Quantization, Tensor
from roundel.ir.dims import shape_hint
from roundel.ops.core.builder import GraphBuilder

F32, I8 = DType.FLOAT32, DType.INT8
#: How scales are chosen. `ties` makes every factor a power of two, so that halves are common.
#: `tiny` and `huge` push factors to the ends of their range, the latter into left shifts.
REGIMES = ("typical", "ties", "tiny", "huge")


class Case(NamedTuple):
    model: Model
    inputs: list

    def __repr__(self):
        lines = [
            f"{node.op}({', '.join(map(str, node.inputs))}) -> {', '.join(map(str, node.outputs))} "
            f"{node.options.fields if node.options else ''}"
            for node in self.model.main.nodes
        ]
        return "\n".join(lines)


class Sketch(GraphBuilder):
    def __init__(self, seed=0, dtype=I8, regime="typical"):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.dtype = dtype
        self.regime = regime
        self.values = []

    def case(self, *outputs):
        return Case(self.model(*outputs), self.values)

    def random(self, dtype, shape):
        shape = shape_hint(tuple(shape))
        if dtype in (F32, DType.FLOAT16):
            return np.asarray(self.rng.normal(size=shape), dtype.numpy)
        if dtype is DType.COMPLEX64:
            return np.asarray(self.random(F32, shape) + 1j * self.random(F32, shape), np.complex64)
        if dtype is DType.BOOL:
            return np.asarray(self.rng.random(shape) < 0.2)
        return np.asarray(self.rng.integers(*dtype.limits, shape, dtype.numpy, endpoint=True))

    def scale_near(self, scale):
        scale = np.clip(scale, 1e-12, 1e12)
        if self.regime == "ties":
            return 2.0 ** np.round(np.log2(scale))
        return scale * self.rng.uniform(0.7, 1.4, np.shape(scale))

    def quantization(self, scale=0.05, dtype=None):
        dtype = dtype or self.dtype
        if dtype is DType.INT16:
            return Quantization.of(self.scale_near(scale / 256))
        if dtype not in (I8, DType.UINT8):
            return None
        low, high = dtype.limits
        zero_point = self.rng.choice(
            [low, high, low + 128, *self.rng.integers(low + 60, high - 60, 5)]
        )
        return Quantization.of(self.scale_near(scale), zero_point)

    def output_quantization(self, step, spread):
        """For results that are sums of `step`, and typically `spread` of them."""
        stretch = {
            "tiny": 2.0 ** self.rng.integers(2, 24),
            "huge": 1 / spread * self.rng.uniform(0.5, 40),
        }
        return self.quantization(step * spread / 40 * stretch.get(self.regime, 1))

    def given(self, value, quantization=None, shape=None):
        self.values.append(value)
        return self.input(DType(value.dtype.name), shape or value.shape, quantization)

    def operand(self, shape, dtype=None, *, constant=False, scale=0.05):
        dtype = dtype or self.dtype
        value, quantization = self.random(dtype, shape), self.quantization(scale, dtype)
        if constant:
            return Tensor.constant("constant", value, quantization)
        return self.given(value, quantization, shape)

    def weighted(self, op, x, shape, *, per_channel=True, bias=True, constant=True, **options):
        """A convolution or FULLY_CONNECTED with random weights of the given shape.

        `weights_type` and `bias_type` may name other types than the input's usual ones.
        `before` holds any inputs that come first, and puts the weights before x.
        """
        axis = 3 if op == "DEPTHWISE_CONV_2D" else 0
        channels = shape[axis]
        taps = int(np.prod(shape)) // channels
        make = (lambda value, q: Tensor.constant("weights", value, q)) if constant else self.given
        kind = options.pop("weights_type", I8 if self.dtype is DType.INT16 else self.dtype)
        bias_type = options.pop("bias_type", F32 if self.dtype is F32 else DType.INT32).numpy
        before = options.pop("before", None)
        if kind in (F32, DType.FLOAT16):
            weights = make((self.random(F32, shape) / np.sqrt(taps)).astype(kind.numpy), None)
        else:
            largest = 2 if self.regime == "huge" else 32767 if kind is DType.INT16 else 127
            count = channels if per_channel else 1
            scales = self.scale_near(0.01 * 2.0 ** self.rng.uniform(-2, 1, count))
            middle = 128 * (kind is DType.UINT8)
            values = self.rng.integers(-largest - 1, largest, shape, endpoint=True) + middle
            zero_points = middle and middle + self.rng.choice([0, 0, -1, 9], count)
            quantization = Quantization.of(scales, zero_points, axis)
            weights = make(values.astype(kind.numpy), quantization)
        if self.dtype is F32:
            biases = make(self.random(F32, [channels]).astype(bias_type), None) if bias else None
        else:
            spread = np.sqrt(taps) * largest * 50
            options["quantization"] = output = self.output_quantization(x.scale * 0.01, spread)
            if self.dtype is DType.INT16:
                options["quantization"] = output = Quantization.of(output.scales * 256)
            reach = min(40 * output.scales[0] / (x.scale * 0.01), 2**30) + 1
            offsets = self.rng.uniform(-reach, reach, channels).astype(bias_type)
            biases = make(offsets, Quantization.of(scales * x.scale)) if bias else None
        operands = [x, weights] if before is None else [*before, weights, x]
        return self.add(op, *operands, biases, dtype=self.dtype, **options)

    def binary(self, op, a, b, **options):
        if self.dtype is F32:
            return self.add(op, a, b, **options)
        if op == "MUL":
            output = self.output_quantization(a.scale * b.scale, 4000)
        else:
            output = self.output_quantization(max(a.scale, b.scale), 60)
        return self.add(op, a, b, quantization=output, **options)
