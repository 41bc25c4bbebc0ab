// The details panel describes the selected box or, while there is none, the model's outputs.

const MOST_LINKS = 40;

/** Lists pairs of a label and a value, leaving out those without a value. */
function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== NOTHING);
  return known.length > 0 && make("dl", known.map(([label, value]) => [make("dt", label), make("dd", value)]));
}

function section(title, ...content) {
  return content.flat(Infinity).some(Boolean) && make("section", make("h3", title), content);
}

function errorFacts(error) {
  return facts([
    ["SQNR", decibels(sqnrOf(error))],
    ["Relative error", percent(error.error)],
    ...(error.parts.length > 1 ? error.parts : []).map((part) => [`${part.name}, ${part.kind}`, percent(part.error)]),
    ["Cosine similarity", fixed(error.cosine, 5)],
    ["Top-1 match", percent(error.top1_match)],
    ["Top-5 match", percent(error.top5_match)],
    ["Largest error", number(error.max_error)],
    ["Mean absolute error", number(error.mae)],
    ["Mean percentage error", error.mape == null ? null : `${number(error.mape)}%`],
    ["Mean squared error", number(error.mse)],
    ["Peak error to interval", number(error.mpeir)],
    ["RMS error in steps", number(error.srmse)],
  ]);
}

function storageFacts(tensor) {
  const { scales, channels } = tensor;
  return facts([
    ["Type", typeOf(tensor)],
    channels > 1 ? [`${whole(channels)} scales`, span(scales)] : ["Scale", number(scales?.[0])],
    ["Zero point", number(tensor.zero_point)],
  ]);
}

function costFacts(box) {
  const count = (value) => (value === null ? "unknown" : value && whole(value));
  return facts([
    ["Multiply-accumulates", count(box.macs) || null],
    ["Iterations", count(box.iterations)],
    ["Constants", bytes(box.bytes)],
  ]);
}

function rangeFacts(tensor) {
  const labels = { limits: tensor.scales ? "Type holds" : "Calibrated", first: "Reference", second: "This model" };
  const rows = rangesOf(tensor).map(([kind, ends]) => [[make(`i.key.${kind}`), labels[kind]], span(ends)]);
  return [tensor.error && rangeChart(tensor), facts(rows)];
}

class DetailsView {
  constructor(state) {
    this.state = state;
    this.view = byId("details");
  }

  load() {}

  update() {
    const { selected } = this.state;
    const hadFocus = this.view.contains(document.activeElement);
    fill(this.view, selected ? this.about(selected) : this.overview());
    this.view.scrollTop = 0;
    this.view.classList.toggle("has-selection", Boolean(selected));
    if (hadFocus) this.view.focus({ preventScroll: true });
  }

  links(boxes) {
    const { measure } = this.state;
    const link = (box) =>
      button(
        "button.link",
        () => this.state.select(box),
        make(`i.dot.${measure.colour(box)}`),
        make("span.operator.clip", box.operator),
        nameTag(box.name),
        make("span", measure.label(box)),
      );
    const rest = boxes.length - MOST_LINKS;
    return [boxes.slice(0, MOST_LINKS).map(link), rest > 0 && make("p.note", `and ${whole(rest)} more`)];
  }

  subgraphs(box) {
    const link = ({ role, graph }) =>
      button("button.link", () => this.state.open(graph), make("span.operator", role), nameTag(graphTitle(graph)), make("span", "›"));
    return box.calls.map(link);
  }

  /** Links to the nodes that run the graph on show. */
  callers() {
    const { graphs, boxes } = this.state;
    const runsIt = (box) => box.calls.some((call) => call.graph.boxes === boxes);
    return this.links(graphs.flatMap((graph) => graph.boxes.filter(runsIt)));
  }

  about(box) {
    const { measure, comparison } = this.state;
    const { tensor, error } = box;
    const stored = (t) => [make("p.full-name", t.name), storageFacts(t)];
    const title = make(
      "h2",
      make(`i.dot.${measure.colour(box)}`),
      make("span.clip", box.operator),
      box.role === "node" && make("span.soft", `node ${box.position}`),
    );
    const renamed = error && error.first_name !== tensor.name;
    return [
      make("section", title, tensor && stored(tensor)),
      section("Runs", this.subgraphs(box)),
      section(
        "Error",
        error ? errorFacts(error) : comparison && make("p.note", "Nothing in the reference was compared with it."),
        renamed && make("p.full-name", `against ${error.first_name}`),
      ),
      section("Range", tensor && rangeFacts(tensor)),
      section("Reads", this.links(box.sources)),
      section("Feeds", this.links(box.readers)),
      section("Cost", costFacts(box)),
      section("Options", facts(Object.entries(box.options ?? {}).map(([name, value]) => [name, String(value)]))),
      section("Constants", box.constants?.map(stored)),
      section("Other outputs", box.tensors.filter((other) => other !== tensor).map(stored)),
    ];
  }

  overview() {
    const { boxes, measure, comparison } = this.state;
    const outputs = boxes.filter((box) => box.role === "output");
    const ranked = boxes.filter((box) => box.role === "node" && measure.colour(box) && !box.error?.identical);
    ranked.sort((a, b) => measure.height(b) - measure.height(a));
    const operators = [...Map.groupBy(boxes.filter((box) => box.role === "node"), (box) => box.operator)];
    operators.sort(([, a], [, b]) => b.length - a.length);
    const port = ({ tensor }) => [make("p.full-name", tensor.name), tensor.error ? errorFacts(tensor.error) : storageFacts(tensor)];
    const keys = [["↑ ↓ ← →", "Move"], ["/", "Find"], ["+ −", "Zoom"], ["Enter", "Open a subgraph"], ["Esc", "Back here"]];
    return [
      section("Run by", this.callers()),
      !comparison && section("Inputs", boxes.filter((box) => box.role === "input").slice(0, MOST_LINKS).map(port)),
      section("Outputs", outputs.slice(0, MOST_LINKS).map(port)),
      section(comparison ? "Worst layers" : "Costliest layers", this.links(ranked.slice(0, 5))),
      section("Operators", facts(operators.map(([operator, nodes]) => [operator, whole(nodes.length)]))),
      section("Keys", facts(keys.map(([key, action]) => [action, make("kbd", key)]))),
    ];
  }
}
