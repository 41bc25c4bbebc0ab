// Allocates blocks in one WebAssembly memory, which grows as they do.

import { RoundelError } from "./errors.js";

const PAGE_BYTES = 1 << 16;
const ALIGNMENT = 64;
/** The stack lies below this. The compiler relies on every block lying above it. */
export const STACK_BYTES = 1 << 20;
/** Keeps a vector load that begins in the last block inside the memory. */
const PADDING_BYTES = 4096;
const MAX_BYTES = 2 ** 32;

/** A first-fit allocator, which joins adjacent free ranges. */
export class Heap {
  memory = new WebAssembly.Memory({ initial: STACK_BYTES / PAGE_BYTES });
  /** The free ranges in order. The last reaches beyond the memory's present end. */
  #free = [{ start: STACK_BYTES, end: MAX_BYTES - PADDING_BYTES }];
  #sizes = new Map();

  allocate(bytes) {
    const size = Math.ceil(Math.max(bytes, 1) / ALIGNMENT) * ALIGNMENT;
    const range = this.#free.find(({ start, end }) => end - start >= size);
    if (!range || !this.#grow(range.start + size + PADDING_BYTES)) {
      throw new RoundelError("memory", `there is no memory for ${bytes} more bytes`);
    }
    const address = range.start;
    range.start += size;
    this.#sizes.set(address, size);
    return address;
  }

  /** Frees a block. The address 0 stands for none. */
  release(address) {
    if (!address) return;
    const freed = { start: address, end: address + this.#sizes.get(address) };
    this.#sizes.delete(address);
    const ranges = [...this.#free, freed].sort((a, b) => a.start - b.start || a.end - b.end);
    this.#free = [];
    for (const range of ranges) {
      const last = this.#free.at(-1);
      if (last?.end === range.start) last.end = range.end;
      else this.#free.push(range);
    }
  }

  /** Returns the address of a new block that holds a copy of a Uint8Array. */
  store(content) {
    const address = this.allocate(content.length);
    this.view(Uint8Array, address, content.length).set(content);
    return address;
  }

  /** Returns a typed array in the memory, which is valid until the next allocation. */
  view(ArrayType, address, length) {
    return new ArrayType(this.memory.buffer, address, length);
  }

  #grow(end) {
    const pages = Math.ceil((end - this.memory.buffer.byteLength) / PAGE_BYTES);
    try {
      if (pages > 0) this.memory.grow(pages);
      return true;
    } catch {
      return false;
    }
  }
}

/** A block that grows to the largest size that has been asked for, and loses its content then. */
export class GrowingBlock {
  address = 0;
  capacity = 0;
  #heap;

  constructor(heap) {
    this.#heap = heap;
  }

  /** Returns the address of at least so many bytes. */
  reserve(bytes) {
    if (this.address && bytes <= this.capacity) return this.address;
    // Growing by half at least bounds the gaps that a series of larger sizes leaves behind.
    const roomy = Math.max(bytes, Math.floor(1.5 * this.capacity));
    this.#heap.release(this.address);
    this.address = this.capacity = 0;
    this.address = this.#heap.allocate(roomy);
    this.capacity = roomy;
    return this.address;
  }
}
