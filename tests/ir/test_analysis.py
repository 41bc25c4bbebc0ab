"""Checks the use-def analysis and dead-code elimination."""

from roundel.ir import DType, Node, Tensor
from roundel.ir.analysis import UseDef, live_nodes, use_counts
from roundel.ops import make_node


def tensors(names):
    return [Tensor(name, DType.FLOAT32, (2,)) for name in names]


def test_a_node_that_reads_a_tensor_twice_is_one_consumer_with_two_uses():
    x, y = tensors("xy")
    square = Node("MUL", (x, x), (y,))
    use_def = UseDef([square], [y])
    assert list(use_def.consumers(x)) == [square]
    assert use_def.producers == {y: square}
    assert use_def.has_one_use(x)
    assert not use_def.has_one_use(y)
    assert use_counts([square])[x] == 2


def test_both_forms_of_dead_code_elimination_keep_side_effects():
    x, stored, unused, also_unused, y, read = tensors("xsuvyr")
    handle = Tensor("handle", DType.RESOURCE, ())
    state = Tensor("state", DType.FLOAT32, (2,), is_variable=True)
    live = [
        make_node("CALL_ONCE", [], init_subgraph_index=1),
        Node("VAR_HANDLE", (), (handle,)),
        Node("ABS", (x,), (stored,)),
        Node("ASSIGN_VARIABLE", (handle, stored), ()),
        Node("RNN", (x, state), (read,)),
        Node("NEG", (x,), (y,)),
    ]
    dead = [Node("EXP", (y,), (unused,)), Node("LOG", (unused,), (also_unused,))]
    assert live_nodes([*live, *dead], [y]) == tuple(live)
    use_def = UseDef([*live, *dead], [y])
    assert use_def.remove_dead([*live, *dead], lambda node: node is not dead[1]) == []
    assert use_def.remove_dead([*live, dead[1]], lambda _: True) == dead[::-1]
    assert not use_def.consumers(y)
