"""Lets all the passes over the samples share one compiled probe, since compiling takes longest."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TypeAlias

from roundel.data import Sample
from roundel.evaluation.probe import ActivationProbe
from roundel.evaluation.shared_probe import SharedProbe
from roundel.ir import Array, Tensor


class ProbeView:
    """Gives some of a shared probe's tensors, as they are once their channels have been rescaled.

    So the probe of a model serves its equalized form too.
    """

    def __init__(
        self,
        shared: SharedProbe,
        tensors: Sequence[Tensor],
        factors: Mapping[Tensor, Array] = MappingProxyType({}),
    ) -> None:
        self.shared, self.tensors, self.factors = shared, tuple(tensors), dict(factors)
        self.chunk_size, self.inner = shared.probe.chunk_size, shared.probe.inner
        indices = {tensor: index for index, tensor in enumerate(shared.probe.tensors)}
        self._sources = [(indices[tensor], factors.get(tensor)) for tensor in self.tensors]

    def runs(self, samples: Iterable[Sample]) -> Iterator[list[Array]]:
        for values in self.shared.runs(samples):
            for index, factors in self._sources:
                if factors is not None:
                    values[index] *= factors
            yield [values[index] for index, _ in self._sources]


Probe: TypeAlias = ActivationProbe | ProbeView
