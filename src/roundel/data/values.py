"""Gives data the types of a model's inputs, wherever that cannot change what the data means."""

import warnings
from collections.abc import Sequence

import numpy as np

from roundel.compiler.program import Port
from roundel.data.request import Data
from roundel.errors import InputError
from roundel.ir import Array, DType
from roundel.ir.dims import format_shape
from roundel.runtime.inputs import checked_inputs

#: A larger share of values beyond a quantized input's range is taken as a sign of the wrong scale.
_MOST_CLIPPED = 0.25
_SCALING = "give the mean and deviation (--mean, --std) that make it the model's real values"


def as_real(array: Array, port: Port) -> Array:
    """Stored values as what they stand for."""
    if port.scale is None or array.dtype.kind == "f":
        return array
    return np.asarray((array.astype(np.float32) - port.zero_point) * np.float32(port.scale))


def as_stored(array: Array, port: Port) -> Array:
    """Real values in the input's own type, by QUANTIZE's arithmetic if it has a scale."""
    from roundel.ops.conversion import quantize_steps

    if port.scale is None or array.dtype.kind != "f":
        return np.asarray(array, port.dtype.numpy)
    with np.errstate(over="ignore"):
        steps = quantize_steps(array / np.float32(port.scale)) + port.zero_point
    return np.asarray(np.clip(steps, *port.dtype.limits), port.dtype.numpy)


def takes_reals(port: Port) -> bool:
    return port.scale is not None or port.dtype.startswith("float")


class Converter:
    """Converts the values for one input.

    `ports` is that input in each model that will be given them. If the models store it in
    different ways, the result is the real values, for each to store in its own.
    """

    def __init__(self, ports: Sequence[Port], data: Data) -> None:
        self.port, self._ports, self._data = ports[0], ports, data
        kinds = {(port.dtype, port.scale, port.zero_point) for port in ports}
        self._stays_real = len(kinds) > 1 and all(map(takes_reals, ports))
        self._warned = False

    def convert(self, array: Array, *, pixels: bool = False) -> Array:
        """A new array, since an iterator may fill the same one again."""
        port, kind = self.port, array.dtype.kind
        if port.dtype is DType.STRING:
            return checked_inputs([port], [array])[0]
        if kind not in "biufc" or (kind == "c" and port.dtype.numpy.kind != "c"):
            raise InputError(f"input {port} got {'text' if kind in 'SU' else array.dtype} data")
        self._expect_finite(array, array)
        with np.errstate(all="ignore"):
            if not takes_reals(port):
                return self._exactly(array)
            real = self._real(array, pixels)
            self._expect_finite(real, array)
            self._warn_of_clipping(real)
            return real if self._stays_real else as_stored(real, port)

    def _expect_finite(self, array: Array, given: Array) -> None:
        if array.dtype.kind in "fc" and not (finite := np.isfinite(array)).all():
            place = np.unravel_index(finite.argmin(), array.shape)
            found = "NaN" if np.isnan(given[place]) else given[place]
            raise InputError(
                f"input {self.port} got {found} at {format_shape(place)}",
                remedy="mend the sample or leave it out",
            )

    def _exactly(self, array: Array) -> Array:
        port = self.port
        converted = array.astype(port.dtype.numpy, order="C")
        if port.dtype.numpy.kind != "c" and (changed := converted != array).any():
            raise InputError(f"input {port} got {array[changed][0]}, which it cannot hold")
        return converted

    def _real(self, array: Array, pixels: bool) -> Array:
        if self._data.is_scaled:
            mean, deviation = self._data.mean, self._data.deviation
            if (pixels or array.dtype == np.uint8) and 0 < max(mean) < 1 and max(deviation) < 1:
                self._warn_of_unit_scale()
            array = (array - self._by_channel(mean, array)) / self._by_channel(deviation, array)
        elif array.dtype.kind in "iu":
            array = self._from_integers(array, pixels)
        dtype = self.port.dtype if self.port.scale is None else DType.FLOAT32
        return np.array(array, np.float32 if self._stays_real else dtype.numpy, order="C")

    def _from_integers(self, array: Array, pixels: bool) -> Array:
        quantized = [port for port in self._ports if port.scale is not None]
        for port in quantized:
            if array.dtype.name == port.dtype:
                return as_real(array, port)
        if not pixels:
            raise InputError(
                f"input {self.port} got {array.dtype.name} data, whose scale is not known",
                remedy=f"{_SCALING}; --mean 0 takes it as it is",
            )
        for port in quantized:
            if port.dtype is DType.INT8:
                self._warn(f"pixels are given to input {port} less 128; if that is wrong, ")
                return as_real(array.astype(np.int16) - 128, port)
        self._warn(f"pixels are given to input {self.port} from 0 to 255; if that is wrong, ")
        return array

    def _by_channel(self, numbers: tuple[float, ...], array: Array) -> Array:
        """Channels come last or, failing that, before an image's height and width."""
        if len(numbers) == 1:
            return np.array(numbers[0])
        for after in (0, 2):
            if array.ndim > after and array.shape[-1 - after] == len(numbers):
                return np.reshape(numbers, (-1,) + (1,) * after)
        raise InputError(
            f"the mean or deviation has {len(numbers)} numbers, "
            f"but input {self.port} does not have {len(numbers)} channels"
        )

    def _warn_of_unit_scale(self) -> None:
        """PyTorch's means and deviations are for pixels that have been divided by 255."""
        mean, deviation = (
            ",".join(f"{255 * number:g}" for number in numbers)
            for numbers in (self._data.mean, self._data.deviation)
        )
        self._warn(
            "pixels run from 0 to 255, but the mean and deviation seem to be for 0 to 1; if so, ",
            f"give --mean {mean} --std {deviation}",
        )

    def _warn_of_clipping(self, real: Array) -> None:
        for port in self._ports:
            if port.scale is not None and real.size and not self._warned:
                low, high = as_real(np.array(port.dtype.limits), port)
                clipped = np.mean((real < low - port.scale) | (real > high + port.scale))
                if clipped > _MOST_CLIPPED:
                    self._warn(
                        f"input {port} holds {low:.4g} to {high:.4g}, and {clipped:.0%} of a "
                        "sample lies outside that; if the data has another scale, "
                    )

    def _warn(self, problem: str, remedy: str = _SCALING) -> None:
        if not self._warned:
            warnings.warn(problem + remedy, stacklevel=1)
        self._warned = True
