"""Registers the custom operators that users define in Python."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from roundel.errors import BrokenModelError, OptionError
from roundel.ir import Array, DType, Node, Tensor
from roundel.ir.dims import format_shape, surely_differ
from roundel.ops.core.checks import CARRIED_TYPES
from roundel.ops.core.custom_options import custom_options
from roundel.ops.core.declaration import InferredShape, Operator, ShapeUndecidedError
from roundel.ops.core.registry import OPERATORS, custom_operator

#: The custom option that says that later nodes rely on the declared shapes of the outputs.
KEEPS_SHAPES = "roundel.keeps_shapes"


class UserOperator(Operator):
    """An operator whose outputs have whatever shapes the user's function gives them."""

    arguments: tuple[Tensor, ...]

    signatures = ((CARRIED_TYPES,),)
    output_count = None

    def infer_all(self) -> list[InferredShape]:
        raise ShapeUndecidedError

    def checked(self, returned: object) -> list[Array]:
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        arrays = [np.asarray(result) for result in results]
        found = ", ".join(str(DType.STRING if a.dtype == object else a.dtype) for a in arrays)
        wanted = ", ".join(str(tensor.dtype) for tensor in self.outputs)
        if found != wanted or any(result is None for result in results):
            raise BrokenModelError(
                f"its function returned {found if returned is not None else None}, "
                f"but the model expects {wanted}"
            )
        return [array.copy() for array in arrays]

    def expect_declared_shapes(self, arrays: Sequence[Array]) -> None:
        for tensor, array in zip(self.outputs, arrays, strict=True):
            if tensor.rank != array.ndim or any(map(surely_differ, tensor.shape, array.shape)):
                raise BrokenModelError(
                    f"its function returned the shape {format_shape(array.shape)}, "
                    f"but the model expects {format_shape(tensor.shape)}",
                    remedy="if the function is right, declare that shape in the ONNX file",
                )


def register(code: str, function: Callable[..., Any], *, options: bool) -> None:
    if not isinstance(code, str) or not callable(function):
        raise OptionError("expected the name of a custom operator, then a function")
    kind = Node("CUSTOM", (), (), custom_code=code).kind
    if not issubclass(OPERATORS.get(kind, UserOperator), UserOperator):
        raise OptionError(f"Roundel has its own {kind}")

    @custom_operator(code)
    class Registered(UserOperator):
        def evaluate(self, *arguments: Array) -> Sequence[Array]:
            keywords = custom_options(self.node) if options else {}
            keywords.pop(KEEPS_SHAPES, None)
            results = self.checked(function(*arguments, **keywords))
            if KEEPS_SHAPES.encode() in bytes(self.node.extras.get("custom_options", b"")):
                self.expect_declared_shapes(results)
            return results
