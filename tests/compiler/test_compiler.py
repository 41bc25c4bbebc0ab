"""The compiler fuses, shares kernels, reuses buffers and keeps dimensions symbolic."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundel.compiler.fusion import fuse
from roundel.compiler.lower import lower
from roundel.compiler.manifest_json import from_json, to_json
from roundel.compiler.memory.buffer_assignment import Placement
from roundel.compiler.memory.greedy import plan_arena
from roundel.compiler.pipeline import compile_declared
from roundel.compiler.program import Temporary
from roundel.ir import Symbol
from roundel.kernels.kernel import abstract, generate
from roundel.kernels.layout import Layout
from roundel.kernels.view import Border
from roundel.lang import U8
from roundel.lang.print_llvm import print_llvm
from roundel.lang.targets import TARGETS
from roundel.ops.core.shapes import Padding
from roundel.runtime.codegen.jit import Library, compile_object
from roundel.runtime.session import Session
from tests.support.engines import HOST_TARGETS, assert_agree, assert_native_agrees, interpret
from tests.support.models.networks import small_classifier
from tests.support.sketch import F32, I8, Sketch

WIDEST = TARGETS["avx512-vnni"]
UNTOUCHED = 0x5A


class LoneKernel:
    """The kernel of a one-layer model, with buffers that a test can look into."""

    def __init__(self, model, x, target, layouts):
        graph = model.main
        self.placement = Placement(
            layouts=dict(zip((*graph.inputs, *graph.outputs), layouts, strict=True))
        )
        (group,) = fuse(graph)
        self.kernel = lower(group, self.placement, target).actions[0]
        key, self.arguments = abstract(self.kernel)
        function = replace(generate(key, "kernel", target).function, exported=True)
        self.library = Library([compile_object(print_llvm([function]), target.isa)], ["kernel"])
        self.memory = {
            tensor: np.ascontiguousarray(tensor.value)
            if tensor.is_constant
            else np.full(self.placement.size_in_bytes(tensor), UNTOUCHED, np.uint8)
            for tensor, _ in self.arguments
        }
        (source,) = graph.inputs
        flip = 0x80 * layouts[0].stored_unsigned
        self.memory[source][:] = (source.zero_point & 0xFF) ^ flip
        self.elements(source)[...] = (x.view(np.uint8) ^ flip).view(x.dtype)

    def elements(self, tensor):
        view, typed = self.placement.view(tensor), self.memory[tensor].view(tensor.dtype.numpy)
        steps = [stride * typed.itemsize for stride in view.strides]
        return np.lib.stride_tricks.as_strided(typed[view.offset :], view.shape, steps)

    def run(self, start, stop):
        words = [self.memory[tensor].ctypes.data + offset for tensor, offset in self.arguments]
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_ssize_t] * (len(words) + 2))
        assert prototype(self.library.address("kernel"))(*words, start, stop) == 0


@pytest.mark.parametrize("target", HOST_TARGETS)
@pytest.mark.parametrize("dense", [True, False], ids=["dense", "bordered"])
@pytest.mark.parametrize("dtype", [F32, I8])
@pytest.mark.parametrize(
    ("op", "filters"), [("CONV_2D", [21, 3, 3, 6]), ("DEPTHWISE_CONV_2D", [1, 3, 3, 6])]
)
def test_a_convolution_in_two_row_ranges_equals_the_whole(op, filters, dtype, dense, target):
    sketch = Sketch(dtype=dtype)
    source = sketch.operand([2, 11, 5, 6])
    output = sketch.weighted(op, source, filters)
    model, (x,) = sketch.case(output)
    (whole,) = interpret(model, [x])
    flipped = dtype is I8 and TARGETS[target].isa.dot_input == U8
    bordered = [
        Layout(flipped, Border(1, 1, 1, 1, source.zero_point)),
        Layout(False, Border(2, 0, 1, 1)),
    ]
    lone = LoneKernel(model, x, TARGETS[target], [Layout()] * 2 if dense else bordered)
    # Without a dot x86 widens bytes. Plain NEON may too, for a weight of -128.
    may_widen = dtype is I8 and not TARGETS[target].isa.dot_input and TARGETS[target].isa.lanes > 1
    if dense or not (may_widen and TARGETS[target].isa.has_lane_multiply):
        assert (lone.kernel.window.staging is not None) == (dense or may_widen)

    for split in range(lone.kernel.rows + 1):
        for first, second in [((0, split), (split, 22)), ((split, 22), (0, split))]:
            lone.memory[output][:] = UNTOUCHED
            lone.run(*first)
            rows = lone.elements(output).reshape(22, -1).view(np.uint8)
            assert (rows[slice(*second)] == UNTOUCHED).all(), "wrote outside its range"
            lone.run(*second)
            assert_agree([lone.elements(output)], [whole])
    lone.elements(output)[...] = np.full(4, UNTOUCHED, np.uint8).view(dtype.numpy)[0]
    assert (lone.memory[output] == UNTOUCHED).all(), "wrote into the border"


@pytest.mark.parametrize("dtype", [F32, I8])
def test_a_dynamic_row_count_needs_one_compile(dtype, compiles):
    sketch = Sketch(dtype=dtype)
    hidden = sketch.weighted("FULLY_CONNECTED", sketch.operand([Symbol("rows").dim, 37]), [50, 37])
    model, _ = sketch.case(sketch.weighted("FULLY_CONNECTED", hidden, [9, 50]))
    session = Session(model)
    for rows in (1, 7, 1000, 0):
        x = sketch.random(dtype, [rows, 37])
        assert_agree(session.run(x), interpret(model, [x]))
    assert len(compiles) == 1


@pytest.mark.parametrize("dtype", [F32, I8])
@pytest.mark.parametrize("adjoint_lhs", [False, True])
@pytest.mark.parametrize("adjoint_rhs", [False, True])
def test_a_matmul_takes_both_operands_at_run_time(dtype, adjoint_lhs, adjoint_rhs):
    sketch = Sketch(dtype=dtype)
    lhs = sketch.operand([2, 1, 33, 13] if adjoint_lhs else [2, 1, 13, 33])
    rhs = sketch.operand([3, 70, 33] if adjoint_rhs else [3, 33, 70])
    flags = {"adjoint_lhs": adjoint_lhs, "adjoint_rhs": adjoint_rhs}
    output = sketch.add("BATCH_MATMUL", lhs, rhs, quantization=sketch.quantization(4), **flags)
    (result,) = assert_native_agrees(*sketch.case(output))
    assert result.shape == (2, 3, 13, 70)
    assert len(np.unique(result)) > 50


def test_attention_over_any_length_needs_one_compile(compiles):
    sketch = Sketch(dtype=F32)
    queries, keys, values = (sketch.operand([2, Symbol(name).dim, 8]) for name in "qkv")
    weights = sketch.add("SOFTMAX", sketch.add("BATCH_MATMUL", queries, keys, adjoint_rhs=True))
    model, _ = sketch.case(sketch.add("BATCH_MATMUL", weights, values))
    session = Session(model)
    for length in (1, 5, 83):
        inputs = [sketch.random(F32, [2, length, 8]) for _ in range(3)]
        assert_agree(session.run(*inputs), interpret(model, inputs))
    assert len(compiles) == 1


def test_a_dynamic_image_height_needs_one_compile(compiles):
    sketch = Sketch(dtype=F32)
    image = sketch.operand([1, Symbol("height").dim, 6, 3])
    model, _ = sketch.case(sketch.weighted("CONV_2D", image, [4, 3, 3, 3], padding=Padding.VALID))
    session = Session(model)
    for height in (3, 8, 3, 8):
        x = sketch.random(F32, [1, height, 6, 3])
        assert_agree(session.run(x), interpret(model, [x]))
    assert len(compiles) == 1


def test_dynamic_inputs_that_turn_out_to_broadcast():
    sketch = Sketch(dtype=F32)
    a, b = (sketch.operand([Symbol(name).dim, 4]) for name in "ab")
    model, _ = sketch.case(sketch.add("ADD", a, b))
    for rows in ((5, 5), (5, 1), (1, 3)):
        assert_native_agrees(model, [sketch.random(F32, [n, 4]) for n in rows], ["host"])


def _steps(case):
    return [step.operators for step in compile_declared(case.model.main, WIDEST).manifest.steps]


def test_padding_and_elementwise_operators_fuse_into_a_convolution():
    sketch = Sketch(dtype=F32)
    x = sketch.operand([1, 6, 6, 8])
    padded = sketch.add("PAD", x, np.array([[0, 0], [1, 1], [1, 1], [0, 0]], np.int32))
    convolved = sketch.weighted("CONV_2D", padded, [8, 3, 3, 8], padding=Padding.VALID)
    output = sketch.add("RELU", sketch.add("ADD", convolved, x))
    assert _steps(sketch.case(output)) == [("PAD", "CONV_2D", "ADD", "RELU")]
    assert _steps(sketch.case(output, convolved)) == [("PAD", "CONV_2D"), ("ADD", "RELU")]


def test_reshapes_constants_and_dead_nodes_cost_no_step():
    sketch = Sketch(dtype=F32)
    x = sketch.add("RESHAPE", sketch.operand([2, 6]), np.array([3, 4], np.int32))
    sketch.add("SOFTMAX", x)
    ones = sketch.add("FILL", np.array([4], np.int32), np.array(1, np.float32), dtype=F32)
    case = sketch.case(sketch.add("RESHAPE", sketch.add("ADD", x, ones), np.array([12], np.int32)))
    assert _steps(case) == [("ADD",)]
    assert_native_agrees(*case)


def test_equal_layers_share_a_kernel_and_reuse_the_arena():
    sketch = Sketch(dtype=F32)
    x = sketch.operand([4, 64])
    for _ in range(200):
        x = sketch.weighted("FULLY_CONNECTED", x, [64, 64])
    case = sketch.case(x)
    program = compile_declared(case.model.main, WIDEST)
    assert len(program.kernels) == 1
    assert plan_arena(program.manifest.temporaries, {})[1] == 2 * 4 * 64 * 4
    assert_native_agrees(*case, ["host"])


def test_an_elementwise_operator_overwrites_an_input_that_is_dead():
    sketch = Sketch(dtype=F32)
    x = sketch.add("SOFTMAX", sketch.operand([16, 16]))
    case = sketch.case(sketch.add("SOFTMAX", sketch.add("MUL", x, x)))
    assert len(compile_declared(case.model.main, WIDEST).manifest.temporaries) == 1
    assert_native_agrees(*case)


def test_a_convolution_never_overwrites_its_own_image():
    sketch = Sketch(dtype=F32)
    x = sketch.add("SOFTMAX", sketch.operand([1, 9, 9, 200]))
    residual = sketch.add("ADD", sketch.weighted("CONV_2D", x, [200, 1, 1, 200]), x)
    assert_native_agrees(*sketch.case(sketch.add("SOFTMAX", residual)))


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 9), st.integers(0, 5)), max_size=30))
@pytest.mark.parametrize(("copies", "shared"), [(1, False), (1, True), (200, False)])
def test_temporaries_that_are_alive_together_never_overlap(copies, shared, drawn):
    temporaries = [
        Temporary(size, first, first + span) for size, first, span in drawn[: 400 // copies * 3]
    ]
    temporaries *= copies
    offsets, total = plan_arena(temporaries, {}, parallel=shared)
    for step in range(15):
        owners = np.zeros(total, int)
        for offset, (size, first, last) in zip(offsets, temporaries, strict=True):
            assert offset % 64 == 0
            assert offset + size <= total
            owners[offset : offset + size] += first <= step <= last
        assert owners.max(initial=0) <= 1


def test_temporaries_that_threads_share_are_centred_in_one_region():
    chain = [Temporary(size, n, n + 1) for n, size in enumerate([1024, 512, 256, 128])]
    assert plan_arena(chain, {}, parallel=True) == ([0, 1024, 384, 1216], 1536)


def test_a_manifest_survives_json():
    manifest = compile_declared(small_classifier().model.main, WIDEST).manifest
    assert manifest.symbols
    assert repr(from_json(to_json(manifest).encode())) == repr(manifest)
