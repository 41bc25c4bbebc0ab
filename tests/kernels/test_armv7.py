"""Checks the 32-bit NEON target under QEMU: its kernels, its floats and the limits of its sizes."""

import numpy as np
import pytest
from hypothesis import settings

import roundel
from roundel.compiler.entry import program_functions
from roundel.compiler.pipeline import compile_declared
from roundel.ir import Symbol, Tensor
from roundel.lang.print_llvm import print_llvm
from roundel.lang.targets import TARGETS
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.linking import link
from roundel.ops.core.shapes import Padding
from roundel.runtime.codegen.jit import compile_assembly
from roundel.runtime.shape_guards import explain_refusal
from tests.kernels.test_dynamic_convolutions import assert_standalone_agrees
from tests.kernels.test_standalone import ROUNDS, SUITES, suite_of
from tests.kernels.test_targets import extreme_layer, integer_layers, language_layers
from tests.reference.test_strict_floats import assert_same_bits, special_values
from tests.support.engines import assert_agree, interpret
from tests.support.sketch import F32, I8, Sketch
from tests.support.standalone import ARMV7, run_on_emulated_arm, side_by_side

TARGET = TARGETS[ARMV7]


def run(case):
    return run_on_emulated_arm(*case, ARMV7, "llvm")


def compiled(model):
    return compile_declared(link(model), TARGET)


def test_extreme_integer_layers_are_exact():
    shorter_than_a_step = [extreme_layer("CONV_2D", I8, [5, 1, 1, depth]) for depth in (1, 2, 3)]
    case = side_by_side([*integer_layers(), *shorter_than_a_step, language_layers()])
    assert_agree(run(case), interpret(*case))


@pytest.mark.parametrize("suite", [0] if settings().derandomize else range(SUITES))
def test_random_operators_equal_the_reference(suite):
    for case in (suite_of(suite, (ARMV7, n)) for n in ROUNDS):
        assert_agree(run(case), interpret(*case))


def test_dynamic_convolutions():
    assert_standalone_agrees(run_on_emulated_arm, I8, ARMV7, "llvm")


def test_strict_floats_keep_their_subnormal_numbers():
    sketch = Sketch(dtype=F32)
    tiny = sketch.given(sketch.random(F32, [5, 7]) * np.float32(1e-39))
    layer = sketch.add("FULLY_CONNECTED", tiny, sketch.operand([6, 7], constant=True))
    case = side_by_side([special_values(), sketch.case(layer)])
    assert_same_bits(run(case), interpret(*case))


def test_rounding_is_exact_without_an_instruction_for_it():
    sizes = np.float32(
        [0, 1e-45, 0.49999997, 0.5, 1, 1.5, 2.5, 2**23 - 0.5, 2**23 + 1, 3e9, np.inf]
    )
    sketch = Sketch(dtype=F32)
    x = sketch.given(np.concatenate([sizes, -sizes, np.float32([np.nan])]))
    case = sketch.case(*(sketch.add(op, x) for op in ("FLOOR", "CEIL", "ROUND")))
    assert_same_bits(run(case), interpret(*case))


@pytest.mark.parametrize(("dtype", "instruction"), [(F32, "vmla.f32"), (I8, "vpadal.s16")])
def test_a_tile_stays_in_registers(dtype, instruction):
    sketch = Sketch(dtype=dtype)
    values = sketch.random(dtype, [24, 200])
    values = values if dtype is F32 else np.maximum(values, -127)
    weights = Tensor.constant("w", values, None if dtype is F32 else sketch.quantization(1))
    model = sketch.model(sketch.add("FULLY_CONNECTED", sketch.operand([12, 200]), weights))
    source = print_llvm(program_functions(compiled(model)), TARGET.isa)
    blocks = compile_assembly(source, TARGET.isa, cross=True).split(".LBB")
    inner_loop = max(blocks, key=lambda block: block.count(instruction))
    assert inner_loop.count(instruction) >= 16
    assert "vstmia" not in inner_loop


def test_a_bound_from_data_does_not_wrap_at_32_bits():
    sketch = Sketch(dtype=F32)
    x, end = sketch.operand([9]), sketch.given(np.array([2**32 + 3]))
    case = sketch.case(sketch.add("STRIDED_SLICE", x, np.array([1]), end, np.array([1])))
    (rest,) = run(case)
    assert_agree([rest], [case.inputs[0][1:]])


def negated(shape):
    graph = GraphBuilder()
    return graph.model(graph.add("NEG", graph.input(F32, shape)))


def test_a_dynamic_tensor_is_guarded_at_1_gib():
    manifest = compiled(negated([Symbol("rows").dim, 1024])).manifest
    assert explain_refusal(manifest, ((2**18, 1024),), manifest.inputs) == ""
    assert "within 1 GiB" in explain_refusal(manifest, ((2**18 + 1, 1024),), manifest.inputs)


def test_a_static_tensor_over_1_gib_is_refused():
    with pytest.raises(roundel.ModelError, match="1 GiB on a 32-bit platform"):
        compiled(negated([2**18 + 1, 1024]))


def test_a_stride_that_an_index_cannot_hold_is_refused():
    sketch = Sketch(dtype=F32)
    operands = sketch.operand([1, 5, 5, 8]), sketch.operand([4, 2, 2, 8], constant=True)
    layer = sketch.add("CONV_2D", *operands, stride_h=2**31 - 1, padding=Padding.VALID)
    with pytest.raises(roundel.ModelError, match="32-bit platform"):
        compiled(sketch.model(layer))


def test_it_is_not_exported_as_c(tmp_path):
    with pytest.raises(roundel.UnsupportedError, match="roundel compile"):
        roundel.export(roundel.Model(negated([4])), tmp_path, ARMV7)
