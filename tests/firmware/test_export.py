"""Exported C, built and run: under the sanitizers, on QEMU's boards, and as users build it."""

import ctypes
import re
import subprocess
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from roundel.errors import UnsupportedError
from roundel.firmware.code import generate, target_named
from roundel.firmware.folder import write_folder
from roundel.firmware.library import shared_library
from roundel.firmware.plan import Status
from roundel.firmware.verify.compare import verify
from roundel.firmware.verify.protocol import VerificationJob
from roundel.firmware.verify.toolchains import native_toolchain
from roundel.ir import DType, Model, Quantization, Tensor
from tests.support.engines import interpret
from tests.support.firmware import (
    WARNINGS,
    assert_exports_agree,
    dense,
    jobs_for,
    look_up,
    patched,
    rig_for,
    rounding,
)
from tests.support.models.control_flow import accumulator, choice, counted
from tests.support.models.networks import small_classifier
from tests.support.sketch import F32, I8, Case, Sketch
from tests.support.tools import program

PORTABLE = target_named("portable")
X = np.arange(6, dtype=np.float32).reshape(2, 3) / 8
HOSTILE = [
    "*/ #error /*",
    "??/",
    "a\\\n#error b",
    "int",
    "\0\udc80é{0}",
    "x" * 92 + "\\ y",
    "*\\\n/",
]

#: The three functions of libc, and a compiler's own for division, long products and switches.
INTEGER_HELPERS = re.compile(
    r"(__aeabi_)?mem(cpy|move|set|clr)\d?|__aeabi_(u?[il]div(mod)?|lmul|l[la]s[lr])|__\w+[sd]i[23]"
)


def pooled():
    sketch = Sketch()
    x = sketch.add("AVERAGE_POOL_2D", sketch.operand([1, 5, 5, 8]), filter_height=3, filter_width=2)
    x = sketch.add("MEAN", x, np.int32([1, 2]))
    return sketch.case(sketch.add("SOFTMAX", x, quantization=Quantization.of(1 / 256, -128)))


def resized(length, **options):
    sketch = Sketch(dtype=DType.UINT8)
    x = sketch.operand([1, 4, 4, 5])
    size, same = np.int32([length, length]), x.quantization
    return sketch.case(sketch.add("RESIZE_BILINEAR", x, size, quantization=same, **options))


def halved():
    """Clang for Helium joins such a conversion and power of two wrongly, unless kept from it."""
    sketch = Sketch()
    x = sketch.given(sketch.random(I8, [2, 3, 12, 3]), Quantization.of(0.5, -66))
    real = sketch.add("DEQUANTIZE", x, dtype=F32)
    return sketch.case(
        sketch.add("QUANTIZE", real, dtype=I8, quantization=Quantization.of(0.5, 56))
    )


def unordered():
    """Helium's VCMP for "less" is true of NaN, and Clang takes it to be "greater" swapped."""
    sketch = Sketch(dtype=F32)
    x, y = (sketch.given(np.float32(row)) for row in ([np.nan, 0, 1, -1], [0, np.nan, 2, -2]))
    zero, tests = np.float32([0]), ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    truths = [
        sketch.add(op, *two, dtype=DType.BOOL) for op in tests for two in ((x, zero), (zero, y))
    ]
    return sketch.case(sketch.add("RELU", x), sketch.add("MAXIMUM", x, y), *truths)


def self_compared():
    """Compilers warn of a comparison of a value with itself."""
    sketch = Sketch()
    x, y = sketch.operand([8]), sketch.operand([8], F32)
    truths = [sketch.add(op, t, t, dtype=DType.BOOL) for op in ("LESS", "EQUAL") for t in (x, y)]
    return sketch.case(sketch.add("MAXIMUM", x, x), sketch.add("MINIMUM", y, y), *truths)


def with_stated_shape(op, shape, *operands):
    """Arrays become inputs."""
    sketch = Sketch(dtype=F32)
    inputs = [sketch.given(operand) for operand in operands]
    return sketch.case(*sketch.add_all(op, inputs, [Tensor("result", F32, shape)]))


def with_names(case, names):
    graph = case.model.main
    renamed = {t: replace(t, name=names[n % len(names)]) for n, t in enumerate(graph.tensors)}
    return Case(Model((graph.rewired(renamed),)), case.inputs)


def code_of(source):
    return re.sub(rb"/\*.*?\*/", b"", source, flags=re.DOTALL).split()


STATED = [
    with_stated_shape("FILL", (2, 3), np.int32([2, 3]), np.array(1.5, np.float32)),
    with_stated_shape("RESHAPE", (3, 2), X, np.int32([-1, 2])),
    with_stated_shape("PAD", (3, 6), X, np.int32([[1, 0], [1, 2]])),
    with_stated_shape("SUM", (2,), X, np.int32([-1])),
]
STEERED = [
    Case(counted(3, [X], lambda s, x: [s.add("ADD", x, x)]), [np.array(0, np.int32), X]),
    Case(choice(X, lambda s, x: s.add("RELU", x), lambda s, x: x), [np.array([True]), X - 0.3]),
    Case(accumulator(), [np.float32([1, 2])]),
]


@cache
def integer_job(name, target):
    """Several tests look at each of these."""
    model, inputs = {"net": small_classifier, "pool": pooled, "look_up": look_up}[name]()
    return VerificationJob(generate(model, target_named(target), name), [inputs] * 2)


def test_portable_code_is_clean_with_exactly_its_arena():
    cases = [small_classifier(), dense(F32), with_names(look_up(), HOSTILE), *STEERED, *STATED]
    cases += [resized(16, half_pixel_centers=True), self_compared()]
    assert_exports_agree(cases, "portable", "cc", "-O0")


def test_clang_has_no_warning_either():
    assert_exports_agree([pooled(), STEERED[2], look_up()], "portable", "clang", "-O0", blob=True)


@pytest.mark.parametrize(
    ("target", "compiler", "level"),
    [
        ("cortex-m0", "gcc", "-Os"),
        ("cortex-m4", "gcc", "-O3"),
        ("cortex-m55", "gcc", "-O2"),
        ("cortex-m0", "zig", "-Os"),
        ("cortex-m4", "zig", "-O0"),
        ("cortex-m55", "zig", "-O2"),
        ("rv32imc", "zig", "-O1"),
    ],
)
def test_models_share_one_firmware(target, compiler, level):
    # Floats in software would have zig build its runtime library, which takes long.
    floats = [rounding(), halved(), STEERED[2]] if target in ("cortex-m4", "cortex-m55") else []
    floats += [unordered(), self_compared()] if target == "cortex-m55" else []
    jobs = [integer_job("net", target), integer_job("look_up", target), *jobs_for(floats, target)]
    results = verify(rig_for(target, compiler, level), jobs)
    assert [(result.difference, result.compared) for result in results] == [("", 2)] * len(jobs)
    assert 14_000 / 16 < results[0].instructions < 14_000 * 100
    assert 0 < results[0].stack_bytes < 1024


@pytest.mark.parametrize("target", ["cortex-m0", "cortex-m55", "rv32imc"])
def test_the_measures_follow_the_code(target):
    """300 more instructions of two bytes are just that, in one step."""
    rig = rig_for(target, "zig", "-O1")
    few, many = (
        verify(rig, [patched(look_up(), target, nops)], steps=n > 1, flash=True)[0]
        for n in (1, 301)
        for nops in [f'__asm__ volatile(".rept {n}\\nnop\\n.endr");']
    )
    assert many.instructions - few.instructions == 300
    assert abs(many.flash_bytes - few.flash_bytes - 600) < 16
    assert abs(sum(many.step_instructions) - many.instructions) < 30


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("*(volatile char *)AT(arena, CASE0_ARENA_BYTES) = 0;", "wrote outside its arena"),
        ("*(char *)AT(arena, CASE0_INPUT0_OFFSET + 3) ^= 1;", "differs in 1 of 6 elements"),
    ],
)
def test_wrong_code_is_found_out(statement, said):
    deep = '{ char deep[900]; deep[0] = 0; __asm__ volatile("" : : "r"(deep) : "memory"); }'
    (result,) = verify(
        rig_for("cortex-m4", "zig"), [patched(look_up(), "cortex-m4", deep + statement)]
    )
    assert not result.exact
    assert said in result.difference
    assert 900 <= result.stack_bytes < 1100


def test_bad_operands_come_back_as_the_statuses_that_the_header_explains():
    wrong = [
        look_up((1, 2**32 + 1)),
        Case(STATED[0].model, [np.int32([3, 2]), STATED[0].inputs[1]]),
        Case(STATED[2].model, [X, np.int32([[-1, 2], [2**31 - 1, 4 - 2**31]])]),
    ]
    jobs = jobs_for(wrong, "cortex-m4", runs=1)
    results = verify(rig_for("cortex-m4", "zig"), jobs)
    assert [(r.exact, r.compared, r.runs[0].status) for r in results] == [
        (True, 0, Status.FAULT)
    ] * 3
    headers = [b" ".join(job.code.files[f"case{n}.h"].split()) for n, job in enumerate(jobs)]
    assert b"holds index ?" in headers[0]
    assert b"does not hold [2, 3]. */ CASE1_FAULT_0 = 16" in headers[1]


def test_data_dependent_shapes_are_refused_by_name():
    sketch = Sketch(dtype=F32)
    found = sketch.add("WHERE", sketch.given(np.array([True, False])), dtype=DType.INT64)
    growing = counted(3, [X], lambda s, x: [s.add("CONCATENATION", x, X, axis=0)], dynamic=[0])
    either_axis = with_stated_shape("SUM", (2,), X[:, :2], np.int32([0])).model
    for model, name in (sketch.model(found), "WHERE"), (growing, "WHILE"), (either_axis, "SUM"):
        with pytest.raises(UnsupportedError, match=f"cannot export node 0 {name} .* on the data"):
            generate(model, PORTABLE)


def test_names_change_nothing_but_comments():
    case = small_classifier()
    plain, hostile = (generate(c.model, PORTABLE).files for c in (case, with_names(case, HOSTILE)))
    assert b"#error" in hostile["model.h"]
    for name, content in hostile.items():
        assert code_of(content) == code_of(plain[name])
        assert not re.search(rb"\?\?|[^ -~\n]|\\\n", content)


@pytest.mark.parametrize("target", ["portable", "cortex-m0", "cortex-m4", "cortex-m55", "rv32imc"])
def test_a_model_has_only_its_own_kind_of_arithmetic(target):
    codes = [integer_job(name, target).code for name in ("net", "pool")]
    for code in *codes, generate(resized(16).model, target_named(target)):
        source = code.files[f"{code.plan.name}.c"]
        assert not re.search(rb"\b(float|double|f32)", b" ".join(code_of(source)))
    source = generate(small_classifier(F32).model, target_named(target)).files["model.c"]
    assert not re.search(rb"\b(u?int(8|16|64)_[tm])", b" ".join(code_of(source)))


def test_floats_in_an_integer_model_are_pointed_out():
    assert generate(resized(16).model, PORTABLE).notes == []
    assert "linked for RESIZE_BILINEAR" in generate(resized(7).model, PORTABLE).notes[0]


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("target", ["cortex-m0", "rv32imc"])
def test_an_object_has_no_data_and_needs_no_library(tmp_path, target):
    """These cores have no FPU, so any float arithmetic would be a call."""
    for name in "net", "pool":
        write_folder(tmp_path, integer_job(name, target).code.files)
    write_folder(tmp_path, generate(STEERED[0].model, target_named(target), "loop").files)
    rig_for(target, "zig").toolchain.compile(tmp_path, ["net.c", "pool.c", "loop.c"], ["-O1"])

    def outside(name):
        listing = _run(program("nm"), f"{name}.o", cwd=tmp_path)
        found = (
            symbol for kind, symbol in re.findall(r" (\w) (\S+)\n", listing) if kind not in "trnN"
        )
        return {symbol for symbol in found if not INTEGER_HELPERS.fullmatch(symbol)}

    assert (outside("net"), outside("pool")) == ({"net_run"}, {"pool_run"})
    assert outside("loop") - {"loop_run"} in ({"__aeabi_fadd"}, {"__addsf3"})


USER_PROGRAM = """
#include <stdio.h>
#include "one/adder.h"
#include "two/net.h"

const size_t most = ADDER_ARENA_BYTES > NET_ARENA_BYTES ? ADDER_ARENA_BYTES : NET_ARENA_BYTES;
NET_ALIGNED static unsigned char arena[most];
ADDER_ALIGNED static unsigned char state[ADDER_STATE_BYTES];

int main() {
  for (int turn = 0; turn < 3; turn++) {
    if (turn != 1) adder_reset(state);
    adder_input0(arena)[0] = adder_input0(arena)[1] = 1;
    if (adder_run(arena, state) != ADDER_OK) return 1;
    printf("%g ", adder_output1(arena)[0]);
    if (net_run(arena) != NET_OK || net_run(arena + 1) != NET_BAD_POINTER) return 1;
  }
}
"""


def test_cmake_builds_models_that_share_an_arena_into_a_cpp_program(tmp_path):
    write_folder(tmp_path / "one", generate(accumulator(), PORTABLE, "adder").files)
    write_folder(tmp_path / "two", generate(dense().model, PORTABLE, "net").files)
    (tmp_path / "user.cpp").write_text(USER_PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(user C CXX)\n"
        "add_subdirectory(one)\nadd_subdirectory(two)\nadd_executable(user user.cpp)\n"
        f"target_compile_options(user PRIVATE {' '.join(WARNINGS)})\n"
        "target_link_libraries(user adder_model net_model)\n"
    )
    _run(
        program("cmake"), "-B", "build", f"-DCMAKE_CXX_COMPILER={program('clang++')}", cwd=tmp_path
    )
    _run(program("cmake"), "--build", "build", cwd=tmp_path)
    assert _run(tmp_path / "build" / "user") == "11 12 11 "


@pytest.mark.parametrize(("target", "blob"), [("portable", True), ("host", False)])
def test_the_example_builds_and_prints_what_the_reference_gives(tmp_path, target, blob):
    model, (x,) = dense()
    write_folder(tmp_path, generate(model, target_named(target), blob=blob).files)
    _run(program("cmake"), "-B", "build", f"-DCMAKE_C_FLAGS={' '.join(WARNINGS)}", cwd=tmp_path)
    _run(program("cmake"), "--build", "build", cwd=tmp_path)
    expected = " ".join(map(str, interpret(model, [x * 0])[0].flat))
    assert _run(tmp_path / "build" / "model_example", cwd=tmp_path) == f"output0: {expected}\n"


def test_a_shared_library_has_the_hosts_kernels_and_fuses_no_rounding_away(tmp_path):
    model, inputs = rounding()
    code = generate(model, target_named("host"))
    files = shared_library(code, native_toolchain(code.plan.target, program("cc")))
    write_folder(tmp_path, files)
    arena = np.zeros(code.plan.arena_bytes, np.uint8)
    for slot, array in zip(code.plan.inputs, inputs, strict=True):
        arena[slot.offset :][: slot.size] = array.view(np.uint8)
    assert (
        ctypes.CDLL(tmp_path / next(iter(files))).model_run(arena.ctypes.data_as(ctypes.c_void_p))
        == 0
    )
    assert arena[code.plan.outputs[0].offset :][:4].tolist() == [1] * 4
