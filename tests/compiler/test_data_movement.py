"""Concatenations, slices, shuffles and pads cost no pass of their own where they need not."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.compiler.pipeline import compile_declared
from roundel.ir import Quantization, Symbol, Tensor
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from roundel.ops.core.shapes import Padding
from roundel.ops.core.value import int32s
from roundel.runtime.session import Session
from tests.support.engines import assert_agree, assert_native_agrees, interpret, next_target
from tests.support.sketch import F32, I8, Sketch

WIDE = TARGETS["avx512-vnni"]


def steps_of(model, target=WIDE):
    return [
        "+".join(step.operators) for step in compile_declared(link(model), target).manifest.steps
    ]


class Network(Sketch):
    """Its activations all have one scale, as those around a concatenation do."""

    def __init__(self, seed=0, dtype=F32):
        super().__init__(seed, dtype)
        self.shared = None if dtype is F32 else Quantization.of(0.05, -7)

    def image(self, *shape):
        return self.given(self.random(self.dtype, shape), self.shared, shape)

    def weights(self, *shape):
        values = self.rng.normal(size=shape) / np.sqrt(np.prod(shape) / max(shape))
        if self.dtype is F32:
            return np.float32(values / 2)
        stored = np.int8((values * 100).clip(-127, 127))
        return Tensor.constant("weights", stored, Quantization.of(1 / 256))

    def conv(self, x, channels, side=1, op="CONV_2D"):
        shape = [channels, side, side, x.shape[3]] if op == "CONV_2D" else [1, side, side, channels]
        return self.add(op, x, self.weights(*shape), None, padding=Padding.SAME)

    def part(self, x, start, length, axis=3):
        begin = [start if n == axis else 0 for n in range(x.rank)]
        size = [length if n == axis else -1 for n in range(x.rank)]
        return self.add("SLICE", x, int32s(begin), int32s(size))

    def join(self, *parts, axis=3):
        return self.add("CONCATENATION", *parts, axis=axis)

    def transposed(self, x, *order):
        return self.add("TRANSPOSE", x, int32s(order))

    def reshaped(self, x, *shape):
        return self.add("RESHAPE", x, int32s(shape))


@pytest.mark.parametrize("dtype", [F32, I8])
@pytest.mark.parametrize("width", [9, Symbol("width", 9).dim], ids=["static", "dynamic"])
def test_a_split_block_is_only_its_convolutions(dtype, width):
    s = Network(dtype=dtype)
    both = s.conv(s.image(1, 5, width, 4), 36)
    kept, changed = s.part(both, 0, 19), s.part(both, 19, 17)
    case = s.case(s.conv(s.join(kept, changed, s.conv(changed, 18, 3)), 5))
    assert [step for step in steps_of(case.model) if step != "guards"] == ["CONV_2D"] * 3
    assert_native_agrees(*case, ["host"])


def test_densely_connected_layers_share_one_buffer():
    s = Network()
    features = [s.conv(s.image(2, 4, 3, 4), 16)]
    for _ in range(3):
        features.append(s.conv(s.add("ABS", s.join(*features)), 16))
    case = s.case(s.join(*features))
    assert "CONCATENATION" not in steps_of(case.model)
    assert_native_agrees(*case, ["host"])


def test_narrow_inputs_and_firmware_are_still_copied():
    for channels, target in ((2, WIDE), (16, WIDE.with_options(minimize_ram=True))):
        s = Network()
        x = s.image(1, 4, 4, 3)
        model = s.model(s.join(s.conv(x, channels), s.conv(x, channels)))
        assert "CONCATENATION" in steps_of(model, target)


def tangle(seed):
    """Returns a random network of convolutions, pools, slices and concatenations."""
    s = Network(seed, [F32, I8][seed % 2])
    rng, width = s.rng, Symbol("width", 6).dim if seed % 3 == 0 else 6
    tensors = [s.image(int(rng.integers(1, 3)), 6, width, 32)]

    def pick():
        return tensors[max(rng.integers(len(tensors), size=2))]

    def step(x):
        channels, length = x.shape[3], int(rng.choice([3, 16, 17, 32]))
        match rng.integers(11):
            case 0 | 1:
                return [s.conv(x, length, int(rng.choice([1, 3])))]
            case 2:
                return [s.conv(x, channels, 3, "DEPTHWISE_CONV_2D")]
            case 3 | 4:
                return [s.join(x, *(pick() for _ in range(rng.integers(1, 3))))]
            case 5 if channels > length:
                halves = [s.part(x, 0, length), s.part(x, length, channels - length)]
                return [*halves, s.join(*halves, pick())]
            case 6:
                return [s.add("ADD", x, s.conv(pick(), channels))]
            case 7:
                return [s.join(s.part(x, 2, 4, 1), s.part(x, 0, 2, 1), axis=1)]
            case 8:
                op = rng.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"])
                return [s.add(op, x, filter_height=3, filter_width=2, padding=Padding.SAME)]
            case 9 if width == 6:
                return [
                    s.reshaped(
                        s.transposed(s.reshaped(x, -1, 2, 18, channels), 0, 2, 1, 3), *x.shape
                    )
                ]
        return [s.add("ADD", x, s.add("MEAN", x, int32s([1, 2]), keep_dims=True))]

    for _ in range(7):
        tensors += step(pick())
    return s.case(tensors[-1], s.conv(s.join(*tensors[-4:]), 3))


@settings(max_examples=max(settings().max_examples // 5, 1))
@given(st.integers(0, 2**32))
def test_random_networks_keep_their_results(seed):
    model, inputs = tangle(seed)
    for target in next_target("slices"):
        session = Session(model, target=target, threads=1 + seed // 6 % 2)
        for _ in range(2):
            assert_agree(session.run(*inputs), interpret(model, inputs), target)


@pytest.mark.parametrize(("dtype", "groups", "size"), [(F32, 2, 19), (I8, 2, 21), (I8, 3, 5)])
def test_a_channel_shuffle_stays_channels_last(dtype, groups, size):
    s = Network(dtype=dtype)
    x, channels = s.image(1, 3, 4, 5), groups * size
    parts = [s.transposed(s.conv(x, n), 0, 3, 1, 2) for n in (size, channels - size)]
    divided = s.reshaped(s.join(*parts, axis=1), 1, groups, size, 3, 4)
    shuffled = s.reshaped(s.transposed(divided, 0, 2, 1, 3, 4), 1, channels, 3, 4)
    case = s.case(s.conv(s.transposed(shuffled, 0, 2, 3, 1), 4))
    assert {"TRANSPOSE", "CHANNEL_SHUFFLE"} & set(steps_of(case.model)) == {"CHANNEL_SHUFFLE"}
    assert_native_agrees(*case, ["host"])


@pytest.mark.parametrize(
    ("dtype", "value", "reach", "is_fused"),
    [(F32, -np.inf, 1, True), (F32, 0.5, 1, False), (F32, -np.inf, 3, False), (I8, -128, 2, True)],
)
def test_a_max_pool_skips_padding_that_cannot_win(dtype, value, reach, is_fused):
    s = Network(dtype=dtype)
    pads = np.int32([[0, 0], [reach, 1], [1, reach], [0, 0]])
    fill = Tensor.constant("fill", np.array(value, dtype.numpy), s.shared)
    padded = s.add("PADV2", s.image(1, 7, 6, 19), pads, fill)
    window = {"filter_height": 3, "filter_width": 3, "stride_h": 2, "stride_w": 2}
    case = s.case(s.add("MAX_POOL_2D", padded, padding=Padding.VALID, **window))
    assert ("PADV2+MAX_POOL_2D" in steps_of(case.model)) == is_fused
    assert_native_agrees(*case, ["host"])


@pytest.mark.parametrize("images", [1, 2])
def test_shifted_window_attention_is_one_kernel(images):
    s, windows, heads, tokens, depth = Network(), 30, 2, 16, 8
    qkv = s.transposed(s.image(images * windows, tokens, 3, heads, depth), 2, 0, 3, 1, 4)
    q, k, v = (s.add("GATHER", qkv, np.array(n, np.int32)) for n in range(3))
    scores = s.add("BATCH_MATMUL", q, s.transposed(k, 0, 1, 3, 2))
    scores = s.add("ADD", scores, s.random(F32, [1, heads, tokens, tokens]))
    regions = s.random(F32, [windows, 1, 1, tokens])
    mask = s.add("SUB", Tensor.constant("regions", regions), regions.swapaxes(2, 3).copy())
    scores = s.add("ADD", s.reshaped(scores, images, windows, heads, tokens, tokens), mask)
    weights = s.add("SOFTMAX", s.reshaped(scores, -1, heads, tokens, tokens), beta=1.0)
    case = s.case(s.add("BATCH_MATMUL", weights, v))
    assert steps_of(case.model) == ["FUSED_ATTENTION"]
    assert_native_agrees(*case, ["host"])


@pytest.mark.parametrize(("taps", "channels"), [(2, 16), (1, 17)], ids=["phases", "col2im"])
@pytest.mark.parametrize("dtype", [F32, I8])
def test_a_transposed_convolution_writes_into_a_concatenation(dtype, taps, channels):
    s = Network(dtype=dtype)
    small, shape = s.conv(s.image(1, 3, 4, 4), 8), int32s([1, 6, 8, channels])
    weights = s.weights(channels, taps, taps, 8)
    large = s.add(
        "TRANSPOSE_CONV",
        shape,
        weights,
        small,
        dtype=dtype,
        quantization=s.shared,
        stride_h=2,
        stride_w=2,
    )
    joined = s.join(s.conv(s.image(1, 6, 8, 4), 16), large)
    case = s.case(s.conv(joined, 4, 3), s.conv(small, 4, 3))
    assert "CONCATENATION" not in steps_of(case.model)
    assert_native_agrees(*case, ["host"])


@pytest.mark.parametrize("rows", [11, Symbol("rows", 11).dim], ids=["static", "dynamic"])
def test_a_layer_norm_is_one_kernel(rows):
    s = Network()
    x = s.given(s.random(F32, [2, rows, 37]) + 100, None, [2, rows, 37])
    centred = s.add("SUB", x, s.add("MEAN", x, int32s([2]), keep_dims=True))
    normal = s.add("RMS_NORM", centred, s.random(F32, [37]), epsilon=1e-5)
    case = s.case(s.add("ADD", normal, s.random(F32, [37])))
    assert "LAYER_NORM+ADD" in steps_of(case.model)
    assert_native_agrees(*case, ["host"])


def test_an_unfolding_of_patches_is_one_copy():
    s = Network()
    planes = s.transposed(s.image(1, 6, 10, 9), 0, 3, 1, 2)
    patches = s.transposed(s.reshaped(planes, 27, 2, 5, 2), 0, 2, 1, 3)
    case = s.case(s.transposed(s.reshaped(patches, 9, 15, 4), 2, 1, 0))
    assert steps_of(case.model) == ["TRANSPOSES"]
    assert_native_agrees(*case, ["host"])


@pytest.mark.parametrize(("zero_point", "width"), [(-128, 32), (3, 32), (-110, 33)])
def test_a_channel_gate_is_exact_for_every_pair_of_bytes(zero_point, width):
    s, every_byte = Network(dtype=I8), np.arange(-128, 128, dtype=np.int8)
    pixels = np.resize(every_byte, (1, 8, width, 1)).repeat(264, axis=3)
    x = s.given(pixels, Quantization.of(0.0413, zero_point))
    gate = s.given(np.resize(every_byte, (1, 1, 1, 264)), Quantization.of(1 / 256, -128))
    gated = s.add("MUL", gate, x, quantization=Quantization.of(0.0291, zero_point // 2))
    case = s.case(gated, s.add("ABS", x))
    assert "CHANNEL_GATE" in steps_of(case.model)
    assert_native_agrees(*case, next_target("gate"))
