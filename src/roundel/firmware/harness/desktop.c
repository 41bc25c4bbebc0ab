/* The driver's platform layer for an operating system. It counts no instructions. */
#define _XOPEN_SOURCE 700
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "harness.h"

static FILE *request, *reply;

void machine_read(void *into, size_t size) {
  if (size && fread(into, size, 1, request) != 1) abort();
}

void machine_write(const void *from, size_t size) {
  if (size && (fwrite(from, size, 1, reply) != 1 || fflush(reply))) abort();
}

void *machine_alloc(size_t size) {
  void *memory = malloc(size ? size : 1);
  if (!memory) abort();
  return memory;
}

void machine_free(void *memory) { free(memory); }

void machine_clock(harness_time *now) { now->fine = now->coarse = 0; }

void machine_spin(uint32_t iterations) { (void)iterations; }

/* A sanitizer has its own handlers, which say more. */
#if defined(SA_SIGINFO) && !defined(HARNESS_SANITIZED)

/* The handler is reset as it starts, so the signal that it raises ends the program. */
static void on_fault(int number, siginfo_t *fault, void *context) {
  (void)context;
  fprintf(stderr, "harness: signal at %llx\n", (unsigned long long)(uintptr_t)fault->si_addr);
  raise(number);
}

static void catch_faults(void) {
  static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP};
  /* The fault may be that the program's own stack has run out. */
  static char memory[256 << 10];
  const stack_t stack = {.ss_sp = memory, .ss_size = sizeof memory};
  struct sigaction action = {.sa_flags = (int)(SA_SIGINFO | SA_ONSTACK | SA_RESETHAND)};
  action.sa_sigaction = on_fault;
  sigaltstack(&stack, NULL);
  for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigaction(faults[i], &action, NULL);
}

#else

static void catch_faults(void) {}

#endif

int main(void) {
  catch_faults();
  request = fopen("request", "rb");
  reply = fopen("reply", "wb");
  if (!request || !reply) return 1;
  harness_drive();
  return fclose(request) || fclose(reply);
}
