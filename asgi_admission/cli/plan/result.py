"""A plan, as `--json` prints it."""

from datetime import datetime
from typing import Any

from msgspec import Struct, field

from ...telemetry.reader import InputAccount


class Percentiles(Struct):
    p50: float
    p90: float


class Figures(Struct):
    """The times are of those that were served, from their arrival."""

    request_class: str | None = field(name="class")  # None for all together
    requests: int
    served: int
    lost: int
    refused: int  # of those lost. The other clients left
    with_target: int
    within_target: int
    cached_share: float
    first_token_ms: Percentiles | None
    token_ms: Percentiles | None
    total_ms: Percentiles | None


class Run(Struct):
    name: str
    settings: dict[str, Any] | None  # those that are not the defaults. None: bare
    tokens_per_second: float  # prompt and output, of the replies that were served
    all: Figures
    classes: list[Figures]


class Part(Struct):
    """Of the log."""

    start: datetime
    seconds: float
    requests: int


class Reproduction(Struct):
    part: Part
    error: float  # the median, as a share of a request's time
    costs_ms: dict[str, float]
    seats: int
    logged: Run
    modelled: Run


class CurvePoint(Struct):
    """What the engine does while so many run."""

    max_concurrent: int
    tokens_per_second: float
    token_ms: float


class Recommendation(Struct):
    run: str
    based_on: str
    settings: dict[str, Any]
    limits_tried: list[int]


class Doubt(Struct):
    code: str
    text: str


class Plan(Struct, kw_only=True):
    """What the log cannot tell is None. So is the end of a range that has none."""

    requests: int
    load: float
    fit: Reproduction | None = None
    capacity_tokens_per_second: float | None = None
    capacity_range: tuple[float, float | None] | None = None
    peak_tokens_per_second: float | None = None
    peak_share: float | None = None
    limits: list[CurvePoint] = []
    replayed: Part | None = None
    runs: list[Run] = []
    chosen: Recommendation | None = None
    replicas: int | None = None
    replicas_range: tuple[int, int | None] | None = None
    doubts: list[Doubt] = []
    input: InputAccount
