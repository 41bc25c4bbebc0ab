/* The functions that configure a session, and the environment variables that ONE reads too. */
#include "session.h"

#include <stdlib.h>
#include <string.h>

#include "nnfw_version.h"

/* ONE's backends for the CPU, whose work a package's code does. */
static const char *const CPU_BACKENDS[] = {"cpu", "ruy", "xnnpack", "acl_neon", "ggml", "train"};
/* The settings of ONE's scheduler and logs, which mean nothing to compiled code. */
static const char *const IGNORED_KEYS[] = {"EXECUTOR",       "USE_SCHEDULER",  "PROFILING_MODE",
                                           "GRAPH_DOT_DUMP", "OP_BACKEND_ALLOPS", "ENABLE_LOG"};

static bool is_among(const char *const *names, size_t count, const char *name, size_t length) {
  for (size_t i = 0; i < count; i++) {
    if (strlen(names[i]) == length && !memcmp(names[i], name, length)) return true;
  }
  return false;
}

/* Returns false unless the whole text is a whole number. */
static bool parse_number(const char *text, long *number) {
  char *end;
  long parsed = strtol(text, &end, 10);
  if (end == text || *end) return false;
  *number = parsed;
  return true;
}

static bool is_on(const char *text) {
  long number = 0;
  return text && (!strcmp(text, "true") || (parse_number(text, &number) && number));
}

void roundel_configure_from_environment(nnfw_session *session) {
  const char *threads = getenv("NUM_THREADS"), *workspace = getenv("WORKSPACE_DIR");
  if (!threads || !parse_number(threads, &session->wanted_threads)) session->wanted_threads = 1;
  snprintf(session->workspace, sizeof session->workspace, "%s", workspace ? workspace : ".");
  strcpy(session->backends, "cpu");
  session->trace.is_on = is_on(getenv("TRACING_MODE"));
  session->error.quiet = is_on(getenv("ROUNDEL_QUIET"));
}

NNFW_STATUS nnfw_set_config(nnfw_session *session, const char *key, const char *value) {
  EXPECT_STATE(session, LOADED);
  EXPECT_POINTER(session, key);
  EXPECT_POINTER(session, value);
  if (!strcmp(key, "NUM_THREADS")) {
    if (parse_number(value, &session->wanted_threads)) return OK;
    return FAIL(&session->error, "NUM_THREADS is '%s', but must be a whole number", value);
  }
  if (!strcmp(key, "TRACING_MODE")) {
    session->trace.is_on = is_on(value);
  } else if (!is_among(IGNORED_KEYS, COUNT_OF(IGNORED_KEYS), key, strlen(key))) {
    return FAIL(&session->error, "there is no setting '%s'; use NUM_THREADS or TRACING_MODE", key);
  }
  return OK;
}

NNFW_STATUS nnfw_get_config(nnfw_session *session, const char *key, char *value, size_t size) {
  EXPECT_STATE(session, LOADED);
  EXPECT_POINTER(session, key);
  EXPECT_POINTER(session, value);
  char threads[24];
  snprintf(threads, sizeof threads, "%ld", session->wanted_threads);
  const char *const settings[][2] = {{"BACKENDS", session->backends},
                                     {"EXECUTOR", "Linear"},
                                     {"NUM_THREADS", threads},
                                     {"TRACING_MODE", session->trace.is_on ? "1" : "0"},
                                     {"TARGET", session->runtime.instruction_set->name}};
  for (size_t i = 0; i < COUNT_OF(settings); i++) {
    if (strcmp(key, settings[i][0])) continue;
    size_t needed = strlen(settings[i][1]) + 1;
    if (needed > size) return FAIL(&session->error, "%s needs %zu bytes", key, needed);
    strcpy(value, settings[i][1]);
    return OK;
  }
  return FAIL(&session->error, "there is no setting '%s'", key);
}

/* Counts the backends for the CPU and the others, in a list such as "a;b" or "0=a;1=b". */
static void count_backends(const char *list, size_t *on_cpu, size_t *others) {
  for (*on_cpu = *others = 0; *list; list += strspn(list, ";=")) {
    size_t length = strcspn(list, ";=");
    if (length && list[length] != '=') {
      ++*(is_among(CPU_BACKENDS, COUNT_OF(CPU_BACKENDS), list, length) ? on_cpu : others);
    }
    list += length;
  }
}

static NNFW_STATUS refuse_backends(nnfw_session *session, const char *list) {
  return FAIL(&session->error,
              "the backends '%s' cannot be used, since a package runs on the CPU and on no GPU or "
              "NPU; choose cpu",
              list);
}

NNFW_STATUS roundel_check_backends(nnfw_session *session) {
  size_t on_cpu, others;
  count_backends(session->backends, &on_cpu, &others);
  return on_cpu ? OK : refuse_backends(session, session->backends);
}

NNFW_STATUS nnfw_set_backends_per_operation(nnfw_session *session, const char *settings) {
  EXPECT_STATE(session, ANY_STATE);
  if (!settings) return FAIL(&session->error, "%s: settings is null", __func__);
  EXPECT_STATE(session, LOADED);
  size_t on_cpu, others;
  count_backends(settings, &on_cpu, &others);
  return others ? refuse_backends(session, settings) : OK;
}

static NNFW_STATUS copy_setting(nnfw_session *session, char *setting, size_t size,
                                const char *text) {
  if (strnlen(text, size) == size) {
    return FAIL(&session->error, "'%.*s...' passes the limit of %zu bytes", 30, text, size - 1);
  }
  strcpy(setting, text);
  return OK;
}

NNFW_STATUS nnfw_set_available_backends(nnfw_session *session, const char *backends) {
  EXPECT_STATE(session, LOADED);
  EXPECT_POINTER(session, backends);
  return copy_setting(session, session->backends, sizeof session->backends, backends);
}

NNFW_STATUS nnfw_set_workspace(nnfw_session *session, const char *dir) {
  EXPECT_POINTER(session, dir);
  EXPECT_STATE(session, CREATED);
  return copy_setting(session, session->workspace, sizeof session->workspace, dir);
}

NNFW_STATUS nnfw_set_prepare_config(nnfw_session *session, NNFW_PREPARE_CONFIG key,
                                    const char *value) {
  (void)value;
  EXPECT_STATE(session, LOADED);
  if (key == NNFW_ENABLE_INTERNAL_OUTPUT_ALLOC) {
    session->allocates_outputs = true;
  } else if (key != NNFW_PREPARE_CONFIG_PROFILE) {
    return FAIL(&session->error, "NNFW_PREPARE_CONFIG has no key %d", (int)key);
  }
  return OK;
}

NNFW_STATUS nnfw_reset_prepare_config(nnfw_session *session) {
  EXPECT_STATE(session, LOADED);
  session->allocates_outputs = false;
  return OK;
}

NNFW_STATUS nnfw_set_execute_config(nnfw_session *session, NNFW_RUN_CONFIG key, const char *value) {
  (void)value;
  EXPECT_STATE(session, READY);
  if (key == NNFW_RUN_CONFIG_DUMP_MINMAX) {
    return FAIL(&session->error, "recording ranges serves quantizing, which needs a compiler on "
                                 "the device; run roundel quantize on a computer");
  }
  if (key != NNFW_RUN_CONFIG_TRACE && key != NNFW_RUN_CONFIG_PROFILE) {
    return FAIL(&session->error, "NNFW_RUN_CONFIG has no key %d", (int)key);
  }
  session->trace.is_on = true;
  return OK;
}

NNFW_STATUS nnfw_reset_execute_config(nnfw_session *session) {
  EXPECT_STATE(session, READY);
  session->trace.is_on = false;
  return OK;
}

NNFW_STATUS nnfw_query_info_u32(nnfw_session *session, NNFW_INFO_ID id, uint32_t *val) {
  if (id != NNFW_INFO_ID_VERSION || !val) {
    return FAIL(session ? &session->error : NULL,
                "%s takes NNFW_INFO_ID_VERSION and a place for the value", __func__);
  }
  *val = NNFW_VERSION;
  return OK;
}
