"""Declares the resource-variable operators.

Linking replaces each handle in the file by the variable itself.
"""

from roundel.errors import UnsupportedError
from roundel.ir import Array, DType, Tensor
from roundel.ir.guards import must_equal
from roundel.ir.state import variable_key
from roundel.ops.core.checks import MOVABLE_TYPES
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Support


@operator("VAR_HANDLE", options="VarHandleOptions")
class VarHandle(Operator):
    """Names a variable, which every graph and signature of the model shares."""

    container: str = ""
    shared_name: str = ""

    signatures = ((DType.RESOURCE,),)
    litert = Support()
    tflite_micro = Support()

    @property
    def key(self) -> str:
        """The name that identifies the variable in every graph."""
        return variable_key(self.shared_name or self.output.name, self.container)

    def check(self) -> None:
        raise UnsupportedError("whose handle is passed on, not just read and assigned")


@operator("READ_VARIABLE", options="ReadVariableOptions")
class ReadVariable(Operator):
    """The variable's present value: zero until something is assigned."""

    variable: Tensor

    signatures = tuple((dtype, dtype) for dtype in MOVABLE_TYPES)
    state_inputs = ("variable",)
    litert = Support()
    tflite_micro = Support()

    def infer(self) -> InferredShape:
        return self.variable.shape

    def evaluate(self, variable: Array) -> Array:
        return variable.copy()


@operator("ASSIGN_VARIABLE", options="AssignVariableOptions")
class AssignVariable(Operator):
    """Gives the variable a value, which it keeps until the next, or until a reset."""

    variable: Tensor
    value: Tensor

    signatures = tuple((dtype, dtype) for dtype in MOVABLE_TYPES)
    output_count = 0
    state_inputs = ("variable",)
    litert = Support()
    tflite_micro = Support()

    def check(self) -> None:
        old, new = self.variable.shape, self.value.shape
        if len(old) != len(new) or not all(map(must_equal, old, new)):
            raise UnsupportedError(f"that changes the shape of {self.variable} to {self.value}")

    def infer_all(self) -> list[InferredShape]:
        return []

    def evaluate(self, variable: Array, value: Array) -> list[Array]:
        variable[...] = value
        return []
