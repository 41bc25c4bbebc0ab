"""Chooses the kernels of attention, and arranges its operands and scratch for them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from roundel.ir import Dim, DType
from roundel.ir.dims import always_at_most, ceil_div, product
from roundel.kernels.attention.blocks import FEW_QUERIES, KEY_BLOCK, round_up
from roundel.kernels.attention.flash import FlashAttention, KeySplit, MergeKeyBlocks
from roundel.kernels.attention.int8_products import Int8Products
from roundel.kernels.attention.int8_rows import Int8Rows, QuantizeInt8Rows
from roundel.kernels.attention.microkernel import DOT_DEPTH, left_dtype, register_tile
from roundel.kernels.attention.online_softmax import OnlineSoftmax, PartialResult, padded_queries
from roundel.kernels.attention.products import FloatProducts, Products
from roundel.kernels.attention.visibility import FindKeyLimits, KeyLimits
from roundel.kernels.copy import dense_copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.kernel import Kernel, map_views, views_in
from roundel.kernels.view import View, require_static
from roundel.lang.targets import Isa, Target

#: A block of this many queries fills whole register tiles and vectors, and its scores fit in L1.
_QUERY_BLOCK = 48


@dataclass(frozen=True)
class Scoring:
    """How the products of queries and keys become probabilities."""

    #: From a product to its score. The views in it are [*batch, token, key].
    score: Expression = RESULT
    limits: KeyLimits = KeyLimits()  # noqa: RUF009
    #: The mask that `score` adds last, if the keys that it hides at a row's ends are to be skipped.
    additive_mask: View | None = None
    beta: float = 1.0
    zeroes_nans: bool = False


def quantize_rows(x: View, *, are_keys: bool, centered: bool) -> tuple[Int8Rows, list[Kernel]]:
    """Returns keys or values [*batch, key, depth] in int8, and the kernels that quantize them."""
    x, kernels = with_contiguous_rows(x)
    rows = Int8Rows.scratch(x, are_keys=are_keys)
    mean = View.scratch(DType.FLOAT32, x.shape[-1:]) if centered else None
    return rows, [*kernels, QuantizeInt8Rows(x, rows, are_keys, mean)]


def with_contiguous_rows(view: View) -> tuple[View, list[Kernel]]:
    return (view, []) if 1 in (view.strides[-1], view.shape[-1]) else dense_copy(view)


def flash_attention(
    target: Target,
    queries: View,
    operands: tuple[View, View] | tuple[Int8Rows, Int8Rows],
    key_count: Dim,
    output: View,
    scoring: Scoring,
    repeats: int = 1,
) -> list[Kernel]:
    """Returns the kernels for attention on views that are [*batch, token or key, depth].

    `operands` are the keys and the values. All but the output may broadcast. Keys and values that
    broadcast along the last batch axis are shared by that group of queries, as are those that have
    one head for each `repeats` heads of the rest.
    """
    kernels: list[Kernel] = []

    def contiguous(view: View) -> View:
        view, copies = with_contiguous_rows(view)
        kernels.extend(copies)
        return view

    queries, operands = map_views((queries, operands), contiguous)
    score, limits = scoring.score, scoring.limits
    if scoring.additive_mask is not None:
        finder = FindKeyLimits.of(scoring.additive_mask)
        kernels.append(finder)
        limits = KeyLimits(finder.first, finder.last)
    if repeats > 1:
        heads = output.shape[:-2]

        def in_groups(view: View) -> View:
            by_head = view.broadcast((*heads, *(1, 1, *view.shape)[-2:]))
            return by_head.divided(len(heads) - 1, heads[-1] // repeats, repeats)

        queries, output, score, limits = map_views((queries, output, score, limits), in_groups)
        operands = map_views(operands, lambda view: view.expanded(view.rank - 2))
    batch, axis = output.shape[:-2], output.rank - 2
    operands = map_views(operands, lambda view: view.broadcast((*batch, *view.shape[-2:])))
    is_grouped = bool(batch) and all(view.strides[-3] == 0 for view in views_in(operands))
    if is_grouped:
        operands = map_views(operands, lambda view: view.at(0, axis - 1))

    def grouped(length: Dim, view: View) -> View:
        view = view.broadcast((*output.shape[:-1], length))
        return view if is_grouped else view.expanded(axis)

    queries = grouped(queries.shape[-1], queries)
    products = _products(target.isa, queries, operands, key_count)
    # The kernel stores the scores itself, so the epilogue's output only gives their shape.
    epilogue = Epilogue(products.scores.restrided((key_count,), (1,)), score)
    return kernels + _kernels(
        target,
        products,
        key_count,
        epilogue.changed(partial(grouped, key_count)),
        map_views(limits, partial(grouped, 1)),
        partial(
            OnlineSoftmax.of,
            grouped(output.shape[-1], output),
            lanes=target.isa.lanes,
            beta=scoring.beta,
            zeroes_nans=scoring.zeroes_nans,
        ),
    )


def _floats(*shape: Dim) -> View:
    return View.scratch(DType.FLOAT32, shape)


def _products(
    isa: Isa, queries: View, operands: tuple[View, View] | tuple[Int8Rows, Int8Rows], count: Dim
) -> Products:
    lanes = isa.lanes
    total, depth = product(queries.shape[-3:-1]), require_static(queries.shape[-1])
    # Scalar code runs where RAM is scarce, so its block is at most one register tile of floats.
    scalar_block = register_tile(isa)[0] if isinstance(operands[0], View) else 1
    block = _QUERY_BLOCK if lanes > 1 else scalar_block
    block = min(total, block) if isinstance(total, int) else block
    multiple = max(lanes, DOT_DEPTH)
    columns = round_up(min(count, KEY_BLOCK) if isinstance(count, int) else KEY_BLOCK, multiple)
    staged, scores = (block, round_up(depth, multiple)), _floats(block, columns)
    keys, values = operands
    if isinstance(keys, View) and isinstance(values, View):
        is_packed = lanes > 1 and not always_at_most(total, FEW_QUERIES)
        packed = _floats(ceil_div(count, lanes), depth, lanes) if is_packed else None
        return FloatProducts(queries, _floats(*staged), scores, keys, values, packed)
    assert isinstance(keys, Int8Rows) and isinstance(values, Int8Rows)
    each = padded_queries(block, lanes)
    return Int8Products(
        queries,
        View.scratch(left_dtype(isa, is_signed=True), staged),
        scores,
        keys,
        values,
        query_scales=_floats(block),
        query_sums=View.scratch(DType.INT32, (block,)),
        value_scales=_floats(columns),
        weights=View.scratch(left_dtype(isa, is_signed=False), scores.shape),
        weight_peaks=View.scratch(DType.UINT32, (each, lanes)),
        weight_scales=_floats(each),
        inverse_scales=_floats(each),
    )


def _kernels(
    target: Target,
    products: Products,
    key_count: Dim,
    epilogue: Epilogue,
    limits: KeyLimits,
    make_softmax: Callable[[int], OnlineSoftmax],
) -> list[Kernel]:
    """Returns flash attention, and a merging kernel if threads may have to split the keys."""
    lanes, threads = target.isa.lanes, target.options.threads
    block = require_static(products.scores.shape[0])
    softmax, each = make_softmax(block), padded_queries(block, lanes)
    attention = partial(
        FlashAttention,
        products,
        key_count,
        epilogue,
        limits,
        softmax,
        _floats(each, lanes),
        _floats(each),
    )
    *head, group, tokens, _ = products.queries.shape
    heads = product(head)
    divides_evenly = isinstance(heads, int) and heads % threads == 0
    has_many_queries = always_at_most(FEW_QUERIES + 1, group * tokens)
    if (
        1 in (threads, lanes)
        or divides_evenly
        or has_many_queries
        or always_at_most(key_count, KEY_BLOCK)
    ):
        return [attention(None)]
    few = min(block, FEW_QUERIES)
    blocks = (*head, ceil_div(key_count, KEY_BLOCK))
    results = PartialResult.scratch(blocks, few, softmax.width, lanes)
    merge = MergeKeyBlocks(results, key_count, limits, make_softmax(few))
    return [attention(KeySplit(threads, results)), merge]
