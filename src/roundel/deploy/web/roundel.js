// Runs Roundel's packages for wasm32 in Node and in browsers. roundel.d.ts documents the interface.

import { RoundelError, quoted } from "./errors.js";
import { GrowingBlock } from "./heap.js";
import { PackageFile, bytesOf } from "./package_file.js";
import { LoadedPackage, runsHere } from "./program.js";
import { Port, acceptInputs, elementCount, formatShape } from "./tensors.js";

export { RoundelError };

const OPTIONS = ["floatIO", "signature", "target"];

export class Session {
  #shared;
  #inputs;
  #outputs;
  #programs;
  /** A block for each port, in the model's own type. */
  #buffers;
  /** A scale, and then the floats that are on their way to or from a quantized port. */
  #floats;

  static async open(source, options = {}) {
    const unknown = Object.keys(options).filter((name) => !OPTIONS.includes(name));
    if (unknown.length) {
      const choices = `choose from ${OPTIONS.join(", ")}`;
      throw new RoundelError("option", `there is no option ${quoted(unknown)}; ${choices}`);
    }
    const file = new PackageFile(await bytesOf(source));
    const instructionSet = chooseInstructionSet(file.index.instructionSets, options.target);
    const shared = {
      loaded: await LoadedPackage.load(file, instructionSet),
      entryPoints: file.index.entryPoints,
      target: instructionSet.name,
      floatIO: Boolean(options.floatIO),
      sessions: new Map(),
    };
    return Session.#of(shared, options.signature);
  }

  /** Returns the one session for a signature, or for the main graph if there is no key. */
  static #of(shared, key) {
    const [main, ...signatures] = shared.entryPoints;
    const entry = key === undefined ? main : signatures.find((entry) => entry.key === key);
    if (!entry) {
      const keys = quoted(signatures.map((entry) => entry.key));
      const remedy = keys && `; choose from ${keys}`;
      throw new RoundelError("option", `the model has no signature ${quoted([key])}${remedy}`);
    }
    if (!shared.sessions.has(entry)) shared.sessions.set(entry, new Session(shared, entry));
    return shared.sessions.get(entry);
  }

  constructor(shared, entry) {
    if (!shared?.loaded) throw new RoundelError("option", "use await Session.open(package)");
    const { loaded, floatIO } = (this.#shared = shared);
    this.#inputs = entry.inputs.map((stored) => new Port(stored, floatIO));
    this.#outputs = entry.outputs.map((stored) => new Port(stored, floatIO));
    this.#programs = loaded.programs.get(entry.graph);
    const ports = [...this.#inputs, ...this.#outputs];
    this.#buffers = new Map(ports.map((port) => [port, new GrowingBlock(loaded.heap)]));
    this.#floats = new GrowingBlock(loaded.heap);
    this.inputs = Object.freeze(this.#inputs.map((port) => port.info));
    this.outputs = Object.freeze(this.#outputs.map((port) => port.info));
    this.signatures = Object.freeze(shared.entryPoints.slice(1).map(({ key }) => key));
    this.target = shared.target;
  }

  get memoryBytes() {
    return this.#shared.loaded.heap.memory.buffer.byteLength;
  }

  signature(key) {
    return Session.#of(this.#shared, key);
  }

  reset() {
    this.#shared.loaded.reset();
  }

  run(...inputs) {
    const tensors = acceptInputs(this.#inputs, inputs);
    return this.#run(this.#programFor(tensors), tensors);
  }

  profile(...inputs) {
    const tensors = acceptInputs(this.#inputs, inputs);
    const program = this.#programFor(tensors);
    return program.profile(() => this.#run(program, tensors));
  }

  #programFor(tensors) {
    const shapes = tensors.map(({ shape }) => shape);
    const program = this.#programs.find((one) => one.prepare(shapes, this.#outputs.length));
    if (program) return program;
    const given = shapes.map(formatShape).join(", ");
    const reason = this.#programs.at(-1).refusal;
    throw new RoundelError("input", `the model cannot take inputs of shape ${given}: ${reason}`);
  }

  #run(program, tensors) {
    const ranks = this.outputs.map(({ shape }) => shape.length);
    const inputs = this.#inputs.map((port, number) => this.#copyIn(port, tensors[number]));
    const planned = program.outputShapes(ranks);
    const outputs = this.#outputs.map((port, number) =>
      program.allocates(number) ? 0 : this.#reserve(port, planned[number]),
    );
    const addresses = program.run(inputs, outputs);
    const shapes = program.outputShapes(ranks);
    return this.#outputs.map((port, n) => this.#copyOut(port, addresses[n], shapes[n]));
  }

  #reserve(port, shape) {
    return this.#buffers.get(port).reserve(elementCount(shape) * port.stored.itemBytes);
  }

  #copyIn(port, { data, shape }) {
    const { heap, conversions } = this.#shared.loaded;
    const address = this.#reserve(port, shape);
    if (port.converts) {
      const { scale, floats } = this.#reserveFloats(port, data.length);
      heap.view(Float32Array, floats, data.length).set(data);
      const quantize = conversions[`roundel_quantize_${port.stored.dtype}`];
      quantize(floats, address, BigInt(data.length), scale, port.stored.zeroPoint);
    } else {
      heap.view(port.ArrayType, address, data.length).set(data);
    }
    return address;
  }

  #copyOut(port, address, shape) {
    const { heap, conversions } = this.#shared.loaded;
    const length = elementCount(shape) * port.entries;
    if (port.converts) {
      const { scale, floats } = this.#reserveFloats(port, length);
      const dequantize = conversions[`roundel_dequantize_${port.stored.dtype}`];
      dequantize(address, floats, BigInt(length), scale, port.stored.zeroPoint);
      address = floats;
    }
    const { name, dtype } = port.info;
    return { name, dtype, shape, data: heap.view(port.ArrayType, address, length).slice() };
  }

  /** Returns the addresses of the port's scale and of room for so many floats. */
  #reserveFloats(port, count) {
    const scale = this.#floats.reserve(4 * (1 + count));
    this.#shared.loaded.heap.view(Float32Array, scale, 1)[0] = port.stored.scale;
    return { scale, floats: scale + 4 };
  }
}

function chooseInstructionSet(sets, target) {
  const found = sets.find((set) => (target ?? set.name) === set.name && runsHere(set));
  if (found) return found;
  const wanted = target === undefined ? "this engine" : `${quoted([target])} on this engine`;
  const names = sets.map(({ name }) => name).join(", ");
  throw new RoundelError(
    "unsupported",
    `the package has no code for ${wanted}, but only for ${names}`,
  );
}
