"""Finds the operators that Roundel runs and the sweep has no case for, and says why."""

import onnx

from operators.catalog import CASES
from roundel.formats.onnx.contrib import CONTRIB
from roundel.formats.onnx.converters import CONVERTERS
from roundel.formats.onnx.definitions import has_body
from roundel.ops.core.registry import OPERATORS

NO_REASON = "No reason is given"
_REASONS = {
    "onnxruntime does not run them on a CPU": (
        "BiasAdd BiasSplitGelu CausalConvWithState Expm1 GeGLU GemmFastGelu GroupedMatMul "
        "LinearAttention Log1p LogCumSumExp Pack QLinearReduceMean SwiGLU Unpack DequantizePacked"
    ),
    "LiteRT does not run them": (
        "ATTENTION BCQ_FULLY_CONNECTED BCQ_GATHER CALL CALL_CUSTOM GRU INSTANCE_NORM READ_DIMS "
        "RMS_NORM ROPE"
    ),
    "They compute nothing from a tensor's elements, so only the call would be timed": (
        "BlackmanWindow Constant HammingWindow HannWindow MelWeightMatrix Optional "
        "OptionalGetElement OptionalHasElement ASSIGN_VARIABLE BROADCAST_ARGS CALL_ONCE DENSIFY "
        "HASHTABLE HASHTABLE_IMPORT HASHTABLE_SIZE RANK READ_VARIABLE SHAPE VAR_HANDLE"
    ),
    "They are timed as the ONNX operators that import as them": (
        "BITCAST BITWISE_XOR IF LOGICAL_AND LOGICAL_NOT LOGICAL_OR MULTINOMIAL "
        "RANDOM_STANDARD_NORMAL RANDOM_UNIFORM RANGE WHILE"
    ),
    "LiteRT's tables take strings, which Roundel leaves to its reference engine": "HASHTABLE_FIND",
}
_BY_PREFIX = {
    "STABLEHLO_": "They are inlined as other operators",
    "CUSTOM ": "They are custom operators, of which only those that ONNX's import as are timed",
}


def operators_without_cases() -> dict[str, str]:
    """Returns the reason for each."""
    schemas = onnx.defs.get_all_schemas()
    expanded = {schema.name for schema in schemas if not schema.domain and has_body(schema)}
    known = {*CONVERTERS, *expanded, *(op for _, op in CONTRIB), *OPERATORS}
    listed = {op: reason for reason, operators in _REASONS.items() for op in operators.split()}
    for prefix, reason in _BY_PREFIX.items():
        listed |= {op: reason for op in known if op.startswith(prefix)}
    covered = {kind.partition("/")[0] for kind in CASES}
    return {op: listed.get(op, NO_REASON) for op in sorted(known - covered)}
