// Instantiates a package's code, and calls each program through its table of 64-bit slots.

import { RoundelError } from "./errors.js";
import { GrowingBlock, Heap, STACK_BYTES } from "./heap.js";

const HOST_FAILED = -1;
const SHAPES_REFUSED = -2;
/** The slots that describe a block of memory. */
const [ADDRESS, CAPACITY, NEEDED, BLOCK_SLOTS] = [0, 1, 2, 3];
/** For each extension, a module with one of its instructions, which only some engines accept. */
const PROBES = {
  // (func (param v128) (result v128) (f32x4.abs (local.get 0)))
  simd128: probe(0xfd, 0xe0, 0x01),
  // The same, with i32x4.relaxed_trunc_f32x4_s.
  "relaxed-simd": probe(0xfd, 0x81, 0x02),
};

function probe(...instruction) {
  const header = [0, 97, 115, 109, 1, 0, 0, 0];
  const declarations = [1, 6, 1, 0x60, 1, 0x7b, 1, 0x7b, 3, 2, 1, 0];
  return Uint8Array.of(...header, ...declarations, 10, 9, 1, 7, 0, 0x20, 0, ...instruction, 11);
}

/** Checks that this engine has all the extensions that an instruction set needs. */
export function runsHere({ features }) {
  return features.every((name) => name in PROBES && WebAssembly.validate(PROBES[name]));
}

async function compile(code) {
  try {
    return await WebAssembly.compile(code);
  } catch (cause) {
    const message = `this engine refuses the package's code: ${cause.message}`;
    throw new RoundelError("unsupported", message, { cause });
  }
}

/** The memory, weights, variables and programs that a package's signatures share. */
export class LoadedPackage {
  heap = new Heap();
  /** The programs of each graph. A run takes the first that accepts its inputs' shapes. */
  programs = new Map();
  /** The functions that quantize and dequantize. */
  conversions;
  #constants = new Map();
  #variables = new Map();
  #stackPointer = new WebAssembly.Global({ value: "i32", mutable: true }, STACK_BYTES);

  /** Copies all that it needs, so that the file's bytes can be freed. */
  static async load(file, instructionSet) {
    const loaded = new LoadedPackage();
    for (const link of instructionSet.programs) {
      const record = file.program(link);
      const module = await compile(file.read(record.code));
      const program = new Program(loaded.heap, record, [
        ...record.constants.map((blob) => loaded.#constant(file, blob)),
        ...record.variables.map((variable) => loaded.#variable(file, variable)),
      ]);
      program.code = await loaded.#instantiate(module, program.imports);
      loaded.programs.set(link.graph, [...(loaded.programs.get(link.graph) ?? []), program]);
    }
    const support = await compile(file.read(instructionSet.support));
    loaded.conversions = await loaded.#instantiate(support, {});
    loaded.reset();
    return loaded;
  }

  /** Gives every variable its first value. */
  reset() {
    for (const { address, size, fill, initial } of this.#variables.values()) {
      const bytes = this.heap.view(Uint8Array, address, size);
      if (initial.length) bytes.set(initial);
      else bytes.fill(fill);
    }
  }

  #constant(file, blob) {
    const key = `${blob.offset}+${blob.size}`;
    if (!this.#constants.has(key)) this.#constants.set(key, this.heap.store(file.read(blob)));
    return this.#constants.get(key);
  }

  #variable(file, { key, size, fill, initial }) {
    if (!this.#variables.has(key)) {
      const address = this.heap.allocate(size);
      this.#variables.set(key, { address, size, fill, initial: file.read(initial).slice() });
    }
    return this.#variables.get(key).address;
  }

  async #instantiate(module, functions) {
    const [data] = WebAssembly.Module.customSections(module, "data");
    const env = {
      memory: this.heap.memory,
      __memory_base: this.heap.store(new Uint8Array(data)),
      __stack_pointer: this.#stackPointer,
      ...functions,
    };
    return (await WebAssembly.instantiate(module, { env })).exports;
  }
}

/** One program, with its table and its blocks of memory. */
class Program {
  /** The module's exports. */
  code;
  /** The functions that the module calls. */
  imports = {
    roundel_reserve: () => this.#reserve(),
    roundel_interrupted: () => 0,
    timespec_get: (address) => this.#readClock(address >>> 0),
  };
  #heap;
  #record;
  #addresses;
  #table;
  #blocks;
  #trace;
  /** The inputs' dimensions that it was last prepared for. */
  #prepared = null;
  /** What `#reserve` caught. */
  #failure = null;

  /** `addresses` are those of the constants and then of the variables. */
  constructor(heap, record, addresses) {
    this.#heap = heap;
    this.#record = record;
    this.#addresses = addresses;
    this.#table = heap.store(new Uint8Array(8 * record.tableSlots));
    this.#blocks = Array.from({ length: record.blockCount }, () => new GrowingBlock(heap));
    this.#trace = new GrowingBlock(heap);
  }

  /** Readies the program for the inputs' shapes, and returns whether it accepts them. */
  prepare(shapes, outputCount) {
    const dims = shapes.flat();
    if (this.#prepared?.every((dim, number) => dim === dims[number])) return true;
    this.#prepared = null;
    this.#write(shapes.length + outputCount, this.#addresses);
    this.#write(this.#record.firstInputDimSlot, dims);
    const status = this.code.roundel_prepare(this.#table);
    if (status === SHAPES_REFUSED) return false;
    this.#check(status);
    this.#prepared = dims;
    return true;
  }

  /** Says why `prepare` refused. */
  get refusal() {
    return this.#record.refusals[this.#read(this.#record.firstFaultSlot)];
  }

  /** Checks whether an output's shape depends on data, so that the program allocates it. */
  allocates(output) {
    return Boolean(this.#record.dataSizedOutputs[output]);
  }

  /** Returns the outputs' shapes. Those that depend on data are known only after a run. */
  outputShapes(ranks) {
    let slot = this.#record.firstInputDimSlot + this.#prepared.length;
    return ranks.map((rank) => Array.from({ length: rank }, () => this.#read(slot++)));
  }

  /** Takes the addresses of the inputs and of the outputs, and returns those of the outputs. */
  run(inputs, outputs) {
    this.#write(0, [...inputs, ...outputs]);
    this.#check(this.code.roundel_run(this.#table));
    return outputs.map((_, number) => this.#read(inputs.length + number));
  }

  /** Calls `run`, and returns the time that each of this program's steps took in it. */
  profile(run) {
    const { steps, traceSlot } = this.#record;
    const trace = this.#trace.reserve(16 * (steps.length + 1));
    this.#write(traceSlot, [trace]);
    try {
      run();
    } finally {
      this.#write(traceSlot, [0]);
    }
    const words = this.#heap.view(BigInt64Array, trace, 2 * (steps.length + 1));
    const time = (step) => Number(words[2 * step]) * 1e3 + Number(words[2 * step + 1]) / 1e6;
    return steps.map((label, step) => ({ label, milliseconds: time(step + 1) - time(step) }));
  }

  #read(slot) {
    return Number(this.#heap.view(BigInt64Array, this.#table + 8 * slot, 1)[0]);
  }

  #write(firstSlot, numbers) {
    const slots = this.#heap.view(BigInt64Array, this.#table + 8 * firstSlot, numbers.length);
    numbers.forEach((number, index) => (slots[index] = BigInt(number)));
  }

  #check(status) {
    if (status === HOST_FAILED) {
      const failure = this.#failure;
      // The arena may have moved.
      this.#failure = this.#prepared = null;
      throw failure ?? new RoundelError("memory", "the run needs a block of more than 2 GiB");
    }
    if (status) {
      const { faults, firstFaultSlot } = this.#record;
      const message = faults[status - 1].replace(/\{\{|\}\}|\{(\d)\}/g, (brace, detail) =>
        detail ? this.#read(firstFaultSlot + Number(detail)) : brace[0],
      );
      throw new RoundelError("input", message);
    }
  }

  /** Grows the blocks that are too small. Throwing would leave the code's stack pointer behind. */
  #reserve() {
    for (const [number, block] of this.#blocks.entries()) {
      const slot = this.#record.hostSlot + 1 + BLOCK_SLOTS * number;
      const needed = this.#read(slot + NEEDED);
      if (needed <= this.#read(slot + CAPACITY)) continue;
      try {
        block.reserve(needed);
      } catch (error) {
        this.#failure = error;
      }
      this.#write(slot + ADDRESS, [block.address, block.capacity, 0]);
    }
    return this.#failure ? 1 : 0;
  }

  #readClock(address) {
    const now = performance.now();
    const time = [Math.floor(now / 1e3), Math.floor((now % 1e3) * 1e6)];
    this.#heap.view(BigInt64Array, address, 2).set(time.map(BigInt));
    return 1;
  }
}
