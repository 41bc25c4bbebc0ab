/* The functions that describe inputs and outputs, and set their shapes, types and buffers. */
#include "session.h"

#include <string.h>

static const char *const SIDES[] = {"input", "output"};
/* For each axis of NCHW, that of NHWC. */
static const size_t CHANNELS_FIRST[] = {0, 3, 1, 2};

static const struct {
  const char *name;
  NNFW_TYPE type;
} TYPES[] = {
    {"float32", NNFW_TYPE_TENSOR_FLOAT32},
    {"int32", NNFW_TYPE_TENSOR_INT32},
    {"uint8", NNFW_TYPE_TENSOR_QUANT8_ASYMM},
    {"bool", NNFW_TYPE_TENSOR_BOOL},
    {"int64", NNFW_TYPE_TENSOR_INT64},
    {"int8", NNFW_TYPE_TENSOR_QUANT8_ASYMM_SIGNED},
    {"int16", NNFW_TYPE_TENSOR_QUANT16_SYMM_SIGNED},
    {"float16", NNFW_TYPE_TENSOR_FLOAT16},
    {"float64", NNFW_TYPE_TENSOR_FLOAT64},
    {"uint16", NNFW_TYPE_TENSOR_UINT16},
    {"uint32", NNFW_TYPE_TENSOR_UINT32},
    {"uint64", NNFW_TYPE_TENSOR_UINT64},
    {"complex64", NNFW_TYPE_TENSOR_COMPLEX64},
    {"complex128", NNFW_TYPE_TENSOR_COMPLEX128},
};

static NNFW_STATUS find_tensor(nnfw_session *session, Side side, uint32_t index, Tensor **tensor) {
  size_t count = session->graph->tensors[side].count;
  if (index >= count) {
    return FAIL(&session->error, "there is no %s %u, since the model has %zu", SIDES[side], index,
                count);
  }
  *tensor = session->graph->tensors[side].items + index;
  return OK;
}

/* Declares `tensor`, or returns an error. */
#define FIND_TENSOR(tensor, session, side, index) \
  Tensor *tensor = NULL;                          \
  TRY(find_tensor(session, side, index, &tensor))

static size_t model_axis(const Tensor *tensor, size_t axis) {
  return tensor->shows_channels_first ? CHANNELS_FIRST[axis] : axis;
}

NNFW_STATUS roundel_type_named(const char *name, NNFW_TYPE *type, Error *error) {
  for (size_t i = 0; i < COUNT_OF(TYPES); i++) {
    if (!strcmp(TYPES[i].name, name)) {
      *type = TYPES[i].type;
      return OK;
    }
  }
  return FAIL(error, "NNFW_TYPE has no name for %s", name);
}

NNFW_STATUS roundel_describe(const Tensor *tensor, nnfw_tensorinfo *info, Error *error) {
  const Port *port = tensor->port;
  if (port->shape.count > NNFW_MAX_RANK) {
    return FAIL(error, "tensor '%s' has rank %zu, and nnfw_tensorinfo holds at most %d", port->name,
                port->shape.count, NNFW_MAX_RANK);
  }
  info->rank = (int32_t)port->shape.count;
  for (size_t axis = 0; axis < port->shape.count; axis++) {
    long long size = tensor->shape[model_axis(tensor, axis)];
    if (size > INT32_MAX) {
      return FAIL(error, "tensor '%s' has an axis of %lld, which nnfw_tensorinfo cannot hold",
                  port->name, size);
    }
    info->dims[axis] = (int32_t)size;
  }
  return roundel_type_named(tensor->shows_floats ? "float32" : port->dtype, &info->dtype, error);
}

static NNFW_STATUS describe(nnfw_session *session, Side side, uint32_t index,
                            nnfw_tensorinfo *info) {
  FIND_TENSOR(tensor, session, side, index);
  return roundel_describe(tensor, info, &session->error);
}

NNFW_STATUS nnfw_input_tensorinfo(nnfw_session *session, uint32_t index, nnfw_tensorinfo *info) {
  EXPECT_STATE(session, HAS_MODEL);
  EXPECT_POINTER(session, info);
  return describe(session, INPUTS, index, info);
}

NNFW_STATUS nnfw_output_tensorinfo(nnfw_session *session, uint32_t index, nnfw_tensorinfo *info) {
  EXPECT_STATE(session, HAS_MODEL);
  EXPECT_POINTER(session, info);
  if (session->state & READY && !session->graph->ready) {
    /* Only some of the inputs may have been resized so far, so a refusal waits for the run. */
    Error ignored = {.quiet = true};
    roundel_prepare_graph(session->graph, &ignored);
  }
  return describe(session, OUTPUTS, index, info);
}

NNFW_STATUS nnfw_get_output(nnfw_session *session, uint32_t index, nnfw_tensorinfo *info,
                            const void **buffer) {
  EXPECT_POINTER(session, info);
  EXPECT_POINTER(session, buffer);
  EXPECT_STATE(session, FINISHED);
  FIND_TENSOR(output, session, OUTPUTS, index);
  if (!session->allocates_outputs) {
    return FAIL(&session->error, "nnfw_get_output needs NNFW_ENABLE_INTERNAL_OUTPUT_ALLOC; "
                                 "set it with nnfw_set_prepare_config");
  }
  if (!output->result) return FAIL(&session->error, "no run has ended since the inputs changed");
  *buffer = output->result;
  return describe(session, OUTPUTS, index, info);
}

NNFW_STATUS nnfw_set_input_tensorinfo(nnfw_session *session, uint32_t index,
                                      const nnfw_tensorinfo *info) {
  EXPECT_STATE(session, LOADED | READY);
  EXPECT_POINTER(session, info);
  FIND_TENSOR(input, session, INPUTS, index);
  const Port *port = input->port;
  size_t rank = port->shape.count;
  if (rank > NNFW_MAX_RANK || (size_t)info->rank != rank) {
    return FAIL(&session->error, "input '%s' has rank %zu, and cannot be given rank %d", port->name,
                rank, info->rank);
  }
  for (size_t axis = 0; axis < rank; axis++) {
    /* A dynamic axis may be empty, as that of a KV cache is at first. */
    int32_t least = port->shape.items[model_axis(input, axis)] > 0 ? 1 : 0;
    if (info->dims[axis] < least) {
      return FAIL(&session->error, "axis %zu of input '%s' cannot have the size %d", axis,
                  port->name, info->dims[axis]);
    }
  }
  for (size_t axis = 0; axis < rank; axis++) {
    int64_t *size = input->shape + model_axis(input, axis);
    if (*size != info->dims[axis]) roundel_forget_shapes(session->graph);
    *size = info->dims[axis];
  }
  return OK;
}

static NNFW_STATUS set_buffer(nnfw_session *session, Side side, uint32_t index, NNFW_TYPE type,
                              void *buffer, size_t length) {
  FIND_TENSOR(tensor, session, side, index);
  if (!buffer && length) {
    return FAIL(&session->error, "the buffer of %s '%s' is null, but its length is not 0",
                SIDES[side], tensor->port->name);
  }
  tensor->data = buffer;
  tensor->length = length;
  tensor->holds_floats = tensor->shows_floats || (buffer && type == NNFW_TYPE_TENSOR_FLOAT32 &&
                                                  roundel_has_float_form(tensor->port));
  return OK;
}

static NNFW_STATUS set_layout(nnfw_session *session, Side side, uint32_t index,
                              NNFW_LAYOUT layout) {
  FIND_TENSOR(tensor, session, side, index);
  if ((unsigned)layout > NNFW_LAYOUT_CHANNELS_FIRST) {
    return FAIL(&session->error, "there is no layout %d", (int)layout);
  }
  tensor->is_channels_first = layout == NNFW_LAYOUT_CHANNELS_FIRST &&
                              tensor->port->shape.count == COUNT_OF(CHANNELS_FIRST);
  tensor->shows_channels_first =
      tensor->is_channels_first && (session->state == LOADED || tensor->shows_channels_first);
  return OK;
}

static NNFW_STATUS set_type(nnfw_session *session, Side side, uint32_t index, NNFW_TYPE type) {
  FIND_TENSOR(tensor, session, side, index);
  const Port *port = tensor->port;
  bool converts = roundel_has_float_form(port);
  if (type != NNFW_TYPE_TENSOR_FLOAT32 || (!converts && strcmp(port->dtype, "float32"))) {
    return FAIL(&session->error, "%s '%s' is %s; only a quantized tensor can change, to FLOAT32",
                SIDES[side], port->name, port->dtype);
  }
  tensor->holds_floats = tensor->shows_floats = converts;
  return OK;
}

static NNFW_STATUS find_index(nnfw_session *session, Side side, const char *name, uint32_t *index) {
  char names[512] = "";
  const Port *first = session->entry->ports[side].items;
  for (int by_alias = 0; by_alias < 2; by_alias++) {
    FOR_EACH(const Port, port, session->entry->ports[side]) {
      if (!strcmp(name, by_alias ? port->alias : port->name)) {
        *index = (uint32_t)(port - first);
        return OK;
      }
      if (by_alias) roundel_append(names, sizeof names, *names ? ", '%s'" : "'%s'", port->name);
    }
  }
  return FAIL(&session->error, "the model has no %s '%s'; it has %s", SIDES[side], name,
              *names ? names : "none");
}

static NNFW_STATUS get_quantization(nnfw_session *session, Side side, uint32_t index, float *scale,
                                    int32_t *zero_point) {
  FIND_TENSOR(tensor, session, side, index);
  *scale = tensor->port->scale;
  *zero_point = tensor->port->zero_point;
  return OK;
}

/* Defines the functions that inputs and outputs have alike. Releases of ONE differ on whether a
   layout is set before nnfw_prepare or after it, so both work. */
#define DEFINE_SIDE(name, side, Data)                                                          \
  NNFW_STATUS nnfw_##name##_size(nnfw_session *session, uint32_t *number) {                    \
    EXPECT_STATE(session, HAS_MODEL);                                                          \
    EXPECT_POINTER(session, number);                                                           \
    *number = (uint32_t)session->graph->tensors[side].count;                                   \
    return OK;                                                                                 \
  }                                                                                            \
  NNFW_STATUS nnfw_set_##name(nnfw_session *session, uint32_t index, NNFW_TYPE type,           \
                              Data *buffer, size_t length) {                                   \
    EXPECT_STATE(session, READY);                                                              \
    return set_buffer(session, side, index, type, (void *)buffer, length);                     \
  }                                                                                            \
  NNFW_STATUS nnfw_set_##name##_layout(nnfw_session *session, uint32_t index,                  \
                                       NNFW_LAYOUT layout) {                                   \
    EXPECT_STATE(session, LOADED | READY);                                                     \
    return set_layout(session, side, index, layout);                                           \
  }                                                                                            \
  NNFW_STATUS nnfw_set_##name##_type(nnfw_session *session, uint32_t index, NNFW_TYPE type) {  \
    EXPECT_STATE(session, LOADED);                                                             \
    return set_type(session, side, index, type);                                               \
  }                                                                                            \
  NNFW_STATUS nnfw_##name##_tensorindex(nnfw_session *session, const char *tensorname,         \
                                        uint32_t *index) {                                     \
    EXPECT_STATE(session, HAS_MODEL);                                                          \
    EXPECT_POINTER(session, tensorname);                                                       \
    EXPECT_POINTER(session, index);                                                            \
    return find_index(session, side, tensorname, index);                                       \
  }                                                                                            \
  NNFW_STATUS nnfw_##name##_quantization(nnfw_session *session, uint32_t index, float *scale,  \
                                         int32_t *zero_point) {                                \
    EXPECT_STATE(session, HAS_MODEL);                                                          \
    EXPECT_POINTER(session, scale);                                                            \
    EXPECT_POINTER(session, zero_point);                                                       \
    return get_quantization(session, side, index, scale, zero_point);                          \
  }

DEFINE_SIDE(input, INPUTS, const void)
DEFINE_SIDE(output, OUTPUTS, void)
