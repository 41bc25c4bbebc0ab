"""An instruction set and its kernels can be registered from outside the package."""

from copy import deepcopy

import numpy as np
import pytest

import roundel
from roundel.compiler.fusion import fuse
from roundel.kernels.arithmetic.formulas import add
from roundel.kernels.gemm.microkernels import selection
from roundel.kernels.gemm.microkernels.base import Microkernel
from roundel.kernels.lowering import registry
from roundel.kernels.lowering.registry import expression_candidate, lowering_candidate
from roundel.kernels.map import Map
from roundel.lang.targets import TARGETS, Isa, register_host
from roundel.ops.core.linking import link
from roundel.ops.math.elementwise import Mul
from roundel.ops.nn.matmul import FullyConnected
from roundel.runtime.host import choose_target
from tests.support.engines import assert_native_agrees
from tests.support.sketch import F32, Sketch


class Toy(Isa):
    pass


def is_toy(isa):
    return isinstance(isa, Toy)


@pytest.fixture(autouse=True)
def toy(monkeypatch, code_cache):
    """Registers the toy instruction set, and undoes every registration afterwards."""
    for name in ("_LOWERING_CANDIDATES", "_EXPRESSION_CANDIDATES"):
        monkeypatch.setattr(registry, name, deepcopy(getattr(registry, name)))
    monkeypatch.setattr(selection, "FLOAT_MICROKERNELS", deepcopy(selection.FLOAT_MICROKERNELS))
    yield register_host(Toy("toy", rank=5))
    del TARGETS["toy"]


def dense_layer():
    sketch = Sketch(dtype=F32)
    return sketch.case(sketch.weighted("FULLY_CONNECTED", sketch.operand([2, 4]), [4, 4]))


def run(case, target):
    return roundel.Session(roundel.Model(case.model), target=target).run(*case.inputs)[0]


def adding(number):
    """Returns a deliberately wrong lowering, whose result shows that it ran."""
    return lambda op, context: [Map.of(context.epilogue(add(context.view(op.x), number)))]


def test_the_rank_decides_the_default(toy):
    assert (
        list(TARGETS).index("neon") < list(TARGETS).index("toy") < list(TARGETS).index("portable")
    )
    fastest = register_host(Toy("toy", rank=1000))
    assert choose_target(None).isa is fastest


def test_the_highest_candidate_that_accepts_is_chosen_on_its_isa_alone():
    lowering_candidate(FullyConnected, priority=1, isa=is_toy)(adding(1.0))
    lowering_candidate(FullyConnected, priority=2, isa=is_toy)(adding(2.0))
    lowering_candidate(FullyConnected, priority=3, isa=is_toy)(lambda op, context: None)
    lowering_candidate(FullyConnected, priority=4, isa=is_toy, when=lambda op: False)(adding(4.0))
    case = dense_layer()
    np.testing.assert_array_equal(run(case, "toy"), case.inputs[0] + np.float32(2))
    assert_native_agrees(*case, ["portable"])


def test_the_default_rule_runs_if_every_candidate_declines():
    asked = []
    lowering_candidate(FullyConnected, priority=1, isa=is_toy)(lambda op, _: asked.append(op))
    assert_native_agrees(*dense_layer(), ["toy"])
    assert asked


def test_a_candidate_can_forbid_epilogue_fusion():
    sketch = Sketch(dtype=F32)
    layer = sketch.weighted("FULLY_CONNECTED", sketch.operand([2, 4]), [4, 4])
    graph = link(sketch.case(sketch.add("TANH", layer)).model)
    lowering_candidate(FullyConnected, priority=1, isa=is_toy, fuses_epilogue=False)(adding(1.0))
    assert [len(fuse(graph, TARGETS[name])) for name in ("portable", "toy")] == [1, 2]


def test_an_expression_candidate_is_chosen():
    expression_candidate(Mul, priority=99, isa=is_toy)(lambda op, target, a, b: add(a, b))
    sketch = Sketch(dtype=F32)
    case = sketch.case(sketch.add("MUL", sketch.operand([3]), sketch.operand([3])))
    np.testing.assert_array_equal(run(case, "toy"), np.add(*case.inputs))
    np.testing.assert_array_equal(run(case, "portable"), np.multiply(*case.inputs))


def test_a_microkernel_candidate_generates_the_inner_loop():
    calls = []

    @selection.FLOAT_MICROKERNELS.register(priority=1, isa=is_toy)
    class ToyMicrokernel(Microkernel):
        def accumulate(self, *operands):
            calls.append(self.isa.name)
            return super().accumulate(*operands)

    assert_native_agrees(*dense_layer(), ["portable", "toy"])
    assert set(calls) == {"toy"}
