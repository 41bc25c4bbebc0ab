"""Hands the parts of a model that Vela compiled to Arm's Ethos-U core driver.

A command stream addresses its inputs and outputs by their offsets from the scratch tensor, and
leaves tensors there for later streams. So Vela's memory plan is kept as it is, at the start of the
arena, and the streams run in the file's order. The CPU's tensors lie after that region, and are
copied in and out around each call. The model's own inputs and outputs need no copy where the first
stream alone reads them, or the last alone writes them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from roundel.compiler.memory.greedy import aligned
from roundel.compiler.program import Port
from roundel.compiler.static_program import StaticProgram
from roundel.errors import ModelError, OptionError, UnsupportedError, located
from roundel.ir import DType, Graph, Model, Node, Tensor
from roundel.ir.dims import is_static
from roundel.ops.control.ethos_u import OFFLINE_PLAN, is_ethos_u, scratch_tensors
from roundel.passes.surgery.custom_calls import call_node

#: The driver refuses a command stream or a base address that is not aligned to this.
NPU_ALIGNMENT = 16
#: The NPU has this many base address registers, and Vela puts the tensors that need one first.
_MAX_BASES = 8
_PLAN_HEADER_WORDS = 3

DRIVER = """\
/* From Arm's Ethos-U core driver. */
struct ethosu_driver;
extern struct ethosu_driver *ethosu_reserve_driver(void);
extern void ethosu_release_driver(struct ethosu_driver *driver);
extern int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, int payload_bytes,
    uint64_t *bases, const size_t *sizes, int count, void *user_argument);

static int run_on_npu(const void *payload, int bytes, uint64_t *bases, const size_t *sizes,
    int count) {
  struct ethosu_driver *driver = ethosu_reserve_driver();
  if (!driver) return -1;
  int status = ethosu_invoke_v3(driver, payload, bytes, bases, sizes, count, 0);
  ethosu_release_driver(driver);
  return status;
}
"""


class Base(NamedTuple):
    """A tensor whose address the driver gets."""

    size: int
    #: Its place in Vela's plan. Without one, the NPU uses the operand where it is.
    offset: int | None
    #: Its position among the call's operands, or None if only the NPU's region holds it.
    operand: int | None
    is_output: bool


class NpuCall(NamedTuple):
    """One run of a command stream, which is the call's handle."""

    stream_bytes: int
    bases: tuple[Base, ...]
    #: How many of them the file lists. The others only bring back what the stream did to variables.
    listed: int


class NpuRegion(NamedTuple):
    """The start of the arena, which Vela has laid out."""

    size: int
    #: The inputs and outputs that lie in it, with their offsets, by position among them all.
    ports: dict[int, tuple[Port, int]]

    def remaining_of(self, ram: int | None) -> int | None:
        """Returns what a RAM budget leaves for the CPU's tensors and the ports' stand-ins."""
        if ram is not None and ram < self.size:
            raise OptionError(
                f"{ram:,} bytes of RAM are too few: Vela's memory plan takes {self.size:,}",
                remedy="compile it with Vela's --optimise Size",
            )
        return None if ram is None else ram - self.size

    def reserved_in(self, static: StaticProgram) -> StaticProgram:
        """Moves the CPU's buffers behind the region, and replaces the ports' stand-ins."""
        manifest = static.program.manifest
        offsets = {slot: offset + self.size for slot, offset in static.offsets.items()}
        ports, count = [*manifest.inputs, *manifest.outputs], len(manifest.inputs)
        for slot, (port, offset) in self.ports.items():
            ports[slot], offsets[slot] = port, offset
        named = {port.name: port for port, _ in self.ports.values()}
        steps = tuple(s._replace(output=named.get(s.output.name, s.output)) for s in manifest.steps)
        inputs, outputs = tuple(ports[:count]), tuple(ports[count:])
        manifest = replace(manifest, inputs=inputs, outputs=outputs, steps=steps)
        rest = static.arena_bytes if offsets.keys() - self.ports.keys() else 0
        usage = [
            u._replace(
                size=self.size + min(u.size, rest), buffers=(("Ethos-U", self.size), *u.buffers)
            )
            for u in static.usage
        ]
        return static._replace(
            program=replace(static.program, manifest=manifest),
            offsets=offsets,
            arena_bytes=self.size + rest,
            usage=usage,
        )


def with_npu_calls(model: Model, entry: int | None = None) -> tuple[Model, NpuRegion | None]:
    """Replaces the Ethos-U operators by calls.

    Those ports of the graph numbered `entry` that can lie in the region get stand-ins.
    """
    users = [n for n, graph in enumerate(model.graphs) if any(map(is_ethos_u, graph.nodes))]
    if not users:
        return model, None
    offsets = _planned_offsets(model)
    rewriters = {n: _Rewriter(model.graphs[n], offsets) for n in users}
    if users == [entry]:
        rewriters[users[0]].keep_ports_in_region()
    graphs = tuple(
        rewriters[n].rewritten() if n in rewriters else graph
        for n, graph in enumerate(model.graphs)
    )
    size = aligned(max(rewriter.end for rewriter in rewriters.values()), NPU_ALIGNMENT)
    return replace(model, graphs=graphs), NpuRegion(size, rewriters[users[0]].ports)


def _planned_offsets(model: Model) -> dict[Tensor, int]:
    """Reads the plan: a header, then an offset or -1 for each tensor of each graph in turn."""
    tensors = [tensor for graph in model.graphs for tensor in graph.tensors]
    stored = dict(model.metadata).get(OFFLINE_PLAN, b"")
    if len(stored) != 4 * (_PLAN_HEADER_WORDS + len(tensors)):
        raise ModelError(
            f"the model has an Ethos-U part, but no {OFFLINE_PLAN} metadata that fits its tensors",
            remedy="export the file just as Vela wrote it",
        )
    words = np.frombuffer(stored, "<i4")[_PLAN_HEADER_WORDS:].tolist()
    return {t: offset for t, offset in zip(tensors, words, strict=True) if offset >= 0}


class _Rewriter:
    def __init__(self, graph: Graph, offsets: dict[Tensor, int]) -> None:
        # Vela may write a variable's new value as another tensor in the same place.
        firsts: dict[object, Tensor] = {}
        merged = {
            t: firsts.setdefault((offsets[t], t.dtype, t.shape), t)
            for t in graph.tensors
            if t.is_variable and t in offsets
        }
        self._graph, self._offsets = graph.rewired(merged), offsets
        self._streams = list(filter(is_ethos_u, self._graph.nodes))
        self._stand_ins: dict[Tensor, Tensor] = {}
        self.ports: dict[int, tuple[Port, int]] = {}
        #: The end of the last planned tensor that a stream uses.
        self.end = 0

    def keep_ports_in_region(self) -> None:
        graph, first, last = self._graph, self._streams[0], self._streams[-1]
        ports = (*graph.inputs, *graph.outputs)
        uses = Counter([*ports, *(t for n in graph.nodes for t in {*n.operands, *n.outputs})])
        for slot, tensor in enumerate(ports):
            is_input = slot < len(graph.inputs)
            is_direct = tensor in (first.operands if is_input else last.outputs)
            is_planned = tensor in self._offsets and not tensor.is_variable
            if is_direct and is_planned and uses[tensor] == 2:
                self.ports[slot] = Port.of(tensor), self._offsets[tensor]
                # An output's has a byte, so that the call is not dead code.
                self._stand_ins[tensor] = replace(tensor, shape=(0 if is_input else 1,))

    def rewritten(self) -> Graph:
        nodes: list[Node] = []
        # Each call reads a token from the one before, which keeps them all, and in order.
        tokens: list[Tensor] = []
        for node in self._graph.nodes:
            if is_ethos_u(node):
                given = [] if node is self._streams[-1] else [Tensor("", DType.UINT8, (1,))]
                with located(node):
                    node = self._call(node, tokens, given)
                tokens = given
            nodes.append(node)
        graph = replace(self._graph, nodes=tuple(nodes), listed_tensors=())
        return graph.rewired(self._stand_ins)

    def _call(self, node: Node, taken: list[Tensor], given: list[Tensor]) -> Node:
        scratch = scratch_tensors(node)
        if len(node.operands) < len(node.inputs) or not scratch or not node.operands[0].is_constant:
            raise ModelError("it needs a constant command stream, and then weights and scratch")
        stream, *inputs = node.operands
        if stream.value is not None and stream.value.tobytes().startswith(b"COP2"):
            # Its inputs may have regions of their own, which the memory plan does not tell.
            raise UnsupportedError(
                "its command stream has the format COP2",
                remedy="compile it without Vela's --cop-format COP2 and --separate-io-regions",
            )
        for tensor in (*inputs, *node.outputs):
            if not is_static(tensor.shape):
                raise UnsupportedError(f"a command stream cannot take the dynamic {tensor}")
            if tensor in scratch and tensor.size_in_bytes and tensor not in self._offsets:
                raise ModelError(f"the memory plan has no place for {tensor}")
            if self._offsets.get(tensor, 0) % NPU_ALIGNMENT:
                raise ModelError(f"the memory plan does not align {tensor} to 16 bytes")
        updated = [t for t in inputs if t.is_variable and t not in node.outputs]
        arguments = [t for t in dict.fromkeys(inputs) if t not in scratch] + taken
        results = [*dict.fromkeys([*node.outputs, *updated]), *given]

        def base(tensor: Tensor, *, is_output: bool) -> Base:
            size, offset = tensor.size_in_bytes, self._offsets.get(tensor)
            if tensor in scratch or tensor in self._stand_ins:
                offset, operand = offset or 0, None
            elif is_output:
                operand = len(arguments) + results.index(tensor)
            else:
                operand = arguments.index(tensor)
            self.end = max(self.end, 0 if offset is None else offset + size)
            return Base(size, offset, operand, is_output)

        bases = [base(t, is_output=False) for t in inputs]
        bases += [base(t, is_output=True) for t in (*node.outputs, *updated)]
        callee = NpuCall(stream.size_in_bytes, tuple(bases), len(inputs) + len(node.outputs))
        shapes = [self._stand_ins.get(t, t).static_shape for t in results]
        return call_node(node, stream, arguments, results, shapes, callee)


def npu_statements(
    callee: NpuCall, stream: str, operands: Sequence[str], memcpy: str, on_failure: str
) -> Iterator[str]:
    """Yields the lines of a call, given the addresses of its command stream and its operands."""

    def address(base: Base) -> str:
        if base.offset is None and base.operand is not None:
            return operands[base.operand]
        return f"AT(arena, {base.offset})"

    def copies(*, outward: bool) -> Iterator[str]:
        for base in dict.fromkeys(callee.bases):
            if base.is_output == outward and base.offset is not None and base.operand is not None:
                ends = operands[base.operand], address(base)
                destination, source = ends if outward else ends[::-1]
                yield f"{memcpy}({destination}, {source}, {base.size});"

    bases = callee.bases[: min(callee.listed, _MAX_BASES)]
    yield "uint64_t bases[] = {"
    yield from (f"    (uintptr_t){address(base)}," for base in bases)
    yield "};"
    yield f"static const size_t sizes[] = {{{', '.join(str(base.size) for base in bases)}}};"
    yield from copies(outward=False)
    yield f"if (run_on_npu({stream}, {callee.stream_bytes}, bases, sizes, {len(bases)})) {{"
    yield from (f"  {on_failure}", "}")
    yield from copies(outward=True)
