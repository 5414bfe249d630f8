"""The plot of delivered tokens against load."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

_OURS = {"color": "#0072b2", "linewidth": 2.4, "zorder": 3}
_LINES = {
    "Ours": {"label": "asgi-admission, nothing tuned", "marker": "o", "markersize": 4, **_OURS},
    "Ours, declared": {"label": "the same, timeouts declared", "linestyle": ":", **_OURS},
    "Best fixed": {"label": "a fixed limit, tuned for each load", "color": "#d55e00"},
    "Bare": {"label": "bare engine", "color": "#555555"},
}


def draw(rows, path):
    """`rows` has, for each load, a share of capacity for each line."""
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.add_subplot(xscale="log")
    for name, style in _LINES.items():
        axes.plot(list(rows), [row[name] for row in rows.values()], **style)
    axes.set(xlabel="Load, in multiples of capacity", ylabel="Tokens in time, of capacity")
    axes.set(ylim=(0, 1.05), xticks=list(rows))
    axes.set_title("A chat trace on a modelled A100; clients give up after 45 s", size=10)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, fontsize=9, handlelength=3)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "overload"}):
        figure.savefig(path, metadata={"Date": None})
