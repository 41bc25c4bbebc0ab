"""Finds tied weights: those that several graphs of a model share.

Graphs cannot share a tensor, so a file has a copy in each. Equal data alone does not show that two
constants are the same weights, and nor does a common buffer: exporters merge all equal constants,
such as biases that are still zero. So whole layers are matched, by their first distinctive weights.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from roundel.training.weights.layers import Parameter


class _Fingerprint(NamedTuple):
    """A layer's parameters, with what identifies them in another graph."""

    parameters: Sequence[Parameter]
    contents: tuple[Hashable, ...]
    #: Two layers are the same if any of these is.
    keys: list[Hashable]


def shared_parameters(
    graphs: Sequence[Sequence[Sequence[Parameter]]],
) -> dict[Parameter, Parameter]:
    """Maps each copy to its original in an earlier graph. Takes each graph's layers, in order."""
    originals: dict[Parameter, Parameter] = {}
    earlier: dict[Hashable, _Fingerprint] = {}
    for layers in graphs:
        fingerprints = list(_fingerprints(layers))
        for layer in fingerprints:
            if twin := next((earlier[key] for key in layer.keys if key in earlier), None):
                for copy, original in _equal_pairs(layer, twin):
                    if copy is not (first := originals.get(original, original)):
                        originals.setdefault(copy, first)
        for layer in fingerprints:
            for key in layer.keys:
                earlier.setdefault(key, layer)
    return originals


def _equal_pairs(layer: _Fingerprint, twin: _Fingerprint) -> Iterator[tuple[Parameter, Parameter]]:
    unpaired = list(zip(twin.contents, twin.parameters, strict=True))
    for content, parameter in zip(layer.contents, layer.parameters, strict=True):
        if pair := next((pair for pair in unpaired if pair[0] == content), None):
            unpaired.remove(pair)
            yield parameter, pair[1]


def _fingerprints(layers: Sequence[Sequence[Parameter]]) -> Iterator[_Fingerprint]:
    contents = [tuple(map(_content, layer)) for layer in layers]
    anchors = [
        next((c for c, p in zip(own, layer, strict=True) if _is_distinctive(p)), None)
        for own, layer in zip(contents, layers, strict=True)
    ]
    previous, distance = None, 0
    occurrences: Counter[Hashable] = Counter()
    for index, (layer, content, anchor) in enumerate(zip(layers, contents, anchors, strict=True)):
        names = tuple(parameter.tensor.name for parameter in layer)
        keys: list[Hashable]
        if anchor:
            # Layers that were cloned from one another are told apart by name, or else by order.
            occurrences[anchor] += 1
            keys = [(anchor, names), (anchor, occurrences[anchor]), anchor]
            previous, distance = (anchor, occurrences[anchor]), 0
        else:
            # A layer of only zeros and ones, such as a new normalization, is known by its place.
            distance += 1
            place = (previous, distance, content)
            keys = [(place, "names", names)]
            if following := next(filter(None, anchors[index:]), None):
                keys.append((place, "before", following))
            elif previous:
                keys.append((place, "buffers", tuple(p.value.ctypes.data for p in layer)))
        yield _Fingerprint(layer, content, keys)


def _content(parameter: Parameter) -> Hashable:
    digest = blake3(np.ascontiguousarray(parameter.value).reshape(-1).view(np.uint8).data).digest()
    return digest, parameter.value.shape, parameter.trained_by_default


def _is_distinctive(parameter: Parameter) -> bool:
    """Whether the values are unlike those of a constant initializer or an identity matrix."""
    value = parameter.value
    is_uniform = (value == value.flat[0]).all()
    return not is_uniform and not ((value == 0) | (np.abs(value) == 1)).all()
