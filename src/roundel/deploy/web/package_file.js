// Fetches and reads `model.roundel`, the file of code and weights in a package.

import { checksum } from "./checksum.js";
import { RoundelError } from "./errors.js";

const FILE_NAME = "model.roundel";
const MAGIC = "\x89RNDLPKG";
const VERSION = 1n;
const HEADER_BYTES = 16;
const TRAILER_BYTES = 32;

// The records of the format. An object lists a record's fields, and an array a list's item.
const BLOB = { offset: "int", size: "int", checksum: "bigint" };
const PORT = {
  name: "text",
  alias: "text",
  dtype: "text",
  itemBytes: "int",
  scale: "float",
  zeroPoint: "int",
  axes: [{ size: "int", name: "text" }],
};
const INDEX = {
  platform: "text",
  sourceSize: "int",
  sourceChecksum: "bigint",
  poolBytes: "int",
  entryPoints: [{ key: "text", graph: "int", inputs: [PORT], outputs: [PORT] }],
  instructionSets: [
    {
      name: "text",
      features: ["text"],
      support: BLOB,
      programs: [{ graph: "int", threads: "int", program: BLOB }],
    },
  ],
  customCalls: [BLOB],
  training: BLOB,
};
const PROGRAM = {
  code: BLOB,
  tableSlots: "int",
  firstFaultSlot: "int",
  firstInputDimSlot: "int",
  totalWorkSlot: "int",
  hostSlot: "int",
  blockCount: "int",
  firstPoolSlot: "int",
  traceSlot: "int",
  dataSizedOutputs: ["int"],
  constants: [BLOB],
  variables: [{ key: "text", size: "int", fill: "int", initial: BLOB }],
  refusals: ["text"],
  faults: ["text"],
  steps: ["text"],
};

const utf8 = new TextDecoder("utf-8", { ignoreBOM: true });

function damaged(reason) {
  return new RoundelError("file", `the package is damaged: ${reason}; copy or compile it again`);
}

function decode(bytes, record) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  let position = 0;

  function advance(size) {
    if (size < 0 || position + size > bytes.length) throw damaged("a record is cut short");
    position += size;
    return position - size;
  }

  function read(kind) {
    if (kind === "bigint") return view.getBigInt64(advance(8), true);
    if (kind === "int") return Number(read("bigint"));
    if (kind === "float") return view.getFloat64(advance(8), true);
    if (kind === "text") return utf8.decode(bytes.subarray(advance(read("int")), position - 1));
    if (Array.isArray(kind)) {
      const items = [];
      for (let left = read("int"); left > 0; left--) items.push(read(kind[0]));
      return items;
    }
    return Object.fromEntries(Object.entries(kind).map(([name, field]) => [name, read(field)]));
  }

  return read(record);
}

/** A package's bytes. Each blob's checksum is compared when it is read. */
export class PackageFile {
  #bytes;

  constructor(bytes) {
    this.#bytes = bytes;
    const hasMagic = (start) => String.fromCharCode(...bytes.subarray(start).slice(0, 8)) === MAGIC;
    if (!hasMagic(0)) {
      throw new RoundelError(
        "file",
        "this is not a compiled package; " +
          "make one with: roundel compile MODEL -o PACKAGE --platform wasm32",
      );
    }
    const version = decode(bytes.subarray(MAGIC.length), "bigint");
    if (version !== VERSION) {
      throw new RoundelError(
        "unsupported",
        `the package's format has version ${version}, and this module reads ${VERSION}; ` +
          "take the module and the package from the same release of Roundel",
      );
    }
    if (bytes.length < HEADER_BYTES + TRAILER_BYTES || !hasMagic(-MAGIC.length)) {
      throw damaged("it is cut short");
    }
    this.index = decode(this.read(decode(bytes.subarray(-TRAILER_BYTES), BLOB)), INDEX);
    if (this.index.platform !== "wasm32") {
      throw new RoundelError(
        "unsupported",
        `the package is compiled for ${this.index.platform}; compile it with --platform wasm32`,
      );
    }
  }

  read(blob) {
    const content = this.#bytes.subarray(blob.offset, blob.offset + blob.size);
    if (blob.offset < 0 || content.length !== blob.size || checksum(content) !== blob.checksum) {
      throw damaged(`the checksum at byte ${blob.offset} is wrong`);
    }
    return content;
  }

  program(link) {
    return decode(this.read(link.program), PROGRAM);
  }
}

/** Returns the bytes of a package that is given as bytes, a Response, a Blob, a URL or a path. */
export async function bytesOf(source) {
  if (ArrayBuffer.isView(source)) {
    return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  }
  if (source instanceof ArrayBuffer) return new Uint8Array(source);
  const isLocation = typeof source === "string" || source instanceof URL;
  if (!isLocation && typeof source?.arrayBuffer !== "function") {
    throw new RoundelError("option", "give the package as a URL, a path, bytes or a Response");
  }
  try {
    const content = isLocation ? await open(source) : source;
    if (content.ok === false) throw new Error(`the server answers ${content.status}`);
    return content instanceof Uint8Array ? content : new Uint8Array(await content.arrayBuffer());
  } catch (cause) {
    const name = isLocation ? source : source.url || "the package";
    throw new RoundelError("file", `cannot read ${name}: ${cause.message}`, { cause });
  }
}

/** Imports a module of Node's, which bundlers for browsers must not try to resolve. */
function importAtRunTime(name) {
  return import(/* webpackIgnore: true */ /* @vite-ignore */ name);
}

/** Reads a file in Node, or else starts a request. The location may be the package's folder. */
async function open(location) {
  if (globalThis.process?.versions?.node && !/^(https?|blob|data):/i.test(location)) {
    const [files, url] = await Promise.all(["node:fs/promises", "node:url"].map(importAtRunTime));
    const path = /^file:/i.test(location) ? url.fileURLToPath(location) : location;
    return files.readFile((await files.stat(path)).isDirectory() ? `${path}/${FILE_NAME}` : path);
  }
  const url = new URL(location, globalThis.document?.baseURI ?? globalThis.location?.href);
  if (url.protocol.startsWith("http") && !url.pathname.endsWith(".roundel")) {
    url.pathname = url.pathname.replace(/\/?$/, `/${FILE_NAME}`);
  }
  return fetch(url);
}
