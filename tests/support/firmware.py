"""Exports cases, links them into one program, and runs it on a board or under the sanitizers."""

import os

import numpy as np
import pytest

from roundel.firmware.code import generate, target_named
from roundel.firmware.verify.boards import BOARDS
from roundel.firmware.verify.compare import verify
from roundel.firmware.verify.protocol import VerificationJob
from roundel.firmware.verify.runner import VerificationRig
from roundel.ir import DType
from tests.support.sketch import F32, I8, Sketch
from tests.support.tools import package, program

WARNINGS = ("-Wall", "-Wextra", "-Wpedantic", "-Werror")
_UNDEFINED = "-fsanitize=undefined,float-cast-overflow"
#: Clang's traps need no library, which Debian packs apart from the compiler.
_SANITIZERS = {
    "cc": ("-fsanitize=address", _UNDEFINED, "-fno-sanitize-recover=all"),
    "clang": (_UNDEFINED, "-fsanitize-trap=all"),
}

whole_matrix = pytest.mark.skipif(
    os.environ.get("ROUNDEL_EXPORTS") != "all",
    reason="slow; set ROUNDEL_EXPORTS=all",
)


def rig_for(target, compiler=None, level="-O2", flags=()):
    """`compiler` is zig or gcc for a board. Elsewhere it is cc or clang, with the sanitizers."""
    flags = ("-std=c99", level, *WARNINGS, *flags)
    if target in BOARDS:
        program(BOARDS[target].emulator)
        program(BOARDS[target].gcc_name) if compiler == "gcc" else package("ziglang")
    else:
        flags += _SANITIZERS[compiler or "cc"]
        compiler = program(compiler or "cc")
    return VerificationRig.of(target_named(target), compiler, flags)


def jobs_for(cases, target, runs=2, **options):
    """Each case is a model and its inputs. The options are those of `generate`."""
    return [
        VerificationJob(
            generate(model, target_named(target), f"case{number}", **options), [inputs] * runs
        )
        for number, (model, inputs) in enumerate(cases)
    ]


def patched(case, target, statement):
    """A job whose run begins with the statement."""
    (job,) = jobs_for([case], target, runs=1)
    source = job.code.files["case0.c"].replace(b"  STEP(0);", b"  STEP(0);" + statement.encode())
    return job._replace(code=job.code._replace(files=job.code.files | {"case0.c": source}))


def assert_exports_agree(cases, target, compiler=None, level="-O2", **options):
    """Returns a Verification for each case."""
    results = verify(rig_for(target, compiler, level), jobs_for(cases, target, **options))
    for case, result in zip(cases, results, strict=True):
        assert result.exact, f"{result.difference}\n{case!r}"
        assert result.compared, f"{result.refusal}\n{case!r}"
    return results


def dense(dtype=I8, seed=0):
    sketch = Sketch(seed, dtype)
    return sketch.case(sketch.weighted("FULLY_CONNECTED", sketch.operand([1, 24]), [5, 24]))


def look_up(ids=(1, 4)):
    sketch = Sketch()
    return sketch.case(sketch.add("GATHER", sketch.operand([5, 3]), sketch.given(np.int64(ids))))


def rounding():
    """A product and sum that a fused multiply-add would round differently."""
    sketch = Sketch(dtype=F32)
    a, b = (sketch.given(np.float32([n] * 4)) for n in (1 + 2**-12, -1 - 2**-11))
    total = sketch.add("ADD", sketch.add("MUL", a, a), b)
    return sketch.case(sketch.add("EQUAL", total, np.float32([0]), dtype=DType.BOOL))
