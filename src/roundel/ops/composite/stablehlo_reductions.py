"""Declares StableHLO's reductions, sort, matrix product and convolution."""

from math import inf

from roundel.errors import UnsupportedError
from roundel.ir import DType, Tensor
from roundel.ir.dims import product
from roundel.ir.guards import must_equal
from roundel.ops.composite.base import (
    Composite,
    expect_axes,
    expect_entries,
    other_axes,
    with_axes_at,
)
from roundel.ops.composite.convolution import convolve, convolve_transposed
from roundel.ops.composite.padding import Pads, pad_inside
from roundel.ops.composite.stablehlo_elementwise import (
    Direction,
    StablehloCompare,
    combining_builtin,
)
from roundel.ops.composite.windows import Window, checked_window_axes, reduce_window
from roundel.ops.core.checks import expect, expect_equal, expect_one_element, expect_rank
from roundel.ops.core.declaration import require_static
from roundel.ops.core.registry import make_node, operator
from roundel.ops.core.shapes import MAX_WINDOW_SPAN
from roundel.ops.core.traits import Support
from roundel.ops.core.value import Value, where

#: For each way to combine two values: the reduction, and the float that changes nothing.
_REDUCTIONS = {
    "ADD": ("SUM", 0),
    "MUL": ("REDUCE_PROD", 1),
    "MAXIMUM": ("REDUCE_MAX", -inf),
    "MINIMUM": ("REDUCE_MIN", inf),
    "LOGICAL_OR": ("REDUCE_ANY", False),
    "LOGICAL_AND": ("REDUCE_ALL", True),
}
_DESCENDS = {Direction.GREATER: True, Direction.LESS: False}


def _pairs(padding: tuple[int, ...], count: int) -> list[tuple[int, int]]:
    flat = padding or (0, 0) * count
    expect(all(abs(n) <= MAX_WINDOW_SPAN for n in flat), "its padding is out of range")
    expect_entries(2 * count, padding=flat)
    return list(zip(flat[::2], flat[1::2], strict=True))


def _or_ones(count: int, **options: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Returns options that have an entry for each axis, which is 1 if they are left out."""
    filled = {name: entries or (1,) * count for name, entries in options.items()}
    expect_entries(count, **filled)
    return list(filled.values())


class _Folding(Composite):
    """Combines elements by the function in a subgraph, starting from an initial value."""

    operands: tuple[Tensor, ...]
    body_subgraph_index: int = 0

    body_option = "body_subgraph_index"

    def fold(self, builtin: str, x: Value, initial: Value) -> Value:
        """Combines the elements, without the initial value."""
        raise NotImplementedError

    def define(self, *operands: Value) -> Value:
        expect(len(operands) == 2 * len(self.outputs), "each output needs an input and a start")
        if len(operands) > 2:
            raise UnsupportedError("of several inputs")
        x, initial = operands
        expect_one_element(initial.tensor)
        builtin = combining_builtin(self.body, x.dtype)
        folded = self.fold(builtin, x, initial)
        if initial.number == _REDUCTIONS[builtin][1]:
            return folded
        return folded.apply(builtin, initial.reshape([]))


@operator("STABLEHLO_REDUCE", options="StablehloReduceOptions")
class StablehloReduce(_Folding):
    """The sum, product, maximum, minimum, AND or OR of an initial value and x along some axes."""

    dimensions: tuple[int, ...] = ()

    output_count = None

    def fold(self, builtin: str, x: Value, initial: Value) -> Value:
        expect_axes(x.rank, dimensions=self.dimensions)
        reduction, identity = _REDUCTIONS[builtin]
        folded = x.reduce(reduction, self.dimensions)
        if x.dtype is DType.FLOAT32 and abs(identity) == inf:
            # The builtin starts from a finite number, and so never gives its identity.
            is_identity = x.equal(identity).reduce("REDUCE_ALL", self.dimensions)
            return where(is_identity, identity, folded)
        return folded


@operator("STABLEHLO_REDUCE_WINDOW", options="StablehloReduceWindowOptions")
class StablehloReduceWindow(_Folding):
    """STABLEHLO_REDUCE over each window. Padding and dilation insert the initial value."""

    window_dimensions: tuple[int, ...] = ()
    window_strides: tuple[int, ...] = ()
    base_dilations: tuple[int, ...] = ()
    window_dilations: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()

    output_count = None
    litert = Support()

    def fold(self, builtin: str, x: Value, initial: Value) -> Value:
        expect_entries(x.rank, window_dimensions=self.window_dimensions)
        strides, dilations, spacing = _or_ones(
            x.rank,
            window_strides=self.window_strides,
            window_dilations=self.window_dilations,
            base_dilations=self.base_dilations,
        )
        if not x.rank:
            return x
        axes = checked_window_axes(self.window_dimensions, strides, dilations)
        padded = pad_inside(x, _pairs(self.padding, x.rank), [n - 1 for n in spacing], initial)
        return reduce_window(builtin, padded, Window(axes, [(0, 0)] * x.rank), initial)


@operator("STABLEHLO_SORT", options="StablehloSortOptions")
class StablehloSort(Composite):
    """Sorts its inputs along an axis, stably, by < or > on one of them."""

    values: tuple[Tensor, ...]
    dimension: int = 0
    comparator_subgraph_index: int = 0

    output_count = None
    body_option = "comparator_subgraph_index"

    def _ordering(self) -> tuple[StablehloCompare, int, bool]:
        """Returns the comparison, the number of the input that it reads, and if it descends."""
        body = self.body
        expect(len(body.inputs) == 2 * len(self.values), "its body must take two of each input")
        for node in body.nodes:
            if node.op in Direction.__members__:
                options = {"comparison_direction": Direction[node.op]}
                node = make_node(StablehloCompare.name, node.inputs, *node.outputs, **options)
            if node.op == StablehloCompare.name and node.outputs == body.outputs:
                compare = StablehloCompare(node)
                descends = _DESCENDS.get(compare.comparison_direction)
                for key in range(len(self.values)):
                    pair = body.inputs[2 * key : 2 * key + 2]
                    if descends is not None and node.inputs in (pair, pair[::-1]):
                        return compare, key, descends == (node.inputs == pair)
        raise UnsupportedError("whose body is not < or > on one input")

    def define(self, *values: Value) -> list[Value]:
        compare, key, descends = self._ordering()
        for value in values:
            expect_rank(value.tensor, values[0].rank)
            is_alike = all(map(must_equal, value.shape, values[0].shape))
            expect(is_alike, "its inputs must have one shape")

        # TOPK_V2 descends and keeps ties in order, so it ascends stably between two reversals.
        def turned(x: Value) -> Value:
            return x if descends else x.flip(x.rank - 1)

        rows = [turned(value.moveaxis(self.dimension, -1)) for value in values]
        keys, builder = compare.sort_key(rows[key]), self.builder
        outputs = [Tensor(builder.fresh_name("sorted"), t, ()) for t in (keys.dtype, DType.INT32)]
        inputs = [keys.tensor, builder.dim_value(keys.shape[-1]).tensor]
        _, order = builder.add_all("TOPK_V2", inputs, outputs, shapes=[keys.shape] * 2)
        last, places = keys.rank - 1, builder.value(order)
        ordered = (row.apply("GATHER", places, axis=last, batch_dims=last) for row in rows)
        return [turned(row).moveaxis(-1, self.dimension) for row in ordered]


@operator("STABLEHLO_DOT_GENERAL", options="StablehloDotGeneralOptions")
class StablehloDotGeneral(Composite):
    """Sums products over the contracting axes, and gives [*batch, *rest of lhs, *rest of rhs]."""

    lhs: Tensor
    rhs: Tensor
    lhs_batching_dimensions: tuple[int, ...] = ()
    rhs_batching_dimensions: tuple[int, ...] = ()
    lhs_contracting_dimensions: tuple[int, ...] = ()
    rhs_contracting_dimensions: tuple[int, ...] = ()

    def define(self, lhs: Value, rhs: Value) -> Value:
        sides = [
            (lhs, self.lhs_batching_dimensions, self.lhs_contracting_dimensions),
            (rhs, self.rhs_batching_dimensions, self.rhs_contracting_dimensions),
        ]
        matrices, shapes = [], []
        for x, batching, contracting in sides:
            expect_axes(x.rank, dimensions=batching + contracting)
            groups = batching, other_axes(x.rank, batching, contracting), contracting
            shapes.append([[x.shape[axis] for axis in group] for group in groups])
            ordered = x.transpose(axis for group in groups for axis in group)
            matrices.append(ordered.reshape([product(dims) for dims in shapes[-1]]))
        (batch, rows, depth), (other_batch, columns, other_depth) = shapes
        for ours, theirs in ((batch, other_batch), (depth, other_depth)):
            agree = len(ours) == len(theirs) and all(map(must_equal, ours, theirs))
            expect(agree, f"the paired axes of tensors {self.lhs} and {self.rhs} differ")
        return matrices[0].matmul(matrices[1], transpose_b=True).reshape([*batch, *rows, *columns])


@operator("STABLEHLO_CONVOLUTION", options="StablehloConvolutionOptions")
class StablehloConvolution(Composite):
    """A convolution of any rank and layout, whose input may be dilated too."""

    x: Tensor
    weights: Tensor
    window_strides: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    lhs_dilation: tuple[int, ...] = ()
    rhs_dilation: tuple[int, ...] = ()
    window_reversal: tuple[bool, ...] = ()
    input_batch_dimension: int = 0
    input_feature_dimension: int = 0
    input_spatial_dimensions: tuple[int, ...] = ()
    kernel_input_feature_dimension: int = 0
    kernel_output_feature_dimension: int = 0
    kernel_spatial_dimensions: tuple[int, ...] = ()
    output_batch_dimension: int = 0
    output_feature_dimension: int = 0
    output_spatial_dimensions: tuple[int, ...] = ()
    feature_group_count: int = 1
    batch_group_count: int = 1

    def _layout(self, side: str, first: str, second: str) -> tuple[int, ...]:
        """Returns the axes of the input, the kernel or the output, in channels-first order."""
        leading = (getattr(self, f"{side}_{role}_dimension") for role in (first, second))
        axes = *leading, *getattr(self, f"{side}_spatial_dimensions")
        expect_entries(self.x.rank, **{f"{side}_dimensions": axes})
        expect_axes(self.x.rank, **{f"{side}_dimensions": axes})
        return axes

    def define(self, x: Value, weights: Value) -> Value:
        if self.batch_group_count != 1:
            raise UnsupportedError("with groups in its batch")
        expect_rank(weights.tensor, x.rank)
        x = x.transpose(self._layout("input", "batch", "feature"))
        weights = weights.transpose(self._layout("kernel", "output_feature", "input_feature"))
        channels, count = weights.shape[1] * self.feature_group_count, x.rank - 2
        expect_equal("the input channel count", self.x, x.shape[1], self.weights, channels)
        strides, dilations, spacing = _or_ones(
            count,
            window_strides=self.window_strides,
            rhs_dilation=self.rhs_dilation,
            lhs_dilation=self.lhs_dilation,
        )
        axes = checked_window_axes(list(map(require_static, weights.shape[2:])), strides, dilations)
        reversal = self.window_reversal or (False,) * count
        expect_entries(count, window_reversal=reversal)
        flipped = [axis for axis, flips in enumerate(reversal, 2) if flips]
        pads = _pairs(self.padding, count)
        if max(spacing) > 1 and min(spacing) > 0 and max(strides) == self.feature_group_count == 1:
            # This is how a transposed convolution is written, which need not multiply zeros.
            axes = checked_window_axes([axis.taps for axis in axes], spacing, dilations)
            crops: Pads = [
                (before + 1 - axis.span, after + 1 - axis.span)
                for axis, (before, after) in zip(axes, pads, strict=True)
            ]
            filters = weights.flip(*other_axes(x.rank, (0, 1), flipped)).moveaxis(0, 1)
            y = convolve_transposed(x, filters, None, Window(axes, crops))
        else:
            interior = [0, 0, *(n - 1 for n in spacing)]
            padded = pad_inside(x, [(0, 0), (0, 0), *pads], interior, x.coerce(0))
            y = convolve(padded, weights.flip(*flipped), None, Window(axes, [(0, 0)] * count))
        return with_axes_at(y, self._layout("output", "batch", "feature"))
