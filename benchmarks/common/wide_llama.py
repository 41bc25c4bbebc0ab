"""Writes a random Llama checkpoint whose widths are multiples of 256, as K-quants need."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

VOCABULARY = 4096
_HIDDEN, _MLP, _KEYS, _LAYERS = 1024, 3072, 512, 4


def write_wide_checkpoint(folder: Path, original: Path) -> None:
    """Takes the other settings and the first tokens from the `original` checkpoint."""
    config = json.loads((original / "config.json").read_bytes())
    config |= {"hidden_size": _HIDDEN, "intermediate_size": _MLP, "num_hidden_layers": _LAYERS}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config))

    tokenizer = json.loads((original / "tokenizer.json").read_bytes())
    model = tokenizer["model"]
    model["vocab"] = {piece: n for piece, n in model["vocab"].items() if n < VOCABULARY}
    merges = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
    model["merges"] = [[a, b] for a, b in merges if {a, b, a + b} <= model["vocab"].keys()]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    in_layer: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (_HIDDEN,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (_HIDDEN, _HIDDEN)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (_KEYS, _HIDDEN)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (_MLP, _HIDDEN)),
        "mlp.down_proj": (_HIDDEN, _MLP),
    }
    shapes = {f"layers.{n}.{name}": s for n in range(_LAYERS) for name, s in in_layer.items()}
    shapes |= {"embed_tokens": (VOCABULARY, _HIDDEN), "norm": (_HIDDEN,)}
    rng = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": rng.standard_normal(shape, np.float32) / 32 + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
