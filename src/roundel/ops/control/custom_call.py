"""Declares the operator with which a package or firmware calls a function of its application."""

from roundel.errors import ModelError
from roundel.ir import Dim, DType, Tensor
from roundel.ops.core.checks import CARRIED_TYPES
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.registry import operator

#: A size, or else the number of an argument and the axis of it whose size is taken.
SizeRule = int | tuple[int, int]
#: The key, among a node's extras, of a `SizeRule` for each axis of each output.
SIZE_RULES = "size_rules"
#: The key of what exported C needs to print the call. A package's host makes the call instead.
CALLEE = "callee"


@operator("CALL_CUSTOM")
class CallCustom(Operator):
    """Stands for a custom operator that only the application defines. No file has this operator."""

    #: A constant that describes the call. The host puts its own handle in that constant's place.
    handle: Tensor
    arguments: tuple[Tensor, ...]

    signatures = ((DType.UINT8, CARRIED_TYPES),)
    output_count = None

    def infer_all(self) -> list[InferredShape]:
        return [tuple(map(self._size, rules)) for rules in self.node.extras[SIZE_RULES]]

    def _size(self, rule: SizeRule) -> Dim:
        if isinstance(rule, int):
            return rule
        number, axis = rule
        if axis >= (argument := self.arguments[number]).rank:
            raise ModelError(f"the file declares more axes for its input {argument}")
        return argument.shape[axis]
