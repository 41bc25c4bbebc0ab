/* Runs the chosen graph, at once or on another thread.

   Only the generated code runs on that thread. All that comes before and after it is done by the
   caller's, so the session needs no lock. */
#include "session.h"

#include <string.h>

static bool overlaps(const Tensor *a, const Tensor *b) {
  uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
  return first < second ? second - first < a->length : first - second < b->length;
}

/* A program may write an output in its buffer while it still reads the inputs. */
static bool can_write_directly(const Graph *graph, const Tensor *output) {
  FOR_EACH(const Tensor, input, graph->tensors[INPUTS]) {
    if (overlaps(input, output)) return false;
  }
  FOR_EACH(const Tensor, other, graph->tensors[OUTPUTS]) {
    if (other != output && overlaps(other, output)) return false;
  }
  return output->data && !roundel_is_converted(output);
}

static NNFW_STATUS check_length(nnfw_session *session, const Tensor *tensor, Side side) {
  Error *error = &session->error;
  const char *role = side == INPUTS ? "input" : "output";
  unsigned long long needed = roundel_buffer_bytes(tensor);
  if (needed <= tensor->length) return OK;
  if (!tensor->data) {
    if (side == OUTPUTS && session->allocates_outputs) return OK;
    return FAIL(error, "%s '%s' has no buffer; call nnfw_set_%s", role, tensor->port->name, role);
  }
  NNFW_STATUS status = side == INPUTS ? NNFW_STATUS_ERROR : NNFW_STATUS_INSUFFICIENT_OUTPUT_SIZE;
  return roundel_fail(error, status, "%s '%s' needs %llu bytes of %s, but its buffer has %zu",
                      role, tensor->port->name, needed,
                      tensor->holds_floats ? "float32" : tensor->port->dtype, tensor->length);
}

/* Puts in a slot the address of the library's own buffer for the model's form of a tensor. */
static NNFW_STATUS stage(Tensor *tensor, int64_t *slot, Error *error) {
  if (!roundel_reserve_buffer(&tensor->staging, roundel_model_bytes(tensor), false)) {
    return roundel_out_of_memory(error);
  }
  *slot = AS_SLOT(tensor->staging.data);
  return OK;
}

static NNFW_STATUS begin_run(nnfw_session *session) {
  Graph *graph = session->graph;
  Error *error = &session->error;
  FOR_EACH(Tensor, output, graph->tensors[OUTPUTS]) output->result = NULL;
  TRY(roundel_prepare_graph(graph, error));
  int64_t *slot = graph->ready->table;
  FOR_EACH(Tensor, input, graph->tensors[INPUTS]) {
    TRY(check_length(session, input, INPUTS));
    *slot = AS_SLOT(input->data);
    if (!input->data || roundel_is_converted(input)) {
      TRY(stage(input, slot, error));
      TRY(roundel_convert(input, INPUTS, input->data, input->staging.data,
                          &session->runtime.support, error));
    }
    slot++;
  }
  const int64_t *is_data_sized = graph->ready->stored.data_sized_outputs.items;
  FOR_EACH(Tensor, output, graph->tensors[OUTPUTS]) {
    if (!*is_data_sized++) {
      TRY(check_length(session, output, OUTPUTS));
      *slot = AS_SLOT(output->data);
      if (!can_write_directly(graph, output)) TRY(stage(output, slot, error));
    }
    slot++;
  }
  return roundel_begin_trace(session, graph->ready);
}

static void *execute(void *argument) {
  nnfw_session *session = argument;
  Program *program = session->graph->ready;
  session->run_status = program->run(program->table);
  return NULL;
}

/* Brings an output from where the program wrote it to where the application will look. */
static NNFW_STATUS deliver(nnfw_session *session, Tensor *output, const void *written) {
  Error *error = &session->error;
  void *destination = output->data;
  TRY(check_length(session, output, OUTPUTS));
  if (!destination && (!written || roundel_is_converted(output))) {
    if (!roundel_reserve_buffer(&output->own, roundel_buffer_bytes(output), false)) {
      return roundel_out_of_memory(error);
    }
    destination = output->own.data;
  }
  if (destination && destination != written) {
    TRY(roundel_convert(output, OUTPUTS, written, destination, &session->runtime.support, error));
  }
  output->result = destination ? destination : written;
  return OK;
}

static NNFW_STATUS finish_run(nnfw_session *session) {
  Graph *graph = session->graph;
  Program *program = graph->ready;
  if (session->run_status) return roundel_run_failed(program, session->run_status, &session->error);
  roundel_read_output_shapes(graph, true);
  const int64_t *slot = program->table + graph->tensors[INPUTS].count;
  FOR_EACH(Tensor, output, graph->tensors[OUTPUTS]) {
    TRY(deliver(session, output, (const void *)(uintptr_t)*slot++));
  }
  session->state = FINISHED;
  return roundel_write_trace(session, program);
}

NNFW_STATUS nnfw_run(nnfw_session *session) {
  EXPECT_STATE(session, READY);
  TRY(begin_run(session));
  execute(session);
  return finish_run(session);
}

NNFW_STATUS nnfw_run_async(nnfw_session *session) {
  EXPECT_STATE(session, READY);
  TRY(begin_run(session));
  int failure = pthread_create(&session->thread, NULL, execute, session);
  if (failure) return FAIL(&session->error, "cannot start a thread: %s", strerror(failure));
  session->state = RUNNING;
  return OK;
}

NNFW_STATUS nnfw_await(nnfw_session *session) {
  EXPECT_STATE(session, ANY_STATE);
  if (session->state != RUNNING) {
    return FAIL(&session->error, "nnfw_await can be called only after nnfw_run_async");
  }
  pthread_join(session->thread, NULL);
  session->state = PREPARED;
  return finish_run(session);
}
