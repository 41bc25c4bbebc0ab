// Helpers that create elements and format numbers. Strings become text nodes, never markup.

const byId = (id) => document.getElementById(id);

/** `kind` is a tag and its classes, as in "div.box.input". Children that are absent are left out. */
function make(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  return fill(element, children);
}

function fill(element, children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child || child === 0) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

function withAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function button(kind, action, ...children) {
  const element = withAttributes(make(kind, children), { type: "button" });
  element.addEventListener("click", action);
  return element;
}

/** Runs the action that is listed for a key, unless the browser or the focused element has a use for it. */
function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    if (event.defaultPrevented || (element === document && event.target.matches("input, select"))) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const least = (items, key) => items.reduce((a, b) => (key(b) < key(a) ? b : a), items[0]);

const NOTHING = "–";
const minus = (text) => text.replaceAll("-", "−");
const whole = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => (share == null ? NOTHING : `${(100 * share).toFixed(1)}%`);
const fixed = (value, places) => (value == null ? NOTHING : minus(value.toFixed(places)));

function number(value) {
  if (value == null) return NOTHING;
  const size = Math.abs(value);
  const plain = size === 0 || (size >= 1e-3 && size < 1e5);
  return minus(plain ? String(Number(value.toPrecision(3))) : value.toExponential(1).replace("+", ""));
}

function scaled(value, step, units) {
  if (!value) return NOTHING;
  const power = clamp(Math.floor(Math.log(value) / Math.log(step)), 0, units.length - 1);
  return `${Number((value / step ** power).toPrecision(3))} ${units[power]}`.trim();
}

const amount = (value) => scaled(value, 1000, ["", "k", "M", "G", "T"]);
const macsOf = (box) => (box.macs === null ? "?" : amount(box.macs));
const graphTitle = (graph) => `${graph.number}: ${graph.name || "unnamed graph"}`;
const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB"]);
const span = ([low, high]) => `${number(low)} to ${number(high)}`;
const shapeOf = (tensor) => tensor.shape.map((n) => (typeof n === "number" ? n : "?")).join("×") || "scalar";
const typeOf = (tensor) => `${tensor.dtype} ${shapeOf(tensor)}`;

function decibels(sqnr) {
  if (sqnr === undefined) return NOTHING;
  if (Number.isFinite(sqnr)) return `${fixed(sqnr, 1)} dB`;
  return sqnr > 0 ? "exact" : "lost";
}

/** TensorFlow joins the names of fused layers, the last first. */
const shortName = (name) => name.split(";")[0].slice(-200);

/** Shows a name, truncated at its start if need be, since paths differ most at their ends. */
const nameTag = (name) => make("span.name.clip", withAttributes(make("bdi", shortName(name)), { dir: "ltr" }));
