/* Firmware that knows no model. It loads and runs each image in its request, and replies with the
   statuses, what the loader tells, and the outputs. */
#include "harness.h"
#include "roundel_image.h"

enum { END, WHERE_IT_LIES, IN_ITS_OWN_MEMORY, INTO_A_BUFFER, BUILT_IN };
#define ROOM (512 << 10)
#define SPIN_ITERATIONS (1u << 20)

typedef struct {
  uint32_t method, offset, size, input_bytes, runs;
  /* By how many bytes each is too small. */
  uint32_t buffer_lacks, arena_lacks, state_lacks;
} command;

/* An export's array, which is among the code and so is read-only. */
extern const unsigned char model_image[] __attribute__((weak));

static void write_word(uint32_t word) { machine_write(&word, sizeof word); }

static void write_text(const char *text) {
  do machine_write(text, 1);
  while (*text++);
}

static void describe(const roundel_image *model, const roundel_image_port *port) {
  write_text(roundel_image_text(model, port->name));
  write_word(port->type);
  write_word(port->elements);
  machine_write(&port->scale, sizeof port->scale);
  write_word((uint32_t)port->zero_point);
  write_word(port->rank);
  for (uint32_t axis = 0; axis < port->rank; axis++) write_word(port->shape[axis]);
}

static int load(const roundel_image **model, const command *given, unsigned char *file,
                unsigned char *buffer) {
  if (given->method == BUILT_IN) return roundel_image_load(model, model_image, given->size);
#ifdef __thumb2__
  /* The board's MPU keeps code from running in RAM. */
  *(volatile uint32_t *)0xE000ED94u = 0;
#endif
  if (given->method == WHERE_IT_LIES) return roundel_image_load(model, file, given->size);
  if (given->method == IN_ITS_OWN_MEMORY) buffer = file;
  size_t room = given->size - given->buffer_lacks;
  buffer[-1] = buffer[room + given->buffer_lacks] = 0xA5;
  int status = roundel_image_load_into(model, file, given->size, buffer, room);
  if (buffer[-1] != 0xA5 || buffer[room + given->buffer_lacks] != 0xA5) return -1;
  /* The buffer must now hold a file that loads where it lies. */
  return status ? status : roundel_image_load(model, buffer, room);
}

static void run(const roundel_image *model, const command *given, const unsigned char *inputs,
                void *arena, void *state) {
  const roundel_image_port *port;
  size_t arena_bytes = model->arena_bytes - given->arena_lacks;
  size_t state_bytes = model->state_bytes - given->state_lacks;
  write_text(roundel_image_text(model, model->name));
  write_text(roundel_image_text(model, model->release));
  write_text(roundel_image_text(model, model->model_hash));
  write_word(model->arena_bytes);
  write_word(model->state_bytes);
  write_word(model->inputs);
  write_word(model->outputs);
  for (uint32_t n = 0; (port = roundel_image_input(model, n)); n++) describe(model, port);
  for (uint32_t n = 0; (port = roundel_image_output(model, n)); n++) describe(model, port);

  harness_time start = {0, 0}, end = start;
  int status = roundel_image_reset(model, state, state_bytes);
  for (uint32_t turn = 0; turn < given->runs && !status; turn++) {
    const unsigned char *input = inputs;
    __builtin_memset(arena, 0xFF, model->arena_bytes);
    for (uint32_t n = 0; (port = roundel_image_input(model, n)); n++, input += port->bytes) {
      void *data = roundel_image_data(model, port, arena, arena_bytes);
      if (data) __builtin_memcpy(data, input, port->bytes);
    }
    machine_clock(&start);
    status = roundel_image_run(model, arena, arena_bytes, state, state_bytes);
    machine_clock(&end);
  }
  write_word((uint32_t)status);
  write_word(end.fine - start.fine);
  for (uint32_t n = 0; !status && (port = roundel_image_output(model, n)); n++) {
    machine_write(roundel_image_data(model, port, arena, arena_bytes), port->bytes);
  }
}

void harness_drive(void) {
  unsigned char *files = machine_alloc(ROOM), *buffers = machine_alloc(ROOM);
  unsigned char *inputs = machine_alloc(ROOM);
  void *arena = machine_alloc(ROOM), *state = machine_alloc(ROOM);
  harness_time start, end;
  machine_clock(&start);
  machine_spin(SPIN_ITERATIONS);
  machine_clock(&end);
  write_word(2 * SPIN_ITERATIONS);
  write_word(end.fine - start.fine);
  for (;;) {
    command given;
    machine_read(&given, sizeof given);
    if (given.method == END) return;
    unsigned char *file = files + 16 + given.offset;
    machine_read(file, given.size);
    machine_read(inputs, given.input_bytes);
    const roundel_image *model;
    int status = load(&model, &given, file, buffers + 21);
    /* What failed to load must not run. */
    if (status && roundel_image_run(model, arena, ROOM, state, ROOM) != 1) status = -2;
    write_word((uint32_t)status);
    if (!status) run(model, &given, inputs, arena, state);
  }
}
