"""Turns a float model, and samples if there are any, into one with encoded matrices.

1. `matrices` finds them, and stacks those that share an input, and so a Hessian.

2. `fisher` runs the samples forwards and backwards to estimate the Fisher information, which
`sensitivity` turns into a row importance and a column Hessian for each stack.

3. The row importance allocates bit planes (`bit_allocation`), and the Hessian drives GPTQ rounding
(`encoding`).

4. `emit` writes the encoded matrices into the model.
"""

import warnings
from concurrent.futures import Executor

from roundel.errors import OptionError, RoundelError, UnsupportedError, located
from roundel.evaluation.verified_optimization import optimize
from roundel.ir import Model, Node, Tensor
from roundel.progress import Progress, stages_of
from roundel.quantization.floats import to_float
from roundel.quantization.weight_only.bit_allocation import plan_bits
from roundel.quantization.weight_only.emit import BcqMatrix, with_encoded
from roundel.quantization.weight_only.encoding import as_blocks, as_codes
from roundel.quantization.weight_only.fisher import estimate_fisher
from roundel.quantization.weight_only.ggml import blocks_obstacle
from roundel.quantization.weight_only.matrices import (
    Matrix,
    MatrixStack,
    canonicalize_products,
    find_matrices,
    stacks_of,
)
from roundel.quantization.weight_only.request import BLOCK_TYPES, WeightOnlyRequest
from roundel.quantization.weight_only.sensitivity import Sensitivity, estimate_sensitivity
from roundel.quantization.weight_only.workload import WeightOnlyResult, Workload


def encode(
    original: Model,
    data: object,
    request: WeightOnlyRequest,
    executor: Executor | None = None,
    progress: Progress | None = None,
    *,
    workload_type: type[Workload] = Workload,
) -> WeightOnlyResult:
    """Returns the model with its matrices encoded, and warns if that has ruined its accuracy."""
    float_model, stages = to_float(original), stages_of(progress)
    optimizing = (
        workload_type.optimizes_by_default if request.optimize is None else request.optimize
    )
    model = canonicalize_products(optimize(float_model).model if optimizing else float_model)
    matrices, left_float = _encodable(model, request)
    workload = workload_type(float_model, data)
    stacks = stacks_of(matrices)
    sensitivities = _sensitivities(model, stacks, workload, request, executor, stages(0, 0.6))
    encoding_progress = stages(0.6 if sensitivities else 0, 0.85 if workload.data else 1)
    encoded = _encode_stacks(stacks, sensitivities, request, encoding_progress)
    size = sum(code.size_in_bytes for code in encoded.values())
    result = WeightOnlyResult(
        with_encoded(model, encoded),
        left_float=left_float,
        layers={
            node: code.dtype
            for matrix, code in encoded.items()
            if isinstance(code, Tensor) and code.dtype is not BLOCK_TYPES[request.to]
            for node in matrix.nodes
        },
        to=request.to,
        bits_per_weight=8 * size / sum(matrix.size for matrix in matrices),
    )
    result = workload.measure(result, float_model, executor, stages(0.85, 1))
    if result.accuracy_warning:
        warnings.warn(
            f"{request.to} has ruined the model: {result.accuracy_warning}; try more bits",
            stacklevel=3,
        )
    return result


def _encodable(model: Model, request: WeightOnlyRequest) -> tuple[list[Matrix], dict[Node, str]]:
    """Returns the matrices to encode, and the layers that stay float, each with the reason."""
    found, left_float = find_matrices(model)
    matrices = []
    for matrix in found:
        with located(matrix.nodes[0]):
            matrix.check_finite()
            reason = ""
            if not request.is_binary:
                reason = blocks_obstacle(matrix.weights, request.block_type(is_head=matrix.is_head))
        if reason:
            left_float |= dict.fromkeys(matrix.nodes, reason)
        else:
            matrices.append(matrix)
    if not matrices:
        reasons = (f"{node} is left, since {reason}" for node, reason in left_float.items())
        raise UnsupportedError(
            f"there is nothing for {request.to} to encode: "
            + next(reasons, "no FULLY_CONNECTED, BATCH_MATMUL or GATHER has a float matrix"),
            remedy="try w4 or w8",
        )
    return matrices, left_float


def _sensitivities(
    model: Model,
    stacks: list[MatrixStack],
    workload: Workload,
    request: WeightOnlyRequest,
    executor: Executor | None,
    progress: Progress,
) -> dict[MatrixStack, Sensitivity]:
    """Returns each stack's sensitivity, or nothing if the weights are to be rounded to nearest.

    Without data, that is good enough for q4_0. Binary codes have too few scales, so they are then
    calibrated on synthetic samples.
    """
    has_data = workload.data is not None
    by_default = request.is_binary or (has_data and request.to != "q8_0")
    if not (by_default if request.compensate is None else request.compensate):
        return {}
    calibration = workload.calibration_set(model, [matrix for stack in stacks for matrix in stack])
    if calibration is None:
        if request.compensate:
            raise OptionError("compensation needs data", remedy="give some")
        return {}
    try:
        moments = estimate_fisher(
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
            f"the weights are rounded plainly, as synthetic samples do not run ({error.problem}); "
            "data would give a better result",
            stacklevel=4,
        )
        return {}
    return {
        stack: estimate_sensitivity(
            stack, moments.pop(stack), calibration.token_frequencies, is_synthetic=not has_data
        )
        for stack in list(moments)
    }


def _encode_stacks(
    stacks: list[MatrixStack],
    sensitivities: dict[MatrixStack, Sensitivity],
    request: WeightOnlyRequest,
    progress: Progress,
) -> dict[Matrix, Tensor | BcqMatrix]:
    matrices = [matrix for stack in stacks for matrix in stack]
    row_importance = {
        matrix: importance
        for stack, sensitivity in sensitivities.items()
        for matrix, importance in zip(stack, sensitivity.row_importance or (), strict=False)
    }
    planned = plan_bits(matrices, row_importance, request) if request.is_binary else {}
    encoded: dict[Matrix, Tensor | BcqMatrix] = {}
    done, total = 0, sum(matrix.size for matrix in matrices)
    for stack in stacks:
        gptq = sensitivities[stack].gptq if stack in sensitivities else None
        if request.is_binary:
            encoded |= zip(stack, as_codes(stack, planned, request.group, gptq), strict=True)
        else:
            dtype = request.block_type(is_head=stack[0].is_head)
            encoded |= zip(stack, as_blocks(stack, dtype, gptq), strict=True)
        done += sum(matrix.size for matrix in stack)
        progress(done / total)
    return encoded
