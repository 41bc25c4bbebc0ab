"""Eliminates common subexpressions (CSE) and duplicate constants, by value numbering."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable

from roundel.ir import DType, Tensor
from roundel.ops import Operator
from roundel.ops.tensor.reshape import Reshaping
from roundel.passes.engine.editor import Editor, require
from roundel.passes.engine.registry import Changes, Use, sweep
from roundel.passes.engine.reshape_helpers import identity_copy
from roundel.passes.engine.rewrite_builder import DeclinedError

#: Constants of up to this many bytes are told apart by their bytes, and others by a digest.
_SHORT_BYTES = 256
#: By default, smaller constants are not merged: there are many, and each costs a rewrite.
_WORTH_SHARING = 4096


def _encoding(tensor: Tensor) -> Hashable:
    """Returns all that is needed to interpret the tensor's bytes."""
    q = tensor.quantization
    if q is None or tensor.dtype is DType.FLOAT32:
        return tensor.dtype, tensor.shape
    return tensor.dtype, tensor.shape, q.scales.tobytes(), q.zero_points.tobytes(), q.axis


def _is_plain_constant(tensor: Tensor) -> bool:
    is_packed = tensor.is_encoded or tensor.is_decoded
    return tensor.data is not None and not is_packed and not tensor.is_variable


def _operand_key(tensor: Tensor | None) -> Hashable:
    if tensor is not None and tensor.symbolic_value is not None:
        return _encoding(tensor), tensor.symbolic_value
    if tensor is None or tensor.data is None or tensor.data.size > _SHORT_BYTES:
        return tensor
    return (_encoding(tensor), tensor.data.tobytes()) if _is_plain_constant(tensor) else tensor


def _expression_key(op: Operator) -> Hashable:
    options = tuple(getattr(op, name) for name in op.declared_options)
    results = tuple(map(_encoding, (*op.outputs, *op.node.intermediates)))
    return op.name, tuple(map(_operand_key, op.inputs)), options, results


@sweep("common_subexpression_elimination", use=Use.ALWAYS)
def eliminate_common_subexpressions(g: Editor) -> Changes:
    """Operators with equal inputs and options are computed once."""
    firsts: dict[Hashable, Tensor] = {}
    for result in [node.outputs[0] for node in g.nodes() if node.outputs]:
        if (op := g.producer(result)) is None:
            continue
        key = _expression_key(op)
        first = g.producer(firsts.setdefault(key, result))
        if first is None or first.output is result:
            firsts[key] = result
            continue
        g.begin(op.node)
        try:
            merged = _merged(g, op, first)
        except DeclinedError:
            continue
        yield merged


def _merged(g: Editor, op: Operator, first: Operator) -> dict[Tensor, Tensor]:
    """Maps a duplicate's outputs to the first's. A graph output may need a copy, for its name."""
    merged = dict(zip(op.outputs, first.outputs, strict=True))
    for old, new in merged.items():
        if g.is_output(old) and (g.is_output(new) or len(merged) > 1):
            require(not isinstance(op, Reshaping), "a copy would be no better")
            merged[old] = identity_copy(g, new)
    return merged


def _share_constants(g: Editor, min_bytes: int) -> Changes:
    alike: dict[Hashable, list[Tensor]] = defaultdict(list)
    for tensor in dict.fromkeys(t for node in g.nodes() for t in node.operands):
        data = tensor.data
        if data is not None and data.size >= min_bytes and _is_plain_constant(tensor):
            alike[_encoding(tensor), data.flat[:_SHORT_BYTES].tobytes()].append(tensor)
    swaps: dict[Tensor, Tensor] = {}
    for group in (group for group in alike.values() if len(group) > 1):
        firsts: dict[bytes, Tensor] = {}
        for tensor in group:
            assert tensor.data is not None
            first = firsts.setdefault(hashlib.sha256(tensor.data.ravel().data).digest(), tensor)
            if first is not tensor:
                swaps[tensor] = first
    consumers = [node for node in g.nodes() if not swaps.keys().isdisjoint(node.operands)]
    for result in [node.outputs[0] for node in consumers if node.outputs]:
        if op := g.producer(result):
            g.begin(op.node)
            try:
                outputs = g.rebuilt(op, *op.node.rewired(swaps).inputs)
            except DeclinedError:
                continue
            yield dict(zip(op.outputs, outputs, strict=True))


@sweep("remove_duplicate_const", use=Use.DEFAULT)
def share_large_constants(g: Editor) -> Changes:
    """Large constants that are equal become one tensor."""
    return _share_constants(g, _WORTH_SHARING)


@sweep("remove_duplicate_const")
def share_all_constants(g: Editor) -> Changes:
    """If asked for by name: so do small ones."""
    return _share_constants(g, 0)
