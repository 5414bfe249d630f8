"""Charts in the page's style. Each takes named series of figures, where None leaves a gap."""

import html
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from plotly import graph_objects

from ..wording import printable

Series = Mapping[str, Sequence[float | None]]

BLUE, ORANGE, GREEN, PURPLE, RED, GREY = (
    "#3b6fd4", "#e8912d", "#2f9e77", "#9561c9", "#d6455d", "#a3acba",
)  # fmt: skip
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, RED, "#2aa7c4", "#8a7b4f")
_LONGEST_NAME = 24


def _label(name: str) -> str:
    """Plotly reads some HTML in a name, such as links."""
    short = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
    return html.escape(printable(short), quote=False)


class Chart(NamedTuple):
    title: str
    note: str
    figure: dict[str, Any]  # as Plotly draws it


class Axis(NamedTuple):
    """What several charts share: their x values, and the stretches of them to shade."""

    values: Sequence[object]
    shaded: Sequence[tuple[object, object]] = ()
    ends: tuple[object, object] | None = None  # else each chart fits its own figures

    @classmethod
    def of_names(cls, names: Iterable[str]) -> "Axis":
        """Numbered, since two that are cut to the same text would share a bar."""
        return cls([f"{place}. {_label(name)}" for place, name in enumerate(names, 1)])

    def lines(self, title: str, note: str, series: Series, unit: str = "") -> Chart | None:
        traces = [
            graph_objects.Scatter(mode="lines+markers", line_width=1.6, marker_size=2.5, **trace)
            for trace in self._traces(series, PALETTE)
        ]
        return self._chart(title, note, traces, unit)

    def stacked_bars(
        self,
        title: str,
        note: str,
        series: Series,
        unit: str = "",
        colours: Sequence[str] = PALETTE,
    ) -> Chart | None:
        traces = [
            graph_objects.Bar(marker_line_width=0, **trace)
            for trace in self._traces(series, colours)
        ]
        return self._chart(title, note, traces, unit)

    def _traces(self, series: Series, colours: Sequence[str]) -> Iterator[dict[str, Any]]:
        for (name, values), colour in zip(series.items(), itertools.cycle(colours)):
            if any(values):
                yield {"name": _label(name), "x": self.values, "y": values, "marker_color": colour}

    def _chart(self, title: str, note: str, traces: list[Any], unit: str) -> Chart | None:
        """None if there is nothing to draw."""
        if not traces:
            return None
        figure = graph_objects.Figure(traces)
        figure.update_layout(
            template="none",
            height=230,
            margin={"l": 8, "r": 8, "t": 28, "b": 8},
            font={"family": "system-ui, sans-serif", "size": 12, "color": "#5b6472"},
            barmode="stack",
            bargap=0.12,
            hovermode="x unified",
            showlegend=True,
            legend={
                "orientation": "h",
                "x": 0,
                "y": 1,
                "yanchor": "bottom",
                "traceorder": "normal",
            },
            xaxis={"showgrid": False, "automargin": True, "range": self.ends},
            yaxis={
                "rangemode": "tozero",
                "ticksuffix": unit and f" {unit}",
                "hoverformat": ",.3~r",
                "gridcolor": "#edf0f4",
                "zerolinecolor": "#cfd5de",
                "automargin": True,
                "fixedrange": True,
            },
        )
        for start, end in self.shaded:
            figure.add_vrect(start, end, fillcolor=RED, opacity=0.1, line_width=0, layer="below")
        return Chart(title, note, figure.to_plotly_json())
