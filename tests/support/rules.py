"""Evaluates ONE's dredd `.rule` files, whose lines are `RULE NAME $(FUNCTION ARG) '=' VALUE`."""

import operator
import re
import shlex
from pathlib import Path

from roundel import ir
from roundel.errors import RoundelError
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.reader import read_model
from roundel.formats.flatbuffer.writer import serialize
from roundel.ops.core.inference import check_model

_RULE = re.compile(
    r"""RULE\s+(?P<name>"[^"]*"|\S+)\s+\$\((?P<call>.*?)\)
        \s+['"]?(?P<comparison>[!<>]?=|[<>])['"]?\s+(?P<expected>\S+)\s*(\#.*)?""",
    re.VERBOSE,
)
_COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def assert_rules_hold(rule_path, model):
    """`model` is the path of a Circle or TFLite file, or an `ir.Model`."""
    broken = broken_rules(Path(rule_path).read_text("utf-8-sig"), model)
    assert not broken, f"{Path(rule_path).name}: {'; '.join(broken)}"


def broken_rules(text, model):
    """Describes each rule that does not hold. A model in memory is judged as it would be saved."""
    in_memory = isinstance(model, ir.Model)
    facts = _Facts(serialize(model, Dialect.CIRCLE) if in_memory else Path(model).read_bytes())
    lines = [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"]
    assert lines, "there are no rules"
    broken = []
    for line in lines:
        rule = _RULE.fullmatch(line)
        assert rule, f"not a rule: {line}"
        function, *arguments = shlex.split(rule["call"])
        actual = getattr(facts, function)(*arguments)
        (expected,) = shlex.split(rule["expected"])
        if actual is None or not _holds(str(actual), rule["comparison"], expected):
            wanted = f"{rule['comparison']} {expected}"
            broken.append(f"{rule['name']}: {rule['call']} is {actual}, not {wanted}")
    return broken


def _holds(actual, comparison, expected):
    if all(re.fullmatch(r"-?\d+", side) for side in (actual, expected)):
        actual, expected = int(actual), int(expected)
    return _COMPARISONS[comparison](actual, expected)


def _count_with_word(word, names):
    return sum(bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", name)) for name in names)


def _operator_name(node):
    return f"CUSTOM({node.custom_code})" if node.op == "CUSTOM" else node.op


def _the_one(values):
    """None, which breaks any rule, if nothing has the name or the namesakes disagree."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


class _Facts:
    """A method for each function of the rule language."""

    def __init__(self, content):
        self._content = content
        self._model = read_model(content, Dialect.of(content))
        self._nodes = [node for graph in self._model.graphs for node in graph.nodes]
        self._tensors = [tensor for graph in self._model.graphs for tensor in graph.tensors]

    def verify_file_format(self):
        """Asks more than the FlatBuffers verifier: wiring and shapes must be right too."""
        try:
            check_model(self._model)
        except RoundelError as error:
            return f"0 ({error})"
        return 1

    def op_count(self, name):
        return _count_with_word(name, map(_operator_name, self._nodes))

    def all_op_count(self):
        return len(self._nodes)

    def op_version(self, name):
        return _the_one(node.version for node in self._nodes if _operator_name(node) == name)

    def tensor_dtype(self, name):
        return _the_one(tensor.dtype.name for tensor in self._tensors if tensor.name == name)

    def tensor_shape(self, name):
        return _the_one(
            f"[{','.join(str(dim if isinstance(dim, int) else -1) for dim in tensor.shape)}]"
            for tensor in self._tensors
            if tensor.name == name
        )

    def const_count(self, name):
        constants = (t for t in self._tensors if t.data is not None and not t.is_variable)
        return _count_with_word(name, (t.name for t in constants if t.data.size))

    def conv2d_weight_not_constant(self):
        return sum(node.op == "CONV_2D" and node.inputs[1].data is None for node in self._nodes)

    def file_size(self):
        return len(self._content)
