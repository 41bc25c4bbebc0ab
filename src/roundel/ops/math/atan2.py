"""Declares ATAN2, the two-argument arctangent."""

import numpy as np

from roundel.ir import Array, DType
from roundel.lang.interpreter import interpret
from roundel.lang.libm.arctangent import atan2
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Support
from roundel.ops.core.value import Gradients, Value
from roundel.ops.math.elementwise import positive_zero, same_type
from roundel.ops.math.logic import Pairwise


@operator("ATAN2", options="ATan2Options")
class Atan2(Pairwise):
    """The angle of the point (b, a), from -π to π."""

    signatures = same_type(3, DType.FLOAT32)
    function = np.arctan2
    broadcasts_in_litert = False
    litert = Support("float32")

    def vjp(self, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        share = g / (a * a + b * b)
        return [share * b, -(share * a)]

    def evaluate_strict(self, a: Array, b: Array) -> Array:
        return interpret(atan2, positive_zero(a), positive_zero(b))
