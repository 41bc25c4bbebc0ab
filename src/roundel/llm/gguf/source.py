"""Presents a GGUF model as a `Source`: its tensors get their family's names and conventions."""

import re
from collections.abc import Mapping

import numpy as np

from roundel.errors import UnsupportedError
from roundel.extras import require
from roundel.ir import Array, DType, Tensor
from roundel.ir.ggml_blocks import GGML_FORMATS
from roundel.llm.gguf.config import ROPE_FACTORS, read_config
from roundel.llm.gguf.location import find_parts
from roundel.llm.gguf.tokenizer import read_language
from roundel.llm.metadata import LanguageMetadata
from roundel.llm.models.family import HEAD, TensorNames
from roundel.llm.models.table import family_of

_FLOAT_TYPES = {"F32": DType.FLOAT32, "F16": DType.FLOAT16, "BF16": DType.BFLOAT16}
_BLOCK_TYPES = {
    dtype.name.removeprefix("GGML_"): dtype
    for dtype in GGML_FORMATS
    if dtype is not DType.GGML_Q8_1
}
#: The field of `TensorNames` for each of llama.cpp's modules, outside the layers and within one.
_OUTER_ROLES = {
    "token_embd": "embedding",
    "position_embd": "positions",
    "output_norm": "final_norm",
    # This is LFM2's name for it.
    "token_embd_norm": "final_norm",
}
_LAYER_ROLES = {
    "attn_norm": "input_norm",
    "attn_qkv": "query",
    "attn_q": "query",
    "attn_k": "key",
    "attn_v": "value",
    "attn_q_norm": "query_norm",
    "attn_k_norm": "key_norm",
    "attn_output": "attention_output",
    "post_attention_norm": "attention_output_norm",
    "shortconv.in_proj": "convolution_input",
    "shortconv.conv": "convolution",
    "shortconv.out_proj": "convolution_output",
    "ffn_norm": "mlp_norm",
    "ffn_gate": "gate",
    "ffn_up": "up",
    "ffn_down": "down",
    "post_ffw_norm": "mlp_output_norm",
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.*)\.(weight|bias)")
#: In these, RoPE pairs neighbours, so llama.cpp's converter reorders the queries' and keys' rows.
_INTERLEAVED = ("llama", "smollm3")
_ROTATED = re.compile(r"blk\.\d+\.attn_[qk]\.(weight|bias)")


class GgufSource:
    """A `Source` for a GGUF file, for any part of a split one, or for its name on the hub."""

    def __init__(self, location: str) -> None:
        require("a GGUF file", "gguf")
        from roundel.llm.gguf.container import read_container

        self._metadata, self._stored = read_container(find_parts(location))
        for tensor in self._stored.values():
            if tensor.type not in _FLOAT_TYPES | _BLOCK_TYPES:
                raise UnsupportedError(
                    f"tensor {tensor.name!r:.60} is {tensor.type}, which is not supported",
                    remedy=f"choose a file with only {', '.join(_FLOAT_TYPES | _BLOCK_TYPES)}",
                )
        shapes = {name: tensor.shape for name, tensor in self._stored.items()}
        self.config = read_config(self._metadata, shapes, self._vector)
        names = family_of(self.config)[0].names
        #: The file's name for each of the family's.
        self._own_names: dict[str, str] = {}
        for name in (name for name in shapes if name not in ROPE_FACTORS):
            if (other := self._own_names.setdefault(_family_name(name, names), name)) != name:
                raise UnsupportedError(
                    f"the tensors {other!r:.60} and {name!r:.60} are for the same place"
                )
        self.shapes: Mapping[str, tuple[int, ...]] = {
            usual: self._shape(name) for usual, name in self._own_names.items()
        }

    def language(self, context: int) -> LanguageMetadata:
        return read_language(self._metadata, context)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        own = self._own_names[name]
        if self.config.text("model_type") in _INTERLEAVED and _ROTATED.fullmatch(own):
            size = self.config.count("head_dim")
            head, place = np.divmod(np.arange(start, stop), size)
            half, pair = np.divmod(place, size // 2)
            order = head * size + 2 * pair + half
            first = int(order.min())
            rows = self._stored[own].rows(first, int(order.max()) + 1)[order - first]
        else:
            rows = self._stored[own].rows(start, stop)
        return self._constant(own, rows, (stop - start, *self.shapes[name][1:]))

    def _shape(self, name: str) -> tuple[int, ...]:
        first, *rest = self._stored[name].shape
        if rest and name.endswith("shortconv.conv.weight"):
            return first, 1, *rest
        return first, *rest

    def _vector(self, name: str) -> list[float]:
        stored = self._stored[name]
        values = self._constant(name, stored.rows(0, stored.shape[0]), stored.shape).decoded.value
        return list(np.ravel(np.asarray(values)).tolist())

    def _constant(self, name: str, rows: Array, shape: tuple[int, ...]) -> Tensor:
        """A quantized matrix stays as it is, and floats are widened."""
        kind = self._stored[name].type
        if kind in _BLOCK_TYPES and len(shape) != 2:
            raise UnsupportedError(f"tensor {name!r:.60} is {kind}, which only a matrix may be")
        rows.flags.writeable = False
        stored = Tensor(name, (_FLOAT_TYPES | _BLOCK_TYPES)[kind], shape, data=rows.reshape(-1))
        if kind in _BLOCK_TYPES:
            return stored
        return Tensor.constant(name, np.asarray(stored.decoded.value, np.float32))


def _family_name(name: str, names: TensorNames) -> str:
    """A tensor with no role keeps its name, under which the conversion refuses it."""
    if name == "output.weight":
        return HEAD
    if not (found := _NAME.fullmatch(name)):
        return name
    layer, module, kind = found.groups()
    role = (_LAYER_ROLES if layer else _OUTER_ROLES).get(module)
    if not (role and (own := getattr(names, role))):
        return name
    within = f"{names.layers}.{layer}." if layer else ""
    return f"{names.prefix}{within}{own}.{kind}"
