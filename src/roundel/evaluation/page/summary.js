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
  const diverged = boxes.find((box) => box.sqnr < threshold);
  const top = outputs[0]?.error;
  const change = accuracy && 100 * (accuracy[1] - accuracy[0]);
  const place = diverged && (diverged.role === "node" ? `Node ${diverged.position}` : `The ${diverged.role}`);
  return [
    worst && headline(
      outputs.length > 1 ? `Worst of ${outputs.length} outputs` : "Output SQNR",
      withUnit(decibels(worst.sqnr)),
      `cosine ${fixed(worst.error.cosine, 4)}`,
      worst.sqnr < threshold ? "alarm" : "",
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
    headline(
      "First divergence",
      diverged ? button("button", () => show(diverged), place) : "None",
      diverged ? `${diverged.operator}, ${decibels(diverged.sqnr)}` : `all above ${number(threshold)} dB`,
    ),
  ];
}

function modelFigures(boxes, content) {
  const nodes = boxes.filter((box) => box.role === "node");
  const types = [...Map.groupBy(nodes.flatMap((box) => box.constants), (tensor) => tensor.dtype).keys()];
  return [
    headline("Nodes", whole(nodes.length), counted(new Set(nodes.map((box) => box.operator)).size, "kind")),
    content.has_macs
      ? headline("MACs", withUnit(amount(sum(nodes.map((box) => box.macs ?? 0)))), "for one run")
      : headline("MACs", "?", "depend on the input shapes"),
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
