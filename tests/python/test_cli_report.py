import copy
import json
from html.parser import HTMLParser

import pytest

from bench_support import SMALL, bench
from run_support import moekit

MARKUP = '</title></svg><script>alert(1)</script>"><img src=x>&amp;'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


@pytest.fixture(scope="module")
def measured():
    return bench(*SMALL, "--tokens", "1,8,64", "--device", "cpu")


@pytest.fixture
def report(measured):
    return copy.deepcopy(measured)


@pytest.fixture
def render(tmp_path, report):
    def run():
        (tmp_path / "run.json").write_text(json.dumps(report))
        process = moekit("report", "run.json", "--output", "run.html", cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        return Page((tmp_path / "run.html").read_text())

    return run


def test_both_plots_place_each_row_on_logarithmic_axes(report, render):
    for row, time in zip(report["results"], (10, 100, 1000), strict=True):
        row["time_us"] = time
    page = render()
    assert (len(page.all("svg")), len(page.all("circle"))) == (2, 6)
    low, middle, high = (float(circle["cy"]) for circle in page.all("circle")[:3])
    assert low - middle == pytest.approx(middle - high, abs=0.2)
    assert low > high
    assert "not measured" in page.text


def test_the_ceilings_give_roofs_and_shares(report, render):
    report["ceilings"] = {"read_gb_per_s": 100, "tflops": {"fp32": 1}}
    report["results"][0]["time_us"] = 62.96
    page = render()
    assert page.all("g").count({"class": "line roof"}) == 2
    assert "50% of memory" in page.text


def test_text_stays_text_and_the_page_loads_nothing(report, render):
    report["shape"]["description"] = report["environment"][MARKUP] = report["ceilings"]["missing"] = MARKUP
    report["results"][0].update(kernel=MARKUP, tactic=MARKUP, origin=MARKUP, format=MARKUP)
    report["results"][1].update(stages=[{"name": MARKUP, "time_us": 1}])
    report["results"][2].update(status="failed", reason=MARKUP)
    page = render()
    assert not page.all("script")
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.elements)
    assert f"failed: {MARKUP}" in page.text
    assert {"class": "bar", "title": f"{MARKUP} 1.0"} in page.all("div")


@pytest.mark.parametrize("rows", [0, 1])
def test_a_run_that_was_cut_short(report, render, rows):
    report.update(results=report["results"][:rows], complete=False)
    page = render()
    assert "cut short" in page.text
    assert [float(circle["cx"]) > 0 for circle in page.all("circle")] == [True] * 2 * rows


def test_bad_input_replaces_nothing(tmp_path, report):
    (tmp_path / "run.json").write_text(json.dumps(report))
    (tmp_path / "other.json").write_text("{")
    for source in ("run.json", "other.json"):
        assert moekit("report", source, "--output", "./run.json", cwd=tmp_path).returncode == 2
    assert json.loads((tmp_path / "run.json").read_text()) == report
