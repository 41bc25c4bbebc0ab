// Draws the model as a strip of bars in execution order, which doubles as a minimap.

const NARROWEST_BAR = 3;

class ProfileView {
  constructor(state) {
    this.state = state;
    this.view = byId("profile");
    new ResizeObserver(() => this.update()).observe(this.view);
  }

  load() {
    const { title, legend } = this.state.measure;
    byId("profile-title").textContent = title;
    fill(byId("legend"), legend.map(([colour, label]) => make("span", make(`i.dot.${colour}`), label)));
  }

  /** Where layers have to share a bar, it stands for the tallest of those that the search found. */
  update() {
    const { boxes, measure } = this.state;
    const perBar = Math.ceil((boxes.length * NARROWEST_BAR) / (this.view.clientWidth || 1));
    const bars = [];
    for (let start = 0; start < boxes.length; start += perBar) bars.push(this.bar(boxes.slice(start, start + perBar)));
    const line = measure.line && make("div.threshold", make("span", measure.line.label));
    if (line) line.style.bottom = `${100 * measure.line.height}%`;
    this.view.style.paddingLeft = line ? "40px" : "";
    fill(this.view, [bars, line]);
  }

  bar(boxes) {
    const { measure, selected, found } = this.state;
    const matches = boxes.filter((box) => found.has(box));
    const tallest = least(matches.length ? matches : boxes, (box) => -measure.height(box));
    const bar = make(`div.bar.${measure.colour(tallest)}`, make("i"));
    bar.firstChild.style.height = `${100 * measure.height(tallest)}%`;
    bar.classList.toggle("selected", boxes.includes(selected));
    bar.classList.toggle("dimmed", !matches.length);
    bar.title = `${tallest.operator} ${shortName(tallest.name)}\n${measure.label(tallest)}`;
    bar.addEventListener("click", () => this.state.select(tallest));
    return bar;
  }
}
