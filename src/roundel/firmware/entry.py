"""Prints the C entry points: NAME_run, which calls the kernels in order, and NAME_reset."""

from collections.abc import Iterable, Sequence
from itertools import compress

from roundel.compiler.program import FAULT_SLOTS, Call, StepInfo
from roundel.compiler.shape_actions import Bind, Check, Load, ShapeAction
from roundel.errors import shortened
from roundel.firmware.custom import UserCall, call_statements
from roundel.firmware.ethos_u import NpuCall, npu_statements
from roundel.firmware.header import prototypes
from roundel.firmware.plan import CConstant, ExportPlan
from roundel.firmware.sizes import SizePrinter
from roundel.firmware.text import c_type, comment
from roundel.ir import Dim, DType, Symbol, Tensor
from roundel.ir.dims import format_shape
from roundel.kernels.control import Branch, Repeat, Tree, While
from roundel.kernels.lowering.tensor.custom_call import DirectCall
from roundel.kernels.view import View, element_of
from roundel.lang import Type
from roundel.lang.print_c import Unit, wrapped_list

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
        self._size = SizePrinter({length.symbol: length.name for length in plan.lengths})
        self._loop_depth = 0
        #: The variables of the sizes that depend on data.
        self._bound: list[str] = []
        self._has_fault_words = False

    def run(self) -> str:
        plan, program = self._plan, self._plan.static.program
        self._lines = [
            f"  if ({self._size.broken(guard)}) return {plan.macro}_BAD_LENGTH;"
            for guard in plan.manifest.guards
        ]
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
        ranges = [
            f"  if ({name} < {least} || {name} > {symbol.hint}) return {plan.macro}_BAD_LENGTH;"
            for symbol, name, least in plan.lengths
        ]
        bound = [f"  int64_t {name} = 0;\n  (void){name};" for name in self._bound]
        sizes = self._size.constants(self._lines)
        return self._function("run", pointers, [*ranges, *sizes, *bound, *fault, *self._lines])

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
        wrong = [f"!{pointer} || (uintptr_t){pointer} % {plan.alignment}" for pointer in pointers]
        if plan.has_blob:
            wrong.append("!weights || !weights->bytes")
            wrong += [f"(uintptr_t)weights->bytes % {plan.alignment}"] if plan.uses_npu else []
        checks = [f"  if ({condition}) return {plan.macro}_BAD_POINTER;" for condition in wrong]
        ending = f"  return {plan.macro}_OK;\n}}\n"
        return "\n".join([f"{prototypes(plan)[key]} {{", *checks, *body, ending])

    def _block(self, tree: Sequence[Tree[Call | ShapeAction]], indent: str) -> None:
        lines, inner = self._lines, indent + "  "
        for item in tree:
            if isinstance(item, ShapeAction):
                lines += [indent + line for line in self._shape_action(item)]
            elif isinstance(item, Repeat):
                self._loop_depth += 1
                index = f"iteration{self._loop_depth}" if self._loop_depth > 1 else "iteration"
                count = self._size(item.count)
                header = f"for (ptrdiff_t {index} = 0; {index} < {count}; {index}++) {{"
                lines.append(indent + header)
                self._size.names[item.counter] = index
                self._block(item.body, inner)
                del self._size.names[item.counter]
                self._loop_depth -= 1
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
            elif isinstance(
                key := self._plan.static.program.kernel_keys[item.function], DirectCall
            ):
                statements = (inner + line for line in self._direct_call(item, key))
                lines += [f"{indent}{{", *statements, f"{indent}}}"]
            elif item.fault is not None and self._unit.signatures[item.function].returns:
                leave = f") return {self._plan.macro}_FAULT_{item.fault};"
                lines.append(self._call(f"{indent}if (", item, leave))
            else:
                lines.append(self._call(indent, item, ";"))
            if not isinstance(item, Call | ShapeAction):
                lines.append(f"{indent}}}")

    def _shape_action(self, action: ShapeAction) -> list[str]:
        plan = self._plan
        if isinstance(action, Check):
            number = len(plan.manifest.faults) + plan.manifest.run_guards.index(action.guard)
            return [f"if ({self._size.broken(action.guard)}) return {plan.macro}_FAULT_{number};"]
        if isinstance(action, Load):
            source = action.source
            assert isinstance(source.buffer, Tensor)
            address = self._buffer(source.buffer, source.offset * source.element.bytes, None)
            return [f"{self._variable(action.symbol)} = *({c_type(source.dtype)} *){address};"]
        assert isinstance(action, Bind), "every buffer has its place in the arena"
        values = ", ".join(self._size(dim) for _, dim in action.values)
        names = [self._variable(symbol) for symbol, _ in action.values]
        assignments = (f"  {name} = values[{number}];" for number, name in enumerate(names))
        return ["{", f"  const int64_t values[] = {{{values}}};", *assignments, "}"]

    def _variable(self, symbol: Symbol) -> str:
        if symbol not in self._size.names:
            self._bound.append(f"value{len(self._bound)}")
            self._size.names[symbol] = self._bound[-1]
        return self._size.names[symbol]

    def _direct_call(self, call: Call, key: DirectCall) -> Iterable[str]:
        def address(view: View) -> str:
            assert isinstance(view.buffer, int)
            tensor, offset = call.buffers[view.buffer]
            return self._buffer(tensor, offset + view.offset * view.element.bytes, None)

        plan, handle = self._plan, address(key.handle)
        if isinstance(key.callee, NpuCall):
            addresses, memcpy = (
                list(map(address, key.operands)),
                self._unit.prelude.library("memcpy"),
            )
            failure = f"return {plan.macro}_NPU_FAILED;"
            return npu_statements(key.callee, handle, addresses, memcpy, failure)
        assert isinstance(key.callee, UserCall)
        operands = [(address(view), list(map(self._size, view.shape))) for view in key.operands]
        return call_statements(plan.name, key.callee, handle, operands)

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
            *(self._size(row) for row in (call.start, call.rows)),
            *(self._size(symbol.dim) if symbol else "fault" for symbol in call.extra_arguments),
        ]
        arguments = list(compress(arguments, signature.kept))
        self._has_fault_words |= "fault" in arguments
        return wrapped_list(f"{before}{signature.name}(", arguments, f"){after}")

    def _buffer(self, tensor: Tensor, offset: Dim, const_element: Type | None) -> str:
        plan = self._plan
        word = plan.static.program.slots[tensor]
        if word in plan.static.offsets:
            return f"AT(arena, {self._size(offset + plan.static.offsets[word])})"
        if word in plan.variables:
            return f"AT(state, {self._size(offset + plan.variables[word].offset)})"
        constant = plan.constants[tensor]
        if not plan.has_blob and offset == 0 and const_element == stored_type(constant):
            return constant.name
        return self._address(constant, offset)

    def _address(self, constant: CConstant, offset: Dim) -> str:
        distance = self._size(offset)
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
