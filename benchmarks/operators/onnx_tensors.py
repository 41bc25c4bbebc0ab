"""Cases of ONNX's operators that move, index and create tensors, and of its control flow."""

import numpy as np

from operators.catalog import Case, Draw, cases
from operators.onnx_graphs import Constant, graph, node


@cases("Flatten Reshape Shape Size Squeeze Unsqueeze")
def reshape(draw: Draw, op: str) -> Case:
    more = {"Reshape": [[-1]], "Unsqueeze": [[1]]}.get(op, [])
    return node(op, draw.normal(1, *draw.shape(3)), *more)


@cases("Transpose", "matrix any heads to_pixels to_planes uint8 int64")
def transpose(draw: Draw, op: str, variant: str) -> Case:
    channels = draw.choice(2, 3, 3, 4, draw.channels())
    if variant == "to_pixels":
        return node(op, draw.normal(*draw.image(channels)), perm=[0, 2, 3, 1])
    if variant in ("to_planes", "uint8"):
        dtype = "uint8" if variant == "uint8" else "float32"
        x = draw.values(dtype, 1, *draw.image(channels)[2:], channels)
        return node(op, x, perm=[0, 3, 1, 2])
    any_order = draw.rng.permutation(draw.between(3, 5)).tolist()
    order = {"heads": [0, 2, 1, 3], "any": any_order}.get(variant, [1, 0])
    dtype = "int64" if variant == "int64" else "float32"
    return node(op, draw.values(dtype, *draw.shape(len(order))), perm=order)


@cases("Concat Split", "any tiny")
def concat_or_split(draw: Draw, op: str, variant: str) -> Case:
    count, axis = draw.between(2, 4), draw.between(0, 2)
    shape = list(draw.shape(3, 1 / count))
    if variant == "tiny":
        shape, axis = [*draw.shape(2, 0.5 / count), draw.between(1, 3)], 2
    if op == "Concat":
        return node(op, *(draw.normal(*shape) for _ in range(count)), axis=axis)
    shape[axis] *= count
    return node(op, draw.normal(*shape), outputs=count, num_outputs=count, axis=axis)


@cases("Slice", "crop step reverse tiny")
def slices(draw: Draw, op: str, variant: str) -> Case:
    if variant == "tiny":
        return node(op, draw.normal(*draw.shape(2, 0.2), 5), [1], [draw.between(2, 5)], [2])
    x, far = draw.normal(*draw.shape(3)), 2**31
    if variant == "reverse":
        return node(op, x, [-1], [-far], [draw.between(1, 2)], [-1])
    step = draw.between(2, 3) if variant == "step" else 1
    return node(op, x, [1, 1], [far, far], [1, 2], [step, step])


@cases("Pad", "constant edge reflect wrap")
def pad(draw: Draw, op: str, variant: str) -> Case:
    image = draw.image(draw.choice(3, draw.channels()))
    return node(op, draw.normal(*image), [0, 0, *[draw.between(1, 4)] * 2] * 2, mode=variant)


@cases("CenterCropPad")
def center(draw: Draw, op: str) -> Case:
    x = draw.normal(*draw.image(3))
    return node(op, x, [x.shape[2] - 3, x.shape[3] + 4], axes=[2, 3])


@cases("Expand Tile", "any tiny")
def repeat(draw: Draw, op: str, variant: str) -> Case:
    shape, axis = list(draw.shape(3)), draw.between(0, 2)
    if variant == "tiny":
        shape, axis = [*draw.shape(2, 0.3), draw.between(2, 4)], 2
    counts = [1, 1, 1]
    counts[axis] = shape[axis] if op == "Expand" else draw.between(2, 4)
    shape[axis] = max(shape[axis] // counts[axis], 1)
    return node(op, draw.normal(*shape), counts)


@cases("DepthToSpace", "DCR CRD")
@cases("SpaceToDepth", "DCR")
def rearrange_blocks(draw: Draw, op: str, variant: str) -> Case:
    block = draw.between(2, 4)
    _, channels, height, width = draw.image(draw.choice(1, 3, draw.channels()), share=block**-2)
    if op == "SpaceToDepth":
        return node(op, draw.normal(1, channels, height * block, width * block), blocksize=block)
    x = draw.normal(1, channels * block**2, height, width)
    return node(op, x, blocksize=block, mode=variant)


@cases("Gather", "rows middle last scalar table")
def gather(draw: Draw, op: str, variant: str) -> Case:
    if variant == "table":
        return node(op, Constant(draw.normal(256)), draw.integers(0, 256, *draw.shape(2)))
    axis = {"rows": 0, "middle": 1, "last": 2}.get(variant, draw.between(0, 2))
    x = draw.normal(*draw.shape(3))
    indices = 1 if variant == "scalar" else draw.integers(0, x.shape[axis], x.shape[axis])
    return node(op, x, indices, axis=axis)


@cases("GatherElements", "first last")
def gather_elements(draw: Draw, op: str, variant: str) -> Case:
    x, axis = draw.normal(*draw.shape(2)), int(variant == "last")
    return node(op, x, draw.integers(0, x.shape[axis], *x.shape), axis=axis)


@cases("ScatterElements", "few all max")
@cases("Scatter", "few")
def scatter_elements(draw: Draw, op: str, variant: str) -> Case:
    x, axis = draw.normal(*draw.shape(2, 0.5)), draw.between(0, 1)
    indices = draw.rng.permuted(np.indices(x.shape)[axis], axis=axis)
    if variant == "few":
        indices = indices.take([0, 1], axis)
    operands = x, indices, draw.normal(*indices.shape)
    if variant == "max":
        return node(op, *operands, axis=axis, reduction="max")
    return node(op, *operands, axis=axis, version=10 if op == "Scatter" else 21)


@cases("GatherND ScatterND", "rows points")
@cases("ScatterND", "add")
def index_tuples(draw: Draw, op: str, variant: str) -> Case:
    x, depth = draw.normal(*draw.shape(3, 0.5)), 3 if variant == "points" else draw.between(1, 2)
    count = np.prod(x.shape[:depth])
    places = draw.rng.permutation(count)[: count // draw.choice(2, 8) + 1]
    indices = np.stack(np.unravel_index(places, x.shape[:depth]), -1)
    if op == "GatherND":
        return node(op, x, indices)
    updates = draw.normal(len(places), *x.shape[depth:])
    return node(op, x, indices, updates, reduction="add" if variant == "add" else "none")


@cases("TensorScatter")
def cache_update(draw: Draw, op: str) -> Case:
    heads, room, width = draw.shape(3)
    operands = draw.normal(1, heads, room, width), draw.normal(1, heads, 1, width), np.array([1])
    return node(op, *operands, version=24)


@cases("Compress", "rows elements")
def compress(draw: Draw, op: str, variant: str) -> Case:
    x = draw.normal(*draw.shape(2 if variant == "rows" else 1))
    return node(op, x, draw.values(bool, len(x)), axis=0)


@cases("NonZero")
def nonzero(draw: Draw, op: str) -> Case:
    return node(op, draw.normal(*draw.shape(draw.between(1, 3))) > draw.choice(0, 2))


@cases("Unique", "elements rows")
def unique(draw: Draw, op: str, variant: str) -> Case:
    if variant == "rows":
        return node(op, draw.integers(0, 20, *draw.shape(1, 0.01), 3), outputs=4, axis=0)
    return node(op, draw.integers(0, draw.choice(20, 5000), *draw.shape(1, 0.05)), outputs=4)


@cases("OneHot")
def one_hot(draw: Draw, op: str) -> Case:
    rows, depth = draw.shape(2)
    return node(op, draw.integers(0, depth, rows), depth, [0.0, 1.0], axis=draw.choice(0, -1))


@cases("EyeLike Trilu")
def triangles(draw: Draw, op: str) -> Case:
    return node(op, draw.normal(*draw.shape(2 if op == "EyeLike" else draw.between(2, 3))))


@cases("ConstantOfShape")
def fill(draw: Draw, op: str) -> Case:
    return node(op, np.array(draw.shape(2)))


@cases("Range")
def count_up(draw: Draw, op: str) -> Case:
    return node(op, 0, np.array(draw.shape(1)[0]), 1)


@cases("ReverseSequence")
def reverse_sequence(draw: Draw, op: str) -> Case:
    x = draw.normal(*draw.shape(3))
    return node(op, x, draw.integers(1, len(x) + 1, x.shape[1]))


_ROW = "(float[N] row) => (float[N] out)"
_SEQUENCES = {
    "SequenceConstruct": "s = SequenceConstruct(x0, x0) y = ConcatFromSequence<axis=0>(s)",
    "ConcatFromSequence": (
        "s = SequenceConstruct(x0, x0) y = ConcatFromSequence<axis=2, new_axis=1>(s)"
    ),
    "SplitToSequence": "s = SplitToSequence(x0) y = ConcatFromSequence<axis=1>(s)",
    "SequenceAt": "s = SplitToSequence(x0) y = SequenceAt(s, x1)",
    "SequenceLength": "s = SplitToSequence(x0) y = SequenceLength(s)",
    "SequenceErase": (
        "s = SplitToSequence(x0) t = SequenceErase(s) y = ConcatFromSequence<axis=0>(t)"
    ),
    **dict.fromkeys(
        ("SequenceEmpty", "SequenceInsert"),
        "s = SequenceEmpty() t = SequenceInsert(s, x0) y = ConcatFromSequence<axis=0>(t)",
    ),
    "SequenceMap": (
        f"s = SplitToSequence<keepdims=0>(x0) "
        f"t = SequenceMap<body=g {_ROW} {{ out = Abs(row) }}>(s) y = ConcatFromSequence<axis=0>(t)"
    ),
}


@cases(" ".join(_SEQUENCES))
def sequences(draw: Draw, op: str) -> Case:
    rows = draw.between(3, 9)
    return graph(_SEQUENCES[op], draw.normal(rows, *draw.shape(1, 1 / rows)), 1)


@cases("Scan", "running_sum few_steps")
def scan(draw: Draw, op: str, variant: str) -> Case:
    if variant == "few_steps":
        rows, text = (
            draw.between(3, 9),
            f"y = Scan<num_scan_inputs=1, body=g {_ROW} {{ out = Abs(row) }}>(x0)",
        )
        return graph(text, draw.normal(rows, *draw.shape(1, 1 / rows)))
    ports = "(float[N] sum, float[N] row) => (float[N] next, float[N] out)"
    body = f"g {ports} {{ next = Add(sum, row) out = Identity(next) }}"
    x = draw.normal(*draw.shape(2))
    return graph(f"last, y = Scan<num_scan_inputs=1, body={body}>(x0, x1)", x[0].copy(), x)


@cases("If")
def branch(draw: Draw, op: str) -> Case:
    then, otherwise = "g () => (float[N] a) { a = Abs(x0) }", "g () => (float[N] b) { b = Neg(x0) }"
    text = f"y = If<then_branch={then}, else_branch={otherwise}>(x1)"
    return graph(text, draw.normal(*draw.shape(1)), np.array(True))


@cases("Loop")
def loop(draw: Draw, op: str) -> Case:
    steps, width = draw.shape(2)
    ports = "(int64 i, bool go, float[N] sum) => (bool again, float[N] next)"
    text = f"y = Loop<body=g {ports} {{ again = Identity(go) next = Add(sum, x0) }}>(x1, x2, x0)"
    return graph(text, draw.normal(width), np.array(steps), True)
