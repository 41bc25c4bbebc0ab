"""Lowers reading and assigning a variable to a copy, or to nothing if they share a buffer."""

from roundel.kernels.control import Action
from roundel.kernels.copy import Copy
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.ops.control.variables import AssignVariable, ReadVariable


@lowers(ReadVariable)
def read(op: ReadVariable, context: LoweringContext) -> list[Action]:
    variable, output = context.view(op.variable), context.view(op.output)
    return [] if output.buffer is variable.buffer else [Copy.of(variable, output)]


@lowers(AssignVariable)
def assign(op: AssignVariable, context: LoweringContext) -> list[Action]:
    value, variable = context.view(op.value), context.view(op.variable)
    return [] if value.buffer is variable.buffer else [Copy.of(value, variable)]
