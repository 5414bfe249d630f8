"""What the figures suggest. Each rule speaks only past a threshold, and gives its evidence."""

from collections.abc import Iterator

from ..wording import counted, duration, share
from .summary import LONG_OVERRUN_MS, Advice, Report

_ENOUGH_REQUESTS = 20
_ENOUGH_CASES = 5
_SLOW_FIRST_TOKEN_MS = 1000

_FOR_WAITING = {
    "permit": "If MAX_CONCURRENT is set and the engine has room for a larger batch, raise "
    "MAX_CONCURRENT, or unset it so that the limit is found. Else add capacity.",
    "tokens": "If the KV cache has room, raise TOKEN_BUDGET; else have clients lower max_tokens.",
    "memory": "Free some GPU memory, or check HEADROOM and what each request is taken to need.",
    "tenant": "If permits stood idle meanwhile, raise TENANT_MAX_CONCURRENT.",
    "engine": "The engine itself was full, so more permits would not help: add capacity.",
    "pace": "Starting them sooner would have missed a latency target, or outlasted clients' "
    "patience: add capacity, or loosen the target.",
    "class": "If permits stood idle meanwhile, raise that class's max_concurrent, or lower what "
    "other classes have reserved.",
}
_FOR_LOSSES = {
    "queue_full": "For bursts, raise MAX_QUEUE (or MAX_BUFFERED, if bodies are large). "
    "For steady overload, add capacity.",
    "queue_timeout": "If QUEUE_TIMEOUT is set, raise or unset it, or add capacity. If not, the "
    "queue stood still: look for stalled requests, or a lack of GPU memory.",
    "deadline": "Add capacity, or have clients allow more time.",
    "displaced": "The queue was full, and others ranked higher: raise MAX_QUEUE or add capacity.",
    "tenant_limit": "Slow those tenants down, or raise TENANT_MAX_CONCURRENT.",
    "insufficient_memory": "See what else holds GPU memory, and list it in CONSUMERS if it may go.",
    "too_large": "These can never fit: have clients send less, or check HEADROOM.",
    "body_too_large": "If such bodies are expected, raise MAX_BODY.",
    "body_timeout": "Uploads went silent: look at the network, or raise BODY_TIMEOUT.",
    "shared_unavailable": "Check the shared store. SHARED_FALLBACK=local serves without it.",
    "quota": "Slow those tenants down, or raise their tokens_per_minute.",
    "engine_unavailable": "The engine had died: its own log says why. A liveness probe on "
    "/admission/live has it restarted.",
    "upstream_unavailable": "The server behind the proxy was not up: its own log says why.",
    "draining": "Take a server out of the load balancer before it drains.",
    "failures": "Its own log has the errors' messages.",
    "run_timeout": "If they were making progress, raise it, or have clients lower max_tokens.",
}
_FATES = {"failures": "broke off in the app", "run_timeout": "were stopped at RUN_TIMEOUT"}
_OFFLOAD = (
    "If the host has memory to spare, let the engine offload its cache there, which needs no "
    "waiting: `--kv-offloading-size` on vLLM, `--enable-hierarchical-cache` on SGLang."
)
_MORE_OFFLOAD = (
    "The engine already offloads its cache to host memory. If the host has more to spare, raise "
    "`--kv-offloading-size` on vLLM, or `--hicache-ratio` on SGLang."
)
_REWRITTEN = (
    "The server warned of `cache_misses`: history that had room missed too. If the chat template "
    "or the client rewrites the start of each prompt, a larger cache will not help."
)


def advise(report: Report) -> Iterator[Advice]:
    slowness = (_cache, _waiting, _engine_queue, _missed_targets)
    losses = (_losses, _giving_up, _waste, _overruns)
    for rule in (*slowness, _one_tenant, *losses, _caps, _faults):
        yield from rule(report)


def _is_common(cases: int, among: int, least_share: float) -> bool:
    return cases >= _ENOUGH_CASES and cases >= among * least_share


def _waits_dominate(report: Report) -> bool:
    waited, generated = report.queue_ms.sum, report.generation_ms.sum
    return report.generation_ms.count >= _ENOUGH_REQUESTS and waited > generated


def _first_tokens_dominate(report: Report) -> bool:
    before, after = report.ttft_ms, report.after_first_token_ms
    is_slow = (before.percentile(90) or 0) >= _SLOW_FIRST_TOKEN_MS
    return after.count >= _ENOUGH_REQUESTS and is_slow and before.sum > after.sum


def _is_history_recomputed(report: Report) -> bool:
    cache = report.cache
    is_much = cache.recomputed_tokens >= 0.1 * cache.prefilled_tokens
    return cache.recomputed_requests >= _ENOUGH_CASES and is_much


def _cache(report: Report) -> Iterator[Advice]:
    cache, held = report.cache, report.cache.held_ms
    evidence = []
    if _is_history_recomputed(report):
        part = share(cache.recomputed_tokens, cache.prefilled_tokens)
        evidence.append(f"{part} of prefill went to recomputing history that the cache had lost.")
    if held.count >= _ENOUGH_CASES:
        evidence.append(
            f"{counted(held.count, 'request')} were held for room in the cache, "
            f"for up to {duration(held.max)}."
        )
    if not evidence:
        return
    if "cache_misses" in report.warnings:
        yield Advice("cache", " ".join((*evidence, _REWRITTEN)))
        return
    text = " ".join((*evidence, _MORE_OFFLOAD if cache.is_offloaded else _OFFLOAD))
    if report.observe:
        text += " Without OBSERVE, conversations that do not fit would take turns."
    elif held.count:
        text += " CACHE_WAIT shortens the holds, at the cost of more recomputing."
    yield Advice("cache", text)


def _waiting(report: Report) -> Iterator[Advice]:
    if not _waits_dominate(report):
        return
    waited, generated = report.queue_ms.sum, report.generation_ms.sum
    text = f"Requests that ran spent {share(waited, waited + generated)} of their time waiting"
    cause = next(iter(report.waited_for), "")
    # More permits are no remedy while those that have one still wait, inside the engine.
    remedy = _FOR_WAITING.get(
        "engine" if cause == "permit" and _first_tokens_dominate(report) else cause
    )
    yield Advice("waiting", text + (f", most often for `{cause}`. {remedy}" if remedy else "."))


def _engine_queue(report: Report) -> Iterator[Advice]:
    # Recomputed history explains slow first tokens, and a lower limit would not save it.
    if _first_tokens_dominate(report) and not _is_history_recomputed(report):
        remedy = "turn OBSERVE off" if report.observe else "set MAX_CONCURRENT near its batch size"
        before, after = report.ttft_ms.sum, report.after_first_token_ms.sum
        yield Advice(
            "engine_queue",
            f"Streams spent {share(before, before + after)} of their running time before the first "
            "token. Unless their prompts are long, they waited in the engine's own queue: "
            f"{remedy}, so that they wait here, where POLICY applies.",
        )


def _missed_targets(report: Report) -> Iterator[Advice]:
    for figures in report.classes:
        missed = figures.with_target - figures.within_target
        if _is_common(missed, figures.with_target, 0.05):
            yield Advice(
                "missed_targets",
                f"In the class {figures.name}, {share(missed, figures.with_target)} of requests "
                "missed their latency target. Add capacity, reserve permits for the class, or "
                "loosen the target.",
            )


def _losses(report: Report) -> Iterator[Advice]:
    failed = report.reasons["failed"]
    broken = sum(failed.get(reason, 0) for reason in ("exception", "truncated", "stream_error"))
    counts = {**report.reasons["rejected"], "failures": broken}
    counts["run_timeout"] = failed.get("run_timeout", 0)
    for code, count in counts.items():
        if code in _FOR_LOSSES and _is_common(count, report.requests, 0.01):
            fate = _FATES.get(code, f"were refused with `{code}`")
            evidence = f"{share(count, report.requests)} of requests {fate}."
            yield Advice(code, f"{evidence} {_FOR_LOSSES[code]}")


def _giving_up(report: Report) -> Iterator[Advice]:
    count = report.abandoned.before_running
    # Clients that leave an empty queue left during their upload, which no policy helps.
    queued = any(period.peak_queue_depth for period in report.load.periods)
    if queued and _is_common(count, report.requests, 0.05):
        text = (
            f"{share(count, report.requests)} of clients left before their turn. "
            "A QUEUE_TIMEOUT below their patience would tell them when to retry."
        )
        if report.overload == "off":
            text += " OVERLOAD=auto serves those who are still likely to stay."
        elif report.policy == "fifo":
            text += " POLICY=adaptive, the default, serves those who are still likely to stay."
        yield Advice("giving_up", text)


def _one_tenant(report: Report) -> Iterator[Advice]:
    ignores_tenants = report.policy in ("adaptive", "fifo")
    if not ignores_tenants or report.tenant_count < 2 or not _waits_dominate(report):
        return
    heaviest = max(report.tenants, key=lambda tenant: tenant.generation_ms or 0)
    used, generated = heaviest.generation_ms or 0, report.generation_ms.sum
    if heaviest.tenant and used > generated * 2 / 3:
        yield Advice(
            "one_tenant",
            f"The tenant {heaviest.tenant} took {share(used, generated)} of the running time. "
            "POLICY=fair would keep the others from waiting behind it.",
        )


def _waste(report: Report) -> Iterator[Advice]:
    abandoned, running_ms = report.abandoned, report.generation_ms.sum
    before_leaving_ms = (abandoned.generation_ms or 0) - (abandoned.overrun_ms or 0)
    is_much = abandoned.while_running >= _ENOUGH_CASES and before_leaving_ms > 0.1 * running_ms
    if report.observe and is_much:
        yield Advice(
            "waste",
            f"{share(abandoned.generation_ms, running_ms)} of the running time went to "
            f"{counted(abandoned.while_running, 'request')} whose clients left before the end. "
            "If they left because replies were slow, turn OBSERVE off: under overload the gate "
            "then runs fewer at once, so that those end in time.",
        )


def _overruns(report: Report) -> Iterator[Advice]:
    abandoned, running_ms = report.abandoned, report.generation_ms.sum
    overrun_ms = abandoned.overrun_ms or 0
    is_much = overrun_ms >= max(LONG_OVERRUN_MS, 0.02 * running_ms)
    if not is_much and not _is_common(abandoned.long_overruns, abandoned.while_running, 0.1):
        return
    text = (
        f"{duration(overrun_ms)} of work, {share(overrun_ms, running_ms)} of all, ran for clients "
        "that had left. "
    )
    if report.observe:
        text += "Without OBSERVE, vLLM, SGLang and the proxy stop such work. "
    text += "Have your own app check `current_request().disconnected` as it generates"
    if report.on_disconnect == "cancel" and not report.observe:
        text += ": ON_DISCONNECT=cancel cannot stop a thread."
    else:
        text += ", or set ON_DISCONNECT=cancel if its handlers are safe to cancel."
    yield Advice("overruns", text)


def _caps(report: Report) -> Iterator[Advice]:
    capped, reported = report.finish_reasons.get("length", 0), sum(report.finish_reasons.values())
    if reported >= _ENOUGH_REQUESTS and _is_common(capped, reported, 0.2):
        yield Advice(
            "length",
            f"{share(capped, reported)} of replies with a finish reason were cut at their length "
            "cap. Unless that is meant, have clients raise max_tokens.",
        )


def _faults(report: Report) -> Iterator[Advice]:
    if stalls := report.events.get("stalled"):
        yield Advice(
            "stalled",
            f"The log has {counted(stalls, 'stall')}: a request kept its permit and showed no "
            "progress. `asgi-admission top` shows whether any is stalled now.",
        )
    if report.dropped_lines:
        yield Advice(
            "dropped_lines",
            f"The server could not write {counted(report.dropped_lines, 'log line')}, so these "
            "figures are short. Check the disk or pipe behind LOG.",
        )
