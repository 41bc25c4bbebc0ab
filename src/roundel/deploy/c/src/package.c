/* Parses a package's records. Every read is bounded, and the first failure spoils all the rest. */
#include "package.h"

#include <string.h>

static const char MAGIC[] = "\x89RNDLPKG";
enum { VERSION = 1, WORD = 8, HEADER_BYTES = 2 * WORD, TRAILER_BYTES = 4 * WORD };
/* A smaller blob is checked again sooner than it is looked up. */
enum { REMEMBER_FROM_BYTES = 16 << 10 };

typedef struct {
  Package *package;
  const uint8_t *next;
  size_t left;
  bool is_malformed, lacks_memory;
} Reader;

static const uint8_t *take(Reader *reader, size_t size) {
  if (reader->is_malformed || size > reader->left) {
    reader->is_malformed = true;
    return NULL;
  }
  reader->next += size;
  reader->left -= size;
  return reader->next - size;
}

static int64_t read_number(Reader *reader) {
  int64_t number = 0;
  const uint8_t *bytes = take(reader, WORD);
  if (bytes) memcpy(&number, bytes, WORD);
  return number;
}

static size_t read_up_to(Reader *reader, size_t limit) {
  uint64_t number = (uint64_t)read_number(reader);
  if (number <= limit) return (size_t)number;
  reader->is_malformed = true;
  return 0;
}

/* The limit keeps sums of a few sizes from overflowing. */
static size_t read_size(Reader *reader) { return read_up_to(reader, SIZE_MAX / 8); }

static float read_float(Reader *reader) {
  union {
    int64_t bits;
    double value;
  } number = {read_number(reader)};
  return (float)number.value;
}

static Bytes read_bytes(Reader *reader) {
  size_t size = read_size(reader);
  const uint8_t *data = take(reader, size);
  return (Bytes){data, data ? size : 0};
}

static const char *read_text(Reader *reader) {
  Bytes text = read_bytes(reader);
  if (text.size && !text.data[text.size - 1]) return (const char *)text.data;
  reader->is_malformed = true;
  return "";
}

static Blob read_blob(Reader *reader) {
  Mapping file = reader->package->file;
  size_t offset = read_up_to(reader, file.size), size = read_up_to(reader, file.size - offset);
  return (Blob){file.data + offset, size, (uint64_t)read_number(reader)};
}

static void *allocate_list(Reader *reader, size_t *count, size_t item_bytes) {
  *count = read_up_to(reader, reader->left / WORD);
  void *items = roundel_allocate(&reader->package->region, *count, item_bytes);
  if (!items) {
    reader->lacks_memory = reader->is_malformed = true;
    *count = 0;
  }
  return items;
}

#define READ_LIST(reader, list, read_item)                                     \
  do {                                                                         \
    (list).items = allocate_list(reader, &(list).count, sizeof *(list).items); \
    for (size_t i = 0; i < (list).count && !(reader)->is_malformed; i++) {     \
      (list).items[i] = read_item(reader);                                     \
    }                                                                          \
  } while (0)

static int64_t read_axis(Reader *reader) {
  int64_t size = read_number(reader);
  read_text(reader);
  return size;
}

static Port read_port(Reader *reader) {
  Port port;
  port.name = read_text(reader);
  port.alias = read_text(reader);
  port.dtype = read_text(reader);
  port.item_bytes = read_up_to(reader, 16);
  port.scale = read_float(reader);
  port.zero_point = (int32_t)read_number(reader);
  READ_LIST(reader, port.shape, read_axis);
  return port;
}

static EntryPoint read_entry_point(Reader *reader) {
  EntryPoint entry;
  entry.key = read_text(reader);
  entry.graph = read_size(reader);
  READ_LIST(reader, entry.ports[INPUTS], read_port);
  READ_LIST(reader, entry.ports[OUTPUTS], read_port);
  return entry;
}

static ProgramLink read_link(Reader *reader) {
  ProgramLink link;
  link.graph = read_size(reader);
  link.threads = read_size(reader);
  link.program = read_blob(reader);
  return link;
}

static InstructionSet read_instruction_set(Reader *reader) {
  InstructionSet set;
  set.name = read_text(reader);
  READ_LIST(reader, set.features, read_text);
  set.support = read_blob(reader);
  READ_LIST(reader, set.programs, read_link);
  return set;
}

static StoredVariable read_variable(Reader *reader) {
  StoredVariable variable;
  variable.key = read_text(reader);
  variable.size = read_up_to(reader, PTRDIFF_MAX);
  variable.fill = (uint8_t)read_number(reader);
  variable.initial = read_blob(reader);
  if (variable.initial.size > variable.size) reader->is_malformed = true;
  return variable;
}

NNFW_STATUS roundel_damaged(Error *error, const char *reason) {
  return FAIL(error, "the package is damaged: %s; copy or compile it again", reason);
}

static NNFW_STATUS finish(const Reader *reader, Error *error) {
  if (reader->lacks_memory) return roundel_out_of_memory(error);
  return reader->is_malformed ? roundel_damaged(error, "a record is malformed") : OK;
}

struct Verified {
  struct Verified *next;
  const uint8_t *data;
};

NNFW_STATUS roundel_verify(Package *package, Blob blob, Error *error) {
  bool is_large = blob.size >= REMEMBER_FROM_BYTES;
  for (struct Verified *known = package->verified; is_large && known; known = known->next) {
    if (known->data == blob.data) return OK;
  }
  if (roundel_checksum(blob.data, blob.size) != blob.checksum) {
    return roundel_damaged(error, "a checksum is wrong");
  }
  struct Verified *known = is_large ? roundel_allocate(&package->region, 1, sizeof *known) : NULL;
  if (known) {
    *known = (struct Verified){package->verified, blob.data};
    package->verified = known;
  }
  return OK;
}

static Reader reader_of(Package *package, const uint8_t *data, size_t size) {
  return (Reader){.package = package, .next = data, .left = size};
}

static NNFW_STATUS find_index(Package *package, Blob *index, Error *error) {
  Mapping file = package->file;
  if (file.size < HEADER_BYTES + TRAILER_BYTES) return roundel_damaged(error, "it is cut short");
  if (memcmp(file.data, MAGIC, WORD)) return roundel_damaged(error, "it does not start as one");
  Reader header = reader_of(package, file.data + WORD, WORD);
  long long version = read_number(&header);
  if (version != VERSION) {
    return FAIL(error,
                "the package's format has version %lld, and this library reads %d; "
                "build the library with the Roundel that compiled the package",
                version, VERSION);
  }
  if (memcmp(file.data + file.size - WORD, MAGIC, WORD)) {
    return roundel_damaged(error, "it is cut short");
  }
  Reader trailer = reader_of(package, file.data + file.size - TRAILER_BYTES, TRAILER_BYTES);
  *index = read_blob(&trailer);
  TRY(finish(&trailer, error));
  return roundel_verify(package, *index, error);
}

NNFW_STATUS roundel_read_index(Package *package, Error *error) {
  Blob index = {0};
  TRY(find_index(package, &index, error));
  Reader reader = reader_of(package, index.data, index.size);
  package->platform = read_text(&reader);
  package->source_size = (uint64_t)read_number(&reader);
  package->source_checksum = (uint64_t)read_number(&reader);
  package->pool_bytes = read_size(&reader);
  READ_LIST(&reader, package->entry_points, read_entry_point);
  READ_LIST(&reader, package->instruction_sets, read_instruction_set);
  READ_LIST(&reader, package->custom_calls, read_blob);
  package->training = read_blob(&reader);
  if (!package->entry_points.count) reader.is_malformed = true;
  return finish(&reader, error);
}

NNFW_STATUS roundel_read_program(Package *package, Blob blob, StoredProgram *program,
                                 Error *error) {
  TRY(roundel_verify(package, blob, error));
  Reader reader = reader_of(package, blob.data, blob.size);
  program->code = read_blob(&reader);
  program->table_slots = read_size(&reader);
  size_t *slots[] = {&program->first_fault_slot, &program->first_input_dim_slot,
                     &program->total_work_slot,  &program->host_slot,
                     &program->block_count,      &program->first_pool_slot,
                     &program->trace_slot};
  for (size_t i = 0; i < COUNT_OF(slots); i++) {
    *slots[i] = read_up_to(&reader, program->table_slots);
  }
  READ_LIST(&reader, program->data_sized_outputs, read_number);
  READ_LIST(&reader, program->constants, read_blob);
  READ_LIST(&reader, program->variables, read_variable);
  READ_LIST(&reader, program->refusals, read_text);
  READ_LIST(&reader, program->faults, read_text);
  READ_LIST(&reader, program->steps, read_text);
  TRY(finish(&reader, error));
  TRY(roundel_verify(package, program->code, error));
  FOR_EACH(Blob, constant, program->constants) TRY(roundel_verify(package, *constant, error));
  FOR_EACH(StoredVariable, variable, program->variables) {
    TRY(roundel_verify(package, variable->initial, error));
  }
  return OK;
}

NNFW_STATUS roundel_read_call(Package *package, Blob blob, StoredCall *call, Error *error) {
  TRY(roundel_verify(package, blob, error));
  Reader reader = reader_of(package, blob.data, blob.size);
  call->code = read_text(&reader);
  call->options = read_bytes(&reader);
  READ_LIST(&reader, call->dtypes[INPUTS], read_text);
  READ_LIST(&reader, call->dtypes[OUTPUTS], read_text);
  return finish(&reader, error);
}

static Piece read_piece(Reader *reader) {
  Piece piece;
  piece.source = read_number(reader);
  piece.content = read_blob(reader);
  return piece;
}

static CheckpointArray read_checkpoint_array(Reader *reader) {
  CheckpointArray array;
  array.variable = read_size(reader);
  array.entry = read_text(reader);
  array.npy_header = read_bytes(reader);
  return array;
}

/* Returns whether the parts of the record agree in their counts, and name variables that exist. */
static bool is_consistent(const StoredTraining *training) {
  size_t variables = training->variables.count, targets = training->classes.count;
  size_t inputs = training->evaluation.ports[INPUTS].count;
  FOR_EACH(const CheckpointArray, array, training->checkpoint_arrays) {
    if (array->variable >= variables) return false;
  }
  const Template *templates[] = {&training->circle, &training->circle_plus};
  for (size_t i = 0; i < COUNT_OF(templates); i++) {
    FOR_EACH(const Piece, piece, *templates[i]) {
      if (piece->source >= (int64_t)variables) return false;
    }
  }
  return training->batch_size && inputs > targets + 1 &&
         training->step.ports[INPUTS].count == inputs + 1 &&
         training->step.ports[OUTPUTS].count == targets + 1 &&
         training->evaluation.ports[OUTPUTS].count == targets + 1;
}

NNFW_STATUS roundel_read_training(Package *package, StoredTraining *training, Error *error) {
  TRY(roundel_verify(package, package->training, error));
  Reader reader = reader_of(package, package->training.data, package->training.size);
  training->step = read_entry_point(&reader);
  training->evaluation = read_entry_point(&reader);
  training->optimizer = read_text(&reader);
  training->loss = read_text(&reader);
  training->reduction = read_text(&reader);
  training->learning_rate = read_float(&reader);
  training->batch_size = read_up_to(&reader, INT32_MAX);
  training->operators = read_up_to(&reader, INT32_MAX);
  training->fewest_trained = read_up_to(&reader, training->operators);
  training->most_trained = read_up_to(&reader, training->operators);
  READ_LIST(&reader, training->classes, read_number);
  READ_LIST(&reader, training->variables, read_variable);
  READ_LIST(&reader, training->circle, read_piece);
  READ_LIST(&reader, training->circle_plus, read_piece);
  training->model_digest = read_text(&reader);
  training->checkpoint_header = read_bytes(&reader);
  READ_LIST(&reader, training->checkpoint_arrays, read_checkpoint_array);
  if (!reader.is_malformed && !is_consistent(training)) reader.is_malformed = true;
  return finish(&reader, error);
}
