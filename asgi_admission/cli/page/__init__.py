"""A document as one page that stands alone. It needs the [html] extra."""

import html
import itertools
import json
from pathlib import Path
from typing import Any

import jinja2
from plotly import graph_objects
from plotly.offline import get_plotlyjs

from ..document import Chart, Document
from ..errors import CommandError
from ..wording import UNKNOWN, printable

_BLUE, _ORANGE, _GREEN, _PURPLE, _RED = "#3b6fd4", "#e8912d", "#2f9e77", "#9561c9", "#d6455d"
_PALETTE = (_BLUE, _ORANGE, _GREEN, _PURPLE, _RED, "#2aa7c4", "#8a7b4f")
_COLOURS = {  # of series that mean the same on every page
    **dict.fromkeys(("disconnected", "client left"), _ORANGE),
    **dict.fromkeys(("rejected", "refused"), _PURPLE),
    **dict.fromkeys(("failed", "recomputed history"), _RED),
    **dict.fromkeys(("(others)", "new", "up to p90"), "#a3acba"),
    "cached": _GREEN,
}
_LONGEST_NAME = 24


def write_page(path: Path, document: Document) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        document=document, unknown=UNKNOWN, figure_of=_figure, chart_library=get_plotlyjs()
    )
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None


def _label(name: str) -> str:
    """Plotly reads some HTML in a name, such as links."""
    short = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
    return html.escape(printable(short), quote=False)


def _figure(chart: Chart) -> Any:
    """As Plotly draws it. It has no `data` if there is nothing to draw."""
    figure = graph_objects.Figure()
    x = [_label(each) if isinstance(each, str) else each for each in chart.x]
    for (name, values), colour in zip(chart.rows.items(), itertools.cycle(_PALETTE)):
        if not any(values):
            continue
        trace = {"name": _label(name), "x": x, "y": values}
        if chart.kind == "bars":
            figure.add_bar(marker_color=_COLOURS.get(name, colour), marker_line_width=0, **trace)
        else:
            figure.add_scatter(
                mode="lines+markers", marker_color=colour, line_width=1.6, marker_size=2.5, **trace
            )
    figure.update_layout(
        template="none",
        height=230,
        margin={"l": 8, "r": 8, "t": 28, "b": 8},
        font={"family": "system-ui, sans-serif", "size": 12, "color": "#5b6472"},
        barmode="stack",
        bargap=0.12,
        hovermode="x unified",
        showlegend=True,
        legend={"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        xaxis={"showgrid": False, "automargin": True, "range": chart.ends},
        yaxis={
            "rangemode": "tozero",
            "ticksuffix": chart.unit and f" {chart.unit}",
            "hoverformat": ",.3~r",
            "gridcolor": "#edf0f4",
            "zerolinecolor": "#cfd5de",
            "automargin": True,
            "fixedrange": True,
        },
    )
    for start, end in chart.shaded:
        figure.add_vrect(start, end, fillcolor=_RED, opacity=0.1, line_width=0, layer="below")
    return json.loads(figure.to_json())
