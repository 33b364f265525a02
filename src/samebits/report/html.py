"""The report as one page that needs no network."""

from __future__ import annotations

from pathlib import Path

import jinja2

from ..model.findings import Report
from . import facts


def render_html(report: Report) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(report=report, facts=facts)
