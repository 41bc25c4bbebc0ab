/* The functions of ONE's API that only fail, each with its reason. */
#include "session.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static NNFW_STATUS refuse(nnfw_session *session, NNFW_STATUS status, const char *function,
                          const char *reason) {
  if (status != NNFW_STATUS_DEPRECATED_API) TRY(roundel_expect_state(session, ANY_STATE, function));
  return roundel_fail(session ? &session->error : NULL, status, "%s %s", function, reason);
}

#define FAILS(name, parameters, status, reason) \
  NNFW_STATUS name parameters { return refuse(session, status, #name, reason); }
#define DEPRECATED(name, ...) \
  FAILS(name, (__VA_ARGS__), NNFW_STATUS_DEPRECATED_API, "is deprecated, and does nothing")
#define NEEDS_COMPILER(name, ...)                                                            \
  FAILS(name, (__VA_ARGS__), NNFW_STATUS_ERROR,                                              \
        "needs a compiler on the device, which this library lacks; run roundel quantize or " \
        "roundel compile on a computer, and load the package")

DEPRECATED(nnfw_apply_tensorinfo, nnfw_session *session, uint32_t index, nnfw_tensorinfo info)
DEPRECATED(nnfw_set_op_backend, nnfw_session *session, const char *op, const char *backend)
DEPRECATED(nnfw_prepare_pipeline, nnfw_session *session, const char *path)
DEPRECATED(nnfw_push_pipeline_input, nnfw_session *session, void *inputs, void *lengths)
DEPRECATED(nnfw_pop_pipeline_output, nnfw_session *session, void *outputs)

NEEDS_COMPILER(nnfw_load_circle_from_buffer, nnfw_session *session, uint8_t *buffer, size_t size)
NEEDS_COMPILER(nnfw_set_quantization_type, nnfw_session *session, NNFW_QUANTIZE_TYPE type)
NEEDS_COMPILER(nnfw_set_quantized_model_path, nnfw_session *session, const char *path)
NEEDS_COMPILER(nnfw_quantize, nnfw_session *session)
NEEDS_COMPILER(nnfw_set_codegen_model_path, nnfw_session *session, const char *path)
NEEDS_COMPILER(nnfw_codegen, nnfw_session *session, const char *target, NNFW_CODEGEN_PREF pref)
NEEDS_COMPILER(nnfw_set_odc_param_minmax_records_count, nnfw_session *session, int count)
NEEDS_COMPILER(nnfw_odc_delete_minmax_file, nnfw_session *session)
NEEDS_COMPILER(nnfw_run_with_auto_compilation, nnfw_session *session, const char *target,
               NNFW_CODEGEN_PREF pref)
