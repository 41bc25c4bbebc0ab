"""Random inputs that differ enough to tell right code from wrong."""

from collections.abc import Mapping, Sequence

import numpy as np

from roundel.ir import Array, DType, Tensor

#: For each run, the range of integers that may be indices or counts. The likeliest to be refused
#: comes last, since that ends the comparison of a model with state.
_PLAIN_RANGES = ((0, 1), (0, 0), (1, 1), (0, 9))


def random_samples(inputs: Sequence[Tensor], fixed: Mapping[int, Array]) -> list[list[Array]]:
    """`fixed` has, by position, the inputs that must hold one value."""
    generator = np.random.default_rng(0)
    return [
        [
            np.asarray(fixed[n] if n in fixed else _values(t, run, generator), t.dtype.numpy)
            for n, t in enumerate(inputs)
        ]
        for run in range(len(_PLAIN_RANGES))
    ]


def _values(tensor: Tensor, run: int, generator: np.random.Generator) -> Array:
    shape, dtype = tensor.static_shape, tensor.dtype
    if dtype.numpy.kind in "iu" and dtype.numpy.itemsize > 2:
        return generator.integers(*_PLAIN_RANGES[run], shape, endpoint=True)
    shares = _shares(shape, generator, smooth=run % 2 == 1)
    if dtype is DType.BOOL:
        return shares > 0.5
    if dtype is DType.COMPLEX64:
        return shares + 1j * _shares(shape, generator, smooth=False)
    if dtype.numpy.kind == "f":
        # Some models take only positive numbers.
        return shares if run < 2 else shares * 2 - 1
    least, greatest = dtype.limits
    return np.asarray(np.rint(least + shares * (greatest - least)))


def _shares(shape: tuple[int, ...], generator: np.random.Generator, *, smooth: bool) -> Array:
    """From 0 to 1. To a trained model all white noise looks alike, so some drifts like a signal."""
    noise = np.asarray(generator.random(shape))
    if not smooth or noise.size < 16:
        return noise
    noise -= 0.5
    for axis in np.argsort(shape)[-2:]:
        noise = noise.cumsum(axis)
    return np.asarray((noise - noise.min()) / np.ptp(noise))
