// Draws the sortable table. Like the graph, it keeps only the rows near the viewport in the DOM.

const LINE_HEIGHT = 42;
const SPARE_LINES = 60;

function tableColumns({ comparison, measure, boxes }) {
  const dotted = (text) => (box) => measure.colour(box) && [text(box), make(`span.dot.${measure.colour(box)}`)];
  const widest = (box) => rangesOf(box.tensor).at(-1)?.[1];
  const figure = (title, width, key, show, kind = "") => ({
    title, width, key, kind: `numeric.${kind}`, direction: -1, cell: (box) => key(box) != null && show(key(box)),
  });
  const first = [
    { title: "#", width: 50, kind: "numeric.soft", key: (box) => box.index, cell: (box) => box.position },
    {
      title: "Layer",
      key: (box) => `${box.operator} ${box.name}`,
      cell: (box) => [make("b.clip", box.operator), nameTag(box.name)],
    },
  ];
  const range = {
    title: "Range", width: 112, kind: "spare", direction: -1,
    key: (box) => widest(box) && widest(box)[1] - widest(box)[0],
    cell: (box) => widest(box) && [rangeChart(box.tensor), make("div.ends.clip", span(widest(box)))],
  };
  if (comparison) {
    return [
      ...first,
      { ...figure("SQNR", 92, (box) => box.sqnr), direction: 1, cell: dotted((box) => decibels(box.sqnr)) },
      { ...figure("Cosine", 68, (box) => box.error?.cosine, (c) => fixed(c, 4), "optional"), direction: 1 },
      figure("Max error", 84, (box) => box.error?.max_error, number, "optional"),
      range,
    ];
  }
  const elements = (box) => box.tensor?.shape.reduce((n, length) => n * (Number(length) || 1), 1);
  return [
    ...first,
    {
      title: "Output", width: 124, kind: "spare", direction: -1, key: elements,
      cell: ({ tensor }) => tensor && [shapeOf(tensor), make("div.ends", tensor.dtype)],
    },
    { ...figure("MACs", 88, (box) => box.macs), cell: (box) => (box.macs === null ? "?" : dotted(macsOf)(box)) },
    figure("Constants", 92, (box) => box.bytes || null, bytes, "optional"),
    ...(boxes.some(widest) ? [{ ...range, kind: "last-choice" }] : []),
  ];
}

class TableView {
  constructor(state) {
    this.state = state;
    this.table = byId("table");
    this.view = byId("table-scroller");
    this.lines = [];
    this.view.addEventListener("scroll", () => this.draw(false));
    this.table.tBodies[0].addEventListener("click", (event) => {
      const line = event.target.closest("tr[id]");
      if (line) state.select(state.boxes[line.dataset.index]);
    });
    const page = () => Math.floor(this.view.clientHeight / LINE_HEIGHT) - 1;
    onKeys(this.table, {
      ArrowUp: () => this.step(-1),
      ArrowDown: () => this.step(1),
      PageUp: () => this.step(-page()),
      PageDown: () => this.step(page()),
      Home: () => this.step(-Infinity),
      End: () => this.step(Infinity),
    });
  }

  load() {
    this.columns = tableColumns(this.state);
    this.headers = this.columns.map((column) => {
      const header = make(`th.${column.kind ?? ""}`, button("button", () => this.sortBy(column), column.title));
      if (column.width) header.style.width = `${column.width}px`;
      return header;
    });
    fill(this.table.tHead, [make("tr", this.headers)]);
    this.sorted = null;
    this.sortBy(this.columns[0]);
  }

  sortBy(column) {
    this.direction = column === this.sorted ? -this.direction : (column.direction ?? 1);
    this.sorted = column;
    this.headers.forEach((header, place) => {
      const order = this.direction > 0 ? "ascending" : "descending";
      header.ariaSort = this.columns[place] === column ? order : null;
    });
    // Rows without a value come last in either direction.
    const keyed = this.state.boxes.map((box) => [column.key(box), box]);
    keyed.sort(([a], [b]) => (a == null) - (b == null) || this.direction * ((a > b) - (a < b)));
    this.ordered = keyed.map(([, box]) => box);
    this.view.scrollTop = 0;
    this.update(false);
  }

  step(lines) {
    const place = this.lines.indexOf(this.state.selected) + lines;
    if (this.lines.length) this.state.select(this.lines[clamp(place, 0, this.lines.length - 1)]);
  }

  update(moved) {
    const { found, boxes, selected } = this.state;
    this.lines = this.ordered.filter((box) => found.has(box));
    const roles = [...Map.groupBy(boxes, (box) => box.role)].map(([role, { length }]) => counted(length, role));
    const matches = `${whole(this.lines.length)} of ${whole(boxes.length)} match`;
    fill(byId("count"), this.state.isSearching ? [matches, this.matchesElsewhere()] : [roles.join(", ")]);
    this.table.ariaRowCount = this.lines.length + 1;
    this.draw(true);
    const top = this.lines.indexOf(selected) * LINE_HEIGHT;
    if (moved && top >= 0) {
      const room = this.view.clientHeight - this.table.tHead.offsetHeight - LINE_HEIGHT;
      const nearest = clamp(this.view.scrollTop, top - room, top);
      this.view.scrollTop = Math.abs(nearest - this.view.scrollTop) > LINE_HEIGHT ? top - room / 2 : nearest;
      this.draw(false);
    }
  }

  /** Returns a link to the first match in each of the other graphs. */
  matchesElsewhere() {
    const { found, boxes } = this.state;
    const others = [...Map.groupBy(found, (box) => box.graph)].filter(([graph]) => graph.boxes !== boxes);
    return others.map(([graph, matches]) =>
      button("button", () => this.state.select(matches[0]), `${whole(matches.length)} in graph ${graphTitle(graph)}`),
    );
  }

  draw(changed) {
    const { length } = this.lines;
    const from = Math.min(Math.floor(this.view.scrollTop / LINE_HEIGHT), length);
    const to = Math.min(from + Math.ceil(this.view.clientHeight / LINE_HEIGHT) + 1, length);
    if (!changed && from >= this.from && to <= this.to) return;
    [this.from, this.to] = [Math.max(from - SPARE_LINES, 0), Math.min(to + SPARE_LINES, length)];
    const gap = (lines) => withAttributes(make("tr"), { style: `height:${lines * LINE_HEIGHT}px`, "aria-hidden": true });
    const near = this.lines.slice(this.from, this.to).map((box, place) => this.line(box, this.from + place));
    fill(this.table.tBodies[0], [gap(this.from), near, gap(length - this.to)]);
    const { selected } = this.state;
    this.table.setAttribute("aria-activedescendant", selected ? `line-${selected.index}` : "");
  }

  line(box, place) {
    const cells = this.columns.map((column) => make(`td.${column.kind ?? ""}`, column.cell(box)));
    return withAttributes(make("tr", cells), {
      id: `line-${box.index}`,
      style: `height:${LINE_HEIGHT}px`,
      "aria-rowindex": place + 2,
      "aria-selected": box === this.state.selected,
      "data-index": box.index,
    });
  }
}
