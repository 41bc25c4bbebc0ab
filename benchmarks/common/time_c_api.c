/* Times a package from C, for c_api.py. Usage: c_api PACKAGE THREADS

   It first prints the microseconds from loading to the first result, and the kilobytes by which the
   process grew. Then, for each count that it reads, it prints the median of so many runs. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <nnfw.h>
#include <nnfw_internal.h>

#define CHECK(call) if ((call) != NNFW_STATUS_NO_ERROR) exit(EXIT_FAILURE)

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static long peak_kilobytes(void) {
  char line[256];
  long peak = 0;
  FILE *status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %ld", &peak);
  fclose(status);
  return peak;
}

/* Gives dynamic axes the size 1, and returns the bytes of a float32 or 8-bit tensor. */
static size_t bytes_of(nnfw_tensorinfo *info) {
  size_t bytes = info->dtype == NNFW_TYPE_TENSOR_FLOAT32 ? 4 : 1;
  for (int axis = 0; axis < info->rank; axis++) bytes *= info->dims[axis] = abs(info->dims[axis]);
  return bytes;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
  if (argc != 3) return EXIT_FAILURE;
  long before = peak_kilobytes();
  double start = microseconds();
  nnfw_session *session;
  nnfw_tensorinfo info;
  CHECK(nnfw_create_session(&session));
  CHECK(nnfw_load_model_from_file(session, argv[1]));
  CHECK(nnfw_set_config(session, "NUM_THREADS", argv[2]));
  CHECK(nnfw_prepare(session));
  CHECK(nnfw_input_tensorinfo(session, 0, &info));
  size_t bytes = bytes_of(&info);
  unsigned char *input = malloc(bytes);
  for (size_t i = 0; i < bytes; i++) input[i] = 0x3E;
  CHECK(nnfw_set_input_tensorinfo(session, 0, &info));
  CHECK(nnfw_set_input(session, 0, info.dtype, input, bytes));
  CHECK(nnfw_output_tensorinfo(session, 0, &info));
  bytes = bytes_of(&info);
  CHECK(nnfw_set_output(session, 0, info.dtype, malloc(bytes), bytes));
  CHECK(nnfw_run(session));
  double first = microseconds() - start;
  printf("%f %ld\n", first, peak_kilobytes() - before);

  int count;
  while (!fflush(stdout) && scanf("%d", &count) == 1) {
    double *times = malloc(count * sizeof *times);
    for (int i = 0; i < count; i++) {
      start = microseconds();
      CHECK(nnfw_run(session));
      times[i] = microseconds() - start;
    }
    qsort(times, count, sizeof *times, ascending);
    printf("%f\n", times[count / 2]);
    free(times);
  }
  CHECK(nnfw_close_session(session));
  return EXIT_SUCCESS;
}
