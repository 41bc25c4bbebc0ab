"""Hashes everything about a graph that affects its compiled code, for the code cache's keys."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
from blake3 import blake3

from roundel.ir.graph import Graph, Node
from roundel.ir.tensor import Quantization, Tensor


def fingerprint(graph: Graph) -> str:
    digest = blake3()
    numbers: dict[Tensor, int] = {}

    def feed(item: object) -> None:
        if isinstance(item, Tensor):
            if item not in numbers:
                numbers[item] = len(numbers)
                feed(_fields(item))
            feed(("tensor", numbers[item]))
        elif isinstance(item, Graph | Node | Quantization):
            feed(_fields(item))
        elif isinstance(item, Mapping):
            feed(list(item.items()))
        elif isinstance(item, np.ndarray):
            feed((item.dtype.str, item.shape))
            digest.update(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
        elif isinstance(item, tuple | list):
            digest.update(b"(")
            for element in item:
                feed(element)
            digest.update(b")")
        else:
            digest.update(f"{item!r},".encode())

    feed(graph)
    return digest.hexdigest()


def _fields(item: Any) -> list[object]:
    return [getattr(item, field.name) for field in fields(item)]
