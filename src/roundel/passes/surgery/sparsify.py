"""Stores a constant in TFLite's sparse form: a tree with a dense or sparse level for each axis."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from roundel.errors import OptionError
from roundel.ir import Array, DType, Model, Record, Tensor
from roundel.passes.engine.build_helpers import int32

#: The schema's numbers for the kinds of level, and for the type of their vectors.
_FORMATS = {"d": 0, "s": 1}
_INT32_VECTOR = 1


def sparsified(
    model: Model,
    name: str,
    *,
    formats: Sequence[str] = (),
    traversal_order: Sequence[int] = (),
    block_size: Sequence[int] = (),
    block_map: Sequence[int] = (),
) -> Model:
    """Returns the model with the constants of that name stored without their zeros.

    `formats` has "d" (dense) or "s" (sparse) for each axis; by default the last is sparse.
    `block_size` cuts the axes in `block_map`, by default the last ones, into dense blocks.
    `traversal_order` lists the axes and then, numbered after them, those of a block.
    """
    named = [tensor for tensor in model.all_tensors if tensor.name == name]
    if not named:
        raise OptionError(f"there is no tensor {name!r:.80}")
    swaps = {t: _sparse(t, formats, traversal_order, block_size, block_map) for t in named}
    return model.rewired(swaps)


def _expect(condition: object, tensor: Tensor, problem: str) -> None:
    if not condition:
        raise OptionError(f"tensor {tensor} cannot be made sparse: {problem}")


def _sparse(
    tensor: Tensor,
    formats: Sequence[str],
    order: Sequence[int],
    sizes: Sequence[int],
    blocked: Sequence[int],
) -> Tensor:
    rank, dense = tensor.rank, None if tensor.dtype is DType.STRING else tensor.value
    _expect(dense is not None and rank, tensor, "it is no dense constant of numbers with an axis")
    assert dense is not None
    # With nothing to store, a file could not tell it from a tensor that is no constant.
    _expect(dense.any(), tensor, "it holds nothing but zeros")
    formats = formats or "d" * (rank - 1) + "s"
    blocked = blocked or range(rank - len(sizes), rank)
    order = list(order or range(rank + len(sizes)))
    is_valid = len(formats) == rank and set(formats) <= _FORMATS.keys()
    _expect(is_valid, tensor, f"the format needs a d or an s for each of its {rank} axes")
    is_valid = len(sizes) == len(blocked) and list(blocked) == sorted({*blocked} & {*range(rank)})
    _expect(is_valid, tensor, "the block map needs an axis for each block size, in rising order")
    is_valid = sorted(order[:rank]) + sorted(order[rank:]) == list(range(rank + len(sizes)))
    _expect(is_valid, tensor, "the traversal order must list its axes, and then those of a block")
    for axis, size in zip(blocked, sizes, strict=True):
        _expect(
            size > 0 and dense.shape[axis] % size == 0,
            tensor,
            f"{size} does not divide axis {axis}",
        )
        split = (*dense.shape[:axis], -1, size, *dense.shape[axis + 1 :])
        dense = np.moveaxis(dense.reshape(split), axis + 1, -1)
    kinds = [formats[axis] if axis < rank else "d" for axis in order]
    stored, levels = _tree(dense.transpose(order), kinds)
    fields = {
        "traversal_order": int32(order),
        "block_map": int32(list(blocked)),
        "dim_metadata": tuple(levels),
    }
    extras = {**tensor.extras, "sparsity": Record("SparsityParameters", fields)}
    return replace(tensor, data=stored.view(np.uint8), extras=extras)


def _tree(dense: Array, kinds: Sequence[str]) -> tuple[Array, list[Record]]:
    """Returns the leaves and the levels. Each row of `branches` is all that lies below one node."""
    branches, levels = dense.reshape(1, -1), []
    for axis, kind in enumerate(kinds):
        length, below = dense.shape[axis], prod(dense.shape[axis + 1 :])
        children = branches.reshape(-1, length, below)
        kept = children.any(axis=2) | (kind == "d")
        dense_size = length if kind == "d" else 0
        fields: dict[str, object] = {"format": _FORMATS[kind], "dense_size": dense_size}
        segments = np.concatenate([[0], kept.sum(axis=1).cumsum()])
        for name, numbers in (("array_segments", segments), ("array_indices", np.nonzero(kept)[1])):
            vector = Record("Int32Vector", {"values": numbers.astype(np.int32)})
            fields[f"{name}_type"] = _INT32_VECTOR if kind == "s" else 0
            fields[name] = vector if kind == "s" else None
        levels.append(Record("DimensionMetadata", fields))
        branches = children[kept]
    return branches.reshape(-1), levels
