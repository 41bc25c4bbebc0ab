/* Runs a model twice through LiteRT's C API, with its defaults: XNNPACK on one thread.

   The arguments are the model's path, and XNNPACK's options in TOML if there are any. The inputs'
   bytes come from standard input, and the outputs' go to standard output. The second run is in
   `counted_run`, and has no set-up left to do. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The wheel has no headers. These are the functions of LiteRT 2.4, whose objects are opaque. */
typedef void *Handle;
enum { CPU = 1, READ = 0, WRITE = 1, MAX_PORTS = 16, MAX_RANK = 8 };
typedef struct { int32_t element, rank_and_flags, dims[MAX_RANK], strides[MAX_RANK]; } TensorType;
int LiteRtCreateEnvironment(int options, const void *values, Handle *);
int LiteRtCreateModelFromFile(Handle environment, const char *path, Handle *);
int LiteRtCreateOptions(Handle *);
int LiteRtSetOptionsHardwareAccelerators(Handle options, int accelerators);
int LiteRtCreateOpaqueOptions(const char *name, void *text, void (*destroy)(void *), Handle *);
int LiteRtAddOpaqueOptions(Handle options, Handle more);
int LiteRtCreateCompiledModel(Handle environment, Handle model, Handle options, Handle *);
int LiteRtGetModelSignature(Handle model, size_t index, Handle *);
int LiteRtGetRankedTensorType(Handle tensor, TensorType *);
int LiteRtCreateManagedTensorBufferFromRequirements(Handle, const TensorType *, Handle, Handle *);
int LiteRtGetTensorBufferPackedSize(Handle buffer, size_t *);
int LiteRtLockTensorBuffer(Handle buffer, void **bytes, int mode);
int LiteRtUnlockTensorBuffer(Handle buffer);
int LiteRtRunCompiledModel(Handle, size_t signature, size_t, Handle *inputs, size_t, Handle *);
typedef int Count(Handle signature, size_t *);
typedef int Tensor(Handle signature, size_t index, Handle *);
typedef int Requirements(Handle compiled, size_t signature, size_t index, Handle *);
Count LiteRtGetNumSignatureInputs, LiteRtGetNumSignatureOutputs;
Tensor LiteRtGetSignatureInputTensorByIndex, LiteRtGetSignatureOutputTensorByIndex;
Requirements LiteRtGetCompiledModelInputBufferRequirements,
    LiteRtGetCompiledModelOutputBufferRequirements;

#define CHECK(call) ((call) ? (fprintf(stderr, "failed: %s\n", #call), exit(1)) : (void)0)

typedef struct { size_t count; Handle buffers[MAX_PORTS]; } Ports;

static Handle environment, compiled, signature;
static Ports inputs, outputs;

static void allocate(Ports *ports, Count *count, Tensor *tensor_at, Requirements *requirements_of) {
  CHECK(count(signature, &ports->count) || ports->count > MAX_PORTS);
  for (size_t i = 0; i < ports->count; i++) {
    Handle tensor, requirements;
    TensorType type = {0};
    CHECK(tensor_at(signature, i, &tensor));
    CHECK(LiteRtGetRankedTensorType(tensor, &type));
    /* A dynamic batch is -1 here, and 1 in the compiled model. */
    for (int axis = 0; axis < MAX_RANK; axis++) type.dims[axis] = abs(type.dims[axis]);
    CHECK(requirements_of(compiled, 0, i, &requirements));
    CHECK(LiteRtCreateManagedTensorBufferFromRequirements(environment, &type, requirements,
                                                          ports->buffers + i));
  }
}

static void transfer(Ports *ports, int mode) {
  for (size_t i = 0; i < ports->count; i++) {
    size_t size;
    void *bytes;
    CHECK(LiteRtGetTensorBufferPackedSize(ports->buffers[i], &size));
    CHECK(LiteRtLockTensorBuffer(ports->buffers[i], &bytes, mode));
    CHECK((mode == WRITE ? fread(bytes, 1, size, stdin) : fwrite(bytes, 1, size, stdout)) != size);
    CHECK(LiteRtUnlockTensorBuffer(ports->buffers[i]));
  }
}

static void run(void) {
  CHECK(LiteRtRunCompiledModel(compiled, 0, inputs.count, inputs.buffers, outputs.count,
                               outputs.buffers));
}

void counted_run(void) { run(); }

int main(int argc, char **argv) {
  Handle model, options;
  CHECK(LiteRtCreateEnvironment(0, NULL, &environment));
  CHECK(LiteRtCreateModelFromFile(environment, argv[1], &model));
  CHECK(LiteRtCreateOptions(&options));
  CHECK(LiteRtSetOptionsHardwareAccelerators(options, CPU));
  if (argc > 2) {
    Handle more;
    CHECK(LiteRtCreateOpaqueOptions("cpu_options", strdup(argv[2]), free, &more));
    CHECK(LiteRtAddOpaqueOptions(options, more));
  }
  CHECK(LiteRtCreateCompiledModel(environment, model, options, &compiled));
  CHECK(LiteRtGetModelSignature(model, 0, &signature));
  allocate(&inputs, LiteRtGetNumSignatureInputs, LiteRtGetSignatureInputTensorByIndex,
           LiteRtGetCompiledModelInputBufferRequirements);
  allocate(&outputs, LiteRtGetNumSignatureOutputs, LiteRtGetSignatureOutputTensorByIndex,
           LiteRtGetCompiledModelOutputBufferRequirements);
  transfer(&inputs, WRITE);
  run();
  counted_run();
  transfer(&outputs, READ);
  return 0;
}
