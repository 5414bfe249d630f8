"""Turns rounds into figures, and figures into tables."""

import math
import statistics


def median_interval(values):
    """The 95% confidence interval of the median, from ranks: it assumes no distribution."""
    ordered = sorted(values)
    rank = max(0, math.floor((len(ordered) + 1) / 2 - 0.98 * math.sqrt(len(ordered))) - 1)
    return ordered[rank], ordered[-1 - rank]


def middle_half(values):
    if len(values) < 2:
        return values[0], values[0]
    low, _, high = statistics.quantiles(values, method="inclusive")
    return low, high


def print_table(title, heading, rows):
    """In Markdown, aligned."""
    rows = [heading, *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in rows:
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)
