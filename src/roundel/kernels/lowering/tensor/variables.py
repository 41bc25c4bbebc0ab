"""Reading and assigning variables."""

from roundel.kernels.control import Action
from roundel.kernels.copy import Copy
from roundel.kernels.lowering.registry import Site, lowers
from roundel.ops.control.variables import AssignVariable, ReadVariable


@lowers(ReadVariable)
def read(op: ReadVariable, site: Site) -> list[Action]:
    variable, output = site.view(op.variable), site.view(op.output)
    return [] if output.buffer is variable.buffer else [Copy.of(variable, output)]


@lowers(AssignVariable)
def assign(op: AssignVariable, site: Site) -> list[Action]:
    value, variable = site.view(op.value), site.view(op.variable)
    return [] if value.buffer is variable.buffer else [Copy.of(value, variable)]
