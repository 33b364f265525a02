"""The pages of saved reports, in a real Chromium. With SCREENSHOTS=FOLDER, their pictures are kept there."""

import dataclasses
import os
import shutil
from pathlib import Path

import pytest

from samebits.report.html import render_html
from samebits.runs.reports import read_report

SAMPLES = sorted((Path(__file__).parents[1] / "formats").glob("*/report*.json"))
PICTURED = [path for path in SAMPLES if "pictures" in path.name]
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
HOSTILE = "\"'></pre></td></title></style><img id=made src=//host.invalid/x><script>alert(1)</script>\u202e" + "W" * 150

CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const light = (colour) => channels(colour).slice(0, 3).map((c) => c / 255)
    .map((c) => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, place) => sum + c * [0.2126, 0.7152, 0.0722][place], 0.05);
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
  };
  const hasText = (element) => [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  const ratios = [...document.body.querySelectorAll("*")].filter(hasText)
    .map((element) => light(getComputedStyle(element).color) / light(behind(element)));
  return [Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio))), light(behind(document.body))];
}"""
OVERLAPS = """() => [...document.querySelectorAll(".ticks")].flatMap((axis) => {
  const labels = [...axis.children], boxes = labels.map((label) => label.getBoundingClientRect());
  return labels.filter((_, n) => n && boxes[n].left < boxes[n - 1].right).map((label) => label.textContent);
})"""
LOOKS_IN_GREY = """() => ["equal", "partly", "wholly", "unseen"].map((className) => {
  const style = getComputedStyle(document.body.appendChild(Object.assign(document.createElement("i"), {className})));
  const isLight = style.backgroundColor.match(/\\d+/g)[1] > 110;
  return style.backgroundImage === "none" ? isLight : style.backgroundImage.split("(")[0];
})"""
OPEN_ALL = "() => document.querySelectorAll('details').forEach((details) => details.open = true)"


@pytest.fixture(scope="module")
def tab():
    api = pytest.importorskip("playwright.sync_api")
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    with api.sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        page = browser.new_page()
        page.set_default_timeout(120_000)
        yield page


@pytest.fixture
def show(tab, tmp_path):
    """Whatever is shown may neither ask for another file nor make the browser complain."""
    troubles = []
    listeners = {"request": lambda request: troubles.append(request.url), "console": troubles.append}
    for event, listener in listeners.items():
        tab.on(event, listener)
    address = (tmp_path / "page.html").as_uri()

    def open_page(report, width=1000):
        (tmp_path / "page.html").write_text(render_html(report), encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto(address)
        return tab

    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert set(troubles) == {address}


def sample(kind):
    return read_report(next(path for path in PICTURED if path.stem.endswith(kind)))


def with_texts(value, text):
    if type(value) is str:
        return text
    if isinstance(value, tuple):
        return tuple(with_texts(item, text) for item in value)
    if dataclasses.is_dataclass(value):
        own_words = ("kind", "cells")
        return dataclasses.replace(
            value, **{k: with_texts(v, text) for k, v in vars(value).items() if k not in own_words}
        )
    return value


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_page_fits_a_phone_and_can_be_read_in_light_and_dark(show, path):
    page = show(read_report(path), width=360)
    page.evaluate(OPEN_ALL)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate(OVERLAPS) == []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        contrast, paper = page.evaluate(CONTRAST)
        assert contrast >= 4.5 and (paper < 0.1) == (scheme == "dark")
        for width in (360, 1000) if (folder := os.environ.get("SCREENSHOTS")) else ():
            page.set_viewport_size({"width": width, "height": 800})
            page.screenshot(path=f"{folder}/{path.stem}-{scheme}-{width}.png", full_page=True)


@pytest.mark.parametrize("path", PICTURED, ids=lambda path: path.stem)
def test_any_text_stays_text(show, path):
    page = show(with_texts(read_report(path), HOSTILE), width=360)
    page.evaluate(OPEN_ALL)
    assert page.locator("img, script").count() == 0
    assert HOSTILE.replace("\u202e", "?") in page.locator(".lead").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_first_screen_has_the_verdict_the_line_and_the_fix(show):
    report = sample("check")
    page, (finding,) = show(report), report.findings
    boxes = [page.locator(part).first.bounding_box() for part in ("h1", "mark", ".fix")]
    assert boxes[0]["y"] < boxes[1]["y"] < boxes[2]["y"] < boxes[2]["y"] + boxes[2]["height"] <= 800
    assert (
        dict(finding.locations[0].source)[finding.locations[0].line].strip() in page.locator("mark").first.inner_text()
    )
    assert finding.fix.summary in page.locator(".fix").inner_text()
    assert finding.fix.pins[0] in page.locator(".proof").inner_text()
    assert page.locator(".culprit").inner_text().count(finding.op) == 2


def test_the_first_differing_step_is_marked_where_the_cells_change(show):
    report = sample("check")
    page, found = show(report), report.pictures.divergence
    track = page.locator(".map .track").last
    changed, rule = track.locator(".wholly, .partly").first.bounding_box(), track.locator(".rule").bounding_box()
    assert abs(changed["x"] - rule["x"]) <= 2
    frame = page.locator(".frame").first
    box, rule = frame.bounding_box(), frame.locator(".rule").bounding_box()
    share = (found.step - found.losses[0][0]) / (found.losses[-1][0] - found.losses[0][0])
    assert 0 < share < 1 and abs(box["x"] + share * box["width"] - rule["x"]) <= 2


@pytest.mark.parametrize("kind", ["check", "watch", "diagnose", "kernel"])
def test_the_keyboard_reaches_everything(show, kind):
    page = show(sample(kind))
    page.evaluate(OPEN_ALL)
    assert page.evaluate("[...document.links].every((link) => document.querySelector(link.hash))")
    stops = page.locator("a, summary, [tabindex]")
    for number in range(stops.count()):
        page.keyboard.press("Tab")
        assert stops.nth(number).evaluate("(e) => e.matches(':focus') && getComputedStyle(e).outlineStyle === 'solid'")


def test_a_mark_on_the_timeline_leads_to_its_cited_line(show):
    page = show(sample("diagnose"))
    page.locator(".track .fault").first.focus()
    page.keyboard.press("Enter")
    assert "Xid" in page.locator(":target pre").inner_text()


def test_nothing_is_told_by_colour_alone(show):
    page = show(sample("check"))
    strokes = page.locator(".frame").first.locator(".first, .second")
    assert len(set(strokes.evaluate_all("(all) => all.map((e) => getComputedStyle(e).strokeDasharray)"))) == 2
    looks = page.evaluate(LOOKS_IN_GREY)
    assert len(set(looks)) == 4
    assert all(
        "step" in label for label in page.locator(".map .track").evaluate_all("(a) => a.map((e) => e.ariaLabel)")
    )
