/* The interfaces between the test driver, the table of models and the platform layer. */
#include <stddef.h>
#include <stdint.h>

/* For functions that must stay as written, even if a wrapper adds flags to every build. */
#if __has_attribute(no_stack_protector)
#define UNINSTRUMENTED __attribute__((no_instrument_function, no_stack_protector))
#else
#define UNINSTRUMENTED __attribute__((no_instrument_function))
#endif

typedef struct {
  uint32_t offset, size;
} harness_slot;

typedef struct {
  uint32_t arena_bytes, state_bytes, steps, inputs, outputs;
  /* The inputs, then the outputs. */
  const harness_slot *slots;
  int (*load)(const void *blob, size_t size);
  int (*reset)(void *state);
  int (*run)(void *arena, void *state);
} harness_model;

/* A fine count that may wrap, and a coarse one that tells how often it has. */
typedef struct {
  uint32_t fine, coarse;
} harness_time;

extern const harness_model *const harness_models[];

void harness_drive(void);

void machine_read(void *into, size_t size);
void machine_write(const void *from, size_t size);
void *machine_alloc(size_t size);
void machine_free(void *memory);
void machine_clock(harness_time *now);
/* Runs a calibration loop of two instructions per iteration. */
void machine_spin(uint32_t iterations);
