"""Makes a graph's constants from a source's tensors, and quantizes matrices as they are read.

A matrix passes through in bands of rows, so only the result is ever held whole.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from roundel.errors import ModelError, UnsupportedError, located
from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import format_shape
from roundel.llm.sources.base import Source
from roundel.progress import Progress
from roundel.quantization.weight_only.ggml import BLOCK, blocks_obstacle, encode_blocks
from roundel.quantization.weight_only.request import WeightOnlyRequest

_BAND_WEIGHTS = 1 << 22
#: So many blocks are encoded at a time, which keeps the encoder's arrays in the L2 cache.
_CACHED_BLOCKS = 2048

Shape = tuple[int, ...]


class WeightReader:
    """Reads each tensor after checking its shape. With no request, matrices stay as they are."""

    def __init__(
        self, source: Source, request: WeightOnlyRequest | None, progress: Progress
    ) -> None:
        self._source, self._request, self._progress = source, request, progress
        self._used: set[str] = set()
        self._total, self._done = sum(map(prod, source.shapes.values())), 0
        self.has_quantized_matrices = False

    def has(self, name: str) -> bool:
        return name in self._source.shapes

    def array(self, name: str, shape: Shape, rows: range | None = None) -> Array:
        """Returns a tensor, or some of its rows, as float32."""
        rows = self._checked_rows(name, shape, rows)
        values = np.empty((len(rows), *shape[1:]), np.float32)
        for place, band in self._bands(name, rows):
            values[place] = band
        return values

    def matrix(
        self, name: str, shape: Shape, rows: range | None = None, *, is_head: bool = False
    ) -> Tensor:
        """Returns a matrix, or some of its rows, in the form that the model will hold."""
        rows = self._checked_rows(name, shape, rows)
        label = name if len(rows) == shape[0] else f"{name}[{rows.start}:{rows.stop}]"
        first_row = self._source.read(name, rows.start, rows.start + 1)
        if self._stays_quantized(first_row, is_head=is_head):
            quantized: Tensor | None = self._source.read(name, rows.start, rows.stop)
            self._advance(len(rows) * shape[1])
        elif self._request:
            quantized = self._encoded(name, rows, self._request.block_type(is_head=is_head))
        else:
            quantized = None
        if quantized is None:
            return Tensor.constant(label, self.array(name, shape, rows))
        self.has_quantized_matrices = True
        return replace(quantized, name=label)

    def repeats(self, name: str, other: str, shape: Shape) -> bool:
        """Whether a tensor has the values of another, in which case it counts as used."""
        bands = (self._bands(n, self._checked_rows(n, shape, None)) for n in (name, other))
        done = self._done
        are_equal = all(np.array_equal(a, b) for (_, a), (_, b) in zip(*bands, strict=True))
        self._done = done + prod(shape) if are_equal else done
        return are_equal

    def expect_all_used(self) -> None:
        """Refuses a tensor that the graph has not read, which is a sign of another architecture."""
        if unused := [name for name in self._source.shapes if name not in self._used]:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise UnsupportedError(
                f"the architecture in {self._source.config.name} has no place for tensor "
                f"{unused[0]!r:.80}{more}"
            )

    def _checked_rows(self, name: str, shape: Shape, rows: range | None) -> range:
        Tensor(name, DType.FLOAT32, shape).check_limits()
        if not self.has(name):
            raise ModelError(f"the checkpoint has no tensor {name!r}")
        if (stored := self._source.shapes[name]) != shape:
            raise ModelError(
                f"tensor {name!r} has the shape {format_shape(stored)}, "
                f"but {self._source.config.name} implies {format_shape(shape)}"
            )
        self._used.add(name)
        return rows or range(shape[0])

    def _stays_quantized(self, stored: Tensor, *, is_head: bool) -> bool:
        if self._request is None:
            return stored.dtype is not DType.FLOAT32
        return stored.dtype in {self._request.block_type(is_head=h) for h in (is_head, False)}

    def _bands(self, name: str, rows: range) -> Iterator[tuple[slice, Array]]:
        """Yields float32 bands, each with its place among the rows."""
        step = max(_BAND_WEIGHTS // max(prod(self._source.shapes[name][1:]), 1), 1)
        for offset in range(0, len(rows), step):
            own = rows[offset : offset + step]
            stored = self._source.read(name, own.start, own.stop)
            # A float tensor is its own `decoded`, and that cycle would keep each band in memory.
            band = np.asarray((stored if stored.dtype is DType.FLOAT32 else stored.decoded).value)
            yield slice(offset, offset + step), band
            self._advance(band.size)

    def _advance(self, weights: int) -> None:
        self._done += weights
        self._progress(min(self._done / self._total, 1))

    def _encoded(self, name: str, rows: range, dtype: DType) -> Tensor | None:
        """Returns the rows in blocks, or None if `quantize` too would leave them in float."""
        columns = self._source.shapes[name][1]
        if columns % BLOCK:
            return None
        data = np.empty((len(rows), dtype.bytes_for(columns) or 0), np.uint8)
        peak, obstacle = np.zeros((1, BLOCK), np.float32), ""
        for place, band in self._bands(name, rows):
            peak = np.maximum(peak, np.abs([band.min(), band.max()]).max())
            with located(f"tensor {name!r}"):
                if not np.isfinite(peak).all():
                    raise ModelError("it holds NaN or infinity, which no code stands for")
                obstacle = blocks_obstacle(peak, dtype)
            blocks = band.reshape(-1, BLOCK)
            encoded = data[place].reshape(len(blocks), -1)
            for start in range(0, len(blocks), _CACHED_BLOCKS):
                part = slice(start, start + _CACHED_BLOCKS)
                encoded[part] = encode_blocks(blocks[part], dtype)
        data.flags.writeable = False
        return None if obstacle else Tensor(name, dtype, (len(rows), columns), data=data.ravel())
