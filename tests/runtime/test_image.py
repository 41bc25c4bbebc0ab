"""A linked image runs without LLVM, on every architecture, and loads from C as well."""

import subprocess
from pathlib import Path

import pytest

import roundel
from roundel.lang.targets import TARGETS
from roundel.runtime import image, library
from roundel.runtime.codegen import linker
from roundel.runtime.codegen.jit import compile_object
from roundel.runtime.host import architecture
from tests.support.engines import assert_agree, interpret
from tests.support.models.networks import small_classifier
from tests.support.tools import program

#: Reads data of every size beyond the first page, calls another object, and passes an import on.
CALLER = """
@table = internal constant [3000 x i32] [i32 0, i32 0, i32 0, i32 5000, TAIL]
declare i32 @other(i32)
declare i32 @twice(i32)
define i32 @entry(i32 %x) {
  %place = getelementptr i32, ptr @table, i32 %x
  %found = load volatile i32, ptr %place
  %called = call i32 @other(i32 %found)
  %result = tail call i32 @twice(i32 %called)
  ret i32 %result
}
""".replace("TAIL", ", ".join(["i32 1"] * 2996))
CALLEE = """
@byte = internal constant i8 1
@half = internal constant i16 20
@word = internal constant i32 300
@long = internal constant i64 40000
@vector = internal constant <4 x i32> <i32 0, i32 0, i32 600000, i32 0>
define i32 @other(i32 %x) {
  %a = load volatile i8, ptr @byte
  %b = load volatile i16, ptr @half
  %c = load volatile i32, ptr @word
  %d = load volatile i64, ptr @long
  %e = load volatile <4 x i32>, ptr @vector
  %a32 = zext i8 %a to i32
  %b32 = zext i16 %b to i32
  %d32 = trunc i64 %d to i32
  %e32 = extractelement <4 x i32> %e, i32 2
  %1 = add i32 %x, %a32
  %2 = add i32 %1, %b32
  %3 = add i32 %2, %c
  %4 = add i32 %3, %d32
  %5 = add i32 %4, %e32
  ret i32 %5
}
"""


@pytest.mark.parametrize(
    ("target", "abi"), [("avx2", "gnu"), ("neon", "gnu"), ("armv7-neon", "gnueabihf")]
)
def test_c_loads_an_image(target, abi, tmp_path):
    isa = TARGETS[target].isa
    machine = isa.architecture
    objects = [compile_object(source, isa, cross=True) for source in (CALLER, CALLEE)]
    is_native = machine == architecture()
    compiler = program("cc" if is_native else f"{machine}-linux-{abi}-gcc")
    loader = Path(__file__).with_name("image_loader.c")
    subprocess.run([compiler, "-static", loader, "-o", tmp_path / "loader"], check=True)
    command = [*([] if is_native else [program(f"qemu-{machine}")]), tmp_path / "loader"]
    printed = subprocess.check_output(command, input=linker.link_image(objects, ["entry"]))
    assert int(printed) == 2 * 645_321


def test_writable_data_is_left_to_llvm():
    objects = [compile_object("@count = global i32 1", TARGETS["portable"].isa)]
    assert library.prelink(objects, []) == objects


def test_another_version_is_refused():
    content = image.encode(62, b"code", {"a": 1}, {"b": 2})
    assert image.decode(content) == (b"code", {"a": 1}, {"b": 2})
    with pytest.raises(roundel.RoundelError, match="version 1"):
        image.decode(content[:8] + b"\2" + content[9:])


def test_other_systems_cache_object_files(compiles, monkeypatch):
    def refuse(*_):
        raise linker.LinkError

    monkeypatch.setattr(linker, "link_image", refuse)
    model, inputs = small_classifier()
    for _ in range(2):
        assert_agree(roundel.Session(roundel.Model(model)).run(*inputs), interpret(model, inputs))
    assert len(compiles) == 1
