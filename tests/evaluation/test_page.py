"""The HTML page: its layout, and what it does in Chromium."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundel.evaluation.comparison import compare
from roundel.evaluation.page import layout, write_page
from roundel.evaluation.page.content import page_content
from roundel.evaluation.page.layout import BOX_WIDTH, lay_out
from roundel.evaluation.verified_optimization import optimize
from roundel.ir import DType, Graph, Model, Tensor
from roundel.ops import make_node
from roundel.ops.core.builder import GraphBuilder
from tests.support.browser import chromium
from tests.support.models.control_flow import accumulator, repeated_dense
from tests.support.models.rewrite_patterns import attention_scores

HOSTILE = '</script><img src=x onerror="document.title=1"><!--$title\u2028&amp;'
UP, DOWN, RIGHT, END, ENTER, ESCAPE = "\ue013\ue015\ue014\ue010\ue007\ue00c"


@given(st.lists(st.lists(st.integers(1, 6), max_size=3), max_size=30))
def test_edges_go_down_and_round_the_boxes(reaches):
    sources = [sorted({box - n for n in back if n <= box}) for box, back in enumerate(reaches)]
    rows, columns, trunks = lay_out(sources)
    for a, b in combinations(range(len(sources)), 2):
        assert rows[a] != rows[b] or abs(columns[a] - columns[b]) >= BOX_WIDTH
    for box, source in ((box, source) for box, read in enumerate(sources) for source in read):
        assert rows[source] < rows[box]
        for row in range(rows[source] + 1, rows[box]):
            passing = [column for start, column in trunks[source] if start <= row][-1]
            in_row = (column for r, column in zip(rows, columns, strict=True) if r == row)
            assert all(abs(passing - column) > BOX_WIDTH / 2 for column in in_row)


def test_a_residual_network_is_straight():
    _, columns, trunks = lay_out([[], *([n - 1, n - 3][: 1 + (n % 3 == 0)] for n in range(1, 31))])
    assert set(columns) == {0}
    assert [len(trunk) for trunk in trunks] == [1, 0, 0] * 10 + [0]


def test_the_longest_edges_give_way_when_there_are_too_many(monkeypatch):
    monkeypatch.setattr(layout, "_MAX_TRUNK_SLOTS", 10)
    chain = [[], *([n] for n in range(19))]
    assert [box for box, t in enumerate(lay_out([*chain, range(20)]).trunks) if t] == [
        15,
        16,
        17,
        18,
    ]


def residual(gain):
    builder = GraphBuilder()
    x = builder.add("TANH", builder.input(DType.FLOAT32, [1, 8]), name=HOSTILE)
    left = builder.add("MUL", x, np.float32([gain]), name="left/BiasAdd")
    right = builder.add("ABS", x, name="right")
    return builder.model(builder.add("ADD", left, right, name="sum"))


class Page:
    def __init__(self, driver):
        self.driver = driver

    def __getitem__(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.driver.execute_script(script, selector)

    def selected(self):
        """The operator, if the graph, the table and the details agree on it."""
        marked = self.texts(
            "#graph [aria-selected=true] b, #table [aria-selected=true] b, h2 .clip"
        )
        assert len(marked) in (0, 3)
        assert len(set(marked)) <= 1
        return marked[0] if marked else None

    def graph(self):
        """The number that the dropdown names, and the operators on show."""
        return int(self["#graphs"].get_property("value")), self.texts("#boxes .node b")

    def bounds(self, selector):
        script = "return document.querySelector(arguments[0]).getBoundingClientRect().toJSON()"
        return self.driver.execute_script(script, selector)

    def press(self, keys):
        self.driver.switch_to.active_element.send_keys(keys)

    def shows(self, selector):
        """Whether the element is the topmost one at its own centre, and so is visible."""
        script = """const e = document.querySelector(arguments[0]), r = e.getBoundingClientRect();
            return e.contains(document.elementFromPoint(r.x + r.width / 2, r.y + r.height / 2))"""
        return self.driver.execute_script(script, selector)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


@pytest.fixture
def visit(browser, tmp_path):
    def visit(save):
        save(tmp_path / "page.html")
        browser.get((tmp_path / "page.html").as_uri())
        return Page(browser)

    yield visit
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_exploring_a_comparison(visit, rng):
    data = rng.normal(size=(4, 8))
    result = compare(residual(1), residual(1.5), data, names=("a", "<b>&lt;"))
    page = visit(result.save_html)
    assert page.driver.title == "<b>&lt; · Roundel"
    assert page.texts("#boxes .error-4 b") == ["MUL", "ADD", "OUTPUT"]
    assert page.texts(".figure")[0] == f"{result.outputs[0].sqnr:.1f}dB"

    page["#figures button"].click()
    assert page.selected() == "MUL"
    assert page.texts("#details dd")[1] == "6.0 dB"
    for key, operator in ((RIGHT, "ABS"), (DOWN, "ADD"), (UP + UP, "TANH")):
        page["#graph"].send_keys(key)
        assert page.selected() == operator
    assert page.texts("#details .full-name") == [HOSTILE]
    assert page.texts("img") == []

    page["th:nth-child(3) button"].click()
    assert page.texts("#table b")[:3] == ["MUL", "ADD", "OUTPUT"]
    page["#line-2"].click()
    page["#table"].send_keys(DOWN)
    assert page.selected() == "ADD"

    page["#table"].send_keys("/RIGHT" + ENTER)
    assert (page.selected(), page.texts("#count")) == ("ABS", ["1 of 6 match"])
    assert page.texts(".box:not(.dimmed) b") == ["ABS"]
    page["#search"].send_keys(ESCAPE + "add")
    assert page.texts("#table b") == ["ADD"]
    page["#search"].send_keys(ESCAPE * 2)
    assert (page.selected(), len(page.texts("#table b"))) == (None, 6)

    before = page["body"].value_of_css_property("background-color")
    page["#theme"].click()
    assert page["body"].value_of_css_property("background-color") != before


def test_a_ruined_part_shows_beside_a_good_sqnr(visit, rng):
    def head(gain):
        builder = GraphBuilder()
        x = builder.input(DType.FLOAT32, [1, 8])
        pieces = [builder.add("MUL", x, np.float32([factor])) for factor in (640, gain)]
        return builder.model(builder.add("CONCATENATION", *pieces, axis=1))

    page = visit(compare(head(1), head(0.5), rng.normal(size=(4, 8))).save_html)
    assert page.texts("#figures .alarm") == ["50.0%"]
    assert "[:, 8:16], values" in page.texts("#details dt")


def deep(length):
    tensors = [Tensor(f"t{number}.", DType.FLOAT32, (1, 4)) for number in range(length + 1)]
    nodes = [make_node("NEG", [x], y) for x, y in pairwise(tensors)]
    return Model((Graph((tensors[0],), (tensors[-1],), tuple(nodes)),))


def inspected(model):
    return lambda path: write_page(path, page_content(model, "model"))


def test_thousands_of_nodes(visit):
    page = visit(inspected(deep(2000)))
    assert len(page.texts("body *")) < 3000
    page["#table"].send_keys(END)
    assert page.selected() == "OUTPUT"
    assert page.shows("#box-2001")
    page["#search"].send_keys("t1234." + ENTER + ESCAPE)
    assert page.shows("#box-1234")
    assert page.shows("#line-1234")


def test_subgraphs_can_be_chosen(visit):
    page = visit(inspected(accumulator()))
    page["#graphs option:last-child"].click()
    assert page.texts("#boxes b") == ["VAR_HANDLE", "ASSIGN_VARIABLE"]


MAIN, BODY = (0, ["WHILE"]), (2, ["ADD", "FULLY_CONNECTED"])


@pytest.mark.parametrize("gain", [1, 1.5])
def test_without_layers_the_first_divergence_is_unknown(visit, rng, gain):
    result = compare(residual(1), residual(gain), rng.normal(size=(1, 8)), layers=False)
    page = visit(result.save_html)
    assert page.texts("#figures > :last-child dd") == ["Unknown", "layers were not compared"]


def test_a_moved_factor_is_no_divergence(visit):
    model, inputs = attention_scores(scale_operands=True)
    page = visit(compare(model, optimize(model).model, [inputs]).save_html)
    value, note = page.texts("#figures > :last-child dd")
    assert (value, note.split()[:2]) == ("None", ["all", "above"])
    page["#search"].send_keys("mul" + ENTER)
    assert "Nothing in the reference was compared with it." not in page.texts("#details .note")
    assert any("SQNR" in label for label in page.texts("#details dt"))


@pytest.mark.parametrize(
    ("start", "total", "label", "facts"),
    [(0, "400", "400", ["400", "25"]), (None, "Unknown", "?", ["unknown", "unknown"])],
)
def test_a_loop_has_its_macs_or_says_that_they_are_unknown(visit, start, total, label, facts):
    page = visit(inspected(repeated_dense(25, start)))
    assert page.texts(".figure")[1] == total
    assert page.texts(".box.node > :nth-child(2)") == [label]
    page[".box.node b"].click()
    shown = dict(zip(page.texts("#details dt"), page.texts("#details dd"), strict=True))
    assert [shown["Multiply-accumulates"], shown["Iterations"]] == facts


def test_a_loop_opens_its_body_and_history_keeps_the_dropdown_right(visit):
    page = visit(inspected(repeated_dense(25)))
    page[".enter"].click()
    assert page.graph() == BODY
    page.driver.back()
    assert page.graph() == MAIN
    page.driver.forward()
    assert page.graph() == BODY
    page.driver.get("about:blank")
    page.driver.back()
    assert page.graph() == BODY

    page["#details .link"].click()
    assert (page.graph(), page.selected()) == (MAIN, "WHILE")
    page["#details .link"].click()
    assert page.graph() == (1, ["LESS"])
    page["#details .link"].click()
    page.press(ENTER)
    assert page.graph() == BODY


def test_search_reaches_into_subgraphs(visit):
    page = visit(inspected(repeated_dense(25)))
    page["#search"].send_keys("fully_connected")
    assert page.texts("#count button") == ["1 in graph 2: turn"]
    page.press(ENTER)
    assert (page.graph(), page.selected()) == (BODY, "FULLY_CONNECTED")
    page.press(ESCAPE + "less")
    page["#count button"].click()
    assert page.selected() == "LESS"


def test_keys_work_without_focus(visit):
    page = visit(inspected(residual(1)))
    page.press(DOWN * 2)
    assert page.selected() == "TANH"
    width = page.bounds("#box-1")["width"]
    page.press("+")
    assert page.bounds("#box-1")["width"] > width
    page["#search"].send_keys("a-b")
    assert page["#search"].get_property("value") == "a-b"


def test_fit_shows_all_of_a_deep_graph_and_a_shared_bar_selects_a_match(visit):
    page = visit(inspected(deep(700)))
    page["#zoom-fit"].click()
    frame, first, last = (page.bounds(name) for name in ("#graph", "#box-0", "#box-701"))
    assert frame["y"] <= first["y"] < last["y"] + last["height"] <= frame["y"] + frame["height"]
    assert last["y"] - first["y"] > 0.9 * frame["height"]
    assert first["width"] > 20
    for name in ("t300.", "t301."):
        page["#search"].send_keys(ESCAPE + name)
        page[".bar:not(.dimmed)"].click()
        assert page.texts("#details .full-name") == [name]


@pytest.mark.parametrize("width", [900, 600])
def test_details_are_in_sight_in_a_narrow_window(visit, browser, width):
    browser.set_window_size(width, 800)
    try:
        page = visit(inspected(residual(1)))
        page["#box-1"].click()
        assert page.shows("#details h2")
        assert page.shows("#details dd")
    finally:
        browser.set_window_size(1440, 1000)
