"""Lowers float 3×3 convolutions to Winograd's F(2, 3) or F(4, 3), where a cost model says it pays.

The stages are an input transform, one GEMM for each point of the Winograd domain, and an output
transform. Tiles whose rounding errors would exceed the tolerance are found on each run and
recomputed by direct convolution: see `winograd_accuracy`.
"""

from collections.abc import Callable
from dataclasses import replace

from roundel.ir import DType, Shape
from roundel.ir.dims import ceil_div, is_static, minimum, product, shape_hint
from roundel.kernels.arithmetic.formulas import add
from roundel.kernels.banded import Banded
from roundel.kernels.control import Action, Branch, ReadFlag
from roundel.kernels.conv.winograd_accuracy import DirectTiles, TileCheck, suits_winograd
from roundel.kernels.conv.winograd_chunks import MAX_CHUNK_TILES, WinogradChunks
from roundel.kernels.conv.winograd_transforms import (
    TILE_SIDES,
    WinogradInputTransform,
    WinogradOutputTransform,
    transformed_filters,
)
from roundel.kernels.copy import Copy
from roundel.kernels.deferred_constant import DeferredConstant
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression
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

# Costs are counted in multiply-adds of whole vectors.
#: For each point and vector of channels: its transform, and its way to memory and back.
_POINT_COST = {2: 4, 4: 6}
#: Weights beyond the caches arrive at this rate, and hold up the products if those are faster.
_STREAMED_BYTES = 5
_CACHED_WEIGHTS = 32
#: Winograd must cost less than this share of the direct GEMM, to repay its larger code and weights.
MAX_RELATIVE_COST = 0.8
_FIXED_COST = 4000
_TILES_IN_A_BAND = 14
#: Transformed weights up to this many times the L1 cache can be read again for each chunk.
_CHUNKED_WEIGHTS = 128


def tile_side(op: Convolution, target: Target) -> int | None:
    """Returns the side of the best output tile, or None if Winograd does not apply or is slower."""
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

    def products(count: int, taps: int) -> float:
        weight_bytes = 4 * taps * depth * channels
        is_streamed = weight_bytes > _CACHED_WEIGHTS * target.options.cache_bytes
        return max(
            count * taps * depth * output_vectors,
            weight_bytes / _STREAMED_BYTES if is_streamed else 0,
        )

    def cost(side: int) -> float:
        tiles, points = ceil_div(height, side) * ceil_div(width, side), (side + 2) ** 2
        transforms = tiles * points * (input_vectors + output_vectors) * _POINT_COST[side]
        return products(tiles, points) + transforms + _FIXED_COST

    best = min(TILE_SIDES, key=cost)
    # Winograd stays in float32, where its rival may have twice the lanes.
    direct = products(height * width, 9) / (2 if target.options.float16 else 1)
    if cost(best) >= MAX_RELATIVE_COST * direct:
        return None
    return best if suits_winograd(op.plain_weights(known(op.weights))) else None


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
    side: int,
) -> list[Action]:
    image, outputs, points = window.image, window.outputs, (side + 2) ** 2
    tiles = tuple(ceil_div(length, side) for length in outputs)
    channels, _, _, depth = operands.filters.shape
    filters = DeferredConstant(
        "",
        DType.FLOAT32,
        (points * channels, 1, 1, depth),
        make=lambda: iter([transformed_filters(operands.filters, side)]),
    )
    count = product([image.shape[0], *tiles])
    # Chunks would each fetch large weights again, and those layers have small images.
    has_small_weights = filters.size_in_bytes <= _CHUNKED_WEIGHTS * target.options.cache_bytes
    in_chunks = has_small_weights and not isinstance(count, int)
    stored = (minimum(count, MAX_CHUNK_TILES), 1) if in_chunks else (image.shape[0], *tiles)
    inputs, products = (
        View.scratch(DType.FLOAT32, (*stored, points * n)) for n in (depth, channels)
    )
    tile_axis = WindowAxis(side + 2, side)
    tiled = Window(image, tiles, tile_axis, tile_axis, whole_tiles(window.padding, outputs, side))
    sums = add(RESULT, operands.bias) if operands.bias else RESULT
    tiled = tiled.banded(target, 4 * target.options.cache_bytes, 3 if in_chunks else 1, None)
    if in_chunks and tiled.staging is None:
        tiled = replace(tiled, band_rows=None)
    input_transform = WinogradInputTransform(tiled, Epilogue(inputs))
    epilogue = make_epilogue(operands.output_expression(sums))
    check = TileCheck.of(target, operands, epilogue, side)
    output_transform = WinogradOutputTransform(products, side, epilogue, check)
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
    repair = DirectTiles.of(target, window, operands.weights, epilogue, check.flags, side)
    flagged = check.any_flagged
    return [Copy.filling(flagged, False), *stages, Branch(ReadFlag(flagged), [repair], [])]
