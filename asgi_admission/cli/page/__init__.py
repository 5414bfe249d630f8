"""A page that stands alone, for `report --html` and `plan --html`. It needs the [html] extra.

A command's template lies in its own package, extends `frame.html`, and uses `parts.html`.
"""

from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from .. import wording
from ..errors import CommandError


def write_page(path: Path, package: str, template: str, **values: object) -> None:
    loaders = [jinja2.PackageLoader(name, ".") for name in (package, __name__)]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template(template).render(chart_library=get_plotlyjs(), **values)
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
