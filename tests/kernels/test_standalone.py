"""Runs the kernels as C under ASan and UBSan, and on emulated AArch64."""

import itertools
import zlib

import numpy as np
import pytest
from hypothesis import settings

from roundel.compiler.entry import program_functions
from roundel.compiler.pipeline import compile_declared
from roundel.lang.print_llvm import print_llvm
from roundel.lang.targets import TARGETS
from roundel.ops.core.linking import link
from roundel.runtime.codegen.jit import compile_object
from tests.support.cases import FAMILIES, examples
from tests.support.engines import HOST_TARGETS, assert_agree, interpret
from tests.support.models.networks import networks, small_classifier
from tests.support.sketch import F32, I8, Sketch
from tests.support.standalone import (
    ARM_CPUS,
    ProgramFailedError,
    run_as_c,
    run_on_emulated_arm,
    side_by_side,
)

# Starting a C compiler is the cost here, so each program holds cases of many families.
_STRATEGIES = [*FAMILIES.values(), networks(F32), networks(I8)]
SUITES = 4
#: A thorough run makes more programs.
ROUNDS = range(max(settings().max_examples // 100, 1))


def suite_of(number, salt):
    """A case of each family in the suite that is one program, with no host step."""
    seed = zlib.crc32(repr(salt).encode())
    cases = [case for s in _STRATEGIES[number::SUITES] for case in examples(s, 1, seed)]
    return side_by_side([c for c in cases if compile_declared(link(c.model), TARGETS["portable"])])


def round_robin(ways):
    """A quick run builds each suite in one way or a few, so that each way has one.

    A thorough run builds each in all.
    """
    pairs = [(suite, number) for suite in range(SUITES) for number in range(len(ways))]
    every, count = not settings().derandomize, min(SUITES, len(ways))
    return [(s, ways[n]) for s, n in pairs if every or (s - n) % count == 0]


@pytest.mark.parametrize(("suite", "target"), round_robin(HOST_TARGETS))
def test_c_is_clean_and_equals_reference(suite, target):
    for case in (suite_of(suite, (target, n)) for n in ROUNDS):
        assert_agree(run_as_c(*case, target), interpret(*case))


@pytest.mark.parametrize(
    ("suite", "way"),
    round_robin(list(itertools.product(ARM_CPUS, ["llvm", "c"]))),
)
def test_arm_equals_reference(suite, way):
    target, printer = way
    for case in (suite_of(suite, (target, printer, n)) for n in ROUNDS):
        assert_agree(run_on_emulated_arm(*case, target, printer), interpret(*case))


def test_c_reports_a_bad_index_without_reading_through_it():
    sketch = Sketch()
    output = sketch.add("GATHER", sketch.operand([5, 3]), sketch.given(np.array([1, 2**40])))
    with pytest.raises(ProgramFailedError) as failure:
        run_as_c(*sketch.case(output), "portable")
    assert failure.value.args == (1, 2**40, 0, 5)


def test_the_sanitizer_sees_a_read_past_an_input():
    sketch = Sketch()
    model, (x,) = sketch.case(sketch.add("RELU", sketch.operand([40])))

    class Shortened(np.ndarray):
        def tobytes(self):
            return super().tobytes()[:-1]

    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        run_as_c(model, [x.view(Shortened)], HOST_TARGETS[0])


@pytest.mark.parametrize("target", ["avx512-vnni", "avx512", "avx2-vnni", "avx2"])
def test_x86_code_compiles_whatever_the_host(target):
    functions = program_functions(compile_declared(small_classifier().model.main, TARGETS[target]))
    assert compile_object(print_llvm(functions), TARGETS[target].isa, cross=True)
