"""Describes the outputs of slices and splits as strided views of their inputs."""

from typing import NamedTuple

from roundel.ir import Tensor
from roundel.kernels.lowering.tensor.slicing import has_known_start, sliced_view
from roundel.kernels.view import View
from roundel.ops import Operator
from roundel.ops.tensor.slicing import Slice, StridedSlice
from roundel.ops.tensor.split import SplitBase


class Selection(NamedTuple):
    """One output of an operator that only picks elements of `x`."""

    op: Slice | StridedSlice | SplitBase
    x: Tensor
    output: Tensor

    @classmethod
    def of(cls, op: Operator | None, output: Tensor) -> "Selection | None":
        """Returns None for another operator, or if data decides which elements it takes."""
        if not isinstance(op, Slice | StridedSlice | SplitBase):
            return None
        (x,) = op.sources
        if any(t.symbolic_value is None for t in op.unknown_shape_inputs) or op.converts(x, output):
            return None
        if isinstance(op, SplitBase):
            return None if op.unknown_shape_inputs else cls(op, x, output)
        has_steps = isinstance(op, Slice) or op.strides.is_constant
        return cls(op, x, output) if has_steps and has_known_start(op) else None

    def within(self, x: View) -> View:
        """Returns the output as a part of a view of the input."""
        if not isinstance(self.op, SplitBase):
            return sliced_view(self.op, x)
        axis, number = self.op.split_axis, self.op.outputs.index(self.output)
        if self.output.rank < x.rank:
            return x.at(number, axis)
        lengths = self.op.lengths
        return x.sliced(axis, sum(lengths[:number]), lengths[number])
