"""Matches a run's arguments to the model's inputs: by position, by name or in stacks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from roundel.compiler.program import Port
from roundel.errors import InputError, located
from roundel.ir import Array
from roundel.ir.dims import format_shape
from roundel.ir.state import State
from roundel.runtime.inputs import checked_inputs, expect_count
from roundel.runtime.lazy_graph import Interface


class Caller:
    def __init__(
        self, interface: Interface, run: Callable[[Sequence[Array]], list[Array]], state: State
    ) -> None:
        self._interface = interface
        self._run = run
        self._locked = state.locked if interface.has_state else nullcontext

    def run(self, /, *inputs: object, **named: object) -> list[Array]:
        given = self._in_order(inputs, named)
        if self._is_stack(given):
            return self.run_many(self.run, given, {})
        arrays = checked_inputs(self._interface.inputs, given)
        with self._locked():
            return self._run(arrays)

    def _in_order(self, inputs: Sequence[object], named: Mapping[str, object]) -> list[object]:
        ports, aliases = self._interface.inputs, self._interface.aliases
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            named, inputs = {**inputs[0], **named}, ()
        if not named:
            expect_count(ports, inputs)
            return list(inputs)
        given = dict(enumerate(inputs))
        for name, array in named.items():
            numbers = [number for number, port in enumerate(ports) if port.name == name]
            numbers = numbers or [number for number, alias in enumerate(aliases) if alias == name]
            if not numbers:
                known = ", ".join(repr(port.name) for port in ports)
                raise InputError(
                    f"the model has no input {name!r}", remedy=f"it has {known or 'none'}"
                )
            if len(numbers) > 1:
                raise InputError(f"several inputs are named {name!r}", remedy="pass them in order")
            if numbers[0] in given:
                raise InputError(f"input {ports[numbers[0]]} was given twice")
            given[numbers[0]] = array
        if missing := [str(port) for number, port in enumerate(ports) if number not in given]:
            raise InputError(f"nothing was given for input {', '.join(missing)}")
        return [given[number] for number in range(len(ports))]

    def _is_stack(self, given: Sequence[object]) -> bool:
        """Returns whether a stateless model with a batch of 1 has been given several samples."""
        inputs, outputs = self._interface.inputs, self._interface.outputs
        batched = all(map(_has_batch_of_one, (*inputs, *outputs)))
        if self._interface.has_state or not given or not batched:
            return False
        shapes: list[Sequence[int]] = [getattr(item, "shape", ()) for item in given]
        return all(
            len(shape) == len(port.shape) and shape[0] > 1
            for shape, port in zip(shapes, inputs, strict=True)
        )

    def run_many(
        self, run: Callable[..., list[Array]], stacks: Sequence[object], named: Mapping[str, object]
    ) -> list[Array]:
        inputs, outputs = self._interface.inputs, self._interface.outputs
        arrays = [np.asarray(stack) for stack in self._in_order(stacks, named)]
        counts = {array.shape[0] if array.ndim else 0 for array in arrays}
        if len(counts) != 1 or 0 in counts:
            shapes = ", ".join(format_shape(array.shape) for array in arrays) or "none"
            raise InputError(f"the stacks must hold the same number of samples, but are {shapes}")
        # A stack may take the place of a batch axis of 1, or come before all the axes.
        merged = [
            _has_batch_of_one(port) and array.ndim == len(port.shape)
            for port, array in zip(inputs, arrays, strict=True)
        ]
        arrays = [a[:, np.newaxis] if merge else a for a, merge in zip(arrays, merged, strict=True)]
        results = []
        with self._locked():
            for number in range(*counts):
                with located(f"sample {number}"):
                    results.append(run(*(array[number, ...] for array in arrays)))
        return [
            _stacked(port, column, any(merged))
            for port, column in zip(outputs, zip(*results, strict=True), strict=True)
        ]


def _has_batch_of_one(port: Port) -> bool:
    return port.shape[:1] == (1,)


def _stacked(port: Port, arrays: Sequence[Array], merged: bool) -> Array:
    if len({array.shape for array in arrays}) > 1:
        raise InputError(f"output {port} differs in shape between samples", remedy="run each alone")
    return np.concatenate(arrays) if merged and arrays[0].shape[:1] == (1,) else np.stack(arrays)
