"""One HTML file that needs nothing else, for one result or several."""

import base64
from collections.abc import Sequence
from importlib import resources

import jinja2

from phasesplit_app.loadtest import charts, summary
from phasesplit_app.loadtest.result import Result


def render_report(results: Sequence[Result]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return environment.from_string(template).render(results=results, charts=charts, summary=summary)
