"""Links, the history and the keyboard in report.html."""

from urllib.parse import urldefrag

import pytest
from playwright.sync_api import expect

from tests.report.page.support import layer, names, title

VIEW = """() => [
  byId("signature").value, byId("search").value, byId("every-layer").checked,
  [...document.querySelectorAll("[open]")].map((row) => row.dataset.value),
]"""


def go_back(page):
    """Goes back, and waits for the page to react. Playwright's own `go_back` does not wait."""
    page.evaluate("new Promise(done => { onpopstate = () => setTimeout(done); history.back() })")


@pytest.mark.slow
def test_a_link_opens_the_same_view_and_back_undoes_each_step(visit, report):
    page = visit(report)
    steps = [
        lambda: page.select_option("#signature", "generate"),
        lambda: page.check("#every-layer"),
        lambda: title(layer(page, "net/squash_7")).click(),
        lambda: page.click("#by-kind summary"),
        lambda: page.locator("#search").press_sequentially("*/query/kernel"),
    ]
    views = []
    for step in steps:
        views.append(page.evaluate(VIEW))
        step()
    copy = visit(report, page.evaluate("location.hash.slice(1)"))
    expected = ["generate", "*/query/kernel", True, ["AllReduce over model", "net/squash_7"]]
    assert copy.evaluate(VIEW) == page.evaluate(VIEW) == expected
    expect(copy.locator("#tensors td.name")).to_be_in_viewport()
    for view in reversed(views):
        go_back(page)
        assert page.evaluate(VIEW) == view


def test_back_returns_to_where_a_link_was_followed(visit, report):
    page = visit(report)
    title(row := layer(page, "net/dense_1")).click()
    row.get_by_role("link", name="spec.yaml:6").focus()
    position = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    expect(row).not_to_be_in_viewport()
    go_back(page)
    expect(row.locator(".transfer")).to_be_in_viewport()
    assert page.evaluate("scrollY") == position


def test_a_link_keeps_the_view_and_back_returns_the_focus(visit, report):
    page = visit(report, "signature=generate&every-layer=yes&by-kind=AllReduce+over+model&search=n")
    page.click("#tensors button")
    (link := page.locator("#tensors").get_by_role("link", name="net/squash_20/Tanh")).press("Enter")
    expect(title(layer(page, "net/squash_20"))).to_be_focused()
    assert page.evaluate(VIEW) == ["generate", "n", True, ["AllReduce over model", "net/squash_20"]]
    go_back(page)
    expect(link).to_be_focused()
    expect(link).to_be_in_viewport()


def test_a_warning_leads_to_the_signature_that_it_is_about(visit, report):
    page = visit(
        report | {"warnings": [{"code": "fallback", "message": "Cross runs replicated."}]},
        "layer=x",
    )
    page.get_by_role("link", name="9 ops of generate").click()
    expect(page.locator("#fallbacks")).to_be_in_viewport()


def test_a_link_works_twice(visit, report):
    page = visit(report)
    for _ in range(2):
        page.get_by_role("link", name="Search", exact=True).click()
        expect(page.locator("#search")).to_be_in_viewport()


def test_an_address_typed_into_an_open_tab_is_followed(visit, report):
    page = visit(report)
    page.goto(f"{urldefrag(page.url).url}#signature=generate&layer=net/squash_29")
    expect(layer(page, "net/squash_29").locator("table")).to_be_in_viewport()
    assert page.input_value("#signature") == "generate"


def test_a_link_of_the_first_release_still_works(visit, report):
    page = visit(report, "search=QUERY/kernel+model&signature=generate")
    assert names(page.locator("#tensors")) == ["attention/query/kernel"]
    expect(page.locator("#search")).to_be_in_viewport()


def test_what_a_link_names_in_vain_is_said(visit, report):
    page = visit(report, "signature=train&layer=gone&search=dense")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    assert all(
        part in page.inner_text("#notice")
        for part in ("signature “train”", "layer “gone”", "serving_default")
    )
    page.fill("#search", "dense_1")
    assert not page.inner_text("#notice")
    assert not visit(report, "signature=generate&layer=x&search=dense").inner_text("#notice")


def test_every_layer_opens_by_keyboard_and_keeps_the_focus(visit, report):
    page = visit(report)
    page.get_by_role("link", name="Layers", exact=True).press("Enter")
    opened = []
    focused = (
        "document.activeElement.id || document.querySelector(':has(> summary:focus)')?.dataset"
    )
    while (row := page.evaluate(focused)) != "mesh":
        if isinstance(row, dict):
            page.keyboard.press("Enter" if len(opened) % 2 else "Space")
            assert page.evaluate(focused) == row
            opened.append(row["value"])
        page.keyboard.press("Tab")
    assert {"x", "net/dense", "net/dense_5", *(f"net/squash_{at}" for at in range(30))} <= {*opened}
    assert (
        page.locator("#graph details[open]").count()
        == page.locator("#graph details").count()
        == len(opened)
    )


def test_more_rows_take_the_focus_from_their_button(visit, report):
    page = visit(report, "signature=generate&search=n")
    shown = len(names(page.locator("#tensors")))
    page.locator("#tensors button").press("Enter")
    expect(page.locator("#tensors tbody tr").nth(shown)).to_be_focused()


def test_the_address_keeps_how_long_a_list_is(visit, report):
    page = visit(report, "signature=generate&search=n")
    short = names(page.locator("#tensors"))
    page.click("#tensors button")
    long = names(page.locator("#tensors"))
    copy = visit(report, page.evaluate("location.hash.slice(1)"))
    assert names(copy.locator("#tensors")) == long != short and not copy.inner_text("#notice")
    go_back(page)
    assert names(page.locator("#tensors")) == short
    expect(page.locator("#tensors button")).to_be_focused()


def test_a_link_shows_a_row_that_is_behind_show_more(visit, report):
    plan = report["signatures"]["serving_default"]
    transfers = [
        plan["collectives"][0] | {"layer": f"extra_{at}", "bytes": 1000 - at} for at in range(150)
    ]
    long = report | {"signatures": {"serving_default": plan | {"collectives": transfers}}}
    for key in ("by-layer", "layer"):
        page = visit(long, f"{key}=extra_140")
        row = page.locator(f'[data-key="{key}"][data-value="extra_140"]')
        expect(row.locator(".transfer")).to_be_in_viewport()
        expect(title(row)).to_be_focused()


def test_back_returns_the_focus_to_what_was_drawn_again(visit, report):
    page = visit(report, "signature=generate&search=n")
    page.click("#tensors button")
    link = page.locator("#tensors").get_by_role("link", name="line 17").last
    link.press("Enter")
    assert page.input_value("#search") == "line 17"
    go_back(page)
    expect(link).to_be_focused()
    expect(link).to_be_in_viewport()

    title(layer(page, "net/dense_1")).press("Enter")
    go_back(page)
    expect(title(layer(page, "net/dense_1"))).to_be_focused()


def test_a_notice_shows_no_key_of_the_address(visit, report):
    fragment = "by-layer=a&layers-from=b&by-kind=c&at=whole&largest=what&zz=1&more=9:none:0"
    assert visit(report, fragment).inner_text("#notice") == (
        "The link asks for the traffic of the layer “a” and the layer “b” and the traffic of the "
        "kind “c” and the section “Replicated ops” and a part of the page, which is not here. "
        "This is the signature serving_default."
    )
