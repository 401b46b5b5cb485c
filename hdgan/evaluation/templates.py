"""Rendering of self-contained HTML reports. Templates extend `base.html.jinja`; all values are escaped."""

from pathlib import Path

import jinja2


def render_template(path: Path, **values: object) -> str:
    loader = jinja2.FileSystemLoader([path.parent, Path(__file__).parent])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(path.name).render(values)
