"""Converts matrix products, and Einsum as pairwise batched matrix products."""

from collections import Counter
from collections.abc import Sequence

from roundel.formats.onnx.arrays import align_to_axis, fill, positions, reduce_axes
from roundel.formats.onnx.blockwise import blockwise_rows
from roundel.formats.onnx.control.subgraphs import Iteration, repeat
from roundel.formats.onnx.converters.reduction import first_extreme
from roundel.formats.onnx.registry import OnnxNode, converts
from roundel.ir import DType
from roundel.ir.dims import product, surely_differ
from roundel.ops.core.checks import expect, expect_equal, expect_rank
from roundel.ops.core.value import Value, where


def dense(x: Value, weights: Value, bias: Value | None = None) -> Value:
    """x @ weights.T + bias"""
    expect_equal("the row length", x.tensor, x.shape[-1], weights.tensor, weights.shape[1])
    return x.apply("FULLY_CONNECTED", weights, bias, keep_num_dims=x.rank != 2)


def matmul(a: Value, b: Value) -> Value:
    """Multiplies as `numpy.matmul` does."""
    if b.rank == 1:
        return matmul(a, b.expand_dims(1)).squeeze(-1)
    if a.rank == 1:
        return matmul(a.expand_dims(0), b).squeeze(-2)
    if a.dtype is not DType.FLOAT32:
        expect_equal("the row length", a.tensor, a.shape[-1], b.tensor, b.shape[-2])
        return reduce_axes("SUM", a.expand_dims(-1) * b.expand_dims(-3), [-2])
    if b.rank == 2 and b.array is not None and b.size:
        return dense(a, b.transpose([1, 0]))
    rows = blockwise_rows(b, is_transposed=True)
    return dense(a, rows) if rows else a.apply("BATCH_MATMUL", b)


@converts("MatMul")
def matrix_product(node: OnnxNode, a: Value, b: Value) -> Value:
    return matmul(a, b)


@converts("Gemm")
def gemm(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    expect_rank(b.tensor, 2)
    a = a.moveaxis(-1, -2) if node["transA"] and a.rank > 1 else a
    alpha, beta = float(node["alpha"]), float(node["beta"])
    if a.dtype is not DType.FLOAT32:
        result = matmul(a, b.transpose([1, 0]) if node["transB"] else b)
        if alpha == beta == 1:
            return result + c if c else result
        scaled = result.astype(DType.FLOAT32) * alpha
        return (scaled + c.astype(DType.FLOAT32) * beta if c else scaled).astype(a.dtype)
    bias = c * beta if c and beta else None
    if a.rank == 1:
        result = matmul(b, a) if node["transB"] else matmul(a, b)
    elif rows := blockwise_rows(b, is_transposed=not node["transB"]):
        result = dense(a, rows)
    elif b.array is None or not b.size:
        result = a.apply("BATCH_MATMUL", b, adjoint_rhs=bool(node["transB"]))
    else:
        weights = b if node["transB"] else b.transpose([1, 0])
        units = weights.shape[0]
        if bias and alpha == 1 and bias.shape in ((units,), (1, units)):
            return dense(a, weights, bias.reshape([units]))
        result = dense(a, weights)
    return result * alpha + bias if bias else result * alpha


#: A value, and a label for each of its axes.
Labelled = tuple[Value, Sequence[str]]


@converts("Einsum")
def einsum(node: OnnxNode, *values: Value) -> Value:
    left, arrow, right = node["equation"].replace(" ", "").partition("->")
    subscripts = left.split(",")
    expect(len(subscripts) == len(values), f"its equation is not for {len(values)} inputs")
    terms = [(x, _labels(letters, x.rank)) for x, letters in zip(values, subscripts, strict=True)]
    uses = Counter(label for _, labels in terms for label in labels)
    unnamed = sorted((label for label in uses if label[0] == "."), reverse=True)
    if arrow:
        ellipsis_rank = len(unnamed) if "..." in right else 0
        wanted = _labels(right, len(right.replace("...", "")) + ellipsis_rank)
    else:
        wanted = [*unnamed, *sorted(n for n in uses if uses[n] == 1 and n not in unnamed)]
    result, *others = map(_without_repeats, terms)
    for number, term in enumerate(others):
        later = {label for _, labels in others[number + 1 :] for label in labels}
        result = _contracted(result, term, {*wanted, *later})
    x, labels = _summed(result, set(wanted))
    return x.transpose([labels.index(label) for label in wanted])


def _labels(letters: str, rank: int) -> list[str]:
    """Labels each axis. Those under an ellipsis are numbered from the last, as they broadcast."""
    before, ellipsis, after = letters.partition("...")
    count = rank - len(before + after)
    expect(count >= 0 if ellipsis else count == 0, f"{letters!r:.40} does not name {rank} axes")
    return [*before, *(f".{n}" for n in reversed(range(count))), *after]


def _without_repeats(term: Labelled) -> Labelled:
    """Takes the diagonal of axes that share a label."""
    x, labels = term
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) < axis:
            row, column = (
                align_to_axis(positions(x.builder, x.shape[n]), n, x.rank) for n in (first, axis)
            )
            diagonal = reduce_axes("SUM", where(row.equal(column), x, 0), [axis])
            return _without_repeats((diagonal, [*labels[:axis], *labels[axis + 1 :]]))
    return term


def _summed(term: Labelled, kept: set[str]) -> Labelled:
    x, labels = term
    summed_axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return reduce_axes("SUM", x, summed_axes), [label for label in labels if label in kept]


def _contracted(first: Labelled, second: Labelled, needed: set[str]) -> Labelled:
    """Contracts two terms into one, by a batched matrix product."""
    a, a_labels = _summed(first, {*needed, *second[1]})
    b, b_labels = _summed(second, {*needed, *a_labels})
    pairs = [*zip(a_labels, a.shape, strict=True), *zip(b_labels, b.shape, strict=True)]
    dims = dict(pairs) | {label: dim for label, dim in pairs if dim != 1}
    batch = [label for label in a_labels if label in b_labels and label in needed]
    inner = [label for label in a_labels if label in b_labels and label not in needed]
    rows = [label for label in a_labels if label not in b_labels]
    columns = [label for label in b_labels if label not in a_labels]

    def grouped(x: Value, labels: Sequence[str], *groups: list[str]) -> Value:
        labelled_dims = zip(labels, x.shape, strict=True)
        x = x.broadcast_to([dims[label] if dim == 1 else dim for label, dim in labelled_dims])
        x = x.transpose([labels.index(label) for group in groups for label in group])
        kept = [group for group in groups if group or group is not batch]
        return x.reshape([product(dims[label] for label in group) for group in kept])

    left, right = (
        grouped(a, a_labels, batch, rows, inner),
        grouped(b, b_labels, batch, inner, columns),
    )
    labels = [*batch, *rows, *columns]
    return matmul(left, right).reshape([dims[label] for label in labels]), labels


@converts("Det")
def determinant(node: OnnxNode, x: Value) -> Value:
    """Multiplies the pivots of a Gaussian elimination with partial pivoting."""
    expect(x.rank >= 2, f"tensor {x.tensor} should have rank at least 2")
    *batch, rows, size = x.shape
    expect(not surely_differ(rows, size), f"tensor {x.tensor} should hold square matrices")
    # The batch goes last, where it fills vectors even if the matrices are small.
    matrices = x.reshape([product(batch), size, size]).transpose([1, 2, 0])
    row = positions(node.builder, size).reshape([size, 1, 1])

    def eliminate(step: Value, state: Sequence[Value]) -> Iteration:
        matrix, result = state
        sizes = where(row < step, -1.0, abs(matrix.take(step, 1)).expand_dims(1))
        pivot_index = first_extreme("ARG_MAX", sizes, 0, DType.INT32).expand_dims(0)
        is_pivot = row.equal(pivot_index)
        pivot_row = where(is_pivot, matrix, 0).sum(0, keepdims=True)
        pivot = pivot_row.take(step, 1).expand_dims(1)
        # The rows up to this one are not read again, so half of the swap is enough.
        matrix = where(is_pivot, matrix.take(step, 0).expand_dims(0), matrix)
        factors = matrix.take(step, 1).expand_dims(1) / where(pivot.equal(0), 1, pivot)
        matrix = where(row > step, matrix - factors * pivot_row, 0)
        return Iteration([matrix, result * where(pivot_index.equal(step), pivot, -pivot)])

    ones = fill(x.coerce(1), [1, 1, product(batch)])
    (_, result), _ = repeat(eliminate, [matrices, ones], node.builder.dim_value(size))
    return result.reshape(batch)
