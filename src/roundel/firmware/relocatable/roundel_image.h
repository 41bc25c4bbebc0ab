/* The loader of model images, which is the same for every model. Written by roundel export, which
   replaces this file.

   An image holds machine code. Its checksum finds damage, but is no signature: load only images
   that you would trust as firmware. */

#ifndef ROUNDEL_IMAGE_H
#define ROUNDEL_IMAGE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ROUNDEL_IMAGE_VERSION 1
/* Of an image that runs, and of its arena and state. */
#define ROUNDEL_IMAGE_ALIGNMENT 8
#define ROUNDEL_IMAGE_ALIGNED __attribute__((aligned(ROUNDEL_IMAGE_ALIGNMENT)))

enum {
  ROUNDEL_IMAGE_OK = 0,
  /* A pointer is null, or the arena or the state is not aligned. */
  ROUNDEL_IMAGE_BAD_POINTER = 1,
  /* The file is cut short, fails its checksum, or is no image. */
  ROUNDEL_IMAGE_DAMAGED = 2,
  /* Its code needs instructions, or an FPU, that this firmware was not built for. */
  ROUNDEL_IMAGE_OTHER_CORE = 3,
  /* It is in a format that this loader does not know. */
  ROUNDEL_IMAGE_OTHER_VERSION = 4,
  /* It is sound, but cannot run at that address. Use roundel_image_load_into. */
  ROUNDEL_IMAGE_MISALIGNED = 5,
  /* The buffer is smaller than the file. */
  ROUNDEL_IMAGE_SMALL_BUFFER = 6,
  ROUNDEL_IMAGE_SMALL_ARENA = 7,
  ROUNDEL_IMAGE_SMALL_STATE = 8,
  /* From here on, the data is wrong. The header that was exported with the image says how. */
  ROUNDEL_IMAGE_FAULT = 16
};

enum {
  ROUNDEL_IMAGE_INT8 = 1,
  ROUNDEL_IMAGE_UINT8,
  ROUNDEL_IMAGE_INT16,
  ROUNDEL_IMAGE_UINT16,
  ROUNDEL_IMAGE_INT32,
  ROUNDEL_IMAGE_UINT32,
  ROUNDEL_IMAGE_INT64,
  ROUNDEL_IMAGE_UINT64,
  ROUNDEL_IMAGE_BOOL,
  ROUNDEL_IMAGE_FLOAT16,
  ROUNDEL_IMAGE_BFLOAT16,
  ROUNDEL_IMAGE_FLOAT32,
  ROUNDEL_IMAGE_FLOAT64,
  ROUNDEL_IMAGE_COMPLEX64
};

/* What the compiler may use in this build. An image records the value from its own build, and runs
   where the firmware's has all the same bits. */
enum {
  ROUNDEL_IMAGE_FEATURES = 0
#if defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M' && !defined(__ARM_BIG_ENDIAN)
                           | 1 << 0
#if __ARM_ARCH_ISA_THUMB >= 2
                           | 1 << 1
#endif
#ifdef __ARM_FEATURE_DSP
                           | 1 << 2
#endif
#ifdef __ARM_FEATURE_UNALIGNED
                           | 1 << 3
#endif
#ifdef __ARM_FP /* Single precision, then double. */
                           | (__ARM_FP >> 2 & 3) << 4
#endif
#ifdef __ARM_FEATURE_MVE /* Helium's integer instructions, then its floats. */
                           | (__ARM_FEATURE_MVE & 3) << 6
#endif
#elif defined(__riscv) && __riscv_xlen == 32 && !defined(__riscv_32e)
                           | 1 << 16
#ifdef __riscv_div
                           | 1 << 17
#endif
#ifdef __riscv_compressed
                           | 1 << 18
#endif
#endif
};

/* An input or an output. */
typedef struct __attribute__((may_alias)) {
  /* For roundel_image_text. */
  uint32_t name;
  /* Such as ROUNDEL_IMAGE_INT8. */
  uint32_t type;
  /* Its place in the arena. */
  uint32_t offset, bytes, elements;
  /* real = scale * (stored - zero_point). The scale is 0 unless one applies to all elements. */
  float scale;
  int32_t zero_point;
  uint32_t rank, shape[8];
} roundel_image_port;

/* The start of an image, which its inputs and then its outputs follow. */
typedef struct __attribute__((may_alias)) {
  uint32_t magic, checksum, file_bytes, version, features;
  /* The state lasts between runs, and most models have none. */
  uint32_t arena_bytes, state_bytes;
  uint32_t inputs, outputs;
  /* For roundel_image_text. */
  uint32_t name, release, model_hash;
  /* The offsets of its functions. */
  uint32_t run, reset;
} roundel_image;

/* Checks the file, and points `*model` at it, or else at nothing. The image runs where it lies, so
   that memory must be executable and must stay. `size` may be more than the file takes. */
int roundel_image_load(const roundel_image **model, const void *file, size_t size);

/* The same for a file at any address: it is checked, and then copied to an aligned place in
   `buffer`, which is executable RAM of at least the file's size. That may be the file's own memory.
   If the status is not ROUNDEL_IMAGE_OK, the buffer is as it was. */
int roundel_image_load_into(const roundel_image **model, const void *file, size_t size,
                            void *buffer, size_t buffer_bytes);

/* Gives the state its first values. Call it after loading, and after a fault. */
int roundel_image_reset(const roundel_image *model, void *state, size_t state_bytes);

/* Runs the model on the inputs in the arena, which it may overwrite. `state` may be null if the
   model has none. Unless it returns ROUNDEL_IMAGE_OK, the outputs mean nothing. */
int roundel_image_run(const roundel_image *model, void *arena, size_t arena_bytes, void *state,
                      size_t state_bytes);

/* These two return null past the last one. */
static inline const roundel_image_port *roundel_image_input(const roundel_image *model,
                                                            uint32_t number) {
  const roundel_image_port *ports = (const roundel_image_port *)(const void *)(model + 1);
  return number < model->inputs ? ports + number : NULL;
}

static inline const roundel_image_port *roundel_image_output(const roundel_image *model,
                                                             uint32_t number) {
  const roundel_image_port *ports = (const roundel_image_port *)(const void *)(model + 1);
  return number < model->outputs ? ports + model->inputs + number : NULL;
}

/* Returns UTF-8 text, such as that of `model->release` or `port->name`. */
static inline const char *roundel_image_text(const roundel_image *model, uint32_t text) {
  return (const char *)model + text;
}

/* Returns where the port's elements are, or null if the arena is too small for the model. */
static inline void *roundel_image_data(const roundel_image *model, const roundel_image_port *port,
                                       void *arena, size_t arena_bytes) {
  return arena_bytes < model->arena_bytes ? NULL : (char *)arena + port->offset;
}

/* QUANTIZE */

/* Stores a real number as element `index` of an input's data, rounded as Session does with
   float_io. Returns 0, and stores nothing, unless the input is float32 or quantized. */
static inline int roundel_image_set(const roundel_image_port *port, void *data, uint32_t index,
                                    float real) {
  float scale = port->scale;
  int32_t zero_point = port->zero_point;
  if (port->type == ROUNDEL_IMAGE_FLOAT32) {
    ((float *)data)[index] = real;
  } else if (!(scale > 0 || scale < 0)) {
    return 0;
  } else if (port->type == ROUNDEL_IMAGE_INT16) {
    ((int16_t *)data)[index] = (int16_t)roundel_quantize(real, scale, zero_point, -32768, 32767);
  } else {
    int32_t least = port->type == ROUNDEL_IMAGE_INT8 ? -128 : 0;
    ((uint8_t *)data)[index] = (uint8_t)roundel_quantize(real, scale, zero_point, least, least + 255);
  }
  return 1;
}

/* Reads element `index` of an output's data as a real number. Returns 0, and reads nothing, unless
   the output is float32 or quantized. */
static inline int roundel_image_get(const roundel_image_port *port, const void *data,
                                    uint32_t index, float *real) {
  if (port->type == ROUNDEL_IMAGE_FLOAT32) {
    *real = ((const float *)data)[index];
  } else if (!(port->scale > 0 || port->scale < 0)) {
    return 0;
  } else {
    int32_t stored = port->type == ROUNDEL_IMAGE_INT16  ? ((const int16_t *)data)[index]
                     : port->type == ROUNDEL_IMAGE_INT8 ? ((const int8_t *)data)[index]
                                                        : ((const uint8_t *)data)[index];
    *real = (float)(stored - port->zero_point) * port->scale;
  }
  return 1;
}

#ifdef __cplusplus
}
#endif

#endif
