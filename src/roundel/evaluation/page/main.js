// Holds the state that the views share, and wires up the controls that change it.

const content = JSON.parse(byId("content").textContent);
const graphs = content.graphs.map(prepare);
const search = byId("search");
const chooser = byId("graphs");

const state = {
  comparison: content.comparison,
  boxes: [],
  measure: null,
  selected: null,
  /** The boxes that match the search. */
  found: new Set(),

  select(box) {
    state.selected = box ?? null;
    for (const view of views) view.update(true);
  },
};
const table = new TableView(state);
const views = [new GraphView(state), table, new ProfileView(state), new DetailsView(state)];

function find() {
  const words = search.value.toLowerCase().split(/\s+/);
  // Fused layers' names are full of operators, so an operator's name matches only that operator.
  const operators = new Set(state.boxes.map((box) => box.operator.toLowerCase()));
  const has = (box, word) => (operators.has(word) ? box.operator.toLowerCase() === word : box.words.includes(word));
  state.found = new Set(state.boxes.filter((box) => words.every((word) => has(box, word))));
}

function openGraph(number) {
  const { boxes } = graphs[number];
  const measure = state.comparison ? errorMeasure(boxes, state.comparison.threshold) : costMeasure(boxes);
  Object.assign(state, { boxes, measure, selected: null });
  chooser.value = number;
  find();
  for (const view of views) view.load();
  state.select(null);
}

function goToMatch(step) {
  const { lines } = table;
  const place = lines.indexOf(state.selected);
  if (lines.length) state.select(lines.at(place < 0 ? Math.min(step, 0) : (place + step) % lines.length));
}

search.addEventListener("input", () => {
  find();
  for (const view of views) view.update(false);
});
onKeys(search, {
  Enter: (event) => goToMatch(event.shiftKey ? -1 : 1),
  ArrowDown: () => goToMatch(1),
  ArrowUp: () => goToMatch(-1),
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== search) {
    event.preventDefault();
    search.select();
  } else if (event.key === "Escape") {
    const hadText = search.value !== "";
    search.value = "";
    find();
    state.select(hadText ? state.selected : null);
  }
});

byId("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
});

fill(chooser, graphs.map((graph, number) => new Option(`${number}: ${graph.name || "unnamed graph"}`, number)));
chooser.hidden = graphs.length < 2;
chooser.addEventListener("change", () => openGraph(Number(chooser.value)));

showSummary(content, (box) => {
  if (state.boxes !== graphs[0].boxes) openGraph(0);
  state.select(box);
});
openGraph(0);
