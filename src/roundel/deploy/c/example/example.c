/* Runs a compiled package once, on inputs of zeros, and prints the shapes of its outputs.

   Usage: example PACKAGE */
#include <stdio.h>
#include <stdlib.h>

#include <nnfw.h>
#include <nnfw_experimental.h>
#include <nnfw_internal.h>

static nnfw_session *session;

static void check(NNFW_STATUS status) {
  if (status == NNFW_STATUS_NO_ERROR) return;
  char message[NNFW_MAX_ERROR_LENGTH] = "";
  nnfw_get_last_error_message(session, message, sizeof message);
  printf("failed with status %d: %s\n", (int)status, message);
  exit(EXIT_FAILURE);
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s PACKAGE\n", argv[0]);
    return EXIT_FAILURE;
  }
  check(nnfw_create_session(&session));
  check(nnfw_load_model_from_file(session, argv[1]));
  check(nnfw_set_config(session, "NUM_THREADS", "2"));
  check(nnfw_set_prepare_config(session, NNFW_ENABLE_INTERNAL_OUTPUT_ALLOC, "true"));
  check(nnfw_prepare(session));

  uint32_t input_count, output_count;
  check(nnfw_input_size(session, &input_count));
  check(nnfw_output_size(session, &output_count));
  void **inputs = calloc(input_count + 1, sizeof *inputs);
  if (!inputs) return EXIT_FAILURE;
  for (uint32_t i = 0; i < input_count; i++) {
    nnfw_tensorinfo info;
    check(nnfw_input_tensorinfo(session, i, &info));
    size_t bytes = 16; /* No type has larger elements, and a buffer may be longer than needed. */
    for (int32_t axis = 0; axis < info.rank; axis++) {
      if (info.dims[axis] < 0) info.dims[axis] = 1; /* The application chooses dynamic sizes. */
      bytes *= (size_t)info.dims[axis];
    }
    check(nnfw_set_input_tensorinfo(session, i, &info));
    inputs[i] = calloc(bytes, 1);
    check(nnfw_set_input(session, i, info.dtype, inputs[i], bytes));
  }

  check(nnfw_run(session));
  for (uint32_t i = 0; i < output_count; i++) {
    nnfw_tensorinfo info;
    const void *values;
    check(nnfw_get_output(session, i, &info, &values));
    printf("output %u has the shape [", (unsigned)i);
    for (int32_t axis = 0; axis < info.rank; axis++) printf(axis ? ", %d" : "%d", info.dims[axis]);
    printf("]\n");
  }

  check(nnfw_close_session(session));
  for (uint32_t i = 0; i < input_count; i++) free(inputs[i]);
  free(inputs);
  return EXIT_SUCCESS;
}
