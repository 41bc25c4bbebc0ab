"""Keeps C compilers from contracting or reassociating floating-point arithmetic.

GCC and Clang both contract a product and a sum into a fused multiply-add by default, and a pragma
stops that, with two exceptions: Clang's -ffp-contract=fast overrides it, and GCC 12's vectorizer
still makes x86's VFMADDSUB. So a product that may reach a sum also passes an optimization barrier.
A build whose flags allow other changes to the results is refused.
"""

from roundel.lang.c.flow import Flow
from roundel.lang.syntax import COMPARISONS, Operation
from roundel.lang.types import Type

#: Helium's float instructions are an option of the core.
HAS_HELIUM_FLOATS = "defined(__ARM_FEATURE_MVE) && __ARM_FEATURE_MVE & 2"

NO_CONTRACTION = """\
/* A product is rounded before it is added to, whatever the compiler's default is. */
#if defined(__FAST_MATH__)
#error "-ffast-math and -Ofast change the results: build this file without them"
#elif defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off")
#else
#pragma STDC FP_CONTRACT OFF
#endif
"""

_UNSAFE = (
    '"-funsafe-math-optimizations, -ffinite-math-only and their parts change the results: '
    'add -fno-fast-math for this file"'
)
#: It must come before `NO_CONTRACTION`, since Clang's precise mode turns contraction back on.
NO_UNSAFE_MATH = f"""\
/* Floats follow IEEE 754, so the parts of -ffast-math are refused as the whole is. */
#if defined(__FAST_MATH__)
/* It is refused below. */
#elif defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || \\
    defined(__NO_SIGNED_ZEROS__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error {_UNSAFE}
#elif defined(__FLT_EVAL_METHOD__) && __FLT_EVAL_METHOD__ == 2
#error "the x87's excess precision changes the results: add -msse2 -mfpmath=sse"
#elif defined(__clang__) && __clang_major__ >= 14
/* Clang has no macro for most parts. It folds these tests only under one, and then reports the
   call. Otherwise the function is empty. */
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#pragma clang diagnostic ignored "-Wnan-infinity-disabled"
#pragma clang diagnostic ignored "-Wignored-pragmas"
#pragma clang diagnostic ignored "-Wfloat-equal"
#ifdef __OPTIMIZE__
#define BITS_OF(x) ((union {{ float real; unsigned bits; }}){{x}}).bits
#define FOLDS_TO(a, b) __builtin_constant_p(BITS_OF(a) == BITS_OF(b))
__attribute__((error({_UNSAFE})))
void roundel_unsafe_math(void);
__attribute__((used)) static void refuse_unsafe_math(float x) {{
  if (FOLDS_TO(x + 0.0f, x) || FOLDS_TO(x / 3.0f, x * (1.0f / 3.0f)) ||
      FOLDS_TO(x * 3.0f * 5.0f, x * 15.0f) || __builtin_constant_p(x != x) ||
      __builtin_constant_p(__builtin_isinf(x))) {{
    roundel_unsafe_math();
  }}
}}
#else
/* Nothing is folded at -O0. There Clang warns of -fno-honor-nans and -fno-honor-infinities, which
   change the results, and the pragmas below turn the other parts off. */
#pragma clang diagnostic error "-Wnan-infinity-disabled"
__attribute__((unused)) static int refuse_unsafe_math(float x) {{
  return __builtin_isnan(x) || __builtin_isinf(x);
}}
#endif
#pragma float_control(precise, on)
#pragma clang fp reassociate(off)
#pragma clang diagnostic pop
#elif defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 12
/* It has no macro for these parts, so they are turned off instead. */
#pragma GCC optimize("no-unsafe-math-optimizations", "no-associative-math")
#pragma GCC optimize("no-reciprocal-math", "signed-zeros")
#endif
"""

#: A product that only these read cannot be contracted with a sum. `muladd` may round either way.
_NOT_SUMMING = {"multiply", "divide", "muladd", "math", "convert", *COMPARISONS}


def contractible_products(flow: Flow) -> set[str]:
    """Returns the names of the float products that may reach a sum, if only through memory."""

    def float_results(*operations: str) -> list[str]:
        results = (operation.result for operation in flow.operations(*operations))
        return [value.name for value in results if value is not None and value.type.is_float]

    if not float_results("add", "subtract"):
        return set()
    return {
        name
        for name in float_results("multiply")
        if not all(isinstance(r, Operation) and r.name in _NOT_SUMMING for r in flow.readers[name])
    }


def rounding_barrier(function: str, c_type: str, type: Type) -> str:
    """Returns a function that hides a value's origin from the compiler, on CPUs that can fuse."""
    is_scalar, size = type.lanes == 1, type.bytes
    # A value that no register holds goes through memory.
    constraints = {
        "defined(__FMA__) || defined(__FMA4__)": "v" if is_scalar or size in (16, 32) else "m",
        "defined(__aarch64__)": "w" if is_scalar or size in (8, 16) else "m",
    }
    if is_scalar:
        constraints[f"defined(__ARM_FP) && __ARM_FP & {size}"] = "t" if size == 4 else "w"
        constraints[f"defined(__riscv_flen) && __riscv_flen >= {type.bits}"] = "f"
    else:
        if size == 64:
            constraints = {"defined(__AVX512F__)": "v", **constraints}
        constraints[HAS_HELIUM_FLOATS] = "w" if size == 16 else "m"
    barriers = "".join(
        f'#elif {condition}\n  __asm__("" : "+{constraint}"(x));\n'
        for condition, constraint in constraints.items()
    )
    # GCC vectorizes only scalar code.
    is_honored = "!defined(__clang__)"
    if is_scalar:
        is_honored += " && !(defined(__GNUC__) && defined(__FMA__))"
    return f"""\
static INLINE {c_type} {function}({c_type} x) {{
#if {is_honored}
  /* The pragma is enough to keep this product from being fused with a sum. */
{barriers}#endif
  return x;
}}"""
