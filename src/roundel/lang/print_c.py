"""Prints recorded functions as C. Scalar code is plain C99; vectors need GCC 12 or Clang."""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from roundel.lang.assembly import Routine
from roundel.lang.c.expressions import Code, called
from roundel.lang.c.floats import contractible_products
from roundel.lang.c.flow import Flow
from roundel.lang.c.helium_selection import with_helium_instructions
from roundel.lang.c.names import snake_case
from roundel.lang.c.prelude import Prelude
from roundel.lang.c.statements import Body
from roundel.lang.print_assembly import print_routine
from roundel.lang.syntax import Function, Operation
from roundel.lang.values import Value

WIDTH = 100


def print_c(functions: Sequence[Function]) -> str:
    """Returns one translation unit. A function must come after those that it calls."""
    unit = Unit(functions)
    return "\n".join([str(unit.prelude), *unit.definitions.values()])


def wrapped_list(head: str, items: Sequence[str], tail: str) -> str:
    """Formats parameters or arguments on as many lines as they need."""
    indent = " " * (len(head) - len(head.lstrip()) + 4)
    lines = [head]
    for number, item in enumerate(items, 1):
        piece = item + (", " if number < len(items) else "")
        if number > 1 and len(lines[-1]) + len(piece) + len(tail) > WIDTH:
            lines[-1:] = lines[-1].rstrip(), indent
        lines[-1] += piece
    return "\n".join(lines) + tail


class Signature(NamedTuple):
    """A function as printed. One that is not exported loses its unused parameters."""

    name: str
    #: For each recorded parameter, whether it is still there, and whether it points to const.
    kept: Sequence[bool]
    const: Sequence[bool]
    #: Whether it returns a status. If not, the status was always 0.
    returns: bool


class Unit:
    """A C translation unit.

    `read_only` gives, for a function, the parameters that only ever point to constants. The
    `canonical` form is for hashing: it has no barriers against fusing floats, and it inlines no
    operand, since that choice depends on the length of names. `attributes` go before each
    function's definition.
    """

    def __init__(
        self,
        functions: Sequence[Function],
        read_only: Mapping[str, Collection[str]] = {},
        features: Collection[str] = (),
        *,
        canonical: bool = False,
        attributes: str = "",
    ) -> None:
        self._canonical, self._attributes = canonical, attributes
        self.prelude = Prelude(features)
        self.signatures: dict[str, Signature] = {}
        self.definitions: dict[str, str] = {}
        #: The functions that compute in floating point.
        self.with_floats: set[str] = set()
        self._routines: dict[Routine, tuple[str, list[str]]] = {}
        flows: list[Flow] = []
        used_parameters: dict[str, Sequence[bool]] = {}
        for function in functions:
            selected = with_helium_instructions(function) if self.prelude.for_helium else function
            flows.append(Flow(selected, used_parameters))
            used_parameters[function.name] = flows[-1].kept
        used_results = {
            call.detail
            for flow in flows
            for call in flow.operations("call")
            if call.result is not None and call.result.name in flow.readers
        }
        for flow in flows:
            name = flow.function.name
            self._define(flow, read_only.get(name, ()), result_is_used=name in used_results)

    def _define(self, flow: Flow, read_only: Collection[str], *, result_is_used: bool) -> None:
        function = flow.function
        varies = any(statement.arguments[0].literal != 0 for statement in flow.operations("return"))
        returns = function.exported or result_is_used or varies
        written = flow.written(read_only, self._written_by)
        if function.exported:
            written.update(parameter.name for parameter in function.parameters)
        if flow.has_floats:
            self.with_floats.add(function.name)
        products = () if self._canonical else contractible_products(flow)
        body = Body(
            flow,
            self.prelude,
            written,
            self._call,
            returns=returns,
            contractible=products,
            inline_operands=not self._canonical,
        )
        kept = list(compress(function.parameters, flow.kept))
        parameters = list(map(body.declare, kept)) or ["void"]
        for parameter in (p for p in kept if p.name not in flow.readers):
            body.line(f"(void){body.name(parameter)};")
        body.block(flow.body)
        name = function.name if function.exported else snake_case(function.name)
        result = self.prelude.type(function.result) if returns else "void"
        linkage = "" if function.exported else "static NOINLINE "
        head = wrapped_list(f"{linkage}{result} {name}(", parameters, ") {")
        self.definitions[function.name] = "\n".join([self._attributes + head, *body.lines, "}\n"])
        const = [parameter.name not in written for parameter in function.parameters]
        self.signatures[function.name] = Signature(name, flow.kept, const, returns)

    def _written_by(self, operation: Operation) -> Sequence[Value]:
        arguments = operation.arguments
        if operation.name == "call" and (signature := self.signatures.get(operation.detail)):
            const = compress(signature.const, signature.kept)
            return [a for a, is_const in zip(arguments, const, strict=True) if not is_const]
        if operation.name == "move":
            return arguments[:1]
        only_reads = operation.result is not None and operation.name != "call"
        return () if only_reads or operation.name == "prefetch" else arguments

    def _call(self, operation: Operation, codes: Sequence[Code], const: Sequence[bool]) -> Code:
        prelude, callee = self.prelude, operation.detail
        if operation.name == "call" and callee in self.signatures:
            return called(self.signatures[callee].name, *codes)
        arguments = zip(operation.arguments, const, strict=True)
        types = [prelude.type(value.type, const=is_const) for value, is_const in arguments]
        if operation.name == "call":
            result = "void" if operation.result is None else prelude.type(operation.result.type)
            prelude.declarations[callee] = (
                f"extern {result} {callee}({', '.join(types) or 'void'});"
            )
            return called(callee, *codes)
        if callee not in self._routines:
            name = f"{callee.stem}_loop_{len(self._routines)}"
            self._routines[callee] = name, types
            prelude.has_assembly = True
            prelude.declarations[name] = print_routine(callee, name, types, self._attributes)
        name, declared = self._routines[callee]
        passed = zip(codes, types, declared, strict=True)
        return called(
            name, *(c if type == expected else c.cast(expected) for c, type, expected in passed)
        )
