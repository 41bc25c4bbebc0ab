"""Updates or drops the data that refers to tensors or nodes by index, once a model has changed."""

from collections.abc import Collection
from dataclasses import replace

from roundel.errors import UnsupportedError
from roundel.formats.flatbuffer.tensors import named_indices, reindexed
from roundel.ir import Graph, Model
from roundel.ops.control.ethos_u import OFFLINE_PLAN, is_ethos_u

#: Metadata that lays out memory, and so holds only for the shapes that it was made for.
MEMORY_PLANS = frozenset({OFFLINE_PLAN, "ONE_execution_plan_table"})
#: Metadata that speaks of nodes or tensors by their positions.
BY_POSITION = MEMORY_PLANS | {"ONE_op_table", "ONE_source_table", "model_control_dependencies"}


def without_metadata(model: Model, names: Collection[str]) -> Model:
    if OFFLINE_PLAN in names and any(map(is_ethos_u, model.all_nodes)):
        raise UnsupportedError(
            "cannot change a model that Vela has compiled, whose commands rely on its memory plan",
            remedy="change the model from before Vela, and compile that again",
        )
    return replace(model, metadata=tuple(item for item in model.metadata if item[0] not in names))


def renumbered(before: Model, after: Model) -> Model:
    """Mends the indices of a model whose graphs were rewritten, with any new graphs added last."""
    if after.graphs == before.graphs:
        return after
    kept = tuple(map(_with_named_tensors, before.graphs, after.graphs))
    return without_metadata(replace(after, graphs=kept + after.graphs[len(kept) :]), BY_POSITION)


def _with_named_tensors(old: Graph, new: Graph) -> Graph:
    """Restores tensors that only an index refers to, such as the scales of blockwise weights."""
    if new is old or new.listed_tensors:
        return new
    used, listed = new.tensors, old.tensors
    named = {n: listed[n] for t in used for n in named_indices(t).values() if 0 <= n < len(listed)}
    if not named:
        return new
    numbers = {tensor: n for n, tensor in enumerate(dict.fromkeys([*used, *named.values()]))}
    moves = {number: numbers[tensor] for number, tensor in named.items()}
    return replace(new, listed_tensors=tuple(numbers)).rewired(
        {tensor: reindexed(tensor, moves) for tensor in used if tensor.data is not None}
    )
