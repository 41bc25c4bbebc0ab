/* Gets and sets the settings of training, and refuses those that the package has no code for. */
#include "training.h"

#include <math.h>
#include <string.h>

/* The names of the API's losses and optimizers, by their numbers. */
static const char *const LOSSES[] = {"", "mean_squared_error", "categorical_crossentropy"};
static const char *const OPTIMIZERS[] = {"", "sgd", "adam"};

/* Returns 0, which stands for undefined, if the API has no number for the name. */
static unsigned number_of(const char *const names[3], const char *name) {
  return !strcmp(name, names[1]) ? 1 : !strcmp(name, names[2]) ? 2 : 0;
}

static nnfw_train_info compiled_settings(const StoredTraining *stored) {
  int32_t trained = (int32_t)stored->fewest_trained;
  if (!trained) trained = NNFW_TRAIN_TRAINABLE_INCORRECT_STATE;
  if (stored->most_trained == stored->operators) trained = NNFW_TRAIN_TRAINABLE_ALL;
  bool is_sum = !strcmp(stored->reduction, "sum");
  return (nnfw_train_info){
      .learning_rate = stored->learning_rate,
      .batch_size = (uint32_t)stored->batch_size,
      .loss_info.loss = (NNFW_TRAIN_LOSS)number_of(LOSSES, stored->loss),
      .loss_info.reduction_type =
          is_sum ? NNFW_TRAIN_LOSS_REDUCTION_SUM : NNFW_TRAIN_LOSS_REDUCTION_SUM_OVER_BATCH_SIZE,
      .opt = (NNFW_TRAIN_OPTIMIZER)number_of(OPTIMIZERS, stored->optimizer),
      .num_of_trainable_ops = trained};
}

NNFW_STATUS roundel_open_training(nnfw_session *session) {
  Package *package = &session->runtime.package;
  Error *error = &session->error;
  if (session->training) return OK;
  if (!package->training.size) {
    return FAIL(error, "the package has no training step, and making one needs a compiler; "
                       "run roundel compile with --train");
  }
  Training *training = roundel_allocate(&package->region, 1, sizeof *training);
  if (!training) return roundel_out_of_memory(error);
  TRY(roundel_read_training(package, &training->stored, error));
  training->info = compiled_settings(&training->stored);
  session->training = training;
  return OK;
}

NNFW_STATUS nnfw_train_get_traininfo(nnfw_session *session, nnfw_train_info *info) {
  EXPECT_STATE(session, HAS_MODEL);
  EXPECT_POINTER(session, info);
  TRY(roundel_open_training(session));
  *info = session->training->info;
  return OK;
}

static NNFW_STATUS check_choice(const char *what, const char *const names[3], unsigned wanted,
                                const char *compiled, Error *error) {
  if (wanted == number_of(names, compiled)) return OK;
  if (wanted < 1 || wanted > 2) return FAIL(error, "there is no %s %u", what, wanted);
  return FAIL(error,
              "the package's %s is %s, and another needs a compiler; "
              "run roundel compile with --train --%s %s",
              what, compiled, what, names[wanted]);
}

static NNFW_STATUS check_trained_operators(const StoredTraining *stored, int32_t wanted,
                                           Error *error) {
  if (!wanted || wanted == compiled_settings(stored).num_of_trainable_ops) return OK;
  size_t count = wanted == NNFW_TRAIN_TRAINABLE_ALL ? stored->operators : (size_t)wanted;
  if (count > stored->operators) {
    return FAIL(error, "cannot train the last %d of %zu operators", wanted, stored->operators);
  }
  if (stored->fewest_trained <= count && count <= stored->most_trained) return OK;
  return FAIL(error,
              "the package trains other weights than those of the last %zu operators, and a change "
              "needs a compiler; run roundel compile with --train, and --last for some layers only",
              count);
}

NNFW_STATUS nnfw_train_set_traininfo(nnfw_session *session, const nnfw_train_info *info) {
  EXPECT_STATE(session, LOADED);
  EXPECT_POINTER(session, info);
  TRY(roundel_open_training(session));
  Training *training = session->training;
  const StoredTraining *stored = &training->stored;
  Error *error = &session->error;
  unsigned reduction = info->loss_info.reduction_type;
  if (!isfinite(info->learning_rate) || info->learning_rate < 0) {
    return FAIL(error, "the learning rate is %g, but must be 0 or more", info->learning_rate);
  }
  if (reduction < 1 || reduction > 2) return FAIL(error, "there is no reduction %u", reduction);
  if (!info->batch_size) return FAIL(error, "the batch size is 0");
  if (info->batch_size > stored->batch_size) {
    return FAIL(error,
                "the package takes batches of up to %zu, and larger ones need a compiler; "
                "run roundel compile with --train --batch-size %u",
                stored->batch_size, info->batch_size);
  }
  TRY(check_choice("loss", LOSSES, info->loss_info.loss, stored->loss, error));
  TRY(check_choice("optimizer", OPTIMIZERS, info->opt, stored->optimizer, error));
  TRY(check_trained_operators(stored, info->num_of_trainable_ops, error));
  training->info = *info;
  return OK;
}
