"""report.html, as data and in a browser."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from msgspec import convert, to_builtins

import dtx
from dtx.report.document import Compared, Divergence, Match, Report, Signature, Validation
from dtx.report.render.html import layer_graph, render_html
from tests.report_support import FIXTURE, transformer

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
ODD_NAME = "</script><img src=x><!-- $style & 'é'"
needs_browser = pytest.mark.skipif(BROWSER is None, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def report():
    return dtx.analyze(transformer(), spec=FIXTURE / "spec.yaml")


class Page(HTMLParser):
    """The page once its script has run: its tags, and the pieces of text within each element that has an id."""

    def __init__(self, folder, report, fragment=""):
        super().__init__()
        self.tags, self.texts, self._open = set(), {}, []
        (folder / "report.html").write_text(render_html(convert(report, Report)))
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync dump-dom"
        flags += " disable-component-update" + " no-sandbox" * (os.geteuid() == 0)
        command = [BROWSER, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder / 'profile'}"]
        address = f"{(folder / 'report.html').as_uri()}#{fragment}"
        done = subprocess.run([*command, address], capture_output=True, text=True, timeout=120, check=True)
        self.feed(done.stdout.replace("<wbr>", ""))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag not in ("meta", "input"):
            self._open.append(dict(attrs).get("id"))

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        for name in filter(None, self._open):
            self.texts.setdefault(name, []).append(data)


@needs_browser
def test_guesses_are_marked_and_listed(tmp_path):
    texts = Page(
        tmp_path, dtx.analyze(transformer(), mesh="model=2", spec={"variables": {"*/down/kernel": ["model", None]}})
    ).texts
    assert "tokens: [8, 32]" in texts["guesses"]
    assert all(any(text.startswith("~") for text in texts[part]) for part in ("summary", "memory", "by-layer", "graph"))


def test_expand_writes_a_page_that_refers_to_nothing(tmp_path):
    dtx.expand(transformer(), tmp_path / "out", mesh="data=2", validate=False)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "default-src 'none'" in page and not re.search(r"\b(src|href)=|url\(|@import", page)


def test_the_graph_of_layers_holds_all_traffic(report):
    plan = report["signatures"]["serving_default"]
    graph = layer_graph(convert(plan, Signature))
    names = [layer["name"] for layer in graph["layers"]]
    edges = {(names[source], names[target]) for source, target in graph["edges"]}
    assert {("tokens", "embedding"), ("embedding", "block_0"), ("block_0", "block_1")} <= edges
    assert sum(layer["bytes"] for layer in graph["layers"]) == plan["communication_bytes"]


@needs_browser
def test_every_section_is_drawn_and_the_search_narrows_the_table(tmp_path, report):
    texts = Page(tmp_path, report, "search=UP/kernel+model").texts
    assert {"1.1 MiB", "1.9 MiB", "5 collectives", "not run"} <= set(texts["summary"])
    assert "tokens=8,32" in texts["assumed"][0]
    assert texts["mesh"][-6:-1] == ["data 1", "4", "5", "6", "7"]
    assert texts["memory"].count("480.0 KiB") == 2
    assert texts["by-kind"] == ["AllReduce over model", "1.9 MiB"]
    assert texts["by-layer"][:2] == ["block_{0,1}/out", "768.0 KiB"]
    assert texts["graph"].count("AllReduce over model") == 5
    assert [text for text in texts["tensors"] if "/" in text] == ["block_0/up/kernel", "block_1/up/kernel"]


@needs_browser
def test_names_stay_text_and_a_failed_validation_shows(tmp_path, report):
    renamed = json.loads(json.dumps(report).replace("block_0", ODD_NAME))
    renamed["warnings"] = [{"code": "model", "message": ODD_NAME, "spec_line": None}]
    outputs = {"features": {"passed": False, "error": None, "tolerance": 1e-4}}
    compared = Compared(False, 1, convert(outputs, dict[str, Match]), {})
    renamed["validation"] = to_builtins(Validation(False, "", {"s": compared}, [], [], Divergence(ODD_NAME), None))
    page = Page(tmp_path, renamed)
    assert "img" not in page.tags and "failed" in page.texts["summary"]
    for section in ("warnings", "by-layer", "graph", "tensors", "validation"):
        assert any(ODD_NAME in text for text in page.texts[section]), section


@needs_browser
def test_stages_are_drawn_with_what_crosses(tmp_path):
    report = dtx.analyze(transformer(), stages=2, micro_batches=4)
    (plan,) = report["signatures"].values()
    texts = Page(tmp_path, report).texts
    assert {"Stage 0", "Stage 1"} <= {*texts["pipeline"]} and f"{plan['staging']['idle_share']:.0%}" in texts["idle"][0]
    assert all(each["tensor"] in "".join(texts["crossings"]) for each in plan["collectives"]) and plan["collectives"]
