/* Keeps the functions of custom operators, and calls them for the generated code. */
#include "session.h"

#include <stdlib.h>
#include <string.h>

struct CustomOperator {
  struct CustomOperator *next;
  nnfw_custom_eval function;
  char code[];
};

struct CustomCall {
  const struct CustomOperator *registered;
  StoredCall stored;
  /* A copy of the options, since the function may write to them. */
  char *options;
  /* The inputs and then the outputs. */
  nnfw_operand *operands;
  NNFW_TYPE *types;
};

static struct CustomOperator *find_operator(CustomOperators operators, const char *code) {
  while (operators && strcmp(operators->code, code)) operators = operators->next;
  return operators;
}

NNFW_STATUS nnfw_register_custom_op_info(nnfw_session *session, const char *id,
                                         custom_kernel_registration_info *info) {
  EXPECT_STATE(session, ANY_STATE & ~RUNNING);
  EXPECT_POINTER(session, id);
  EXPECT_POINTER(session, info);
  EXPECT_POINTER(session, info->eval_function);
  CustomOperators *operators = &session->runtime.custom_operators;
  struct CustomOperator *registered = find_operator(*operators, id);
  if (!registered) {
    registered = malloc(sizeof *registered + strlen(id) + 1);
    if (!registered) return roundel_out_of_memory(&session->error);
    strcpy(registered->code, id);
    registered->next = *operators;
    *operators = registered;
  }
  registered->function = info->eval_function;
  return OK;
}

NNFW_STATUS roundel_bind_call(CustomCall **bound, Package *package, Blob blob,
                              CustomOperators operators, Error *error) {
  CustomCall *call = *bound = roundel_allocate(&package->region, 1, sizeof *call);
  if (!call) return roundel_out_of_memory(error);
  StoredCall *stored = &call->stored;
  TRY(roundel_read_call(package, blob, stored, error));
  if (!(call->registered = find_operator(operators, stored->code))) {
    return FAIL(error,
                "the custom operator '%s' has no function; give it one with "
                "nnfw_register_custom_op_info before nnfw_prepare",
                stored->code);
  }
  size_t count = stored->dtypes[INPUTS].count + stored->dtypes[OUTPUTS].count;
  call->options = roundel_allocate(&package->region, stored->options.size + 1, 1);
  call->operands = roundel_allocate(&package->region, count, sizeof *call->operands);
  NNFW_TYPE *type = call->types = roundel_allocate(&package->region, count, sizeof *type);
  if (!call->options || !call->operands || !type) return roundel_out_of_memory(error);
  memcpy(call->options, stored->options.data, stored->options.size);
  for (Side side = INPUTS; side <= OUTPUTS; side++) {
    FOR_EACH(const char *, dtype, stored->dtypes[side]) {
      if (**dtype) TRY(roundel_type_named(*dtype, type, error));
      type++;
    }
  }
  return OK;
}

/* For each operand that is not left out, the frame has its address, its rank and its sizes. */
int32_t roundel_call_custom(CustomCall *call, const int64_t *frame) {
  Texts inputs = call->stored.dtypes[INPUTS], outputs = call->stored.dtypes[OUTPUTS];
  for (size_t i = 0; i < inputs.count + outputs.count; i++) {
    nnfw_operand *operand = call->operands + i;
    *operand = (nnfw_operand){.type.dtype = call->types[i]};
    if (i < inputs.count && !*inputs.items[i]) continue;
    memcpy(&operand->allocation, frame++, sizeof operand->allocation);
    operand->type.rank = (int32_t)*frame++;
    for (int32_t axis = 0; axis < operand->type.rank; axis++, frame++) {
      if (axis < NNFW_MAX_RANK) operand->type.dims[axis] = (int32_t)*frame;
    }
  }
  nnfw_custom_kernel_params parameters = {inputs.count, call->operands, outputs.count,
                                          call->operands + inputs.count};
  call->registered->function(&parameters, call->options, call->stored.options.size);
  return 0;
}

void roundel_free_operators(CustomOperators *operators) {
  while (*operators) {
    struct CustomOperator *first = *operators;
    *operators = first->next;
    free(first);
  }
}
