"""Cases of ONNX's convolutions, matrix products, recurrent layers and Fourier transforms."""

from typing import Any

import numpy as np

from operators.catalog import Case, Draw, cases
from operators.onnx_graphs import MICROSOFT, Constant, node


def weights(draw: Draw, *shape: int) -> Constant:
    return Constant(draw.normal(*shape) * np.float32(0.05))


def byte_weights(draw: Draw, *shape: int) -> Constant:
    """Returns weights of 7 bits, on which onnxruntime's AVX2 kernels cannot saturate."""
    return Constant(draw.integers(-64, 64, *shape, dtype=np.int8))


UNSIGNED_ZERO, SIGNED_ZERO = Constant(np.array(50, np.uint8)), Constant(np.array(0, np.int8))


@cases("Conv", "2d pointwise dilated grouped depthwise first to_few_channels filter 1d 3d")
@cases("Conv", "depthwise_1d patches")
@cases("ConvTranspose", "2d grouped depthwise depthwise_wide to_few_channels 1d 3d")
def convolution(draw: Draw, op: str, variant: str) -> Case:
    axes = 1 if variant.endswith("1d") else 3 if variant == "3d" else 2
    depth, filters, groups = draw.channels(), draw.channels(), 1
    side, stride = draw.choice((3, 1), (3, 1), (3, 2), (5, 1))
    if op == "ConvTranspose":
        side, stride = (8, 4) if variant.endswith("wide") else draw.choice((2, 2), (3, 2), (4, 2))
    if variant == "pointwise":
        side, stride = 1, 1
    elif variant == "grouped":
        groups = draw.choice(2, 4, 8)
        depth, filters = (groups * max(count // groups, 2) for count in (depth, filters))
    elif variant.startswith("depthwise"):
        filters = groups = depth
    elif variant == "filter":
        depth = filters = groups = draw.choice(1, 3)
    elif variant == "to_few_channels":
        filters = draw.between(1, 3)
    elif variant in ("first", "patches"):
        depth = draw.choice(1, 3)
    if variant == "patches":
        side = stride = draw.choice(4, 7)
    share = min(depth / filters * stride, 1) * (0.5 if groups == depth else 0.1)
    x = draw.normal(
        *draw.image(depth, axes, share / (stride**axes if op == "ConvTranspose" else 1))
    )
    shape = (filters, depth // groups) if op == "Conv" else (depth, filters // groups)
    window: dict[str, Any] = {"strides": [stride] * axes, "group": groups}
    dilation = draw.choice(2, 4) if variant == "dilated" else 1
    if side > stride:
        window["pads"] = [(side - 1) // 2 * dilation] * 2 * axes
    if dilation > 1:
        window["dilations"] = [dilation] * axes
    return node(op, x, weights(draw, *shape, *[side] * axes), weights(draw, filters), **window)


@cases("ConvInteger DeformConv FusedConv QLinearConv")
def other_convolutions(draw: Draw, op: str) -> Case:
    image = draw.image(share=0.1)
    shape, pads = (draw.channels(), image[1], 3, 3), [1] * 4
    if op == "DeformConv":
        operands = draw.normal(*image), weights(draw, *shape), draw.normal(1, 18, *image[2:])
        return node(op, *operands, pads=pads, version=22)
    if op == "FusedConv":
        x = draw.normal(*image)
        return node(op, x, weights(draw, *shape), pads=pads, activation="Relu", domain=MICROSOFT)
    x, filters = draw.values("uint8", *image), byte_weights(draw, *shape)
    if op == "ConvInteger":
        return node(op, x, filters, UNSIGNED_ZERO, pads=pads)
    scaled = x, 0.05, UNSIGNED_ZERO, filters, 0.01, SIGNED_ZERO, 0.4, UNSIGNED_ZERO
    return node(op, *scaled, pads=pads, tolerance=1)


@cases("MatMul", "weights inputs vector few_columns shallow batched tiny_batched vector_input")
def product(draw: Draw, op: str, variant: str) -> Case:
    rows, depth, columns = draw.tokens(), draw.width(), draw.width()
    if variant == "tiny_batched":
        side = draw.between(2, 4)
        shape = (*draw.shape(1, 0.3 / side**2), side, side)
        return node(op, draw.normal(*shape), draw.normal(*shape))
    if variant == "batched":
        heads, width = draw.between(2, 8), draw.channels()
        return node(op, draw.normal(heads, rows, width), draw.normal(heads, width, rows))
    if variant.startswith("vector"):
        rows = 1
    elif variant == "few_columns":
        rows, columns = 8 * rows, draw.between(1, 4)
    elif variant == "shallow":
        depth, columns = draw.between(2, 4), draw.choice(3, 4, draw.channels())
        (rows,) = draw.shape(1, 0.5 / columns)
    right = weights(draw, depth, columns)
    return node(op, draw.normal(rows, depth), right.value if "input" in variant else right)


@cases("FusedGemm FusedMatMul Gemm TransposeMatMul")
def transposed_product(draw: Draw, op: str) -> Case:
    depth, columns = draw.width(), draw.width()
    x, right = draw.normal(draw.tokens(), depth), weights(draw, columns, depth)
    if op.endswith("MatMul"):
        return node(op, x, right.value, transB=1, alpha=0.5, domain=MICROSOFT)
    fused: dict[str, Any] = {} if op == "Gemm" else {"activation": "Relu", "domain": MICROSOFT}
    return node(op, x, right, weights(draw, columns), transB=1, **fused)


@cases("DynamicQuantizeMatMul MatMulInteger MatMulIntegerToFloat QGemm QLinearMatMul")
def integer_product(draw: Draw, op: str) -> Case:
    depth = draw.width()
    x, right = draw.values("uint8", draw.tokens(), depth), byte_weights(draw, depth, draw.width())
    if op == "MatMulInteger":
        return node(op, x, right, UNSIGNED_ZERO)
    if op == "DynamicQuantizeMatMul":
        return node(op, draw.normal(*x.shape), right, 0.01, domain=MICROSOFT)
    if op == "MatMulIntegerToFloat":
        return node(op, x, right, 0.05, 0.01, UNSIGNED_ZERO, domain=MICROSOFT)
    scaled = x, 0.05, UNSIGNED_ZERO, right, 0.01, SIGNED_ZERO
    if op == "QGemm":
        return node(op, *scaled, None, 0.4, UNSIGNED_ZERO, domain=MICROSOFT, tolerance=1)
    return node(op, *scaled, 0.4, UNSIGNED_ZERO, tolerance=1)


@cases("Einsum", "bik,bjk->bij bij,bij->bi bi,bj->bij bij,jk->bki")
def einsum(draw: Draw, op: str, variant: str) -> Case:
    dims = dict(zip("bijk", (*draw.shape(3, 0.2), draw.channels()), strict=True))
    terms = variant.partition("->")[0].split(",")
    return node(op, *(draw.normal(*map(dims.__getitem__, t)) for t in terms), equation=variant)


@cases("Det")
def determinant(draw: Draw, op: str) -> Case:
    side = draw.choice(2, 3, 4, 9)
    return node(op, draw.normal(*draw.shape(1, 0.1 / side**2), side, side))


@cases("DynamicQuantizeLSTM GRU LSTM RNN")
def recurrent(draw: Draw, op: str) -> Case:
    depth, units, ways = draw.channels(), 2 * draw.channels(), draw.between(1, 2)
    x = draw.normal(draw.tokens(), draw.choice(1, 1, 4), depth)
    gates = units * {"RNN": 1, "GRU": 3}.get(op, 4)
    layer: dict[str, Any] = {"hidden_size": units}
    layer["direction"] = "forward" if ways == 1 else "bidirectional"
    if op == "DynamicQuantizeLSTM":
        matrices = (byte_weights(draw, ways, count, gates) for count in (depth, units))
        scales = [[0.001] * ways, Constant(np.zeros(ways, np.int8))] * 2
        # onnxruntime rounds the input and the state to 8 bits in its own way.
        return node(
            op, x, *matrices, *[None] * 5, *scales, domain=MICROSOFT, tolerance=0.05, **layer
        )
    matrices = (weights(draw, ways, gates, count) for count in (depth, units))
    return node(op, x, *matrices, weights(draw, ways, 2 * gates), **layer)


@cases("DFT STFT")
def fourier(draw: Draw, op: str) -> Case:
    length = draw.choice(*draw.by_size((16, 64), (512, 1024), (75, 101, 400)))
    (frames,) = draw.shape(1, 0.03 / length)
    if op == "DFT":
        return node(op, draw.normal(frames, length, draw.between(1, 2)))
    hop, window = length // 4, Constant(np.hanning(length).astype(np.float32))
    return node(op, draw.normal(1, length + frames * hop, 1), hop, window)
