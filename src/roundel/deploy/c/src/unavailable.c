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
#define UNSUPPORTED(name, ...) \
  FAILS(name, (__VA_ARGS__), NNFW_STATUS_ERROR, "is not supported by this library")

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

UNSUPPORTED(nnfw_register_custom_op_info, nnfw_session *session, const char *id,
            custom_kernel_registration_info *info)
UNSUPPORTED(nnfw_train_get_traininfo, nnfw_session *session, nnfw_train_info *info)
UNSUPPORTED(nnfw_train_set_traininfo, nnfw_session *session, const nnfw_train_info *info)
UNSUPPORTED(nnfw_train_prepare, nnfw_session *session)
UNSUPPORTED(nnfw_train_input_tensorinfo, nnfw_session *session, uint32_t i, nnfw_tensorinfo *info)
UNSUPPORTED(nnfw_train_expected_tensorinfo, nnfw_session *session, uint32_t i, nnfw_tensorinfo *info)
UNSUPPORTED(nnfw_train_set_input, nnfw_session *session, uint32_t index, const void *input,
            const nnfw_tensorinfo *info)
UNSUPPORTED(nnfw_train_set_expected, nnfw_session *session, uint32_t index, const void *expected,
            const nnfw_tensorinfo *info)
UNSUPPORTED(nnfw_train_set_output, nnfw_session *session, uint32_t index, NNFW_TYPE type,
            void *buffer, size_t length)
UNSUPPORTED(nnfw_train, nnfw_session *session, bool update_weights)
UNSUPPORTED(nnfw_train_get_loss, nnfw_session *session, uint32_t index, float *loss)
UNSUPPORTED(nnfw_train_export_circle, nnfw_session *session, const char *path)
UNSUPPORTED(nnfw_train_export_circleplus, nnfw_session *session, const char *path)
UNSUPPORTED(nnfw_train_export_checkpoint, nnfw_session *session, const char *path)
UNSUPPORTED(nnfw_train_import_checkpoint, nnfw_session *session, const char *path)
