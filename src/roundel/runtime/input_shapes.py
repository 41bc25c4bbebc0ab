"""Chooses sizes for dynamic input axes, for the commands that need shapes but may have no data.

A size comes from the user, from another axis with the same symbol, or from the model's file if that
states one other than 1. Only a batch axis may default to 1: at a height or a length of 1, a time or
a size would say nothing of the model.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from roundel.compiler.program import Port
from roundel.errors import OptionError, RoundelError
from roundel.ir import Dim, Shape, Tensor
from roundel.ir.dims import is_static, size_hint

#: In order, by name, or as in "[1,2],[3,4]" or "x=[1,2]".
InputShapes: TypeAlias = str | Sequence[Sequence[int] | None] | Mapping[str, Sequence[int]]

_BATCH_NAME = re.compile(r"batch(?!.*len)|^bs$", re.I)
_LENGTH_NAME = re.compile(r"seq|len|time|frame|token|step|height|width|node|edge|^t$", re.I)


def with_given_shapes(
    ports: Sequence[Port], shapes: InputShapes | None, aliases: Sequence[str] = ()
) -> list[Port]:
    """Returns the ports with the user's sizes, which carry over to axes of the same symbol."""
    if shapes is None:
        return list(ports)
    from roundel.passes.surgery.edit import parse_input_shapes

    given = parse_input_shapes(shapes, ports, [(name, n) for n, name in enumerate(aliases)])
    sizes: dict[Dim, int] = {}
    for number, shape in given.items():
        port = ports[number]
        pairs = [(dim, size) for dim, size in zip(port.shape, shape, strict=False) if size != -1]
        if len(shape) != len(port.shape) or any(isinstance(d, int) and d != n for d, n in pairs):
            raise OptionError(
                f"input {port} cannot have the shape {shape}",
                remedy="only dynamic axes can be chosen here; roundel edit changes the others",
            )
        sizes.update(pairs)

    def chosen(number: int, axis: int, dim: Dim) -> Dim:
        size = given[number][axis] if number in given else -1
        return sizes.get(dim, dim) if size == -1 else size

    sized = [
        port._replace(shape=tuple(chosen(number, *item) for item in enumerate(port.shape)))
        for number, port in enumerate(ports)
    ]
    try:
        for port in sized:
            Tensor(port.name, port.dtype, port.shape).check_limits()
    except RoundelError as error:
        raise OptionError(f"the input shapes are too large: {error}") from error
    return sized


def with_default_sizes(ports: Sequence[Port]) -> list[Port]:
    """Fixes each batch axis and each size that the file states. Other axes stay symbolic."""
    batches = {dim for port in ports for dim in _batch_dims(port.shape)}

    def default(dim: Dim) -> Dim:
        return size_hint(dim) if size_hint(dim) > 1 else 1 if dim in batches else dim

    return [port._replace(shape=tuple(map(default, port.shape))) for port in ports]


def _batch_dims(shape: Shape) -> Sequence[Dim]:
    """Returns the axes named as batches or else the first of several, unless it is a length."""
    named = [dim for dim in shape if not isinstance(dim, int) and _BATCH_NAME.search(str(dim))]
    if named or len(shape) < 2 or shape[0] in shape[1:] or _LENGTH_NAME.search(str(shape[0])):
        return named
    return [shape[0]]


def has_static_shapes(ports: Sequence[Port]) -> bool:
    return all(is_static(port.shape) for port in ports)


def static_ports(ports: Sequence[Port], alternative: str = "") -> list[Port]:
    """Returns the ports at their default sizes, or refuses if an axis has none.

    `alternative` tells how the caller takes real inputs, if it does.
    """
    ports = with_default_sizes(ports)
    for port in ports:
        if axes := [str(n) for n, dim in enumerate(port.shape) if not isinstance(dim, int)]:
            which = f"axis {axes[0]}" if len(axes) == 1 else f"axes {' and '.join(axes)}"
            remedy = f"give {input_shapes_flag(ports)}, with a number for each ?"
            raise OptionError(
                f"input {port} needs a size for its dynamic {which}",
                remedy=f"{remedy}, or {alternative}" if alternative else remedy,
            )
    return ports


def input_shapes_flag(ports: Sequence[Port]) -> str:
    """Returns the option to type, for as few of the inputs as name every symbol."""
    named: set[Dim] = set()
    items = []
    for port in ports:
        if symbols := {dim for dim in port.shape if not isinstance(dim, int)} - named:
            named |= symbols
            sizes = (str(dim) if isinstance(dim, int) else "?" for dim in port.shape)
            items.append(f"{port.name}=[{','.join(sizes)}]")
    text = ",".join(items)
    # Double quotes suit every shell, but do not protect every character.
    is_plain = re.fullmatch(r"[\w.:/=,?\[\] -]*", text)
    return "--input-shapes " + (f'"{text}"' if is_plain else shlex.quote(text))
