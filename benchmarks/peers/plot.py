"""The plot of delivered tokens against load."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

_COLOURS = {
    "asgi-admission": "#0072b2",
    "bare": "#555555",
    "HAProxy": "#d55e00",
    "fastapi-balancer": "#009e73",
    "fastapi-concurrency-limiter": "#cc79a7",
}
# By what follows the name of the contender.
_STYLES = {
    "timeouts declared": {"linewidth": 2.4, "marker": "o", "markersize": 4, "zorder": 3},
    "undeclared, adaptive": {"linewidth": 2.4, "linestyle": (0, (3, 1.5)), "zorder": 3},
    "undeclared": {"linewidth": 2.4, "linestyle": ":", "zorder": 3},
    "tuned": {"linewidth": 1.2},
    "long timeout": {"linewidth": 1.2, "linestyle": ":"},
    "": {"linewidth": 1.2},
}


def draw(shares, path):
    """`shares` has a share of capacity for each label and load."""
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.add_subplot()
    for label, by_load in shares.items():
        contender, _, variant = label.partition(", ")
        style = {"color": _COLOURS[contender], **_STYLES[variant]}
        axes.plot(list(by_load), list(by_load.values()), label=label, **style)
    axes.set(xlabel="Load, in multiples of capacity", ylabel="Tokens in time, of capacity")
    axes.set(ylim=(0, 1.05), xticks=list(by_load))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, fontsize=9, handlelength=3)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "overload"}):
        figure.savefig(path, metadata={"Date": None})
