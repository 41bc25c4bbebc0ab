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

static const struct {
  const char *name;
  Function function;
} IMPORTS[] = {
    {"timespec_get", (Function)read_clock},
    {"roundel_interrupted", (Function)is_interrupted},
    IMPORT(roundel_reserve),
    IMPORT(roundel_start_worker),
    IMPORT(roundel_wait),
    IMPORT(roundel_wake),
    IMPORT(sched_yield),
    IMPORT(memcpy),
    IMPORT(memmove),
    IMPORT(memset),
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
};

Function roundel_import(const char *name) {
  for (size_t i = 0; i < COUNT_OF(IMPORTS); i++) {
    if (!strcmp(name, IMPORTS[i].name)) return IMPORTS[i].function;
  }
  return NULL;
}
