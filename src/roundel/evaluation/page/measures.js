// Colours the boxes by their error if two models were compared, and otherwise by their cost.

/** JSON has no infinities, so a missing SQNR stands for plus or minus infinity. */
const sqnrOf = (error) => (error ? (error.sqnr ?? (error.identical ? Infinity : -Infinity)) : undefined);

/** Adds to each box what the views share. */
function prepare(graph, number, graphs) {
  graph.number = number;
  graph.boxes.forEach((box, index) => {
    const compared = box.tensors.filter((tensor) => tensor.error);
    const tensor = least(compared, ({ error }) => sqnrOf(error)) ?? box.tensors[0];
    const words = [box.operator, ...box.tensors.flatMap((t) => [t.name, t.dtype, t.error?.first_name])];
    Object.assign(box, { graph, index, tensor, readers: [], name: tensor?.name ?? "", error: tensor?.error });
    box.sqnr = sqnrOf(box.error);
    box.words = words.join("\n").toLowerCase();
    box.sources = box.sources.map((source) => graph.boxes[source]);
    box.calls = (box.calls ?? []).filter((call) => graphs[call.graph]).map((call) => ({ ...call, graph: graphs[call.graph] }));
    for (const source of box.sources) source.readers.push(box);
  });
  return graph;
}

const hasComparedLayers = (boxes) => boxes.some((box) => box.role === "node" && box.error);
const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1] ?? -Infinity;

function errorMeasure(boxes, threshold) {
  const steps = [20, 10, 0, -10].map((step) => threshold + step);
  const finite = boxes.map((box) => box.sqnr).filter(Number.isFinite);
  const worst = least([threshold, ...finite], (sqnr) => sqnr) - 3;
  // An input that is all but exact would otherwise flatten the rest.
  const best = Math.min(least([threshold, ...finite], (sqnr) => -sqnr), Math.max(median(finite), threshold) + 24) + 6;
  const height = (sqnr) => clamp((best - sqnr) / (best - worst), 0.03, 1);
  return {
    title: hasComparedLayers(boxes) ? "Error by layer: taller is worse" : "The layers of this graph were not compared",
    legend: [...steps.map((step) => `≥ ${number(step)}`), `< ${number(steps[3])} dB`].map(
      (label, level) => [`error-${level}`, label],
    ),
    line: { height: height(threshold), label: `${number(threshold)} dB` },
    colour: (box) => (box.error ? `error-${steps.filter((step) => box.sqnr < step).length}` : ""),
    height: (box) => (box.error ? height(box.sqnr) : 0),
    label: (box) => (box.error ? decibels(box.sqnr) : ""),
  };
}

function costMeasure(boxes) {
  const most = least([1, ...boxes.map((box) => box.macs ?? 0)], (macs) => -macs);
  const steps = [0.1, 0.3, 0.6];
  const height = (box) => (box.macs ?? 0) / most;
  return {
    title: "Multiply-accumulates by layer",
    legend: [`< ${amount(steps[0] * most)}`, ...steps.map((step) => `≥ ${amount(step * most)}`)]
      .map((label, level) => [`cost-${level}`, label])
      .filter(() => most > 1),
    colour: (box) => (box.macs ? `cost-${steps.filter((step) => height(box) >= step).length}` : ""),
    height,
    label: (box) => (box.macs || box.macs === null ? macsOf(box) : ""),
  };
}

/** Returns the known ranges of a tensor, each with its CSS class. */
function rangesOf(tensor) {
  const { first_range: first, second_range: second } = tensor?.error ?? {};
  return Object.entries({ limits: tensor?.limits, first, second }).filter(([, ends]) =>
    ends?.every((end) => end !== null),
  );
}

function rangeChart(tensor) {
  const ranges = rangesOf(tensor);
  const ends = ranges.flatMap(([, pair]) => pair);
  const low = Math.min(...ends);
  const width = Math.max(...ends) - low || 1;
  const strokes = ranges.map(([kind, [from, to]]) => {
    const stroke = make(`i.${kind}`);
    stroke.style.left = `${(100 * (from - low)) / width}%`;
    stroke.style.width = `${(100 * (to - from)) / width}%`;
    return stroke;
  });
  return ranges.length > 0 && make("div.range", strokes);
}
