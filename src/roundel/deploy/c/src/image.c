/* Loads a flat image: position-independent code whose only relocations are its imports' slots. */
#include "program.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

enum { IMAGE_VERSION = 1, SLOT_BYTES = 8, OFFSET_BYTES = 4 };

typedef struct {
  char magic[8];
  uint32_t version, machine, imports, exports, name_bytes, code_bytes;
} Header;

static uint32_t offset_of(const Image *image, size_t symbol) {
  uint32_t offset;
  memcpy(&offset, image->offsets + OFFSET_BYTES * symbol, OFFSET_BYTES);
  return offset;
}

/* Returns whether the blob is a whole image, and each symbol has a name and lies in the code. */
static bool parse(Image *image, Blob blob) {
  Header header;
  if (blob.size < sizeof header) return false;
  memcpy(&header, blob.data, sizeof header);
  uint64_t symbols = (uint64_t)header.imports + header.exports;
  uint64_t size = sizeof header + OFFSET_BYTES * symbols + header.name_bytes + header.code_bytes;
  if (memcmp(header.magic, "RNDLCODE", sizeof header.magic) || header.version != IMAGE_VERSION ||
      size != blob.size) {
    return false;
  }
  image->code_bytes = header.code_bytes;
  image->import_count = header.imports;
  image->export_count = header.exports;
  image->offsets = blob.data + sizeof header;
  image->names = (const char *)image->offsets + OFFSET_BYTES * symbols;
  size_t names = 0;
  for (size_t i = 0; i < header.name_bytes; i++) names += !image->names[i];
  for (size_t i = 0; i < symbols; i++) {
    uint64_t end = (uint64_t)offset_of(image, i) + (i < header.imports ? SLOT_BYTES : 1);
    if (end > header.code_bytes) return false;
  }
  return names == symbols;
}

NNFW_STATUS roundel_load_image(Image *image, Blob blob, Error *error) {
  if (!parse(image, blob)) return roundel_damaged(error, "its code is malformed");
  /* A copy, unlike a mapping of the file, works on a file system that is mounted noexec. */
  size_t size = image->code_bytes;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
  void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (pages == MAP_FAILED) return roundel_out_of_memory(error);
  image->code = memcpy(pages, blob.data + blob.size - size, size);
  const char *name = image->names;
  for (size_t i = 0; i < image->import_count; i++, name += strlen(name) + 1) {
    int64_t address = AS_SLOT(roundel_import(name));
    if (!address) {
      return FAIL(error,
                  "the package calls %s, which this library lacks; "
                  "build the library with the Roundel that compiled the package",
                  name);
    }
    memcpy(image->code + offset_of(image, i), &address, SLOT_BYTES);
  }
  /* On Arm, Linux synchronizes the instruction cache when a page first becomes executable. */
  if (mprotect(pages, size, PROT_READ | PROT_EXEC)) {
    return FAIL(error, "this system does not run generated code: %s", strerror(errno));
  }
  return OK;
}

Function roundel_image_function(const Image *image, const char *wanted) {
  const char *name = image->names;
  for (size_t i = 0; i < image->import_count + image->export_count; i++, name += strlen(name) + 1) {
    if (i >= image->import_count && !strcmp(name, wanted)) {
      return (Function)(uintptr_t)(image->code + offset_of(image, i));
    }
  }
  return NULL;
}

void roundel_unload_image(Image *image) {
  if (image->code) munmap(image->code, image->code_bytes);
  *image = (Image){0};
}
