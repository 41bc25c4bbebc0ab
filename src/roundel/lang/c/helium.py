"""Works around the bugs that GCC and Clang have in Helium's float vectors."""

from roundel.lang.c.prelude import Prelude, short_name
from roundel.lang.types import Kind, Type


def comparison(prelude: Prelude, name: str, symbol: str, type: Type) -> str:
    """Declares a function that compares vectors of two or eight floats, and returns its name."""
    vector, mask = prelude.type(type), prelude.type(type._replace(kind=Kind.BOOL))
    lanes = ", ".join(f"-(a[{lane}] {symbol} b[{lane}])" for lane in range(type.lanes))
    function, hidden = f"{name}_{vector}", "a" if symbol.startswith(">") else "b"
    prelude.declarations[function] = f"""\
static INLINE {mask} {function}({vector} a, {vector} b) {{
#ifdef __clang__
  /* Knowing this side, Clang may turn the test round into a VCMP that is true of NaN. */
  __asm__("" : "+m"({hidden}));
  return ({mask})(a {symbol} b);
#else
  /* Given whole vectors, GCC 12 compares only their first lanes. */
  return ({mask}){{{lanes}}};
#endif
}}"""
    return function


def barrier(prelude: Prelude, type: Type) -> str:
    """Declares an optimization barrier for floats around a conversion, and returns its name."""
    c_type, function = prelude.type(type), f"opaque_{short_name(type)}"
    constraint = {1: "r", 4: "w"}.get(type.lanes, "m")
    prelude.declarations[function] = f"""\
static INLINE {c_type} {function}({c_type} x) {{
#ifdef __clang__
  /* Clang may join a conversion and a power of two into a VCVT with the wrong operand. */
  __asm__("" : "+{constraint}"(x));
#endif
  return x;
}}"""
    return function
