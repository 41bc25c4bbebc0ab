"""Edits the interface of a model's main graph, taking arguments as users give them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Protocol, TypeAlias, TypeVar

from roundel.errors import OptionError, RoundelError, nearest_hint
from roundel.ir import DType, Model, Shape, Symbol, Tensor
from roundel.ir.dims import format_shape
from roundel.ops.core.inference import check_model
from roundel.ops.core.shapes import with_minus_ones
from roundel.passes.surgery.extraction import Extractor, with_shapes
from roundel.passes.surgery.indexed_metadata import MEMORY_PLANS, without_metadata
from roundel.passes.surgery.refresh_shapes import infer_declared_shapes

#: Each text is one name, or several with commas between.
Names: TypeAlias = str | Iterable[str]
#: As in "1-3,5", or the numbers themselves.
Positions: TypeAlias = str | int | Iterable[int]
#: In order, by name, or as in "[1,2],[3,4]" or "x=[1,2]".
Shapes: TypeAlias = str | Sequence[Sequence[int] | None] | Mapping[str, Sequence[int]]

_Item = TypeVar("_Item")
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")
_SHAPE = re.compile(r"\s*(?:([^\[\s][^=]*)=\s*)?\[([^\[\]]*)\]\s*(?:[,;]\s*|$)")


class _Input(Protocol):
    @property
    def name(self) -> str: ...


def with_outputs(model: Model, names: Names) -> Model:
    """Makes the named tensors the outputs. The inputs stay, whether they are still read or not."""
    main, extractor = model.main, Extractor(model)
    written = {tensor for node in main.nodes for tensor in node.outputs}
    tensors = [t for t in main.tensors if t in written or not extractor.is_passed(t)]
    known = _by_name((t.name, t) for t in (*main.inputs, *tensors))
    public = (port for s in model.signatures if s.graph == 0 for port in s.outputs)
    outputs = _look_up(names, _by_name(public) | known, "tensor")
    if not outputs:
        raise OptionError("no outputs are named")
    shared = any(signature.graph for signature in model.signatures)
    nodes = extractor.needed_for(outputs, state=shared)
    return _checked(extractor.extract(nodes, main.inputs, outputs, model.signatures))


def selected(model: Model, positions: Positions = (), names: Names = ()) -> Model:
    """Returns a model of just these nodes. Tensors that cross to other nodes become ports."""
    model = with_shapes(model, infer_declared_shapes(model))
    main, extractor = model.main, Extractor(model)
    known = _by_name((tensor.name, node) for node in main.nodes for tensor in node.outputs)
    chosen = {main.nodes[position] for position in _positions(positions, len(main.nodes))}
    chosen.update(_look_up(names, known, "node"))
    if not chosen:
        raise OptionError("no nodes are selected")
    nodes = [node for node in main.nodes if node in chosen]
    inside, outside = set[Tensor](), set(main.outputs)
    for node in main.nodes:
        (inside if node in chosen else outside).update(node.operands)
    inputs = extractor.inputs_of(nodes)
    for tensor in inputs:
        if tensor.dtype is DType.RESOURCE:
            raise OptionError(
                f"the handle {tensor.name!r} cannot be an input", remedy="select its node too"
            )
    written = (t for node in nodes for t in node.outputs if t.dtype is not DType.RESOURCE)
    outputs = [tensor for tensor in written if tensor in outside or tensor not in inside]
    signatures = [signature for signature in model.signatures if signature.graph == 0]
    inputs, outputs = _ordered(inputs, main.inputs), _ordered(outputs, main.outputs)
    return _checked(extractor.extract(nodes, inputs, outputs, signatures))


def with_input_shapes(model: Model, shapes: Shapes) -> Model:
    """Resizes inputs. -1 is dynamic, and an input that is not named, or is None, stays."""
    inputs = model.main.inputs
    public = (port for s in model.signatures if s.graph == 0 for port in s.inputs)
    aliases = [(name, inputs.index(tensor)) for name, tensor in public if tensor in inputs]
    given = parse_input_shapes(shapes, inputs, aliases)
    wanted = [
        _shape(given[position], tensor, position) if position in given else tensor.shape
        for position, tensor in enumerate(inputs)
    ]
    try:
        for tensor, shape in zip(model.main.inputs, wanted, strict=True):
            replace(tensor, shape=shape).check_limits()
        resized = _checked(with_shapes(model, infer_declared_shapes(model, wanted)))
    except RoundelError as error:
        listed = ", ".join(format_shape(with_minus_ones(shape)) for shape in wanted)
        raise OptionError(f"the model cannot take inputs of shape {listed}: {error}") from error
    return without_metadata(resized, MEMORY_PLANS)


def _checked(model: Model) -> Model:
    check_model(model)
    return model


def _ordered(ports: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensor]:
    """Sorts ports so that the model's own come first, in their old order."""
    present = set(ports)
    return list(dict.fromkeys([*(tensor for tensor in old if tensor in present), *ports]))


def _listed(given: object, wanted: str) -> list[object]:
    if isinstance(given, str | Integral):
        return [given]
    try:
        return list(given)  # type: ignore[call-overload, no-any-return]
    except TypeError as error:
        raise OptionError(f"expected {wanted}, but got {given!r:.60}") from error


def _by_name(pairs: Iterable[tuple[str, _Item]]) -> dict[str, set[_Item]]:
    items: dict[str, set[_Item]] = {}
    for name, item in pairs:
        items.setdefault(name, set()).add(item)
    return items


def _named(name: object, known: Mapping[str, set[_Item]], what: str) -> _Item:
    if not isinstance(name, str):
        raise OptionError(f"expected the name of a {what}, but got {name!r:.60}")
    if name not in known:
        remedy = nearest_hint(name, known)
        raise OptionError(f"the model has no {what} named {name!r:.200}", remedy=remedy)
    if len(known[name]) > 1:
        raise OptionError(f"{len(known[name])} {what}s are named {name!r:.200}")
    return next(iter(known[name]))


def _look_up(names: Names, known: Mapping[str, set[_Item]], what: str) -> list[_Item]:
    single: list[object] = []
    for text in _listed(names, "names"):
        if isinstance(text, str) and text not in known:
            single += filter(None, map(str.strip, text.split(",")))
        else:
            single.append(text)
    return list(dict.fromkeys(_named(name, known, what) for name in single))


def _positions(given: Positions, count: int) -> set[int]:
    positions: set[int] = set()
    pieces = (p for item in _listed(given, "positions of nodes") for p in str(item).split(","))
    for piece in filter(str.strip, pieces):
        found = _RANGE.fullmatch(piece)
        if found is None or int(found[1]) > int(found[2] or found[1]):
            raise OptionError(
                f"{piece!r:.60} is not a node's position or a rising range of them",
                remedy="write them as in 1-3,5",
            )
        first, last = int(found[1]), int(found[2] or found[1])
        if last >= count:
            raise OptionError(f"there is no node {last}: the model has {count}, numbered from 0")
        positions.update(range(first, last + 1))
    return positions


def _parse_shapes(text: str) -> list[list[int]] | dict[str, list[int]]:
    refusal = OptionError(
        f"cannot read the shapes {text!r:.80}", remedy='write "[1,2],[3,4]" or "x=[1,2],y=[3,4]"'
    )
    names, shapes, end = [], [], 0
    while found := _SHAPE.match(text, end):
        try:
            shapes.append([int(dim) for dim in found[2].replace(",", " ").split()])
        except ValueError as error:
            raise refusal from error
        if found[1]:
            names.append(found[1].strip())
        end = found.end()
    if end < len(text) or not shapes or (names and len(set(names)) < len(shapes)):
        raise refusal
    return dict(zip(names, shapes, strict=True)) if names else shapes


def parse_input_shapes(
    shapes: Shapes, inputs: Sequence[_Input], aliases: Iterable[tuple[str, int]]
) -> dict[int, list[int]]:
    """Returns the given shapes by the position of their input, with -1 for a dynamic axis.

    `aliases` pairs the inputs' other names with their positions.
    """
    shapes = _parse_shapes(shapes) if isinstance(shapes, str) else shapes
    if isinstance(shapes, Mapping):
        known = _by_name(aliases) | _by_name((port.name, n) for n, port in enumerate(inputs))
        positions = {_named(name, known, "input"): shape for name, shape in shapes.items()}
        return {n: _sizes(shape, inputs[n]) for n, shape in positions.items()}
    listed = _listed(shapes, "a shape for each input")
    if len(listed) != len(inputs):
        raise OptionError(
            f"{len(listed)} shapes are given, but the model has {len(inputs)} inputs: "
            + ", ".join(map(str, inputs[:8])),
            remedy="give a list of dimensions for each, or name those that change",
        )
    return {n: _sizes(shape, inputs[n]) for n, shape in enumerate(listed) if shape is not None}


def _sizes(given: object, tensor: _Input) -> list[int]:
    dims = _listed(given, f"a shape for {tensor.name!r}")
    numbers = [int(dim) for dim in dims if isinstance(dim, Integral)]
    if isinstance(given, Integral) or len(numbers) < len(dims) or min(numbers, default=0) < -1:
        raise OptionError(
            f"{given!r:.60} is no shape for the input {tensor.name!r}",
            remedy="list whole numbers, with -1 for a dynamic dimension",
        )
    return numbers


def _shape(numbers: Sequence[int], tensor: Tensor, position: int) -> Shape:
    # The old dimensions are known to suit the model, so the file shows them for dynamic ones.
    examples = tensor.static_shape if tensor.rank == len(numbers) else [1] * len(numbers)
    return tuple(
        Symbol(f"input{position}_axis{axis}", examples[axis]).dim if dim == -1 else dim
        for axis, dim in enumerate(numbers)
    )
