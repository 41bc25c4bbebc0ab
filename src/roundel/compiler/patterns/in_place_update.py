"""A variable that is read, partly overwritten and assigned again, as a cache of keys is."""

from roundel.compiler.patterns.use_def import FusedOp, Wiring
from roundel.kernels.control import Action
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.lowering.tensor.copies import placed
from roundel.ops import Operator, bind, make_node
from roundel.ops.control.variables import AssignVariable, ReadVariable
from roundel.ops.tensor.slicing import DynamicUpdateSlice


class UpdateVariable(FusedOp):
    name = "UPDATE_VARIABLE"


@lowers(UpdateVariable)
def update_variable(op: UpdateVariable, context: LoweringContext) -> list[Action]:
    variable, update, start = map(context.view, op.node.operands)
    return placed(update, variable, start)


def updated_in_place(op: Operator, wiring: Wiring) -> None:
    if not isinstance(op, DynamicUpdateSlice):
        return
    if not isinstance(read := wiring.maker(op.x), ReadVariable):
        return
    variable = read.variable
    uses = [use for use in wiring.readers[variable] if use in wiring.places]
    assign = next(iter(uses[uses.index(read) + 1 :]), None)
    if not isinstance(assign, AssignVariable) or assign.value is not op.output:
        return
    between = wiring.operators[wiring.places[read] : wiring.places[assign]]
    calls_out = any(other.node.subgraphs and other.node.touches_state for other in between)
    converts = any(op.converts(source, op.output) for source in op.sources)
    if calls_out or converts or variable.shape != op.output.shape:
        return
    update = UpdateVariable(op, [read, assign], [variable, op.update, op.start], ())
    is_read = wiring.reader(op.output) is None
    again = [bind(make_node(read.name, [variable], op.output))] * is_read
    wiring.replace(update.parts, op, update, *again)
