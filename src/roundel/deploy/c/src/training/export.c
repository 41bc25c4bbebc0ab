/* Writes the trained model from the package's template, and replaces files atomically. */
#include "training.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { TEMPORARY_NAMES = 1000 };

static NNFW_STATUS check_finite(const Training *training, Error *error) {
  uint8_t *const *bytes = training->variables;
  FOR_EACH(const CheckpointArray, array, training->stored.checkpoint_arrays) {
    const float *values = (const float *)bytes[array->variable];
    size_t count = training->stored.variables.items[array->variable].size / sizeof *values;
    for (size_t i = 0; i < count; i++) {
      if (isfinite(values[i])) continue;
      return FAIL(error, "nothing is written, since %s holds NaN or infinity; import a checkpoint",
                  array->entry);
    }
  }
  return OK;
}

static NNFW_STATUS cannot_write(const char *path, Error *error) {
  return FAIL(error, "cannot write %s: %s", path, strerror(errno));
}

/* Creates a new file in the folder of `path`. Returns its descriptor, or -1. */
static int create_beside(const char *path, char *name, size_t size, mode_t mode) {
  const char *slash = strrchr(path, '/');
  int folder_bytes = slash ? (int)(slash + 1 - path) : 0;
  for (int number = 0; number < TEMPORARY_NAMES; number++) {
    snprintf(name, size, "%.*s.roundel-%d-%d.tmp", folder_bytes, path, (int)getpid(), number);
    int descriptor = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (descriptor >= 0 || errno != EEXIST) return descriptor;
  }
  return -1;
}

NNFW_STATUS roundel_export(nnfw_session *session, const char *path, FileWriter write) {
  Error *error = &session->error;
  TRY(check_finite(session->training, error));
  char resolved[MAX_PATH_BYTES], temporary[MAX_PATH_BYTES + 64];
  if (strnlen(path, MAX_PATH_BYTES) == MAX_PATH_BYTES) {
    return FAIL(error, "the path has over %d bytes", MAX_PATH_BYTES - 1);
  }
  /* A file that is replaced keeps its permissions, and a link keeps pointing at it. */
  struct stat earlier;
  bool exists = !stat(path, &earlier);
  if (exists && !S_ISREG(earlier.st_mode)) return FAIL(error, "%s is not a regular file", path);
  if (exists && (access(path, W_OK) || !realpath(path, resolved))) return cannot_write(path, error);
  const char *target = exists ? resolved : path;
  int descriptor = create_beside(target, temporary, sizeof temporary, exists ? 0600 : 0666);
  if (descriptor < 0) return cannot_write(path, error);
  if (exists) fchmod(descriptor, earlier.st_mode & 0777);
  FILE *file = fdopen(descriptor, "wb");
  NNFW_STATUS status = file ? write(session, file) : cannot_write(path, error);
  /* Without a sync, a loss of power could leave the new name on an unwritten file. */
  if (status == OK && (fflush(file) || ferror(file) || fsync(descriptor))) {
    status = cannot_write(path, error);
  }
  if ((file ? fclose(file) : close(descriptor)) && status == OK) status = cannot_write(path, error);
  if (status == OK && rename(temporary, target)) status = cannot_write(path, error);
  if (status != OK) unlink(temporary);
  return status;
}

static NNFW_STATUS write_template(nnfw_session *session, Template pieces, FILE *file) {
  const Training *training = session->training;
  FOR_EACH(const Piece, piece, pieces) {
    if (piece->source >= 0) {
      size_t size = training->stored.variables.items[piece->source].size;
      fwrite(training->variables[piece->source], 1, size, file);
    } else if (piece->source == LEARNING_RATE) {
      fwrite(&training->info.learning_rate, 1, sizeof training->info.learning_rate, file);
    } else if (piece->source == REDUCTION) {
      fputc(training->info.loss_info.reduction_type == NNFW_TRAIN_LOSS_REDUCTION_SUM, file);
    } else {
      TRY(roundel_verify(&session->runtime.package, piece->content, &session->error));
      fwrite(piece->content.data, 1, piece->content.size, file);
    }
  }
  return OK;
}

static NNFW_STATUS write_circle(nnfw_session *session, FILE *file) {
  return write_template(session, session->training->stored.circle, file);
}

static NNFW_STATUS write_circle_plus(nnfw_session *session, FILE *file) {
  return write_template(session, session->training->stored.circle_plus, file);
}

NNFW_STATUS nnfw_train_export_circle(nnfw_session *session, const char *path) {
  EXPECT_POINTER(session, path);
  EXPECT_STATE(session, TRAINED);
  return roundel_export(session, path, write_circle);
}

NNFW_STATUS nnfw_train_export_circleplus(nnfw_session *session, const char *path) {
  EXPECT_POINTER(session, path);
  EXPECT_STATE(session, TRAINING);
  if (!session->training->stored.circle_plus.count) {
    return FAIL(&session->error, "CIRCLE_TRAINING metadata cannot hold this package's loss, "
                                 "momentum or choice of layers; use nnfw_train_export_circle");
  }
  return roundel_export(session, path, write_circle_plus);
}
