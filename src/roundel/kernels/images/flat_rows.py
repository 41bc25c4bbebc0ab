"""Merges an epilogue's columns and channels, for kernels that vectorize along whole image rows."""

from collections.abc import Callable

from roundel.ir import DType
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import with_result
from roundel.kernels.kernel import Kernel, views_in
from roundel.kernels.map import Map
from roundel.kernels.view import View
from roundel.lang.targets import Target


def has_few_channels(image: View, target: Target) -> bool:
    """Whether a vector for each pixel would be at least half empty."""
    channels = image.shape[3]
    is_few = isinstance(channels, int) and 0 < 2 * channels <= target.isa.lanes
    return is_few and target.has_fast_vectors and image.element.bits <= 32


def has_flat_rows(epilogue: Epilogue) -> bool:
    channels = epilogue.output.shape[3]
    return channels == 1 or all(v.strides[2] == v.strides[3] * channels for v in views_in(epilogue))


def by_flat_rows(
    epilogue: Epilogue, result_type: DType, make: Callable[[Epilogue], Kernel]
) -> list[Kernel]:
    """Makes a kernel whose epilogue is [batch, row, 1, column and channel].

    An epilogue with an operand for each channel cannot be viewed so, and gets a pass of its own.
    """
    if has_flat_rows(epilogue):
        return [make(epilogue.changed(_flat))]
    results = View.scratch(result_type, epilogue.output.shape)
    finish = Epilogue(epilogue.output, with_result(epilogue.expression, results))
    return [make(Epilogue(_flat(results))), Map.in_full_vectors(finish)]


def _flat(view: View) -> View:
    batch, height, width, channels = view.shape
    step = view.strides[2 if channels == 1 else 3]
    shape = batch, height, 1, width * channels
    return view.restrided(shape, (*view.strides[:2], step * shape[3], step))
