"""The HTML report in a real browser, with no network."""

import os
import shutil

import pytest

from bisect_cli.report.views.html import to_html
from tests.report.samples import HOSTILE, error_map, everywhere, masked_search, overflow

pytestmark = pytest.mark.environment

# Where the middle of a cell of the first plot is on the page.
CELL = """([column, row]) => {
    const view = [...Bokeh.index].find((view) => view.el.parentElement.id === "errors");
    const box = view.el.getBoundingClientRect();
    return [box.x + view.frame.x_scale.compute(column + 0.5), box.y + view.frame.y_scale.compute(row + 0.5)];
}"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report. The test fails if the page logs an error or asks for anything but itself."""
    complaints = []
    context = browser.new_context(offline=True, viewport={"width": 1100, "height": 900})

    def visit(report):
        path = tmp_path / "report.html"
        path.write_text(to_html(report), encoding="utf-8")
        page = context.new_page()
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on(
            "request",
            lambda request: request.url.startswith(("file:", "data:")) or complaints.append(request),
        )
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield visit
    context.close()
    assert complaints == []


def click(page, column, row):
    page.locator("#errors").scroll_into_view_if_needed()
    page.mouse.click(*page.evaluate(CELL, [column, row]))


def test_the_page_draws_three_plots_and_opens_on_the_culprits_layer(visit):
    page = visit(masked_search())
    for plot in ("errors", "cache", "attention"):
        assert page.locator(f"#{plot} canvas").first.bounding_box()["width"] > 800
    panel = page.locator(".layer:visible").inner_text()
    assert "layer 3" in panel and "OVER" in panel and "23.1875" in panel


@pytest.mark.parametrize(
    ("column", "row", "note", "layer"),
    [(0, 27, "position 0: 500 times", "layer 27"), (7, 1, "position 7: 0.34 times", "layer 1\n")],
)
def test_a_click_on_a_cell_shows_its_layer(visit, column, row, note, layer):
    page = visit(masked_search())
    click(page, column, row)
    page.locator("#cell", has_text=note).wait_for(timeout=10_000)
    assert layer in page.locator(".layer:visible").inner_text()


def test_a_click_says_whether_the_values_shown_are_that_cells(visit):
    map = error_map(layers=4) | {"positions": list(range(0, 80, 4))}
    map["layers"][1]["tensors"][2]["detail"]["position"] = 30
    page = visit(overflow(map=map))
    for column, note, position in (
        (7, "positions 28 to 31: 0.34 times the allowed error. This cell holds the worst row of k.", 30),
        (19, "are from other positions", 0),
    ):
        page.wait_for_timeout(500)  # or Bokeh takes two clicks for a double one
        click(page, column, 1)
        page.locator("#cell", has_text=note).wait_for(timeout=10_000)
        assert f"differ most at position {position}" in page.locator(".layer:visible [open]").inner_text()


def test_the_cause_is_in_the_verdicts_box_above_the_heat_map(visit):
    page = visit(overflow())
    assert "overflow: the input reaches 2,410" in page.locator("header").inner_text()
    box, heat_map = page.locator("header").bounding_box(), page.locator("#errors").bounding_box()
    assert box["y"] + box["height"] < min(heat_map["y"], 450)


def test_a_layer_can_be_chosen_without_a_mouse(visit):
    page = visit(masked_search())
    page.select_option("#layer", label="outside the layers")
    assert "final_norm" in page.locator(".layer:visible").inner_text()


def test_the_page_follows_the_readers_choice_of_light_or_dark(visit):
    page = visit(masked_search())
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        brightness[scheme] = int(colour.removeprefix("rgb(").split(",")[0])
    assert brightness["dark"] < 50 < 200 < brightness["light"]


def test_markup_in_a_report_is_shown_and_never_becomes_an_element(visit):
    page = visit(everywhere(HOSTILE))
    assert "</script><img src=x>" in page.locator("h1").inner_text()
    assert page.locator("img, b").count() == 0
