"""Normalizes, quantizes and casts data for a model's inputs, refusing ambiguous conversions."""

import warnings
from collections.abc import Sequence

import numpy as np

from roundel.compiler.program import Port
from roundel.data import scaling
from roundel.data.request import Data, context_of
from roundel.errors import InputError
from roundel.ir import Array, DType
from roundel.ir.dims import format_shape
from roundel.runtime.inputs import checked_inputs

#: A larger share of values beyond a quantized input's range is taken as a sign of the wrong scale.
_MOST_CLIPPED = 0.25
_SCALING = "give the mean and deviation (--mean, --std) that make it the model's real values"


def as_real(array: Array, port: Port) -> Array:
    """Dequantizes stored values. Floats and plain integers are returned as they are."""
    if port.scale is None or array.dtype.kind == "f":
        return array
    return np.asarray((array.astype(np.float32) - port.zero_point) * np.float32(port.scale))


def as_stored(array: Array, port: Port) -> Array:
    """Casts to the input's type, and quantizes with QUANTIZE's arithmetic if it has a scale."""
    from roundel.ops.math.conversion import round_to_integers

    if port.scale is None or array.dtype.kind != "f":
        return np.asarray(array, port.dtype.numpy)
    with np.errstate(over="ignore"):
        quantized = round_to_integers(array / np.float32(port.scale)) + port.zero_point
    return np.asarray(np.clip(quantized, *port.dtype.limits), port.dtype.numpy)


def takes_reals(port: Port) -> bool:
    return port.scale is not None or port.dtype.is_float


class InputConverter:
    """Converts the values for one input.

    `ports` is that input in each model that will be given them. If the models store it in
    different ways, the result is the real values, for each to store in its own.
    """

    def __init__(self, ports: Sequence[Port], data: Data, number: int) -> None:
        self.port, self._ports, self._data, self._number = ports[0], ports, data, number
        kinds = {(port.dtype, port.scale, port.zero_point) for port in ports}
        self._stays_real = len(kinds) > 1 and all(map(takes_reals, ports))
        self._warned = False
        #: The types of the images so far, and the counts of values and of clipped values.
        self._image_types: set[str] = set()
        self._values = self._clipped = 0

    def convert(self, array: Array, image_type: str | None, *, beside_image: bool) -> Array:
        """Returns a new array, since an iterator may fill the same one again.

        `image_type` is the file's pixel type, if the values are an image's. In a sample that has an
        image, the mean and deviation apply to the image, and other floats are kept.
        """
        if array.dtype.name == DType.BFLOAT16:
            array = array.astype(np.float32)
        port, kind = self.port, array.dtype.kind
        if port.dtype is DType.STRING:
            return checked_inputs([port], [array])[0]
        if kind not in "biufc" or (kind == "c" and port.dtype.numpy.kind != "c"):
            raise InputError(f"input {port} got {'text' if kind in 'SU' else array.dtype} data")
        self._expect_finite(array, array)
        with np.errstate(all="ignore"):
            if not takes_reals(port):
                return self._cast_exactly(array)
            is_exempt = beside_image and not image_type and kind == "f"
            real = self._in_real_type(array if is_exempt else self._to_real(array, image_type))
            self._expect_finite(real, array)
            self._check_clipping(real)
            return real if self._stays_real else as_stored(real, port)

    def _expect_finite(self, array: Array, original: Array) -> None:
        if array.dtype.kind in "fc" and not (finite := np.isfinite(array)).all():
            # An additive attention mask has minus infinity, and nothing above zero.
            if self.port.dtype.is_float and (original <= 0).all():
                return
            place = np.unravel_index(finite.argmin(), array.shape)
            found = "NaN" if np.isnan(original[place]) else original[place]
            raise InputError(
                f"input {self.port} got {found} at {format_shape(place)}",
                remedy="mend the sample or leave it out",
            )

    def _cast_exactly(self, array: Array) -> Array:
        port = self.port
        converted = array.astype(port.dtype.numpy, order="C")
        if port.dtype.numpy.kind != "c" and (changed := converted != array).any():
            raise InputError(f"input {port} got {array[changed][0]}, which it cannot hold")
        return converted

    def _in_real_type(self, array: Array) -> Array:
        dtype = self.port.dtype if self.port.scale is None else DType.FLOAT32
        return np.array(array, np.float32 if self._stays_real else dtype.numpy, order="C")

    def _to_real(self, array: Array, image_type: str | None) -> Array:
        data = self._data
        if data.is_scaled:
            if image_type:
                self._image_types.add(image_type)
            if image_type or array.dtype == np.uint8:
                types = self._image_types or {"uint8"}
                scaling.check_stated_scale(array, types, data.mean, data.deviation)
            return self._normalized(array, data.mean, data.deviation)
        if image_type:
            return self._from_pixels(array, image_type)
        return self._from_integers(array) if array.dtype.kind in "iu" else array

    def _from_pixels(self, array: Array, image_type: str) -> Array:
        """Returns the real values of an image for which the user has stated no normalization."""
        if image_type == "uint8":
            stated = context_of(self._data).model.input(self._number).normalization
            if scaling.inputs_are_pixels(self._ports, stated):
                return as_real(array.astype(np.int16) + self.port.dtype.limits[0], self.port)
            if stated:
                return self._normalized(array, *stated)
        raise scaling.unknown_scale(self.port, array, image_type)

    def _from_integers(self, array: Array) -> Array:
        for port in self._ports:
            if port.scale is not None and array.dtype.name == port.dtype:
                return as_real(array, port)
        remedy = f"{_SCALING}; --mean 0 takes it as it is"
        if array.dtype == np.uint8:
            if stated := context_of(self._data).model.input(self._number).normalization:
                return self._normalized(array, *stated)
            remedy = f"{remedy}; for pixels, {scaling.USUAL_CHOICES}" if array.ndim > 2 else remedy
        raise InputError(
            f"input {self.port} got {array.dtype.name} data, whose scale is not known",
            remedy=remedy,
        )

    def _normalized(self, array: Array, mean: scaling.Numbers, deviation: scaling.Numbers) -> Array:
        centred = array - self._by_channel(mean, array)
        return np.asarray(centred / self._by_channel(deviation, array))

    def _by_channel(self, numbers: tuple[float, ...], array: Array) -> Array:
        """Broadcasts along the channels, which come last or else before height and width."""
        if len(numbers) == 1:
            return np.array(numbers[0])
        for after in (0, 2):
            if array.ndim > after and array.shape[-1 - after] == len(numbers):
                return np.reshape(numbers, (-1,) + (1,) * after)
        raise InputError(
            f"the mean or deviation has {len(numbers)} numbers, "
            f"but input {self.port} does not have {len(numbers)} channels"
        )

    def _check_clipping(self, real: Array) -> None:
        """Refuses data that a quantized input mostly clips, unless the user stated its scale."""
        port = next((port for port in self._ports if port.scale is not None), None)
        if port is None or port.scale is None or not real.size:
            return
        low, high = as_real(np.array(port.dtype.limits), port)
        self._values += real.size
        self._clipped += int(np.sum((real < low - port.scale) | (real > high + port.scale)))
        if (share := self._clipped / self._values) <= _MOST_CLIPPED:
            return
        problem = (
            f"input {port} holds {low:.4g} to {high:.4g}, "
            f"and {share:.0%} of the data so far lies outside that"
        )
        if not self._data.is_scaled:
            raise InputError(problem, remedy=f"{_SCALING}; --mean 0 clips it as it is")
        if not self._warned:
            warnings.warn(f"{problem}, and is clipped", stacklevel=1)
        self._warned = True
