"""Builds a model of one node, and compares Roundel with onnxruntime on it."""

from typing import NamedTuple

import numpy as np
import pytest

import roundel
from roundel.ir.encodings import pack_bits
from tests.support.engines import assert_agree
from tests.support.models.onnx_models import onnxruntime_session
from tests.support.tools import package

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return RNG.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def weights(dtype, *shape):
    """Seven bits, since onnxruntime's products saturate on CPUs without VNNI."""
    return np.asarray(integers(dtype, *shape) // 2)


def scales(*shape):
    return RNG.uniform(0.01, 0.03, shape).astype(np.float32)


class Fed(NamedTuple):
    """An input of the graph, and not a constant. Each letter of `axes` names a dynamic axis."""

    array: np.ndarray
    axes: str = ""


class Narrow(NamedTuple):
    """A constant of 2 or 4 bits."""

    array: np.ndarray
    bits: int

    def proto(self, name):
        kind = f"{self.array.dtype.name.upper().removesuffix('8')}{self.bits}"
        code, data = (
            getattr(package("onnx").TensorProto, kind),
            pack_bits(self.array.ravel(), self.bits),
        )
        return package("onnx").TensorProto(
            name=name, data_type=code, dims=self.array.shape, raw_data=data.tobytes()
        )


def narrow(dtype, bits, *shape):
    return Narrow(np.asarray(integers(dtype, *shape) >> (8 - bits)), bits)


def one_node(path, op, operands, outputs=1, version=21, **attributes):
    """Writes the model, and returns its inputs. `outputs` may list the positions to keep."""
    onnx = package("onnx")
    helper, names = onnx.helper, ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    domain, _, op = op.rpartition(".")
    ports, constants = [], []
    for name, x in zip(names, operands, strict=True):
        if isinstance(x, Fed):
            axes = zip(x.axes.ljust(x.array.ndim, "."), x.array.shape, strict=True)
            shape = [size if letter == "." else letter for letter, size in axes]
            kind = helper.np_dtype_to_tensor_dtype(x.array.dtype)
            ports.append(helper.make_tensor_value_info(name, kind, shape))
        elif isinstance(x, Narrow):
            constants.append(x.proto(name))
        elif x is not None:
            constants.append(onnx.numpy_helper.from_array(np.asarray(x), name))
    kept = range(outputs) if isinstance(outputs, int) else outputs
    written = [f"y{n}" if n in kept else "" for n in range(max(kept) + 1)]
    domain = "com.microsoft" if domain == "ms" else ""
    node = helper.make_node(op, names, written, domain=domain, **attributes)
    results = [helper.make_empty_tensor_value_info(name) for name in written if name]
    graph = helper.make_graph([node], "g", ports, results, constants)
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    path.write_bytes(
        helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    )
    return [x.array for x in operands if isinstance(x, Fed)]


def assert_matches(folder, op, *operands, native=False, tolerance=1e-4, steps=0, **attributes):
    """Compiling is slow, so only models that reach new kernels are run as `native` too."""
    path = folder / "node.onnx"
    inputs = one_node(path, op, operands, **attributes)
    expected, model = onnxruntime_session(path)(*inputs), roundel.load(path)
    for engine in ("reference", "native") if native else ("reference",):
        got = roundel.Session(model, engine=engine).run(*inputs)
        assert_agree(got, expected, engine, tolerance, steps)
    return model


def assert_refused(folder, op, operands, problem, **attributes):
    one_node(folder / "refused.onnx", op, operands, **attributes)
    with pytest.raises(roundel.RoundelError, match=problem):
        roundel.load(folder / "refused.onnx")
