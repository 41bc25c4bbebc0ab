"""Generates random test inputs, both white noise and smooth signals, for verification."""

from collections.abc import Mapping, Sequence

import numpy as np

from roundel.ir import Array, DType, Tensor

#: For each run, the range of integers that may be indices or counts. The likeliest to be refused
#: comes last, since that ends the comparison of a model with state.
_PLAIN_RANGES = ((0, 1), (0, 0), (1, 1), (0, 9))


def random_samples(inputs: Sequence[Tensor], fixed: Mapping[int, Array]) -> list[list[Array]]:
    """Returns a few samples. `fixed` gives, by position, the inputs that must hold one value."""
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
    noise = _unit_noise(shape, generator, smooth=run % 2 == 1)
    if dtype is DType.BOOL:
        return noise > 0.5
    if dtype is DType.COMPLEX64:
        return noise + 1j * _unit_noise(shape, generator, smooth=False)
    if dtype.is_float:
        # Some models take only positive numbers.
        return noise if run < 2 else noise * 2 - 1
    least, greatest = dtype.limits
    return np.asarray(np.rint(least + noise * (greatest - least)))


def _unit_noise(shape: tuple[int, ...], generator: np.random.Generator, *, smooth: bool) -> Array:
    """Returns noise from 0 to 1. A smooth random walk excites a trained model more variedly."""
    noise = np.asarray(generator.random(shape))
    if not smooth or noise.size < 16:
        return noise
    noise -= 0.5
    for axis in np.argsort(shape)[-2:]:
        noise = noise.cumsum(axis)
    return np.asarray((noise - noise.min()) / np.ptp(noise))
