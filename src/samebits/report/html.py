"""The report as one page, without scripts, that needs no network."""

from __future__ import annotations

from pathlib import Path

import jinja2
import markupsafe

from ..model.errors import FormatError
from ..model.findings import Report
from ..model.wording import count, printable
from . import facts
from .pictures import divergence, kernels, timelines
from .secrets import mask_report

MAX_PAGE_BYTES = 2_000_000
# How many items of each list are shown, and how many letters of each text. The first that fits is taken.
_BUDGETS = ((1000, 10_000), (200, 2000), (40, 2000), (8, 500), (2, 200))


def render_html(report: Report) -> str:
    report = mask_report(report)
    for most, letters in _BUDGETS:
        try:
            page = _render(report, most, letters)
        except OverflowError:
            raise FormatError("the report holds a number that is too large to draw") from None
        if len(page.encode()) <= MAX_PAGE_BYTES:
            break
    return page


def _render(report: Report, most: int, letters: int) -> str:
    def as_text(value: object) -> object:
        if not isinstance(value, str) or isinstance(value, markupsafe.Markup):
            return value
        return printable(value[:letters]) + "..." * (len(value) > letters)

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=as_text,
    )
    environment.globals.update(
        facts=facts, count=count, most=most, divergence=divergence, timelines=timelines, kernels=kernels
    )
    return environment.get_template("page.html").render(report=report)
