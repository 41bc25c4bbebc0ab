"""Names the release of Roundel and the model that an export came from."""

from hashlib import sha256

from roundel.firmware.plan import ExportPlan
from roundel.firmware.text import MARK, comment
from roundel.formats.source import ModelFile
from roundel.ir import Model
from roundel.ir.fingerprint import fingerprint


def model_hash(source: Model | ModelFile) -> str:
    """Returns the file's SHA-256, which users can check, or else a hash of all that defines it."""
    if not isinstance(source, ModelFile):
        graphs = "".join(map(fingerprint, source.graphs))
        return f"graph:{sha256(graphs.encode()).hexdigest()}"
    if source.size == len(source.content):
        return f"sha256:{sha256(source.content).hexdigest()}"
    return f"files:{source.digest}"


def origin(plan: ExportPlan) -> str:
    return f"From Roundel {plan.provenance.release} and the model {plan.provenance.model_hash}."


def banner(plan: ExportPlan, *notes: str) -> str:
    """Returns the comment that opens a model's source or header."""
    return comment(
        f"The model {plan.name}, for {plan.target.isa.name}. {MARK}", origin(plan), *notes
    )


def print_provenance(plan: ExportPlan) -> str:
    return (
        f'#define {plan.macro}_ROUNDEL_VERSION "{plan.provenance.release}"\n'
        f'#define {plan.macro}_MODEL_HASH "{plan.provenance.model_hash}"'
    )
