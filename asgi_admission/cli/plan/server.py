"""The logged server as its `started` line describes it, and the setups to try on it."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any
from unittest import mock

import msgspec

from ...config.classes import Classifier
from ...config.settings import Settings, SettingsError
from ...config.shown import shown
from ...engines.base import Capacity, Engine
from ...engines.link import EngineLink
from ...startup.rules import rules_of
from ...telemetry.entries import Notice
from ...telemetry.log import Log
from ...telemetry.sinks import StandardStream
from .excerpt import Visit
from .model import UNLIMITED, Sizes

_USUAL_SEATS = 256  # vLLM's default
# The settings that bear on a replay.
_REPLAYED = (
    *("max_concurrent", "max_queue", "queue_timeout", "policy", "overload", "starvation_timeout"),
    *("ttft_target", "tpot_target", "deadlines", "token_budget", "classes", "tenants"),
    *("tenant_max_concurrent", "tenant_weights", "cache_tokens", "cache_wait", "cached_weight"),
)
_CONDITIONS = ("routes", "models", "tenants", "service_tiers", "headers")
_Size = Annotated[int, msgspec.Meta(ge=0, le=UNLIMITED)] | None


class _EngineLine(msgspec.Struct):
    batch_size: _Size = None
    data_parallel_size: _Size = None
    kv_cache_tokens: _Size = None
    prefix_cache_tokens: _Size = None
    cache_block: _Size = None


def settings_of(**keywords: Any) -> Settings:
    """Switched on, and whatever the environment of this command says."""
    with mock.patch.dict(os.environ, clear=True):
        return Settings(**keywords, observe=False)


class Setup:
    """Settings on an engine. With no `engine` to size them by, there is no gate."""

    def __init__(self, name: str, settings: Settings, engine: EngineLink | None) -> None:
        self.name, self.settings, self._engine = name, settings, engine
        self.rules = rules_of(settings, engine, watches_memory=False) if engine else None
        self._classifier = Classifier(settings)
        own, usual = shown(settings), shown(settings_of())
        self.changes = {each: own[each] for each in _REPLAYED if own[each] != usual[each]}

    def with_limit(self, count: int) -> "Setup":
        settings = self.settings.model_copy(update={"max_concurrent": count})
        return Setup(f"MAX_CONCURRENT={count}", settings, self._engine)

    def tenant_of(self, visit: Visit) -> str:
        return self._classifier.tenant_of(visit.tenant)

    def class_of(self, visit: Visit) -> str:
        """As logged, if that class goes by what the log does not have."""
        logged = self.settings.classes.get(visit.request_class)
        if logged and (logged.headers or logged.service_tiers or not logged.has_conditions):
            return visit.request_class
        scope, tenant = {"method": "POST", "path": visit.path}, self.tenant_of(visit)
        return self._classifier.class_of(scope, lambda _: None, visit.model, tenant, None)


class Server:
    def __init__(self, started: Notice | None) -> None:
        try:
            told = msgspec.convert(started and started.engine, _EngineLine, strict=False)
        except msgspec.ValidationError:
            told = _EngineLine()
        self.chosen, self._in_force = _logged_settings(started)
        mirrored = self.chosen and self.chosen.cache_tokens
        cache = told.prefix_cache_tokens or (mirrored if isinstance(mirrored, int) else UNLIMITED)
        ranks = told.data_parallel_size or 1
        self.knows_seats = bool(told.batch_size)
        of_a_rank = told.batch_size or _USUAL_SEATS, told.kv_cache_tokens or cache, cache
        self.sizes = Sizes(*(ranks * each for each in of_a_rank))

        self._engine = EngineLink(Engine(), Log(StandardStream("stderr")))
        self._engine.engine.is_apart = True  # as with the proxy, its own queue is not read
        self._engine.capacity = Capacity(
            *(told.batch_size or 0, ranks, 1),
            *(told.kv_cache_tokens, told.prefix_cache_tokens, told.cache_block or 1),
        )
        self.bare = Setup("bare", settings_of(), None)

    def assumes(self, sizes: Sizes) -> bool:
        """Whether nothing in the log speaks for that number of seats."""
        return not self.knows_seats and sizes == self.sizes

    def setups(self, configs: Mapping[str, Settings]) -> list[Setup]:
        logged = Setup("logged settings", self.chosen or settings_of(), self._engine)
        return [
            Setup("defaults", settings_of(), self._engine),
            *([logged] if logged.changes else []),
            *(Setup(name, settings, self._engine) for name, settings in configs.items()),
        ]

    def as_it_ran(self, visits: Sequence[Visit]) -> Setup:
        """A gate that held nobody, as under `OBSERVE`, is as good as none."""
        if all(each.started and each.started - each.arrived < 0.001 for each in visits):
            return Setup("modelled", settings_of(), None)
        busiest = max(each.peak_in_flight for each in visits)
        settings = self._in_force or settings_of(max_concurrent=busiest or None)
        return Setup("modelled", settings, self._engine)


def _logged_settings(started: Notice | None) -> tuple[Settings | None, Settings | None]:
    """Those that its operator chose; and those in force, with that release's defaults."""
    if started is None or started.settings is None:
        return None, None
    sources, values = started.sources or {}, dict(started.settings)
    if "observe" in values and sources.get("max_concurrent") == "default":
        values.pop("max_concurrent", None)  # in such a release, only where the search began
    try:
        # The log has each request's class and tenant, and hides some of what led to them.
        for kind, hidden in (("classes", _CONDITIONS), ("tenants", ("keys",))):
            values[kind] = {
                name: {key: value for key, value in table.items() if key not in hidden}
                for name, table in values.get(kind, {}).items()
                if name != "(omitted)"
            }
        own = {name: values.get(name) for name in _REPLAYED if sources.get(name) != "engine"}
        chosen = {name: own[name] for name in own if sources.get(name, "default") != "default"}
        return settings_of(**chosen), settings_of(**own)
    except (SettingsError, AttributeError):
        return None, None
