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
    return environment.from_string(template).render(
        results=results, charts=charts, summary=summary, unlike=_unlike(results)
    )


def _unlike(results: Sequence[Result]) -> list[str]:
    """What makes a comparison unfair."""
    aspects: dict[str, set[object]] = {
        "workloads or seeds": {
            (each.requests, each.prompt_tokens, each.output_tokens, each.arrivals, each.seed)
            for each in (result.workload for result in results)
        },
        "objectives": {
            (each.ttft_s, each.token_gap_s, bool(each.idle))
            for each in (result.objective for result in results)
        },
    }
    return [name for name, values in aspects.items() if len(values) > 1]
