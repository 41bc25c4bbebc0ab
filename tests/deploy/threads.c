/* Uses several sessions on several threads at once, for ThreadSanitizer to watch.

   Usage: threads INT8_PACKAGE TRAINABLE_PACKAGE. All the threads must get the same results. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nnfw_experimental.h"
#include "nnfw_internal.h"

enum { THREADS = 4, RUNS = 12, MAX_BATCH = 600, IMAGE_BYTES = 9 * 7 * 3, CLASSES = 10 };
#define EXPECT(call, status) \
  if ((call) != status) fprintf(stderr, "line %d: a wrong status\n", __LINE__), abort()
#define CHECK(call) EXPECT(call, NNFW_STATUS_NO_ERROR)

static char **paths;
static int8_t images[MAX_BATCH * IMAGE_BYTES];
static float samples[4 * 6], targets[4 * 3] = {1, 0, 0, 0, 1, 0, 0, 0, 1, 1, 0, 0};
typedef struct {
  int8_t scores[MAX_BATCH * CLASSES];
  float loss;
} Results;

static void unused(nnfw_custom_kernel_params *params, char *options, size_t size) {}

static void infer(Results *results) {
  nnfw_session *session;
  custom_kernel_registration_info registration = {unused};
  CHECK(nnfw_create_session(&session));
  CHECK(nnfw_load_model_from_file(session, paths[1]));
  CHECK(nnfw_set_config(session, "NUM_THREADS", "2"));
  CHECK(nnfw_prepare(session));
  for (int run = 1; run <= RUNS; run++) {
    nnfw_tensorinfo info = {NNFW_TYPE_TENSOR_QUANT8_ASYMM_SIGNED, 4, {50 * run, 9, 7, 3}};
    CHECK(nnfw_set_input_tensorinfo(session, 0, &info));
    CHECK(nnfw_set_input(session, 0, info.dtype, images, sizeof images));
    CHECK(nnfw_set_output(session, 0, info.dtype, results->scores, sizeof results->scores));
    CHECK(nnfw_run(session));
    CHECK(nnfw_run_async(session));
    /* Whatever is called during a run must keep off what that run uses. */
    char message[NNFW_MAX_ERROR_LENGTH];
    CHECK(nnfw_output_tensorinfo(session, 0, &info));
    EXPECT(nnfw_run(session), NNFW_STATUS_INVALID_STATE);
    EXPECT(nnfw_reset_variables(session), NNFW_STATUS_INVALID_STATE);
    EXPECT(nnfw_register_custom_op_info(session, "A", &registration), NNFW_STATUS_INVALID_STATE);
    CHECK(nnfw_get_last_error_message(session, message, sizeof message));
    /* The last run is left for closing to wait for. */
    if (run < RUNS) CHECK(nnfw_await(session));
  }
  CHECK(nnfw_close_session(session));
}

static void train(Results *results) {
  nnfw_session *session;
  CHECK(nnfw_create_session(&session));
  CHECK(nnfw_load_model_from_file(session, paths[2]));
  CHECK(nnfw_train_prepare(session));
  CHECK(nnfw_train_set_input(session, 0, samples, NULL));
  CHECK(nnfw_train_set_expected(session, 0, targets, NULL));
  for (int run = 0; run < RUNS; run++) CHECK(nnfw_train(session, true));
  /* All the threads replace one file, which each must always find whole. */
  CHECK(nnfw_train_export_checkpoint(session, "shared.npz"));
  CHECK(nnfw_train_import_checkpoint(session, "shared.npz"));
  CHECK(nnfw_train(session, false));
  CHECK(nnfw_train_get_loss(session, 0, &results->loss));
  CHECK(nnfw_close_session(session));
}

static void *work(void *results) {
  infer(results);
  train(results);
  return NULL;
}

int main(int argc, char **argv) {
  static Results results[THREADS];
  pthread_t threads[THREADS];
  paths = argv;
  for (size_t i = 0; i < sizeof images; i++) images[i] = (int8_t)(i * 37 % 251);
  for (int i = 0; i < 4 * 6; i++) samples[i] = (float)(i % 5 - 2);
  for (int i = 0; i < THREADS; i++) pthread_create(threads + i, NULL, work, results + i);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  for (int i = 1; i < THREADS; i++) {
    if (memcmp(results, results + i, sizeof *results)) return EXIT_FAILURE;
  }
  fwrite(results->scores, 1, sizeof results->scores, fopen("scores", "wb"));
  return EXIT_SUCCESS;
}
