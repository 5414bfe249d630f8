"""What `report` and `plan` have to say, in blocks. `drawing` and `page` show them."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

Series = Mapping[str, Sequence[float | None]]  # by name. None leaves a gap


class Table(NamedTuple):
    """Each row is a name, and then a figure under each heading."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    bars: Sequence[float] = ()  # beside the rows, on a terminal


class Facts(NamedTuple):
    """Each has a label. One that is indented belongs to the fact above."""

    rows: Sequence[tuple[str, str]]


class Points(NamedTuple):
    """Sentences, in which `backticks` mark code."""

    title: str
    rows: Sequence[str]


class Strips(NamedTuple):
    """A terminal's chart. Each row is a name, its peak in words, and its values."""

    title: str
    note: str
    rows: Sequence[tuple[str, str, Sequence[float]]]
    ends: tuple[str, str]


class Chart(NamedTuple):
    """A page's chart. Bars are stacked."""

    kind: Literal["bars", "lines"]
    x: Sequence[object]
    title: str
    note: str
    rows: Series
    unit: str = ""
    shaded: Sequence[tuple[object, object]] = ()
    ends: tuple[object, object] | None = None  # else it fits its own figures


Block = Table | Facts | Points | Strips | Chart


class Document(NamedTuple):
    title: str
    note: str
    caveats: Sequence[str]
    blocks: Sequence[Block]  # one with no rows is left out
    key_figures: Mapping[str, str] = {}  # by their meaning, on a page. An unknown one is left out
