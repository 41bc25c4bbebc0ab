"""Planning RAM for an export: order, overlap, row fusion, packing and unread channels."""

import re
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.compiler.channel_pruning import without_unread_channels
from roundel.compiler.memory.node_order import min_peak_memory_order
from roundel.compiler.memory.search import Overlap, pack
from roundel.compiler.program import Temporary
from roundel.compiler.static_program import compile_static
from roundel.errors import OptionError
from roundel.firmware.code import generate, target_named
from roundel.firmware.verify.compare import verify
from roundel.firmware.verify.protocol import VerificationJob
from roundel.ir import Model, Quantization, Tensor
from roundel.ops.core.linking import link
from tests.support.cases import examples
from tests.support.engines import assert_agree, interpret
from tests.support.firmware import rig_for
from tests.support.models.networks import networks
from tests.support.sketch import F32, I8, Sketch

ROUNDS = range(max(settings().max_examples // 40, 1))


def planned(case, target="portable", **options):
    return compile_static(link(case.model), target_named(target), **options)


def least_ram(case, target):
    try:
        return generate(case.model, target_named(target), ram=0).plan.arena_bytes
    except OptionError as error:
        return int(re.search(r"the least is ([\d,]+)", str(error))[1].replace(",", ""))


def bottleneck(dtype=I8):
    """Wide in the middle, with a residual connection around it and a stride after it."""
    sketch = Sketch(1, dtype)
    x = sketch.operand([1, 22, 12, 4])
    wide = sketch.weighted("CONV_2D", x, [32, 1, 1, 4], name="wide")
    filtered = sketch.weighted("DEPTHWISE_CONV_2D", wide, [1, 3, 3, 32])
    joined = sketch.binary("ADD", x, sketch.weighted("CONV_2D", filtered, [4, 1, 1, 32]))
    return sketch.case(sketch.weighted("CONV_2D", joined, [8, 3, 3, 4], stride_h=2, stride_w=2))


def even_layers(dtype=I8):
    """Each output is as large as its input, so they must alternate between the arena's ends."""
    sketch = Sketch(2, dtype)
    x = sketch.operand([1, 24, 9, 8])
    for _ in range(3):
        x = sketch.weighted("CONV_2D", x, [8, 3, 3, 8])
    return sketch.case(x)


def assert_agree_in_least_ram(cases, target):
    jobs = []
    for number, case in enumerate(cases):
        ram = least_ram(case, target)
        code = generate(case.model, target_named(target), f"case{number}", ram=ram)
        assert code.plan.arena_bytes <= ram
        jobs.append(VerificationJob(code, [case.inputs] * 2))
    for case, result in zip(cases, verify(rig_for(target, level="-O0"), jobs), strict=True):
        assert result.exact, f"{result.difference}\n{case!r}"
        assert result.compared


@pytest.mark.parametrize("target", ["portable", "host", "cortex-m4", "cortex-m55"])
def test_networks_are_exact_in_the_least_ram(target):
    # Vector code is slow to build with the sanitizers.
    dtype, count = (F32, len(ROUNDS) > 1) if target == "host" else (I8, 2)
    for number in ROUNDS:
        drawn = examples(networks(dtype, batches=[1, 2]), 2, 100 * number + len(target))[:count]
        assert_agree_in_least_ram([bottleneck(dtype), even_layers(dtype), *drawn], target)


def test_a_ram_limit_never_takes_an_input_with_a_layout_for_scratch():
    """On AVX2, running the second layer in bands would shrink its int16 copy of the input."""
    sketch = Sketch(3, I8)
    wide = sketch.weighted("CONV_2D", sketch.operand([1, 16, 16, 4]), [32, 1, 1, 4], name="wide")
    case = sketch.case(sketch.weighted("CONV_2D", wide, [32, 3, 3, 32]))
    _, second = planned(case, "avx2", ram=least_ram(case, "avx2")).usage
    assert "wide" in dict(second.buffers)


def test_a_wide_tensor_between_fused_layers_is_never_whole():
    assert least_ram(bottleneck(), "cortex-m4") < 22 * 12 * 32 * 0.7


def test_outputs_overlap_inputs_by_default():
    assert planned(even_layers(), "cortex-m4").arena_bytes < 2 * 24 * 9 * 8


def test_every_limit_from_the_least_upwards_is_met():
    case = bottleneck()
    least = least_ram(case, "cortex-m4")
    for ram in (least, least + 1, least * 5 // 4, least * 2):
        assert planned(case, "cortex-m4", ram=ram).arena_bytes <= ram
    with pytest.raises(OptionError, match=rf"the least is {least:,}, which is set by .*'wide'"):
        planned(case, "cortex-m4", ram=least - 8)


def test_a_branch_is_finished_before_the_next_is_begun():
    sketch = Sketch()
    x = sketch.operand([1, 8])
    wide = [sketch.weighted("FULLY_CONNECTED", x, [1000, 8]) for _ in range(3)]
    case = sketch.case(*(sketch.weighted("FULLY_CONNECTED", w, [4, 1000]) for w in wide))
    ordered = min_peak_memory_order(link(case.model))
    assert [node.outputs[0].shape[1] for node in ordered.nodes] == [1000, 4] * 3
    assert planned(case).arena_bytes < 2000


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 9), st.integers(0, 4)), max_size=12))
def test_buffers_that_are_alive_together_are_packed_apart(drawn):
    buffers = [Temporary(size, first, first + length) for size, first, length in drawn]
    offsets, size = pack(buffers, {}, 8, 0)
    placed = list(zip(buffers, offsets, strict=True))
    assert all(offset % 8 == 0 and offset + buffer.size <= size for buffer, offset in placed)
    for (a, a_at), (b, b_at) in combinations(placed, 2):
        if a.size and b.size and a.first <= b.last and b.first <= a.last:
            assert a_at + a.size <= b_at or b_at + b.size <= a_at


@pytest.mark.parametrize(
    ("overlap", "distance"),
    [(Overlap(), 80), (Overlap(-16), 16), (Overlap(-40, 24), 24), (Overlap(in_place=True), 0)],
)
def test_an_output_comes_as_near_to_its_input_as_it_may(overlap, distance):
    buffers = [Temporary(80, 0, 1), Temporary(80, 1, 2)]
    (source, output), size = pack(buffers, {(0, 1): overlap}, 8, 80 + distance)
    assert (abs(output - source), size) == (distance, 80 + distance)


def with_unread_channels(*, keeps_middle=False):
    sketch = Sketch()
    first = sketch.weighted("CONV_2D", sketch.operand([1, 6, 6, 3]), [16, 3, 3, 3])
    middle = sketch.weighted("DEPTHWISE_CONV_2D", first, [1, 3, 3, 16])
    weights = sketch.rng.integers(1, 99, (5, 1, 1, 16), np.int8)
    weights[..., np.arange(16) % 3 != 1] = 0
    filters = Tensor.constant("sparse", weights, Quantization.of(0.002))
    last = sketch.add("CONV_2D", middle, filters, None, quantization=Quantization.of(middle.scale))
    return sketch.case(last, *[middle] * keeps_middle)


def test_channels_that_only_zeros_meet_are_left_out_and_nothing_changes():
    case = with_unread_channels()
    pruned = without_unread_channels(link(case.model))
    assert [node.outputs[0].shape[3] for node in pruned.nodes] == [8, 8, 5]
    expected = interpret(*case)
    assert len(np.unique(expected[0])) > 10
    assert_agree(interpret(Model((pruned,)), case.inputs), expected)


def test_channels_that_are_an_output_stay():
    graph = link(with_unread_channels(keeps_middle=True).model)
    assert without_unread_channels(graph) is graph
