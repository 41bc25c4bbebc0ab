"""Defines the base class of onert's inference and training sessions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from roundel.compat.onert.native.libnnfw_api_pybind import tensorinfo
from roundel.ir import Array

__all__ = ["BaseSession", "tensorinfo"]


class BaseSession:
    """Passes whatever it does not define itself to the lower-level `session`."""

    def __init__(self, backend_session: Any = None) -> None:
        self.session = backend_session
        self.inputs: list[Array] = []
        self.outputs: list[Array] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("session"), name)

    def get_inputs_tensorinfo(self) -> list[tensorinfo]:
        return list(map(self.session.input_tensorinfo, range(self.session.input_size())))

    def get_outputs_tensorinfo(self) -> list[tensorinfo]:
        return list(map(self.session.output_tensorinfo, range(self.session.output_size())))

    def set_inputs(self, size: int, inputs_array: Sequence[Any] = ()) -> None:
        """Casts the first `size` inputs to the model's types. Those not given are zeros."""
        self.inputs = []
        for index in range(size):
            info = self.session.input_tensorinfo(index)
            if index < len(inputs_array):
                array = np.array(inputs_array[index], dtype=info.dtype)
            else:
                array = np.zeros([1 if dim < 0 else dim for dim in info.dims], info.dtype)
            self.session.set_input_tensorinfo(index, tensorinfo(info.dtype, array.shape))
            self.session.set_input(index, array)
            self.inputs.append(array)
