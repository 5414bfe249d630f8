"""Settings that are valid, but can have no effect or are probably not what was meant."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..gate.rules import DEFAULT, Rules
from .classes import Classifier
from .fields import TABLES, ClassSettings
from .keys import HOW_TO_DIGEST, is_digest_or_address, looks_like_key
from .routes import Routes
from .settings import PREFIX, Settings

ONLY_OBSERVES = "It only observes: nothing waits, and nothing is refused, stopped or evicted."

# Settings, a test of the value that one is given, and the rest of a sentence that names it.
# `classes.x` and `tenants.x` stand for that key of each table, and `{}` for the value.
_Rule = tuple[str, Callable[[Any], object], str]

_NOT_A_FILE = re.compile(
    r"trace|debug|verbose|info|notice|warn(ing)?|err(or)?|critical|fatal|quiet|silent|all|[1-5]0"
    r"|jsonl?|text|plain|console|terminal|file|syslog|journald?|logger|default|(en|dis)abled?"
    r"|std[-_ ](out|err)|(stdout|stderr|logging)\s*[,;+:].*|\w+://.*",
    re.IGNORECASE,
)
_NO_LEVEL = (
    "says where the log goes, so it is written to a file of that name. "
    "It accepts stderr, stdout, logging or a path; begin a path with ./ if you mean it."
)
_SWITCH = re.compile(r"/?(true|false|on|off|yes|no|none|null|0|1|(en|dis)abled?)", re.IGNORECASE)
_NO_SWITCH = "is not a switch: its value is taken as"
_LEFT_TO_A_SHELL = re.compile(r"^\$[A-Z_]+$|\$[{(]\w+[})]|\s#")
_NOT_MS = "is {:g} seconds. For milliseconds, add ms."
_MISREAD: tuple[_Rule, ...] = (
    ("log", _NOT_A_FILE.fullmatch, _NO_LEVEL),
    ("priority_header tenant_header", _SWITCH.fullmatch, f"{_NO_SWITCH} the name of a header."),
    ("admin_token", _SWITCH.fullmatch, f"{_NO_SWITCH} the token itself."),
    ("admin_prefix", lambda at: at != "off" and _SWITCH.fullmatch(at), f"{_NO_SWITCH} a path."),
    (
        "log pool admin_token",
        _LEFT_TO_A_SHELL.search,
        "seems to hold a comment or a $VARIABLE, used as written.",
    ),
    (
        "max_body max_buffered headroom request_memory",
        lambda size: 0 < size < 1000,
        "is only {} bytes. Add a unit, such as MiB.",
    ),
    ("ttft_target classes.ttft_target", lambda seconds: seconds >= 200, _NOT_MS),
    ("tpot_target classes.tpot_target", lambda seconds: seconds >= 5, _NOT_MS),
    (
        "routes exempt_routes classes.routes",
        lambda routes: any(re.search(r"[;|,]\*?/|\?", route) for route in routes),
        "has a path that seems to hold a query, or a second route.",
    ),
)
_FIFO = (
    "is fifo, which cannot survive overload: it serves first those whose clients are about to "
    "leave. adaptive keeps arrival order until then."
)
_NO_NAMES = f"without {PREFIX}TENANT_HEADER or classify, a tenant is a key's digest or an address"
_NEED_A_READING = "headroom model kv_bytes_per_token request_memory consumers"
_LIMITS = (
    "max_concurrent max_queue queue_timeout run_timeout token_budget policy tenant_max_concurrent "
    "ttft_target tpot_target cache_wait consumers"
)
_LIMITS_IN_A_TABLE = {*_LIMITS.split(), "priority", "reserved", "preemptible", "tokens_per_minute"}
_MOST_NAMED = 10


def without_effect(
    settings: Settings, has_classify: bool, rules: Rules | None = None
) -> Iterator[str]:
    """Each names the variable or the table. None repeats what may be a secret.

    `rules` are those of a server that has started, and add what its engine has decided.
    """
    has_classify = has_classify or settings.classify is not None
    has_names = has_classify or settings.names_tenants
    for names, is_wrong, words in (*_MISREAD, *_needing_another(settings, rules)):
        if wrong := {at: value for at, value in _given(settings, names) if is_wrong(value)}:
            first, *others = wrong
            likewise = f" The same goes for {some(others)}." if others else ""
            yield f"{first} {words.format(wrong[first])}{likewise}"
    yield from _routes(settings)
    yield from _weights(settings, has_names)
    if not has_names:
        yield from _nameless_tenants(settings)
    if not has_classify:
        yield from _never_matching(settings)
    yield from _only_observed(settings) if settings.observe else _class_limits(settings, rules)


def without_a_reading(settings: Settings, *hooks: str) -> Iterator[str]:
    """For a server that reads no device."""
    if unused := [*dict(_given(settings, _NEED_A_READING)), *hooks]:
        yield f"{PREFIX}MEMORY is off, so nothing is admitted or evicted by {', '.join(unused)}."


def some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)


def _given(settings: Settings, names: str) -> Iterator[tuple[str, Any]]:
    """Each value of these settings that is not the default, after the words that name it."""
    for kind, _, name in (each.rpartition(".") for each in names.split()):
        for table, holder in getattr(settings, kind).items() if kind else [("", settings)]:
            default = type(holder).model_fields[name].default
            if (value := getattr(holder, name)) not in (default, {}):
                subject = f"[{kind}.{table}] {name}" if kind else PREFIX + name.upper()
                yield subject, value.get_secret_value() if name == "admin_token" else value


def _needing_another(settings: Settings, rules: Rules | None) -> Iterator[_Rule]:
    def idle(names: str, why: str) -> _Rule:
        return names, lambda value: True, f"has no effect{why}."

    if settings.shared is None:
        yield idle("pool shared_fallback shared_lease", f" without {PREFIX}SHARED")
    if settings.admin_prefix == "off":
        yield idle("admin_token", f", since {PREFIX}ADMIN_PREFIX is off")
    if settings.observe:
        return
    classes = {DEFAULT: ClassSettings(), **settings.classes}.values()
    policies = {each.policy or settings.policy for each in classes}
    if settings.max_queue == 0 and not any(each.max_queue for each in classes):
        of_waiting = "queue_timeout starvation_timeout policy cache_wait"
        yield idle(of_waiting, f", since {PREFIX}MAX_QUEUE is 0: nobody waits")
    else:
        yield "policy classes.policy", lambda policy: policy == "fifo", _FIFO
    if "priority" not in (*policies, rules and rules.policy):
        yield "priority_header", bool, "does not change the order, since no policy is priority."
    has_quotas = any(each.tokens_per_minute for each in settings.tenants.values())
    if "fair" not in policies and not has_quotas:
        yield idle("cached_weight", ": no policy is fair, and no tenant has tokens_per_minute")
    if settings.cache_tokens == "off" or (rules and rules.cache_tokens is None):
        no_cache = f"{PREFIX}CACHE_TOKENS is off"
        yield idle("cache_wait classes.cache_wait", f", since {no_cache}")
        if "fair" not in policies:  # the cache, too, is shared by weight
            yield idle("tenant_weights tenants.weight", f": no policy is fair, and {no_cache}")
    if limit := settings.max_concurrent:
        # A cap of its own still frees a tenant from the cap for all.
        has_cap_for_all = settings.tenant_max_concurrent or DEFAULT in settings.tenants
        own_caps = "" if has_cap_for_all else "tenants.max_concurrent"
        yield (
            f"tenant_max_concurrent classes.max_concurrent {own_caps}",
            lambda cap: cap > limit,
            f"is above {PREFIX}MAX_CONCURRENT ({limit}), so it has no effect.",
        )


def _only_observed(settings: Settings) -> Iterator[str]:
    unused = list(dict(_given(settings, _LIMITS)))
    for kind in TABLES:
        given = (t.model_dump(exclude_defaults=True) for t in getattr(settings, kind).values())
        if not all(map(_LIMITS_IN_A_TABLE.isdisjoint, given)):
            unused.append(f"the limits of {kind}")
    if unused:
        yield f"{PREFIX}OBSERVE is on, so these have no effect yet: {', '.join(unused)}."


def _routes(settings: Settings) -> Iterator[str]:
    exempt, gated = Routes(settings.exempt_routes), settings.routes and Routes(settings.routes)
    for subject, routes in _given(settings, "routes classes.routes"):
        for route in routes:
            if exempt.cover(route):
                yield f"{subject} has {route!r}, which {PREFIX}EXEMPT_ROUTES exempts."
            elif gated and "*" not in route and not gated.cover(route):
                yield f"{subject} has {route!r}, which {PREFIX}ROUTES does not gate."


def _weights(settings: Settings, has_names: bool) -> Iterator[str]:
    owners = {key: name for name, each in settings.tenants.items() for key in each.keys}
    for number, (name, weight) in enumerate((settings.tenant_weights or {}).items(), 1):
        subject = f"Entry {number} of {PREFIX}TENANT_WEIGHTS"
        if name in settings.tenants:
            if settings.tenants[name].weight not in (None, weight):
                yield f"{subject} and [tenants.{name}] give one tenant two weights. Remove one."
        elif looks_like_key(name, may_be_an_id=has_names):
            yield f"{subject} looks like an API key. Use its digest; {HOW_TO_DIGEST}."
        elif name in owners:
            yield f"{subject} has no effect: that key is the tenant {owners[name]}."
        elif re.search(r"[=:]\s*\d+\W", name) and not is_digest_or_address(name):
            yield f"{subject} seems to be two tenants: write them as in gold=4,free=1."
        elif not has_names and not is_digest_or_address(name):
            yield f"{subject} names no tenant: {_NO_NAMES}."


def _nameless_tenants(settings: Settings) -> Iterator[str]:
    keyless = [name for name, each in settings.tenants.items() if not each.keys and name != DEFAULT]
    if unmatched := [f"[tenants.{name}]" for name in keyless if not is_digest_or_address(name)]:
        yield f"{some(unmatched)} can match no request. Give it keys: {_NO_NAMES}."
    for subject, tenants in _given(settings, "classes.tenants"):
        for number, tenant in enumerate(tenants, 1):
            if tenant not in settings.tenants and not is_digest_or_address(tenant):
                yield f"Entry {number} of {subject} is not a listed tenant, and {_NO_NAMES}."


def _never_matching(settings: Settings) -> Iterator[str]:
    tenant_of = Classifier(settings).tenant_of
    tried = {name: each for name, each in settings.classes.items() if each.has_conditions}
    for name in (each for each in settings.classes if each != DEFAULT):
        never = f"[classes.{name}] can match no request"
        takers = (other for other in tried if _covers(tried[other], tried[name], tenant_of))
        if name not in tried:
            yield f"{never}: it has no condition, and there is no classify."
        elif (first := next(takers, name)) != name:
            yield f"{never}: [classes.{first}] takes them all first."


def _covers(one: ClassSettings, other: ClassSettings, tenant_of: Callable[[str], str]) -> bool:
    """Whether all that meets the other class's conditions also meets this one's."""

    def within(narrow: Iterable[str] | None, wide: Iterable[str] | None) -> bool:
        return wide is None or (narrow is not None and set(narrow) <= set(wide))

    return (
        within(other.models, one.models)
        and within(other.service_tiers, one.service_tiers)
        and within(*(c.tenants and map(tenant_of, c.tenants) for c in (other, one)))
        and (one.headers or {}).items() <= (other.headers or {}).items()
        and (not one.routes or all(map(Routes(one.routes).cover, other.routes or ["* /*"])))
    )


def _class_limits(settings: Settings, rules: Rules | None) -> Iterator[str]:
    classes, limit = {DEFAULT: ClassSettings(), **settings.classes}, settings.max_concurrent
    most_urgent = min(each.priority for each in classes.values())
    reserved = [each.reserved for each in classes.values()]
    for name, each in classes.items():
        table, by_others = f"[classes.{name}]", sum(reserved) - each.reserved
        if each.preemptible and each.priority == most_urgent:
            yield f"{table} preemptible has no effect: no class has a lower number as its priority."
        if each.max_queue == 0 and each.queue_timeout is not None:
            yield f"{table} queue_timeout has no effect, since its max_queue is 0."
        if each.reserved and len(classes) == 1:
            yield f"{table} reserved has no effect, since there is no other class."
        elif limit is not None and each.reserved > limit:
            yield f"{table} reserved is above {PREFIX}MAX_CONCURRENT, so no other class can run."
        elif each.max_concurrent and each.reserved > each.max_concurrent:
            yield f"{table} reserved is above its max_concurrent, so it cannot use them all."
        if limit is not None and max(reserved) <= limit <= by_others:
            yield f"{table} may never run: the others reserve all {limit} permits."
        elif limit is None and rules and rules.max_concurrent <= by_others:
            verb = "starts at" if rules.finds_limit else "is"
            yield (
                f"{table} is left no permit: the others reserve {by_others}, and the "
                f"limit {verb} {rules.max_concurrent}. Set {PREFIX}MAX_CONCURRENT."
            )
