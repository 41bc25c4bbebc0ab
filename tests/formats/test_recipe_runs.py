"""Every recipe of ONE's loads, and runs in both engines as LiteRT's reference kernels do."""

import warnings
from collections import Counter

import numpy as np
import pytest

import roundel
from roundel.analysis.bench import random_inputs
from roundel.compiler.pipeline import without_kernels
from roundel.formats.source import ModelFile
from roundel.ir import DType
from roundel.ops.core.linking import link
from roundel.runtime.session import Session
from tests.reference.test_corpus import HYBRID_TOLERANCE, is_hybrid
from tests.support.engines import FLOAT_TOLERANCE, assert_agree, litert_reference

SHARES = 8
_NEED_POSITIVE = {"SQRT", "RSQRT", "LOG", "POW", "NON_MAX_SUPPRESSION_V5"}
#: Their activations are 4-bit or MX types, which no engine runs: they are for reading and writing.
CANNOT_RUN = {
    "CircleBatchMatMul_I4_000",
    "CircleBatchMatMul_MXINT8_000",
    "CircleBatchMatMul_U4_000",
    "FullyConnected_I4_000",
    "FullyConnected_I4_001",
}
#: LiteRT's reference kernel ends the window one channel short. Its default kernel, TensorFlow and
#: ONE do not, so the default is the judge.
JUDGED_BY_DEFAULT_KERNELS = {"LocalResponseNormalization_000"}


def inputs_for(model, ports):
    operators = {node.op for graph in model.graphs for node in graph.nodes}
    rng, arrays = np.random.default_rng(0), random_inputs(ports)
    for number, array in enumerate(arrays):
        if array.dtype.kind == "f" and operators.isdisjoint(_NEED_POSITIVE):
            arrays[number] = np.asarray(rng.normal(0, 2, array.shape), array.dtype)
        elif array.dtype.kind in "iu" and ports[number].scale is None:
            plain = rng.integers(1, 100, array.shape) if array.itemsize < 4 else 1
            arrays[number] = np.full(array.shape, plain, array.dtype)
        elif array.itemsize == 1 and is_hybrid(model):
            # TFLite's weights stop at -127, and LiteRT's kernels rely on that.
            array[array.view(np.int8) == -128] = 0
    return arrays


def check(path):
    """Returns what judged the recipe."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        file = ModelFile(path)
        model = file.model
    if path.stem in CANNOT_RUN:
        with pytest.raises(roundel.RoundelError):
            Session(file)
        return "refused"
    native, reference = (Session(file, engine=engine) for engine in ("native", "reference"))
    has_strings = any(tensor.dtype is DType.STRING for tensor in model.main.tensors)
    assert has_strings or not list(without_kernels(link(model)))
    inputs = inputs_for(model, native.inputs)
    ours, defined = native.run(*inputs), reference.run(*inputs)
    tolerance = HYBRID_TOLERANCE if is_hybrid(model) else FLOAT_TOLERANCE
    assert_agree(ours, defined, "against the reference", tolerance)
    try:
        kernels = "BUILTIN" if path.stem in JUDGED_BY_DEFAULT_KERNELS else "BUILTIN_REF"
        theirs = litert_reference(model, inputs, kernels)
    except (RuntimeError, ValueError, roundel.UnsupportedError):
        return "reference"
    steps = int(any(node.op == "FULLY_CONNECTED" for node in model.main.nodes))
    for outputs in (ours, defined):
        assert_agree(outputs, theirs, "against LiteRT", tolerance, steps)
    return "litert"


@pytest.mark.parametrize("share", range(SHARES))
def test_recipes_run(corpus, share):
    paths = sorted(corpus.glob("recipes/*/*.recipe"))
    assert len(paths) == 415
    judges, failures = Counter(), []
    for path in paths[share::SHARES]:
        try:
            judges[check(path)] += 1
        except (AssertionError, roundel.RoundelError) as error:
            failures.append(f"{path.stem}: {' '.join(str(error).split()):.250}")
    assert not failures, "\n".join(failures)
    assert judges["litert"] > 0.75 * judges.total()
