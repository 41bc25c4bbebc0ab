// Fills in the heading and the headline figures, which describe the main graph.

function headline(label, value, note, kind = "") {
  return make("div", make("dt", label), make(`dd.figure.${kind}`, value), make("dd.note.clip", note));
}

/** Splits off the unit, to set it in smaller type. */
function withUnit(text) {
  const [, value, unit] = text.match(/^([−\d.,]+) ?(.*)$/) ?? [text, text];
  return [value, unit && make("small", unit)];
}

function comparisonFigures(boxes, { accuracy, threshold }, show) {
  const outputs = boxes.filter((box) => box.role === "output" && box.error);
  const worst = least(outputs, (box) => box.sqnr);
  const top = outputs[0]?.error;
  // JSON has no infinities, so a missing error is an infinite one.
  const parts = outputs.flatMap(({ error }) => (error.parts.length > 1 ? error.parts : []));
  const part = least(parts, ({ error }) => -(error ?? Infinity));
  const change = accuracy && 100 * (accuracy[1] - accuracy[0]);
  return [
    worst && headline(
      outputs.length > 1 ? `Worst of ${outputs.length} outputs` : "Output SQNR",
      withUnit(decibels(worst.sqnr)),
      `cosine ${fixed(worst.error.cosine, 4)}`,
      worst.sqnr < threshold ? "alarm" : "",
    ),
    part && headline(
      "Worst part's error",
      withUnit(percent(part.error)),
      `${part.name}, ${part.kind}`,
      (part.error ?? Infinity) > 10 ** (-threshold / 20) ? "alarm" : "",
    ),
    accuracy && headline(
      "Accuracy",
      withUnit(percent(accuracy[1])),
      `${change >= 0 ? "+" : ""}${fixed(change, 1)} from ${percent(accuracy[0])}`,
    ),
    top?.top1_match != null && headline(
      "Top-1 match",
      withUnit(percent(top.top1_match)),
      top.top5_match == null ? "of the samples" : `top-5 ${percent(top.top5_match)}`,
    ),
    headline("First divergence", ...divergence(boxes, threshold, show)),
  ];
}

/** Returns the value and the note. Layers that were not compared say nothing either way. */
function divergence(boxes, threshold, show) {
  if (!hasComparedLayers(boxes)) return ["Unknown", "layers were not compared"];
  const diverged = boxes.find((box) => box.sqnr < threshold);
  if (diverged) {
    const place = diverged.role === "node" ? `Node ${diverged.position}` : `The ${diverged.role}`;
    return [button("button", () => show(diverged), place), `${diverged.operator}, ${decibels(diverged.sqnr)}`];
  }
  const nodes = boxes.filter((box) => box.role === "node");
  const compared = nodes.filter((box) => box.error).length;
  const which = compared < nodes.length ? `${whole(compared)} of ${whole(nodes.length)} compared, all` : "all";
  return ["None", `${which} above ${number(threshold)} dB`];
}

function modelFigures(boxes, content) {
  const nodes = boxes.filter((box) => box.role === "node");
  const types = [...Map.groupBy(nodes.flatMap((box) => box.constants), (tensor) => tensor.dtype).keys()];
  return [
    headline("Nodes", whole(nodes.length), counted(new Set(nodes.map((box) => box.operator)).size, "kind")),
    content.macs === null
      ? headline("MACs", "Unknown", content.has_sizes ? "depend on data or an operator" : "depend on the input shapes")
      : headline("MACs", withUnit(content.macs ? amount(content.macs) : "0"), "for one run"),
    headline("Constants", withUnit(bytes(content.constant_bytes)), types.sort().join(", ")),
  ];
}

/** `show` selects a box of the main graph. */
function showSummary(content, show) {
  const { comparison, graphs: [{ boxes }] } = content;
  const ports = (role) => {
    const found = boxes.filter((box) => box.role === role);
    return make("b", found.length === 1 ? typeOf(found[0].tensor) : counted(found.length, role));
  };
  byId("title").textContent = content.name;
  fill(
    byId("subtitle"),
    comparison
      ? ["against ", make("b", comparison.reference), `, on ${counted(comparison.samples, "sample")}`]
      : ["from ", ports("input"), " to ", ports("output")],
  );
  fill(byId("figures"), comparison ? comparisonFigures(boxes, comparison, show) : modelFigures(boxes, content));
}
