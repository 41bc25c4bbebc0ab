/* Writes the time of each step as Chrome's trace events. The file is whole after every run. */
#include "session.h"

#include <errno.h>
#include <string.h>

#define TRACE_NAME "trace.chrome.json"
static const char ENDING[] = "\n]}\n";

/* As the generated code stores it. */
typedef struct {
  int64_t seconds, nanoseconds;
} Time;

static NNFW_STATUS cannot_write(nnfw_session *session) {
  return FAIL(&session->error, "cannot write %s/" TRACE_NAME ": %s", session->workspace,
              strerror(errno));
}

NNFW_STATUS roundel_begin_trace(nnfw_session *session, Program *program) {
  Trace *trace = &session->trace;
  int64_t *slot = program->table + program->stored.trace_slot;
  *slot = 0;
  if (!trace->is_on) return OK;
  if (!trace->file) {
    char path[MAX_PATH_BYTES + sizeof "/" TRACE_NAME];
    snprintf(path, sizeof path, "%s/" TRACE_NAME, session->workspace);
    if (!(trace->file = fopen(path, "we"))) return cannot_write(session);
    fputs("{\"traceEvents\": [\n{\"name\": \"process_name\", \"ph\": \"M\", \"pid\": 0, "
          "\"args\": {\"name\": \"roundel\"}}",
          trace->file);
    fputs(ENDING, trace->file);
  }
  size_t readings = program->stored.steps.count + 1;
  if (!roundel_reserve_buffer(&trace->times, (uint64_t)readings * sizeof(Time), false)) {
    return roundel_out_of_memory(&session->error);
  }
  *slot = AS_SLOT(trace->times.data);
  return OK;
}

static long long nanoseconds(Time time) { return time.seconds * 1000000000 + time.nanoseconds; }

static void write_event(FILE *file, const char *name, long long start, long long length) {
  fputs(",\n{\"name\": \"", file);
  for (const unsigned char *c = (const unsigned char *)name; *c; c++) {
    fprintf(file, *c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
  }
  /* Times are in microseconds. With %f, the locale would choose the decimal point. */
  fprintf(file, "\", \"ph\": \"X\", \"pid\": 0, \"tid\": 0, ");
  fprintf(file, "\"ts\": %lld.%03lld, \"dur\": %lld.%03lld}", start / 1000, start % 1000,
          length / 1000, length % 1000);
}

NNFW_STATUS roundel_write_trace(nnfw_session *session, const Program *program) {
  Trace *trace = &session->trace;
  if (!trace->is_on) return OK;
  if (fseek(trace->file, -(long)strlen(ENDING), SEEK_END)) return cannot_write(session);
  const Time *time = (const Time *)trace->times.data;
  FOR_EACH(const char *, step, program->stored.steps) {
    long long start = nanoseconds(*time++);
    write_event(trace->file, *step, start, nanoseconds(*time) - start);
  }
  fputs(ENDING, trace->file);
  return fflush(trace->file) ? cannot_write(session) : OK;
}

void roundel_close_trace(Trace *trace) {
  if (trace->file) fclose(trace->file);
  roundel_free_buffer(&trace->times);
}
