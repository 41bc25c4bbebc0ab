/* Checks and runs model images. Written by roundel export, which replaces this file. */

#include "roundel_image.h"

#define MAGIC 0x49444E52u /* "RNDI" */
/* A file has this many zeros around the image, which may so begin at any of its first bytes. */
#define SLACK ROUNDEL_IMAGE_ALIGNMENT
#define FIELD(image, name) word_at((image) + offsetof(roundel_image, name))

/* Makes code that was written as data visible to the instruction fetch. To do that in another way,
   as unprivileged code must, define ROUNDEL_IMAGE_SYNC as the name of your own function. */
#ifdef ROUNDEL_IMAGE_SYNC
void ROUNDEL_IMAGE_SYNC(const void *start, size_t size);
#else
#define ROUNDEL_IMAGE_SYNC sync_instructions

static void sync_instructions(const void *start, size_t size) {
  (void)start, (void)size;
#if defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M'
  __asm__ volatile("dsb" ::: "memory");
#if __ARM_ARCH_ISA_THUMB >= 2
  /* Cortex-M7, M55 and M85 have caches. On other cores, CCR says that they are off. */
  enum { CCR = 0x14 / 4, ICIALLU = 0x250 / 4, DCCMVAC = 0x268 / 4, LINE = 32 };
  volatile uint32_t *control = (volatile uint32_t *)0xE000ED00u;
  if (control[CCR] & 1u << 16) {
    uintptr_t line = (uintptr_t)start / LINE * LINE;
    for (; line < (uintptr_t)start + size; line += LINE) control[DCCMVAC] = line;
    __asm__ volatile("dsb" ::: "memory");
  }
  if (control[CCR] & 1u << 17) control[ICIALLU] = 0;
#endif
  __asm__ volatile("dsb\n\tisb" ::: "memory");
#elif defined(__riscv)
  /* This is fence.i, which an assembler takes by name only with Zifencei in -march. */
  __asm__ volatile(".word 0x0000100f" ::: "memory");
#endif
}
#endif

static uint32_t word_at(const unsigned char *bytes) {
  uint32_t word = 0;
  for (int i = 3; i >= 0; i--) word = word << 8 | bytes[i];
  return word;
}

/* CRC-32 as zlib has it, four bits at a time. */
static uint32_t checksum(const unsigned char *bytes, const unsigned char *end) {
  static const uint32_t remainders[16] = {
      /* REMAINDERS */};
  uint32_t crc = 0xffffffffu;
  for (; bytes != end; bytes++) {
    crc ^= *bytes;
    crc = (crc >> 4) ^ remainders[crc & 15];
    crc = (crc >> 4) ^ remainders[crc & 15];
  }
  return ~crc;
}

/* Finds the image in a file, which is read by bytes since it may be at any address. */
static int check(const unsigned char **found, const unsigned char *file, size_t size) {
  if (!file) return ROUNDEL_IMAGE_BAD_POINTER;
  if (size < sizeof(roundel_image) + SLACK) return ROUNDEL_IMAGE_DAMAGED;
  const unsigned char *image = file;
  while (image < file + SLACK - 1 && !*image) image++;
  uint32_t stated = FIELD(image, file_bytes);
  if (FIELD(image, magic) != MAGIC || stated > size || stated < sizeof(roundel_image) + SLACK) {
    return ROUNDEL_IMAGE_DAMAGED;
  }
  const unsigned char *end = image + stated - SLACK;
  if (FIELD(image, checksum) != checksum(image + offsetof(roundel_image, file_bytes), end)) {
    return ROUNDEL_IMAGE_DAMAGED;
  }
  while (end != file + stated) {
    if (*end++) return ROUNDEL_IMAGE_DAMAGED;
  }
  if (FIELD(image, version) != ROUNDEL_IMAGE_VERSION) return ROUNDEL_IMAGE_OTHER_VERSION;
  if (FIELD(image, features) & ~(uint32_t)ROUNDEL_IMAGE_FEATURES) return ROUNDEL_IMAGE_OTHER_CORE;
  *found = image;
  return ROUNDEL_IMAGE_OK;
}

static int make_ready(const roundel_image **model, const void *image) {
  if ((uintptr_t)image % ROUNDEL_IMAGE_ALIGNMENT) return ROUNDEL_IMAGE_MISALIGNED;
  *model = image;
  ROUNDEL_IMAGE_SYNC(image, (*model)->file_bytes - SLACK);
  return ROUNDEL_IMAGE_OK;
}

int roundel_image_load(const roundel_image **model, const void *file, size_t size) {
  const unsigned char *image = NULL;
  if (!model) return ROUNDEL_IMAGE_BAD_POINTER;
  *model = NULL;
  int status = check(&image, file, size);
  return status ? status : make_ready(model, image);
}

int roundel_image_load_into(const roundel_image **model, const void *file, size_t size,
                            void *buffer, size_t buffer_bytes) {
  const unsigned char *image = NULL;
  if (!model) return ROUNDEL_IMAGE_BAD_POINTER;
  *model = NULL;
  int status = buffer ? check(&image, file, size) : ROUNDEL_IMAGE_BAD_POINTER;
  if (status) return status;
  size_t length = FIELD(image, file_bytes) - SLACK;
  if (buffer_bytes < length + SLACK) return ROUNDEL_IMAGE_SMALL_BUFFER;
  unsigned char *bytes = buffer;
  size_t lead = (0 - (uintptr_t)buffer) % ROUNDEL_IMAGE_ALIGNMENT;
  __builtin_memmove(bytes + lead, image, length);
  /* The buffer then holds a whole file too, which can be loaded again or stored. */
  for (size_t i = 0; i < SLACK; i++) bytes[i < lead ? i : length + i] = 0;
  return make_ready(model, bytes + lead);
}

/* The image's own functions check their pointers. */
static int call(const roundel_image *model, uint32_t offset, void *first, void *second) {
  uintptr_t address = (uintptr_t)model + offset;
#ifdef __thumb__
  address |= 1;
#endif
  return ((int (*)(void *, void *))address)(first, second);
}

int roundel_image_reset(const roundel_image *model, void *state, size_t state_bytes) {
  if (!model) return ROUNDEL_IMAGE_BAD_POINTER;
  if (state_bytes < model->state_bytes) return ROUNDEL_IMAGE_SMALL_STATE;
  return model->reset ? call(model, model->reset, state, NULL) : ROUNDEL_IMAGE_OK;
}

int roundel_image_run(const roundel_image *model, void *arena, size_t arena_bytes, void *state,
                      size_t state_bytes) {
  if (!model) return ROUNDEL_IMAGE_BAD_POINTER;
  if (arena_bytes < model->arena_bytes) return ROUNDEL_IMAGE_SMALL_ARENA;
  if (state_bytes < model->state_bytes) return ROUNDEL_IMAGE_SMALL_STATE;
  return call(model, model->run, arena, state);
}
