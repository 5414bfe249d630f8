"""Settings that are valid, but can have no effect or are probably not what was meant."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..gate.rules import DEFAULT, Rules
from .classes import Classifier
from .fields import ClassSettings
from .keys import HOW_TO_DIGEST, is_digest_or_address, looks_like_key
from .settings import PREFIX, Settings

ONLY_OBSERVES = "It only observes: nothing waits, and nothing is refused, stopped or evicted."

_NOT_A_FILE = re.compile(
    r"trace|debug|verbose|info|notice|warn(ing)?|err(or)?|critical|fatal|quiet|silent|all|[1-5]0"
    r"|jsonl?|text|plain|console|terminal|file|syslog|journald?|logger|default|(en|dis)abled?"
    r"|std[-_ ](out|err)|(stdout|stderr|logging)\s*[,;+:].*|\w+://.*",
    re.IGNORECASE,
)
_SWITCH = re.compile(r"/?(true|false|on|off|yes|no|none|null|0|1|(en|dis)abled?)", re.IGNORECASE)
_LEFT_TO_A_SHELL = re.compile(r"^\$[A-Z_]+$|\$[{(]\w+[})]|\s#")
_NO_NAMES = f"without {PREFIX}TENANT_HEADER or classify, a tenant is a key's digest or an address"
_EXEMPT = f"which {PREFIX}EXEMPT_ROUTES keeps from being gated"
_MOST_NAMED = 5
_NEED_A_READING = ("headroom", "model", "kv_bytes_per_token", "request_memory", "consumers")
_LIMITS = (
    *("max_concurrent", "max_queue", "queue_timeout", "run_timeout", "token_budget", "policy"),
    *("tenant_max_concurrent", "ttft_target", "tpot_target", "cache_wait", "consumers"),
)
_LIMITS_IN_A_TABLE = {*_LIMITS, "priority", "reserved", "preemptible", "tokens_per_minute"}


def without_effect(
    settings: Settings, has_classify: bool, rules: Rules | None = None
) -> Iterator[str]:
    """Each names the variable or the table. None repeats what may be a secret.

    `rules` are those of a server that has started, and add what its engine has decided.
    """
    has_classify = has_classify or settings.classify is not None
    has_names = has_classify or settings.names_tenants
    yield from _misread(settings)
    yield from _needing_another(settings)
    yield from _weights(settings, has_names)
    yield from _keyless_tenants(settings, has_names)
    if not has_classify:
        yield from _never_matching(settings, has_names)
    if settings.observe:
        yield from _only_observed(settings)
    else:
        yield from _order(settings, rules)
        yield from _cache(settings, rules)
        yield from _tenant_limits(settings)
        yield from _class_limits(settings, rules)


def without_a_reading(settings: Settings, *hooks: str) -> Iterator[str]:
    """For a server that reads no device."""
    if unused := [*map(str.upper, _not_default(settings, *_NEED_A_READING)), *hooks]:
        yield f"{PREFIX}MEMORY is off, so nothing is admitted or evicted by {', '.join(unused)}."


def _not_default(settings: Settings, *names: str) -> list[str]:
    return [n for n in names if getattr(settings, n) != Settings.model_fields[n].default]


def _everywhere(settings: Settings, name: str) -> Iterator[tuple[str, Any]]:
    """Each value that the server or a class has for a setting, after the words that name it."""
    if (value := getattr(settings, name)) is not None:
        yield _variable(name), value
    for table, each in settings.classes.items():
        if (value := getattr(each, name, None)) is not None:
            yield f"[classes.{table}] {name}", value


def _variable(name: str) -> str:
    return PREFIX + name.upper()


def _misread(settings: Settings) -> Iterator[str]:
    if _NOT_A_FILE.fullmatch(settings.log):
        yield (
            f"{PREFIX}LOG says where the log goes, so it is written to a file of that name. "
            "It accepts stderr, stdout, logging or a path; begin a path with ./ if you mean it."
        )
    token = settings.admin_token.get_secret_value() if settings.admin_token else ""
    texts: dict[str, Any] = dict(settings) | {"admin_token": token}
    for name, kind in (
        ("priority_header", "the name of a header"),
        ("tenant_header", "the name of a header"),
        ("admin_token", "the token itself"),
        ("admin_prefix", "a path"),
    ):
        if _SWITCH.fullmatch(texts[name] or "") and (name, texts[name]) != ("admin_prefix", "off"):
            yield f"{_variable(name)} is not a switch: its value is taken as {kind}."
    for name in ("log", "pool", "admin_token"):
        if _LEFT_TO_A_SHELL.search(texts[name]):
            yield f"{_variable(name)} seems to hold a comment or a $VARIABLE, used as written."
    for name in ("max_body", "max_buffered", "headroom", "request_memory"):
        if 0 < (texts[name] or 0) < 1000:
            yield f"{_variable(name)} is only {texts[name]} bytes. Add a unit, such as MiB."
    for name, implausible in (("ttft_target", 200), ("tpot_target", 5)):
        for subject, seconds in _everywhere(settings, name):
            if seconds >= implausible:
                yield f"{subject} is {seconds:g} seconds. For milliseconds, add ms."
    for name in ("routes", "exempt_routes"):
        for subject, routes in _everywhere(settings, name):
            if any(re.search(r"[;|,]\*?/|\?", route) for route in routes):
                yield f"{subject} has a path that seems to hold a query, or a second route."


def _needing_another(settings: Settings) -> Iterator[str]:
    if settings.shared is None:
        for name in _not_default(settings, "pool", "shared_fallback", "shared_lease"):
            yield f"{_variable(name)} has no effect without {PREFIX}SHARED."
    if settings.admin_token and settings.admin_prefix == "off":
        yield f"{PREFIX}ADMIN_TOKEN has no effect, since {PREFIX}ADMIN_PREFIX is off."
    for route in settings.routes or ():
        if _covers(settings.exempt_routes, route):
            yield f"{PREFIX}ROUTES has {route!r}, {_EXEMPT}."


def _only_observed(settings: Settings) -> Iterator[str]:
    unused = list(map(_variable, _not_default(settings, *_LIMITS)))
    for kind, tables in (("classes", settings.classes), ("tenants", settings.tenants)):
        set_there = (each.model_dump(exclude_defaults=True) for each in tables.values())
        if not all(map(_LIMITS_IN_A_TABLE.isdisjoint, set_there)):
            unused.append(f"the limits of {kind}")
    if unused:
        yield f"{PREFIX}OBSERVE is on, so these have no effect yet: {', '.join(unused)}."


def _order(settings: Settings, rules: Rules | None) -> Iterator[str]:
    if settings.max_queue == 0 and not any(c.max_queue for c in settings.classes.values()):
        of_waiting = ("queue_timeout", "starvation_timeout", "policy", "cache_wait")
        for name in _not_default(settings, *of_waiting):
            yield f"{_variable(name)} has no effect, since {PREFIX}MAX_QUEUE is 0: nobody waits."
    else:
        for subject, policy in _everywhere(settings, "policy"):
            if policy == "fifo":
                yield (
                    f"{subject} is fifo, which cannot survive overload: it serves first those "
                    "whose clients are about to leave. adaptive keeps arrival order until then."
                )
    by_priority = _uses(settings, "priority") or (rules and rules.policy == "priority")
    if settings.priority_header and not by_priority:
        yield f"{PREFIX}PRIORITY_HEADER does not change the order, since no policy is priority."
    if not _uses(settings, "fair"):
        why = "has no effect, since no policy is fair"
        if settings.tenant_weights:
            yield f"{PREFIX}TENANT_WEIGHTS {why}. Set {PREFIX}POLICY=fair."
        if weighted := [name for name, each in settings.tenants.items() if each.weight]:
            yield f"{_tables(weighted)} weight {why}."
        has_quotas = any(each.tokens_per_minute for each in settings.tenants.values())
        if _not_default(settings, "cached_weight") and not has_quotas:
            yield f"{PREFIX}CACHED_WEIGHT {why}, and no tenant has tokens_per_minute."


def _cache(settings: Settings, rules: Rules | None) -> Iterator[str]:
    if settings.cache_tokens == "off" or (rules and rules.cache_tokens is None):
        for subject, _ in _everywhere(settings, "cache_wait"):
            yield f"{subject} has no effect, since {PREFIX}CACHE_TOKENS is off."


def _uses(settings: Settings, policy: str) -> bool:
    classes = {DEFAULT: ClassSettings(), **settings.classes}
    return any((each.policy or settings.policy) == policy for each in classes.values())


def _weights(settings: Settings, has_names: bool) -> Iterator[str]:
    weights, variable = settings.tenant_weights or {}, _variable("tenant_weights")
    owners = {key: name for name, each in settings.tenants.items() for key in each.keys}
    for number, name in enumerate(weights, 1):
        subject = f"Entry {number} of {variable}"
        if name in settings.tenants:
            if settings.tenants[name].weight not in (None, weights[name]):
                yield f"{subject} and [tenants.{name}] give one tenant two weights. Remove one."
        elif looks_like_key(name, may_be_an_id=has_names):
            yield f"{subject} looks like an API key. Use its digest; {HOW_TO_DIGEST}."
        elif name in owners:
            yield f"{subject} has no effect: that key is the tenant {owners[name]}."
        elif re.search(r"[=:]\s*\d+\W", name) and not is_digest_or_address(name):
            yield f"{subject} seems to be two tenants: write them as in gold=4,free=1."
        elif not has_names and not is_digest_or_address(name):
            yield f"{subject} names no tenant: {_NO_NAMES}."


def _keyless_tenants(settings: Settings, has_names: bool) -> Iterator[str]:
    keyless = [name for name, each in settings.tenants.items() if not each.keys and name != DEFAULT]
    if not has_names and (unmatched := [n for n in keyless if not is_digest_or_address(n)]):
        yield f"{_tables(unmatched)} can match no request. Give it keys: {_NO_NAMES}."


def _tenant_limits(settings: Settings) -> Iterator[str]:
    tenants, limit = settings.tenants, settings.max_concurrent
    if limit is not None:
        if (settings.tenant_max_concurrent or 0) > limit:
            yield f"{PREFIX}TENANT_MAX_CONCURRENT {_above(limit)}, so it has no effect."
        # A cap of its own still frees a tenant from the cap for all.
        for_all = settings.tenant_max_concurrent or DEFAULT in tenants
        above = [name for name, each in tenants.items() if (each.max_concurrent or 0) > limit]
        if above and not for_all:
            yield f"{_tables(above)} max_concurrent {_above(limit)}, so it has no effect."


def _tables(tenants: list[str]) -> str:
    more = len(tenants) - _MOST_NAMED
    named = ", ".join(f"[tenants.{name}]" for name in tenants[:_MOST_NAMED])
    return named + f" and {more} more:" * (more > 0)


def _above(limit: int) -> str:
    return f"is above {PREFIX}MAX_CONCURRENT ({limit})"


def _never_matching(settings: Settings, has_names: bool) -> Iterator[str]:
    tenant_of = Classifier(settings).tenant_of
    earlier: dict[str, ClassSettings] = {}
    for name, each in settings.classes.items():
        table = f"[classes.{name}]"
        if name != DEFAULT and not each.has_conditions:
            yield f"{table} can match no request: it has no condition, and there is no classify."
        elif name != DEFAULT:
            shadows = (
                other for other, first in earlier.items() if _shadows(first, each, tenant_of)
            )
            if other := next(shadows, None):
                yield f"{table} can match no request: [classes.{other}] takes them all first."
        if each.has_conditions:
            earlier[name] = each
        for route in each.routes or ():
            if _covers(settings.exempt_routes, route):
                yield f"{table} routes has {route!r}, {_EXEMPT}."
            elif settings.routes and "*" not in route and not _covers(settings.routes, route):
                yield f"{table} routes has {route!r}, which {PREFIX}ROUTES does not gate."
        for number, tenant in enumerate(() if has_names else each.tenants or (), 1):
            if tenant not in settings.tenants and not is_digest_or_address(tenant):
                yield f"Entry {number} of {table} tenants is not a listed tenant, and {_NO_NAMES}."


def _shadows(first: ClassSettings, later: ClassSettings, tenant_of: Callable[[str], str]) -> bool:
    """Whether all that meets the later class's conditions also meets the first one's."""

    def within(narrow: Iterable[str] | None, wide: Iterable[str] | None) -> bool:
        return wide is None or (narrow is not None and set(narrow) <= set(wide))

    return (
        within(later.models, first.models)
        and within(later.service_tiers, first.service_tiers)
        and within(*(c.tenants and map(tenant_of, c.tenants) for c in (later, first)))
        and (first.headers or {}).items() <= (later.headers or {}).items()
        and all(_covers(first.routes or ["* *"], route) for route in later.routes or ["* /*"])
    )


def _covers(routes: Iterable[str], route: str) -> bool:
    method, path = route.split()
    return any(
        wide_method in ("*", method) and fnmatch.fnmatchcase(path, wide_path)
        for wide_method, wide_path in map(str.split, routes)
    )


def _class_limits(settings: Settings, rules: Rules | None) -> Iterator[str]:
    classes, limit = {DEFAULT: ClassSettings(), **settings.classes}, settings.max_concurrent
    most_urgent = min(each.priority for each in classes.values())
    for name, each in settings.classes.items():
        table = f"[classes.{name}]"
        if each.preemptible and each.priority == most_urgent:
            yield f"{table} preemptible has no effect: no class has a lower number as its priority."
        if each.reserved and len(classes) == 1:
            yield f"{table} reserved has no effect, since there is no other class."
        elif limit is not None and each.reserved > limit:
            yield f"{table} reserved {_above(limit)}, so no other class can run."
        elif each.max_concurrent and each.reserved > each.max_concurrent:
            yield f"{table} reserved is above its max_concurrent, so it cannot use them all."
        if limit is not None and (each.max_concurrent or 0) > limit:
            yield f"{table} max_concurrent {_above(limit)}, so it has no effect."
        if each.max_queue == 0 and each.queue_timeout is not None:
            yield f"{table} queue_timeout has no effect, since its max_queue is 0."
    reserved = [each.reserved for each in classes.values()]
    for name, each in classes.items():
        by_others = sum(reserved) - each.reserved
        if limit is not None and max(reserved) <= limit <= by_others:
            yield f"[classes.{name}] may never run: the others reserve all {limit} permits."
        elif limit is None and rules and rules.max_concurrent <= by_others:
            verb = "starts at" if rules.finds_limit else "is"
            yield (
                f"[classes.{name}] is left no permit: the others reserve {by_others}, and the "
                f"limit {verb} {rules.max_concurrent}. Set {PREFIX}MAX_CONCURRENT."
            )
