/* The driver's platform layer for QEMU's boards: startup, timers, and files by semihosting. */
#include "harness.h"

enum { OPEN = 1, PRINT = 4, WRITE = 5, READ = 6, EXIT = 0x20 };
enum { FOR_READING = 1, FOR_WRITING = 5 };

#define REGISTER(address) (*(volatile uint32_t *)(address))

extern unsigned char text_start[], text_end[], data_start[], heap_start[], stack_top[];
static unsigned char *heap = heap_start;
static uintptr_t request, reply;

void board_start(void);
static void report_fault(const char *core, uint32_t exception, uint32_t pc, uint32_t status,
                         uint32_t address);

#ifdef __riscv

static uintptr_t semihost(uintptr_t call, const void *arguments) {
  register uintptr_t a0 __asm__("a0") = call;
  register const void *a1 __asm__("a1") = arguments;
  __asm__ volatile(".balign 16\n.option push\n.option norvc\n"
                   "slli x0, x0, 31\nebreak\nsrai x0, x0, 7\n.option pop"
                   : "+r"(a0)
                   : "r"(a1)
                   : "memory");
  return a0;
}

__asm__(".pushsection .vectors, \"ax\"\n.globl board_reset\nboard_reset:\n"
        "la sp, stack_top\nla t0, 1f\ncsrw mtvec, t0\ntail board_start\n"
        ".balign 4\n1: la sp, stack_top\ncsrr a0, mcause\ncsrr a1, mepc\ncsrr a2, mtval\n"
        "tail board_fault\n.popsection");

__attribute__((used)) void board_fault(uint32_t cause, uint32_t pc, uint32_t address) {
  report_fault("riscv", cause, pc, 0, address);
}

static void prepare(void) {}

void machine_clock(harness_time *now) {
  uint32_t low, high, again;
  do {
    __asm__ volatile("csrr %0, minstreth\ncsrr %1, minstret\ncsrr %2, minstreth"
                     : "=r"(high), "=r"(low), "=r"(again));
  } while (high != again);
  now->fine = low;
  now->coarse = high << 8 | low >> 24;
}

void machine_spin(uint32_t iterations) {
  __asm__ volatile("1: addi %0, %0, -1\nbnez %0, 1b" : "+r"(iterations));
}

#else

static uintptr_t semihost(uintptr_t call, const void *arguments) {
  register uintptr_t r0 __asm__("r0") = call;
  register const void *r1 __asm__("r1") = arguments;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}

/* The vector table and its handlers. Code built with -msingle-pic-base expects the global offset
   table's address in r9 or r10. A fault gets a fresh stack, since the old one may be its cause. */
__asm__(".pushsection .vectors, \"a\", %progbits\n"
        ".word stack_top, board_reset\n.rept 14\n.word on_fault\n.endr\n"
        ".popsection\n.pushsection .text.board_reset, \"ax\", %progbits\n"
        ".globl board_reset\n.thumb_func\nboard_reset:\n"
        "ldr r0, =got_start\nmov r9, r0\nmov r10, r0\nldr r0, =board_start\nbx r0\n"
        ".thumb_func\non_fault:\n"
        "ldr r0, =got_start\nmov r9, r0\nmov r10, r0\n"
        "mov r0, sp\nldr r1, =stack_top\nmov sp, r1\nmrs r1, ipsr\nldr r2, =board_fault\nbx r2\n"
        ".ltorg\n.popsection");

#define CCR REGISTER(0xE000ED14)
#define CFSR REGISTER(0xE000ED28)
#define MMFAR REGISTER(0xE000ED34)
#define BFAR REGISTER(0xE000ED38)
enum { UNALIGN_TRP = 1 << 3, MMARVALID = 1 << 7 };

/* The core has pushed a frame whose seventh word is the program counter, if the stack let it. */
__attribute__((used)) void board_fault(const uint32_t *frame, uint32_t exception) {
  uintptr_t place = (uintptr_t)frame;
  int has_frame = place >= (uintptr_t)heap_start && place <= (uintptr_t)stack_top - 32;
  uint32_t pc = has_frame ? frame[6] : UINT32_MAX;
#if __ARM_ARCH_ISA_THUMB >= 2
  report_fault("arm", exception, pc, CFSR, CFSR & MMARVALID ? MMFAR : BFAR);
#else
  /* Armv6-M has no fault status registers. */
  report_fault("arm", exception, pc, 0, 0);
#endif
}

/* Zeros are valid Thumb instructions, so a wild jump would slide through empty memory for minutes
   before it faulted. Each board stops that as it can. */
#ifdef BOARD_FPGAIO

enum { MPU = 0x94, MPU_NUMBER = 0x98, MPU_BASE = 0x9C, MPU_EXTENT = 0xA0, MPU_MAIR = 0xC0 };
#define SYSTEM(offset) REGISTER(0xE000ED00 + (offset))

static void set_region(uint32_t number, uint32_t base, uint32_t extent) {
  SYSTEM(MPU_NUMBER) = number;
  SYSTEM(MPU_BASE) = base;
  SYSTEM(MPU_EXTENT) = extent | 1;
}

/* Only the code is executable, and the vector table is read-only. */
static void protect_memory(void) {
  /* The code begins the board's memory. */
  uintptr_t text = (uintptr_t)text_start & ~(uintptr_t)4095;
#if BOARD_PMSA == 8
  /* A region has a first and a last address, and none may overlap another. */
  enum { NEVER_EXECUTE = 1, READ_ONLY = 4, GRAIN = 32 };
  SYSTEM(MPU_MAIR) = 0x44; /* Normal memory, which may be accessed unaligned. */
  set_region(0, READ_ONLY | NEVER_EXECUTE, 4096 - GRAIN);
  set_region(1, 4096 | NEVER_EXECUTE, text - GRAIN);
  set_region(2, text | READ_ONLY, (uintptr_t)data_start - GRAIN);
  set_region(3, (uintptr_t)data_start | NEVER_EXECUTE, 0xE0000000 - GRAIN);
#else
  /* A region's size is a power of two, and a later one overrides an earlier one. */
  enum { NEVER_EXECUTE = 1 << 28, WRITABLE = 3 << 24, READ_ONLY = 6 << 24, NORMAL = 1 << 19 };
  uint32_t bits = 12;
  while (text + (1u << bits) < (uintptr_t)text_end) bits++;
  set_region(0, 0, NEVER_EXECUTE | WRITABLE | NORMAL | (32 - 1) << 1);
  set_region(1, 0, NEVER_EXECUTE | READ_ONLY | NORMAL | (12 - 1) << 1);
  set_region(2, text, WRITABLE | NORMAL | (bits - 1) << 1);
#endif
  SYSTEM(MPU) = 1;
}

static void prepare(void) {
  protect_memory();
  REGISTER(0xE000ED88) |= 0xFu << 20; /* CPACR: allows the FPU and Helium. */
#ifndef __ARM_FEATURE_UNALIGNED
  CCR |= UNALIGN_TRP; /* Firmware that is built with -mno-unaligned-access may set it. */
#endif
  __asm__ volatile("dsb\nisb" ::: "memory");
}

void machine_clock(harness_time *now) {
  now->fine = REGISTER(BOARD_FPGAIO + 0x18);
  now->coarse = REGISTER(BOARD_FPGAIO + 0x14);
}

#else

/* Two timers of the nRF51, at 16 MHz and at 1/512 of that. */
enum { FINE = 0x40008000, COARSE = 0x40009000 };
enum { START = 0, CAPTURE = 0x40, WIDTH = 0x508, PRESCALER = 0x510, CAPTURED = 0x540 };

static void prepare(void) {
  /* The core has no MPU, so undefined instructions are scattered over the empty memory. */
  for (uintptr_t at = (uintptr_t)heap_start; at < (uintptr_t)stack_top; at += 64 << 10) {
    REGISTER(at) = 0xDE00DE00;
  }
  REGISTER(FINE + WIDTH) = REGISTER(COARSE + WIDTH) = 3;
  REGISTER(FINE + PRESCALER) = 0;
  REGISTER(COARSE + PRESCALER) = 9;
  REGISTER(FINE + START) = 1;
  REGISTER(COARSE + START) = 1;
}

void machine_clock(harness_time *now) {
  REGISTER(FINE + CAPTURE) = 1;
  REGISTER(COARSE + CAPTURE) = 1;
  now->fine = REGISTER(FINE + CAPTURED);
  now->coarse = REGISTER(COARSE + CAPTURED);
}

#endif

void machine_spin(uint32_t iterations) {
  __asm__ volatile(".syntax unified\n1: subs %0, #1\nbne 1b" : "+l"(iterations) : : "cc");
}

#endif

static void leave(uintptr_t status) {
  const uintptr_t arguments[] = {0x20026, status};
  for (;;) semihost(EXIT, arguments);
}

static void print_number(uint32_t number) {
  char text[10];
  text[0] = ' ';
  for (int i = 0; i < 8; i++) text[i + 1] = "0123456789abcdef"[number >> (28 - 4 * i) & 15];
  text[9] = 0;
  semihost(PRINT, text);
}

/* faults.py parses this line and explains it. */
static void report_fault(const char *core, uint32_t exception, uint32_t pc, uint32_t status,
                         uint32_t address) {
  semihost(PRINT, "harness: ");
  semihost(PRINT, core);
  semihost(PRINT, " fault");
  print_number(exception);
  print_number(pc);
  print_number(status);
  print_number(address);
  leave(1);
}

static void transfer(uintptr_t call, uintptr_t file, const void *bytes, size_t size) {
  const uintptr_t arguments[] = {file, (uintptr_t)bytes, size};
  if (size && semihost(call, arguments)) {
    semihost(PRINT, "the board could not read or write its files");
    leave(1);
  }
}

void machine_read(void *into, size_t size) { transfer(READ, request, into, size); }

void machine_write(const void *from, size_t size) { transfer(WRITE, reply, from, size); }

void *machine_alloc(size_t size) {
  void *memory = heap;
  heap += (size + 15) / 16 * 16;
  return memory;
}

void machine_free(void *memory) { heap = memory; }

static uintptr_t open_file(const char *name, uintptr_t mode, size_t length) {
  const uintptr_t arguments[] = {(uintptr_t)name, mode, length};
  return semihost(OPEN, arguments);
}

/* QEMU has loaded the data and cleared the rest. */
__attribute__((used)) void board_start(void) {
  prepare();
  request = open_file("request", FOR_READING, sizeof "request" - 1);
  reply = open_file("reply", FOR_WRITING, sizeof "reply" - 1);
  harness_drive();
  leave(0);
}
