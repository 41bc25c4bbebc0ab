"""What the strategies are made from, and their registry."""

from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from roundel.ops.core.checks import INDEX_TYPES
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.shapes import Padding, WindowAxis
from tests.support.sketch import REGIMES, Sketch

seeds = st.integers(0, 2**32)
activations = st.sampled_from(list(Activation)[:4])
paddings = st.sampled_from(Padding)
index_types = st.sampled_from([dtype.numpy for dtype in INDEX_TYPES])
#: On and around the widths of vectors and tiles.
channel_counts = st.sampled_from(
    [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 33, 48, 63, 64, 65, 96, 130]
)
mostly_true = st.sampled_from([True, True, True, False])


@st.composite
def sketches(draw, dtype):
    return Sketch(draw(seeds), dtype, draw(st.sampled_from(REGIMES)))


@st.composite
def shapes(draw, least_rank=0, most_rank=5):
    rank = draw(st.integers(least_rank, most_rank))
    shape = draw(st.lists(st.integers(1, 4), min_size=rank, max_size=rank))
    for _ in range(min(rank, 2)):
        if draw(st.booleans()):
            shape[draw(st.integers(0, rank - 1))] = draw(channel_counts)
    return shape


@st.composite
def windows(draw, most_taps=5, dilations=(1, 1, 1, 2, 3)):
    """The padding, a slide each way, and an image size that they fit."""
    padding = draw(paddings)
    taps = st.sampled_from([1, 2, 3, 3, 3, *range(4, most_taps + 1)])
    slides = [
        WindowAxis(
            draw(taps), draw(st.sampled_from([1, 1, 2, 3])), draw(st.sampled_from(dilations))
        )
        for _ in range(2)
    ]
    size = [draw(st.integers(0, 18)) + (s.span if padding is Padding.VALID else 1) for s in slides]
    return padding, slides, size


def window_options(padding, slides):
    down, across = slides
    return {
        "padding": padding,
        "stride_h": down.stride,
        "stride_w": across.stride,
        "dilation_h_factor": down.dilation,
        "dilation_w_factor": across.dilation,
    }


@st.composite
def layer_options(draw):
    return {
        "per_channel": draw(mostly_true),
        "bias": draw(mostly_true),
        "constant": draw(mostly_true),
        "fused_activation_function": draw(activations),
    }


@st.composite
def broadcast_from(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :] if draw(st.booleans()) else shape
    return [length if draw(mostly_true) else 1 for length in kept]


#: Every kernel generator in every type that it has, as `name-type`.
FAMILIES = {}


def family(*dtypes, mixed=False):
    """Registers a strategy once for each type or, if `mixed`, once for them all."""

    def register(function):
        strategy = st.composite(function)
        if mixed:
            FAMILIES[function.__name__] = st.sampled_from(dtypes).flatmap(strategy)
        else:
            FAMILIES.update({f"{function.__name__}-{dtype}": strategy(dtype) for dtype in dtypes})
        return strategy

    return register


def examples(strategy, count, number=0):
    """Seeded draws, without the plainest, which Hypothesis always tries first."""
    drawn = []

    @seed(number)
    @settings(max_examples=count + 3, phases=[Phase.generate], derandomize=False)
    @given(strategy)
    def note(example):
        drawn.append(example)

    note()
    return drawn[-count:]
