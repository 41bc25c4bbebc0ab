"""Runs the peers for language.py, in an interpreter that has them and need not have Roundel.

It reads requests as lines of JSON, `[function, arguments]`, and answers each with a line.
"""

import ctypes
import json
import os
import sys
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

_CONTEXT = 512
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def describe() -> str:
    import llama_cpp

    llama_cpp.llama_backend_init()
    features = llama_cpp.llama_print_system_info().decode().strip(" |")
    packages = (f"{name} {version(name)}" for name in ("transformers", "llama-cpp-python"))
    return f"{', '.join(packages)} ({features})"


def gensim_data() -> str:
    spec = find_spec("gensim")
    if spec is None or spec.origin is None:
        sys.exit("The texts come from gensim: pip install --no-deps gensim")
    return str(Path(spec.origin).parent / "test" / "test_data")


def transformers_reply(checkpoint: str, prompt: str, count: int, logits_path: str) -> list[Any]:
    """Returns the prompt's tokens and the greedy reply's, and saves the logits of both."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(
        [{"role": "user", "content": prompt}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    with torch.no_grad():
        whole = model.generate(**inputs, max_new_tokens=count, do_sample=False)
        np.save(logits_path, model(whole).logits[0].numpy())
    prompt_tokens = inputs["input_ids"][0].tolist()
    return [prompt_tokens, whole[0, len(prompt_tokens) :].tolist()]


def write_gguf(checkpoint: str, path: str) -> None:
    """Writes a float32 GGUF file, for a Llama with tied embeddings and SmolLM's tokenizer."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads(Path(checkpoint, "config.json").read_bytes())
    stored = load_file(Path(checkpoint, "model.safetensors"))
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_size)
    _add_tokenizer(writer, json.loads(Path(checkpoint, "tokenizer.json").read_bytes()))
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])

    def weight(name: str) -> Any:
        return stored[f"model.{name}.weight"].float().numpy()

    writer.add_tensor("token_embd.weight", weight("embed_tokens"))
    writer.add_tensor("output_norm.weight", weight("norm"))
    for layer in range(config["num_hidden_layers"]):
        for name, short in _LAYER_NAMES.items():
            values = weight(f"layers.{layer}.{name}")
            if short in ("attn_q", "attn_k"):
                # llama.cpp rotates neighbours, not values half a head apart.
                halves = values.reshape(-1, 2, head_size // 2, values.shape[1])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            writer.add_tensor(f"blk.{layer}.{short}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any, tokenizer: dict[str, Any]) -> None:
    from gguf import TokenType

    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [TokenType.CONTROL if n in special else TokenType.NORMAL for n in range(len(vocabulary))]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])


def quantize_gguf(source: str, path: str, kind: str, is_pure: bool = False) -> None:
    """Unless `is_pure`, llama.cpp mixes in other types for the matrices that matter most."""
    import llama_cpp

    llama_cpp.llama_backend_init()
    options = llama_cpp.llama_model_quantize_default_params()
    options.pure = is_pure
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    if llama_cpp.llama_model_quantize(source.encode(), path.encode(), ctypes.byref(options)):
        sys.exit(f"llama.cpp cannot quantize {source}")


class _Llama:
    """llama.cpp through its C interface."""

    def __init__(self, path: str, flash: bool, threads: int = 1, context: int = _CONTEXT) -> None:
        import llama_cpp

        self.api = api = llama_cpp
        api.llama_backend_init()
        model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = context
        options.n_ubatch = _CONTEXT
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        self.context = api.llama_init_from_model(model, options)
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def clear(self) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)

    def decode(self, batch: Any) -> Any:
        if self.api.llama_decode(self.context, batch):
            sys.exit("llama_decode failed")
        return self.api.llama_get_logits(self.context)

    def seconds(self, runs: list[list[int]]) -> float:
        """Returns the time to decode the runs. Each computes logits for its last token only."""
        arrays = [(self.api.llama_token * len(run))(*run) for run in runs]
        batches = [self.api.llama_batch_get_one(array, len(array)) for array in arrays]
        began = perf_counter()
        for batch in batches:
            self.decode(batch)
        return perf_counter() - began

    def negative_log_likelihood(self, tokens: list[int], targets: list[int]) -> float:
        batch = self.api.llama_batch_init(len(tokens), 0, 1)
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row], batch.logits[row] = token, row, True
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        self.clear()
        logits = np.ctypeslib.as_array(self.decode(batch), (len(tokens), self.vocabulary))
        self.api.llama_batch_free(batch)
        shifted = (logits - logits.max(axis=1, keepdims=True))[-len(targets) :]
        losses = np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(targets)), targets]
        return float(losses.sum(dtype=np.float64))


_opened = cache(_Llama)


def llama_rates(path: str, flash: bool, prompt: list[int], reply: list[int]) -> list[float]:
    llama = _opened(path, flash)
    llama.clear()
    return [len(prompt) / llama.seconds([prompt]), len(reply) / llama.seconds([[t] for t in reply])]


def llama_seconds(path: str, flash: bool, threads: int, runs: list[list[int]]) -> list[float]:
    """Returns the time of each run of one text, after a warm-up."""
    llama = _Llama(path, flash, threads, sum(map(len, runs)))
    llama.seconds(runs[:2])
    llama.clear()
    seconds = [llama.seconds([run]) for run in runs]
    llama.api.llama_free(llama.context)
    return seconds


def llama_perplexity(path: str, windows: list[list[list[int]]]) -> float:
    llama = _opened(path, True)
    total = sum(llama.negative_log_likelihood(tokens, targets) for tokens, targets in windows)
    return float(np.exp(total / sum(len(targets) for _, targets in windows)))


def main() -> None:
    # The libraries print as they please, so the answers get standard output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        function, arguments = json.loads(line)
        print(json.dumps(globals()[function](*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
