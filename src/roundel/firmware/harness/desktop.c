/* The machine under the driver, when that is an operating system. It counts no instructions. */
#include <stdio.h>
#include <stdlib.h>

#include "harness.h"

static FILE *request, *reply;

void machine_read(void *into, size_t size) {
  if (size && fread(into, size, 1, request) != 1) abort();
}

void machine_write(const void *from, size_t size) {
  if (size && (fwrite(from, size, 1, reply) != 1 || fflush(reply))) abort();
}

void *machine_take(size_t size) {
  void *memory = malloc(size ? size : 1);
  if (!memory) abort();
  return memory;
}

void machine_give_back(void *memory) { free(memory); }

void machine_clock(harness_time *now) { now->fine = now->coarse = 0; }

void machine_spin(uint32_t turns) { (void)turns; }

int main(void) {
  request = fopen("request", "rb");
  reply = fopen("reply", "wb");
  if (!request || !reply) return 1;
  harness_drive();
  return fclose(request) || fclose(reply);
}
