"""The table and the plot of gain against error."""

import itertools
import math
import re
from xml.etree import ElementTree

import pytest

from graphwright._display import trade_off
from graphwright._display.html import report_page
from graphwright_protos.v1.report_pb2 import Candidate, Report, Tuning

HOSTILE = "</text><script>alert(1)</script>"


def candidate(name, status, gain=0.0, error=None):
    row = Candidate(name=name, status=f"STATUS_{status}", gain=gain)
    if gain:
        row.timing.processes = 1
    if error is not None:
        row.verification.accuracy.outputs.add(
            max_relative_error=error, rms_relative_error=error / 2, agreement=0.99
        )
    return row


def tuning_with(**budget):
    rows = [
        candidate("the original", "LOST", 1),
        candidate("serving", "LOST", 1.02),
        candidate("inference", "DROPPED", 0.7),
        candidate("a wrong one", "REJECTED", 9),
        candidate("serving, with bfloat16", "WON", 2.5, 0.01),
        candidate(f"serving, with {HOSTILE}", "LOST", 2.45, 0.019),
        candidate("serving, with 8-bit weights", "REJECTED", error=0.3),
    ]
    return Tuning(candidates=rows, winner=rows[4].name, **budget)


def plot_in(tuning):
    page = report_page("m", Report(tuning=tuning, profile={})).decode()
    return ElementTree.fromstring(re.search('<svg class="plot".*?</svg>', page, re.DOTALL)[0])


def test_the_table_has_the_original_the_best_exact_candidate_and_each_lossy_one():
    rows = trade_off.rows(tuning_with(max_error=0.02))
    assert [row.largest_error for row in rows] == ["exact", "exact", "1%", "1.9%", "30%"]
    assert rows[1].name == "serving" and rows[4].gain == "not timed"
    assert rows[2] == ("serving, with bfloat16", "won", "2.50", "1%", "0.5%", "99%")
    assert trade_off.rows(Tuning(candidates=tuning_with().candidates[:4])) == []


def test_the_plot_is_to_scale_and_its_labels_stay_text():
    svg = plot_in(tuning_with(max_error=0.02))
    points = {g.findtext("title"): g.find("circle").attrib for g in svg.iter("g")}
    assert len(points) == 4 and f"serving, with {HOSTILE}" in points
    original, won = points["the original"], points["serving, with bfloat16"]
    budget = float(svg.find("line[@class='budget']").get("x1"))
    assert float(won["cx"]) == pytest.approx((float(original["cx"]) + budget) / 2, abs=0.2)
    heights = [trade_off.BOTTOM - float(point["cy"]) for point in (won, original)]
    assert heights[0] == pytest.approx(2.5 * heights[1], abs=0.5)
    assert svg.findtext("g[@class='point won']/text") == "bfloat16, 2.50 (won)"
    labels = sorted(float(text.get("y")) for text in svg.findall("g/text"))
    assert min(b - a for a, b in itertools.pairwise(labels)) > 12


@pytest.mark.parametrize("budget", [{"min_agreement": 0.99}, {"max_error": math.inf}])
def test_a_budget_that_bounds_no_error_has_no_line(budget):
    assert plot_in(tuning_with(**budget)).find("line[@class='budget']") is None
