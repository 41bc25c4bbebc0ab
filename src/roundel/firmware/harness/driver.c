/* Runs each model on the inputs in the request, and replies with outputs and measurements.

   Request: for each model, the count of runs, the blob's size, the blob, then each run's inputs.
   Reply:   three pairs of times that calibrate the clock; for each model, the status of loading;
            for each run, a `report`, the times of its steps, then its outputs. */
#include "harness.h"

#define SPIN_ITERATIONS (1u << 18)
#define STACK_WORDS (32 << 10)
#define STACK_PAINT 0xC5A3961Eu
#define GUARD_PAINT 0xC7

#ifdef HARNESS_SANITIZED
/* The sanitizer guards each allocation to the byte, and has its own use for the stack. */
#define GUARD_BYTES 0
#else
/* An odd multiple of the alignment that the header asks for, so that no more is given. */
#define GUARD_BYTES 264
#endif

#if defined(__arm__) || defined(__aarch64__)
#define READ_STACK_POINTER "mov %0, sp"
#elif defined(__riscv)
#define READ_STACK_POINTER "mv %0, sp"
#elif defined(__x86_64__)
#define READ_STACK_POINTER "mov %%rsp, %0"
#endif

typedef struct {
  uint32_t status, stack_bytes, guards_intact;
  harness_time start, end;
} report;

static harness_time *step_times;

__attribute__((noinline)) void roundel_step(int number) { machine_clock(&step_times[number]); }

static unsigned char *guarded(size_t size) {
  unsigned char *memory = machine_alloc(size + 2 * GUARD_BYTES);
  __builtin_memset(memory, GUARD_PAINT, size + 2 * GUARD_BYTES);
  return memory + GUARD_BYTES;
}

static int is_intact(const unsigned char *memory, size_t size) {
  for (int i = 0; i < GUARD_BYTES; i++) {
    if (memory[-1 - i] != GUARD_PAINT || memory[size + i] != GUARD_PAINT) return 0;
  }
  return 1;
}

/* cycles.py leaves this function out of its trace, by name. */
__attribute__((noinline)) static void harness_measure(int (*volatile run)(void *, void *),
                                                      void *arena, void *state, report *result) {
#if defined(READ_STACK_POINTER) && !defined(HARNESS_SANITIZED)
  volatile uint32_t *top, *word;
  __asm__ volatile(READ_STACK_POINTER : "=r"(top));
  for (word = top - 1; word >= top - STACK_WORDS; word--) *word = STACK_PAINT;
#endif
  machine_clock(&result->start);
  result->status = (uint32_t)run(arena, state);
  machine_clock(&result->end);
#if defined(READ_STACK_POINTER) && !defined(HARNESS_SANITIZED)
  for (word = top - STACK_WORDS; word < top && *word == STACK_PAINT;) word++;
  result->stack_bytes = (uint32_t)(top - word) * 4;
#endif
}

static int do_nothing(void *arena, void *state) {
  (void)arena, (void)state;
  return 0;
}

/* Measures the overhead of timing a run and of marking a step, and the rate of the clock. */
static void calibrate(void) {
  harness_time times[4];
  report empty;
  harness_measure(do_nothing, 0, 0, &empty);
  machine_write(&empty.start, 2 * sizeof empty.start);
  step_times = times;
  roundel_step(0);
  roundel_step(1);
  roundel_step(2);
  machine_spin(SPIN_ITERATIONS);
  roundel_step(3);
  machine_write(times, sizeof times);
}

static void exercise(const harness_model *model) {
  uint32_t counts[2];
  machine_read(counts, sizeof counts);
  size_t times_bytes = (model->steps + 1) * sizeof *step_times;
  step_times = machine_alloc(times_bytes);
  unsigned char *blob = guarded(counts[1]);
  unsigned char *state = guarded(model->state_bytes);
  unsigned char *arena = guarded(model->arena_bytes);
  machine_read(blob, counts[1]);
  int32_t status = model->load ? model->load(blob, counts[1]) : 0;
  if (model->reset && !status) status = model->reset(state);
  machine_write(&status, sizeof status);

  for (uint32_t run = 0; run < counts[0]; run++) {
    const harness_slot *slot = model->slots;
    report result = {0, 0, 0, {0, 0}, {0, 0}};
    /* As if another model had used the arena. As floats, bytes of 0xFF are NaN. */
    __builtin_memset(arena, run % 2 ? 0x5A : 0xFF, model->arena_bytes);
    __builtin_memset(step_times, 0, times_bytes);
    for (uint32_t i = 0; i < model->inputs; i++, slot++) {
      machine_read(arena + slot->offset, slot->size);
    }
    harness_measure(model->run, arena, state, &result);
    result.guards_intact =
        is_intact(arena, model->arena_bytes) && is_intact(state, model->state_bytes);
    machine_write(&result, sizeof result);
    machine_write(step_times, times_bytes);
    for (uint32_t i = 0; i < model->outputs; i++, slot++) {
      machine_write(arena + slot->offset, slot->size);
    }
  }
  machine_free(arena - GUARD_BYTES);
  machine_free(state - GUARD_BYTES);
  machine_free(blob - GUARD_BYTES);
  machine_free(step_times);
}

void harness_drive(void) {
  calibrate();
  for (const harness_model *const *model = harness_models; *model; model++) exercise(*model);
}
