"""Operators that give an angle."""

import numpy as np

from roundel.ir import DType
from roundel.ops.core.builder import Gradients, Value
from roundel.ops.core.declaration import operator
from roundel.ops.math.elementwise import same_type
from roundel.ops.math.logic import Pairwise


@operator("ATAN2", options="ATan2Options")
class Atan2(Pairwise):
    """The angle of the point (b, a), from -π to π."""

    signatures = same_type(3, DType.FLOAT32)
    function = np.arctan2
    broadcasts_in_litert = False

    def vjp(self, g: Value, y: Value, a: Value, b: Value) -> Gradients:
        share = g / (a * a + b * b)
        return [share * b, -(share * a)]
