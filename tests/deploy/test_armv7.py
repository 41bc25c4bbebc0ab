"""Packages for 32-bit Arm run from C under QEMU, in both float ABIs."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel.deploy import sdk
from roundel.deploy.platforms import platform_named
from roundel.ir import DType, Symbol
from tests.deploy.library import DRIVER, Driver, checked
from tests.support import tools
from tests.support.engines import assert_agree, interpret
from tests.support.models.networks import small_classifier
from tests.support.sketch import F32, Sketch
from tests.support.standalone import side_by_side

PLATFORM = {"platform": "armv7-linux", "target": ()}


def with_helpers():
    """Returns a case whose divisions and conversions call the compiler's run-time helpers."""
    s = Sketch(dtype=F32)
    wide, narrow = s.given(np.int64([2**40 + 5, -(2**35)])), s.given(np.int32([2**30, -77]))
    floats = s.given(np.float32([3e12, -2.5]))
    outputs = [
        s.add("FLOOR_DIV", x, s.given(np.array([7, 9], x.dtype.numpy))) for x in (wide, narrow)
    ]
    casts = s.add("CAST", wide, dtype=F32), s.add("CAST", floats, dtype=DType.INT64)
    return s.case(*outputs, *casts, s.add("FLOOR", floats))


@pytest.fixture(scope="module")
def case():
    return side_by_side([small_classifier(), with_helpers()])


@pytest.fixture(scope="module")
def arm_package(built_once, case):
    def fill(folder):
        roundel.compile(roundel.Model(case.model), folder / "package", threads=2, **PLATFORM)

    return built_once("armv7-package", fill) / "package"


def assert_runs(api, package, case):
    for threads, batch in ((1, 1), (2, 30)):
        api.open(package, threads)
        images = np.random.default_rng(batch).integers(-128, 128, (batch, 9, 7, 3), np.int8)
        inputs = images, *case.inputs[1:]
        assert api.target == "armv7-neon"
        assert_agree(api.run(*inputs), interpret(case.model, inputs))


def test_dynamic_shapes_and_threads(start, arm_package, case):
    with start("cortex-a15") as api:
        assert_runs(api, arm_package, case)


def test_a_cpu_without_neon_is_told_so(start, arm_package):
    with start("cortex-a15,neon=off") as api:
        api.ok("create_session")
        assert "has no NEON" in api.failure("load_model_from_file", arm_package).text


def test_a_size_that_would_wrap_at_32_bits_is_refused(start, compiled):
    s = Sketch(dtype=F32)
    x = s.operand([Symbol("rows", 3).dim, 1])
    model = s.model(s.add("ADD", x, np.zeros((1, 2**15), np.float32)))
    with start("cortex-a15") as api:
        api.open(compiled(model, **PLATFORM))
        api.set_inputs(np.zeros((2**17, 1), np.float32))
        assert "to stay within 1 GiB" in api.failure("run").text


def test_only_32_bit_arm_has_a_choice_of_float_abi():
    with pytest.raises(roundel.OptionError, match="only one float ABI"):
        platform_named("aarch64-linux").with_float_abi("softfp")
    with pytest.raises(roundel.OptionError, match="softfp"):
        platform_named("armv7-linux").with_float_abi("soft")


@pytest.mark.skipif(not os.environ.get("ROUNDEL_PACKAGES"), reason="ROUNDEL_PACKAGES is not set")
@pytest.mark.parametrize(
    ("abi", "system", "marked"),
    [("hard", "arm-linux-gnueabihf", "hard-float"), ("softfp", "arm-linux-gnueabi", "soft-float")],
)
def test_zig_builds_each_float_abi_for_one_package(
    tmp_path, arm_package, case, abi, system, marked
):
    platform = platform_named("armv7-linux").with_float_abi(abi)
    sdk.write_sdk(tmp_path, platform)
    shared, libc = tmp_path / "lib" / sdk.SHARED, Path("/usr", system)
    assert shared.stat().st_size < 200_000
    assert re.findall(r"(\S+) ABI\n", checked([tools.program("readelf"), "-h", shared])) == [marked]
    zig = sdk.require_zig("this test"), "cc", "-target", platform.zig_target, *platform.zig_flags
    checked([*zig, "-O1", "-Iinclude/nnfw", DRIVER, shared, "-o", "driver"], tmp_path)
    emulator = tools.program("qemu-arm"), "-cpu", "cortex-a15", "-L", libc
    command = [*emulator, "-E", f"LD_LIBRARY_PATH={shared.parent}", tmp_path / "driver"]
    with Driver(command, tmp_path) as api:
        assert_runs(api, arm_package, case)
