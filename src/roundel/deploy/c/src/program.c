/* Sets up a program's table, allocates the memory that it asks for, and reports its faults. */
#include "program.h"

enum { FAULT_SLOTS = 3, POOL_SLOTS = 3 };
/* The slots of each block of memory, which follow the host's. */
enum { ADDRESS, CAPACITY, NEEDED, BLOCK_SLOTS };

/* Returns whether every slot that the library touches is within the table. */
static bool fits_table(const StoredProgram *stored, const EntryPoint *entry) {
  size_t ports = entry->ports[INPUTS].count + entry->ports[OUTPUTS].count, dims = 0;
  for (Side side = INPUTS; side <= OUTPUTS; side++) {
    FOR_EACH(const Port, port, entry->ports[side]) dims += port->shape.count;
  }
  size_t ends[] = {ports + stored->constants.count + stored->variables.count,
                   stored->first_fault_slot + FAULT_SLOTS,
                   stored->first_input_dim_slot + dims,
                   stored->host_slot + 1 + BLOCK_SLOTS * stored->block_count,
                   stored->first_pool_slot + POOL_SLOTS,
                   stored->trace_slot + 1};
  for (size_t i = 0; i < COUNT_OF(ends); i++) {
    if (ends[i] > stored->table_slots) return false;
  }
  return stored->data_sized_outputs.count == entry->ports[OUTPUTS].count;
}

/* A constant that describes a custom operator's call gives way to the handle of that call. */
static NNFW_STATUS bind_constant(int64_t *slot, Blob constant, Runtime *runtime, Error *error) {
  *slot = AS_SLOT(constant.data);
  FOR_EACH(const Blob, blob, runtime->package.custom_calls) {
    if (blob->data != constant.data || blob->size != constant.size) continue;
    CustomCall *call = NULL;
    TRY(roundel_bind_call(&call, &runtime->package, *blob, runtime->custom_operators, error));
    *slot = AS_SLOT(call);
  }
  return OK;
}

static NNFW_STATUS fill_table(Program *program, Runtime *runtime, const EntryPoint *entry,
                              Error *error) {
  const StoredProgram *stored = &program->stored;
  int64_t *slot = program->table + entry->ports[INPUTS].count + entry->ports[OUTPUTS].count;
  FOR_EACH(const Blob, constant, stored->constants) {
    TRY(bind_constant(slot++, *constant, runtime, error));
  }
  FOR_EACH(const StoredVariable, variable, stored->variables) {
    *slot = AS_SLOT(roundel_variable(&runtime->variables, variable));
    if (!*slot++) return roundel_out_of_memory(error);
  }
  program->table[stored->host_slot] = AS_SLOT(program);
  if (stored->first_pool_slot) {
    if (!runtime->pool) {
      size_t bytes = runtime->package.pool_bytes;
      TRY(roundel_create_pool(&runtime->pool, &runtime->support, bytes, error));
    }
    roundel_attach_pool(runtime->pool, program->table + stored->first_pool_slot);
    program->table[stored->first_pool_slot + POOL_SLOTS - 1] = (int64_t)runtime->threads;
  }
  return OK;
}

NNFW_STATUS roundel_load_program(Program *program, Runtime *runtime, const EntryPoint *entry,
                                 Blob blob, Error *error) {
  StoredProgram *stored = &program->stored;
  TRY(roundel_read_program(&runtime->package, blob, stored, error));
  TRY(roundel_load_image(&program->image, stored->code, error));
  program->prepare = (TableFunction)roundel_image_function(&program->image, "roundel_prepare");
  program->run = (TableFunction)roundel_image_function(&program->image, "roundel_run");
  if (!program->prepare || !program->run || !fits_table(stored, entry)) {
    return roundel_damaged(error, "a program is malformed");
  }
  program->blocks = roundel_allocate(&runtime->package.region, stored->block_count, sizeof(Buffer));
  size_t table_bytes = stored->table_slots * sizeof *program->table;
  if (!program->blocks || !roundel_reserve_buffer(&program->table_memory, table_bytes, false)) {
    return roundel_out_of_memory(error);
  }
  program->table = (int64_t *)program->table_memory.data;
  return fill_table(program, runtime, entry, error);
}

int32_t roundel_reserve(Program *program) {
  int64_t *slots = program->table + program->stored.host_slot + 1;
  for (size_t i = 0; i < program->stored.block_count; i++, slots += BLOCK_SLOTS) {
    if (slots[NEEDED] <= slots[CAPACITY]) continue;
    Buffer *block = program->blocks + i;
    bool is_reserved = roundel_reserve_buffer(block, (uint64_t)slots[NEEDED], true);
    slots[ADDRESS] = AS_SLOT(block->data);
    slots[CAPACITY] = (int64_t)block->capacity;
    slots[NEEDED] = 0;
    if (!is_reserved) return -1;
  }
  return 0;
}

const char *roundel_refusal(const Program *program) {
  Texts refusals = program->stored.refusals;
  uint64_t number = (uint64_t)program->table[program->stored.first_fault_slot];
  return number < refusals.count ? refusals.items[number] : "they break one of its rules";
}

NNFW_STATUS roundel_run_failed(const Program *program, int32_t status, Error *error) {
  if (status == HOST_FAILED) return roundel_out_of_memory(error);
  if (status < 1 || (size_t)status > program->stored.faults.count) {
    return FAIL(error, "the run failed with status %d", status);
  }
  /* As in Python's format strings, {0} to {2} are the numbers, and a doubled brace is one. */
  const int64_t *numbers = program->table + program->stored.first_fault_slot;
  char text[NNFW_MAX_ERROR_LENGTH] = "";
  for (const char *c = program->stored.faults.items[status - 1]; *c; c++) {
    if (c[0] == '{' && c[1] >= '0' && c[1] < '0' + FAULT_SLOTS && c[2] == '}') {
      roundel_append(text, sizeof text, "%lld", (long long)numbers[c[1] - '0']);
      c += 2;
    } else {
      roundel_append(text, sizeof text, "%c", *c);
      if ((*c == '{' || *c == '}') && c[1] == *c) c++;
    }
  }
  return FAIL(error, "%s", text);
}

void roundel_unload_program(Program *program) {
  for (size_t i = 0; program->blocks && i < program->stored.block_count; i++) {
    roundel_free_buffer(program->blocks + i);
  }
  roundel_free_buffer(&program->table_memory);
  roundel_unload_image(&program->image);
}
