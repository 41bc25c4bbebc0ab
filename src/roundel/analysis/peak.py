"""Measures this CPU's peak rate of multiply-accumulates with a target's GEMM microkernel."""

import ctypes
import time
from functools import cache

from roundel.compiler.memory.allocation import aligned_bytes
from roundel.ir import DType
from roundel.kernels.gemm.microkernels.selection import float_microkernel, int8_microkernel
from roundel.lang import F32, I8, I32, INDEX, U8, Builder, Pointer
from roundel.lang.print_llvm import print_llvm
from roundel.lang.targets import Target
from roundel.runtime.codegen.jit import Library, compile_object

_STEPS = 200_000
_ATTEMPTS = 15
_BLOCKS = 2


@cache
def peak_macs_per_second(target: Target, dtype: DType) -> float:
    """Returns the best rate of a tile that fills the registers and whose operands stay in L1."""
    is_float = dtype is DType.FLOAT32
    microkernel = float_microkernel(target.isa) if is_float else int8_microkernel(target.isa)
    pixels = max(n for n in range(1, target.isa.registers) if microkernel.fits(n, _BLOCKS))
    blocks = microkernel.blocks(_BLOCKS * target.isa.lanes)
    accumulator_type = F32 if is_float else I32

    f = Builder("peak", exported=True)
    f.function.tuning = target.isa.tuning
    memory = Pointer(f.parameter("memory", U8.pointer))
    inputs = memory.to(F32 if is_float else microkernel.input_type or I8)
    weights = inputs if inputs.element.bits > 8 else memory.to(I8)
    totals = memory.to(accumulator_type)
    zero = f.constant(accumulator_type.of(target.isa.lanes), 0)
    accumulators = microkernel.init_accumulators([zero] * _BLOCKS, pixels)
    inputs_per_step = microkernel.span * microkernel.depth
    with f.loop(0, f.parameter("steps", INDEX)) as step:
        moving = (f.index(step) & 7) * 64
        rows = [inputs + moving + 4 * pixel for pixel in range(pixels)]
        places = [weights + moving + 64 * n for n in range(microkernel.span)]
        microkernel.emit_steps(
            accumulators, rows, places, blocks, available=inputs_per_step, padded=True
        )
    for number, total in enumerate(total for row in accumulators for total in row):
        (totals + number * target.isa.lanes).store(total.value)
    f.return_(0)

    library = Library([compile_object(print_llvm([f.function]), target.isa)], ["peak"])
    function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_ssize_t)(
        library.address("peak")
    )
    zeros = aligned_bytes(8192)
    zeros[:] = 0

    def seconds() -> float:
        start = time.perf_counter()
        function(zeros.ctypes.data, _STEPS)
        return time.perf_counter() - start

    macs = _STEPS * pixels * _BLOCKS * target.isa.lanes * inputs_per_step
    return macs / min(seconds() for _ in range(_ATTEMPTS))
