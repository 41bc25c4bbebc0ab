"""Lists a model's nodes, tensors and constants as plain data."""

from collections import Counter
from collections.abc import Iterator
from enum import Enum
from typing import Any

import numpy as np

from roundel.analysis.json_numbers import finite
from roundel.compiler.program import Port
from roundel.formats.flatbuffer.versions import version_to_write
from roundel.ir import Array, Model, Node, Record, Tensor
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.shapes import Padding

_NAMED_VALUES: dict[str, type[Enum]] = {"fused_activation_function": Activation, "padding": Padding}


def _plain(value: object) -> object:
    if isinstance(value, Record):
        return {name: _plain(field) for name, field in value.fields.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else finite(value)


def options_of(node: Node) -> dict[str, object]:
    options = {}
    for name, value in node.options.fields.items() if node.options else ():
        names = {member.value: member.name for member in _NAMED_VALUES.get(name, ())}
        options[name] = names.get(value, _plain(value)) if names else _plain(value)
    return options


def shape_of(tensor: Tensor | Port) -> list[int | str]:
    return [dim if isinstance(dim, int) else str(dim) for dim in tensor.shape]


def list_nodes(model: Model) -> list[dict[str, Any]]:
    return [
        {
            "graph": number,
            "position": position,
            "operator": node.custom_code or node.op,
            "version": version_to_write(node),
            "inputs": [tensor and tensor.name for tensor in node.inputs],
            "outputs": [tensor.name for tensor in node.outputs],
            "options": options_of(node),
        }
        for number, graph in enumerate(model.graphs)
        for position, node in enumerate(graph.nodes)
    ]


def list_tensors(model: Model) -> list[dict[str, Any]]:
    return [
        {
            "graph": number,
            "position": position,
            "name": tensor.name,
            "dtype": str(tensor.dtype),
            "shape": shape_of(tensor),
            "constant": tensor.data is not None and not tensor.is_variable,
            **{
                key: _plain(getattr(tensor.quantization, key, None))
                for key in ("scales", "zero_points", "axis", "minimum", "maximum")
            },
        }
        for number, graph in enumerate(model.graphs)
        for position, tensor in enumerate(graph.tensors)
    ]


def constants(model: Model) -> Iterator[tuple[str, Array]]:
    """Yields each constant by name, with "#2" and so on after a name that repeats.

    A constant of a type that NumPy lacks comes as bytes.
    """
    used: set[str] = set()
    repeats: Counter[str] = Counter()
    for tensor in model.all_tensors:
        if tensor.data is not None:
            # A zip archive would cut a name at a null, and cannot hold a very long one.
            key = name = tensor.name.replace("\0", "")[:1000]
            while key in used:
                repeats[name] += 1
                key = f"{name}#{repeats[name] + 1}"
            used.add(key)
            value = tensor.decoded.value
            yield key, tensor.data if value is None else value
