/** Runs packages made by `roundel compile --platform wasm32`, in Node and in browsers. */

/** The typed array for each type of tensor. float16 is its bits; a complex number is two floats. */
export interface ArrayTypes {
  bool: Uint8Array;
  int8: Int8Array;
  int16: Int16Array;
  int32: Int32Array;
  int64: BigInt64Array;
  uint8: Uint8Array;
  uint16: Uint16Array;
  uint32: Uint32Array;
  uint64: BigUint64Array;
  float16: Uint16Array;
  float32: Float32Array;
  float64: Float64Array;
  complex64: Float32Array;
  complex128: Float64Array;
}

export type DType = keyof ArrayTypes;
export type TensorData = ArrayTypes[DType] | Uint8ClampedArray;

/** An input or an output of the model. */
export interface Port {
  readonly name: string;
  readonly dtype: DType;
  /** A dynamic axis has a name or a formula in place of its size. */
  readonly shape: readonly (number | string)[];
  /** If it is quantized, a stored value stands for `(value - zeroPoint) * scale`. */
  readonly scale: number | null;
  readonly zeroPoint: number;
}

/** Values in row-major order. The shape may be left out unless several axes are dynamic. */
export type Input = TensorData | { data: TensorData; shape?: readonly number[] };
export type NamedInputs = Readonly<Record<string, Input>> | ReadonlyMap<string, Input>;

/** A result, whose data is a copy that later runs leave alone. */
export type Output = {
  [T in DType]: { name: string; dtype: T; shape: number[]; data: ArrayTypes[T] };
}[DType];

/** A package's folder or its `model.roundel`, as a URL or a path; or that file's content. */
export type Source = string | URL | ArrayBuffer | ArrayBufferView | Response | Blob;

export interface Options {
  /** Makes quantized inputs and outputs float32. */
  floatIO?: boolean;
  /** The key of the signature to run. By default the main graph runs. */
  signature?: string;
  /** The instruction set. The default is the fastest that the engine and the package have. */
  target?: "relaxed-simd" | "simd128";
}

/** A model that is ready to run. Its memory is freed when it is garbage-collected. */
export class Session {
  private constructor();
  /** Loads a package, and compares its checksums. A package is code: open only trusted ones. */
  static open(source: Source, options?: Options): Promise<Session>;

  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  /** The keys of the model's signatures. */
  readonly signatures: readonly string[];
  /** The instruction set in use. */
  readonly target: string;
  /** The size of the WebAssembly memory, which grows to what the largest run has needed. */
  readonly memoryBytes: number;

  /** Runs the model on the calling thread, with inputs in order or by name. */
  run(...inputs: Input[]): Output[];
  run(inputs: NamedInputs): Output[];
  /** Runs the model, and returns the time that each step took. */
  profile(...inputs: Input[]): { label: string; milliseconds: number }[];
  profile(inputs: NamedInputs): { label: string; milliseconds: number }[];
  /** Returns the session for a signature, which shares this one's weights and variables. */
  signature(key: string): Session;
  /** Puts every variable back as it was before the first run. */
  reset(): void;
}

export class RoundelError extends Error {
  private constructor();
  readonly kind: "file" | "input" | "option" | "unsupported" | "memory";
}
