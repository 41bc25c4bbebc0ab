"""Makes a graph do the work of several copies of itself, whatever shapes are written into it.

Each tensor that depends on the inputs becomes those of the copies, joined along its first axis.
An operator that treats that axis's entries alike serves as it is. One that does not gets an axis
in front for the copies. One that has no rule here runs once for each.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import singledispatchmethod

from roundel.ir import Graph, Tensor
from roundel.ir.tensor import MAX_RANK
from roundel.ops import Operator, bind
from roundel.ops.core.terms import Tape, Term, int32s
from roundel.ops.math.conversion import ByChannel
from roundel.ops.math.elementwise import Broadcasting, Unary
from roundel.ops.math.logic import Select
from roundel.ops.math.reduction import AlongAxis, Reduction
from roundel.ops.nn.attention import Rope
from roundel.ops.nn.convolution import Convolution
from roundel.ops.nn.instance_norm import InstanceNorm
from roundel.ops.nn.matmul import FullyConnected, MatrixProduct
from roundel.ops.nn.normalization import L2Normalization, LocalResponseNormalization, RmsNorm
from roundel.ops.nn.pooling import Pool
from roundel.ops.nn.resize import Resize
from roundel.ops.nn.transpose_conv import TransposeConv, TransposeConvWithBias
from roundel.ops.tensor.concat_split import Joining, Splitting, Unpack
from roundel.ops.tensor.gather import EmbeddingLookup, Gather
from roundel.ops.tensor.reshape_pad import Reshaping, Surrounding, Transpose
from roundel.ops.tensor.slicing import DynamicUpdateSlice, Slice, StridedSlice
from roundel.ops.tensor.space_to_depth import DepthToSpace, SpaceToDepth
from roundel.ops.tensor.tile_reverse import BroadcastTo

#: An operator's outputs for all the copies in order, in any shape. None if the rule does not apply.
Results = Sequence[Term] | None


def batched(graph: Graph, copies: int) -> Graph:
    """Takes a graph without state whose shapes are all known."""
    if copies == 1:
        return graph
    batch = _Batch(graph.inputs, copies)
    for node in graph.nodes:
        if batch.joined.keys().isdisjoint(node.operands):
            batch.tape.nodes.append(node)
            continue
        op = bind(node)
        batch.tape.about(node)
        has_room = all(t.rank < MAX_RANK and t.size for t in (*node.operands, *node.outputs))
        results = (has_room and batch.together(op)) or batch.one_by_one(op)
        for tensor, result in zip(node.outputs, results, strict=True):
            batch.joined[tensor] = result.reshaped(batch.joined_shape(tensor))
    inputs, outputs = (
        tuple(batch.operand(tensor).tensor for tensor in side)
        for side in (graph.inputs, graph.outputs)
    )
    return Graph(inputs, outputs, tuple(batch.tape.nodes), graph.name)


class _Batch:
    def __init__(self, inputs: Iterable[Tensor], copies: int) -> None:
        self.tape, self.copies = Tape(), copies
        self.joined = {t: self.tape.term(replace(t, shape=self.joined_shape(t))) for t in inputs}

    def joined_shape(self, tensor: Tensor) -> tuple[int, ...]:
        first, *rest = tensor.static_shape or (1,)
        return (self.copies * first, *rest)

    def operand(self, tensor: Tensor, apart: bool = False) -> Term:
        """For all the copies, though they may share it. If `apart`, they have their own axis."""
        shape = (self.copies, *tensor.static_shape)
        whole = self.joined.get(tensor) or self.tape.term(tensor).broadcast(shape)
        return whole.reshaped(shape if apart else self.joined_shape(tensor))

    def again(self, op: Operator, options: dict[str, int] | None = None, **new: Term) -> list[Term]:
        """The operator with some inputs replaced, by name."""
        names = list(op.declared_inputs)
        inputs = (
            new[n].tensor if n in new else t for n, t in zip(names, op.node.inputs, strict=False)
        )
        return self.rebuilt(op, inputs, options)

    def rebuilt(
        self, op: Operator, inputs: Iterable[Tensor | None], options: dict[str, int] | None = None
    ) -> list[Term]:
        record = op.node.options
        if record and options:
            record = record._replace(fields={**record.fields, **options})
        return self.tape.add(replace(op.node, inputs=tuple(inputs), options=record))

    def only(self, op: Operator, *tensors: Tensor) -> bool:
        """Whether the copies share all the other inputs."""
        return all(t in tensors or t not in self.joined for t in op.node.operands)

    def numbers(self, values: object) -> Term:
        return self.tape.term(int32s(values))

    def one_by_one(self, op: Operator) -> list[Term]:
        node, runs = op.node, []
        own = {t: self.joined[t].split(self.copies, 0) for t in node.operands if t in self.joined}
        for copy in range(self.copies):
            swaps = {t: parts[copy].reshaped(t.static_shape).tensor for t, parts in own.items()}
            self.tape.nodes.append(node.rewired(swaps | {t: replace(t) for t in node.outputs}))
            outputs = map(self.tape.term, self.tape.nodes[-1].outputs)
            runs.append([output.reshaped(output.shape or [1]) for output in outputs])
        return [first.joined(others, 0) for first, *others in zip(*runs, strict=True)]

    @singledispatchmethod
    def together(self, op: Operator) -> Results:
        return None

    @together.register
    def _images(
        self,
        op: Convolution
        | Pool
        | Resize
        | TransposeConvWithBias
        | InstanceNorm
        | SpaceToDepth
        | DepthToSpace,
    ) -> Results:
        return self.again(op, x=self.operand(op.x)) if self.only(op, op.x) else None

    @together.register
    def _transposed_convolution(self, op: TransposeConv) -> Results:
        shape = self.numbers(self.joined_shape(op.output))
        return (
            self.again(op, x=self.operand(op.x), output_shape=shape)
            if self.only(op, op.x)
            else None
        )

    @together.register
    def _rows(
        self, op: Unary | FullyConnected | RmsNorm | L2Normalization | LocalResponseNormalization
    ) -> Results:
        by_channel = isinstance(op, ByChannel) and any(t.scales.size > 1 for t in op.stored_ends)
        if by_channel or not self.only(op, op.x):
            return None
        return self.again(op, x=self.operand(op.x, op.x.rank < 2))

    @together.register
    def _broadcasting(self, op: Broadcasting | MatrixProduct | Rope) -> Results:
        if isinstance(op, Select) and op.added_axes:
            return None
        shape, operands = op.output.static_shape, op.node.operands
        least_rank = 1 if isinstance(op, Broadcasting) else 3

        def fits(tensor: Tensor) -> bool:
            if tensor in self.joined:
                return tensor.rank == len(shape) and tensor.shape[0] == shape[0]
            return tensor.rank < len(shape) or tensor.shape[0] == 1

        def aligned(tensor: Tensor) -> Term:
            ones = [1] * (len(shape) - tensor.rank)
            return self.joined[tensor].reshaped([self.copies, *ones, *tensor.static_shape])

        as_it_is = len(shape) >= least_rank and all(map(fits, operands))
        own = {t: self.joined[t] if as_it_is else aligned(t) for t in operands if t in self.joined}
        if isinstance(op, Rope) and op.x not in own:
            return None
        if isinstance(op, Select) and len(own) < len(set(operands)):
            return None
        return self.rebuilt(op, (own[t].tensor if t in own else t for t in operands))

    @together.register
    def _reshaping(self, op: Reshaping) -> Results:
        return [self.operand(op.x)] if op.keeps_bytes else None

    @together.register
    def _transpose(self, op: Transpose) -> Results:
        apart = op.order[:1] != (0,)
        order = [*[0] * apart, *(axis + apart for axis in op.order)]
        return self.again(op, x=self.operand(op.x, apart), permutation=self.numbers(order))

    @together.register
    def _reduction(self, op: Reduction) -> Results:
        apart = 0 in op.reduced_axes
        axes = self.numbers([axis + apart for axis in op.reduced_axes])
        return self.again(op, x=self.operand(op.x, apart), axes=axes)

    @together.register
    def _along_axis(self, op: AlongAxis | Splitting) -> Results:
        if op.axis.value is None:
            return None
        axis = op.chosen_axis if isinstance(op, AlongAxis) else op.parted_axis
        return self.again(op, x=self.operand(op.x, not axis), axis=self.numbers(axis or 1))

    @together.register
    def _unpack(self, op: Unpack) -> Results:
        axis = op.parted_axis
        return self.again(op, {"axis": axis or 1}, x=self.operand(op.x, not axis))

    @together.register
    def _joining(self, op: Joining) -> Results:
        axis: int = op.joined_axis  # type: ignore[attr-defined]
        if not op.values[0].rank or not op.node.options:
            return None
        values = [self.operand(value, not axis).tensor for value in op.values]
        return self.rebuilt(op, values, {"axis": axis or 1})

    @together.register
    def _pad(self, op: Surrounding) -> Results:
        if not self.only(op, op.x) or not op.x.rank:
            return None
        apart = any(op.margins[0])
        margins = self.numbers([*[(0, 0)] * apart, *op.margins])
        return self.again(op, x=self.operand(op.x, apart), paddings=margins)

    @together.register
    def _slice(self, op: Slice | StridedSlice) -> Results:
        if any(tensor.value is None for tensor in op.node.operands[1:]) or not op.x.rank:
            return None
        if isinstance(op, StridedSlice):
            taken = op.taken()
        else:
            spans = zip(op.begin.value.tolist(), op.output.static_shape, strict=True)  # type: ignore[union-attr]
            taken = [range(first, first + length) for first, length in spans]
        if op.converts(op.x, op.output):
            return None
        apart = taken[0] != range(op.x.static_shape[0])
        x = self.operand(op.x, apart)
        taken = [range(x.shape[0]), *taken[not apart :]]
        # Counted from the end, a stop before the first entry is still before it.
        stops = [r.stop if r.stop >= 0 else -n - 1 for r, n in zip(taken, x.shape, strict=True)]
        bounds = [r.start for r in taken], stops, [r.step for r in taken]
        return [x.apply(StridedSlice.name, *map(int32s, bounds))]

    @together.register
    def _update(self, op: DynamicUpdateSlice) -> Results:
        if op.start.value is None:
            return None
        x, update = self.operand(op.x, True), self.operand(op.update, True)
        return self.again(op, x=x, update=update, start=self.numbers([0, *op.start.value]))

    @together.register
    def _broadcast_to(self, op: BroadcastTo) -> Results:
        shape, ones = op.output.static_shape, [1] * (op.output.rank - op.x.rank)
        if op.x.rank and not ones and op.x.shape[0] == shape[0]:
            return [self.operand(op.x).broadcast(self.joined_shape(op.output))]
        aligned = self.operand(op.x).reshaped([self.copies, *ones, *op.x.static_shape])
        return [aligned.broadcast([self.copies, *shape])]

    @together.register
    def _gather(self, op: Gather | EmbeddingLookup) -> Results:
        axis = op.indexed_axes.start
        if self.only(op, op.indices) and not axis:
            return self.again(op, indices=self.operand(op.indices))
        if self.only(op, op.params) and isinstance(op, Gather) and not op.batch_rank:
            params = self.operand(op.params, not axis)
            return self.again(op, {"axis": axis or 1}, params=params) if op.node.options else None
        return None
