"""Renders self-contained HTML reports from templates that extend page.html."""

import base64

import jinja2


def render_page(template: str, **values: object) -> str:
    loader = jinja2.PackageLoader("phasesplit_app", "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    return environment.get_template(template).render(**values)
