"""Checks that the differential fuzzer passes the product, and catches small errors."""

import signal

import numpy as np
import pytest

from fuzz.differential.campaign import Campaign
from fuzz.differential.case import Case
from fuzz.differential.engines import Engine, available_engines
from fuzz.differential.models import random_case
from fuzz.differential.oracle import expectations
from fuzz.differential.shapes import ONE_PROGRAM
from fuzz.differential.verdict import judge
from roundel.ir import DType, Quantization, Symbol
from tests.support.engines import HOST_TARGETS
from tests.support.sketch import F32, I8, Sketch

# The children do not touch the pool of threads that other tests have left in this process.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork\\(\\) may lead to deadlocks")
ENGINES = available_engines()


def test_engines_agree_on_random_models(tmp_path):
    engines = {name: ENGINES[name] for name in ("optimized", f"{HOST_TARGETS[0]}-cramped")}
    campaign = Campaign(engines, tmp_path, exhaustive=True)
    for seed in range(4):
        case, expected = random_case(seed)
        campaign.try_case(case, expected, str(seed))
        # Only the first run is sure to have tight bounds. With NaN, all may be undetermined.
        is_undetermined = np.concatenate(
            [estimate.is_undetermined.ravel() for estimate in expected[0]]
        )
        assert is_undetermined.mean() < 0.01
    assert not campaign.faults
    assert campaign.comparisons == dict.fromkeys(engines, 4)


def test_a_fault_is_shrunk_to_its_node_and_replays(tmp_path):
    def with_one_step_more(case):
        trial, graph = ENGINES["circle"].run(case), case.model.main
        spoiled = {node.outputs[0] for node in graph.nodes if node.op == "MAX_POOL_2D"}
        flips = [np.int8(tensor in spoiled) for tensor in graph.outputs]
        return trial._replace(outputs=[list(map(np.bitwise_xor, r, flips)) for r in trial.outputs])

    sketch = Sketch()
    x = sketch.weighted("CONV_2D", sketch.operand([1, 4, 4, 2]), [3, 1, 1, 2])
    y = sketch.add("MAX_POOL_2D", sketch.add("RELU", x))
    case = Case(sketch.model(sketch.add("NEG", y), y), [sketch.values] * 2)
    engine = Engine(with_one_step_more, 1)
    Campaign({"wrong": engine}, tmp_path, shrinking_seconds=60).try_case(
        case, expectations(case), "0"
    )
    saved = Case.load(tmp_path / "0-wrong")
    assert [node.op for node in saved.model.main.nodes] == ["MAX_POOL_2D"]
    assert len(saved.samples) == 1
    assert "of MAX_POOL_2D differs in 48 of 48" in judge(engine, saved).fault


def test_a_crash_is_a_fault():
    sketch = Sketch()
    case = Case(sketch.model(sketch.add("RELU", sketch.operand([1]))), [sketch.values])
    killed = Engine(lambda _: signal.raise_signal(signal.SIGKILL), 1)
    assert judge(killed, case).fault.startswith("died: Killed")


def test_only_elements_near_a_jump_or_a_pole_are_undetermined():
    sketch = Sketch(dtype=F32)
    x = sketch.add("MUL", sketch.given(np.float32([0.5, 1, 1.25, np.nan])), np.float32([3]))
    steps = sketch.add("QUANTIZE", x, dtype=I8, quantization=Quantization.of(1))
    is_more = sketch.add("GREATER", x, np.float32([3]), dtype=DType.BOOL)
    inverse = sketch.add("DIV", np.float32([1]), sketch.add("SUB", x, np.float32([3.75])))
    model = sketch.model(sketch.add("NEG", steps), is_more, inverse, x)
    ((*jumps, product),) = expectations(Case(model, [sketch.values]))
    assert [np.flatnonzero(estimate.is_undetermined).tolist() for estimate in jumps] == [
        [0],
        [1],
        [2],
    ]
    assert not product.difference(np.nextafter(product.value, np.float32(9)))
    assert "3 of 4" in product.difference(product.value * np.float32(1.00001))
    assert "1 of 4" in product.difference(np.nan_to_num(product.value))


def test_the_shapes_engine_counts_programs_and_refusals():
    sketch = Sketch(dtype=F32)
    x = sketch.operand([Symbol("n", 4).dim])
    model = sketch.model(sketch.add("RESHAPE", x, np.int32([-1, 2])))
    runs = [[np.arange(size, dtype=np.float32)] for size in (4, 0, 6, 3)]
    verdict = judge(ENGINES["shapes"], Case(model, runs[:3], refused=runs[3:]))
    assert (verdict.fault, verdict.serving, verdict.refusals) == ("", ONE_PROGRAM, 1)
