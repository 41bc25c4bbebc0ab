// Lets the tests call the JavaScript module, in Node or in a browser, with arrays in JSON.

const toBase64 = ({ buffer }) =>
  btoa(Array.from(new Uint8Array(buffer), (byte) => String.fromCharCode(byte)).join(""));
const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer;

/** Evaluates the body of an async function, in which `names` and `given` are defined. */
export async function perform(names, request) {
  const { body, given } = JSON.parse(request, (_, value) =>
    value?.arrayType ? new globalThis[value.arrayType](fromBase64(value.base64)) : value,
  );
  const AsyncFunction = perform.constructor;
  const scope = { ...names, ...given };
  try {
    const result = await new AsyncFunction(...Object.keys(scope), body)(...Object.values(scope));
    return JSON.stringify({ result }, (_, value) =>
      ArrayBuffer.isView(value) ? { base64: toBase64(value) } : value,
    );
  } catch (error) {
    return JSON.stringify({ error: `${error.name} (${error.kind}): ${error.message}` });
  }
}
