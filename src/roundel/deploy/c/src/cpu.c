/* Detects the CPU's extensions, and counts the cores that this thread may use. */
#include "base.h"

#include <sched.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The bits of XCR0 which say that the system saves these registers. */
enum { YMM = 0x06, ZMM = 0xE6 };

static const struct {
  const char *name;
  unsigned leaf, subleaf, word, bit, registers;
} FEATURES[] = {
    {"fma", 1, 0, ECX, 12, YMM},      {"f16c", 1, 0, ECX, 29, YMM},
    {"avx2", 7, 0, EBX, 5, YMM},      {"avxvnni", 7, 1, EAX, 4, YMM},
    {"avx512f", 7, 0, EBX, 16, ZMM},  {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512bw", 7, 0, EBX, 30, ZMM}, {"avx512vl", 7, 0, EBX, 31, ZMM},
    {"avx512vnni", 7, 0, ECX, 11, ZMM}, {"avx512bf16", 7, 1, EAX, 5, ZMM},
    {"avx512vp2intersect", 7, 0, EDX, 8, ZMM}, {"avx512vbmi", 7, 0, ECX, 1, ZMM},
};

static bool cpuid_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
  unsigned words[4];
  return __get_cpuid_count(leaf, subleaf, words + EAX, words + EBX, words + ECX, words + EDX) &&
         words[word] >> bit & 1;
}

static bool has_feature(size_t i) {
  enum { OSXSAVE = 27 };
  if (!cpuid_bit(1, 0, ECX, OSXSAVE)) return false;
  unsigned saved;
  __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return (saved & FEATURES[i].registers) == FEATURES[i].registers &&
         cpuid_bit(FEATURES[i].leaf, FEATURES[i].subleaf, FEATURES[i].word, FEATURES[i].bit);
}

#else
#include <sys/auxv.h>

/* Linux reports each as a bit of an entry of the auxiliary vector. */
static const struct {
  const char *name;
  unsigned entry, bit;
} FEATURES[] = {
#if defined(__arm__)
    {"neon", AT_HWCAP, 12},
#else
    {"dotprod", AT_HWCAP, 20},
    {"fullfp16", AT_HWCAP, 10},
    {"i8mm", AT_HWCAP2, 13},
#endif
};

static bool has_feature(size_t i) { return getauxval(FEATURES[i].entry) >> FEATURES[i].bit & 1; }
#endif

bool roundel_cpu_has(const char *feature) {
  for (size_t i = 0; i < COUNT_OF(FEATURES); i++) {
    if (!strcmp(feature, FEATURES[i].name)) return has_feature(i);
  }
  return false;
}

int roundel_usable_cores(void) {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) ? CPU_SETSIZE : CPU_COUNT(&cores);
}
