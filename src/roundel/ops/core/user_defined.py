"""Registers the custom operators that users define in Python."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from roundel.errors import BrokenModelError, OptionError
from roundel.ir import Array, DType, Node, Tensor
from roundel.ops.core.checks import CARRIED_TYPES
from roundel.ops.core.custom_options import custom_options
from roundel.ops.core.declaration import (
    OPERATORS,
    InferredShape,
    Operator,
    ShapeUndecidedError,
    custom_operator,
)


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


def register(code: str, function: Callable[..., Any], *, options: bool) -> None:
    if not isinstance(code, str) or not callable(function):
        raise OptionError("expected the name of a custom operator, then a function")
    kind = Node("CUSTOM", (), (), custom_code=code).kind
    if not issubclass(OPERATORS.get(kind, UserOperator), UserOperator):
        raise OptionError(f"Roundel has its own {kind}")

    @custom_operator(code)
    class Registered(UserOperator):
        def evaluate(self, *arguments: Array) -> Sequence[Array]:
            return self.checked(
                function(*arguments, **custom_options(self.node) if options else {})
            )
