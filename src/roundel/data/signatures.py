"""Opens data for each of a model's signatures, and interleaves it into one stream of samples.

A sample is then one call of each signature, in the order in which their data was given. So a
variable that they share goes through the values that it will have in use.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from roundel.compiler.program import Port
from roundel.data.dataset import Dataset, Sample
from roundel.data.description import Description
from roundel.data.names import InputNames
from roundel.data.request import Data, RandomSource, context_of, for_signature
from roundel.data.sources import open_data
from roundel.errors import OptionError, located
from roundel.ir import DType, Model


def open_for_signatures(model: Model, data: object) -> Dataset:
    """Does what `open_data` does for the main graph, but takes a source for each signature too.

    Those are a mapping from the signatures' keys, or paths written as KEY=PATH. The signatures that
    have fewer samples than the rest repeat theirs.
    """
    request = data if isinstance(data, Data) else Data(data)
    graphs = {signature.key: signature.graph for signature in model.signatures}
    ports = [tuple(map(Port.of, graph.inputs)) for graph in model.graphs]
    main = next((key for key, index in graphs.items() if not index), "")
    sources = _sources(request, graphs, main, InputNames(ports[0], context_of(request).model))
    if not sources:
        return open_data(request, ports[0])
    if main not in sources and ports[0]:
        raise OptionError(
            f"there is no data for the model's first signature, {main!r}",
            remedy="give that some too, since the model's error is measured from it",
        )
    datasets: dict[str, Dataset] = {}
    for key, source in sources.items():
        if own_ports := ports[graphs.get(key, 0)]:
            own = for_signature(request, source, Description(model, key), is_main=key == main)
            with located(f"signature {key!r}"):
                datasets[key] = open_data(own, own_ports)
    return _interleaved(datasets, main) if datasets else open_data(None, ports[0])


def _sources(
    request: Data, graphs: Mapping[str, int], main: str, inputs: InputNames
) -> dict[str, object]:
    """Returns the source for each signature, or nothing if the data is only the main graph's."""
    source = request.source
    if isinstance(source, RandomSource) and any(graphs.values()) and not source.input_shapes:
        return dict.fromkeys([main, *graphs], source)
    if isinstance(source, Mapping):
        if not any(key in graphs and inputs.named(key) is None for key in source):
            return {}
        return {_known(key, graphs): own for key, own in source.items()}
    listed: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if not graphs or not all(isinstance(item, str | os.PathLike) for item in listed):
        return {}
    paths: dict[str, list[Path]] = {}
    is_keyed, takes_text = False, any(port.dtype is DType.STRING for port in inputs.ports)
    for name in map(os.fsdecode, listed):
        key, sign, path = name.partition("=")
        if sign and (key in graphs or not takes_text) and not os.path.lexists(name):
            paths.setdefault(_known(key, graphs), []).append(Path(path).expanduser())
            is_keyed = True
        else:
            paths.setdefault(main, []).append(Path(name))
    return dict(paths) if is_keyed else {}


def _known(key: object, graphs: Mapping[str, int]) -> str:
    if not isinstance(key, str) or key not in graphs:
        raise OptionError(
            f"there is data for {key!r:.60}, but the model has no such signature",
            remedy=f"choose from {', '.join(map(repr, graphs))}",
        )
    return key


def _interleaved(datasets: Mapping[str, Dataset], main: str) -> Dataset:
    counts = []
    for key, dataset in datasets.items():
        with located(f"signature {key!r}"):
            counts.append(dataset.counted())

    def samples() -> Iterator[Sample]:
        repeated = (chain.from_iterable(repeat(dataset)) for dataset in datasets.values())
        for row in islice(zip(*repeated, strict=True), max(counts)):
            given = dict(zip(datasets, row, strict=True))
            calls = [(key, None if key == main else own.arrays) for key, own in given.items()]
            calls += [] if main in given else [(main, None)]
            yield given.get(main, Sample(row[0].name, ()))._replace(calls=tuple(calls))

    return Dataset(samples, max(counts))
