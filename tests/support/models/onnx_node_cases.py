"""Generates and runs ONNX's own backend node tests."""

import os
import pickle
import warnings

import numpy as np

from tests.support.engines import assert_agree
from tests.support.tools import package


def node_cases(folder):
    """Generating them is slow, so they are kept in the folder for each release of onnx."""
    stored = folder / f"{package('onnx').__version__}.pickle"
    if not stored.exists():
        with warnings.catch_warnings(action="ignore"):
            generated = package("onnx.backend.test.case.node").collect_testcases(None)
        partial = stored.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(generated))
        partial.replace(stored)
    return pickle.loads(stored.read_bytes())


def as_array(given):
    onnx = package("onnx")
    is_proto = isinstance(given, onnx.TensorProto)
    return onnx.numpy_helper.to_array(given) if is_proto else np.asarray(given)


def assert_passes(case, session):
    """Within ONNX's tolerances, or within Roundel's own."""
    for inputs, outputs in case.data_sets:
        results = session.run(*map(as_array, inputs))
        if "bernoulli" in case.name:
            # The expected draws are those of NumPy's generator, which no engine shares.
            assert results[0].dtype == outputs[0].dtype
            assert set(results[0].tolist()) <= {0, 1}
            continue
        for got, expected in zip(results, map(as_array, outputs), strict=True):
            is_alike = (got.dtype, got.shape) == (expected.dtype, expected.shape)
            rtol = case.rtol
            if is_alike and got.dtype.name == "bfloat16":
                # ONNX's own runner allows two units in the last place.
                got, expected, rtol = got.astype(np.float32), expected.astype(np.float32), 2**-6
            is_real = is_alike and got.dtype.kind == "f"
            if not (is_real and np.allclose(got, expected, rtol, case.atol, equal_nan=True)):
                assert_agree([got], [expected], f"{case.name} in the {session.engine} engine")
