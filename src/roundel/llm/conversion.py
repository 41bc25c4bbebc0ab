"""Converts a Hugging Face checkpoint to a Circle model, with its tokenizer attached."""

from roundel.errors import located
from roundel.ir import Model
from roundel.llm.architecture import read_architecture
from roundel.llm.checkpoint import Checkpoint
from roundel.llm.graph import build_graph
from roundel.llm.tokenizer_files import read_language


def convert_checkpoint(source: str, context: int | None = None) -> Model:
    """`source` is a folder, or a name on the Hugging Face hub."""
    with located(source):
        checkpoint = Checkpoint(source)
        config = checkpoint.settings("config.json")
        architecture = read_architecture(config, context)
        language = read_language(checkpoint, config, architecture.context)
        graph = build_graph(architecture, checkpoint)
    description = f"A {config.text('model_type')} language model"
    return Model((graph,), description, metadata=language.entries)
