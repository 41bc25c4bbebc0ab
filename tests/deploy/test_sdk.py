"""`roundel sdk` writes what CMake, pkg-config and C++ programs need."""

import os
import re
from dataclasses import replace

import pytest

from roundel.deploy import sdk
from roundel.deploy.platforms import platform_named
from roundel.lang.targets import TARGETS
from roundel.runtime.codegen.jit import compile_assembly
from tests.deploy.library import checked
from tests.support import tools
from tests.support.cli import command_runner
from tests.support.tools import program

SHAPE = "output 0 has the shape [1, 10]\n"


@pytest.fixture
def folder(host_library, tmp_path, monkeypatch):
    """An SDK whose libraries GCC built, since Zig takes long to set up for a C library."""
    libraries = [(host_library / name).read_bytes() for name in (sdk.SHARED, sdk.STATIC)]
    monkeypatch.setattr(sdk, "_build", lambda *_: libraries)
    sdk.write_sdk(tmp_path / "sdk", platform_named(None))
    return tmp_path / "sdk"


def test_the_example_builds_with_cmake(folder, package):
    checked([program("cmake"), "-S", "example", "-B", "build"], folder)
    checked([program("cmake"), "--build", "build"], folder)
    assert checked([folder / "build/example", package]) == SHAPE


def test_the_example_links_statically_with_pkg_config(folder, package):
    query = [program("pkg-config"), "--cflags", "--libs", "--static", "lib/pkgconfig/nnfw.pc"]
    flags = checked(query, folder).split()
    checked([program("gcc"), "-static", "example/example.c", *flags, "-o", "program"], folder)
    assert checked([folder / "program", package]) == SHAPE


def test_the_headers_are_cxx_too(folder):
    headers = "".join(f"#include <nnfw/{path.name}>\n" for path in folder.glob("include/nnfw/*"))
    source = f'{headers}static_assert(nnfw_train_info().batch_size == 1, "as in ONE");'
    flags = "-std=c++11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only", "-Iinclude"
    checked([program("g++"), *flags, "-xc++", "-"], folder, input=source)


@pytest.mark.parametrize(("platform", "is_used"), [("linux", True), ("android", False)])
def test_code_for_android_leaves_its_reserved_register_alone(platform, is_used):
    loads = "".join(f"%v{n} = load volatile i64, ptr %p\n" for n in range(26))
    stores = "".join(f"store volatile i64 %v{n}, ptr %p\n" for n in range(26))
    isa = replace(TARGETS["neon"].isa, triple=platform_named(f"aarch64-{platform}").triple)
    source = f"define void @crowded(ptr %p) {{\n{loads}{stores}ret void\n}}"
    assert ("x18" in compile_assembly(source, isa, cross=True)) == is_used


def test_the_library_for_android_links(tmp_path, monkeypatch, capfd):
    tools.package("ziglang")
    cli = command_runner(tmp_path, monkeypatch, capfd)
    assert "lib/libnnfw-dev.a" in cli("sdk -o sdk --platform aarch64-android --json").json["files"]
    path = tmp_path / "sdk/lib" / sdk.SHARED
    assert path.stat().st_size < 200_000
    listing = checked([program("readelf"), "-W", "--dynamic", "--segments", "--dyn-syms", path])
    assert re.findall(r"NEEDED.*\[(.*)\]", listing) == ["libc.so", "libm.so"]
    assert set(re.findall(r"LOAD .* (0x\w+)\n", listing)) == {"0x4000"}
    assert "UND bcmp" not in listing
    # Android keeps its shadow call stack in this register.
    assert not re.search(r"\b[xw]18\b", checked([program("aarch64-linux-gnu-objdump"), "-d", path]))
    # Of the C library's private names, Bionic has these.
    private = set(re.findall(r"UND (__\w+)", listing))
    assert private <= {"__errno", "__sched_cpucount", "__stack_chk_fail", "__stack_chk_guard"}


@pytest.mark.skipif(not os.environ.get("ROUNDEL_PACKAGES"), reason="ROUNDEL_PACKAGES is not set")
def test_zig_builds_the_library_for_this_machine(tmp_path, package):
    sdk.write_sdk(tmp_path, platform_named(None))
    for name in (sdk.SHARED, sdk.STATIC):
        assert (tmp_path / "lib" / name).stat().st_size < 200_000
        linking = f"lib/{name}", "-lm", f"-Wl,-rpath,{tmp_path / 'lib'}", "-o", "program"
        checked([program("gcc"), "-Iinclude/nnfw", "example/example.c", *linking], tmp_path)
        assert checked([tmp_path / "program", package]) == SHAPE
