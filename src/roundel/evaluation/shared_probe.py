"""Lets one compiled probe serve calibration and every comparison with the same float model."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from math import inf

from blake3 import blake3

from roundel.analysis.summary import macs_of
from roundel.data import Dataset, Sample
from roundel.evaluation.parts import PartFinder
from roundel.evaluation.probe import ActivationProbe, is_streaming
from roundel.evaluation.ranked_rows import rankings
from roundel.ir import Array, Graph, Model, Tensor
from roundel.ir.dims import is_static
from roundel.ops.core.inference import infer
from roundel.ops.core.linking import link

#: The results of this many samples are remembered, unless each sample's are larger than this.
_REMEMBERED_SAMPLES, _MAX_REMEMBERED_BYTES = 32, 4 << 20
#: Unoptimized code loses about a third of a second on this many multiply-accumulates.
_BRIEF_MACS = 2.5e10


def result_tensors(graph: Graph) -> list[Tensor]:
    """Returns the outputs, and the tensors that show how those are assembled and ranked."""
    return list(dict.fromkeys([*graph.outputs, *PartFinder(graph).tensors, *rankings(graph)]))


class SharedProbe:
    """Probes a model's results and some other tensors, and remembers the latest results."""

    def __init__(self, model: Model, tensors: Sequence[Tensor]) -> None:
        self.model, self._others = model, tensors
        self.results = result_tensors(model.main)
        #: It gives the results first.
        self.probe = ActivationProbe(model, list(dict.fromkeys([*self.results, *tensors])))
        self._remembered: OrderedDict[bytes, list[Array]] = OrderedDict()
        #: A streaming model's results depend on the samples before.
        self._remembers = not is_streaming(model)

    def __reduce__(self) -> tuple[type["SharedProbe"], tuple[object, ...]]:
        return SharedProbe, (self.model, self._others)

    def is_brief(self, data: Dataset) -> bool:
        """Whether a model like this one runs all the data sooner than LLVM would optimize it."""
        return self._macs * (data.count or inf) <= _BRIEF_MACS

    @cached_property
    def _macs(self) -> float:
        """The multiply-accumulates of one run, or infinity if the data decides them."""
        graph, *others = self.model.graphs
        if others or not all(is_static(tensor.shape) for tensor in graph.tensors):
            return inf
        inference = infer(link(self.model))
        return sum(macs_of(node, inference) or 0 for node in inference.graph.nodes) or inf

    def runs(self, samples: Iterable[Sample]) -> Iterator[list[Array]]:
        """Yields the values of all the probe's tensors."""
        samples = list(samples)
        for sample, values in zip(samples, self.probe.runs(samples), strict=True):
            results = values[: len(self.results)]
            if self._remembers and sum(a.nbytes for a in results) <= _MAX_REMEMBERED_BYTES:
                self._remembered[_digest(sample)] = [array.copy() for array in results]
                if len(self._remembered) > _REMEMBERED_SAMPLES:
                    self._remembered.popitem(last=False)
            yield values

    def result_runs(self, samples: Iterable[Sample]) -> Iterator[list[Array]]:
        """Yields the results alone, and runs the model only for those that it lacks."""
        for batch in ([sample] for sample in samples) if self._remembers else [list(samples)]:
            if self._remembers and (results := self._remembered.get(_digest(batch[0]))):
                yield results
            else:
                yield from (values[: len(self.results)] for values in self.runs(batch))


def _digest(sample: Sample) -> bytes:
    digest = blake3()
    for array in sample.arrays:
        digest.update(repr((array.dtype, array.shape)).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.digest()
