"""Updates a variable in place, which is how a language model's KV cache is filled.

A model expresses the KV cache update as READ_VARIABLE, DYNAMIC_UPDATE_SLICE and ASSIGN_VARIABLE,
which would copy the whole cache for each token. The fused operator writes only the new slice.
"""

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph
from roundel.kernels.control import Action
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.lowering.tensor.copies import copy_into_box
from roundel.ops import Operator, bind, make_node
from roundel.ops.control.variables import AssignVariable, ReadVariable
from roundel.ops.tensor.slicing import DynamicUpdateSlice
from roundel.passes.engine.matcher import Op, find_matches

_UPDATE_OF_VARIABLE = Op(DynamicUpdateSlice, Op(ReadVariable, name="read", plain_float=False))


class UpdateVariable(FusedOp):
    """Writes a slice into a variable. Its inputs are the variable, the slice and its start."""

    name = "UPDATE_VARIABLE"


@lowers(UpdateVariable)
def update_variable(op: UpdateVariable, context: LoweringContext) -> list[Action]:
    variable, update, start = map(context.view, op.node.operands)
    return copy_into_box(update, variable, start)


def fuse_in_place_update(op: Operator, dataflow: OperatorGraph) -> None:
    if not isinstance(op, DynamicUpdateSlice):
        return
    found = next(find_matches(dataflow, _UPDATE_OF_VARIABLE, op), None)
    if found is None:
        return
    read = found.op("read", ReadVariable)
    variable, assign = read.variable, next_assignment(read, dataflow)
    if assign is None or assign.value is not op.output:
        return
    converts = any(op.converts(source, op.output) for source in op.sources)
    if converts or variable.shape != op.output.shape:
        return
    update = UpdateVariable(op, [read, assign], [variable, op.update, op.start], ())
    if dataflow.has_one_use(op.output):
        dataflow.replace(update.parts, op, update)
    else:
        # Other consumers of the updated value, such as attention, read it from the variable.
        read_again = bind(make_node(read.name, [variable], op.output))
        dataflow.replace(update.parts, op, update, read_again)


def next_assignment(read: ReadVariable, dataflow: OperatorGraph) -> AssignVariable | None:
    """Returns the variable's next use, if that assigns it and no subgraph may use it before."""
    uses = [use for use in dataflow.consumers(read.variable) if use in dataflow.positions]
    assign = next(iter(uses[uses.index(read) + 1 :]), None)
    if not isinstance(assign, AssignVariable):
        return None
    between = dataflow.operators[dataflow.positions[read] : dataflow.positions[assign]]
    return None if any(op.node.subgraphs and op.node.touches_state for op in between) else assign
