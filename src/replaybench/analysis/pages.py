"""Filling the HTML templates. Every value is escaped, so users' text stays text."""

from typing import Any

import jinja2

from replaybench.analysis.text import counted, percent


def filled_page(template: str, /, **content: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("replaybench.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"percent": percent, "counted": counted}
    return templates.get_template(template).render(content)
