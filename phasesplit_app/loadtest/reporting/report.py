"""Renders one or several load-test results as a self-contained HTML page."""

from collections.abc import Sequence

from phasesplit_app.files.pages import render_page
from phasesplit_app.loadtest.reporting import charts, comparison, summary
from phasesplit_app.loadtest.result import Result


def render_report(results: Sequence[Result]) -> str:
    template = "loadtest/reporting/report.html"
    return render_page(
        template, results=results, charts=charts, comparison=comparison, summary=summary
    )
