/* Computes XXH64 with a seed of 0, as its specification defines it, on a little-endian CPU. */
#include "base.h"

#include <string.h>

static const uint64_t P1 = 0x9E3779B185EBCA87, P2 = 0xC2B2AE3D27D4EB4F, P3 = 0x165667B19E3779F9,
                      P4 = 0x85EBCA77C2B2AE63, P5 = 0x27D4EB2F165667C5;

static uint64_t rotate(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }

static uint64_t load(const uint8_t *data, size_t bytes) {
  uint64_t word = 0;
  memcpy(&word, data, bytes);
  return word;
}

static uint64_t mix(uint64_t sum, uint64_t word) { return rotate(sum + word * P2, 31) * P1; }

static uint64_t merge(uint64_t hash, uint64_t sum) { return (hash ^ mix(0, sum)) * P1 + P4; }

uint64_t roundel_checksum(const uint8_t *data, size_t size) {
  size_t at = 0;
  uint64_t hash = P5;
  if (size >= 32) {
    uint64_t a = P1 + P2, b = P2, c = 0, d = -P1;
    for (; size - at >= 32; at += 32) {
      a = mix(a, load(data + at, 8));
      b = mix(b, load(data + at + 8, 8));
      c = mix(c, load(data + at + 16, 8));
      d = mix(d, load(data + at + 24, 8));
    }
    hash = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);
    hash = merge(merge(merge(merge(hash, a), b), c), d);
  }
  hash += size;
  for (; size - at >= 8; at += 8) hash = rotate(hash ^ mix(0, load(data + at, 8)), 27) * P1 + P4;
  for (; size - at >= 4; at += 4) hash = rotate(hash ^ load(data + at, 4) * P1, 23) * P2 + P3;
  for (; at < size; at++) hash = rotate(hash ^ data[at] * P5, 11) * P1;
  hash = (hash ^ hash >> 33) * P2;
  hash = (hash ^ hash >> 29) * P3;
  return hash ^ hash >> 32;
}
