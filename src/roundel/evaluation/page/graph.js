// Draws the layered graph. It is virtualized: only the rows near the viewport are in the DOM.

const BOX = { width: 224, height: 42, pitch: 72 };
const MARGIN = 22;
const ZOOM = { leastAcross: 0.25, most: 1.6, leastAtFirst: 0.85, withText: 0.4, step: 1.25 };
const SPARE_ROWS = 40;

class GraphView {
  constructor(state) {
    this.state = state;
    this.view = byId("graph");
    this.zoom = 1;
    this.view.addEventListener("scroll", () => this.draw(false));
    new ResizeObserver(() => this.draw(false)).observe(this.view);
    this.listenToPointer();
    const [closer, farther] = [ZOOM.step, 1 / ZOOM.step].map((by) => () => this.zoomTo(this.zoom * by));
    byId("zoom-in").addEventListener("click", closer);
    byId("zoom-out").addEventListener("click", farther);
    byId("zoom-fit").addEventListener("click", () => this.zoomTo(this.fittingZoom()));
    byId("widen").addEventListener("click", ({ target }) => {
      target.ariaPressed = document.body.classList.toggle("wide");
      this.zoomTo(this.comfortableZoom());
      state.select(state.selected);
    });
    document.addEventListener("keydown", ({ key, target }) => {
      if (key === "Enter" && !target.matches("button, input, select")) this.enter(state.selected);
    });
    onKeys(document, {
      ArrowUp: () => this.step((box) => this.nearest(box, box.sources)),
      ArrowDown: () => this.step((box) => this.nearest(box, box.readers)),
      ArrowLeft: () => this.step((box) => this.beside(box, -1)),
      ArrowRight: () => this.step((box) => this.beside(box, 1)),
      Home: () => state.select(state.boxes[0]),
      End: () => state.select(state.boxes.at(-1)),
      "+": closer,
      "=": closer,
      "-": farther,
    });
  }

  listenToPointer() {
    let dragged = 0;
    this.view.addEventListener("pointerdown", () => (dragged = 0));
    byId("extent").addEventListener("click", (event) => {
      const element = event.target.closest(".box");
      const box = element && this.state.boxes[element.dataset.index];
      if (dragged >= 5) return;
      if (box?.calls.length && (event.detail > 1 || event.target.closest(".enter"))) this.enter(box);
      else this.state.select(box);
    });
    this.view.addEventListener("pointermove", (event) => {
      if (event.buttons !== 1 || event.pointerType !== "mouse") return;
      dragged += Math.hypot(event.movementX, event.movementY);
      this.view.scrollBy(-event.movementX, -event.movementY);
    });
    const pinch = (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoomTo(this.zoom * 1.004 ** -clamp(event.deltaY, -50, 50), event);
    };
    this.view.addEventListener("wheel", pinch, { passive: false });
  }

  /** Opens a node's subgraph: the body of a loop, or else the first. */
  enter(box) {
    const call = box?.calls.find(({ role }) => role === "body") ?? box?.calls[0];
    if (call) this.state.open(call.graph);
  }

  load() {
    const { boxes } = this.state;
    const columns = boxes.flatMap((box) => [box.column, ...box.trunk.map(([, column]) => column)]);
    this.left = (least(columns, (x) => x) ?? 0) - BOX.width / 2 - MARGIN;
    this.width = (least(columns, (x) => -x) ?? 0) + BOX.width / 2 + MARGIN - this.left;
    this.height = (least(boxes, (box) => -box.row)?.row ?? 0) * BOX.pitch + BOX.height + 3 * MARGIN;
    this.zoomTo(this.comfortableZoom());
    this.view.scrollTo(0, 0);
    if (boxes.length) this.reveal(boxes[0]);
  }

  comfortableZoom() {
    return clamp((this.view.clientWidth - 1) / this.width, ZOOM.leastAtFirst, 1);
  }

  fittingZoom() {
    const { clientWidth, clientHeight } = this.view;
    return Math.min((clientWidth - 1) / this.width, (clientHeight - 1) / this.height, 1);
  }

  /** A deep graph goes on shrinking in height alone, so that it does not fade to a hairline. */
  get zoomAcross() {
    return Math.max(this.zoom, Math.min(ZOOM.leastAcross, (this.view.clientWidth - 1) / this.width));
  }

  /** Zooms about the pointer, or else about the middle of the view. */
  zoomTo(wanted, pointer) {
    const frame = this.view.getBoundingClientRect();
    const x = pointer?.clientX ?? frame.x + frame.width / 2;
    const y = pointer?.clientY ?? frame.y + frame.height / 2;
    const before = byId("extent").getBoundingClientRect();
    this.zoom = clamp(wanted, Math.min(this.fittingZoom(), ZOOM.leastAcross), ZOOM.most);
    const { zoom, zoomAcross } = this;
    byId("extent").style.cssText = `width:${this.width * zoomAcross}px;height:${this.height * zoom}px`;
    byId("world").style.cssText = `transform:scale(${zoomAcross},${zoom});--zoom:${zoom}`;
    byId("world").classList.toggle("far", zoom < ZOOM.withText);
    const after = byId("extent").getBoundingClientRect();
    this.view.scrollBy(
      after.x + ((x - before.x) * after.width) / (before.width || 1) - x,
      after.y + ((y - before.y) * after.height) / (before.height || 1) - y,
    );
    this.draw(true);
  }

  reveal(box) {
    const { view } = this;
    const centred = (zoom, middle, size, start, room) =>
      Math.abs(middle * zoom - start - room / 2) > (room - size * zoom) / 2 ? middle * zoom - room / 2 : start;
    view.scrollTo(
      centred(this.zoomAcross, box.column - this.left, BOX.width, view.scrollLeft, view.clientWidth),
      centred(this.zoom, this.top(box.row) + BOX.height / 2, 3 * BOX.height, view.scrollTop, view.clientHeight),
    );
  }

  step(next) {
    const { selected, boxes } = this.state;
    this.state.select(selected ? (next(selected) ?? selected) : boxes[0]);
  }

  nearest(box, others) {
    return least(others, (o) => 1e6 * Math.abs(o.row - box.row) + Math.abs(o.column - box.column));
  }

  beside(box, direction) {
    const isThere = (other) => other.row === box.row && (other.column - box.column) * direction > 0;
    return this.nearest(box, this.state.boxes.filter(isThere));
  }

  top(row) {
    return MARGIN + row * BOX.pitch;
  }

  update(moved) {
    if (moved && this.state.selected) this.reveal(this.state.selected);
    this.draw(true);
  }

  draw(changed) {
    const { boxes, selected } = this.state;
    const from = this.view.scrollTop / this.zoom / BOX.pitch - 1;
    const to = from + this.view.clientHeight / this.zoom / BOX.pitch + 2;
    if (!changed && from >= this.from && to <= this.to) return;
    [this.from, this.to] = [from - SPARE_ROWS, to + SPARE_ROWS];
    const near = boxes.filter((box) => box === selected || (box.row >= this.from && box.row <= this.to));
    fill(byId("boxes"), near.map((box) => this.box(box)));
    this.view.setAttribute("aria-activedescendant", selected ? `box-${selected.index}` : "");

    const paths = { plain: "", selected: "" };
    for (const box of boxes) {
      for (const source of box.sources) {
        if (box.row < this.from || source.row > this.to) continue;
        paths[box === selected || source === selected ? "selected" : "plain"] += this.edge(source, box);
      }
    }
    const path = () => document.createElementNS(byId("edges").namespaceURI, "path");
    fill(byId("edges"), Object.entries(paths).map(([kind, d]) => withAttributes(path(), { class: kind, d })));
  }

  box(box) {
    const { measure, selected, found } = this.state;
    const element = make(
      `div.box.${box.role}.${measure.colour(box)}.${found.has(box) ? "" : "dimmed"}`,
      make("b.clip", box.operator),
      make("span", measure.label(box)),
      nameTag(box.name),
      box.calls.length > 0 && make("span.enter", "Open ›"),
    );
    const left = box.column - this.left - BOX.width / 2;
    element.style.cssText = `left:${left}px;top:${this.top(box.row)}px;width:${BOX.width}px;height:${BOX.height}px`;
    return withAttributes(element, {
      id: `box-${box.index}`,
      role: "option",
      title: box.tensor ? `${box.name}\n${typeOf(box.tensor)}` : box.operator,
      "aria-selected": box === selected,
      "data-index": box.index,
    });
  }

  /** Returns an arrow's SVG path, which follows the source's trunk and bends only between rows. */
  edge(source, box) {
    const lean = (from, towards) => from + clamp((towards - from) * 0.4, -0.35 * BOX.width, 0.35 * BOX.width);
    const bends = source.trunk.filter(([row]) => row < box.row);
    const start = lean(source.column, bends[0]?.[1] ?? box.column);
    const end = lean(box.column, bends.at(-1)?.[1] ?? source.column);
    let x = start - this.left;
    let path = `M${x} ${this.top(source.row) + BOX.height}`;
    for (const [row, column] of [...bends, [box.row, end]]) {
      const [above, below] = [this.top(row - 1) + BOX.height, this.top(row) - (row === box.row ? 6 : 0)];
      const [middle, next] = [(above + below) / 2, column - this.left];
      path += `V${above}C${x} ${middle + 4} ${next} ${middle - 4} ${next} ${below}`;
      x = next;
    }
    return `${path}v4m-3.5-4l3.5 4l3.5-4`;
  }
}
