"""Every recipe of ONE's loads, and runs in both engines as LiteRT's reference kernels do."""

import warnings
from collections import Counter

import pytest

import roundel
from roundel.compiler.pipeline import without_kernels
from roundel.formats.source import ModelFile
from roundel.ir import DType
from roundel.ops.core.linking import link
from roundel.runtime.session import Session
from tests.support.engines import FLOAT_TOLERANCE, assert_agree, litert_reference
from tests.support.recipes import CANNOT_RUN, inputs_for
from tests.support.stored_outputs import HYBRID_TOLERANCE, is_hybrid

SHARES = 8
#: LiteRT's reference kernel ends the window one channel short. Its default kernel, TensorFlow and
#: ONE do not, so the default is the oracle.
JUDGED_BY_DEFAULT_KERNELS = {"LocalResponseNormalization_000"}


def check(path):
    """Checks the recipe, and returns what it was compared against."""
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
