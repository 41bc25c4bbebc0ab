"""Legalizes a recorded function: replaces the operations that a target lacks with ones it has.

Kernels are traced without regard for such gaps. An instruction set that has any lists an expansion
for each kind of operation in `Isa.expansions`, which the LLVM printer applies.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

from roundel.lang.builder import Builder
from roundel.lang.syntax import Function, Operation, Statement, map_blocks
from roundel.lang.types import Type
from roundel.lang.values import Value


class Legalizer(Builder):
    """Records the operations that replace others in one function."""

    def __init__(self, function: Function, expansions: Mapping[str, "Expansion"]) -> None:
        super().__init__(function.name)
        self.strict = function.strict
        self._expansions = expansions
        self._definitions: dict[str, Operation] = {}

    def definition_of(self, value: Value) -> Operation | None:
        """Returns the operation that gave a value, as it was before any expansion."""
        return self._definitions.get(value.name)

    def adopt(self, value: Value) -> Value:
        """Returns the same value, but with its arithmetic recorded here."""
        return Value(self, value.type, value.name, value.literal)

    def record(self, name: str, type: Type, *arguments: Value, detail: object = None) -> Value:
        result = super().record(name, type, *arguments, detail=detail)
        # The function's own values have taken the usual names.
        result.name += "_legal"
        return result

    def legalized(self, statements: list[Statement]) -> list[Statement]:
        block: list[Statement] = []
        with self._inside(block):
            for statement in statements:
                block.append(self._statement(statement))
        return block

    def _statement(self, old: Statement) -> Statement:
        if isinstance(old, Operation):
            return self._operation(old)
        return map_blocks(old, self.legalized)

    def _operation(self, operation: Operation) -> Operation:
        expand, result = self._expansions.get(operation.name), operation.result
        if expand is None or result is None:
            return operation
        self._definitions[result.name] = operation
        arguments = tuple(map(self.adopt, operation.arguments))
        expanded = expand(self, operation._replace(arguments=arguments))
        # A reinterpretation as the same type gives the new value the old one's name.
        return operation if expanded is None else Operation("reinterpret", result, (expanded,))


#: Records what replaces an operation and returns its value, or returns None to keep the operation.
Expansion: TypeAlias = Callable[[Legalizer, Operation], Value | None]


def legalized(function: Function, expansions: Mapping[str, Expansion]) -> Function:
    if not expansions:
        return function
    return replace(function, body=Legalizer(function, expansions).legalized(function.body))
