/* The machine under the driver, when that is one of QEMU's boards. Files go by semihosting. */
#include "harness.h"

enum { OPEN = 1, PRINT = 4, WRITE = 5, READ = 6, EXIT = 0x20 };
enum { FOR_READING = 1, FOR_WRITING = 5 };

#define REGISTER(address) (*(volatile uint32_t *)(address))

extern unsigned char heap_start[], stack_top[];
static unsigned char *heap = heap_start;
static uintptr_t request, reply;

void board_start(void);
void board_fault(uint32_t address, uint32_t cause);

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

__asm__(".section .vectors, \"ax\"\n"
        "la sp, stack_top\nla t0, 1f\ncsrw mtvec, t0\nj board_start\n"
        ".balign 4\n1: la sp, stack_top\ncsrr a0, mepc\ncsrr a1, mcause\nj board_fault\n.text");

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

void machine_spin(uint32_t turns) {
  __asm__ volatile("1: addi %0, %0, -1\nbnez %0, 1b" : "+r"(turns));
}

#else

static uintptr_t semihost(uintptr_t call, const void *arguments) {
  register uintptr_t r0 __asm__("r0") = call;
  register const void *r1 __asm__("r1") = arguments;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}

/* The core has pushed the address of the instruction as the seventh word. */
__attribute__((naked)) static void on_fault(void) {
  __asm__ volatile("ldr r0, [sp, #24]\nmrs r1, ipsr\nbl board_fault");
}

__attribute__((section(".vectors"), used)) static const struct {
  void *stack;
  void (*handlers[7])(void);
} vectors = {stack_top, {board_start, on_fault, on_fault, on_fault, on_fault, on_fault, on_fault}};

#ifdef BOARD_FPGAIO

static void prepare(void) {
  REGISTER(0xE000ED88) |= 0xFu << 20; /* CPACR: allows the FPU and Helium. */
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

void machine_spin(uint32_t turns) {
  __asm__ volatile(".syntax unified\n1: subs %0, #1\nbne 1b" : "+l"(turns) : : "cc");
}

#endif

static void leave(uintptr_t status) {
  const uintptr_t arguments[] = {0x20026, status};
  for (;;) semihost(EXIT, arguments);
}

static void print_number(uint32_t number) {
  char text[9];
  for (int i = 0; i < 8; i++) text[i] = "0123456789abcdef"[number >> (28 - 4 * i) & 15];
  text[8] = 0;
  semihost(PRINT, text);
}

__attribute__((used)) void board_fault(uint32_t address, uint32_t cause) {
  semihost(PRINT, "the core took exception 0x");
  print_number(cause);
  semihost(PRINT, " at 0x");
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

void *machine_take(size_t size) {
  void *memory = heap;
  heap += (size + 15) / 16 * 16;
  return memory;
}

void machine_give_back(void *memory) { heap = memory; }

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
