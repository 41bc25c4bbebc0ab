"""Recurrent operators, rotary positions and attention."""

from functools import partial

import numpy as np
from hypothesis import strategies as st

from roundel.ir import DType, Quantization, Tensor
from roundel.ops.core.fused_activation import Activation
from roundel.ops.nn.attention import RopeMode
from tests.support.cases.common import broadcast_from, family, mostly_true, seeds
from tests.support.sketch import F32, I8, Sketch

I16, I32 = DType.INT16, DType.INT32
#: Stands for a type: float activations with int8 weights.
HYBRID = "hybrid"
LSTM_EXTRAS = ("coupled", "peepholes", "projection", "norms")
widths = st.sampled_from([1, 3, 8, 17, 20])
squashers = st.sampled_from([Activation.TANH, Activation.TANH, Activation.RELU6, Activation.NONE])


class Layers(Sketch):
    """Scales are such that gates are neither all shut nor all open."""

    def __init__(self, seed=0, kind=F32, *, constant=True):
        super().__init__(seed, F32 if kind == HYBRID else kind)
        self.kind, self.constant = kind, constant

    def parameter(self, value, scale=None):
        quantization = scale and Quantization.of(scale)
        if self.constant:
            return Tensor.constant("parameter", value, quantization)
        return self.given(value, quantization)

    def weights(self, *shape, dtype=I8):
        size = 1 / np.sqrt(shape[-1] if len(shape) > 1 else 2)
        if self.kind is F32:
            return self.parameter(self.random(F32, shape) * np.float32(size))
        dtype = I8 if self.kind == HYBRID else dtype
        values = np.maximum(self.random(dtype, shape), -dtype.limits[1])
        return self.parameter(values, self.scale_near(2 * size / dtype.limits[1]))

    def bias(self, units, scale=1.0, size=1.0):
        values = self.random(F32, [units]) * np.float32(size)
        if self.dtype is F32:
            return self.parameter(values)
        dtype = np.int64 if self.dtype is I16 else np.int32
        return self.parameter((values / scale).astype(dtype), scale)

    def bias_for(self, x, weights, units):
        return self.bias(units, 1.0 if self.dtype is F32 else x.scale * weights.scale)

    def state(self, shape, dtype=None, quantization=None):
        return Tensor("state", dtype or self.dtype, tuple(shape), quantization, is_variable=True)

    def within_one(self):
        if self.dtype is not I8:
            return self.quantization(1 / 100)
        return Quantization.of(self.scale_near(1 / 110), self.rng.integers(-20, 20))

    def sequence(self, shape):
        return self.operand(shape, scale=0.02)

    def gates(self, make, extras):
        return [None if "coupled" in extras else make(), make(), make(), make()]

    def lstm_parts(self, x, batch, units, extras, width=None):
        """The inputs from the first weights to the projection's bias, and the two states."""
        width = width or (max(units // 2, 1) if "projection" in extras else units)
        inward = self.gates(lambda: self.weights(units, x.shape[-1]), extras)
        back = self.gates(lambda: self.weights(units, width), extras)
        peepholes = [None] * 3
        if "peepholes" in extras:
            peepholes = self.gates(lambda: self.weights(units, dtype=I16), extras)[:3]
        biases = [weights and self.bias_for(x, weights, units) for weights in inward]
        hidden = self.state([batch, width], quantization=self.within_one())
        projection = [None, None]
        if "projection" in extras:
            weights = self.weights(width, units)
            projection = [weights, self.bias(width, 1e-3, 0.2) if self.rng.integers(3) else None]
        scale = Quantization.of(2.0 ** self.rng.integers(-15, -8))
        cell = self.state([batch, units], *(() if self.dtype is F32 else (I16, scale)))
        return [*inward, *back, *peepholes, *biases, *projection], [hidden, cell]

    def lstm(self, shape, units, extras=(), width=None, **options):
        """An input of rank 2 makes it the operator of one step."""
        x = self.sequence(shape)
        own, states = self.lstm_parts(x, shape[options.get("time_major", 0)], units, extras, width)
        norms = [None] * 4
        if "norms" in extras:
            make = self.bias if self.dtype is F32 else partial(self.weights, dtype=I16)
            norms = self.gates(lambda: make(units), extras)
        elif extras and self.rng.integers(2):
            norms = []
        intermediates = []
        if self.dtype is I8:
            scales = [Quantization.of(self.scale_near(2.0**-11)) for _ in range(4)]
            last = self.within_one() if "projection" in extras else states[0].quantization
            intermediates = [Tensor("gate", I16, (0,), scale) for scale in scales]
            intermediates.append(Tensor("unprojected", I8, (0,), last))
        output = Tensor("lstm", self.dtype, (), states[0].quantization)
        name = "LSTM" if len(shape) == 2 else "UNIDIRECTIONAL_SEQUENCE_LSTM"
        options = {"fused_activation_function": Activation.TANH} | options
        return self.add_all(name, [x, *own, *states, *norms], [output], intermediates, **options)

    def _both_ways(self, name, inputs, options):
        outputs = [Tensor(way, F32, ()) for way in ("forward", "backward")]
        return self.add_all(name, inputs, outputs[: 2 - options["merge_outputs"]], **options)

    def bidirectional_lstm(self, shape, units, extras=(), aux=None, **options):
        """`aux` is None, "weighted" or "backward"."""
        x, batch = self.sequence(shape), shape[options["time_major"]]
        parts = [self.lstm_parts(x, batch, units, extras) for _ in range(2)]
        aux_weights = [None] * 8
        if aux == "weighted":
            aux_weights = [
                weights
                for _ in parts
                for weights in self.gates(lambda: self.weights(units, shape[-1]), extras)
            ]
        inputs = [x, *parts[0][0], *parts[1][0], *parts[0][1], *parts[1][1]]
        inputs += [aux and self.sequence(shape), *aux_weights]
        return self._both_ways("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, options)

    def _rnn_parts(self, shape, units, options):
        weights = self.weights(units, shape[-1]), self.weights(units, units)
        return [
            *weights,
            self.bias(units),
            self.state([shape[options.get("time_major", 0)], units]),
        ]

    def rnn(self, shape, units, **options):
        name = "RNN" if len(shape) == 2 else "UNIDIRECTIONAL_SEQUENCE_RNN"
        return [
            self.add(name, self.sequence(shape), *self._rnn_parts(shape, units, options), **options)
        ]

    def bidirectional_rnn(self, shape, units, aux=None, **options):
        inputs = [self.sequence(shape)]
        inputs += self._rnn_parts(shape, units, options) + self._rnn_parts(shape, units, options)
        inputs.append(aux and self.sequence(shape))
        inputs += [self.weights(units, shape[-1]) if aux == "weighted" else None for _ in range(2)]
        return self._both_ways("BIDIRECTIONAL_SEQUENCE_RNN", inputs, options)

    def gru(self, shape, units, *, biased=True, lasting=False, **options):
        inputs = [self.sequence(shape)]
        for depth in (shape[-1], units):
            inputs += [self.weights(3 * units, depth), self.bias(3 * units) if biased else None]
        start = (shape[1], units)
        inputs.append(self.state(start) if lasting else self.parameter(self.random(F32, start)))
        return [self.add("GRU", *inputs, **options)]

    def svdf(self, shape, units, steps, *, rank=1, kept=I16, biased=True, **options):
        x, filters = self.sequence(shape), units * rank
        over_time = self.weights(filters, steps, dtype=kept)
        if self.dtype is F32:
            memory, output = self.state([shape[0], filters * steps]), None
        else:
            memory = self.state([shape[0], filters * steps], kept, self.quantization(0.1, kept))
            output = self.quantization(0.05)
        bias = self.bias_for(memory, over_time, units) if biased else None
        inputs = x, self.weights(filters, shape[1]), over_time, bias, memory
        return [self.add("SVDF", *inputs, quantization=output, rank=rank, **options)]

    def rope(self, shape, table_shape, mode):
        x = self.sequence(shape)
        tables = [self.operand(table_shape, constant=self.constant, scale=0.008) for _ in range(2)]
        return [self.add("ROPE", x, *tables, quantization=self.quantization(0.03), mode=mode)]

    def attention(self, heads, width, room, position, caches="variable", group=1):
        """The caches are each a "variable", a "constant" or an "input"."""
        size, shape = group * heads * width, (1, room, heads, width)
        inputs = [
            self.sequence([1, 1, size]),
            *(self.weights(size // n, size) for n in (1, group, group, 1)),
        ]
        inputs += [self.operand([1, 1, width]) for _ in range(2)]
        inputs.append(
            self.given(np.where(np.arange(room) > position, -np.inf, 0).astype(np.float32))
        )
        for _ in range(2):
            given = caches != "variable" and self.operand(shape, constant=caches == "constant")
            inputs.append(given or self.state(shape))
        return [self.add("ATTENTION", *inputs, self.given(np.array([position], np.int64)))]


@st.composite
def layer_sketches(draw, kind):
    return Layers(draw(seeds), kind, constant=draw(mostly_true))


@st.composite
def sequence_shapes(draw):
    return [draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(widths)]


@family(F32, I8, I16, HYBRID, mixed=True)
def lstms(draw, kind):
    sketch, shape = draw(layer_sketches(kind)), draw(sequence_shapes())
    extras = [] if kind is I16 else draw(st.lists(st.sampled_from(LSTM_EXTRAS), max_size=3))
    options = {
        "cell_clip": draw(st.sampled_from([0.0, 0.7, 10.0])),
        "proj_clip": draw(st.sampled_from([0.0, 0.5])),
        "fused_activation_function": draw(squashers),
        "asymmetric_quantize_inputs": draw(st.booleans()),
    }
    if kind is I16 or draw(mostly_true):
        options["time_major"] = draw(st.booleans())
    else:
        shape = shape[1:]
    return sketch.case(*sketch.lstm(shape, draw(widths), extras, **options))


@family(F32, HYBRID, mixed=True)
def other_recurrences(draw, kind):
    sketch, shape, units = draw(layer_sketches(kind)), draw(sequence_shapes()), draw(widths)
    form = draw(st.sampled_from(["step", "sequence", "both ways", "both ways gated", "gru"]))
    if form == "gru":
        flags = {name: draw(st.booleans()) for name in ("biased", "lasting", "return_sequences")}
        return sketch.case(*sketch.gru(shape, units, **flags))
    options = {
        "fused_activation_function": draw(squashers),
        "asymmetric_quantize_inputs": draw(st.booleans()),
    }
    if form == "step":
        return sketch.case(*sketch.rnn(shape[1:], units, **options))
    options["time_major"] = draw(st.booleans())
    if form == "sequence":
        return sketch.case(*sketch.rnn(shape, units, **options))
    options["merge_outputs"] = draw(st.booleans())
    options["aux"] = draw(st.sampled_from([None, "weighted", "backward"]))
    if form == "both ways":
        return sketch.case(*sketch.bidirectional_rnn(shape, units, **options))
    extras = draw(st.lists(st.sampled_from(LSTM_EXTRAS[:3]), max_size=2))
    return sketch.case(*sketch.bidirectional_lstm(shape, units, extras, **options))


@family(F32, I8, I8, HYBRID, mixed=True)
def svdfs(draw, kind):
    sketch = draw(layer_sketches(kind))
    options = {
        "rank": draw(st.integers(1, 3)),
        "kept": draw(st.sampled_from([I8, I16])),
        "biased": draw(mostly_true),
        "fused_activation_function": draw(squashers),
        "asymmetric_quantize_inputs": draw(st.booleans()),
    }
    steps = draw(st.sampled_from([1, 2, 5, 8, 16, 17, 35]))
    return sketch.case(*sketch.svdf(draw(sequence_shapes())[1:], draw(widths), steps, **options))


@family(F32, F32, I8, DType.UINT8, I16, HYBRID, mixed=True)
def attention_and_rotation(draw, kind):
    sketch, width = draw(layer_sketches(kind)), 2 * draw(widths)
    if kind == HYBRID or (kind is F32 and draw(st.booleans())):
        room, caches = draw(st.integers(1, 70)), st.sampled_from(["variable", "constant", "input"])
        place = room, draw(st.integers(0, room - 1)), draw(caches), draw(st.integers(1, 3))
        return sketch.case(*sketch.attention(draw(st.integers(1, 3)), width, *place))
    leading = draw(st.lists(st.integers(1, 3), max_size=4))
    table = [*draw(broadcast_from(leading)), width]
    return sketch.case(*sketch.rope([*leading, width], table, draw(st.sampled_from(RopeMode))))
