/* Implements the libc functions that a model may call, since a cross compiler need not bring one. */
#include <stddef.h>
#include <stdint.h>

#ifdef __ARM_FEATURE_UNALIGNED
typedef uint32_t __attribute__((may_alias, aligned(1))) word;
#define GO_BY_WORDS(a, b) 1
#else
typedef uint32_t __attribute__((may_alias)) word;
#define GO_BY_WORDS(a, b) (((uintptr_t)(a) | (uintptr_t)(b)) % 4 == 0)
#endif

/* Copies from low addresses to high, which memmove relies on. */
void *memcpy(void *destination, const void *source, size_t size) {
  unsigned char *to = destination;
  const unsigned char *from = source;
  if (GO_BY_WORDS(to, from)) {
    for (; size >= 16; size -= 16, to += 16, from += 16) {
      ((word *)to)[0] = ((const word *)from)[0];
      ((word *)to)[1] = ((const word *)from)[1];
      ((word *)to)[2] = ((const word *)from)[2];
      ((word *)to)[3] = ((const word *)from)[3];
    }
    for (; size >= 4; size -= 4, to += 4, from += 4) *(word *)to = *(const word *)from;
  }
  while (size--) *to++ = *from++;
  return destination;
}

void *memmove(void *destination, const void *source, size_t size) {
  unsigned char *to = (unsigned char *)destination + size;
  const unsigned char *from = (const unsigned char *)source + size;
  if ((uintptr_t)destination - (uintptr_t)source >= size) return memcpy(destination, source, size);
  if (GO_BY_WORDS(to, from)) {
    for (; size >= 4; size -= 4) *(word *)(to -= 4) = *(const word *)(from -= 4);
  }
  while (size--) *--to = *--from;
  return destination;
}

void *memset(void *destination, int byte, size_t size) {
  unsigned char *to = destination;
  uint32_t four = (unsigned char)byte * 0x01010101u;
  if (GO_BY_WORDS(to, 0)) {
    for (; size >= 16; size -= 16, to += 16) {
      ((word *)to)[0] = ((word *)to)[1] = ((word *)to)[2] = ((word *)to)[3] = four;
    }
    for (; size >= 4; size -= 4, to += 4) *(word *)to = four;
  }
  while (size--) *to++ = (unsigned char)byte;
  return destination;
}

#ifdef __arm__
/* The names by which Clang calls them. */
#define FOR_ALIGNMENT(n)                                                                      \
  void __aeabi_memcpy##n(void *to, const void *from, size_t size) { memcpy(to, from, size); } \
  void __aeabi_memmove##n(void *to, const void *from, size_t size) { memmove(to, from, size); } \
  void __aeabi_memset##n(void *to, size_t size, int byte) { memset(to, byte, size); }         \
  void __aeabi_memclr##n(void *to, size_t size) { memset(to, 0, size); }
FOR_ALIGNMENT()
FOR_ALIGNMENT(4)
FOR_ALIGNMENT(8)
#endif

#ifdef __clang__
/* Zig's runtime library lacks it. Floats from 2**23 up are whole, so adding that rounds. */
float rintf(float x) {
  float size = __builtin_fabsf(x);
  return size < 0x1p23f ? __builtin_copysignf((size + 0x1p23f) - 0x1p23f, x) : x;
}
#endif
