// Times a package and TFLite's WebAssembly build in turns, and prints their figures as JSON.
// Usage: node tflite_web.mjs SDK PACKAGE TFLITE_WASM_FOLDER MODEL.tflite SECONDS

import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { runInThisContext } from "node:vm";

const [sdk, folder, peerFolder, model, seconds] = process.argv.slice(2);
const WARM_UP_SHARE = 0.3;

async function timed(action) {
  const start = performance.now();
  return [await action(), performance.now() - start];
}

/** Loads the SIMD build as its own client does, which would need a browser. */
async function openPeer() {
  const stem = `${peerFolder}/tflite_web_api_cc_simd`;
  const factory = runInThisContext(`${readFileSync(`${stem}.js`)}; tflite_web_api_ModuleFactory`);
  const module = await factory({ wasmBinary: readFileSync(`${stem}.wasm`), printErr() {} });
  const content = readFileSync(model);
  const address = module._malloc(content.length);
  module.HEAPU8.set(content, address);
  const options = { numThreads: 1, enableProfiling: false, maxProfilingBufferEntries: 1024 };
  const made = module.TFLiteWebModelRunner.CreateFromBufferAndOptions(
    address,
    content.length,
    options,
  );
  if (!made.ok()) throw new Error(made.errorMessage());
  const runner = made.value();
  const [input, output] = [runner.GetInputs().get(0), runner.GetOutputs().get(0)];
  return (data) => {
    input.data().set(data);
    if (!runner.Infer()) throw new Error("TFLite failed");
    return output.data().slice();
  };
}

const { Session } = await import(pathToFileURL(`${sdk}/roundel.js`));
const [session, ourOpening] = await timed(() => Session.open(folder));
const [{ dtype, shape }] = session.inputs;
const ArrayType = { int8: Int8Array, uint8: Uint8Array, float32: Float32Array }[dtype];
const sizes = shape.filter((size) => typeof size === "number");
const input = new ArrayType(sizes.reduce((a, b) => a * b)).map(
  (_, n) => Math.abs(Math.sin(n)) * (dtype === "float32" ? 1 : 255),
);
const runOurs = (data) => session.run(data)[0].data;
const [ours, ourFirst] = await timed(() => runOurs(input));
const [runPeer, peerOpening] = await timed(openPeer);
const [theirs, peerFirst] = await timed(() => runPeer(input));

const times = [[], []];
for (const end = performance.now() + 1e3 * seconds; performance.now() < end; ) {
  for (const [engine, run] of [runOurs, runPeer].entries()) {
    times[engine].push((await timed(() => run(input)))[1]);
  }
}
const medians = times.map((all) => {
  const warm = all.slice(Math.floor(all.length * WARM_UP_SHARE)).sort((a, b) => a - b);
  return warm[warm.length >> 1];
});
const starts = [ourOpening + ourFirst, peerOpening + peerFirst];
console.log(JSON.stringify({ medians, starts, outputs: [[...ours], [...theirs]] }));
