/* Loads generated code and calls it. Shapes, guards, the arena's layout and the scheduling of
   threads are all in that code; this side only gives it memory and threads. */
#ifndef ROUNDEL_PROGRAM_H
#define ROUNDEL_PROGRAM_H

#include "package.h"

typedef void (*Function)(void);

/* image.c */

typedef struct {
  uint8_t *code;
  size_t code_bytes, import_count, export_count;
  const uint8_t *offsets;
  const char *names;
} Image;

/* Copies an image to executable pages, and binds its imports. */
NNFW_STATUS roundel_load_image(Image *image, Blob blob, Error *error);
/* Returns null if the image has no such function. */
Function roundel_image_function(const Image *image, const char *name);
void roundel_unload_image(Image *image);

/* imports.c */

/* Returns a function that generated code may call, or null. */
Function roundel_import(const char *name);

/* pool.c */

typedef struct Pool Pool;

/* No thread starts until a run needs it. */
NNFW_STATUS roundel_create_pool(Pool **pool, const Image *support, size_t bytes, Error *error);
/* Writes the two addresses by which a program finds the pool. */
void roundel_attach_pool(Pool *pool, int64_t *slots);
void roundel_destroy_pool(Pool *pool);
int32_t roundel_start_worker(int64_t *words, int32_t (*serve)(void *), void *slot, void **lock);
void roundel_wait(void *lock);
void roundel_wake(void *lock);

/* variables.c */

/* A list of a session's variables, which its programs share by key. */
typedef struct Variable *Variables;

/* Returns a variable's bytes, which are made on first use, or null if there is no memory. */
void *roundel_variable(Variables *variables, const StoredVariable *stored);
void roundel_reset_variables(Variables variables);
void roundel_free_variables(Variables *variables);

/* custom.c */

/* A list of the functions that the application has registered for custom operators. */
typedef struct CustomOperator *CustomOperators;
typedef struct CustomCall CustomCall;

/* Finds the function for the call that a blob describes. It lasts as long as the package. */
NNFW_STATUS roundel_bind_call(CustomCall **call, Package *package, Blob blob,
                              CustomOperators operators, Error *error);
int32_t roundel_call_custom(CustomCall *call, const int64_t *frame);
void roundel_free_operators(CustomOperators *operators);

/* program.c */

/* The statuses of generated code, besides 0 and the numbers of faults. */
enum { HOST_FAILED = -1, SHAPES_REFUSED = -2 };
typedef int32_t (*TableFunction)(int64_t *table);

typedef struct {
  StoredProgram stored;
  Image image;
  TableFunction prepare, run;
  /* It starts with the addresses of the inputs, and then of the outputs. */
  int64_t *table;
  Buffer table_memory, *blocks;
} Program;

/* What all the programs of a session share. */
typedef struct {
  Package package;
  const InstructionSet *instruction_set;
  Image support;
  Variables variables;
  CustomOperators custom_operators;
  Pool *pool;
  size_t threads;
} Runtime;

/* The program must stay where it is, and be unloaded even if this fails. */
NNFW_STATUS roundel_load_program(Program *program, Runtime *runtime, const EntryPoint *entry,
                                 Blob blob, Error *error);
/* Returns why `prepare` has refused some shapes. */
const char *roundel_refusal(const Program *program);
/* Turns a status of `run` into an error. */
NNFW_STATUS roundel_run_failed(const Program *program, int32_t status, Error *error);
void roundel_unload_program(Program *program);
int32_t roundel_reserve(Program *program);

/* A slot has 64 bits, whatever the width of a pointer. */
#define AS_SLOT(pointer) ((int64_t)(uintptr_t)(pointer))

#endif
