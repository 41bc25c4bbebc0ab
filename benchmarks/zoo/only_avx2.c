/* Makes CPUID deny every x86 extension after AVX2, to the thread that calls hold_to_avx2 and to
 * the threads that it starts. onnxruntime and LiteRT have no setting for that.
 *
 * Linux can make CPUID fault. The handler runs the instruction itself, and clears those bits.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

/* In leaf 7: the parts of AVX-512, GFNI and AMX. All that its subleaf 1 tells of is newer too. */
#define NEWER_IN_EBX 0xdc230000u
#define NEWER_IN_ECX 0x00005942u
#define NEWER_IN_EDX 0x03c0010cu

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void emulate_cpuid(int number, siginfo_t *fault, void *context) {
  greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
  const unsigned char *code = (const unsigned char *)saved[REG_RIP];
  unsigned leaf = saved[REG_RAX], subleaf = saved[REG_RCX], a, b, c, d;
  if (fault->si_code != SI_KERNEL || code[0] != 0x0f || code[1] != 0xa2) {
    signal(number, SIG_DFL);
    return;
  }
  allow_cpuid(1);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(0);
  if (leaf == 7 && subleaf == 0) b &= ~NEWER_IN_EBX, c &= ~NEWER_IN_ECX, d &= ~NEWER_IN_EDX;
  if (leaf == 7 && subleaf == 1) a = b = c = d = 0;
  saved[REG_RAX] = a, saved[REG_RBX] = b, saved[REG_RCX] = c, saved[REG_RDX] = d;
  saved[REG_RIP] += 2;
}

/* Returns 0, or -1 if the CPU or the kernel cannot make CPUID fault. */
int hold_to_avx2(void) {
  struct sigaction action = {.sa_sigaction = emulate_cpuid, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, 0);
  return (int)allow_cpuid(0);
}
