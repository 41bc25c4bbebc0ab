/* The functions of ONE's experimental header, and a few that only Roundel has. */
#ifndef ROUNDEL_NNFW_EXPERIMENTAL_H
#define ROUNDEL_NNFW_EXPERIMENTAL_H

#include <stdbool.h>

#include "nnfw.h"

#ifdef __cplusplus
#define NNFW_DEFAULT(value) = value
extern "C" {
#else
#define NNFW_DEFAULT(value)
#endif

/* Names, types and signatures */

/* These find a tensor by its own name, or by the name that the signature gives it. */
NNFW_STATUS nnfw_input_tensorindex(nnfw_session *session, const char *tensorname, uint32_t *index);
NNFW_STATUS nnfw_output_tensorindex(nnfw_session *session, const char *tensorname, uint32_t *index);

/* Before nnfw_prepare, these make the buffer of a quantized tensor hold FLOAT32. */
NNFW_STATUS nnfw_set_input_type(nnfw_session *session, uint32_t index, NNFW_TYPE type);
NNFW_STATUS nnfw_set_output_type(nnfw_session *session, uint32_t index, NNFW_TYPE type);

/* These choose the signature that later calls are about, the first before nnfw_prepare and the
   second after it. Each signature keeps its shapes and buffers, and all share the variables. */
NNFW_STATUS nnfw_configure_signature(nnfw_session *session, const char *signature);
NNFW_STATUS nnfw_set_signature_run(nnfw_session *session, const char *signature);

/* Only Roundel has these three. The first two give a scale of 0 unless the tensor is quantized. */
NNFW_STATUS nnfw_input_quantization(nnfw_session *session, uint32_t index, float *scale,
                                    int32_t *zero_point);
NNFW_STATUS nnfw_output_quantization(nnfw_session *session, uint32_t index, float *scale,
                                     int32_t *zero_point);
/* Puts every variable, such as a recurrent layer's state, back as it was before the first run. */
NNFW_STATUS nnfw_reset_variables(nnfw_session *session);

/* Configuration. Naming a key turns it on, whatever the value. */

typedef enum {
  NNFW_PREPARE_CONFIG_PROFILE = 0, /* Has no effect: any session can be traced. */
  NNFW_ENABLE_INTERNAL_OUTPUT_ALLOC = 1,
  NNFW_PREPARE_CONFIG_ENABLE_INTERNAL_OUTPUT_ALLOC = 1
} NNFW_PREPARE_CONFIG;

typedef enum {
  NNFW_RUN_CONFIG_DUMP_MINMAX = 0, /* Fails, since it serves quantizing on the device. */
  NNFW_RUN_CONFIG_TRACE = 1,       /* Writes each step's time to trace.chrome.json. */
  NNFW_RUN_CONFIG_PROFILE = 2      /* Does the same. */
} NNFW_RUN_CONFIG;

NNFW_STATUS nnfw_set_prepare_config(nnfw_session *session, NNFW_PREPARE_CONFIG key,
                                    const char *value);
NNFW_STATUS nnfw_reset_prepare_config(nnfw_session *session);
NNFW_STATUS nnfw_set_execute_config(nnfw_session *session, NNFW_RUN_CONFIG key, const char *value);
NNFW_STATUS nnfw_reset_execute_config(nnfw_session *session);

/* Takes a list such as "0=cpu;1=ruy", and fails if it names a backend that is not for the CPU. */
NNFW_STATUS nnfw_set_backends_per_operation(nnfw_session *session, const char *backend_settings);

/* Custom operators */

typedef struct {
  nnfw_tensorinfo type;
  void *allocation;
} nnfw_operand;

typedef struct {
  size_t ninputs;
  nnfw_operand *inputs;
  size_t noutputs;
  nnfw_operand *outputs;
} nnfw_custom_kernel_params;

/* Fills the outputs, whose shapes are given, and must not write to the inputs. `userdata` holds the
   operator's custom options. An input that the model leaves out has a null allocation. */
typedef void (*nnfw_custom_eval)(nnfw_custom_kernel_params *params, char *userdata,
                                 size_t userdata_size);

typedef struct {
  nnfw_custom_eval eval_function;
} custom_kernel_registration_info;

/* `id` is the operator's custom code. nnfw_prepare fails if one that is needed has no function. */
NNFW_STATUS nnfw_register_custom_op_info(nnfw_session *session, const char *id,
                                         custom_kernel_registration_info *info);

/* Training, of a package that was made with `roundel compile --train` */

typedef enum {
  NNFW_TRAIN_LOSS_UNDEFINED = 0,
  NNFW_TRAIN_LOSS_MEAN_SQUARED_ERROR = 1,
  NNFW_TRAIN_LOSS_CATEGORICAL_CROSSENTROPY = 2
} NNFW_TRAIN_LOSS;

typedef enum {
  NNFW_TRAIN_LOSS_REDUCTION_UNDEFINED = 0,
  NNFW_TRAIN_LOSS_REDUCTION_SUM_OVER_BATCH_SIZE = 1,
  NNFW_TRAIN_LOSS_REDUCTION_SUM = 2
} NNFW_TRAIN_LOSS_REDUCTION;

typedef enum {
  NNFW_TRAIN_OPTIMIZER_UNDEFINED = 0,
  NNFW_TRAIN_OPTIMIZER_SGD = 1,
  NNFW_TRAIN_OPTIMIZER_ADAM = 2
} NNFW_TRAIN_OPTIMIZER;

typedef enum {
  NNFW_TRAIN_TRAINABLE_INCORRECT_STATE = -2,
  NNFW_TRAIN_TRAINABLE_ALL = -1,
  NNFW_TRAIN_TRAINABLE_NONE = 0
} NNFW_TRAIN_NUM_OF_TRAINABLE_OPS_SPECIAL_VALUES;

typedef struct nnfw_loss_info {
  NNFW_TRAIN_LOSS loss;
  NNFW_TRAIN_LOSS_REDUCTION reduction_type;
} nnfw_loss_info;

typedef struct nnfw_train_info {
  float learning_rate NNFW_DEFAULT(0.001f);
  uint32_t batch_size NNFW_DEFAULT(1);
  nnfw_loss_info loss_info NNFW_DEFAULT((nnfw_loss_info{
      NNFW_TRAIN_LOSS_MEAN_SQUARED_ERROR, NNFW_TRAIN_LOSS_REDUCTION_SUM_OVER_BATCH_SIZE}));
  NNFW_TRAIN_OPTIMIZER opt NNFW_DEFAULT(NNFW_TRAIN_OPTIMIZER_SGD);
  int32_t num_of_trainable_ops NNFW_DEFAULT(NNFW_TRAIN_TRAINABLE_NONE);
} nnfw_train_info;

/* The settings start as the package's. The loss, the optimizer and the trained operators must stay
   so, and the batch may only shrink. With NNFW_TRAIN_TRAINABLE_NONE, no weight changes. */
NNFW_STATUS nnfw_train_get_traininfo(nnfw_session *session, nnfw_train_info *info);
NNFW_STATUS nnfw_train_set_traininfo(nnfw_session *session, const nnfw_train_info *info);
/* Takes the place of nnfw_prepare. The first axis of every tensor then counts samples. */
NNFW_STATUS nnfw_train_prepare(nnfw_session *session);
NNFW_STATUS nnfw_train_input_tensorinfo(nnfw_session *session, uint32_t index,
                                        nnfw_tensorinfo *info);
NNFW_STATUS nnfw_train_expected_tensorinfo(nnfw_session *session, uint32_t index,
                                           nnfw_tensorinfo *info);
/* A buffer holds a whole batch, unless its description gives fewer samples on the first axis. */
NNFW_STATUS nnfw_train_set_input(nnfw_session *session, uint32_t index, const void *input,
                                 const nnfw_tensorinfo *input_info);
NNFW_STATUS nnfw_train_set_expected(nnfw_session *session, uint32_t index, const void *expected,
                                    const nnfw_tensorinfo *expected_info);
NNFW_STATUS nnfw_train_set_output(nnfw_session *session, uint32_t index, NNFW_TYPE type,
                                  void *buffer, size_t length);
/* Without `update_weights` it only predicts, and needs targets only to give a loss. */
NNFW_STATUS nnfw_train(nnfw_session *session, bool update_weights);
NNFW_STATUS nnfw_train_get_loss(nnfw_session *session, uint32_t index, float *loss);
/* Each file is written whole or not at all. The checkpoints are those of `roundel train`. */
NNFW_STATUS nnfw_train_export_circle(nnfw_session *session, const char *path);
NNFW_STATUS nnfw_train_export_checkpoint(nnfw_session *session, const char *path);
NNFW_STATUS nnfw_train_import_checkpoint(nnfw_session *session, const char *path);

/* These need a compiler on the device, so each fails with a message that says so. */

typedef enum {
  NNFW_QUANTIZE_TYPE_NOT_SET,
  NNFW_QUANTIZE_TYPE_U8_ASYM,
  NNFW_QUANTIZE_TYPE_I16_SYM,
  NNFW_QUANTIZE_TYPE_WO_I8_SYM,
  NNFW_QUANTIZE_TYPE_WO_I16_SYM
} NNFW_QUANTIZE_TYPE;

typedef enum {
  NNFW_CODEGEN_PREF_DEFAULT,
  NNFW_CODEGEN_PREF_PERFORMANCE_FIRST,
  NNFW_CODEGEN_PREF_MEMORY_FIRST,
  NNFW_CODEGEN_PREF_COMPILE_TIME_FIRST
} NNFW_CODEGEN_PREF;

NNFW_STATUS nnfw_set_quantization_type(nnfw_session *session, NNFW_QUANTIZE_TYPE qtype);
NNFW_STATUS nnfw_set_quantized_model_path(nnfw_session *session, const char *path);
NNFW_STATUS nnfw_quantize(nnfw_session *session);
NNFW_STATUS nnfw_set_codegen_model_path(nnfw_session *session, const char *path);
NNFW_STATUS nnfw_codegen(nnfw_session *session, const char *target, NNFW_CODEGEN_PREF pref);
NNFW_STATUS nnfw_set_odc_param_minmax_records_count(nnfw_session *session, int count);
NNFW_STATUS nnfw_odc_delete_minmax_file(nnfw_session *session);
NNFW_STATUS nnfw_run_with_auto_compilation(nnfw_session *session, const char *target,
                                           NNFW_CODEGEN_PREF pref);

/* As in ONE, these only return DEPRECATED_API. */

NNFW_STATUS nnfw_prepare_pipeline(nnfw_session *session,
                                  const char *map_file_path NNFW_DEFAULT(nullptr));
NNFW_STATUS nnfw_push_pipeline_input(nnfw_session *session, void *inputs, void *lengths);
NNFW_STATUS nnfw_pop_pipeline_output(nnfw_session *session, void *outputs);

#ifdef __cplusplus
}
#endif
#undef NNFW_DEFAULT

#endif
