/* Writes and reads the checkpoints that Python does: uncompressed zip archives of .npy files.

   The package has each file's header ready. The JSON that describes a checkpoint always has one
   order of keys and one spacing, so it is searched rather than parsed. */
#include "training.h"

#include <stdlib.h>
#include <string.h>

enum { LOCAL_HEADER = 0x04034b50, CENTRAL_HEADER = 0x02014b50, END_RECORD = 0x06054b50 };
enum { LOCAL_HEADER_BYTES = 30, END_RECORD_BYTES = 22, ZIP64_FIELD = 1, ZIP_VERSION = 20 };
/* The earliest date that a zip archive has, so that equal weights give equal files. */
enum { JANUARY_1980 = 0x21, NPY_PREFIX_BYTES = 10 };
#define FORMAT "{\"format\": \"roundel-checkpoint\", \"version\": "
#define HEADER_NAME "header.npy"

/* A member of an archive. One that is being written has its two parts apart. */
typedef struct {
  char name[32];
  Bytes npy_header, content;
  uint32_t crc;
  uint64_t offset;
} Member;

static uint32_t crc32_of(const Member *member) {
  uint32_t table[256], crc = UINT32_MAX;
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t entry = byte;
    for (int bit = 0; bit < 8; bit++) entry = entry >> 1 ^ (entry & 1 ? 0xedb88320u : 0);
    table[byte] = entry;
  }
  const Bytes parts[] = {member->npy_header, member->content};
  for (const Bytes *part = parts; part < parts + COUNT_OF(parts); part++) {
    for (size_t i = 0; i < part->size; i++) crc = crc >> 8 ^ table[(crc ^ part->data[i]) & 255];
  }
  return ~crc;
}

static void put(FILE *file, uint64_t number, size_t bytes) { fwrite(&number, 1, bytes, file); }

static uint64_t get(const uint8_t *data, size_t bytes) {
  uint64_t number = 0;
  memcpy(&number, data, bytes);
  return number;
}

/* Writes the fields that a member's local header and its entry in the directory share. */
static void put_description(FILE *file, const Member *member) {
  size_t size = member->npy_header.size + member->content.size;
  put(file, ZIP_VERSION, 2);
  put(file, 0, 6); /* No flags, no compression, and midnight. */
  put(file, JANUARY_1980, 2);
  put(file, member->crc, 4);
  put(file, size, 4);
  put(file, size, 4);
  put(file, strlen(member->name), 2);
  put(file, 0, 2); /* No extra fields. */
}

static NNFW_STATUS write_archive(Member *members, size_t count, FILE *file, Error *error) {
  for (Member *member = members; member < members + count; member++) {
    member->offset = (uint64_t)ftello(file);
    member->crc = crc32_of(member);
    put(file, LOCAL_HEADER, 4);
    put_description(file, member);
    fputs(member->name, file);
    fwrite(member->npy_header.data, 1, member->npy_header.size, file);
    if (member->content.size) fwrite(member->content.data, 1, member->content.size, file);
  }
  off_t directory = ftello(file);
  for (const Member *member = members; member < members + count; member++) {
    put(file, CENTRAL_HEADER, 4);
    put(file, ZIP_VERSION, 2);
    put_description(file, member);
    put(file, 0, 6); /* No comment, the first disk, and no attributes. */
    put(file, 0, 4);
    put(file, member->offset, 4);
    fputs(member->name, file);
  }
  off_t end = ftello(file);
  if (end >= (off_t)UINT32_MAX || count >= UINT16_MAX) {
    return FAIL(error, "a checkpoint may have at most 4 GiB, in 65,534 arrays");
  }
  put(file, END_RECORD, 4);
  put(file, 0, 4); /* The first disk. */
  put(file, count, 2);
  put(file, count, 2);
  put(file, (uint64_t)(end - directory), 4);
  put(file, (uint64_t)directory, 4);
  put(file, 0, 2); /* No comment. */
  return OK;
}

static NNFW_STATUS write_checkpoint(nnfw_session *session, FILE *file) {
  const Training *training = session->training;
  const StoredTraining *stored = &training->stored;
  size_t count = stored->checkpoint_arrays.count;
  Member *members = calloc(count + 1, sizeof *members);
  if (!members) return roundel_out_of_memory(&session->error);
  for (size_t i = 0; i < count; i++) {
    const CheckpointArray *array = stored->checkpoint_arrays.items + i;
    snprintf(members[i].name, sizeof members[i].name, "variable%u.npy", (unsigned)i);
    members[i].npy_header = array->npy_header;
    members[i].content.data = training->variables[array->variable];
    members[i].content.size = stored->variables.items[array->variable].size;
  }
  members[count] = (Member){.name = HEADER_NAME, .npy_header = stored->checkpoint_header};
  NNFW_STATUS status = write_archive(members, count + 1, file, &session->error);
  free(members);
  return status;
}

NNFW_STATUS nnfw_train_export_checkpoint(nnfw_session *session, const char *path) {
  EXPECT_POINTER(session, path);
  EXPECT_STATE(session, TRAINED);
  return roundel_export(session, path, write_checkpoint);
}

static Bytes after(Bytes bytes, size_t count) {
  return (Bytes){bytes.data + count, bytes.size - count};
}

/* Moves past `text` if the bytes start with it, and returns whether they do. */
static bool skip(Bytes *bytes, const char *text) {
  size_t length = strlen(text);
  if (bytes->size < length || memcmp(bytes->data, text, length)) return false;
  *bytes = after(*bytes, length);
  return true;
}

/* Moves past the first occurrence of `text`, and returns whether there is one. */
static bool skip_to(Bytes *bytes, const char *text) {
  const uint8_t *found = memmem(bytes->data, bytes->size, text, strlen(text));
  if (found) *bytes = after(*bytes, (size_t)(found - bytes->data) + strlen(text));
  return found != NULL;
}

/* Takes the next member from an archive. Returns false unless it is a whole and sound .npy file. */
static bool take_member(Bytes *rest, Member *member) {
  const uint8_t *header = rest->data;
  if (rest->size < LOCAL_HEADER_BYTES || get(header, 4) != LOCAL_HEADER) return false;
  size_t name_bytes = (size_t)get(header + 26, 2), extra_bytes = (size_t)get(header + 28, 2);
  size_t start = LOCAL_HEADER_BYTES + name_bytes + extra_bytes;
  if (get(header + 8, 2) || name_bytes >= sizeof member->name || start > rest->size) return false;
  const uint8_t *name = header + LOCAL_HEADER_BYTES, *extra = name + name_bytes;
  uint64_t size = get(header + 22, 4);
  if (size == UINT32_MAX && extra_bytes >= 12 && get(extra, 2) == ZIP64_FIELD) {
    size = get(extra + 4, 8);
  }
  if (size < NPY_PREFIX_BYTES || size > rest->size - start) return false;
  Bytes whole = {header + start, (size_t)size};
  size_t header_bytes = NPY_PREFIX_BYTES + (size_t)get(whole.data + 8, 2);
  if (header_bytes > whole.size) return false;
  *member = (Member){.npy_header = {whole.data, header_bytes}};
  member->content = after(whole, header_bytes);
  memcpy(member->name, name, name_bytes);
  *rest = after(*rest, start + whole.size);
  return crc32_of(member) == get(header + 14, 4);
}

/* Compares the type and the shape, but not the padding, which varies with NumPy's version. */
static bool is_same_array(Bytes expected, Bytes found) {
  Bytes padding = expected;
  if (!skip_to(&padding, "}")) return false;
  size_t end = expected.size - padding.size;
  return end > NPY_PREFIX_BYTES && found.size >= end &&
         !memcmp(expected.data + NPY_PREFIX_BYTES, found.data + NPY_PREFIX_BYTES,
                 end - NPY_PREFIX_BYTES);
}

/* Finds, for each of the package's arrays, its values among the members, by the JSON's list. */
static bool match_arrays(const StoredTraining *stored, Bytes json, const Member *members,
                         size_t count, const uint8_t **values) {
  const CheckpointArray *arrays = stored->checkpoint_arrays.items;
  if (count != stored->checkpoint_arrays.count || !skip_to(&json, "\"variables\": [")) return false;
  for (size_t member = 0; member < count; member++) {
    /* The two orders are usually the same, so the search starts there. */
    size_t i = member, tried = 0;
    for (; tried < count && (values[i] || !skip(&json, arrays[i].entry)); tried++) {
      i = (i + 1) % count;
    }
    if (tried == count || !is_same_array(arrays[i].npy_header, members[member].npy_header) ||
        members[member].content.size != stored->variables.items[arrays[i].variable].size) {
      return false;
    }
    values[i] = members[member].content.data;
    skip(&json, ", ");
  }
  return skip(&json, "]");
}

/* Changes no variable until the whole file has been checked. */
static NNFW_STATUS restore(nnfw_session *session, const char *path, Mapping file, Region *region) {
  const Training *training = session->training;
  const StoredTraining *stored = &training->stored;
  Error *error = &session->error;
  size_t wanted = stored->checkpoint_arrays.count, count = 0;
  Member *members = roundel_allocate(region, wanted, sizeof *members), member;
  const uint8_t **values = roundel_allocate(region, wanted, sizeof *values);
  if (!members || !values) return roundel_out_of_memory(error);
  if (file.size < END_RECORD_BYTES || get(file.data, 4) != LOCAL_HEADER) {
    return FAIL(error, "%s is not a checkpoint of Roundel's", path);
  }
  Bytes rest = file;
  bool is_sound = get(file.data + file.size - END_RECORD_BYTES, 4) == END_RECORD;
  while (is_sound && (is_sound = take_member(&rest, &member)) && strcmp(member.name, HEADER_NAME)) {
    if (count < wanted) members[count] = member;
    count++;
  }
  if (!is_sound) return FAIL(error, "%s is damaged, or is not a checkpoint of Roundel's", path);
  Bytes json = member.content;
  if (!skip(&json, FORMAT)) return FAIL(error, "%s is not a checkpoint of Roundel's", path);
  if (!skip(&json, "1,")) {
    return FAIL(error, "%s is not a checkpoint of version 1; build a later library", path);
  }
  Bytes digest = json;
  if (skip_to(&digest, "\"model\": \"") && !skip(&digest, stored->model_digest)) {
    return FAIL(error, "%s is from a run whose model is not the same", path);
  }
  if (!match_arrays(stored, json, members, count, values)) {
    return FAIL(error, "%s is from a run with another optimizer or other layers", path);
  }
  FOR_EACH(const CheckpointArray, array, stored->checkpoint_arrays) {
    size_t size = stored->variables.items[array->variable].size;
    memcpy(training->variables[array->variable], *values++, size);
  }
  return OK;
}

NNFW_STATUS nnfw_train_import_checkpoint(nnfw_session *session, const char *path) {
  EXPECT_POINTER(session, path);
  EXPECT_STATE(session, TRAINING);
  Mapping file = {0};
  Region region = NULL;
  TRY(roundel_map_file(path, &file, &session->error));
  NNFW_STATUS status = restore(session, path, file, &region);
  roundel_free_region(&region);
  roundel_unmap(file);
  return status;
}
