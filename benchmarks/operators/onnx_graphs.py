"""Writes the ONNX model of a case.

An operand that is an array becomes an input. `Constant`s, numbers and lists become initializers,
of int64 or float32, and None is left out.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

from operators.catalog import Case, describe

MICROSOFT = "com.microsoft"


class Constant(NamedTuple):
    value: np.ndarray


def _array(operand: Any) -> np.ndarray:
    value = np.asarray(operand.value if isinstance(operand, Constant) else operand)
    is_python_float = value.dtype == np.float64 and not isinstance(operand, np.ndarray)
    return value.astype(np.float32) if is_python_float else value


def _case(
    nodes: Sequence[onnx.NodeProto],
    operands: Sequence[Any],
    attributes: dict[str, Any],
    opset: int,
    tolerance: float,
) -> Case:
    arrays = {f"x{n}": _array(x) for n, x in enumerate(operands) if x is not None}
    inputs = {f"x{n}": x for n, x in enumerate(operands) if isinstance(x, np.ndarray)}
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in nodes[-1].output]
    constants = [numpy_helper.from_array(x, n) for n, x in arrays.items() if n not in inputs]
    model = helper.make_model(
        helper.make_graph(nodes, "case", ports, outputs, constants),
        opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)],
        ir_version=10,
    )
    shown = describe(list(arrays.values()), attributes)
    return Case("onnx", model.SerializeToString(), list(inputs.values()), shown, tolerance)


def node(
    op: str,
    *operands: Any,
    outputs: int = 1,
    version: int = 21,
    domain: str = "",
    tolerance: float = Case.tolerance,
    **attributes: Any,
) -> Case:
    """Returns a model of one node, in that `version` of the standard opset."""
    inputs = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    results = [f"y{n}" for n in range(outputs)]
    made = helper.make_node(op, inputs, results, None, None, domain, None, **attributes)
    return _case([made], operands, attributes, version, tolerance)


def graph(text: str, *operands: Any) -> Case:
    """Returns a model of nodes in ONNX's text syntax, which read x0, x1 and so on."""
    nodes = onnx.parser.parse_graph(f"g () => () {{ {text} }}").node
    return _case(list(nodes), operands, {}, 21, Case.tolerance)
