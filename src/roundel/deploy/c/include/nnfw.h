/* Roundel's C API, which runs compiled packages. It is compatible with ONE's nnfw API.

   A session goes through these states, and a call in the wrong one gives INVALID_STATE:
     created --load_model_from_file--> loaded --prepare--> prepared --run_async--> running
   One thread at a time may use a session. Different sessions are independent. */
#ifndef ROUNDEL_NNFW_H
#define ROUNDEL_NNFW_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NNFW_MAX_RANK (6)

typedef struct nnfw_session nnfw_session;

typedef enum {
  NNFW_TYPE_TENSOR_FLOAT32 = 0,
  NNFW_TYPE_TENSOR_INT32 = 1,
  NNFW_TYPE_TENSOR_QUANT8_ASYMM = 2, /* uint8 */
  NNFW_TYPE_TENSOR_BOOL = 3,
  NNFW_TYPE_TENSOR_UINT8 = 4,
  NNFW_TYPE_TENSOR_INT64 = 5,
  NNFW_TYPE_TENSOR_QUANT8_ASYMM_SIGNED = 6, /* int8 */
  NNFW_TYPE_TENSOR_QUANT16_SYMM_SIGNED = 7, /* int16 */
  /* Only Roundel has these. */
  NNFW_TYPE_TENSOR_FLOAT16 = 100,
  NNFW_TYPE_TENSOR_FLOAT64 = 101,
  NNFW_TYPE_TENSOR_UINT16 = 102,
  NNFW_TYPE_TENSOR_UINT32 = 103,
  NNFW_TYPE_TENSOR_UINT64 = 104,
  NNFW_TYPE_TENSOR_COMPLEX64 = 105,
  NNFW_TYPE_TENSOR_COMPLEX128 = 106
} NNFW_TYPE;

typedef enum {
  NNFW_STATUS_NO_ERROR = 0,
  NNFW_STATUS_ERROR = 1,
  NNFW_STATUS_UNEXPECTED_NULL = 2,
  NNFW_STATUS_INVALID_STATE = 3,
  NNFW_STATUS_OUT_OF_MEMORY = 4,
  NNFW_STATUS_INSUFFICIENT_OUTPUT_SIZE = 5,
  NNFW_STATUS_DEPRECATED_API = 6
} NNFW_STATUS;

typedef enum {
  NNFW_LAYOUT_NONE = 0,
  NNFW_LAYOUT_CHANNELS_LAST = 1,
  NNFW_LAYOUT_CHANNELS_FIRST = 2
} NNFW_LAYOUT;

typedef enum { NNFW_INFO_ID_VERSION = 0 } NNFW_INFO_ID;

typedef struct nnfw_tensorinfo {
  NNFW_TYPE dtype;
  int32_t rank;
  int32_t dims[NNFW_MAX_RANK]; /* A size that is not known yet is -1. */
} nnfw_tensorinfo;

NNFW_STATUS nnfw_create_session(nnfw_session **session);

/* Waits for any asynchronous run, stops the session's threads and frees it. */
NNFW_STATUS nnfw_close_session(nnfw_session *session);

/* Loads the folder that `roundel compile` wrote. A package is code: load only what you trust.
   Given a model such as m.tflite, this loads m.tflite.nnpkg if that was compiled from it. */
NNFW_STATUS nnfw_load_model_from_file(nnfw_session *session, const char *path);

/* Gives an input its shape, before or after nnfw_prepare. The type is ignored. */
NNFW_STATUS nnfw_set_input_tensorinfo(nnfw_session *session, uint32_t index,
                                      const nnfw_tensorinfo *tensor_info);

/* Checks and maps the code and the weights for this CPU, and allocates the model's memory. */
NNFW_STATUS nnfw_prepare(nnfw_session *session);

NNFW_STATUS nnfw_run(nnfw_session *session);

/* Starts a run on another thread. Leave the buffers alone until nnfw_await has returned. */
NNFW_STATUS nnfw_run_async(nnfw_session *session);

/* Waits for the run that nnfw_run_async started, and returns its status. */
NNFW_STATUS nnfw_await(nnfw_session *session);

/* These lend a buffer of `length` bytes to every later run of a prepared session. If `type` is
   FLOAT32 and the tensor is quantized, the buffer holds floats. */
NNFW_STATUS nnfw_set_input(nnfw_session *session, uint32_t index, NNFW_TYPE type,
                           const void *buffer, size_t length);
NNFW_STATUS nnfw_set_output(nnfw_session *session, uint32_t index, NNFW_TYPE type, void *buffer,
                            size_t length);

/* These count the inputs and the outputs. */
NNFW_STATUS nnfw_input_size(nnfw_session *session, uint32_t *number);
NNFW_STATUS nnfw_output_size(nnfw_session *session, uint32_t *number);

/* With CHANNELS_FIRST, the buffer of a rank-4 tensor is NCHW and the model's tensor is NHWC. */
NNFW_STATUS nnfw_set_input_layout(nnfw_session *session, uint32_t index, NNFW_LAYOUT layout);
NNFW_STATUS nnfw_set_output_layout(nnfw_session *session, uint32_t index, NNFW_LAYOUT layout);

/* An output's shape is known once the session is prepared and the inputs' shapes are known or, if
   it depends on data, after a run. */
NNFW_STATUS nnfw_input_tensorinfo(nnfw_session *session, uint32_t index,
                                  nnfw_tensorinfo *tensor_info);
NNFW_STATUS nnfw_output_tensorinfo(nnfw_session *session, uint32_t index,
                                   nnfw_tensorinfo *tensor_info);

/* Takes ONE's names, as in "acl_cl;cpu". nnfw_prepare fails unless one of them runs on the CPU. */
NNFW_STATUS nnfw_set_available_backends(nnfw_session *session, const char *backends);

/* Chooses the folder for traces, before a model is loaded. The default is the current one. */
NNFW_STATUS nnfw_set_workspace(nnfw_session *session, const char *dir);

/* Gives NNFW_VERSION. The session may be null. */
NNFW_STATUS nnfw_query_info_u32(nnfw_session *session, NNFW_INFO_ID id, uint32_t *val);

/* Copies the reason for the session's last failure. If `length` is too small, the text is cut
   short and the status is INSUFFICIENT_OUTPUT_SIZE. */
#define NNFW_MAX_ERROR_LENGTH (2048)
NNFW_STATUS nnfw_get_last_error_message(nnfw_session *session, char *buffer, size_t length);

/* As in ONE, these only return DEPRECATED_API. */
NNFW_STATUS nnfw_apply_tensorinfo(nnfw_session *session, uint32_t index,
                                  nnfw_tensorinfo tensor_info);
NNFW_STATUS nnfw_set_op_backend(nnfw_session *session, const char *op, const char *backend);

#ifdef __cplusplus
}
#endif

#endif
