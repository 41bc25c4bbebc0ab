"""Declares StableHLO's elementwise operators by the builtins that compute the same."""

from enum import IntEnum
from typing import ClassVar

from roundel.errors import UnsupportedError
from roundel.ir import DType, Graph, Tensor
from roundel.ops.composite.base import Composite
from roundel.ops.core.checks import expect
from roundel.ops.core.registry import declaration_of, operator
from roundel.ops.core.traits import Support
from roundel.ops.core.value import Value, where
from roundel.ops.math.bitwise import AND_CODE, LEFT_SHIFT_CODE, OR_CODE

_UNARY = {
    "ABS": "ABS",
    "COSINE": "COS",
    "EXPONENTIAL": "EXP",
    "FLOOR": "FLOOR",
    "LOG": "LOG",
    "LOGISTIC": "LOGISTIC",
    "NEGATE": "NEG",
    "RSQRT": "RSQRT",
    "TANH": "TANH",
}
_BINARY = {
    "ADD": "ADD",
    "DIVIDE": "DIV",
    "MAXIMUM": "MAXIMUM",
    "MINIMUM": "MINIMUM",
    "MULTIPLY": "MUL",
    "POWER": "POW",
    "SUBTRACT": "SUB",
    "AND": "LOGICAL_AND",
    "OR": "LOGICAL_OR",
}
#: On bools, each associative and commutative builtin is one of the logical two.
_LOGICAL = dict.fromkeys(("ADD", "MAXIMUM", "LOGICAL_OR"), "LOGICAL_OR") | dict.fromkeys(
    ("MUL", "MINIMUM", "LOGICAL_AND"), "LOGICAL_AND"
)
_BITWISE = {"LOGICAL_AND": AND_CODE, "LOGICAL_OR": OR_CODE}
_IN_LITERT = ("ADD", "MAXIMUM", "MINIMUM", "MULTIPLY", "AND")


class _Renamed(Composite):
    builtin: ClassVar[str]

    def define(self, x: Value, *others: Value) -> Value:
        return x.apply(_for_type(self.builtin, x.dtype), *others)


class _RenamedUnary(_Renamed):
    x: Tensor


class _RenamedBinary(_Renamed):
    a: Tensor
    b: Tensor


def _for_type(builtin: str, dtype: DType) -> str:
    return (_LOGICAL if dtype is DType.BOOL else _BITWISE).get(builtin, builtin)


for _base, _builtins in ((_RenamedUnary, _UNARY), (_RenamedBinary, _BINARY)):
    for _name, _builtin in _builtins.items():
        _note = ", which is bitwise on integers" if _builtin in _BITWISE else ""
        _traits = {
            "__doc__": f"Another name for {_builtin}{_note}.",
            "builtin": _builtin,
            "litert": Support() if _name in _IN_LITERT else None,
        }
        operator(f"STABLEHLO_{_name}")(type(f"Stablehlo{_name.title()}", (_base,), _traits))


def combining_builtin(body: Graph, dtype: DType) -> str:
    """Returns the associative and commutative builtin that a body applies to its two arguments."""
    expect(len(body.inputs) == 2 and len(body.outputs) == 1, "its body must combine two values")
    for node in body.nodes:
        is_whole = node.outputs == body.outputs and set(node.inputs) == set(body.inputs)
        is_activated = node.options and node.options.fields.get("fused_activation_function")
        builtin = getattr(declaration_of(node), "builtin", node.op)
        if is_whole and not is_activated and _for_type(builtin, dtype) in _LOGICAL:
            return _for_type(builtin, dtype)
    raise UnsupportedError("whose body is no sum, product, maximum, minimum, or AND or OR of bools")


@operator("STABLEHLO_REMAINDER")
class StablehloRemainder(Composite):
    """What a division towards zero leaves, which has the sign of a."""

    a: Tensor
    b: Tensor

    def define(self, a: Value, b: Value) -> Value:
        if a.dtype is not DType.FLOAT32:
            return a - a / b * b
        magnitude = abs(a) % abs(b)
        return where(a < 0, -magnitude, magnitude)


@operator("STABLEHLO_SHIFT_LEFT", options="StablehloShiftLeftOptions")
class StablehloShiftLeft(Composite):
    """a << b, which is 0 if b is negative or at least the type's number of bits."""

    a: Tensor
    b: Tensor

    stays_in_files = True
    litert = Support()

    def define(self, a: Value, b: Value) -> Value:
        shifted, count = a.apply(LEFT_SHIFT_CODE, b), b.astype(DType.INT64)
        return where((count > -1) & (count < 8 * a.dtype.numpy.itemsize), shifted, 0)


@operator("STABLEHLO_CLAMP")
class StablehloClamp(Composite):
    """min(max(x, low), high)"""

    low: Tensor
    x: Tensor
    high: Tensor

    def define(self, low: Value, x: Value, high: Value) -> Value:
        return x.clip(low, high)


@operator("STABLEHLO_SELECT")
class StablehloSelect(Composite):
    """Another name for SELECT_V2."""

    condition: Tensor
    a: Tensor
    b: Tensor

    def define(self, condition: Value, a: Value, b: Value) -> Value:
        return where(condition, a, b)


@operator("STABLEHLO_CONVERT")
class StablehloConvert(Composite):
    """Another name for CAST."""

    x: Tensor

    def define(self, x: Value) -> Value:
        return x.astype(self.output.dtype)


class Direction(IntEnum):
    """The comparisons, under the names of their builtins."""

    EQUAL = 0
    NOT_EQUAL = 1
    GREATER_EQUAL = 2
    GREATER = 3
    LESS_EQUAL = 4
    LESS = 5


class Ordering(IntEnum):
    NOTYPE = 0
    FLOAT = 1
    FLOAT_TOTAL_ORDER = 2
    SIGNED = 3
    UNSIGNED = 4


@operator("STABLEHLO_COMPARE", options="StablehloCompareOptions")
class StablehloCompare(Composite):
    """Compares a with b. In the total order of floats, -0 is below 0 and NaNs are outermost."""

    a: Tensor
    b: Tensor
    comparison_direction: Direction = Direction.EQUAL
    compare_type: Ordering = Ordering.NOTYPE

    def sort_key(self, x: Value) -> Value:
        """Returns numbers whose plain order is the order in which x is compared."""
        if x.dtype in (DType.BOOL, DType.UINT16, DType.UINT32):
            return x.astype(DType.INT64)
        if x.dtype is not DType.FLOAT32 or self.compare_type is not Ordering.FLOAT_TOTAL_ORDER:
            return x
        bits = x.apply("BITCAST", dtype=DType.INT32)
        # A negative float's bits are the sign bit and a magnitude, which must count downwards.
        return where(bits < 0, (DType.INT32.limits[0] - bits.minimum(-1)) - 1, bits)

    def define(self, a: Value, b: Value) -> Value:
        comparison = self.comparison_direction.name
        return self.sort_key(a).apply(comparison, self.sort_key(b), dtype=DType.BOOL)
