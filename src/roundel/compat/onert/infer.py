"""Mirrors `onert.infer`."""

import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import numpy as np

from roundel.compat.onert.common import BaseSession, tensorinfo
from roundel.compat.onert.native.libnnfw_api_pybind import nnfw_session
from roundel.files import PathLike
from roundel.ir import Array

__all__ = ["session"]
Times = dict[str, float]


class session(BaseSession):
    """Runs a model file or an nnpackage, which is compiled at the first call of `infer`."""

    def __init__(self, path: PathLike, backends: str = "cpu") -> None:
        super().__init__(nnfw_session(path, backends))
        self._prepared = False

    @overload
    def infer(
        self, inputs_array: Sequence[Any], *, measure: Literal[False] = ...
    ) -> list[Array]: ...

    @overload
    def infer(
        self, inputs_array: Sequence[Any], *, measure: Literal[True]
    ) -> tuple[list[Array], Times]: ...

    def infer(
        self, inputs_array: Sequence[Any], *, measure: bool = False
    ) -> list[Array] | tuple[list[Array], Times]:
        """Returns read-only outputs and, with `measure`, each phase's time in milliseconds."""
        count = self.session.input_size()
        if len(inputs_array) != count:
            raise ValueError(f"the model takes {count} inputs, but got {len(inputs_array)}")
        times: Times = {}

        def timed(phase: str, action: Callable[..., None], *arguments: object) -> None:
            start = time.perf_counter()
            action(*arguments)
            times[f"{phase}_time_ms"] = (time.perf_counter() - start) * 1000

        if not self._prepared:
            timed("prepare", self._prepare_for, inputs_array)
        timed("input", self.set_inputs, count, inputs_array)
        timed("run", self.session.run)
        timed("output", self._fetch_outputs)
        return (self.outputs, times) if measure else self.outputs

    def _prepare_for(self, arrays: Sequence[Any]) -> None:
        for index, info in enumerate(self.get_inputs_tensorinfo()):
            shape = np.shape(arrays[index])
            pairs = zip(info.dims, shape, strict=False)
            if len(shape) != info.rank or any(
                declared not in (-1, actual) for declared, actual in pairs
            ):
                warning = f"input {index} has the shape {shape}, not the model's {tuple(info.dims)}"
                warnings.warn(warning, UserWarning, stacklevel=4)
            self.session.set_input_tensorinfo(index, tensorinfo(info.dtype, shape))
        self.session.prepare()
        self._prepared = True

    def _fetch_outputs(self) -> None:
        self.outputs = list(map(self.session.get_output, range(self.session.output_size())))
