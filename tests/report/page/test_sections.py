"""What each section of report.html shows."""

import json
import re

import pytest
import tensorflow as tf
from msgspec import to_builtins
from playwright.sync_api import expect

import dtx
from dtx.report.document import Compared, Divergence, Match, NotCompared, Validation
from dtx.report.render.view import MEANINGS
from dtx.spmd import collectives, fetches
from tests.report.page.support import layer, names, title, words
from tests.support import export, normal
from tests.support.reports import FIXTURE, lopsided, spec_file, transformer

ODD_NAME = "</script><img src=x><!-- $style & 'é' #a=b+c%"
EXACT = Match(True, 0.0, 1e-4)


def validated(report, outputs, left_out=(), divergence=None):
    compared = {"generate": Compared(divergence is None, 1, outputs, {})}
    skipped = [NotCompared("generate", name, "it is random") for name in left_out]
    result = Validation(divergence is None, "4 devices", compared, [], skipped, divergence, None)
    return report | {"validation": to_builtins(result)}


def test_expand_writes_a_page_that_refers_to_nothing(tmp_path):
    dtx.expand(transformer(), tmp_path / "out", mesh="data=2", validate=False)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "default-src 'none'" in page and not re.search(r"\b(src|href)=|url\(|@import", page)


def test_every_kind_of_transfer_is_explained():
    names = vars(collectives) | vars(fetches)
    steps = (each for each in names.values() if isinstance(each, type))
    kinds = {each.__name__ for each in steps if issubclass(each, collectives.Collective)}
    assert kinds - {"Collective", "Fetch", "_OverAxes", "AllScatter"} == MEANINGS.keys() - {"Halo"}


def test_every_section_is_drawn(visit):
    page = visit(dtx.analyze(transformer(), spec=FIXTURE / "spec.yaml"))
    assert all(
        each in page.inner_text("#summary")
        for each in ("1.1 MiB", "1.9 MiB", "5 collectives", "not run")
    )
    assert "tokens=8,32" in page.inner_text("#assumed")
    assert words(page.locator("#mesh > *"))[-2:] == ["data 1", "4 5 6 7"]
    assert page.inner_text("#memory").count("480.0 KiB") == 2
    assert words(page.locator("#by-kind summary")) == ["1.9 MiB AllReduce over model 5 transfers"]
    assert page.inner_text("#graph").count("AllReduce over model") == 5


def test_a_layer_leads_to_its_spec_lines(visit, report):
    page = visit(report)
    assert "Open a layer" in page.inner_text("main")
    title(row := layer(page, "net/dense_3")).click()
    assert words(row.locator(".transfer b")) == ["6.0 KiB AllReduce over model"]
    assert words(row.locator("dd")) == [
        "net/dense_3/matmul [8, 32]",
        "[null, null] pending Add(model) → [null, null]",
        "MatMul in net/dense_3",
        'spec.yaml:8 "*_[35]/kernel": - model - null '
        "pins the variable dense_3/kernel to [model, null] "
        'spec.yaml:7 "*_[24]/kernel": [null, model] '
        "pins the variable dense_2/kernel to [null, model]",
    ]
    row.get_by_role("link", name="spec.yaml:8").click()
    expect(page.locator("#tensors td.name")).to_have_text(["dense_3/kernel", "dense_5/kernel"])
    assert "spec.yaml:8" in page.inner_text("#tensors")
    assert page.locator("#transfers .transfer").count() == 2


def test_a_layer_holds_its_own_tensors_and_weights(visit, report):
    row = layer(visit(report, "layer=net/dense"), "net/dense")
    assert names(row) == ["dense/kernel", "net/dense/matmul/ReadVariableOp", "net/dense/matmul"]


def test_a_group_of_layers_ranks_as_one_of_them(visit, report):
    page = visit(report)
    assert words(page.locator("#by-layer summary")) == [
        "9.0 KiB net/dense_1",
        "6.0 KiB net/dense_{3,5} each of 2 layers, 12.0 KiB in all",
    ]
    page.locator("#by-layer summary").last.click()
    page.locator("#by-layer").get_by_role("link", name="net/dense_5").click()
    expect(layer(page, "net/dense_5").locator(".transfer")).to_be_in_viewport()


def test_spec_lines_are_ranked_and_open(visit, report):
    page = visit(report, "by-line=spec.yaml:6")
    assert "9.0 KiB spec.yaml:6 dense_1/kernel: [model, null] # by rows" in words(
        page.locator("#by-line summary")
    )
    assert words(page.locator("#by-line .transfer b")) == ["9.0 KiB AllReduce over model"]


def test_traffic_without_a_pin_is_ranked_too(visit, report):
    plan = report["signatures"]["serving_default"]
    unpinned = plan | {"collectives": [each | {"causes": []} for each in plan["collectives"]]}
    page = visit(report | {"signatures": {"serving_default": unpinned}})
    assert words(page.locator("#by-line summary")) == ["21.0 KiB no pin"]


def test_the_figures_of_memory_lead_to_what_is_largest(visit, report):
    page = visit(report)
    page.get_by_role("link", name="Weights per device").click()
    expect(page.locator("#largest tbody tr").first).to_contain_text(
        re.compile(r"dense/kernel.*line 5.*2\.0 KiB")
    )
    page.get_by_role("link", name="Peak per device").click()
    expect(page.locator("#largest .transfer").first).to_be_in_viewport()


def test_a_transfer_in_a_loop_has_its_iterations(visit, report, model):
    fragment = "signature=generate&search=while/+AllReduce"
    (card,) = words(visit(report, fragment).locator("#transfers .transfer"))
    assert card.startswith("72.0 KiB")
    assert "6.0 KiB an iteration × 12 iterations of while" in card  # noqa: RUF001
    guessed = dtx.analyze(
        model,
        mesh="model=4",
        spec={"variables": {"*/query/kernel": ["model", None]}, "tensors": {"*Tanh*": None}},
    )
    card = words(visit(guessed, fragment).locator("#transfers .transfer"))[0]
    assert re.search(
        r"^~6.0 KiB .* 6.0 KiB an iteration . ~1 iteration of while .* the spec pins the variable",
        card,
    )


def test_ops_that_run_replicated_are_listed_with_their_reasons(visit, report):
    page = visit(report, "signature=generate")
    page.get_by_role("link", name="9 ops run replicated").click()
    expect(page.locator("#fallbacks")).to_be_in_viewport()
    found = report["signatures"]["generate"]["fallbacks"]
    assert names(page.locator("#fallbacks")) == [each["node"] for each in found]
    assert words(page.locator("#fallbacks td.text")) == [each["reason"] for each in found]


def test_guesses_are_marked_and_listed(visit):
    page = visit(
        dtx.analyze(
            transformer(), mesh="model=2", spec={"variables": {"*/down/kernel": ["model", None]}}
        )
    )
    assert "tokens: [8, 32]" in page.inner_text("#guesses")
    assert all(
        "~" in page.inner_text(part) for part in ("#summary", "#memory", "#by-layer", "#graph")
    )


@pytest.mark.parametrize(
    ("left_out", "divergence", "word", "cells"),
    [
        ([], None, "passed", "0 1e-04 ok"),
        (["y"], None, "partly", "- 1e-04 partly"),
        (["y"], Divergence("nothing could be compared: y."), "not validated", "- 1e-04 partly"),
    ],
)
def test_the_verdict_is_the_terminals(visit, report, left_out, divergence, word, cells):
    page = visit(validated(report, {"y": EXACT}, left_out, divergence))
    assert words(page.locator("#summary b"))[-1] == word
    assert page.locator(".good").count() == (0 if left_out else 3)
    assert words(page.locator("#validation tbody tr")) == [f"generate y {cells}"] + [
        "generate y it is random"
    ] * len(left_out)


def test_names_stay_text_and_a_failed_validation_shows(visit, report):
    failed = validated(
        report, {"dense": Match(False, None, 1e-4)}, divergence=Divergence("dense", "generate")
    )
    failed["warnings"] = [{"code": "model", "message": "dense", "spec_line": 5}]
    page = visit(
        json.loads(json.dumps(failed).replace("dense", ODD_NAME).replace("spec.yaml", "<b>.yaml"))
    )
    page.locator("#by-layer summary").first.click()
    page.locator("#by-layer .transfer a").first.click()
    expect(page.locator("#graph [open] .transfer")).to_contain_text(
        f"<b>.yaml:6 {ODD_NAME}_1/kernel: [model, null]"
    )
    assert not page.locator("img").count() and words(page.locator("#summary b"))[-1] == "failed"
    for section in ("#warnings", "#by-layer", "#by-line", "#tensors", "#validation"):
        assert ODD_NAME in page.text_content(section), section


def test_stages_are_drawn_with_what_crosses(visit):
    report = dtx.analyze(transformer(), stages=2, micro_batches=4)
    page, (plan,) = visit(report), report["signatures"].values()
    assert words(page.locator(".stage b")) == ["Stage 0", "Stage 1"]
    assert f"{plan['staging']['idle_share']:.0%}" in page.inner_text("#idle")
    assert {*names(page.locator("#crossings"))} == {each["tensor"] for each in plan["collectives"]}
    page.locator("#crossings a").first.click()
    expect(page.locator("#transfers .transfer").first).to_contain_text(
        re.compile("at stage=1.*--stages +puts")
    )


def test_the_peak_is_that_of_the_fullest_device(visit, tmp_path):
    model, spec = lopsided(tmp_path)
    page = visit(dtx.analyze(model, spec=spec_file(tmp_path, spec)))
    assert "on device 1" in page.inner_text("#summary")
    assert page.inner_text("#fullest").startswith("The fullest is device 1, which needs 273.0 KiB")
    page.get_by_role("link", name="Peak per device").click()
    opened = page.locator("#largest [open]")
    assert names(opened) == ["large"] and "256.0 KiB of weights" in opened.inner_text()
    assert words(opened.locator(".transfer p:first-child")) == [
        "16.0 KiB second/matmul",
        "1.0 KiB first/Max",
        "4 B second/Sum/reduction_indices",
    ]
    totals = words(page.locator('#memory td[data-title="total"]'))
    assert totals == ["132.2 KiB", "273.0 KiB", "405.3 KiB"]


def test_an_old_report_says_whose_activations_it_lists(visit, tmp_path):
    model, spec = lopsided(tmp_path)
    report = dtx.analyze(model, spec=spec_file(tmp_path, spec))
    del report["signatures"]["serving_default"]["largest_at_peak_on"]
    shown = visit(report, "largest=activations").inner_text("#largest")
    assert "The weights on device 1" in shown and "at the peak of device 0" in shown


def test_the_navigation_has_the_sections_that_there_are(visit, report):
    always = ["Traffic", "Layers", "Devices", "Validation", "Search"]
    assert words(visit(report | {"warnings": []}).locator("nav a")) == always
    assert "Replicated ops" in words(visit(report, "signature=generate").locator("nav a"))
    page = visit(dtx.analyze(transformer(), stages=2))
    assert words(page.locator("nav a")) == ["Guesses", "Stages", *always]
    for section in ("Stages", "Guesses"):
        page.get_by_role("link", name=section, exact=True).click()
        expect(page.locator(f"#{section.lower()}")).to_be_focused()


@pytest.mark.parametrize(("samples", "mark"), [([], "~"), (["tokens=8,32"], "")])
def test_a_busy_share_is_marked_if_it_rests_on_a_guess(visit, samples, mark):
    page = visit(dtx.analyze(transformer(), stages=2, samples=samples))
    assert re.findall(r"(~?)\d+% (?:busy|of a call)", page.inner_text("#stages")) == [mark] * 3


def test_a_validation_that_really_failed_is_shown(visit, tmp_path):
    model = export(tmp_path / "model", tf.tanh, {"x": [4, 2]})
    dtx.expand(model, tmp_path / "out", mesh="d=2", validate=False)
    with pytest.raises(dtx.ValidationError):
        dtx.validate(tmp_path / "out", export(tmp_path / "other", tf.sin, {"x": [4, 2]}))
    report = json.loads((tmp_path / "out/report.json").read_text())
    page = visit(report)
    page.locator("#summary").get_by_role("link", name="failed").click()
    expect(page.locator("#validation p.bad")).to_contain_text("Failed: ")
    assert words(page.locator("#validation tbody .bad")) == ["differs"]


OVERFLOWING = """all => all
  .filter(e => e.scrollWidth > e.clientWidth + 1 && e.clientWidth)
  .map(e => e.outerHTML.slice(0, 80))"""


@pytest.mark.parametrize("width", [320, 390, 600])
def test_nothing_is_cut_off_in_a_narrow_window(visit, width):
    report = dtx.analyze(transformer(), mesh="data=8,model=8", spec=FIXTURE / "spec.yaml")
    page = visit(report, "layer=block_0/out&largest=weights&by-kind=AllReduce+over+model", width)
    assert page.locator("html, main :not(svg, path)").evaluate_all(OVERFLOWING) == []
    cells = page.locator("#mesh .devices span").evaluate_all(
        "all => all.map(e => [e.offsetLeft, e.offsetTop])"
    )
    assert [len(set(each)) for each in zip(*cells, strict=True)] == [8, 8]
    assert (
        min(page.locator("#finder td.name").evaluate_all("all => all.map(e => e.offsetWidth)"))
        > width * 0.8
    )


@pytest.mark.parametrize("width", [320, 1280])
def test_stages_fallbacks_and_a_failure_fit_the_window(visit, report, width):
    failed = validated(report, {"y": Match(False, 1.0, 1e-4)}, ["z"], Divergence("y", "generate"))
    staged = dtx.analyze(transformer(), stages=2, micro_batches=4)
    for each, fragment in ((failed, "signature=generate&layer=x"), (staged, "largest=activations")):
        page = visit(each, fragment, width)
        assert page.locator("html, body :not(svg, path)").evaluate_all(OVERFLOWING) == []


def test_tiles_are_drawn_with_their_margins(visit, report, tmp_path):
    def function(x, first, last):
        return tf.nn.conv1d(tf.tanh(tf.nn.conv1d(x, first, 1, "SAME")), last, 1, "SAME")

    kernels = {"first": normal(5, 1, 16), "last": normal(3, 16, 1)}
    model = export(tmp_path / "m", function, {"x": [1, 400, 1]}, kernels)
    section = visit(dtx.analyze(model, tiles={"x": [1, 4, 1]})).locator("#tiles")
    expect(section).to_contain_text("Dimension 1: 400 in 4 tiles, with margins of 3")
    expect(section).not_to_contain_text("in 1 tile")
    tile, margins = (section.locator(f"rect.{kind}").bounding_box() for kind in ("tile", "margins"))
    assert margins["width"] / tile["width"] == pytest.approx(1.06, abs=0.02)
    expect(visit(report).locator("#tiles")).to_be_hidden()
