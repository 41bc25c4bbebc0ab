"""Checks that both printers compute what the kernel language records."""

import ctypes
import operator
import subprocess

import numpy as np
import pytest

from roundel.lang import (
    F32,
    I8,
    I16,
    I32,
    I64,
    INDEX,
    U8,
    U32,
    Builder,
    Pointer,
    concatenate,
    maximum,
    select,
)
from roundel.lang.print_c import print_c
from roundel.lang.print_llvm import print_llvm
from roundel.lang.targets import DEVICES, TARGETS
from roundel.runtime.codegen.jit import Library, compile_object
from tests.support.engines import HOST_TARGETS
from tests.support.standalone import STRICT
from tests.support.tools import program

TYPES = {
    "int8": I8,
    "uint8": U8,
    "int16": I16,
    "int32": I32,
    "uint32": U32,
    "int64": I64,
    "float32": F32,
}


@pytest.fixture(params=["llvm", "c"])
def execute(request, tmp_path):
    """Records `body(builder, *pointers)` and runs it on the arrays, which it may change."""

    def run(body, *arrays, isa=TARGETS["portable"].isa):
        f = Builder("main_function", exported=True)
        body(f, *(Pointer(f.parameter("p", TYPES[array.dtype.name].pointer)) for array in arrays))
        f.return_(0)
        if request.param == "llvm":
            library = Library([compile_object(print_llvm([f.function]), isa)], ["main_function"])
            function = ctypes.CFUNCTYPE(ctypes.c_int)(library.address("main_function"))
        else:
            shared = tmp_path / f"{len(list(tmp_path.iterdir()))}.so"
            command = [
                program("cc"),
                *STRICT,
                *isa.c_flags,
                "-O2",
                "-shared",
                "-fPIC",
                "-xc",
                "-",
                "-o",
                shared,
            ]
            subprocess.run(command, input=print_c([f.function]), text=True, check=True)
            function = ctypes.CDLL(shared).main_function
        return function(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))

    return run


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64"])
def test_integer_arithmetic_wraps_as_in_numpy(execute, dtype, lanes, rng):
    info = np.iinfo(dtype)
    a, b = rng.integers(info.min, info.max, (2, 64), dtype, endpoint=True)
    a[:2], b[:2] = (info.min, info.max), (info.max, info.max)
    shared = [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor]
    shared += [lambda x, _: x << 3, lambda x, _: x >> 3, lambda x, _: ~x, lambda x, _: -x]
    recorded = [
        *shared,
        maximum,
        lambda x, y: select(x <= y, x, 5),
        lambda x, y: (x > y).to(x.type.scalar),
    ]
    expected = [*(f(a, b) for f in shared), np.maximum(a, b), np.where(a <= b, a, 5), a > b]
    results = np.zeros((len(recorded), 64), dtype)

    def body(f, x, y, out):
        with f.loop(0, 64, lanes) as i:
            for row, compute in enumerate(recorded):
                (out + i + 64 * row).store(compute((x + i).load(lanes), (y + i).load(lanes)))

    execute(body, a, b, results)
    np.testing.assert_array_equal(results, expected)


def test_partial_loads_and_stores_touch_only_their_lanes(execute):
    out = np.full(12, -1, np.int32)

    def body(_, x, out):
        loaded = x.load(3, lanes=8)
        out.store(loaded + 10, 5)
        (out + 6).store(concatenate([loaded.lane(2), loaded.lane(0)]).shuffle([0, 1, 1, 0]), 3)

    execute(body, np.int32([1, 2, 3]), out)
    assert out.tolist() == [11, 12, 13, 10, 10, -1, 3, 1, 1, -1, -1, -1]


def test_loops_branches_variables_tables_and_early_return(execute):
    def body(f, limit, out):
        total = f.variable(f.constant(I32, 0))
        with f.loop(0, limit.load().to(INDEX)) as i:
            entry = (f.table(I32, [5, -7, 9, 0]) + i).load()
            with f.when(entry.equals(0)):
                f.return_(42)
            with f.otherwise():
                total.value += entry // 2
        out.store(total.value)

    for limit, status, total in ((0, 0, 0), (3, 0, 2 - 3 + 4), (4, 42, -1)):
        out = np.int32([-1])
        assert (execute(body, np.int32([limit]), out), out[0]) == (status, total)


@pytest.mark.parametrize("name", [name for name in HOST_TARGETS if name != "portable"])
def test_a_targets_instructions_equal_the_portable_definitions(execute, name, rng):
    isa = TARGETS[name].isa
    portable, lanes = type(TARGETS["portable"].isa), isa.lanes
    words = rng.integers(-(2**31), 2**31, (64, 4, lanes), np.int32) >> rng.integers(
        0, 31, (64, 4, lanes), np.int32
    )
    results = np.zeros((2, 64, 6, lanes), np.int32)

    def body(f, source, out):
        with f.loop(0, 64) as row:
            a, b, c, d = ((source + row * (4 * lanes) + n * lanes).load(lanes) for n in range(4))
            for side, kind in enumerate((type(isa), portable)):
                computed = [
                    kind.dot(isa, a, b.bitcast(isa.dot_input or I8), c.bitcast(I8)),
                    kind.pair_dot(isa, a, b.bitcast(I16), c.bitcast(I16)),
                    kind.narrow(isa, [a, b, c, d], I8),
                    kind.narrow(isa, [a, b, c, d], U8),
                    kind.high_multiply(isa, a, b & (2**31 - 1)),
                    kind.rounding_shift(isa, a, b & 31),
                ]
                for number, value in enumerate(computed):
                    (out + row * (6 * lanes) + (side * 64 * 6 + number) * lanes).store(
                        value.bitcast(I32)
                    )

    execute(body, words, results, isa=isa)
    assert results.any(axis=(0, 1, 3)).all()
    np.testing.assert_array_equal(*results)


def test_a_recorded_value_cannot_steer_python():
    with pytest.raises(TypeError, match="not known yet"):
        bool(Builder("f").parameter("x", I32) > 0)


def test_only_identifiers_can_name_things():
    with pytest.raises(AssertionError):
        Builder("*/ #error")


@pytest.mark.parametrize(
    ("name", "elf_machine"),
    [("cortex-m0", 40), ("cortex-m4", 40), ("cortex-m55", 40), ("rv32imc", 243)],
)
def test_llvm_follows_the_triple_and_pointer_width_of_a_device(name, elf_machine):
    f = Builder("ramp", exported=True)
    output = Pointer(f.parameter("output", I32.pointer))
    with f.loop(0, f.parameter("count", INDEX)) as i:
        (output + i).store(i.to(I32))
    f.return_(0)
    isa = DEVICES[name].isa
    source = print_llvm([f.function], isa)
    assert "i64" not in source
    assert "i64" in print_llvm([f.function])
    elf = compile_object(source, isa, cross=True)
    is_32_bit = elf[4] == 1
    assert is_32_bit
    assert int.from_bytes(elf[18:20], "little") == elf_machine


@pytest.mark.parametrize("limit", [0, 1, 7])
def test_a_limit_masks_a_load_and_a_store(limit, execute):
    def body(f, x, loaded, stored, count):
        lanes = count.load().to(INDEX)
        loaded.store(x.load(8, limit=lanes))
        stored.store(x.load(8), limit=lanes)

    x = np.arange(1, 9, dtype=np.float32)
    loaded, stored = np.full((2, 8), -1, np.float32)
    execute(body, x, loaded, stored, np.array([limit], np.int32))
    assert loaded.tolist() == [*x[:limit], *[0] * (8 - limit)]
    assert stored.tolist() == [*x[:limit], *[-1] * (8 - limit)]
