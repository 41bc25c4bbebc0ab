"""Gives two models the same samples, though their inputs may differ in type, order and layout."""

from collections.abc import Iterator, Sequence
from itertools import count, zip_longest

import numpy as np

from roundel.compiler.program import Port
from roundel.data import Dataset, Sample, open_data
from roundel.data.values import takes_reals
from roundel.errors import InputError, ModelError
from roundel.ir import Array, Shape, Tensor
from roundel.ir.dims import shape_hint, surely_differ

_SEPARATE = "give the second model data of its own, with --second-data"
_LAYOUTS = ((0, 2, 3, 1), (0, 3, 1, 2))


def match_ports(first: Sequence[Tensor | Port], second: Sequence[Tensor | Port]) -> list[int]:
    """Returns the position of each of the first ports among the second.

    Ports pair by name where each side has that name once, and the rest pair in order. Those left
    over get positions past the end.
    """
    first_names, second_names = [port.name for port in first], [port.name for port in second]
    named = {
        name: second_names.index(name)
        for name in first_names
        if first_names.count(name) == second_names.count(name) == 1
    }
    others = (position for position in count() if position not in named.values())
    return [named[name] if name in named else next(others) for name in first_names]


def paired_data(
    first: Sequence[Port], second: Sequence[Port], data: object, second_data: object
) -> Dataset:
    """Returns samples that hold the first model's inputs, and then the second's."""
    if second_data is not None:
        return _zipped(open_data(data, first), open_data(second_data, second))
    if len(first) != len(second):
        raise ModelError(
            f"the first model takes {len(first)} inputs, and the second {len(second)}",
            remedy=_SEPARATE,
        )
    sources = match_ports(second, first)
    adapters = [
        _InputAdapter(first[number], port) for number, port in zip(sources, second, strict=True)
    ]
    dataset = open_data(data, first, also=[second[n] for n in match_ports(first, second)])

    def samples() -> Iterator[Sample]:
        for sample in dataset:
            adapted = (
                adapter.adapt(sample.arrays[n])
                for n, adapter in zip(sources, adapters, strict=True)
            )
            yield sample._replace(arrays=(*sample.arrays, *adapted))

    return Dataset(samples, dataset.count)


class _InputAdapter:
    """Transposes or reshapes the first model's input to suit the second's."""

    def __init__(self, source: Port, target: Port) -> None:
        self._order: tuple[int, ...] | None = None
        self._shape: tuple[int, ...] | None = None
        refusal = ModelError(
            f"the first model takes {source}, and the second {target}", remedy=_SEPARATE
        )
        if takes_reals(source) != takes_reals(target):
            raise refusal
        if _agree(source.shape, target.shape):
            return
        layouts = _LAYOUTS if len(source.shape) == 4 else ()
        permutations = (
            o for o in layouts if _agree(tuple(source.shape[a] for a in o), target.shape)
        )
        self._order = next(permutations, None)
        if self._order is None:
            shapes = shape_hint(source.shape), shape_hint(target.shape)
            if [n for n in shapes[0] if n != 1] != [n for n in shapes[1] if n != 1]:
                raise refusal
            self._shape = shapes[1]

    def adapt(self, array: Array) -> Array:
        if self._order:
            return array.transpose(self._order)
        fits = self._shape is not None and array.size == np.prod(self._shape)
        return array.reshape(self._shape) if fits else array


def _agree(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and not any(map(surely_differ, a, b))


def _zipped(first: Dataset, second: Dataset) -> Dataset:
    def samples() -> Iterator[Sample]:
        for number, (a, b) in enumerate(zip_longest(first, second)):
            if a is None or b is None:
                raise InputError(
                    f"the {'first' if a is None else 'second'} model's data ends after "
                    f"{number} samples, but the other's goes on"
                )
            yield Sample(f"{a.name} and {b.name}", a.arrays + b.arrays, a.labels or b.labels)

    return Dataset(samples, first.count)
