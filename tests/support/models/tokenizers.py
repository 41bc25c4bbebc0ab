"""Tiny BPE tokenizers, as the `tokenizer.json` files of checkpoints have them."""

from tests.support.models.llama import byte_tokenizer


def added_token(content, *, special=True, **flags):
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"content": content, "special": special, **plain, **flags}


def sentencepiece_tokenizer():
    """As Llama 2's: a normalizer adds the first space, and unknown characters become bytes."""
    special, merges = ["<unk>", "<s>", "</s>"], [["▁", "a"], ["▁", "b"], ["▁a", "b"]]
    pieces = [*special, *(f"<0x{n:02X}>" for n in range(256)), *"▁ab", *map("".join, merges)]
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    template = byte_tokenizer()["post_processor"]
    template["special_tokens"]["<s>"]["ids"] = [1]
    return {
        "version": "1.0",
        "added_tokens": [{"id": n, **added_token(piece)} for n, piece in enumerate(special)],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces],
        },
        "post_processor": template,
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {
            "type": "BPE",
            "vocab": {piece: n for n, piece in enumerate(pieces)},
            "merges": merges,
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
        },
    }


def byte_level_tokenizer():
    """As GPT-2's, with no start token. Token n is the byte n."""
    definition = byte_tokenizer() | {"post_processor": None}
    merges = [["Ġ", "a"], ["1", "2"], ["Ġ", "Ġ"], ["!", "a"]]
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {"".join(pair): 256 + n for n, pair in enumerate(merges)}
    definition["model"]["merges"] = merges
    definition["added_tokens"] = [
        {"id": len(vocabulary) + n, **added_token(piece)}
        for n, piece in enumerate(["<|endoftext|>", "<s>", "</s>"])
    ]
    return definition
