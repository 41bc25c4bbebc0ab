/* What every file of the library needs: the public API, errors and memory. Include it first. */
#ifndef ROUNDEL_BASE_H
#define ROUNDEL_BASE_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#define _FILE_OFFSET_BITS 64

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The library is compiled with hidden visibility, so it exports only what these declare. */
#pragma GCC visibility push(default)
#include "nnfw.h"
#include "nnfw_experimental.h"
#include "nnfw_internal.h"
#pragma GCC visibility pop

#define OK NNFW_STATUS_NO_ERROR
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define MAX_PATH_BYTES 4096

/* Returns from the calling function if the call fails. */
#define TRY(call)                        \
  do {                                   \
    NNFW_STATUS status_ = (call);        \
    if (status_ != OK) return status_;   \
  } while (0)

/* error.c */

typedef struct {
  /* Whether failures are kept from standard error, where ONE's programs expect them. */
  bool quiet;
  char text[NNFW_MAX_ERROR_LENGTH];
} Error;

/* Records a message and returns `status`. Without an `error`, the message is only printed. */
NNFW_STATUS roundel_fail(Error *error, NNFW_STATUS status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
#define FAIL(error, ...) roundel_fail(error, NNFW_STATUS_ERROR, __VA_ARGS__)
NNFW_STATUS roundel_out_of_memory(Error *error);

/* Appends to the text in a buffer of `size` bytes, as much as fits. */
void roundel_append(char *text, size_t size, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* memory.c */

/* Memory that is aligned for vectors, and starts as zeros. */
typedef struct {
  uint8_t *data;
  size_t capacity;
  void *allocation;
  /* 0 if it came from the heap. */
  size_t mapped_bytes;
} Buffer;

/* Makes a buffer hold `size` bytes, and loses its contents if it has to grow. A `dense` buffer
   will be used all over, so it may take huge pages. Returns false if there is no memory. */
bool roundel_reserve_buffer(Buffer *buffer, uint64_t size, bool dense);
void roundel_fill_buffer(Buffer *buffer, uint8_t byte);
void roundel_free_buffer(Buffer *buffer);

/* Holds many small allocations, which are freed together. */
typedef struct Allocation *Region;
/* Returns a zeroed array, or null if there is no memory. */
void *roundel_allocate(Region *region, size_t count, size_t item_bytes);
void roundel_free_region(Region *region);

/* checksum.c */

uint64_t roundel_checksum(const uint8_t *data, size_t size);

/* cpu.c */

/* Takes LLVM's name for an extension. One that the library does not know counts as missing. */
bool roundel_cpu_has(const char *feature);
int roundel_usable_cores(void);

#endif
