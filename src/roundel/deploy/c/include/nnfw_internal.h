/* The functions of ONE's internal header. The library also has them under their C++ names. */
#ifndef ROUNDEL_NNFW_INTERNAL_H
#define ROUNDEL_NNFW_INTERNAL_H

#include "nnfw.h"

#ifdef __cplusplus
extern "C" {
#endif

/* These take NUM_THREADS or TRACING_MODE, in a session that is loaded and not yet prepared. */
NNFW_STATUS nnfw_set_config(nnfw_session *session, const char *key, const char *value);
/* This also takes BACKENDS, and TARGET for the instruction set that was picked. */
NNFW_STATUS nnfw_get_config(nnfw_session *session, const char *key, char *value, size_t value_size);

/* Gives an output of the last run, which stays valid until the session is next run or resized.
   It needs NNFW_ENABLE_INTERNAL_OUTPUT_ALLOC. */
NNFW_STATUS nnfw_get_output(nnfw_session *session, uint32_t index, nnfw_tensorinfo *out_info,
                            const void **out_buffer);

/* This fails, since a model needs a compiler. */
NNFW_STATUS nnfw_load_circle_from_buffer(nnfw_session *session, uint8_t *buffer, size_t size);

/* Writes the trained model with the settings of training, as CIRCLE_TRAINING metadata. */
NNFW_STATUS nnfw_train_export_circleplus(nnfw_session *session, const char *file_path);

#ifdef __cplusplus
}
#endif

#endif
