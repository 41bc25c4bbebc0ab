"""Exported C under the compiler flags that firmware is commonly built with."""

import subprocess
from functools import cache
from pathlib import Path

import pytest

import roundel
from roundel.errors import VerificationError
from roundel.firmware.code import generate, target_named
from roundel.firmware.folder import write_folder
from roundel.firmware.verify.compare import verify
from roundel.firmware.verify.platform_register import first_write_to_r9
from roundel.firmware.verify.protocol import VerificationJob
from roundel.firmware.verify.runner import VerificationRig
from roundel.lang import F32
from roundel.lang.c.prelude import Prelude, double_literal
from roundel.runtime.host import architecture
from tests.support.firmware import (
    WARNINGS,
    jobs_for,
    look_up,
    patched,
    rig_for,
    rounding,
    whole_matrix,
)
from tests.support.sketch import Sketch
from tests.support.tools import program

#: Each row is one build, so that many flags cost few builds.
COMMON = [
    "-O0 -std=gnu17 -fstack-protector-all -finstrument-functions -ffixed-r9 -fshort-enums",
    "-Og -std=c2x -pg --coverage -fno-omit-frame-pointer -funwind-tables -funsigned-char",
    "-Os -flto -fPIC -mno-unaligned-access -fsigned-char -Wl,--gc-sections",
    "-O3 -std=gnu17 -mpure-code -mfloat-abi=softfp -ffp-contract=fast -fstack-protector-strong",
]
OWN = {
    "gcc": "-fpie -msingle-pic-base -mpic-register=r9 -mno-pic-data-is-text-relative "
    "-fsingle-precision-constant -fsanitize-coverage=trace-pc",
    "zig": "-frwpi -fropi -mbranch-protection=standard -fsanitize-coverage=trace-pc",
}
#: By default each row meets each core and each compiler once. ROUNDEL_EXPORTS=all has every pair.
MATRIX = [
    *(
        pytest.param(target, compiler, flags, marks=[whole_matrix] if (t + c + row) % 2 else [])
        for t, target in enumerate(("cortex-m4", "cortex-m55"))
        for c, compiler in enumerate(OWN)
        for row, flags in enumerate((*COMMON, OWN[compiler]))
    ),
    ("cortex-m4", "gcc", "-mfloat-abi=soft -mslow-flash-data -mlong-calls"),
]


def every_routine():
    """Runs each kind of assembly routine, with an inner loop and with odd sizes."""
    sketch = Sketch()
    x = sketch.weighted("CONV_2D", sketch.operand([1, 3, 5, 27]), [5, 3, 3, 27])
    x = sketch.weighted("DEPTHWISE_CONV_2D", x, [1, 3, 3, 5])
    return sketch.case(x)


@cache
def jobs(target):
    return jobs_for([every_routine(), rounding()], target, runs=1)


def assert_agree(rig, jobs):
    results = verify(rig, jobs)
    assert [(result.difference, result.compared) for result in results] == [("", 1)] * len(jobs)


@pytest.mark.parametrize(("target", "compiler", "flags"), MATRIX)
def test_two_models_in_one_image_are_right_under_common_flags(target, compiler, flags):
    routines = jobs(target)[0].code.files["case0.c"].count(b"NAKED static")
    assert routines == {"cortex-m4": 5, "cortex-m55": 4}[target]
    assert_agree(rig_for(target, compiler, flags=flags.split()), jobs(target))


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_no_product_is_fused_with_a_sum_on_this_machine(compiler):
    flags = ["-O3", "-ffp-contract=fast", "-fstack-protector-all", "-finstrument-functions"]
    rig = VerificationRig.of(target_named("host"), program(compiler), [*flags, *WARNINGS])
    model, inputs = rounding()
    codes = [generate(model, target_named(target), target) for target in ("portable", "host")]
    assert_agree(rig, [VerificationJob(code, [inputs]) for code in codes])


@pytest.mark.parametrize("compiler", ["gcc", "zig"])
def test_the_parts_of_fast_math_are_refused_for_floats_alone(tmp_path, compiler):
    toolchain = rig_for("cortex-m4", compiler).toolchain
    for job in jobs("cortex-m4"):
        write_folder(tmp_path, job.code.files)
    toolchain.compile(tmp_path, ["case0.c"], ["-Ofast", "-w"])
    toolchain.compile(tmp_path, ["case1.c"], ["-O2", "-ffast-math", "-fno-fast-math"])
    parts = [
        "-ffast-math",
        "-funsafe-math-optimizations",
        "-ffinite-math-only",
        "-fassociative-math -fno-signed-zeros -fno-trapping-math",
        "-freciprocal-math",
        "-fno-signed-zeros",
        "-ffast-math -fno-finite-math-only",
        *(["-fno-honor-nans", "-fno-honor-infinities"] if compiler == "zig" else []),
    ]
    for flags in parts:
        with pytest.raises(VerificationError, match="change the results"):
            toolchain.compile(tmp_path, ["case1.c"], ["-O2", *flags.split()])
    if compiler == "zig":
        with pytest.raises(VerificationError, match="use of NaN"):
            toolchain.compile(tmp_path, ["case1.c"], ["-O0", "-fno-honor-nans"])


@pytest.mark.skipif(architecture() != "x86_64", reason="only x86 has VFMADDSUB")
def test_gcc_does_not_vectorize_a_complex_product_into_a_fused_one():
    prelude = Prelude()
    rounded = prelude.rounded(F32)
    source = f"""{prelude}
    void rotate(float *restrict y, const float *restrict x, const float *restrict w) {{
      for (int i = 0; i < 64; i += 2) {{
        y[i] = {rounded}(x[i] * w[i]) - {rounded}(x[i + 1] * w[i + 1]);
        y[i + 1] = {rounded}(x[i + 1] * w[i]) + {rounded}(x[i] * w[i + 1]);
      }}
    }}"""
    command = program("gcc"), "-O3", "-march=haswell", "-S", "-xc", "-", "-o", "-"
    listing = subprocess.run(command, input=source, text=True, capture_output=True).stdout
    assert "vmul" in listing
    assert "vfm" not in listing


def test_a_double_constant_keeps_its_precision(tmp_path):
    source = f"int main(void) {{ return {double_literal(0.1)} == (double)0.1f; }}"
    command = program("gcc"), "-fsingle-precision-constant", "-xc", "-", "-o", tmp_path / "a"
    subprocess.run(command, input=source, text=True, check=True)
    assert subprocess.run(tmp_path / "a").returncode == 0


@pytest.mark.parametrize(("compiler", "flag"), [("gcc", "-ffixed-r9"), ("zig", "-frwpi")])
def test_a_reserved_r9_may_not_be_written_even_if_it_is_restored(compiler, flag):
    borrow = '__asm__ volatile("mov ip, r9; movw r9, #1; mov r9, ip" : : : "ip");'
    job = patched(look_up(), "cortex-m4", borrow)
    assert_agree(rig_for("cortex-m4", compiler), [job])
    with pytest.raises(VerificationError, match=r"case0_run in case0\.c writes it: movw r9, #1"):
        verify(rig_for("cortex-m4", compiler, flags=[flag, "-flto"]), [job])


def test_writes_to_r9_are_told_from_reads():
    writes = "mov r9, r0|ldr sb, [r0]|pop {r4-r11}|ldm r0!, {r8, r9}|stm r9!, {r0}|ldrd r8, [sp]"
    writes += "|umull r0, r9, r1, r2|ldr r0, [r9], #4|str r0, [r9, #4]!|1: add r9, r0|ADD R9, R0"
    reads = "ldr r3, [r9, r3]|add r0, r9|mov r3, r9|push {r9}|str r9, [r0]|pop {r4-r8, r10}"
    reads += '|bl r9_run|nop @ r9|.ascii "a; mov r9, r0"|.save {r9}'
    assert [line for line in writes.split("|") if not first_write_to_r9(line)] == []
    assert [line for line in reads.split("|") if first_write_to_r9(line)] == []


def test_the_command_builds_with_the_users_flags_and_hooks(dense_cli):
    """Paths are the user's, and their own hook takes the place of the harness's."""
    rig_for("cortex-m4", "gcc")
    options = {"target": "cortex-m4", "verify": True, "compiler": "gcc"}
    line = "export model.tflite -o out --target cortex-m4 --verify --compiler gcc --json"
    report = dense_cli(f"{line} --cflags=-fstack-protector-all").json
    assert (report["exact"], report["cflags"]) == (True, ["-O2", "-fstack-protector-all"])
    Path("my hooks.h").write_text(
        "__attribute__((no_instrument_function, noinline))\n"
        "void __cyg_profile_func_enter(void *f, void *c) { __builtin_trap(); }\n"
    )
    flags = "-finstrument-functions -include 'my hooks.h'"
    with pytest.raises(VerificationError, match=r"HardFault .* in __cyg_profile_func_enter"):
        roundel.export("model.tflite", "out", cflags=flags, **options)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"cflags": "-Os"}, "add --verify or --shared"),
        ({"cflags": "-D'", "verify": True}, "No closing quotation"),
        ({"cflags": [2], "verify": True}, "must be text or a list of flags"),
    ],
)
def test_flags_that_cannot_be_used_are_refused(cli, options, said):
    with pytest.raises(roundel.OptionError, match=said):
        roundel.export("model.tflite", "out", **options)
    assert not Path("out").exists()
