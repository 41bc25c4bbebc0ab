"""Defines constants that are computed lazily, in pieces, as they are copied into place."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.kernels.view import View


@dataclass(frozen=True, eq=False)
class DeferredConstant(Tensor):
    """A lazy constant, so that packing a large model's weights needs no second copy of them."""

    #: Yields arrays whose bytes, concatenated, are the value.
    make: Callable[[], Iterator[Array]] = field(kw_only=True, repr=False)

    @property
    def is_constant(self) -> bool:
        return True

    def chunks(self) -> Iterator[Array]:
        return self.make()

    @property
    def value(self) -> Array:
        parts = [np.ascontiguousarray(piece).reshape(-1).view(np.uint8) for piece in self.make()]
        whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return whole.view(self.dtype.numpy).reshape(self.static_shape)


def deferred(dtype: DType, length: int, make: Callable[[], Iterator[Array]]) -> View:
    """Returns a view of a lazy constant's first element, to keep its size out of the cache key."""
    return View.dense(DeferredConstant("", dtype, (length,), make=make)).at(0)
