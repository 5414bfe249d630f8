"""The report in words and tables, which the terminal and the page both show."""

from collections.abc import Iterable, Iterator, Mapping

from ..document import Block, Chart, Document, Facts, Points, Strips, Table
from ..reading import doubts_about, lines_read
from ..wording import (
    TOKEN_KINDS,
    UNKNOWN,
    counted,
    duration,
    known_counts,
    number,
    round_duration,
    share,
    short_number,
)
from .counters import Spread
from .summary import Report, Tokens
from .timeline import Load

_LISTED_LABELS = 8
_LABEL_LENGTH = 60
_STRIPS = {  # the fields of a period
    "requests": "requests",
    "in flight": "peak_in_flight",
    "queued": "peak_queue_depth",
    "longest wait": "max_queue_ms",
    **{outcome: outcome for outcome in ("rejected", "disconnected", "failed")},
}


def describe(report: Report, charts: Iterable[Chart] | None) -> Document:
    """With `charts` it is for a page, which is read from the top. A terminal shows its end."""
    note, caveats = lines_read(report.input), list(_caveats(report))
    advice = Points("Advice", [each.text for each in report.advice])
    totals, spells = (_outcomes(report), _times(report)), _slow_spells(report)
    facts, groups = Facts(list(_facts(report))), (_classes(report), _tenants(report))
    pace, slowest = _time_per_token(report), _slowest(report)
    blocks: list[Block]
    if charts is None:
        blocks = [*totals, *_load(report.load), spells, pace, facts, *groups, slowest, advice]
    else:
        blocks = [advice, spells, *charts, *totals, facts, *groups, pace, slowest]
        note += " Times are in UTC."
    return Document(_headline(report), note, caveats, blocks, _key_figures(report))


def _key_figures(report: Report) -> dict[str, str]:
    return {
        "completed": share(report.outcomes["completed"], report.requests),
        "wait, p90": duration(report.queue_ms.percentile(90)),
        "first token, p90": duration(report.ttft_ms.percentile(90)),
        "output tokens": short_number(report.tokens.completion),
        "of prompts cached": share(report.cache.cached_tokens, report.cache.prompt_tokens),
        "of work abandoned": share(report.abandoned.generation_ms, report.generation_ms.sum),
    }


def _headline(report: Report) -> str:
    text = counted(report.requests, "request")
    if (first := report.first_arrival) and (last := report.last_end):
        end = f"{last:%H:%M:%S}" if last.date() == first.date() else f"{last:%Y-%m-%d %H:%M:%S}"
        span = duration((last - first).total_seconds() * 1000)
        text += f" in {span}, {first:%Y-%m-%d %H:%M:%S} to {end} UTC"
    return text


def _caveats(report: Report) -> Iterator[str]:
    if report.observe:
        yield "Since its last start the server only observed: nothing was held or refused."
    if selected := report.selection.in_words():
        yield f"Only those {selected}; {report.selection.requests_left_out:,} left out."
    if not report.requests:
        yield "There is no request to show. A request is logged when it ends."
    yield from doubts_about(report.input)


def _percentiles(spread: Spread, *percents: int) -> Iterator[str]:
    return (duration(spread.percentile(each)) for each in percents)


def _listed(counts: Mapping[str, int]) -> str:
    items = [f"{label[:_LABEL_LENGTH]} {count:,}" for label, count in counts.items()]
    if (hidden := len(items) - _LISTED_LABELS) > 0:
        items[_LISTED_LABELS:] = [f"and {hidden} more"]
    return ", ".join(items)


def _outcomes(report: Report) -> Table:
    rows = []
    for outcome, count in report.outcomes.items() if report.requests else ():
        reasons = list(report.reasons[outcome].items())[:_LISTED_LABELS]
        for label, part in ((outcome, count), *((f"  {reason}", n) for reason, n in reasons)):
            rows.append((label, number(part), share(part, report.requests)))
    return Table("Outcomes", ("requests", "share"), rows)


def _times(report: Report) -> Table:
    whole = report.queue_ms.sum + report.generation_ms.sum
    rows = [
        (label, *_percentiles(spread, 50, 90, 99), duration(spread.max), part)
        for label, spread, part in (
            ("waiting", report.queue_ms, share(report.queue_ms.sum, whole)),
            ("running", report.generation_ms, share(report.generation_ms.sum, whole)),
            ("  to first token", report.ttft_ms, ""),
            ("  generating after it", report.after_first_token_ms, ""),
            ("total", report.total_ms, ""),
        )
        if spread.count
    ]
    before = "Time to the first token" if report.ttft_ms.count else "Running"
    return Table(
        f"Time of the {report.total_ms.count:,} that ran",
        ("p50", "p90", "p99", "max", "share"),
        rows,
        f"{before} includes any wait in the engine's own queue.",
    )


def _load(load: Load) -> Iterator[Strips]:
    if not (starts := [period.start for period in load.periods if period.start]):
        return
    first, last, rows = starts[0], starts[-1], []
    for label, name in _STRIPS.items():
        values = [getattr(period, name) or 0 for period in load.periods]
        if peak := max(values):
            rows.append((label, duration(peak) if name.endswith("_ms") else number(peak), values))
    clock = "%H:%M:%S" if load.period_seconds < 60 else "%H:%M"
    if load.period_seconds >= 86400:
        clock = "%Y-%m-%d"
    elif first.date() != last.date():
        clock = f"%b %d {clock}"
    note = f"by arrival, {round_duration(load.period_seconds)} to a bar"
    yield Strips("Load", note, rows, (first.strftime(clock), last.strftime(clock)))


def _slow_spells(report: Report) -> Table:
    days = {time.date() for time in (report.first_arrival, report.last_end) if time}
    rows = [
        (
            spell.tenant or UNKNOWN,
            share(spell.share, 1),
            f"{spell.start:%H:%M:%S}" if len(days) == 1 else f"{spell.start:%b %d %H:%M:%S}",
            duration((spell.end - spell.start).total_seconds() * 1000),
            duration(spell.max_delay_ms),
            duration(spell.tpot_ms),
        )
        for spell in report.slow_spells
    ]
    note = "The tenant is the one that ran the most."
    if report.slow_spells and (usual := report.slow_spells[0].usual_tpot_ms):
        note += f" A token usually took {duration(usual)}."
    return Table("Slow spells", ("ran", "from", "for", "longest delay", "a token"), rows, note)


def _time_per_token(report: Report) -> Table:
    rows = []
    for band in report.time_per_token:
        least, most, spread = band.min_in_flight, band.max_in_flight, band.tpot_ms
        in_flight = f"{least:,}" if least == most else f"{least:,}-{most:,}"
        figures = _percentiles(spread, 50, 90, 99)
        rows.append((f"{in_flight} in flight", number(spread.count), *figures))
    note = "A TPOT_TARGET below a row's p50 cannot be kept with that many in flight."
    medians = [band.tpot_ms.percentile(50) or 0 for band in report.time_per_token]
    return Table("Time per token", ("requests", "p50", "p90", "p99"), rows, note, medians)


def _classes(report: Report) -> Table:
    are_in_use = any(each.name != "default" or each.with_target for each in report.classes)
    rows = [
        (
            each.name,
            *map(number, (each.requests, each.rejected)),
            *_percentiles(each.queue_ms, 50, 99),
            share(each.within_target, each.with_target),
            number(each.preemptions),
        )
        for each in report.classes
    ]
    headings = ("requests", "refused", "wait p50", "wait p99", "on target", "preempted")
    return Table("Classes", headings, rows if are_in_use else [])


def _tenants(report: Report) -> Table:
    rows = [
        (
            tenant.tenant or UNKNOWN,
            *map(number, (tenant.requests, tenant.rejected, tenant.disconnected)),
            short_number(tenant.prompt_tokens),
            number(tenant.completion_tokens),
            share(tenant.generation_ms, report.generation_ms.sum),
            duration(tenant.max_queue_ms),
        )
        for tenant in report.tenants
        if tenant.requests
    ]
    notes = []
    if report.tenant_count > len(rows):
        notes.append(f"These are {len(rows)} of {report.tenant_count:,}. --usage lists them all.")
    if idle := [tenant.tenant or "" for tenant in report.tenants if not tenant.requests]:
        notes.append(f"No request from {', '.join(idle)}.")
    headings = ("requests", "refused", "left", "prompt", "output", "running", "max wait")
    are_named = any(tenant.tenant for tenant in report.tenants)
    return Table("Tenants", headings, rows if are_named else [], " ".join(notes))


def _slowest(report: Report) -> Table:
    rows = [
        (
            request.request_id or UNKNOWN,
            request.outcome or UNKNOWN,
            *map(duration, (request.queue_ms, request.generation_ms)),
            number(request.completion_tokens),
        )
        for request in report.slowest
    ]
    return Table("Slowest", ("outcome", "waiting", "running", "tokens"), rows)


def _facts(report: Report) -> Iterator[tuple[str, str]]:
    if tokens := _tokens(report.tokens):
        yield "Tokens", tokens
    yield from _cache(report)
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
    if report.policy and report.max_concurrent and not report.observe:
        yield "Last start", f"{counted(report.max_concurrent, 'permit')}, policy {report.policy}"


def _tokens(tokens: Tokens) -> str:
    known = known_counts({kind: getattr(tokens, kind) for kind in TOKEN_KINDS})
    doubts = {"estimated": tokens.estimated_requests, "unknown": tokens.unknown_requests}
    notes = [f"{doubt} for {counted(count, 'request')}" for doubt, count in doubts.items() if count]
    return "; ".join(filter(None, (known, *notes)))


def _cache(report: Report) -> Iterator[tuple[str, str]]:
    cache, held = report.cache, report.cache.held_ms
    if cache.prompt_tokens:
        text = f"{share(cache.cached_tokens, cache.prompt_tokens)} of prompt tokens were cached"
        if cache.expected_requests:
            text += f"; by the gate's estimate for {counted(cache.expected_requests, 'request')}"
        yield "Cache", text
    elif held.count or cache.conversation_tokens:
        yield "Cache", "the log does not say how much was cached"
    if cache.recomputed_tokens:
        part = share(cache.recomputed_tokens, cache.prefilled_tokens)
        turns = counted(cache.recomputed_requests, "turn")
        text = f"{cache.recomputed_tokens:,} tokens of history in {turns}"
        yield "  recomputed", f"{text}, {part} of all prefill"
    if cache.conversation_tokens:
        text = f"{cache.conversation_tokens:,} tokens each, on average"
        if (fit := cache.conversations_that_fit) is not None:
            text += f"; about {fit:,} fit in the cache's {cache.size_tokens:,}"
        yield "  conversations", text
    if held.count:
        text = f"{counted(held.count, 'request')}, for {duration(held.percentile(50))} (p50)"
        text += f" and up to {duration(held.max)}"
        if cache.left_while_held:
            text += f"; {counted(cache.left_while_held, 'client')} left meanwhile"
        yield "  held", text


def _waste(report: Report) -> Iterator[tuple[str, str]]:
    abandoned, running_ms = report.abandoned, report.generation_ms.sum
    before, meanwhile = abandoned.before_running, abandoned.while_running
    yield "Abandoned", f"{before:,} before running, {meanwhile:,} while running"
    if (ms := abandoned.generation_ms) is not None:
        yield "  wasted time", f"{duration(ms)} of running ({share(ms, running_ms)} of all)"
    if (ms := abandoned.overrun_ms) is not None:
        yield "  ran on", f"{duration(ms)} after clients left ({share(ms, running_ms)} of all)"
    if tokens := _tokens(abandoned.tokens):
        yield "  wasted tokens", tokens
