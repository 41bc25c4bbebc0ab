"""Mirrors onert's lower-level session: load, prepare, set inputs, run and fetch outputs."""

import math
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from enum import IntEnum
from functools import lru_cache, partial

import numpy as np

from roundel.api.model import Model, load
from roundel.api.session import Session
from roundel.compat.onert.native.libnnfw_api_pybind.exception import (
    OnertError,
    OnertInvalidStateError,
    as_onert_errors,
)
from roundel.compiler.program import Port
from roundel.files import PathLike
from roundel.ir import Array

Shapes = tuple[tuple[int, ...], ...]
#: Every one of onert's back ends means this CPU.
_BACKENDS = ("cpu", "ruy", "xnnpack", "ggml", "acl_cl", "acl_neon", "gpu_cl", "trix", "train")
_LAYOUTS = ("NONE", "NHWC", "NCHW")
_RESIZED_SESSIONS_KEPT = 8


class prepare_config(IntEnum):
    PREPARE_CONFIG_PROFILE = 0
    ENABLE_INTERNAL_OUTPUT_ALLOC = 1


class tensorinfo:
    """A tensor's type and shape, with -1 for an unknown dimension."""

    def __init__(self, dtype: str = "float32", dims: Iterable[int] = ()) -> None:
        self.dtype = dtype
        self.dims = list(dims)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @rank.setter
    def rank(self, rank: int) -> None:
        self.dims = [*self.dims, *[0] * rank][:rank]

    def __repr__(self) -> str:
        return f"tensorinfo({self.dtype!r}, {self.dims})"


class nnfw_session:
    def __init__(self, package_file_path: PathLike, backends: str = "cpu") -> None:
        with as_onert_errors():
            self._model = load(package_file_path)
        self._backends = backends
        self._input_shapes = [_declared(port) for port in self._model.inputs]
        self._transposed: set[int] = set()
        self._inputs: dict[int, Array] = {}
        self._outputs: list[Array] | None = None
        self._pending: Future[None] | None = None
        self._pending_process = 0
        self._is_prepared = False
        self._open = lru_cache(_RESIZED_SESSIONS_KEPT)(partial(_open, self._model))

    def input_size(self) -> int:
        return len(self._model.inputs)

    def output_size(self) -> int:
        return len(self._model.outputs)

    def input_tensorinfo(self, index: int) -> tensorinfo:
        port = _port(self._model.inputs, index, "input")
        return tensorinfo(str(port.dtype), self._input_shapes[index])

    def output_tensorinfo(self, index: int) -> tensorinfo:
        port = _port(self._model.outputs, index, "output")
        if self._outputs is not None:
            return tensorinfo(str(port.dtype), self._outputs[index].shape)
        if self._is_prepared and all(-1 not in shape for shape in self._input_shapes):
            with as_onert_errors():
                port = self._model.with_input_shapes(self._input_shapes).outputs[index]
        return tensorinfo(str(port.dtype), _declared(port))

    def set_input_tensorinfo(self, index: int, tensor_info: tensorinfo) -> None:
        port = _port(self._model.inputs, index, "input")
        if any(dim < 0 for dim in tensor_info.dims):
            raise OnertError(f"input {port} cannot take the shape {tensor_info.dims}")
        self._input_shapes[index] = tuple(map(int, tensor_info.dims))

    def set_prepare_config(self, config: prepare_config) -> None:
        """Changes nothing: outputs are always allocated here, and `roundel bench` profiles."""

    def prepare(self) -> None:
        if self._is_prepared:
            raise OnertInvalidStateError("the session is prepared already")
        if not any(name.strip() in _BACKENDS for name in self._backends.split(";")):
            raise OnertError(f"{self._backends!r} names no back end", remedy='use "cpu"')
        with as_onert_errors():
            self._session()
        self._is_prepared = True

    def set_input_layout(self, index: int, layout: str = "NONE") -> None:
        self._require_prepared("set_input_layout")
        _port(self._model.inputs, index, "input")
        if layout not in _LAYOUTS:
            raise OnertError(f"there is no layout {layout!r}", remedy=f"choose from {_LAYOUTS}")
        (self._transposed.add if layout == "NCHW" else self._transposed.discard)(index)

    def set_input(self, index: int, buffer: Array) -> None:
        """Keeps the array itself, so that a program may refill it between runs."""
        self._require_prepared("set_input")
        _port(self._model.inputs, index, "input")
        self._inputs[index] = np.asarray(buffer)

    def run(self) -> None:
        self._require_prepared("run")
        self._outputs = None
        with as_onert_errors():
            outputs = self._session().run(*map(self._input, range(self.input_size())))
        for output in outputs:
            output.flags.writeable = False
        self._outputs = outputs

    def run_async(self) -> None:
        self._require_prepared("run_async")
        if self._pending:
            raise OnertInvalidStateError("a run is under way", remedy="call wait first")
        worker = ThreadPoolExecutor(1)
        self._pending_process = os.getpid()
        self._pending = worker.submit(self.run)
        worker.shutdown(wait=False)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            raise OnertError("there is no run to wait for", remedy="call run_async first")
        if self._pending_process != os.getpid():
            raise OnertInvalidStateError(
                "the run was started before this process was forked", remedy="run it again here"
            )
        pending.result()

    def get_output(self, index: int) -> Array:
        if self._outputs is None:
            raise OnertInvalidStateError("there are no outputs yet", remedy="call run first")
        _port(self._model.outputs, index, "output")
        return self._outputs[index]

    def _require_prepared(self, call: str) -> None:
        if not self._is_prepared:
            raise OnertInvalidStateError(f"{call} came too early", remedy="call prepare first")

    def _session(self) -> Session:
        """Returns a session for the input shapes, resizing the model if a static one differs."""
        fits = all(map(_fits, self._model.inputs, self._input_shapes))
        return self._open(None if fits else tuple(self._input_shapes))

    def _input(self, index: int) -> Array:
        """Returns an input in the shape that was set for it: onert ignores the array's own."""
        port, shape = self._model.inputs[index], self._input_shapes[index]
        if index not in self._inputs:
            raise OnertError(f"input {port} is not set", remedy="call set_input first")
        array = self._inputs[index]
        is_transposed = index in self._transposed and len(shape) == 4
        if is_transposed:
            shape = (shape[0], shape[3], shape[1], shape[2])
        if -1 not in shape:
            if array.size != math.prod(shape):
                raise OnertError(f"input {port} needs {math.prod(shape)} values, not {array.size}")
            array = array.reshape(shape)
        return array.transpose(0, 2, 3, 1) if is_transposed and array.ndim == 4 else array


def _open(model: Model, shapes: Shapes | None) -> Session:
    # onert takes its thread count from here.
    threads = os.environ.get("NUM_THREADS", "")
    resized = model if shapes is None else model.with_input_shapes(shapes)
    return Session(resized, max(1, int(threads)) if threads.isdecimal() else 1)


def _declared(port: Port) -> tuple[int, ...]:
    return tuple(dim if isinstance(dim, int) else -1 for dim in port.shape)


def _fits(port: Port, shape: tuple[int, ...]) -> bool:
    declared = _declared(port)
    return len(shape) == len(declared) and all(
        expected in (-1, actual) for expected, actual in zip(declared, shape, strict=True)
    )


def _port(ports: Sequence[Port], index: int, kind: str) -> Port:
    if not 0 <= index < len(ports):
        raise OnertError(f"there is no {kind} {index}: the model has {len(ports)}")
    return ports[index]
