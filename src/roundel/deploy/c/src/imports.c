/* Lists the functions that generated code may call. */
#include "program.h"

#include <math.h>
#include <sched.h>
#include <string.h>
#include <time.h>

/* Stands in for timespec_get, whose structure differs between systems, with two 64-bit words. */
static int32_t read_clock(int64_t *words, int32_t base) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  words[0] = now.tv_sec;
  words[1] = now.tv_nsec;
  return base;
}

/* Only Python interrupts a loop. */
static int32_t is_interrupted(void) { return 0; }

#define IMPORT(name) {#name, (Function)name}
/* LLVM calls these where the CPU has no instruction. Each result is exactly specified. */
#define MATH(name) IMPORT(name), IMPORT(name##f)

#if defined(__arm__)
/* The compiler's helpers for division and for 64-bit conversions, as Arm's run-time ABI names them.
   Unlike the functions of libm, each is called alike under hard-float and softfp. */
void __aeabi_idiv(void), __aeabi_idivmod(void), __aeabi_uidiv(void), __aeabi_uidivmod(void),
    __aeabi_ldivmod(void), __aeabi_uldivmod(void), __aeabi_l2f(void), __aeabi_ul2f(void),
    __aeabi_l2d(void), __aeabi_ul2d(void), __aeabi_f2lz(void), __aeabi_f2ulz(void),
    __aeabi_d2lz(void), __aeabi_d2ulz(void);
#endif

static const struct {
  const char *name;
  Function function;
} IMPORTS[] = {
    {"timespec_get", (Function)read_clock},
    {"roundel_interrupted", (Function)is_interrupted},
    IMPORT(roundel_reserve),
    IMPORT(roundel_call_custom),
    IMPORT(roundel_start_worker),
    IMPORT(roundel_wait),
    IMPORT(roundel_wake),
    IMPORT(sched_yield),
    IMPORT(memcpy),
    IMPORT(memmove),
    IMPORT(memset),
#if defined(__arm__)
    IMPORT(__aeabi_idiv), IMPORT(__aeabi_idivmod), IMPORT(__aeabi_uidiv), IMPORT(__aeabi_uidivmod),
    IMPORT(__aeabi_ldivmod), IMPORT(__aeabi_uldivmod), IMPORT(__aeabi_l2f), IMPORT(__aeabi_ul2f),
    IMPORT(__aeabi_l2d), IMPORT(__aeabi_ul2d), IMPORT(__aeabi_f2lz), IMPORT(__aeabi_f2ulz),
    IMPORT(__aeabi_d2lz), IMPORT(__aeabi_d2ulz),
#else
    MATH(ceil),
    MATH(floor),
    MATH(fma),
    MATH(fmod),
    MATH(nearbyint),
    MATH(rint),
    MATH(round),
    MATH(sqrt),
    MATH(trunc),
    /* Old C libraries lack these, which equal nearbyint in the default rounding mode. */
    {"roundeven", (Function)nearbyint},
    {"roundevenf", (Function)nearbyintf},
#endif
};

Function roundel_import(const char *name) {
  for (size_t i = 0; i < COUNT_OF(IMPORTS); i++) {
    if (!strcmp(name, IMPORTS[i].name)) return IMPORTS[i].function;
  }
  return NULL;
}
