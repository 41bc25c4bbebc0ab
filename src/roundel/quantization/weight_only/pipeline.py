"""From a float model, and samples if there are any, to one with encoded matrices."""

import warnings
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

from roundel.data import Data, open_data
from roundel.errors import OptionError, RoundelError, UnsupportedError, located
from roundel.evaluation.probe import ActivationProbe
from roundel.evaluation.verified_optimization import optimize
from roundel.ir import Model, Node, Tensor
from roundel.llm.metadata import is_language_model
from roundel.llm.predictor import Predictor
from roundel.llm.scoring import TextComparison, compare_text
from roundel.progress import Progress, stages_of
from roundel.quantization.floats import to_float
from roundel.quantization.result import MOST_JUDGED_SAMPLES, QuantizationResult, judge
from roundel.quantization.weight_only import language
from roundel.quantization.weight_only.bit_allocation import plan_bits
from roundel.quantization.weight_only.emit import Code, with_encoded
from roundel.quantization.weight_only.encoding import as_blocks, as_codes
from roundel.quantization.weight_only.fisher import study
from roundel.quantization.weight_only.ggml import blocks_obstacle
from roundel.quantization.weight_only.matrices import (
    Matrix,
    Stack,
    find_matrices,
    stacks_of,
    with_plain_products,
)
from roundel.quantization.weight_only.request import BLOCK_TYPES, Request
from roundel.quantization.weight_only.sensitivity import Evidence, weigh
from roundel.quantization.weight_only.synthetic_data import invented_samples

_MOST_STUDIED_SAMPLES = 512
#: Times the original's.
_RUINOUS_PERPLEXITY = 3


@dataclass(frozen=True)
class Encoded(QuantizationResult):
    to: str = ""
    #: Over the encoded matrices, with their scales and clusters.
    bits_per_weight: float = 0
    #: With the original, on the start of a language model's text.
    text: TextComparison | None = None

    @property
    def damage(self) -> str:
        """In words, if it is ruinous."""
        if self.text:
            before, after = self.text.perplexity
            is_ruined = not after <= _RUINOUS_PERPLEXITY * before
            return f"its perplexity goes from {before:.1f} to {after:.1f}" * is_ruined
        return super().damage

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "to": self.to,
            "bits_per_weight": self.bits_per_weight,
            "text": self.text and self.text.to_json(),
        }


def encode(
    original: Model,
    data: object,
    request: Request,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Encoded:
    """Warns if the result is ruined."""
    plain, stages = to_float(original), stages_of(progress)
    is_language = is_language_model(plain.metadata)
    # A converted language model already has the form that the compiler fuses.
    optimizing = not is_language if request.optimize is None else request.optimize
    model = with_plain_products(optimize(plain).model if optimizing else plain)
    matrices, left = _encodable(model, request)
    given = _opened(data, plain)
    stacks = stacks_of(matrices)
    evidence = _evidence(model, stacks, given, request, executor, stages(0, 0.6))
    encoding = stages(0.6 if evidence else 0, 0.85 if given else 1)
    encoded = _encoded(stacks, evidence, request, encoding)
    size = sum(each.size_in_bytes for each in encoded.values())
    outcome = Encoded(
        with_encoded(model, encoded),
        left_float=left,
        layers={
            node: each.dtype
            for matrix, each in encoded.items()
            if isinstance(each, Tensor) and each.dtype is not BLOCK_TYPES[request.to]
            for node in matrix.nodes
        },
        to=request.to,
        bits_per_weight=8 * size / sum(matrix.size for matrix in matrices),
    )
    if given:
        outcome = _judged(outcome, plain, given, executor, stages(0.85, 1))
    if outcome.damage:
        warnings.warn(
            f"{request.to} has ruined the model: {outcome.damage}; try more bits", stacklevel=3
        )
    return outcome


def _encodable(model: Model, request: Request) -> tuple[list[Matrix], dict[Node, str]]:
    """Also gives the layers that stay float, each with the reason."""
    found, left = find_matrices(model)
    matrices = []
    for matrix in found:
        with located(matrix.nodes[0]):
            matrix.check_finite()
            reason = ""
            if not request.is_binary:
                reason = blocks_obstacle(matrix.weights, request.block_type(is_head=matrix.is_head))
        if reason:
            left |= dict.fromkeys(matrix.nodes, reason)
        else:
            matrices.append(matrix)
    if not matrices:
        reasons = (f"{node} is left, since {reason}" for node, reason in left.items())
        raise UnsupportedError(
            f"there is nothing for {request.to} to encode: "
            + next(reasons, "no FULLY_CONNECTED, BATCH_MATMUL or GATHER has a float matrix"),
            remedy="try w4 or w8",
        )
    return matrices, left


def _opened(data: object, model: Model) -> Data | None:
    """So that it can be read twice, even if it is an iterator."""
    given = data if isinstance(data, Data) else Data(data)
    if given.source is None:
        return None
    if is_language_model(model.metadata) and language.text_files(given):
        return given
    return Data(open_data(given, ActivationProbe(model).inputs), limit=given.limit)


def _evidence(
    model: Model,
    stacks: list[Stack],
    data: Data | None,
    request: Request,
    executor: Executor | None,
    progress: Progress,
) -> dict[Stack, Evidence]:
    """Without data, q4_0 is good enough as it is, but binary codes have too few scales for that."""
    wanted = request.is_binary or (data is not None and request.to != "q8_0")
    if not (wanted if request.compensate is None else request.compensate):
        return {}
    matrices = [matrix for stack in stacks for matrix in stack]
    frequencies = None
    if is_language := is_language_model(model.metadata):
        reader = language.Reader(model)
        model, frequencies = reader.model, reader.frequencies
        samples = reader.samples(data) if data else reader.invented_samples()
    elif data:
        samples = open_data(data, ActivationProbe(model).inputs).spread(_MOST_STUDIED_SAMPLES)
    elif invented := invented_samples(model.main, matrices):
        samples = invented
    elif request.compensate:
        raise OptionError("compensation needs data", remedy="give some")
    else:
        return {}
    try:
        moments = study(
            model, stacks, samples, gives_logits=is_language, executor=executor, progress=progress
        )
    except RoundelError as error:
        if data or isinstance(error, OptionError):
            raise
        warnings.warn(
            f"the weights are rounded plainly, since made-up samples do not run ({error.problem}); "
            "data would give a better result",
            stacklevel=4,
        )
        return {}
    return {
        stack: weigh(stack, moments.pop(stack), frequencies, is_invented=data is None)
        for stack in list(moments)
    }


def _encoded(
    stacks: list[Stack], evidence: dict[Stack, Evidence], request: Request, progress: Progress
) -> dict[Matrix, Tensor | Code]:
    matrices = [matrix for stack in stacks for matrix in stack]
    stakes = {
        matrix: own
        for stack, known in evidence.items()
        for matrix, own in zip(stack, known.stakes or (), strict=False)
    }
    planned = plan_bits(matrices, stakes, request) if request.is_binary else {}
    encoded: dict[Matrix, Tensor | Code] = {}
    done, total = 0, sum(matrix.size for matrix in matrices)
    for stack in stacks:
        curvature = evidence[stack].curvature if stack in evidence else None
        if request.is_binary:
            encoded |= zip(stack, as_codes(stack, planned, request.group, curvature), strict=True)
        else:
            dtype = request.block_type(is_head=stack[0].is_head)
            encoded |= zip(stack, as_blocks(stack, dtype, curvature), strict=True)
        done += sum(matrix.size for matrix in stack)
        progress(done / total)
    return encoded


def _judged(
    outcome: Encoded, plain: Model, data: Data, executor: Executor | None, progress: Progress
) -> Encoded:
    if paths := language.text_files(data):
        first, second = Predictor(plain), Predictor(outcome.model)
        window = min(language.WINDOW, first.language.context)
        text = compare_text(
            first, second, paths[0], window=window, limit=language.JUDGED_WINDOWS, progress=progress
        )
        return replace(outcome, text=text)
    judged = open_data(data, ActivationProbe(plain).inputs).spread(MOST_JUDGED_SAMPLES)
    return replace(outcome, comparison=judge(plain, outcome.model, judged, executor, progress))
