/** What this module throws. Its `kind` is "file", "input", "option", "unsupported" or "memory". */
export class RoundelError extends Error {
  constructor(kind, message, options) {
    super(message, options);
    this.name = "RoundelError";
    this.kind = kind;
  }
}

/** Lists names for a message. */
export function quoted(names) {
  return names.map((name) => JSON.stringify(name)).join(", ");
}
