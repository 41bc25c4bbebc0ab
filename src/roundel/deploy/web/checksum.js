// Computes XXH64, the checksum of a package's blobs.

const PRIME_1 = 0x9e3779b185ebca87n;
const PRIME_2 = 0xc2b2ae3d27d4eb4fn;
const PRIME_3 = 0x165667b19e3779f9n;
const PRIME_4 = 0x85ebca77c2b2ae63n;
const PRIME_5 = 0x27d4eb2f165667c5n;
const STRIPE_BYTES = 32;

const wrap = (x) => BigInt.asUintN(64, x);
const rotate = (x, bits) => wrap(x << bits) | (wrap(x) >> (64n - bits));
const round = (sum, word) => wrap(rotate(sum + word * PRIME_2, 31n) * PRIME_1);

/** Returns the high half of the product of two 32-bit numbers that are taken as unsigned. */
function highProduct(a, b) {
  const aLow = a & 0xffff;
  const aHigh = a >>> 16;
  const bLow = b & 0xffff;
  const bHigh = b >>> 16;
  const first = (Math.imul(aHigh, bLow) + (Math.imul(aLow, bLow) >>> 16)) | 0;
  const second = (Math.imul(aLow, bHigh) + (first & 0xffff)) | 0;
  return (Math.imul(aHigh, bHigh) + (first >>> 16) + (second >>> 16)) | 0;
}

/** Applies `round` to four sums and each stripe's words, in 32-bit halves, since BigInt is slow. */
function accumulate(view, end, halves) {
  for (let position = 0; position < end; position += 8) {
    const lane = (position >> 2) & 6;
    const word = view.getInt32(position, true);
    const product = Math.imul(word, 0x27d4eb4f);
    const low = (halves[lane] + product) | 0;
    const carry = (low >>> 0 < product >>> 0) | 0;
    const wordHigh = view.getInt32(position + 4, true);
    const crossed = Math.imul(word, 0xc2b2ae3d) + Math.imul(wordHigh, 0x27d4eb4f);
    const high = (halves[lane + 1] + highProduct(word, 0x27d4eb4f) + crossed + carry) | 0;
    const rotatedLow = (low << 31) | (high >>> 1);
    const rotatedHigh = (high << 31) | (low >>> 1);
    halves[lane] = Math.imul(rotatedLow, 0x85ebca87);
    halves[lane + 1] =
      highProduct(rotatedLow, 0x85ebca87 | 0) +
      Math.imul(rotatedLow, 0x9e3779b1) +
      Math.imul(rotatedHigh, 0x85ebca87);
  }
}

/** Returns the checksum of a Uint8Array as a signed BigInt, like all numbers of the format. */
export function checksum(bytes) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  let position = bytes.length - (bytes.length % STRIPE_BYTES);
  let hash = PRIME_5;
  if (position) {
    const sums = BigUint64Array.of(PRIME_1 + PRIME_2, PRIME_2, 0n, -PRIME_1);
    accumulate(view, position, new Int32Array(sums.buffer));
    hash = [1n, 7n, 12n, 18n].reduce((total, bits, lane) => total + rotate(sums[lane], bits), 0n);
    for (const sum of sums) hash = (hash ^ round(0n, sum)) * PRIME_1 + PRIME_4;
  }
  hash += BigInt(bytes.length);
  for (; position + 8 <= bytes.length; position += 8) {
    hash = rotate(hash ^ round(0n, view.getBigUint64(position, true)), 27n) * PRIME_1 + PRIME_4;
  }
  for (; position + 4 <= bytes.length; position += 4) {
    hash = rotate(hash ^ (BigInt(view.getUint32(position, true)) * PRIME_1), 23n) * PRIME_2;
    hash += PRIME_3;
  }
  for (; position < bytes.length; position++) {
    hash = rotate(hash ^ (BigInt(bytes[position]) * PRIME_5), 11n) * PRIME_1;
  }
  hash = wrap(hash);
  hash = wrap((hash ^ (hash >> 33n)) * PRIME_2);
  hash = wrap((hash ^ (hash >> 29n)) * PRIME_3);
  return BigInt.asIntN(64, hash ^ (hash >> 32n));
}
