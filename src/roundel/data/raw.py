"""Reads ONE's raw format: a tensor's little-endian bytes, with no header."""

import os
from collections.abc import Sequence
from itertools import accumulate
from math import prod

import numpy as np

from roundel.compiler.program import Port
from roundel.errors import InputError
from roundel.files import PathLike, reading
from roundel.ir import Array, DType
from roundel.ir.dims import shape_hint


def read_raw(path: PathLike, ports: Sequence[Port]) -> list[Array]:
    with reading(path) as file:
        expect_size(os.fstat(file.fileno()).st_size, ports)
        return from_raw(file.read(), ports)


def from_raw(content: bytes, ports: Sequence[Port]) -> list[Array]:
    """Splits concatenated inputs. Dynamic dimensions take the values that the model shows."""
    expect_size(len(content), ports)
    starts = accumulate(map(_size, ports), initial=0)
    return [
        np.ndarray(shape_hint(port.shape), port.dtype.numpy.newbyteorder("<"), content, start)
        for port, start in zip(ports, starts, strict=False)
    ]


def expect_size(size: int, ports: Sequence[Port]) -> None:
    wanted = sum(map(_size, ports))
    if size != wanted:
        raise InputError(
            f"it has {size:,} bytes, but raw data for {', '.join(map(str, ports))} has {wanted:,}"
        )


def _size(port: Port) -> int:
    if port.dtype is DType.STRING:
        raise InputError(f"input {port} cannot be given as raw bytes")
    return prod(shape_hint(port.shape)) * port.dtype.numpy.itemsize
