"""Declares the hash-table operators, for tables that are filled once, from constants.

Linking replaces each handle by the table's sorted keys and values, so a table needs no state and a
lookup is a binary search.
"""

from dataclasses import replace

import numpy as np

from roundel.errors import UnsupportedError, located
from roundel.ir import Array, DType, Graph, Model, Node, Tensor
from roundel.ops.core.checks import CARRIED_TYPES, INDEX_TYPES, expect, expect_one_element
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.registry import make_node, operator
from roundel.ops.core.traits import Support

_KEY_TYPES = (*INDEX_TYPES, DType.STRING)


class TableHandling(Operator):
    """An operator that linking removes, so that only an unsupported use of it is ever checked."""

    def check_types(self) -> None:
        raise UnsupportedError("of a table that is passed on, or not filled once from constants")


@operator("HASHTABLE", options="HashtableOptions")
class Hashtable(TableHandling):
    """Names a table, which every graph and signature of the model shares."""

    table_id: int = 0

    signatures = ((DType.RESOURCE,),)
    litert = Support()


@operator("HASHTABLE_IMPORT", options="HashtableImportOptions")
class HashtableImport(TableHandling):
    """Fills a table from constants. Of equal keys, the first holds."""

    table: Tensor
    keys: Tensor
    values: Tensor

    signatures = ((DType.RESOURCE, _KEY_TYPES, CARRIED_TYPES),)
    output_count = 0
    litert = Support()


@operator("HASHTABLE_SIZE", options="HashtableSizeOptions")
class HashtableSize(TableHandling):
    """The number of distinct keys in a table, as a vector of one."""

    table: Tensor

    signatures = ((DType.RESOURCE, DType.INT64),)
    litert = Support()


@operator("HASHTABLE_FIND", options="HashtableFindOptions")
class HashtableFind(Operator):
    """The table's value for each key asked for, or `default`."""

    #: In a file this is the handle, and there are no `values`.
    table: Tensor
    asked: Tensor
    default: Tensor
    values: Tensor | None

    signatures = tuple((key, key, value) for key in _KEY_TYPES for value in CARRIED_TYPES)
    ignores_scales = True
    exact_in_floats = True
    litert = Support()

    def check(self) -> None:
        is_linked = self.values and self.table.shape == self.values.shape == (self.table.size,)
        expect(is_linked, "its first input is no table")
        expect_one_element(self.default)

    def infer(self) -> InferredShape:
        return self.asked.shape

    def evaluate(self, keys: Array, asked: Array, default: Array, values: Array) -> Array:
        places = np.searchsorted(keys, asked.ravel())
        found = places < keys.size
        found[found] = keys[places[found]] == asked.ravel()[found]
        choices = np.concatenate([values, default.ravel()])
        return choices[np.where(found, places, keys.size)].reshape(asked.shape)


class ConstantTables:
    """Finds the tables of a model that one HASHTABLE_IMPORT fills from constants."""

    def __init__(self, model: Model) -> None:
        nodes = [node for node in model.all_nodes if node.op.startswith("HASHTABLE")]
        ids: dict[Tensor, int] = {}
        imports: dict[int, list[HashtableImport]] = {}
        for node in nodes:
            with located(node):
                if node.op == Hashtable.name:
                    handle = Hashtable(node)
                    ids[handle.output] = handle.table_id
                elif node.op == HashtableImport.name and (op := HashtableImport(node)).table in ids:
                    imports.setdefault(ids[op.table], []).append(op)
        tables = {
            number: _sorted_entries(op)
            for number, (op, *others) in imports.items()
            if not others and op.keys.value is not None and op.values.value is not None
        }
        #: The keys and values for each handle.
        self._entries = {handle: tables[n] for handle, n in ids.items() if n in tables}

    def bound(self, graph: Graph) -> Graph:
        """Returns the graph with keys and values in place of those tables' handles."""
        if not self._entries:
            return graph
        nodes = [part for node in graph.nodes for part in self._bound(node)]
        unused = self._entries.keys() - {t for node in nodes for t in node.operands}
        unused.difference_update(graph.outputs)
        return replace(graph, nodes=tuple(n for n in nodes if unused.isdisjoint(n.outputs)))

    def _bound(self, node: Node) -> list[Node]:
        if not node.inputs or node.inputs[0] not in self._entries:
            return [node]
        keys, values = self._entries[node.operands[0]]
        if node.op == HashtableFind.name:
            return [replace(node, inputs=(keys, *node.inputs[1:], values))]
        if node.op == HashtableSize.name:
            return [replace(make_node("SHAPE", [keys], *node.outputs), origin=node.origin)]
        return [] if node.op == HashtableImport.name else [node]


def _sorted_entries(op: HashtableImport) -> tuple[Tensor, Tensor]:
    keys, values = op.keys.value, op.values.value
    assert keys is not None
    assert values is not None
    with located(op.node):
        expect(keys.size == values.size, f"tensors {op.keys} and {op.values} differ in size")
    distinct, firsts = np.unique(keys, return_index=True)
    chosen = values.ravel()[firsts]
    return Tensor.constant(op.keys.name, distinct), Tensor.constant(op.values.name, chosen)
