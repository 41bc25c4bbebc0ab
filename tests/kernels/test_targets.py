"""Checks the microkernels and requantization of each target, and how targets are chosen."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import roundel
from roundel.compiler.entry import program_functions
from roundel.compiler.pipeline import compile_declared
from roundel.ir import DType, Quantization, Tensor
from roundel.lang.print_llvm import print_llvm
from roundel.lang.targets import TARGETS
from roundel.ops.core.fused_activation import Activation
from roundel.runtime import host
from tests.support.cases import language
from tests.support.engines import HOST_TARGETS, assert_agree, assert_native_agrees, interpret
from tests.support.models.networks import small_classifier
from tests.support.sketch import F32, I8, Sketch
from tests.support.standalone import run_on_emulated_arm, side_by_side
from tests.support.tools import program

U8 = DType.UINT8


def extreme_layer(op, dtype, filters, zero_point=0, least=1):
    """Operands are mostly at the ends of their ranges, where a shortcut would overflow."""
    sketch = Sketch(dtype=dtype)
    low, high = dtype.limits
    x = sketch.rng.choice([low, low, high, low + 99], (1, 3, 3, filters[3])).astype(dtype.numpy)
    values = sketch.rng.choice([low + least, high, low + 77], filters).astype(dtype.numpy)
    weights = Tensor.constant("weights", values, Quantization.of(1, zero_point))
    operands = sketch.given(x, Quantization.of(1, low + 100)), weights
    return sketch.case(sketch.add(op, *operands, quantization=Quantization.of(2500.3, low + 120)))


def ties(activation, zero_point):
    """With factors of 2**-n, many sums of either sign fall on a half in one rounding or both."""
    sketch = Sketch()
    scales = np.float32([0.25, 0.125, 0.375, 2**-5, 0.3, 2**-31, 2**-40, 0.01])
    output = sketch.add(
        "FULLY_CONNECTED",
        sketch.given(np.arange(-128, 128, dtype=np.int8)[:, None], Quantization.of(1)),
        Tensor.constant("ones", np.ones((8, 1), np.int8), Quantization.of(scales)),
        np.int32([0, 0, 0, 0, 0, -(2**30), 5, 10**7 * (zero_point > 0)]),
        quantization=Quantization.of(1, zero_point),
        fused_activation_function=activation,
    )
    return sketch.case(output)


def integer_layers():
    return [
        extreme_layer("CONV_2D", I8, [18, 1, 1, 43]),
        extreme_layer("CONV_2D", I8, [6, 1, 1, 19], least=0),
        extreme_layer("CONV_2D", U8, [70, 1, 1, 27], zero_point=140),
        # Without SDOT these rotate their inputs, with a short last step and a weight offset.
        extreme_layer("CONV_2D", I8, [18, 1, 1, 47]),
        extreme_layer("CONV_2D", U8, [22, 1, 1, 15], zero_point=140),
        extreme_layer("DEPTHWISE_CONV_2D", U8, [1, 3, 3, 8], zero_point=101, least=0),
        extreme_layer("DEPTHWISE_CONV_2D", U8, [1, 3, 3, 8], zero_point=140),
        ties(Activation.NONE, 3),
        ties(Activation.RELU, -128),
    ]


def language_layers():
    sketch = Sketch(dtype=F32)
    x = sketch.given(np.sign(sketch.random(F32, [3, 32])))
    blocks = [language.block_matrix(sketch, dtype, 8, 1) for dtype in language.BLOCK_TYPES]
    # All signs agree, in more words than sums of 16 bits could hold.
    planes = Tensor.constant("planes", np.full((2, 70), -1, np.int32))
    operands = sketch.given(np.ones((70 * 32, 1), np.float32)), np.float32([1, -2]), planes, None
    options = {"weights_hidden_size": 70 * 32}
    coded = sketch.add("BCQ_FULLY_CONNECTED", *operands, np.int32([[1, 2]]), **options)
    products = (sketch.add("FULLY_CONNECTED", x, weights) for weights in blocks)
    expanded = language.int8_binary_codes(sketch, 3, [32, 32], np.int32([[2, 3], [5, 6]]))
    return sketch.case(coded, *products, *expanded)


def test_extreme_layers_are_exact_on_this_machine():
    outputs = assert_native_agrees(*side_by_side(integer_layers()), {"host", *HOST_TARGETS[-2:-1]})
    assert all(len(np.unique(output)) > 8 for output in outputs), "saturated: proves nothing"


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        ("neon", ["smull.v8i16", "smull.v4i32"]),
        ("neon-dot", ["sdot"]),
        ("neon-i8mm", ["sdot", "smmla"]),
    ],
)
def test_extreme_layers_are_exact_on_arm(target, instructions):
    layers = side_by_side(integer_layers())
    source = print_llvm(program_functions(compile_declared(layers.model.main, TARGETS[target])))
    assert all(f"neon.{name}" in source for name in instructions)
    case = side_by_side([layers, language_layers()])
    assert_agree(run_on_emulated_arm(*case, target, "llvm"), interpret(*case))


@pytest.mark.parametrize(
    ("capabilities", "best"),
    [
        ({16: ~(1 << 20), 26: 0}, "neon"),
        ({16: 1 << 20, 26: ~(1 << 13)}, "neon-dot"),
        ({16: 1 << 20, 26: 1 << 13}, "neon-i8mm"),
    ],
)
def test_an_arm_target_is_chosen_by_what_linux_says(monkeypatch, capabilities, best):
    library = SimpleNamespace(getauxval=lambda entry: capabilities[entry])
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(host, "architecture", lambda: "aarch64")
    monkeypatch.setattr(host, "features", host.features.__wrapped__)
    assert host.choose_target(None).isa.name == best


def test_an_export_for_another_architecture_is_verified_under_qemu(tmp_path):
    target, other = (
        ("avx2", "x86_64") if host.architecture() == "aarch64" else ("neon-i8mm", "aarch64")
    )
    program(f"qemu-{other}")
    model = roundel.Model(extreme_layer("CONV_2D", I8, [4, 1, 1, 32]).model)
    report = roundel.export(model, tmp_path, target, verify=True)
    assert (report["exact"], report["board"]) == (True, other)
    assert " ".join(TARGETS[target].isa.c_flags) in (tmp_path / "CMakeLists.txt").read_text()


def test_verifying_is_refused_where_nothing_can_run_the_code(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "features", frozenset)
    with pytest.raises(roundel.OptionError, match="neither this CPU nor QEMU can run avx512"):
        roundel.export(roundel.Model(small_classifier().model), tmp_path, "avx512", verify=True)
