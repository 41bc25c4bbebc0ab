// Holds the state that the views share, and wires up the controls that change it.

const content = JSON.parse(byId("content").textContent);
const graphs = content.graphs.map(prepare);
const search = byId("search");
const chooser = byId("graphs");

const state = {
  comparison: content.comparison,
  graphs,
  /** The boxes of the graph on show. */
  boxes: [],
  measure: null,
  selected: null,
  isSearching: false,
  /** The boxes that match the search, in all graphs. */
  found: new Set(),

  select(box) {
    if (box) state.open(box.graph);
    state.selected = box ?? null;
    for (const view of views) view.update(true);
  },

  /** Shows a graph as a new entry of the browser's history. */
  open(graph) {
    if (graph.boxes === state.boxes) return;
    history.pushState(null, "", `#graph-${graph.number}`);
    showGraph(graph);
  },
};
const table = new TableView(state);
const views = [new GraphView(state), table, new ProfileView(state), new DetailsView(state)];

function find() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const boxes = graphs.flatMap((graph) => graph.boxes);
  // Fused layers' names are full of operators, so an operator's name matches only that operator.
  const operators = new Set(boxes.map((box) => box.operator.toLowerCase()));
  const has = (box, word) => (operators.has(word) ? box.operator.toLowerCase() === word : box.words.includes(word));
  state.isSearching = words.length > 0;
  state.found = new Set(boxes.filter((box) => words.every((word) => has(box, word))));
}

function showGraph({ boxes, number }) {
  const measure = state.comparison ? errorMeasure(boxes, state.comparison.threshold) : costMeasure(boxes);
  Object.assign(state, { boxes, measure, selected: null });
  chooser.value = number;
  find();
  for (const view of views) view.load();
  state.select(null);
}

function showGraphInAddress() {
  showGraph(graphs[location.hash.match(/^#graph-(\d+)$/)?.[1]] ?? graphs[0]);
}

/** Steps through the table's lines, and on into the other graphs. */
function goToMatch(step) {
  const matchesIn = ({ boxes }) => (boxes === state.boxes ? table.lines : boxes.filter((box) => state.found.has(box)));
  const shown = Number(chooser.value);
  const matches = [...graphs.slice(shown), ...graphs.slice(0, shown)].flatMap(matchesIn);
  const place = matches.indexOf(state.selected);
  if (matches.length) state.select(matches.at(place < 0 ? Math.min(step, 0) : (place + step) % matches.length));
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

fill(chooser, graphs.map((graph) => new Option(graphTitle(graph), graph.number)));
chooser.hidden = graphs.length < 2;
chooser.addEventListener("change", () => state.open(graphs[chooser.value]));
addEventListener("popstate", showGraphInAddress);

showSummary(content, state.select);
showGraphInAddress();
