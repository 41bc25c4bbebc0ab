/* The state of a session, which the files of the public functions share. */
#ifndef ROUNDEL_SESSION_H
#define ROUNDEL_SESSION_H

#include "program.h"

#include <pthread.h>
#include <stdio.h>

/* An input or an output, as the application has set it up. */
typedef struct {
  const Port *port;
  /* In the model's order. A size that is not known is -1. */
  int64_t *shape;
  /* The application's buffer. */
  void *data;
  size_t length;
  /* Whether that holds floats for a quantized tensor, and whether it is NCHW for an NHWC one. */
  bool holds_floats, is_channels_first;
  /* Whether those were chosen before nnfw_prepare, and so show in the tensor's description. */
  bool shows_floats, shows_channels_first;
  /* For the model's form of the tensor, a conversion's first half, and an output with no buffer. */
  Buffer staging, halfway, own;
  /* Where the last run left an output, in the application's form. */
  const void *result;
} Tensor;

typedef struct {
  const EntryPoint *entry;
  LIST(Tensor) tensors[2];
  LIST(Program) programs;
  /* The program that is prepared for the inputs' shapes, or null if they have changed since. */
  Program *ready;
} Graph;

typedef struct {
  bool is_on;
  FILE *file;
  Buffer times;
} Trace;

/* These are bits, so that a function can name all the states in which it may be called. */
enum { CREATED = 1, LOADED = 2, PREPARED = 4, RUNNING = 8, FINISHED = 16 };
enum { PREPARED_TO_TRAIN = 32, TRAINED = 64, TRAINING = PREPARED_TO_TRAIN | TRAINED };
enum { READY = PREPARED | FINISHED, HAS_MODEL = LOADED | READY | RUNNING | TRAINING };
enum { ANY_STATE = CREATED | HAS_MODEL };
enum { MAX_BACKENDS_BYTES = 32 };

typedef struct Training Training;

struct nnfw_session {
  int state;
  Error error;
  Runtime runtime;
  LIST(Graph) graphs;
  /* The chosen signature, and the graph that it runs. */
  const EntryPoint *entry;
  Graph *graph;
  long wanted_threads;
  bool allocates_outputs;
  char backends[MAX_BACKENDS_BYTES], workspace[MAX_PATH_BYTES];
  Trace trace;
  /* Null until a function of training is called. */
  Training *training;
  /* An asynchronous run's thread, and the status that it leaves. */
  pthread_t thread;
  int32_t run_status;
};

/* session.c */

/* Checks that there is a session, and that it is in one of the states. */
NNFW_STATUS roundel_expect_state(nnfw_session *session, int states, const char *function);
#define EXPECT_STATE(session, states) TRY(roundel_expect_state(session, states, __func__))
#define EXPECT_POINTER(session, pointer)                                                          \
  TRY((pointer) ? OK                                                                              \
                : roundel_fail(session ? &(session)->error : NULL, NNFW_STATUS_UNEXPECTED_NULL,   \
                               "%s: %s is null", __func__, #pointer))

/* Loads what every program needs. `threads` becomes the thread count of the programs to load. */
NNFW_STATUS roundel_start_runtime(nnfw_session *session, size_t *threads);
/* Undoes nnfw_prepare or nnfw_train_prepare, or as much of one as succeeded. */
void roundel_unprepare(nnfw_session *session);

/* tensors.c */

NNFW_STATUS roundel_type_named(const char *name, NNFW_TYPE *type, Error *error);
NNFW_STATUS roundel_describe(const Tensor *tensor, nnfw_tensorinfo *info, Error *error);

/* training/train.c */

void roundel_unprepare_training(Training *training);

/* graph.c */

NNFW_STATUS roundel_create_graph(Graph *graph, const EntryPoint *entry, Region *region,
                                 Error *error);
/* Makes the session's graphs, with the shapes that the model declares. */
NNFW_STATUS roundel_create_graphs(nnfw_session *session);
NNFW_STATUS roundel_load_programs(Graph *graph, Runtime *runtime, size_t threads, Error *error);
void roundel_unload_programs(Graph *graph);
void roundel_free_tensors(Graph *graph);
Graph *roundel_graph_of(nnfw_session *session, const EntryPoint *entry);
/* Returns an input with a size that is not known, or null. */
const Tensor *roundel_unsized_input(const Graph *graph);
/* Finds and prepares the program for the inputs' shapes, unless it is ready. */
NNFW_STATUS roundel_prepare_graph(Graph *graph, Error *error);
void roundel_forget_shapes(Graph *graph);
/* Copies from the ready program the outputs' shapes that depend on data, or else the others. */
void roundel_read_output_shapes(Graph *graph, bool data_sized);

/* convert.c */

/* Whether a tensor is quantized in a type that converts to and from floats. */
bool roundel_has_float_form(const Port *port);
/* Whether the application's buffer differs in type or layout from the model's tensor. */
bool roundel_is_converted(const Tensor *tensor);
/* These give UINT64_MAX if the size overflows. */
uint64_t roundel_model_bytes(const Tensor *tensor);
uint64_t roundel_buffer_bytes(const Tensor *tensor);
/* Copies an input into the model's form, or an output into the application's. */
NNFW_STATUS roundel_convert(Tensor *tensor, Side side, const void *from, void *to,
                            const Image *support, Error *error);

/* config.c */

void roundel_configure_from_environment(nnfw_session *session);
NNFW_STATUS roundel_check_backends(nnfw_session *session);

/* trace.c */

/* Tells a program where to store its times, if the session is traced. */
NNFW_STATUS roundel_begin_trace(nnfw_session *session, Program *program);
NNFW_STATUS roundel_write_trace(nnfw_session *session, const Program *program);
void roundel_close_trace(Trace *trace);

#endif
