"""Reads and writes the variable-length integers (LEB128) of protobuf and of WebAssembly."""

_MAX_BYTES = 10


def decode_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """Returns the unsigned number at a position, and the position after it.

    Raises ValueError if the number is cut short, or has over 64 bits.
    """
    number = 0
    for place, byte in enumerate(data[position : position + _MAX_BYTES]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, position + place + 1
    raise ValueError("a variable-length integer does not end")


def encode_varint(number: int, min_bytes: int = 1) -> bytes:
    length = max(min_bytes, (number.bit_length() + 6) // 7)
    *groups, last = (number >> 7 * place & 0x7F for place in range(length))
    return bytes([*(group | 0x80 for group in groups), last])
