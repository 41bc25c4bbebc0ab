"""Constants that are worked out only as they are put in their place, a piece at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.kernels.view import View


@dataclass(frozen=True, eq=False)
class DeferredConstant(Tensor):
    """Packing a large model's weights then takes no memory beyond where they end up."""

    #: Yields arrays whose bytes follow each other.
    make: Callable[[], Iterator[Array]] = field(kw_only=True, repr=False)

    @property
    def is_constant(self) -> bool:
        return True

    def pieces(self) -> Iterator[Array]:
        return self.make()

    @property
    def value(self) -> Array:
        parts = [np.ascontiguousarray(piece).reshape(-1).view(np.uint8) for piece in self.make()]
        return np.concatenate(parts).view(self.dtype.numpy)


def deferred(dtype: DType, length: int, make: Callable[[], Iterator[Array]]) -> View:
    """Its first element alone, so that the length is no part of a kernel's key."""
    return View.dense(DeferredConstant("", dtype, (length,), make=make)).at(0)
