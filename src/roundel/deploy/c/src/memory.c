/* Allocates aligned buffers, and regions of small objects. */
#include "base.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { ALIGNMENT = 64, MAP_FROM_BYTES = 64 << 10, HUGE_PAGE = 2 << 20 };

bool roundel_reserve_buffer(Buffer *buffer, uint64_t size, bool dense) {
  if (buffer->data && size <= buffer->capacity) return true;
  if (size > PTRDIFF_MAX / 3 * 2 - 2 * HUGE_PAGE) return false;
  /* A buffer that has grown will likely grow again, and untouched pages cost nothing. */
  size_t capacity = (size_t)(buffer->data ? size + size / 2 : size);
  roundel_free_buffer(buffer);
  /* Huge pages spread evenly over the L2 cache. */
  bool huge = dense && capacity >= HUGE_PAGE / 4;
  size_t alignment = huge ? HUGE_PAGE : ALIGNMENT, total = capacity + 2 * alignment;
  if (capacity < MAP_FROM_BYTES) {
    if (!(buffer->allocation = calloc(total, 1))) return false;
  } else {
    void *pages = mmap(NULL, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return false;
    if (huge) madvise(pages, total, MADV_HUGEPAGE);
    buffer->allocation = pages;
    buffer->mapped_bytes = total;
  }
  buffer->data = (uint8_t *)buffer->allocation + -(uintptr_t)buffer->allocation % alignment;
  buffer->capacity = capacity;
  return true;
}

void roundel_fill_buffer(Buffer *buffer, uint8_t byte) {
  /* Dropped pages read as zeros, so a KV cache takes memory only as it fills. */
  if (byte || !buffer->mapped_bytes ||
      madvise(buffer->allocation, buffer->mapped_bytes, MADV_DONTNEED)) {
    memset(buffer->data, byte, buffer->capacity);
  }
}

void roundel_free_buffer(Buffer *buffer) {
  if (buffer->mapped_bytes) {
    munmap(buffer->allocation, buffer->mapped_bytes);
  } else {
    free(buffer->allocation);
  }
  *buffer = (Buffer){0};
}

struct Allocation {
  struct Allocation *next;
  int64_t contents[];
};

void *roundel_allocate(Region *region, size_t count, size_t item_bytes) {
  if (count > PTRDIFF_MAX / item_bytes) return NULL;
  struct Allocation *allocation = calloc(sizeof *allocation + count * item_bytes, 1);
  if (!allocation) return NULL;
  allocation->next = *region;
  *region = allocation;
  return allocation->contents;
}

void roundel_free_region(Region *region) {
  while (*region) {
    struct Allocation *first = *region;
    *region = first->next;
    free(first);
  }
}
