/* The life of a session: creating, loading, preparing, choosing a signature and closing. */
#include "session.h"

#include <stdlib.h>
#include <string.h>

NNFW_STATUS roundel_expect_state(nnfw_session *session, int states, const char *function) {
  if (!session) {
    return roundel_fail(NULL, NNFW_STATUS_UNEXPECTED_NULL, "%s: session is null", function);
  }
  if (session->state & states) return OK;
  const char *when = "before nnfw_prepare";
  if (states == CREATED) {
    when = "before a model is loaded";
  } else if (session->state == CREATED) {
    when = "after nnfw_load_model_from_file";
  } else if (session->state == RUNNING) {
    when = "after nnfw_await";
  } else if (!(states & ~TRAINING)) {
    when = session->state & TRAINING ? "after nnfw_train" : "after nnfw_train_prepare";
  } else if (session->state & TRAINING) {
    when = states == LOADED ? "before nnfw_train_prepare" : "in a session that does not train";
  } else if (states == FINISHED) {
    when = "after a run";
  } else if (session->state == LOADED) {
    when = "after nnfw_prepare";
  }
  return roundel_fail(&session->error, NNFW_STATUS_INVALID_STATE, "%s can be called only %s",
                      function, when);
}

NNFW_STATUS nnfw_create_session(nnfw_session **created) {
  if (!created) return roundel_expect_state(NULL, ANY_STATE, __func__);
  nnfw_session *session = *created = calloc(1, sizeof *session);
  if (!session) return roundel_out_of_memory(NULL);
  session->state = CREATED;
  roundel_configure_from_environment(session);
  return OK;
}

void roundel_unprepare(nnfw_session *session) {
  Runtime *runtime = &session->runtime;
  roundel_destroy_pool(runtime->pool);
  runtime->pool = NULL;
  FOR_EACH(Graph, graph, session->graphs) roundel_unload_programs(graph);
  roundel_unprepare_training(session->training);
  roundel_free_variables(&runtime->variables);
  roundel_unload_image(&runtime->support);
}

static void unload(nnfw_session *session) {
  roundel_unprepare(session);
  FOR_EACH(Graph, graph, session->graphs) roundel_free_tensors(graph);
  session->graphs.items = NULL;
  session->graphs.count = 0;
  roundel_close_package(&session->runtime.package);
}

NNFW_STATUS nnfw_close_session(nnfw_session *session) {
  if (!session) return OK;
  if (session->state == RUNNING) pthread_join(session->thread, NULL);
  unload(session);
  roundel_free_operators(&session->runtime.custom_operators);
  roundel_close_trace(&session->trace);
  free(session);
  return OK;
}

static void choose_entry(nnfw_session *session, const EntryPoint *entry) {
  session->entry = entry;
  session->graph = roundel_graph_of(session, entry);
}

static NNFW_STATUS load(nnfw_session *session, const char *path) {
  Runtime *runtime = &session->runtime;
  TRY(roundel_open_package(&runtime->package, path, &session->error));
  TRY(roundel_pick_instruction_set(&runtime->package, &runtime->instruction_set, &session->error));
  TRY(roundel_create_graphs(session));
  choose_entry(session, runtime->package.entry_points.items);
  session->state = LOADED;
  return OK;
}

NNFW_STATUS nnfw_load_model_from_file(nnfw_session *session, const char *path) {
  EXPECT_STATE(session, CREATED);
  EXPECT_POINTER(session, path);
  NNFW_STATUS status = load(session, path);
  if (status != OK) unload(session);
  return status;
}

/* Limits the threads to the cores and to what the package has code for. Returns the thread count
   of the code to use, which is the least that is enough. */
static size_t choose_threads(Runtime *runtime, long wanted) {
  long cores = wanted > 1 ? roundel_usable_cores() : 1;
  size_t threads = (size_t)(wanted > 1 && wanted < cores ? wanted : cores), most = 1;
  size_t enough = SIZE_MAX;
  FOR_EACH(const ProgramLink, link, runtime->instruction_set->programs) {
    if (link->threads > most) most = link->threads;
    if (link->threads >= threads && link->threads < enough) enough = link->threads;
  }
  runtime->threads = threads < most ? threads : most;
  return enough < most ? enough : most;
}

NNFW_STATUS roundel_start_runtime(nnfw_session *session, size_t *threads) {
  Runtime *runtime = &session->runtime;
  Error *error = &session->error;
  TRY(roundel_check_backends(session));
  TRY(roundel_verify(&runtime->package, runtime->instruction_set->support, error));
  TRY(roundel_load_image(&runtime->support, runtime->instruction_set->support, error));
  *threads = choose_threads(runtime, session->wanted_threads);
  return OK;
}

static NNFW_STATUS prepare(nnfw_session *session) {
  Runtime *runtime = &session->runtime;
  Error *error = &session->error;
  size_t threads = 1;
  TRY(roundel_start_runtime(session, &threads));
  FOR_EACH(Graph, graph, session->graphs) {
    TRY(roundel_load_programs(graph, runtime, threads, error));
  }
  if (!roundel_unsized_input(session->graph)) TRY(roundel_prepare_graph(session->graph, error));
  session->state = PREPARED;
  return OK;
}

NNFW_STATUS nnfw_prepare(nnfw_session *session) {
  EXPECT_STATE(session, LOADED);
  NNFW_STATUS status = prepare(session);
  if (status != OK) roundel_unprepare(session);
  return status;
}

static NNFW_STATUS choose_signature(nnfw_session *session, const char *key) {
  char keys[512] = "";
  FOR_EACH(const EntryPoint, entry, session->runtime.package.entry_points) {
    if (entry == session->runtime.package.entry_points.items) continue;
    if (!strcmp(entry->key, key)) {
      choose_entry(session, entry);
      if (session->state == FINISHED) session->state = PREPARED;
      return OK;
    }
    roundel_append(keys, sizeof keys, "%s'%s'", *keys ? ", " : "; choose from ", entry->key);
  }
  return FAIL(&session->error, "the model has no signature '%s'%s", key, keys);
}

NNFW_STATUS nnfw_configure_signature(nnfw_session *session, const char *signature) {
  EXPECT_POINTER(session, signature);
  EXPECT_STATE(session, LOADED);
  return choose_signature(session, signature);
}

NNFW_STATUS nnfw_set_signature_run(nnfw_session *session, const char *signature) {
  EXPECT_POINTER(session, signature);
  EXPECT_STATE(session, READY);
  return choose_signature(session, signature);
}

NNFW_STATUS nnfw_reset_variables(nnfw_session *session) {
  EXPECT_STATE(session, READY);
  roundel_reset_variables(session->runtime.variables);
  return OK;
}

NNFW_STATUS nnfw_get_last_error_message(nnfw_session *session, char *buffer, size_t length) {
  /* Its own failures must not replace the message. */
  if (!session || !buffer) return NNFW_STATUS_UNEXPECTED_NULL;
  size_t needed = (size_t)snprintf(buffer, length, "%s", session->error.text);
  return needed < length ? OK : NNFW_STATUS_INSUFFICIENT_OUTPUT_SIZE;
}
