"""Prints the C entry points: NAME_run, which calls the kernels in order, and NAME_reset."""

from collections.abc import Mapping, Sequence
from itertools import compress

from roundel.compiler.program import FAULT_SLOTS, Call, StepInfo
from roundel.compiler.shape_actions import ShapeAction
from roundel.errors import shortened
from roundel.firmware.header import prototypes
from roundel.firmware.plan import ALIGNMENT, CConstant, ExportPlan
from roundel.firmware.text import comment
from roundel.ir import Dim, DType, Symbol, Tensor
from roundel.ir.dims import format_shape, terms_of
from roundel.kernels.control import Branch, Repeat, Tree, While
from roundel.kernels.view import element_of
from roundel.lang import Type
from roundel.lang.print_c import Unit, listed

MACROS = """\
/* Through integers, since a call that starts at a later row may be given an address from before
   the buffer that holds those rows. */
#define AT(base, offset) ((void *)((uintptr_t)(base) + (uintptr_t)(offset)))

/* Built with -DROUNDEL_PROFILE, a run calls your roundel_step before each step and at its end. */
#ifdef ROUNDEL_PROFILE
void roundel_step(int number);
#define STEP(number) roundel_step(number)
#else
#define STEP(number) (void)0
#endif
"""


class EntryPrinter:
    """Prints a program's tree of kernel calls, loops and branches as C statements."""

    def __init__(self, plan: ExportPlan, unit: Unit) -> None:
        self._plan, self._unit = plan, unit
        self._lines: list[str] = []
        self._counters: dict[Symbol, str] = {}
        self._has_fault_words = False

    def run(self) -> str:
        plan, program = self._plan, self._plan.static.program
        self._lines = []
        for number, (step, calls) in enumerate(
            zip(plan.manifest.steps, program.calls, strict=True)
        ):
            self._lines += ["", comment(_describe_step(step), indent="  "), f"  STEP({number});"]
            self._block(calls, "  ")
        self._lines += ["", f"  STEP({len(program.calls)});"]
        for number, offset in enumerate(plan.guard_offsets, len(plan.manifest.faults)):
            holds = f"*(const uint8_t *)AT(arena, {offset})"
            self._lines.append(f"  if (!{holds}) return {plan.macro}_FAULT_{number};")
        fault = [f"  int64_t fault[{FAULT_SLOTS}];"] if self._has_fault_words else []
        pointers = ["arena", "state"] if plan.state else ["arena"]
        return self._function("run", pointers, fault + self._lines)

    def reset(self) -> str:
        lines = []
        for _, offset, size, initial in self._plan.state:
            destination, address = f"AT(state, {offset})", self._address(initial, 0)
            if initial.value.size > 1:
                lines.append(
                    f"  {self._unit.prelude.library('memcpy')}({destination}, {address}, {size});"
                )
            else:
                byte = (
                    f"weights->bytes[{initial.name}]" if self._plan.has_blob else initial.value[0]
                )
                lines.append(
                    f"  {self._unit.prelude.library('memset')}({destination}, {byte}, {size});"
                )
        return self._function("reset", ["state"], lines)

    def _function(self, key: str, pointers: Sequence[str], body: Sequence[str]) -> str:
        plan = self._plan
        wrong = [f"!{pointer} || (uintptr_t){pointer} % {ALIGNMENT}" for pointer in pointers]
        if plan.has_blob:
            wrong.append("!weights || !weights->bytes")
        checks = [f"  if ({condition}) return {plan.macro}_BAD_POINTER;" for condition in wrong]
        ending = f"  return {plan.macro}_OK;\n}}\n"
        return "\n".join([f"{prototypes(plan)[key]} {{", *checks, *body, ending])

    def _block(self, tree: Sequence[Tree[Call | ShapeAction]], indent: str) -> None:
        lines, inner = self._lines, indent + "  "
        for item in tree:
            assert not isinstance(item, ShapeAction), "an export has no symbolic shapes"
            if isinstance(item, Repeat):
                index = f"iteration{len(self._counters) + 1}" if self._counters else "iteration"
                count = _c_expression(item.count, self._counters)
                header = f"for (ptrdiff_t {index} = 0; {index} < {count}; {index}++) {{"
                lines.append(indent + header)
                self._counters[item.counter] = index
                self._block(item.body, inner)
                del self._counters[item.counter]
            elif isinstance(item, Branch):
                lines.append(self._call(f"{indent}if (", item.condition, ") {"))
                self._block(item.then, inner)
                if item.otherwise:
                    lines.append(f"{indent}}} else {{")
                    self._block(item.otherwise, inner)
            elif isinstance(item, While):
                lines.append(f"{indent}for (;;) {{")
                self._block(item.test, inner)
                lines.append(self._call(f"{inner}if (!", item.condition, ") break;"))
                self._block(item.body, inner)
            elif item.fault is not None and self._unit.signatures[item.function].returns:
                leave = f") return {self._plan.macro}_FAULT_{item.fault};"
                lines.append(self._call(f"{indent}if (", item, leave))
            else:
                lines.append(self._call(indent, item, ";"))
            if not isinstance(item, Call):
                lines.append(f"{indent}}}")

    def _call(self, before: str, call: Call | ShapeAction, after: str) -> str:
        assert isinstance(call, Call)
        signature = self._unit.signatures[call.function]
        parameters = self._plan.static.program.kernels[call.function].parameters
        described = zip(call.buffers, parameters, signature.const, strict=False)
        arguments = [
            *(
                self._buffer(*buffer, p.type.pointee if const else None)
                for buffer, p, const in described
            ),
            *(_c_expression(row, self._counters) for row in (call.start, call.rows)),
            *(self._counters[symbol] if symbol else "fault" for symbol in call.extra_arguments),
        ]
        arguments = list(compress(arguments, signature.kept))
        self._has_fault_words |= "fault" in arguments
        return listed(f"{before}{signature.name}(", arguments, f"){after}")

    def _buffer(self, tensor: Tensor, offset: Dim, const_element: Type | None) -> str:
        plan = self._plan
        word = plan.static.program.slots[tensor]
        if word in plan.static.offsets:
            return f"AT(arena, {_c_expression(offset + plan.static.offsets[word], self._counters)})"
        if word in plan.variables:
            return (
                f"AT(state, {_c_expression(offset + plan.variables[word].offset, self._counters)})"
            )
        constant = plan.constants[tensor]
        if not plan.has_blob and offset == 0 and const_element == stored_type(constant):
            return constant.name
        return self._address(constant, offset)

    def _address(self, constant: CConstant, offset: Dim) -> str:
        distance = _c_expression(offset, self._counters)
        if not self._plan.has_blob:
            return f"AT({constant.name}, {distance})"
        return f"AT(weights->bytes, {constant.name}{f' + {distance}' if offset != 0 else ''})"


def stored_type(constant: CConstant) -> Type:
    return element_of(DType(constant.value.dtype.name))


def _describe_step(step: StepInfo) -> str:
    output = step.output
    operators = shortened(" + ".join(step.operators), 200)
    name = f" {shortened(output.name, 50)!r}" if output.name else ""
    return f"{operators} -> {output.dtype}{format_shape(output.shape)}{name}"


def _c_expression(dim: Dim, counters: Mapping[Symbol, str]) -> str:
    terms = []
    for symbols, factor in terms_of(dim):
        names = [counters[symbol] for symbol in symbols]
        if abs(factor) != 1 or not names:
            names.append(str(abs(factor)))
        terms.append(f"{'-' if factor < 0 else '+'} {' * '.join(names)}")
    text = " ".join(terms)
    return text[2:] if text.startswith("+") else f"-{text[2:]}"
