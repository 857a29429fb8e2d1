import numpy as np

from bisect_cli.report.model import ErrorMap, Report
from bisect_cli.report.views import plots
from bisect_cli.report.views.html import MAX_BYTES, to_html
from tests.report.samples import HOSTILE, error_map, everywhere, overflow, request


def test_a_report_with_nothing_to_plot_carries_no_plotting_library():
    page = to_html(Report(verdict="inconclusive", error={"message": "B was killed."}))
    assert "B was killed." in page and len(page) < 20_000


def test_strangers_text_is_escaped():
    page = to_html(everywhere(HOSTILE))
    assert "<img src=x>" not in page and "\u202e[red]" not in page
    assert r"\x1b[2J\u202e[red]x[/] :smile: &lt;/script&gt;&lt;img src=x&gt;" in page


def test_a_report_too_large_for_the_page_is_shortened_and_says_so():
    long = request(a=["<" * 9000, "é" * 9000], b=[">" * 9000, "è" * 9000])
    page = to_html(overflow(requests=[long] * 40))
    assert len(page.encode()) < MAX_BYTES and "shortened" in page and "and 32 more requests" in page


def test_merging_columns_keeps_a_single_bad_position_and_leaves_the_uncompared_blank():
    map = error_map(layers=1, columns=2000, faulty=[])
    map["layers"][0]["ratios"] = [None] * 4 + [0.1] * 997 + [7.0]
    grid = plots.grid(ErrorMap.model_validate(map), 8, 500)
    plot = plots.heat_map(grid, [layer.ratios for layer in grid.layers])
    row = plot.renderers[0].data_source.data["ratio"][0][0]
    assert [grid.positions[column] for column in np.flatnonzero(row > 1)] == [1000]
    assert np.isnan(row[[0, 251, 499]]).all()
