"""Extends a comparison of two models to the outputs of their other signatures."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from roundel.data import Dataset, Sample
from roundel.evaluation.comparison import Comparison, NothingToCompareError, compare
from roundel.ir import Model, Signature


def with_signatures(
    found: Comparison, first: Model, second: Model, data: Dataset, executor: Executor | None
) -> Comparison:
    """Adds the outputs of each signature that the samples call, named as `signature: output`."""
    if len(first.signatures) < 2:
        return found
    called = {key for key, arrays in next(iter(data)).calls if arrays is not None}
    for signature in second.signatures:
        if signature.key not in called or not signature.graph:
            continue
        models = _as_main(first, signature), _as_main(second, signature)
        samples = Dataset(partial(_samples_of, signature.key, data), data.count)
        public = {tensor: name for name, tensor in signature.outputs}
        # A signature may do nothing but assign variables.
        with suppress(NothingToCompareError):
            own = compare(*models, samples, layers=False, executor=executor)
            outputs = (
                replace(output, name=f"{signature.key}: {public.get(tensor, output.name)}")
                for tensor, output in zip(own._output_tensors, own.outputs, strict=True)
            )
            found = replace(
                found,
                outputs=(*found.outputs, *outputs),
                _output_tensors=found._output_tensors + own._output_tensors,
            )
    return found


def _as_main(model: Model, entry: Signature) -> Model:
    """Swaps a signature's graph with the main one. No node calls either, so none has to change."""
    swap = {0: entry.graph, entry.graph: 0}
    graphs = tuple(model.graphs[swap.get(index, index)] for index in range(len(model.graphs)))
    signatures = tuple(s._replace(graph=swap.get(s.graph, s.graph)) for s in model.signatures)
    return Model(graphs, signatures=signatures)


def _samples_of(key: str, data: Dataset) -> Iterator[Sample]:
    for sample in data:
        inputs = {own: sample.arrays if arrays is None else arrays for own, arrays in sample.calls}
        calls = tuple((own, None if own == key else arrays) for own, arrays in inputs.items())
        yield Sample(sample.name, inputs[key], calls=calls)
