// Describes a model's inputs and outputs, and checks the tensors that a caller gives for them.

import { RoundelError, quoted } from "./errors.js";

/** float16 is given as its bits, and a complex number as two floats. */
const ARRAY_TYPES = {
  bool: Uint8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  float16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  complex64: Float32Array,
  complex128: Float64Array,
};
const QUANTIZED_TYPES = ["int8", "uint8", "int16"];

export const elementCount = (shape) => shape.reduce((a, b) => a * b, 1);
export const formatShape = (shape) => `[${shape.join(", ")}]`;

/** An input or an output. With `floatIO`, callers see a quantized one as float32. */
export class Port {
  constructor(stored, floatIO) {
    this.stored = stored;
    this.converts = floatIO && stored.scale > 0 && QUANTIZED_TYPES.includes(stored.dtype);
    const isQuantized = stored.scale > 0 && !this.converts;
    /** What `Session.inputs` and `Session.outputs` show. */
    this.info = Object.freeze({
      name: stored.name,
      dtype: this.converts ? "float32" : stored.dtype,
      shape: Object.freeze(stored.axes.map(({ size, name }) => (size < 0 ? name : size))),
      scale: isQuantized ? stored.scale : null,
      zeroPoint: isQuantized ? stored.zeroPoint : 0,
    });
    this.ArrayType = ARRAY_TYPES[this.info.dtype];
    if (!this.ArrayType) {
      throw new RoundelError("unsupported", `${this} has a type that JavaScript has no array for`);
    }
    /** The entries of a typed array that make one element. */
    this.entries = this.converts ? 1 : stored.itemBytes / this.ArrayType.BYTES_PER_ELEMENT;
  }

  toString() {
    return `${quoted([this.info.name])} (${this.info.dtype}${formatShape(this.info.shape)})`;
  }

  /** Returns a checked `{data, shape}`, from one or from a bare typed array. */
  accept(given) {
    const { data, shape } = ArrayBuffer.isView(given) ? { data: given } : (given ?? {});
    // The tag also identifies Node's Buffer, and arrays from another frame.
    const type = ArrayBuffer.isView(data) ? data[Symbol.toStringTag] : null;
    if (type?.replace("Clamped", "") !== this.ArrayType.name) {
      const found = type ?? Object.prototype.toString.call(data ?? given).slice(8, -1);
      const canConvert = this.info.scale && type === "Float32Array";
      const remedy = canConvert ? "; to give floats, open the session with { floatIO: true }" : "";
      throw this.#error(`takes ${this.ArrayType.name}, but got ${found}${remedy}`);
    }
    const count = data.length / this.entries;
    const sizes = shape === undefined ? this.#impliedShape(count) : shape;
    if (!Array.isArray(sizes) || !sizes.every((size) => Number.isSafeInteger(size) && size >= 0)) {
      throw this.#error("needs a shape that is an array of whole numbers, none negative");
    }
    if (sizes.length !== this.info.shape.length) {
      throw this.#error(`cannot have the shape ${formatShape(sizes)}`);
    }
    if (elementCount(sizes) !== count) {
      const needed = `${elementCount(sizes)} for the shape ${formatShape(sizes)}`;
      throw this.#error(`got ${count} values, but needs ${needed}`);
    }
    // Kernels take a boolean to be 0 or 1.
    return { data: this.info.dtype === "bool" ? data.map(Boolean) : data, shape: sizes };
  }

  /** Returns the declared shape, with the size of one dynamic axis worked out from the count. */
  #impliedShape(count) {
    const known = this.info.shape.filter((size) => typeof size === "number");
    if (known.length < this.info.shape.length - 1) {
      throw this.#error("has several dynamic axes, so give it as { data, shape }");
    }
    const rest = Math.ceil(count / Math.max(elementCount(known), 1));
    return this.info.shape.map((size) => (typeof size === "number" ? size : rest));
  }

  #error(problem) {
    return new RoundelError("input", `input ${this} ${problem}`);
  }
}

/** Returns a checked tensor for each input, from a list of them or from one mapping by name. */
export function acceptInputs(ports, given) {
  const [first] = given;
  const isTensor = ArrayBuffer.isView(first) || Array.isArray(first) || isShaped(ports, first);
  if (given.length === 1 && !isTensor && first && typeof first === "object") {
    given = inOrder(ports, first instanceof Map ? [...first] : Object.entries(first));
  }
  if (given.length !== ports.length) {
    const wanted = ports.length ? ports.join(", ") : "no inputs";
    throw new RoundelError("input", `the model takes ${wanted}, but got ${given.length} inputs`);
  }
  return ports.map((port, number) => port.accept(given[number]));
}

/** Tells `{data, shape}` from a mapping, which may have an input that is named "data". */
function isShaped(ports, given) {
  if (!given?.data) return false;
  const isName = ports.some(({ stored }) => [stored.name, stored.alias].includes("data"));
  return !isName || Array.isArray(given.shape);
}

function inOrder(ports, entries) {
  const tensors = new Map();
  for (const [name, tensor] of entries) {
    const port =
      ports.find(({ stored }) => stored.name === name) ??
      ports.find(({ stored }) => stored.alias === name);
    if (!port) {
      const names = quoted(ports.map(({ stored }) => stored.name));
      throw new RoundelError("input", `the model has no input ${quoted([name])}; it has ${names}`);
    }
    if (tensors.has(port)) throw new RoundelError("input", `input ${port} is given twice`);
    tensors.set(port, tensor);
  }
  const missing = ports.find((port) => !tensors.has(port));
  if (missing) throw new RoundelError("input", `input ${missing} is missing`);
  return ports.map((port) => tensors.get(port));
}
