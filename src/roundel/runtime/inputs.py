"""Checks the arrays given to a run. An array is never converted from one type to another."""

from collections.abc import Sequence

import numpy as np

from roundel.compiler.program import Port
from roundel.errors import InputError
from roundel.ir import Array, DType
from roundel.ir.dims import format_shape, surely_differ


def expect_count(ports: Sequence[Port], given: Sequence[object]) -> None:
    if len(given) == 1 and isinstance(given[0], list | tuple) and not _takes_text(ports):
        raise InputError(
            f"the inputs came in a {type(given[0]).__name__}",
            remedy="pass each as a NumPy array of its own, as in run(a, b)",
        )
    if len(given) != len(ports):
        noun = "input" if len(ports) == 1 else "inputs"
        raise InputError(
            f"the model takes {len(ports)} {noun} "
            f"({', '.join(map(str, ports))}), but got {len(given)}"
        )


def _takes_text(ports: Sequence[Port]) -> bool:
    return [port.dtype for port in ports] == [DType.STRING]


def checked_inputs(ports: Sequence[Port], given: Sequence[object]) -> list[Array]:
    """Returns the arrays, copied only if not contiguous, aligned and in native byte order."""
    expect_count(ports, given)
    return [_checked(port, item) for port, item in zip(ports, given, strict=True)]


def _checked(port: Port, item: object) -> Array:
    if port.dtype is DType.STRING:
        item = _as_bytes(port, np.array(item, object))
    elif isinstance(item, int | float) and not isinstance(item, np.generic):
        item = _number_as_array(port, item)
    if not hasattr(item, "__array__"):
        raise InputError(
            f"input {port} got a {type(item).__name__}",
            remedy=f"pass a NumPy array of {port.dtype}",
        )
    array, dtype = np.asarray(item), port.dtype.numpy
    if array.dtype.newbyteorder("=") != dtype:
        raise InputError(
            f"input {port} got {array.dtype.name} data", remedy=_dtype_remedy(port, array)
        )
    if array.ndim != len(port.shape) or any(map(surely_differ, port.shape, array.shape)):
        raise InputError(
            f"input {port} got the shape {format_shape(array.shape)}",
            remedy=_shape_remedy(port, array),
        )
    return np.require(array, dtype, ["C", "A"]).view(dtype)


def _number_as_array(port: Port, number: float) -> object:
    """Gives a Python number the type of an input that has one element and can hold it."""
    if port.scale is not None or any(dim != 1 for dim in port.shape):
        return number
    dtype = port.dtype.numpy
    is_fraction = isinstance(number, float) and dtype.kind in "iu"
    if is_fraction or isinstance(number, bool) != (port.dtype is DType.BOOL):
        return number
    try:
        with np.errstate(over="raise"):
            return np.array(number, dtype).reshape([1] * len(port.shape))
    except (OverflowError, FloatingPointError):
        raise InputError(f"input {port} got a number outside the range of its type") from None


def _as_bytes(port: Port, texts: Array) -> Array:
    for place, text in np.ndenumerate(texts):
        if not isinstance(text, str | bytes):
            raise InputError(
                f"input {port} got a {type(text).__name__}", remedy="pass str or bytes"
            )
        texts[place] = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return texts


def _shape_remedy(port: Port, array: Array) -> str:
    def fits(shape: Sequence[int]) -> bool:
        return len(shape) == len(port.shape) and not any(map(surely_differ, port.shape, shape))

    if fits((1, *array.shape)):
        return "add the batch axis, as in x[None]"
    batched, text = (array[None], "x[None]") if array.ndim == 3 else (array, "x")
    for layout, axes in (("NCHW", (0, 3, 1, 2)), ("NHWC", (0, 2, 3, 1))):
        if batched.ndim == 4 and fits(batched.transpose(axes).shape):
            return f"the model seems to take {layout}, as {text}.transpose{axes} would be"
    return ""


def _dtype_remedy(port: Port, array: Array) -> str:
    if port.scale is None:
        package = "ml_dtypes" if port.dtype is DType.BFLOAT16 else "np"
        return f"convert it with .astype({package}.{port.dtype}) if that is what you mean"
    if array.dtype.kind == "f":
        return (
            "use Session(..., float_io=True), or --float-io on the command line, "
            "to have inputs quantized and outputs dequantized"
        )
    return f"it takes {port.dtype} with scale {port.scale:.6g} and zero point {port.zero_point}"
