/* Prepares a session for training, takes its batches, and runs the step or the evaluation.

   Their code is for one batch size. A shorter batch is filled up with copies of weight zero. */
#include "training.h"

#include <math.h>
#include <string.h>

static size_t target_count(const Training *training) { return training->stored.classes.count; }

/* Counts the model's own inputs, which the targets and the samples' weights follow. */
static size_t input_count(const Training *training) {
  return training->stored.evaluation.ports[INPUTS].count - target_count(training) - 1;
}

static size_t sample_bytes(const Tensor *tensor) {
  size_t bytes = tensor->port->item_bytes;
  for (size_t axis = 1; axis < tensor->port->shape.count; axis++) {
    bytes *= (size_t)tensor->shape[axis];
  }
  return bytes;
}

static NNFW_STATUS create_variables(Training *training, Runtime *runtime, Error *error) {
  size_t count = training->stored.variables.count;
  uint8_t **bytes = roundel_allocate(&runtime->package.region, count, sizeof *bytes);
  if (!(training->variables = bytes)) return roundel_out_of_memory(error);
  FOR_EACH(const StoredVariable, variable, training->stored.variables) {
    TRY(roundel_verify(&runtime->package, variable->initial, error));
    *bytes = roundel_variable(&runtime->variables, variable);
    if (!*bytes++) return roundel_out_of_memory(error);
  }
  return OK;
}

static NNFW_STATUS load_graph(nnfw_session *session, Graph *graph, const EntryPoint *entry,
                              size_t threads) {
  Error *error = &session->error;
  TRY(roundel_create_graph(graph, entry, &session->runtime.package.region, error));
  TRY(roundel_load_programs(graph, &session->runtime, threads, error));
  return roundel_prepare_graph(graph, error);
}

/* Makes the functions that describe tensors show the batches of training. */
static void show_batches(nnfw_session *session) {
  Training *training = session->training;
  EntryPoint *entry = &training->shown_entry;
  Graph *graph = &training->shown;
  *entry = training->stored.evaluation;
  *graph = (Graph){.entry = entry};
  for (Side side = INPUTS; side <= OUTPUTS; side++) {
    size_t skipped = side == INPUTS ? 0 : 1;
    size_t count = side == INPUTS ? input_count(training) : target_count(training);
    Tensor *tensors = training->evaluation.tensors[side].items + skipped;
    entry->ports[side].items += skipped;
    entry->ports[side].count = graph->tensors[side].count = count;
    graph->tensors[side].items = tensors;
    size_t batched = side == INPUTS ? count + target_count(training) : count;
    for (size_t i = 0; i < batched; i++) tensors[i].shape[0] = training->info.batch_size;
  }
  session->entry = entry;
  session->graph = graph;
}

static NNFW_STATUS prepare(nnfw_session *session) {
  Training *training = session->training;
  Runtime *runtime = &session->runtime;
  Error *error = &session->error;
  for (Side side = INPUTS; side <= OUTPUTS; side++) {
    FOR_EACH(const Tensor, tensor, session->graph->tensors[side]) {
      if (!roundel_is_converted(tensor)) continue;
      return FAIL(error, "training takes '%s' only in the model's own type and layout",
                  tensor->port->name);
    }
  }
  size_t threads = 1, buffers = input_count(training) + target_count(training);
  TRY(roundel_start_runtime(session, &threads));
  /* These come before the programs, which would make them as zeros. */
  TRY(create_variables(training, runtime, error));
  TRY(load_graph(session, &training->step, &training->stored.step, threads));
  TRY(load_graph(session, &training->evaluation, &training->stored.evaluation, threads));
  training->samples = roundel_allocate(&runtime->package.region, buffers, sizeof(size_t));
  if (!training->samples) return roundel_out_of_memory(error);
  show_batches(session);
  session->state = PREPARED_TO_TRAIN;
  return OK;
}

NNFW_STATUS nnfw_train_prepare(nnfw_session *session) {
  EXPECT_STATE(session, LOADED);
  TRY(roundel_open_training(session));
  NNFW_STATUS status = prepare(session);
  if (status != OK) roundel_unprepare(session);
  return status;
}

void roundel_unprepare_training(Training *training) {
  if (!training) return;
  roundel_unload_programs(&training->step);
  roundel_unload_programs(&training->evaluation);
  roundel_free_tensors(&training->evaluation);
}

static NNFW_STATUS check_index(nnfw_session *session, Side side, uint32_t index) {
  size_t count = session->graph->tensors[side].count;
  if (index < count) return OK;
  return FAIL(&session->error, "there is no %s %u, since training has %zu",
              side == INPUTS ? "input" : "output", index, count);
}

/* Finds the place among the evaluation's inputs of an input, or of the target of an output. */
static NNFW_STATUS find_place(nnfw_session *session, Side side, uint32_t index, size_t *place) {
  TRY(check_index(session, side, index));
  *place = side == INPUTS ? index : input_count(session->training) + index;
  return OK;
}

static NNFW_STATUS describe(nnfw_session *session, Side side, uint32_t index,
                            nnfw_tensorinfo *info) {
  size_t place = 0;
  TRY(find_place(session, side, index, &place));
  Tensor *tensors = session->training->evaluation.tensors[INPUTS].items;
  return roundel_describe(tensors + place, info, &session->error);
}

NNFW_STATUS nnfw_train_input_tensorinfo(nnfw_session *session, uint32_t index,
                                        nnfw_tensorinfo *info) {
  EXPECT_STATE(session, TRAINING);
  EXPECT_POINTER(session, info);
  return describe(session, INPUTS, index, info);
}

NNFW_STATUS nnfw_train_expected_tensorinfo(nnfw_session *session, uint32_t index,
                                           nnfw_tensorinfo *info) {
  EXPECT_STATE(session, TRAINING);
  EXPECT_POINTER(session, info);
  return describe(session, OUTPUTS, index, info);
}

/* Returns the samples that `info` describes, or 0 if they are not a batch of the tensor. */
static size_t count_samples(const Tensor *tensor, const nnfw_tensorinfo *info) {
  if (info->rank < 1 || info->rank > NNFW_MAX_RANK) return 0;
  uint64_t bytes = tensor->port->item_bytes, each = sample_bytes(tensor);
  for (int32_t axis = 0; axis < info->rank; axis++) {
    int32_t size = info->dims[axis];
    if (size < 0 || __builtin_mul_overflow(bytes, (uint64_t)size, &bytes)) return 0;
  }
  /* As in ONE, a whole batch may have any shape. */
  if (bytes == each * (uint64_t)tensor->shape[0]) return (size_t)tensor->shape[0];
  bool is_short = info->dims[0] < tensor->shape[0] && bytes == each * (uint64_t)info->dims[0];
  return is_short ? (size_t)info->dims[0] : 0;
}

static NNFW_STATUS set_batch(nnfw_session *session, Side side, uint32_t index, const void *data,
                             const nnfw_tensorinfo *info) {
  Training *training = session->training;
  size_t place = 0, samples = training->info.batch_size;
  TRY(find_place(session, side, index, &place));
  Tensor *tensor = training->evaluation.tensors[INPUTS].items + place;
  const Port *port = tensor->port;
  if (info) {
    NNFW_TYPE type = NNFW_TYPE_TENSOR_FLOAT32;
    TRY(roundel_type_named(port->dtype, &type, &session->error));
    samples = info->dtype == type ? count_samples(tensor, info) : 0;
  }
  if (!samples) {
    return FAIL(&session->error, "'%s' takes 1 to %u samples, each of %zu %s values", port->name,
                training->info.batch_size, sample_bytes(tensor) / port->item_bytes, port->dtype);
  }
  tensor->data = (void *)data;
  training->samples[place] = samples;
  return OK;
}

NNFW_STATUS nnfw_train_set_input(nnfw_session *session, uint32_t index, const void *input,
                                 const nnfw_tensorinfo *info) {
  EXPECT_POINTER(session, input);
  EXPECT_STATE(session, TRAINING);
  return set_batch(session, INPUTS, index, input, info);
}

NNFW_STATUS nnfw_train_set_expected(nnfw_session *session, uint32_t index, const void *expected,
                                    const nnfw_tensorinfo *info) {
  EXPECT_POINTER(session, expected);
  EXPECT_STATE(session, TRAINING);
  return set_batch(session, OUTPUTS, index, expected, info);
}

NNFW_STATUS nnfw_train_set_output(nnfw_session *session, uint32_t index, NNFW_TYPE type,
                                  void *buffer, size_t length) {
  (void)type;
  EXPECT_STATE(session, TRAINING);
  TRY(check_index(session, OUTPUTS, index));
  Tensor *output = session->graph->tensors[OUTPUTS].items + index;
  if (!buffer && length) {
    return FAIL(&session->error, "the buffer of output '%s' is null, but its length is not 0",
                output->port->name);
  }
  output->data = buffer;
  output->length = length;
  return OK;
}

static NNFW_STATUS check_classes(const Tensor *target, size_t samples, int64_t classes,
                                 Error *error) {
  for (size_t at = 0; classes && at < samples * sample_bytes(target); at += sizeof(int32_t)) {
    int32_t number;
    memcpy(&number, (const uint8_t *)target->data + at, sizeof number);
    if (number < 0 || number >= classes) {
      return FAIL(error, "'%s' holds the class %d, but the model has %lld", target->port->name,
                  number, (long long)classes);
    }
  }
  return OK;
}

/* Checks all the buffers first, so that a call which is refused changes no weight. */
static NNFW_STATUS check_batch(nnfw_session *session, bool needs_targets) {
  Training *training = session->training;
  Error *error = &session->error;
  const Tensor *tensors = training->evaluation.tensors[INPUTS].items;
  size_t inputs = input_count(training), samples = training->samples[0];
  for (size_t i = 0; i < inputs + (needs_targets ? target_count(training) : 0); i++) {
    if (!tensors[i].data) {
      return FAIL(error, "'%s' has no buffer; call nnfw_train_set_%s", tensors[i].port->name,
                  i < inputs ? "input" : "expected");
    }
    if (training->samples[i] != samples) {
      return FAIL(error, "'%s' has %zu samples, but '%s' has %zu", tensors[i].port->name,
                  training->samples[i], tensors[0].port->name, samples);
    }
    if (i >= inputs) {
      TRY(check_classes(tensors + i, samples, training->stored.classes.items[i - inputs], error));
    }
  }
  FOR_EACH(const Tensor, output, training->shown.tensors[OUTPUTS]) {
    size_t needed = samples * sample_bytes(output);
    if (!output->data || output->length >= needed) continue;
    return roundel_fail(error, NNFW_STATUS_INSUFFICIENT_OUTPUT_SIZE,
                        "output '%s' needs %zu bytes, but its buffer has %zu", output->port->name,
                        needed, output->length);
  }
  return OK;
}

/* Returns whether there is a target for every sample of every output. */
static bool has_targets(const Training *training) {
  const size_t *samples = training->samples + input_count(training);
  for (size_t i = 0; i < target_count(training); i++) {
    if (samples[i] != training->samples[0]) return false;
  }
  return true;
}

/* Puts in a slot the library's own buffer for a tensor, in the shape that the code was made for. */
static NNFW_STATUS stage(Tensor *tensor, int64_t *slot, Error *error) {
  uint64_t bytes = (uint64_t)tensor->port->shape.items[0] * sample_bytes(tensor);
  if (!roundel_reserve_buffer(&tensor->staging, bytes, false)) return roundel_out_of_memory(error);
  *slot = AS_SLOT(tensor->staging.data);
  return OK;
}

/* Fills the slots of the inputs, the targets and the samples' weights. */
static NNFW_STATUS bind_batch(Training *training, bool with_targets, int64_t *slots, Error *error) {
  size_t samples = training->samples[0], batch = training->stored.batch_size;
  size_t inputs = input_count(training), last = inputs + target_count(training);
  Tensor *tensors = training->evaluation.tensors[INPUTS].items;
  for (size_t i = 0; i < last; i++) {
    const uint8_t *data = i < inputs || with_targets ? tensors[i].data : NULL;
    slots[i] = AS_SLOT(data);
    if (data && samples == batch) continue;
    TRY(stage(tensors + i, slots + i, error));
    size_t each = sample_bytes(tensors + i);
    for (size_t row = 0; data && row < batch; row++) {
      memcpy(tensors[i].staging.data + row * each, data + row % samples * each, each);
    }
  }
  TRY(stage(tensors + last, slots + last, error));
  bool is_sum = training->info.loss_info.reduction_type == NNFW_TRAIN_LOSS_REDUCTION_SUM;
  float *weights = (float *)tensors[last].staging.data;
  float weight = is_sum ? 1 : (float)(1 / (double)samples);
  for (size_t row = 0; row < batch; row++) weights[row] = row < samples ? weight : 0;
  return OK;
}

static const float *losses_of(const Training *training) {
  return (const float *)training->evaluation.tensors[OUTPUTS].items->staging.data;
}

NNFW_STATUS nnfw_train(nnfw_session *session, bool update_weights) {
  EXPECT_STATE(session, TRAINING);
  Training *training = session->training;
  Error *error = &session->error;
  bool with_targets = update_weights || has_targets(training);
  bool learns = update_weights && training->info.num_of_trainable_ops != NNFW_TRAIN_TRAINABLE_NONE;
  TRY(check_batch(session, with_targets));
  Program *program = (learns ? &training->step : &training->evaluation)->ready;
  TRY(bind_batch(training, with_targets, program->table, error));
  int64_t *slot = program->table + training->evaluation.tensors[INPUTS].count;
  if (learns) *slot++ = AS_SLOT(&training->info.learning_rate);
  FOR_EACH(Tensor, output, training->evaluation.tensors[OUTPUTS]) TRY(stage(output, slot++, error));
  TRY(roundel_begin_trace(session, program));
  training->has_losses = false;
  int32_t status = program->run(program->table);
  if (status) return roundel_run_failed(program, status, error);
  FOR_EACH(Tensor, output, training->shown.tensors[OUTPUTS]) {
    size_t bytes = training->samples[0] * sample_bytes(output);
    if (output->data) memcpy(output->data, output->staging.data, bytes);
  }
  training->has_losses = with_targets;
  session->state = TRAINED;
  for (size_t i = 0; with_targets && i < target_count(training); i++) {
    if (isfinite(losses_of(training)[i])) continue;
    return FAIL(error, "the loss is NaN or infinite; lower the learning rate, or scale the data");
  }
  return roundel_write_trace(session, program);
}

NNFW_STATUS nnfw_train_get_loss(nnfw_session *session, uint32_t index, float *loss) {
  EXPECT_POINTER(session, loss);
  EXPECT_STATE(session, TRAINED);
  TRY(check_index(session, OUTPUTS, index));
  if (!session->training->has_losses) {
    return FAIL(&session->error, "there is no loss, since the last nnfw_train failed or lacked "
                                 "a target for some sample; call nnfw_train_set_expected");
  }
  *loss = losses_of(session->training)[index];
  return OK;
}
