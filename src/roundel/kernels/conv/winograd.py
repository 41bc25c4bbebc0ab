"""Lowers 3×3 convolutions to Winograd's F(2, 3) or F(4, 3), where a cost model says it pays.

The stages are an input transform, one GEMM for each point of the Winograd domain, and an output
transform. In float, tiles whose rounding errors would exceed the tolerance are found on each run
and recomputed by direct convolution: see `winograd_accuracy`. Bytes are multiplied exactly in
int16: see `winograd_integers`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from roundel.ir import Shape
from roundel.ir.dims import ceil_div, is_static, minimum, product, shape_hint
from roundel.kernels.arithmetic.formulas import add
from roundel.kernels.banded import Banded
from roundel.kernels.control import Action, Branch, ReadFlag
from roundel.kernels.conv.winograd_accuracy import DirectTiles, TileCheck, suits_winograd
from roundel.kernels.conv.winograd_chunks import MAX_CHUNK_TILES, WinogradChunks
from roundel.kernels.conv.winograd_integers import IntegerTransforms, WinogradIntegerOutputs
from roundel.kernels.conv.winograd_transforms import (
    TILE_SIDES,
    OutputTransform,
    Transforms,
    WinogradInputTransform,
    WinogradOutputTransform,
)
from roundel.kernels.copy import Copy
from roundel.kernels.deferred_constant import DeferredConstant
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression, with_result
from roundel.kernels.gemm.conv_gemm_plan import conv_gemm
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.row_footprint import RowWindow
from roundel.kernels.view import Border, View
from roundel.lang.targets import Target
from roundel.ops.core.checks import known
from roundel.ops.core.shapes import WindowAxis
from roundel.ops.nn.convolution import Convolution
from roundel.ops.nn.weighted import Arithmetic

# Costs are counted in multiply-adds of whole vectors.
#: For each point and vector of channels: its transform, and its way to memory and back.
_POINT_COST = {2: 4, 4: 6}
#: Weights beyond the caches arrive at this rate, and hold up the products if those are faster.
_STREAMED_BYTES = 5
#: Weights up to this many times the L1 cache stay in the caches.
_CACHED_WEIGHTS = 32
#: Winograd must cost less than this share of the direct GEMM, to repay its larger code and weights.
MAX_RELATIVE_COST = 0.8
#: For starting the three stages.
_FIXED_COST = 4000
#: The fewest tiles that go through the stages together, in a band of whole rows.
_TILES_IN_A_BAND = 14
#: Transformed weights up to this many times the L1 cache can be read again for each chunk.
_CHUNKED_WEIGHTS = 128


class _Rate(NamedTuple):
    """How a GEMM runs: the products in each lane for one unit of cost, and a weight's bytes."""

    products: float
    weight_bytes: int


def _rates(op: Convolution, target: Target) -> tuple[_Rate, _Rate]:
    """Returns the rates of the direct GEMM and of the GEMM in the Winograd domain."""
    if op.arithmetic is Arithmetic.FLOAT:
        # Winograd stays in float32, where the direct GEMM may have twice the lanes.
        return (_Rate(2, 2) if target.options.float16 else _Rate(1, 4)), _Rate(1, 4)
    isa = target.isa
    in_int16 = _Rate(2 if isa.has_int16_dot else 1, 2)
    if isa.dot_input:
        return _Rate(4, 1), in_int16
    if isa.multiplies_byte_pairs:
        return _Rate(2.2, 1), in_int16
    # NEON multiplies 16 pairs of bytes in three instructions, and the others widen them.
    return (_Rate(4 / 3, 1) if isa.has_lane_multiply else in_int16), in_int16


def choose_transforms(op: Convolution, target: Target) -> Transforms | None:
    """Returns the best tile size's transforms, or None if Winograd does not apply or is slower."""
    is_plain = op.window_axes == (WindowAxis(3), WindowAxis(3))
    is_constant = all(tensor.is_constant for tensor in op.node.operands[1:])
    if (
        not (is_plain and is_constant and is_static(op.weights.shape))
        or target.options.minimize_ram
    ):
        return None
    if op.weights.shape[3] != op.x.shape[3] or op.x.shape[3] == 0 or target.isa.lanes == 1:
        return None
    _, height, width, channels = shape_hint(op.output.shape)
    depth = op.weights.static_shape[3]
    input_vectors, output_vectors = (
        ceil_div(length, target.isa.lanes) for length in (depth, channels)
    )

    direct, transformed = _rates(op, target)

    def products(count: int, taps: int, rate: _Rate) -> float:
        weight_bytes = rate.weight_bytes * taps * depth * channels
        is_streamed = weight_bytes > _CACHED_WEIGHTS * target.options.cache_bytes
        arithmetic = count * taps * depth * output_vectors / rate.products
        streaming = weight_bytes / _STREAMED_BYTES if is_streamed else 0
        # Integer weights grow up to eightfold, so their memory is charged even where it overlaps.
        is_float = op.arithmetic is Arithmetic.FLOAT
        return max(arithmetic, streaming) if is_float else arithmetic + streaming

    def cost(side: int) -> float:
        tiles, points = ceil_div(height, side) * ceil_div(width, side), (side + 2) ** 2
        transforms = tiles * points * (input_vectors + output_vectors) * _POINT_COST[side]
        return products(tiles, points, transformed) + transforms + _FIXED_COST

    limit = MAX_RELATIVE_COST * products(height * width, 9, direct)
    sides = sorted((side for side in TILE_SIDES if cost(side) < limit), key=cost)
    if not sides:
        return None
    filters = op.plain_weights(known(op.weights))
    if op.arithmetic is Arithmetic.FLOAT:
        return Transforms(sides[0]) if suits_winograd(filters) else None
    return next((t for t in map(IntegerTransforms, sides) if t.is_exact(filters)), None)


def whole_tiles(padding: Border, outputs: Shape, side: int) -> Border:
    """Extends the padding so that the output is a whole number of tiles, at any symbolic size."""
    rows, columns = (-length % side if isinstance(length, int) else side - 1 for length in outputs)
    return padding._replace(bottom=padding.bottom + rows, right=padding.right + columns)


def _band_of(tiles: Shape) -> int | None:
    """Returns the rows of tiles to take through all stages at once, if there are several bands."""
    rows, columns = shape_hint(tiles)
    band = ceil_div(_TILES_IN_A_BAND, max(columns, 1))
    return band if is_static(tiles) and rows >= 3 * band else None


def winograd(
    target: Target,
    window: Window,
    operands: GemmOperands,
    make_epilogue: Callable[[Expression], Epilogue],
    transforms: Transforms,
) -> list[Action]:
    """Returns the three stages, fused where that helps, and in float the repair of bad tiles."""
    side = transforms.side
    image, outputs, points = window.image, window.outputs, (side + 2) ** 2
    tiles = tuple(ceil_div(length, side) for length in outputs)
    channels, _, _, depth = operands.filters.shape
    filters = DeferredConstant(
        "",
        transforms.operand_type,
        (points * channels, 1, 1, depth),
        make=lambda: iter([transforms.filters(operands.filters)]),
    )
    count = product([image.shape[0], *tiles])
    # Chunks would each fetch large weights again, and those layers have small images.
    has_small_weights = filters.size_in_bytes <= _CHUNKED_WEIGHTS * target.options.cache_bytes
    in_chunks = has_small_weights and not isinstance(count, int)
    stored = (minimum(count, MAX_CHUNK_TILES), 1) if in_chunks else (image.shape[0], *tiles)
    inputs = View.scratch(transforms.operand_type, (*stored, points * depth))
    products = View.scratch(transforms.product_type, (*stored, points * channels))
    tile_axis = WindowAxis(side + 2, side)
    padding = whole_tiles(window.padding, outputs, side)
    tiled = Window(image, tiles, tile_axis, tile_axis, padding, fill=window.fill)
    tiled = tiled.banded(target, 4 * target.options.cache_bytes, 3 if in_chunks else 1, None)
    if in_chunks and tiled.staging is None:
        tiled = replace(tiled, band_rows=None)
    input_transform = WinogradInputTransform(tiled, Epilogue(inputs), transforms)
    bias, expression = operands.fold_zero_points(target, tiled.stored_offset)
    epilogue = make_epilogue(with_result(expression, add(RESULT, bias)) if bias else expression)
    check = TileCheck.of(target, operands, epilogue, side) if operands.is_float else None
    output_transform: OutputTransform = WinogradIntegerOutputs(products, transforms, epilogue)
    if check:
        output_transform = WinogradOutputTransform(products, transforms, epilogue, check)
    # Each point is a group of a pointwise convolution over the tiles.
    by_point = GemmOperands(View.dense(filters))

    one_thread = target.with_options(threads=1)
    stages: list[Kernel]
    if in_chunks:
        (gemm,) = conv_gemm(
            one_thread, Window(inputs, stored), by_point, lambda s: Epilogue(products, s)
        )
        stages = [WinogradChunks(input_transform, gemm, output_transform)]
    elif image.shape[0] == 1 and (band := _band_of(tiles)):
        (gemm,) = conv_gemm(
            one_thread, Window(inputs, tiles), by_point, lambda s: Epilogue(products, s), band
        )
        stages = [
            Banded.of(
                [input_transform, gemm, output_transform],
                [RowWindow(inputs), RowWindow(products)],
                band,
            )
        ]
    else:
        # As one row of an image, a symbolic count of tiles gets the GEMM's gathered tile.
        line = (count, 1) if isinstance(count, int) else (1, count)
        rows, results = (v.reshaped([*line, v.shape[3]]) for v in (inputs, products))
        gemms = conv_gemm(target, Window(rows, line), by_point, lambda s: Epilogue(results, s))
        stages = [input_transform, *gemms, output_transform]
    if not check:
        return [*stages]
    repair = DirectTiles.of(target, window, operands.weights, epilogue, check.flags, side)
    flagged = check.any_flagged
    return [Copy.filling(flagged, False), *stages, Branch(ReadFlag(flagged), [repair], [])]
