"""The report and the story, for a terminal."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ..drawing import OUTCOME_STYLES, bars, foreign, open_console
from ..wording import counted, duration, number, printable, share, short_number
from .counters import KEPT_NAMES, Load
from .reader import InputAccount
from .story import Story
from .summary import Report, Tokens

_LISTED_LABELS = 8
_LABEL_LENGTH = 60
_MAX_WIDTH = 136


def show(result: Report | Story) -> None:
    console = open_console()
    console.width = min(console.width, _MAX_WIDTH)
    sections = _story(result) if isinstance(result, Story) else _report(console, result)
    for index, section in enumerate(sections):
        if index:
            console.print()
        console.print(section)


def _report(console: Console, report: Report) -> Iterator[RenderableType]:
    selected = report.selection.in_words()
    left_out = f"Only those {selected}; {report.selection.requests_left_out:,} left out."
    note = [Text(printable(left_out), "yellow")] if selected else []
    yield Group(_headline(report), *note, _input(report.input))
    if report.requests:
        yield _outcomes(report)
    if report.total_ms.count:
        yield _times(report)
    if report.load.periods:
        yield _load_chart(console, report.load)
    if report.slow_spells:
        yield _slow_spells(report, console.width)
    if report.time_per_token:
        yield _time_per_token(console, report)
    if facts := list(_facts(report)):
        yield _labelled(facts, label_style="bold")
    if any(figures.name != "default" or figures.with_target for figures in report.classes):
        yield _classes(report, console.width)
    if any(tenant.tenant for tenant in report.tenants):
        yield _tenants(report, console.width)
    if report.slowest:
        yield _slowest(report, console.width)
    if report.advice:
        advice = [("  -", advice.text) for advice in report.advice]
        yield Group(Text("Advice", "bold"), _labelled(advice, gap=1))


def _story(story: Story) -> Iterator[RenderableType]:
    headline = Text(f"Request {printable(story.request_id)}", "bold")
    if day := next((step.time for step in story.steps if step.time), None):
        headline.append(f", {day:%Y-%m-%d} UTC", "not bold")
    yield Group(headline, _input(story.input))
    if story.requests > 1:
        yield Text(f"{story.requests:,} requests have this id. Their steps may mingle.", "yellow")
    rows = [
        (f"{step.time:%H:%M:%S.%f}"[:-3] if step.time else "", step.text) for step in story.steps
    ]
    yield _labelled(rows, label_style="dim")
    if story.entries_omitted:
        yield Text(f"Not shown: {counted(story.entries_omitted, 'more line')} with this id.")


def _headline(report: Report) -> Text:
    text = Text.assemble((counted(report.requests, "request"), "bold"))
    if (first := report.first_arrival) and (last := report.last_end):
        end = f"{last:%H:%M:%S}" if last.date() == first.date() else f"{last:%Y-%m-%d %H:%M:%S}"
        span = duration((last - first).total_seconds() * 1000)
        text.append(f" in {span}, {first:%Y-%m-%d %H:%M:%S} to {end} UTC")
    return text


def _input(account: InputAccount) -> Text:
    read = f"Read {counted(account.lines, 'line')}, skipped {account.skipped_lines:,}"
    why = " (other output, or damaged)." if account.skipped_lines else "."
    text = Text.assemble((read + why, "dim"))
    if count := account.lines_with_bad_fields:
        text.append(f"\nIgnored unusable fields in {counted(count, 'line')}.", "yellow")
    for name in account.damaged_files:
        text.append(f"\n{printable(name)} is cut short or damaged; read up to there.", "yellow")
    return text


def _table(title: str, *figures: str) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2), pad_edge=False, header_style="dim")
    table.add_column(Text(title, "not dim bold"), no_wrap=True)
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _labelled(rows: list[tuple[str, str]], label_style: str = "", gap: int = 2) -> Table:
    table = Table.grid(padding=(0, gap, 0, 0))
    table.add_column(style=label_style, no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(label, printable(text))
    return table


def _listed(counts: Mapping[str, int]) -> str:
    items = [f"{label[:_LABEL_LENGTH]} {count:,}" for label, count in counts.items()]
    if (hidden := len(items) - _LISTED_LABELS) > 0:
        items[_LISTED_LABELS:] = [f"and {hidden} more"]
    return printable(", ".join(items))


def _outcomes(report: Report) -> Table:
    table = _table("Outcomes", "requests", "share")
    table.add_column(overflow="fold")
    for outcome, count in report.outcomes.items():
        label = Text(f"  {outcome}", OUTCOME_STYLES[outcome] if count else "dim")
        reasons = _listed(report.reasons[outcome])
        table.add_row(label, number(count), share(count, report.requests), reasons)
    return table


def _times(report: Report) -> Group:
    table = _table(f"Time of the {report.total_ms.count:,} that ran", "p50", "p90", "p99", "max")
    table.add_column("share", justify="right")
    whole = (report.queue_ms.sum or 0) + (report.generation_ms.sum or 0)
    for label, spread, is_part in (
        ("waiting", report.queue_ms, True),
        ("running", report.generation_ms, True),
        ("  to first token", report.ttft_ms, False),
        ("  generating after it", report.after_first_token_ms, False),
        ("total", report.total_ms, False),
    ):
        if spread.count:
            figures = map(duration, (spread.p50, spread.p90, spread.p99, spread.max))
            table.add_row(f"  {label}", *figures, share(spread.sum, whole) if is_part else "")
    before = "Time to the first token" if report.ttft_ms.count else "Running"
    return Group(table, _note(f"{before} includes any wait in the engine's own queue."))


def _note(text: str) -> Padding:
    return Padding(Text(printable(text), "dim"), (0, 0, 0, 2), expand=False)


def _slow_spells(report: Report, width: int) -> Table:
    table = _table("Slow spells", "for", "longest delay")
    table.add_column("who ran the most", no_wrap=True)
    days = {time.date() for time in (report.first_arrival, report.last_end) if time}
    for spell in report.slow_spells:
        start = f"{spell.start:%H:%M:%S}" if len(days) == 1 else f"{spell.start:%b %d %H:%M:%S}"
        length = duration((spell.end - spell.start).total_seconds() * 1000)
        who = foreign(spell.tenant, width=max(8, width - 54))
        if spell.tenant:
            who.append(f" {share(spell.share, 1)}")
        table.add_row(f"  {start}", length, duration(spell.max_delay_ms), who)
    return table


def _time_per_token(console: Console, report: Report) -> Group:
    table = _table("Time per token", "requests", "p50", "p90", "p99")
    table.add_column(no_wrap=True, style="cyan", overflow="crop")
    longest = max(band.tpot_ms.p50 or 0 for band in report.time_per_token) or 1
    block, room = "#" if console.options.ascii_only else "■", max(0, min(30, console.width - 60))
    for band in report.time_per_token:
        least, most, spread = band.min_in_flight, band.max_in_flight, band.tpot_ms
        in_flight = f"{least:,}" if least == most else f"{least:,}-{most:,}"
        times = map(duration, (spread.p50, spread.p90, spread.p99))
        bar = block * round((spread.p50 or 0) / longest * room)
        table.add_row(f"  {in_flight} in flight", number(spread.count), *times, bar)
    return Group(
        table, _note("A TPOT_TARGET below a row's p50 cannot be kept with that many in flight.")
    )


def _classes(report: Report, width: int) -> Table:
    rows = [
        (
            figures.name,
            *map(number, (figures.requests, figures.rejected)),
            *map(duration, (figures.queue_ms.p50, figures.queue_ms.p99)),
            share(figures.within_target, figures.with_target),
            number(figures.preemptions),
        )
        for figures in report.classes
    ]
    headings = ("Classes", "requests", "refused", "wait p50", "wait p99", "on target", "preempted")
    return _named_rows(headings, rows, width)


def _facts(report: Report) -> Iterator[tuple[str, str]]:
    if tokens := _tokens(report.tokens):
        yield "Tokens", tokens
    if report.outcomes["disconnected"]:
        yield from _waste(report)
    for label, counts in (
        ("Finish reasons", report.finish_reasons),
        ("Waited for", report.waited_for),
        ("Errors", report.error_types),
        ("Other events", report.events),
        ("Evictions", report.evictions),
        ("Warnings", report.warnings),
    ):
        if counts:
            yield label, _listed(counts)
    if report.policy and report.max_concurrent:
        yield "Last start", f"{counted(report.max_concurrent, 'permit')}, policy {report.policy}"


def _tokens(tokens: Tokens) -> str:
    counts = {
        name: getattr(tokens, name) for name in ("prompt", "cached", "completion", "reasoning")
    }
    known = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count is not None)
    doubts = {"estimated": tokens.estimated_requests, "unknown": tokens.unknown_requests}
    notes = [f"{doubt} for {counted(count, 'request')}" for doubt, count in doubts.items() if count]
    return "; ".join(filter(None, (known, *notes)))


def _waste(report: Report) -> Iterator[tuple[str, str]]:
    abandoned = report.abandoned
    yield (
        "Abandoned",
        f"{abandoned.before_running:,} before running, {abandoned.while_running:,} while running",
    )
    if abandoned.generation_ms is not None:
        part = share(abandoned.generation_ms, report.generation_ms.sum)
        text = f"{duration(abandoned.generation_ms)} of running ({part} of all)"
        if abandoned.overrun_ms is not None:
            text += f", {duration(abandoned.overrun_ms)} after clients left"
        yield "  wasted time", text
    if tokens := _tokens(abandoned.tokens):
        yield "  wasted tokens", tokens


def _tenants(report: Report, width: int) -> Group:
    active = [tenant for tenant in report.tenants if tenant.requests]
    title = "Tenants"
    if (report.tenant_count or 0) > len(active):
        title = f"Tenants ({report.tenant_count:,})"
    rows = [
        (
            tenant.tenant,
            *map(number, (tenant.requests, tenant.rejected, tenant.disconnected)),
            short_number(tenant.prompt_tokens),
            number(tenant.completion_tokens),
            share(tenant.generation_ms, report.generation_ms.sum),
            duration(tenant.max_queue_ms),
        )
        for tenant in active
    ]
    headings = (title, "requests", "refused", "left", "prompt", "output", "running", "max wait")
    parts: list[RenderableType] = [_named_rows(headings, rows, width)]
    if idle := [tenant.tenant or "" for tenant in report.tenants if not tenant.requests]:
        parts.append(_note(f"No request from {', '.join(idle)}."))
    if report.tenant_count is None:
        parts.append(_note(f"Of over {2 * KEPT_NAMES:,}. With so many, these are lower bounds."))
    return Group(*parts)


def _slowest(report: Report, width: int) -> Table:
    rows = [
        (
            request.request_id,
            request.outcome,
            duration(request.queue_ms),
            duration(request.generation_ms),
            number(request.completion_tokens),
        )
        for request in report.slowest
    ]
    return _named_rows(("Slowest", "outcome", "waiting", "running", "tokens"), rows, width)


def _named_rows(headings: Sequence[str], rows: Sequence[Sequence[str | None]], width: int) -> Table:
    """Each row is a name and its figures. Where they do not fit, it is the name that is cut."""
    _, *figures = zip(headings, *rows, strict=True)
    taken = sum(2 + max(len(cell or "") for cell in column) for column in figures)
    table = _table(*headings)
    for name, *cells in rows:
        table.add_row(Text("  ") + foreign(name, width=max(8, width - taken - 2)), *cells)
    return table


_LABELS_WIDTH = 26
_WIDEST_BAR = 4


def _load_chart(console: Console, load: Load) -> Table:
    periods = load.periods
    bar_width = max(1, min(_WIDEST_BAR, (console.width - _LABELS_WIDTH) // len(periods)))
    chart = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
    chart.add_column(Text("Load", "not dim bold"), no_wrap=True, min_width=14)
    chart.add_column("peak", justify="right", no_wrap=True)
    chart.add_column(f"by arrival, {_length(load.period_seconds)} to a bar", overflow="crop")

    def add(
        label: str,
        known: Sequence[float | None],
        style: str,
        worded: Callable[[float], str] = number,
        height: int = 1,
    ) -> None:
        values = [value or 0 for value in known for _ in range(bar_width)]
        if any(values):
            rows = Text("\n".join(bars(console, values, height)), style, no_wrap=True)
            chart.add_row(f"  {label}", worded(max(values)), rows)

    add("requests", [p.requests for p in periods], "cyan", height=3)
    add("in flight", [p.peak_in_flight for p in periods], "green")
    add("queued", [p.peak_queue_depth for p in periods], "blue")
    add("longest wait", [p.max_queue_ms for p in periods], "cyan", duration)
    for outcome in ("rejected", "disconnected", "failed"):
        add(outcome, [getattr(p, outcome) for p in periods], OUTCOME_STYLES[outcome])
    chart.add_row("", "", Text(_axis(load, len(periods) * bar_width), "dim", no_wrap=True))
    return chart


def _length(seconds: int) -> str:
    units = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
    return next(f"{seconds // length} {unit}" for unit, length in units if seconds % length == 0)


def _axis(load: Load, width: int) -> str:
    first, last = load.periods[0].start, load.periods[-1].start
    clock = "%H:%M:%S" if load.period_seconds < 60 else "%H:%M"
    if load.period_seconds >= 86400:
        clock = "%Y-%m-%d"
    elif first.date() != last.date():
        clock = f"%b %d {clock}"
    left, right = first.strftime(clock), last.strftime(clock)
    return left + right.rjust(width - len(left)) if width > len(left + right) else left
