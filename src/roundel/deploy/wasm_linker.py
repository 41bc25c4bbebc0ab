"""Links LLVM's WebAssembly object files into one position-independent module.

The formats are WebAssembly's binary format and the "Linking" page of its tool conventions. Every
index in an object's code is padded to five bytes, so it is relocated in place.

The module imports `memory`, `__memory_base`, `__stack_pointer` and its undefined functions from
`env`. Its constant data is the custom section `data`, which the host copies to `__memory_base`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from roundel.formats.varint import decode_varint, encode_varint
from roundel.runtime.codegen.linker import LinkError

_HEADER = b"\0asm\1\0\0\0"
_CUSTOM, _TYPES, _IMPORTS, _FUNCTIONS, _EXPORTS, _CODE, _DATA = 0, 1, 2, 3, 7, 10, 11
#: The kinds of import and of export.
_FUNCTION, _TABLE, _MEMORY, _GLOBAL = range(4)
_SYMBOL_TABLE, _FUNCTION_NAMES = 8, 1
_DATA_SYMBOL, _SECTION_SYMBOL = 1, 3
_LOCAL, _UNDEFINED, _EXPLICIT_NAME = 0x02, 0x10, 0x40
#: R_WASM_FUNCTION_INDEX_LEB, R_WASM_GLOBAL_INDEX_LEB and R_WASM_MEMORY_ADDR_REL_SLEB.
_FUNCTION_INDEX, _GLOBAL_INDEX, _RELATIVE_ADDRESS = 0, 7, 11
_PADDED_BYTES = 5
#: The types of the imported globals: a constant i32 and a mutable one.
_GLOBALS = {"__memory_base": b"\x7f\0", "__stack_pointer": b"\x7f\1"}
_DATA_ALIGNMENT = 64

_Item = TypeVar("_Item")


class _Reader:
    def __init__(self, content: bytes) -> None:
        self.content, self.position = content, 0

    def __bool__(self) -> bool:
        return self.position < len(self.content)

    def take(self, size: int) -> bytes:
        self.position += size
        return self.content[self.position - size : self.position]

    def number(self, *, signed: bool = False) -> int:
        start = self.position
        value, self.position = decode_varint(self.content, start)
        bits = 7 * (self.position - start)
        return value - (1 << bits) if signed and value >> (bits - 1) else value

    def sized(self) -> bytes:
        return self.take(self.number())

    def name(self) -> str:
        return self.sized().decode()

    def vector(self, read: Callable[[], _Item]) -> list[_Item]:
        return [read() for _ in range(self.number())]

    def sections(self) -> dict[int | str, "_Reader"]:
        """Reads the remaining sections or subsections, by their numbers or their custom names."""
        found: dict[int | str, _Reader] = {}
        while self:
            number, section = self.number(), _Reader(self.sized())
            found[section.name() if number == _CUSTOM else number] = section
        return found


class _Symbol(NamedTuple):
    name: str
    flags: int
    #: The object's own number for the function or, for data, for the segment.
    number: int
    offset: int = 0


class _Object:
    """An object file. Its data is appended to `data`."""

    def __init__(self, content: bytes, data: bytearray) -> None:
        self._sections = _Reader(content[len(_HEADER) :]).sections()
        types = self._vector(_TYPES, lambda r: r.take(1) + _sized(r.sized()) + _sized(r.sized()))
        #: The name and the type of each function that other objects or the host must define.
        self.imports: list[tuple[str, bytes]] = []
        self._global_names: list[str] = []
        self._vector(_IMPORTS, lambda reader: self._read_import(reader, types))
        self.function_types = self._vector(_FUNCTIONS, lambda reader: types[reader.number()])
        self._addresses = self._vector(_DATA, lambda reader: _append_segment(reader, data))
        linking = self._sections["linking"]
        linking.number()  # The version.
        table = linking.sections()[_SYMBOL_TABLE]
        #: The defined functions by their numbers, which follow those of the imports.
        self.functions: dict[int, _Symbol] = {}
        self._symbols = table.vector(lambda: self._read_symbol(table))

    def _vector(self, section: int, read: Callable[[_Reader], _Item]) -> list[_Item]:
        reader = self._sections.get(section, _Reader(b"\0"))
        return reader.vector(lambda: read(reader))

    def _read_import(self, reader: _Reader, types: Sequence[bytes]) -> None:
        _, name, kind = reader.name(), reader.name(), reader.number()
        if kind == _FUNCTION:
            self.imports.append((name, types[reader.number()]))
        elif kind == _GLOBAL:
            self._global_names.append(name)
            reader.take(2)
        else:
            # A table's element type, and then the limits of the table or of the memory.
            reader.take(1 if kind == _TABLE else 0)
            for _ in range(1 + reader.number() % 2):
                reader.number()

    def _read_symbol(self, reader: _Reader) -> _Symbol:
        kind, flags = reader.number(), reader.number()
        if kind == _DATA_SYMBOL:
            name, segment, offset = reader.name(), reader.number(), reader.number()
            reader.number()  # The size.
            return _Symbol(name, flags, segment, offset)
        number = reader.number()
        is_named = kind != _SECTION_SYMBOL and (flags & _EXPLICIT_NAME or not flags & _UNDEFINED)
        symbol = _Symbol(reader.name() if is_named else "", flags, number)
        if kind == _FUNCTION and not flags & _UNDEFINED:
            self.functions[number] = symbol
        return symbol

    def relocated_bodies(self, function_numbers: Sequence[int]) -> list[bytes]:
        """Returns the functions' code, given the module's number for each of the object's."""
        code = bytearray(self._sections[_CODE].content)
        if relocations := self._sections.get("reloc.CODE"):
            relocations.number()  # The code section's number.
            for _ in range(relocations.number()):
                kind, offset = relocations.number(), relocations.number()
                symbol = self._symbols[relocations.number()]
                if kind == _FUNCTION_INDEX:
                    value = function_numbers[symbol.number]
                elif kind == _GLOBAL_INDEX:
                    value = list(_GLOBALS).index(self._global_names[symbol.number])
                elif kind == _RELATIVE_ADDRESS:
                    value = self._addresses[symbol.number] + symbol.offset
                    value += relocations.number(signed=True)
                else:
                    raise LinkError(f"relocation {kind} is not supported")
                code[offset : offset + _PADDED_BYTES] = encode_varint(value, _PADDED_BYTES)
        reader = _Reader(bytes(code))
        return reader.vector(reader.sized)


def _append_segment(reader: _Reader, data: bytearray) -> int:
    """Returns the segment's offset in `data`."""
    # Its flags, and its place in the object as `i32.const N; end`.
    reader.take(2)
    reader.number()
    reader.take(1)
    data += bytes(-len(data) % _DATA_ALIGNMENT)
    start = len(data)
    data += reader.sized()
    return start


def link_module(objects: Sequence[bytes], exports: Iterable[str]) -> bytes:
    """Returns a module that exports the named functions."""
    data = bytearray()
    files = [_Object(content, data) for content in objects]
    defined = [(file, number) for file in files for number in sorted(file.functions)]
    public = {s.name for file in files for s in file.functions.values() if not s.flags & _LOCAL}
    imports = {name: type for file in files for name, type in file.imports if name not in public}
    numbers = {place: number for number, place in enumerate(defined, len(imports))}
    by_name = {name: number for number, name in enumerate(imports)} | {
        file.functions[own].name: number
        for (file, own), number in numbers.items()
        if not file.functions[own].flags & _LOCAL
    }
    bodies = []
    for file in files:
        imported = [by_name[name] for name, _ in file.imports]
        bodies += file.relocated_bodies(
            imported + [numbers[file, n] for n in sorted(file.functions)]
        )
    function_types = [type for file in files for type in file.function_types]
    types = list(dict.fromkeys([*imports.values(), *function_types]))
    import_entries = [
        _import("memory", _MEMORY, b"\0\0"),
        *(_import(name, _GLOBAL, type) for name, type in _GLOBALS.items()),
        *(
            _import(name, _FUNCTION, encode_varint(types.index(type)))
            for name, type in imports.items()
        ),
    ]
    export_entries = [
        _name(name) + bytes([_FUNCTION]) + encode_varint(by_name[name]) for name in exports
    ]
    # Profilers and stack traces show these.
    names = [
        encode_varint(n) + _name(file.functions[own].name) for (file, own), n in numbers.items()
    ]
    sections = [
        (_TYPES, _vector(types)),
        (_IMPORTS, _vector(import_entries)),
        (_FUNCTIONS, _vector([encode_varint(types.index(type)) for type in function_types])),
        (_EXPORTS, _vector(export_entries)),
        (_CODE, _vector(list(map(_sized, bodies)))),
        (_CUSTOM, _name("name") + bytes([_FUNCTION_NAMES]) + _sized(_vector(names))),
        (_CUSTOM, _name("data") + data),
    ]
    return _HEADER + b"".join(bytes([number]) + _sized(content) for number, content in sections)


def _import(name: str, kind: int, description: bytes) -> bytes:
    return _name("env") + _name(name) + bytes([kind]) + description


def _sized(content: bytes) -> bytes:
    return encode_varint(len(content)) + content


def _name(text: str) -> bytes:
    return _sized(text.encode())


def _vector(items: Sequence[bytes]) -> bytes:
    return encode_varint(len(items)) + b"".join(items)
