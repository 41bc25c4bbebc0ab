/* The state of a session that trains. All its memory but the buffers is in the package's region. */
#ifndef ROUNDEL_TRAINING_H
#define ROUNDEL_TRAINING_H

#include "../session.h"

struct Training {
  StoredTraining stored;
  nnfw_train_info info;
  /* The tensors of the evaluation hold the application's buffers, for the step too. */
  Graph step, evaluation;
  /* The part of the evaluation that the application sees: the model's own inputs and outputs. */
  EntryPoint shown_entry;
  Graph shown;
  /* The bytes of each of `stored.variables`. */
  uint8_t **variables;
  /* The samples in the buffer of each input, and then of each target. */
  size_t *samples;
  /* Whether the last call of nnfw_train had targets, and so gave losses. */
  bool has_losses;
};

/* settings.c */

/* Reads the package's record of training on first use. Fails if it has none. */
NNFW_STATUS roundel_open_training(nnfw_session *session);

/* export.c */

/* Writes to a file, whose stream keeps any error of writing. */
typedef NNFW_STATUS (*FileWriter)(nnfw_session *session, FILE *file);
/* Writes a file whole or not at all, unless some variable is NaN or infinite. */
NNFW_STATUS roundel_export(nnfw_session *session, const char *path, FileWriter write);

#endif
