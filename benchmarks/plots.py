"""The README's two plots."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

_OURS = {"color": "#0072b2", "linewidth": 2.4, "zorder": 3}
_DEFAULTS = {"label": "asgi-admission, nothing tuned", "marker": "o", "markersize": 4, **_OURS}
_BARE, _RIVAL = {"label": "bare engine", "color": "#555555"}, {"color": "#d55e00"}
_OVERLOAD = {
    "Ours": _DEFAULTS,
    "Ours, declared": {"label": "the same, timeouts declared", "linestyle": ":", **_OURS},
    "Best fixed": {"label": "a fixed limit, tuned for each load", **_RIVAL},
    "Bare": _BARE,
}
_AGENTS = {
    "ours": _DEFAULTS,
    "warm first": {"label": "the engine starts warm ones first", **_RIVAL},
    "bare": _BARE,
}


def draw_overload(rows, path):
    """`rows` has, for each load, a share of capacity for each line."""
    axes = _axes("A chat trace on a modelled A100; clients give up after 45 s", xscale="log")
    for name, style in _OVERLOAD.items():
        axes.plot(list(rows), [row[name] for row in rows.values()], **style)
    axes.set(xlabel="Load, in multiples of capacity", ylabel="Tokens in time, of capacity")
    axes.set(ylim=(0, 1.05), xticks=list(rows))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _save(axes.figure, path)


def draw_agents(lines, path):
    """Each line has turns an hour by the number of agents."""
    axes = _axes("Claude Code conversations on a modelled H100 that caches 1,000,000 tokens")
    for name, style in _AGENTS.items():
        axes.plot(list(lines[name]), list(lines[name].values()), **style)
    axes.set(xlabel="Agents", ylabel="Turns an hour", xticks=list(lines["bare"]), ylim=0)
    _save(axes.figure, path)


def _axes(title, **options):
    axes = Figure(figsize=(8, 3.4), layout="constrained").add_subplot(**options)
    axes.set_title(title, size=10, loc="left")
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _save(figure, path):
    figure.legend(loc="outside right center", frameon=False, fontsize=9, handlelength=3)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": path.stem}):
        figure.savefig(path, metadata={"Date": None})
