"""Generates random test inputs, both white noise and smooth signals, for verification."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from roundel.errors import InputError
from roundel.firmware.plan import ExportPlan
from roundel.ir import Array, DType, Symbol, Tensor
from roundel.ir.dims import as_symbol, format_shape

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


def samples_of_several_lengths(inputs: Sequence[Tensor], plan: ExportPlan) -> list[list[Array]]:
    """Returns samples at both ends of each length's range, next to those, and in between."""
    generator = np.random.default_rng(0)
    choices = {}
    for symbol, _, least in plan.lengths:
        between = generator.integers(least, symbol.hint, 4, endpoint=True)
        ends = [symbol.hint, least, least + 1, symbol.hint - 1]
        choices[symbol] = np.clip([*ends, *between], least, symbol.hint).tolist()
    samples = []
    for run in range(2 * len(_PLAIN_RANGES)):
        lengths = {symbol: values[run] for symbol, values in choices.items()}
        # The maximum lengths suit the model, so this ends.
        while not all(guard.holds(lengths) for guard in plan.manifest.guards):
            lengths = {symbol: min(value + 1, symbol.hint) for symbol, value in lengths.items()}
        pairs = zip(inputs, plan.inputs, strict=True)
        sized = (replace(tensor, shape=slot.shape_at(lengths)) for tensor, slot in pairs)
        samples.append([np.asarray(_values(t, run // 2, generator), t.dtype.numpy) for t in sized])
    return samples


def lengths_of(sample: Sequence[Array], plan: ExportPlan) -> dict[Symbol, int]:
    """Returns the lengths that a run on the sample is given, or raises if it has no such run."""
    sizes = {
        as_symbol(dim): size
        for slot, array in zip(plan.inputs, sample, strict=True)
        for dim, size in zip(slot.port.shape, array.shape, strict=False)
    }
    lengths = {length.symbol: sizes[length.symbol] for length in plan.lengths}
    if lengths and not (
        all(least <= lengths[symbol] <= symbol.hint for symbol, _, least in plan.lengths)
        and all(guard.holds(lengths) for guard in plan.manifest.guards)
        and [slot.shape_at(lengths) for slot in plan.inputs] == [array.shape for array in sample]
    ):
        found = ", ".join(format_shape(array.shape) for array in sample)
        taken = [format_shape(slot.port.shape) for slot in plan.inputs]
        taken += [f"{n.least} <= {n.name} <= {n.greatest}" for n in plan.lengths]
        taken += map(str, plan.manifest.guards)
        raise InputError(f"a sample has the shape {found}, but the export takes {', '.join(taken)}")
    return lengths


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
