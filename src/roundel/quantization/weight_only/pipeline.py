"""From a float model, and samples if there are any, to one with encoded matrices."""

import warnings
from concurrent.futures import Executor

from roundel.errors import OptionError, RoundelError, UnsupportedError, located
from roundel.evaluation.verified_optimization import optimize
from roundel.ir import Model, Node, Tensor
from roundel.progress import Progress, stages_of
from roundel.quantization.floats import to_float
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
from roundel.quantization.weight_only.workload import WeightOnlyResult, Workload


def encode(
    original: Model,
    data: object,
    request: Request,
    executor: Executor | None = None,
    progress: Progress | None = None,
    *,
    workload_type: type[Workload] = Workload,
) -> WeightOnlyResult:
    """Returns the model with its matrices encoded, and warns if that has ruined its accuracy."""
    plain, stages = to_float(original), stages_of(progress)
    optimizing = (
        workload_type.optimizes_by_default if request.optimize is None else request.optimize
    )
    model = with_plain_products(optimize(plain).model if optimizing else plain)
    matrices, left = _encodable(model, request)
    workload = workload_type(plain, data)
    stacks = stacks_of(matrices)
    evidence = _evidence(model, stacks, workload, request, executor, stages(0, 0.6))
    encoding = stages(0.6 if evidence else 0, 0.85 if workload.data else 1)
    encoded = _encoded(stacks, evidence, request, encoding)
    size = sum(each.size_in_bytes for each in encoded.values())
    outcome = WeightOnlyResult(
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
    outcome = workload.measure(outcome, plain, executor, stages(0.85, 1))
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


def _evidence(
    model: Model,
    stacks: list[Stack],
    workload: Workload,
    request: Request,
    executor: Executor | None,
    progress: Progress,
) -> dict[Stack, Evidence]:
    """Without data, q4_0 is good enough as it is, but binary codes have too few scales for that."""
    has_data = workload.data is not None
    wanted = request.is_binary or (has_data and request.to != "q8_0")
    if not (wanted if request.compensate is None else request.compensate):
        return {}
    calibration = workload.calibration_set(model, [matrix for stack in stacks for matrix in stack])
    if calibration is None:
        if request.compensate:
            raise OptionError("compensation needs data", remedy="give some")
        return {}
    try:
        moments = study(
            calibration.model,
            stacks,
            calibration.samples,
            gives_logits=calibration.gives_logits,
            executor=executor,
            progress=progress,
        )
    except RoundelError as error:
        if has_data or isinstance(error, OptionError):
            raise
        warnings.warn(
            f"the weights are rounded plainly, since made-up samples do not run ({error.problem}); "
            "data would give a better result",
            stacklevel=4,
        )
        return {}
    return {
        stack: weigh(
            stack, moments.pop(stack), calibration.token_frequencies, is_invented=not has_data
        )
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
        gptq = evidence[stack].gptq if stack in evidence else None
        if request.is_binary:
            encoded |= zip(stack, as_codes(stack, planned, request.group, gptq), strict=True)
        else:
            dtype = request.block_type(is_head=stack[0].is_head)
            encoded |= zip(stack, as_blocks(stack, dtype, gptq), strict=True)
        done += sum(matrix.size for matrix in stack)
        progress(done / total)
    return encoded
