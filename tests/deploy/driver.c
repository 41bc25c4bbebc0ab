/* Calls the nnfw API as the lines on standard input say, and prints a line for each.

   A line is a function's name without `nnfw_`, and its arguments, with tabs between them. The
   argument `null` is a null pointer. The answer is the status, and then any results. Each buffer is
   an allocation of just its length, so that a sanitizer sees any access outside it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nnfw.h"
#include "nnfw_experimental.h"
#include "nnfw_internal.h"

enum { MAX_WORDS = 16, MAX_TENSORS = 64, LINE_BYTES = 8192 };

static nnfw_session *session;
static char *words[MAX_WORDS], results[LINE_BYTES];
static int word_count;
static struct { void *data; size_t length; } inputs[MAX_TENSORS], outputs[MAX_TENSORS];
static void *targets[MAX_TENSORS];

static int is(const char *name) { return !strcmp(words[0], name); }
static const char *text(int i) {
  return i < word_count && strcmp(words[i], "null") ? words[i] : NULL;
}
static long number(int i) { return atol(words[i]); }
static void *unless_null(void *pointer) {
  return strcmp(words[word_count - 1], "null") ? pointer : NULL;
}

static void save(const char *path, const void *data, size_t length) {
  FILE *file = fopen(path, "wb");
  if (length) fwrite(data, 1, length, file);
  fclose(file);
}

static NNFW_STATUS show_info(NNFW_STATUS status, const nnfw_tensorinfo *info) {
  if (status) return status;
  int at = sprintf(results, "%d", (int)info->dtype);
  for (int i = 0; i < info->rank; i++) at += sprintf(results + at, " %d", info->dims[i]);
  return status;
}

static NNFW_STATUS show_number(NNFW_STATUS status, const uint32_t *value) {
  if (!status) sprintf(results, "%u", *value);
  return status;
}

static void *load(const char *path, size_t length) {
  void *data = calloc(length, 1);
  FILE *file = fopen(path, "rb");
  if (fread(data, 1, length, file) != length) abort();
  fclose(file);
  return data;
}

/* Takes the index, the type, the length and then, for an input, the file with its bytes. */
static NNFW_STATUS set_buffer(int is_input) {
  size_t length = number(3), place = number(1) % MAX_TENSORS;
  void *data = NULL;
  if (unless_null(&data)) data = is_input && text(4) ? load(text(4), length) : calloc(length, 1);
  NNFW_STATUS status =
      is_input           ? nnfw_set_input(session, number(1), number(2), data, length)
      : is("set_output") ? nnfw_set_output(session, number(1), number(2), data, length)
                         : nnfw_train_set_output(session, number(1), number(2), data, length);
  if (status) {
    free(data);
  } else {
    free((is_input ? inputs : outputs)[place].data);
    (is_input ? inputs : outputs)[place].data = data;
    (is_input ? inputs : outputs)[place].length = length;
  }
  return status;
}

/* Takes the index, the length, the file and perhaps a type and sizes. */
static NNFW_STATUS set_batch(int is_input) {
  void *data = text(3) ? load(text(3), number(2)) : NULL;
  nnfw_tensorinfo given = {.dtype = text(4) ? number(4) : 0, .rank = word_count - 5};
  for (int i = 0; i < given.rank && i < NNFW_MAX_RANK; i++) given.dims[i] = number(i + 5);
  const nnfw_tensorinfo *info = text(4) ? &given : NULL;
  NNFW_STATUS status = is_input ? nnfw_train_set_input(session, number(1), data, info)
                                : nnfw_train_set_expected(session, number(1), data, info);
  size_t place = number(1) % MAX_TENSORS;
  void **held = is_input ? &inputs[place].data : &targets[place];
  free(status ? data : *held);
  if (!status) *held = data;
  return status;
}

/* Takes the rate, the batch, the loss, the reduction, the optimizer and the operators. */
static NNFW_STATUS train_info(int sets) {
  nnfw_train_info info = {0};
  if (sets && text(1)) {
    info = (nnfw_train_info){atof(words[1]), number(2), {number(3), number(4)}, number(5),
                             number(6)};
  }
  if (sets) return nnfw_train_set_traininfo(session, unless_null(&info));
  NNFW_STATUS status = nnfw_train_get_traininfo(session, unless_null(&info));
  sprintf(results, "%g %u %d %d %d %d", info.learning_rate, info.batch_size, info.loss_info.loss,
          info.loss_info.reduction_type, info.opt, info.num_of_trainable_ops);
  return status;
}

/* A custom operator. Each float output is the first input, repeated, times the number of bytes of
   options, plus its own number. An int8 output is half of that input. Each operand's type and
   shape are noted in `operands`. */
static char operands[LINE_BYTES];
static void scale(nnfw_custom_kernel_params *params, char *options, size_t option_bytes) {
  size_t counts[MAX_TENSORS];
  int at = sprintf(operands, "%.*s", (int)option_bytes, options);
  for (size_t i = 0; i < params->ninputs + params->noutputs; i++) {
    nnfw_operand *one =
        i < params->ninputs ? params->inputs + i : params->outputs + (i - params->ninputs);
    at += sprintf(operands + at, one->allocation ? "; %d" : "; none", one->type.dtype);
    counts[i] = 1;
    for (int axis = 0; axis < one->type.rank; axis++) {
      at += sprintf(operands + at, " %d", one->type.dims[axis]);
      counts[i] *= one->type.dims[axis];
    }
    for (size_t n = 0; i >= params->ninputs && n < counts[i]; n++) {
      if (one->type.dtype == NNFW_TYPE_TENSOR_QUANT8_ASYMM_SIGNED) {
        ((int8_t *)one->allocation)[n] = ((int8_t *)params->inputs[0].allocation)[n] / 2;
        continue;
      }
      float x = ((float *)params->inputs[0].allocation)[n % counts[0]];
      ((float *)one->allocation)[n] = x * option_bytes + (i - params->ninputs);
    }
  }
}

#define PLAIN(name) if (is(#name)) return nnfw_##name(session)
#define WITH(name, ...) if (is(#name)) return nnfw_##name(session, __VA_ARGS__)
#define SHOWING(show, name, place, ...) \
  if (is(#name)) return show(nnfw_##name(session, __VA_ARGS__), place)

static NNFW_STATUS call(void) {
  nnfw_tensorinfo info = {0};
  uint32_t value;
  if (is("create_session")) return nnfw_create_session(unless_null(&session));
  if (is("close_session")) {
    NNFW_STATUS status = nnfw_close_session(session);
    session = NULL;
    return status;
  }
  PLAIN(prepare);
  PLAIN(run);
  PLAIN(run_async);
  PLAIN(await);
  PLAIN(reset_prepare_config);
  PLAIN(reset_execute_config);
  PLAIN(reset_variables);
  PLAIN(quantize);
  PLAIN(train_prepare);
  WITH(train, number(1));
  WITH(train_export_circle, text(1));
  WITH(train_export_circleplus, text(1));
  WITH(train_export_checkpoint, text(1));
  WITH(train_import_checkpoint, text(1));
  SHOWING(show_info, train_input_tensorinfo, &info, number(1), unless_null(&info));
  SHOWING(show_info, train_expected_tensorinfo, &info, number(1), unless_null(&info));
  if (is("train_set_output")) return set_buffer(0);
  if (is("train_set_input") || is("train_set_expected")) return set_batch(is("train_set_input"));
  if (is("train_set_traininfo")) return train_info(1);
  if (is("train_get_traininfo")) return train_info(0);
  if (is("train_get_loss")) {
    float loss = 0;
    NNFW_STATUS status = nnfw_train_get_loss(session, number(1), unless_null(&loss));
    sprintf(results, "%.9g", loss);
    return status;
  }
  if (is("register_custom_op_info")) { /* Takes the code, and then a word for the function. */
    custom_kernel_registration_info registration = {text(2) ? scale : NULL};
    return nnfw_register_custom_op_info(session, text(1), word_count > 2 ? &registration : NULL);
  }
  WITH(load_model_from_file, text(1));
  WITH(set_available_backends, text(1));
  WITH(set_backends_per_operation, text(1));
  WITH(set_workspace, text(1));
  WITH(configure_signature, text(1));
  WITH(set_signature_run, text(1));
  WITH(set_config, text(1), text(2));
  WITH(get_config, text(1), results, number(2));
  WITH(get_last_error_message, results, number(1));
  WITH(set_op_backend, text(1), text(2));
  WITH(apply_tensorinfo, 0, info);
  WITH(set_prepare_config, number(1), "true");
  WITH(set_execute_config, number(1), "true");
  WITH(set_input_layout, number(1), number(2));
  WITH(set_output_layout, number(1), number(2));
  WITH(set_input_type, number(1), number(2));
  WITH(set_output_type, number(1), number(2));
  SHOWING(show_number, input_size, &value, unless_null(&value));
  SHOWING(show_number, output_size, &value, unless_null(&value));
  SHOWING(show_number, query_info_u32, &value, number(1), unless_null(&value));
  SHOWING(show_number, input_tensorindex, &value, text(1), unless_null(&value));
  SHOWING(show_number, output_tensorindex, &value, text(1), unless_null(&value));
  SHOWING(show_info, input_tensorinfo, &info, number(1), unless_null(&info));
  SHOWING(show_info, output_tensorinfo, &info, number(1), unless_null(&info));
  if (is("set_input") || is("set_output")) return set_buffer(is("set_input"));
  if (is("set_input_tensorinfo")) {
    info.rank = word_count - 2;
    for (int i = 0; i < info.rank && i < NNFW_MAX_RANK; i++) info.dims[i] = number(i + 2);
    return nnfw_set_input_tensorinfo(session, number(1), unless_null(&info));
  }
  if (is("input_quantization")) {
    float scale = 0;
    int32_t zero_point = 0;
    NNFW_STATUS status = nnfw_input_quantization(session, number(1), &scale, &zero_point);
    sprintf(results, "%.9g %d", scale, zero_point);
    return status;
  }
  if (is("get_output")) { /* Takes the index, the size of an element and a file to write. */
    const void *data;
    NNFW_STATUS status = nnfw_get_output(session, number(1), &info, &data);
    size_t length = number(2);
    for (int i = 0; i < info.rank; i++) length *= info.dims[i];
    if (!status) save(text(3), data, length);
    return show_info(status, &info);
  }
  /* The rest are not the API's. */
  if (is("last_operands")) {
    strcpy(results, operands);
    return NNFW_STATUS_NO_ERROR;
  }
  if (is("save_output")) {
    save(text(2), outputs[number(1)].data, outputs[number(1)].length);
    return NNFW_STATUS_NO_ERROR;
  }
  if (is("write_over_input")) {
    return nnfw_set_output(session, 0, number(1), inputs[0].data, inputs[0].length);
  }
  abort();
}

int main(void) {
  char line[LINE_BYTES];
  while (fgets(line, sizeof line, stdin)) {
    word_count = 0;
    for (char *word = strtok(line, "\t\n"); word; word = strtok(NULL, "\t\n")) {
      words[word_count++] = word;
    }
    memset(results, 0, sizeof results);
    NNFW_STATUS status = call();
    printf("%d %s\n", (int)status, results);
    fflush(stdout);
  }
  if (session) nnfw_close_session(session);
  for (int i = 0; i < MAX_TENSORS; i++) {
    free(inputs[i].data);
    free(outputs[i].data);
    free(targets[i]);
  }
  return 0;
}
