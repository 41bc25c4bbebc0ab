/* Runs one program, as a host with no Python does. Every buffer is an allocation of its own, so
   that a sanitizer sees any access outside it.

   Input:  a `Layout`; the slots that follow the buffers'; for each buffer a `Header` and its first
           contents.
   Output: the status, the slots that follow the buffers', then the outputs' contents. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern int32_t roundel_prepare(int64_t *table);
extern int32_t roundel_run(int64_t *table);

typedef struct { int64_t buffers, slots, host_slot, blocks; } Layout;
/* `item_bytes` is 0 but for an output. */
typedef struct { int64_t size, item_bytes, first_dim_slot, rank; } Header;
typedef struct { int64_t address, capacity, needed; } Block;

static Layout layout;

int32_t roundel_interrupted(void) { return 0; }

int32_t roundel_reserve(uint8_t *context) {
  Block *blocks = (Block *)(void *)context;
  for (Block *block = blocks; block < blocks + layout.blocks; block++) {
    if (block->needed <= block->capacity) continue;
    free((void *)(intptr_t)block->address);
    block->address = (intptr_t)memset(malloc(block->needed), 0xff, block->needed);
    block->capacity = block->needed;
  }
  return 0;
}

static void take(void *into, size_t size) {
  if (size && fread(into, size, 1, stdin) != 1) abort();
}

int main(void) {
  take(&layout, sizeof layout);
  int64_t *table = calloc(layout.slots, sizeof *table);
  Header *headers = calloc(layout.buffers, sizeof *headers);
  void **buffers = calloc(layout.buffers, sizeof *buffers);
  Block *blocks = (Block *)(table + layout.host_slot + 1);
  take(table + layout.buffers, (layout.slots - layout.buffers) * sizeof *table);
  table[layout.host_slot] = (intptr_t)blocks;

  int64_t status = roundel_prepare(table);
  for (int64_t i = 0; i < layout.buffers; i++) {
    take(headers + i, sizeof *headers);
    table[i] = (intptr_t)(buffers[i] = malloc(headers[i].size));
    take(buffers[i], headers[i].size);
  }
  if (!status) status = roundel_run(table);

  fwrite(&status, sizeof status, 1, stdout);
  fwrite(table + layout.buffers, sizeof *table, layout.slots - layout.buffers, stdout);
  for (int64_t i = 0; i < layout.buffers; i++) {
    int64_t size = status ? 0 : headers[i].item_bytes;
    for (int64_t axis = 0; axis < headers[i].rank; axis++) {
      size *= table[headers[i].first_dim_slot + axis];
    }
    if (size) fwrite((void *)(intptr_t)table[i], 1, size, stdout);
    free(buffers[i]);
  }
  for (int64_t i = 0; i < layout.blocks; i++) free((void *)(intptr_t)blocks[i].address);
  free(buffers);
  free(headers);
  free(table);
  return 0;
}
