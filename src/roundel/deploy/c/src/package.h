/* A compiled package's records, as docs/packages.md defines them. Texts point into the file. */
#ifndef ROUNDEL_PACKAGE_H
#define ROUNDEL_PACKAGE_H

#include "base.h"

#define LIST(type) \
  struct {         \
    size_t count;  \
    type *items;   \
  }
/* Runs the statement that follows with `item` pointing at each element of a list. */
#define FOR_EACH(type, item, list) \
  for (type *item = (list).items; item && item < (list).items + (list).count; item++)

typedef LIST(const char *) Texts;

typedef struct {
  const uint8_t *data;
  size_t size;
  uint64_t checksum;
} Blob;

typedef struct {
  const char *name, *alias, *dtype;
  size_t item_bytes;
  float scale;
  int32_t zero_point;
  /* A dynamic size is -1. */
  LIST(int64_t) shape;
} Port;

typedef enum { INPUTS, OUTPUTS } Side;

typedef struct {
  const char *key;
  size_t graph;
  LIST(Port) ports[2];
} EntryPoint;

typedef struct {
  size_t graph, threads;
  Blob program;
} ProgramLink;

typedef struct {
  const char *name;
  Texts features;
  Blob support;
  LIST(ProgramLink) programs;
} InstructionSet;

typedef struct {
  const char *key;
  size_t size;
  uint8_t fill;
  Blob initial;
} StoredVariable;

typedef struct {
  Blob code;
  size_t table_slots, first_fault_slot, first_input_dim_slot, total_work_slot, host_slot;
  size_t block_count, first_pool_slot, trace_slot;
  LIST(int64_t) data_sized_outputs;
  LIST(Blob) constants;
  LIST(StoredVariable) variables;
  Texts refusals, faults, steps;
} StoredProgram;

typedef struct {
  const uint8_t *data;
  size_t size;
} Bytes;
typedef Bytes Mapping;

typedef struct {
  const char *code;
  Bytes options;
  Texts dtypes[2];
} StoredCall;

/* The sources of a piece besides the variables, which are numbered from 0. */
enum { FIXED = -1, LEARNING_RATE = -2, REDUCTION = -3 };

typedef struct {
  int64_t source;
  Blob content;
} Piece;
typedef LIST(Piece) Template;

typedef struct {
  size_t variable;
  const char *entry;
  Bytes npy_header;
} CheckpointArray;

typedef struct {
  EntryPoint step, evaluation;
  const char *optimizer, *loss, *reduction;
  float learning_rate;
  size_t batch_size, operators, fewest_trained, most_trained;
  LIST(int64_t) classes;
  LIST(StoredVariable) variables;
  Template circle, circle_plus;
  const char *model_digest;
  Bytes checkpoint_header;
  LIST(CheckpointArray) checkpoint_arrays;
} StoredTraining;

typedef struct {
  Mapping file;
  Region region;
  const char *platform;
  uint64_t source_size, source_checksum;
  size_t pool_bytes;
  LIST(EntryPoint) entry_points;
  LIST(InstructionSet) instruction_sets;
  LIST(Blob) custom_calls;
  Blob training;
  /* The large blobs whose checksums have been compared, since programs share their weights. */
  struct Verified *verified;
} Package;

/* package.c */

/* Parses the index of `package->file`. */
NNFW_STATUS roundel_read_index(Package *package, Error *error);
/* Parses a program, and compares the checksums of its code and its weights. */
NNFW_STATUS roundel_read_program(Package *package, Blob blob, StoredProgram *program, Error *error);
NNFW_STATUS roundel_read_call(Package *package, Blob blob, StoredCall *call, Error *error);
NNFW_STATUS roundel_read_training(Package *package, StoredTraining *training, Error *error);
NNFW_STATUS roundel_verify(Package *package, Blob blob, Error *error);
NNFW_STATUS roundel_damaged(Error *error, const char *reason);

/* open.c */

NNFW_STATUS roundel_map_file(const char *path, Mapping *file, Error *error);
void roundel_unmap(Mapping file);

/* Opens a package for this platform, or the one beside a model. Close it even if this fails. */
NNFW_STATUS roundel_open_package(Package *package, const char *path, Error *error);
/* Picks the fastest instruction set that this CPU has. */
NNFW_STATUS roundel_pick_instruction_set(const Package *package, const InstructionSet **picked,
                                         Error *error);
void roundel_close_package(Package *package);

#endif
