/* Converts between an application's buffer and the model's tensor, in type and in layout. */
#include "session.h"

#include <string.h>

typedef int32_t (*Conversion)(const void *from, void *to, int64_t count, const float *scale,
                              int32_t zero_point);

bool roundel_has_float_form(const Port *port) {
  return port->scale != 0 && (!strcmp(port->dtype, "int8") || !strcmp(port->dtype, "uint8") ||
                              !strcmp(port->dtype, "int16"));
}

bool roundel_is_converted(const Tensor *tensor) {
  return tensor->holds_floats || tensor->is_channels_first;
}

static uint64_t bytes_of(const Tensor *tensor, size_t item_bytes) {
  uint64_t bytes = item_bytes;
  for (size_t axis = 0; axis < tensor->port->shape.count; axis++) {
    if (__builtin_mul_overflow(bytes, (uint64_t)tensor->shape[axis], &bytes)) return UINT64_MAX;
  }
  return bytes;
}

uint64_t roundel_model_bytes(const Tensor *tensor) {
  return bytes_of(tensor, tensor->port->item_bytes);
}

uint64_t roundel_buffer_bytes(const Tensor *tensor) {
  return bytes_of(tensor, tensor->holds_floats ? sizeof(float) : tensor->port->item_bytes);
}

static inline void transpose_matrix(const uint8_t *from, uint8_t *to, size_t rows, size_t columns,
                                    size_t item_bytes) {
  for (size_t row = 0; row < rows; row++) {
    for (size_t column = 0; column < columns; column++, from += item_bytes) {
      memcpy(to + (column * rows + row) * item_bytes, from, item_bytes);
    }
  }
}

/* Moves the channels of an input to the last axis, or those of an output away from it. */
static void transpose(const Tensor *tensor, Side side, const uint8_t *from, uint8_t *to) {
  const int64_t *shape = tensor->shape;
  size_t pixels = (size_t)(shape[1] * shape[2]), channels = (size_t)shape[3];
  size_t rows = side == INPUTS ? channels : pixels, columns = side == INPUTS ? pixels : channels;
  size_t item_bytes = tensor->port->item_bytes, image_bytes = rows * columns * item_bytes;
  for (int64_t image = 0; image < shape[0]; image++, from += image_bytes, to += image_bytes) {
    /* With a constant size, each copy is one load and one store. */
    switch (item_bytes) {
      case 1: transpose_matrix(from, to, rows, columns, 1); break;
      case 4: transpose_matrix(from, to, rows, columns, 4); break;
      default: transpose_matrix(from, to, rows, columns, item_bytes);
    }
  }
}

static NNFW_STATUS change_type(const Tensor *tensor, Side side, const void *from, void *to,
                               const Image *support, Error *error) {
  const Port *port = tensor->port;
  char name[64];
  snprintf(name, sizeof name, "roundel_%squantize_%s", side == INPUTS ? "" : "de", port->dtype);
  Conversion convert = (Conversion)roundel_image_function(support, name);
  if (!convert) return roundel_damaged(error, "it lacks a conversion");
  convert(from, to, (int64_t)bytes_of(tensor, 1), &port->scale, port->zero_point);
  return OK;
}

NNFW_STATUS roundel_convert(Tensor *tensor, Side side, const void *from, void *to,
                            const Image *support, Error *error) {
  uint64_t bytes = roundel_model_bytes(tensor);
  if (!bytes) return OK;
  if (!roundel_is_converted(tensor)) {
    memcpy(to, from, (size_t)bytes);
  } else if (!tensor->holds_floats) {
    transpose(tensor, side, from, to);
  } else if (!tensor->is_channels_first) {
    return change_type(tensor, side, from, to, support, error);
  } else if (!roundel_reserve_buffer(&tensor->halfway, bytes, false)) {
    return roundel_out_of_memory(error);
  } else if (side == INPUTS) {
    TRY(change_type(tensor, side, from, tensor->halfway.data, support, error));
    transpose(tensor, side, tensor->halfway.data, to);
  } else {
    transpose(tensor, side, from, tensor->halfway.data);
    return change_type(tensor, side, tensor->halfway.data, to, support, error);
  }
  return OK;
}
