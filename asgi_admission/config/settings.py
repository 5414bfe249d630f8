"""Every setting: a keyword, `ADMISSION_<NAME>` in the environment, or a line of the file."""

import functools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from ..gate.rules import DEFAULT, PolicyName
from . import fields, units
from .fields import TABLES, Bytes, Count, Duration, Limit, Switch, Timeout, accepts, choice
from .keys import HOW_TO_DIGEST, is_credential_header, looks_like_key, without_keys
from .routes import DEFAULT_EXEMPT
from .sources import PREFIX, KeyPath, SettingsError, Sources, misspelt_variables

__all__ = ["PREFIX", "Settings", "SettingsError", "load_classify", "unknown_variables"]

_NEVER_SHOWN = ("shared", "admin_token", "consumers", "keys", "tenants", "headers")
_WEIGHTS = "a weight above zero for each tenant, once, such as gold=4,free=1"
_STORES = (
    "file:///dir, redis://host:port/db, rediss://host:port/db or "
    "redis+sentinel://host:port,host:port/service/db"
)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, frozen=True, extra="forbid", validate_default=False
    )

    config: Annotated[str | None, accepts("the path of a TOML file")] = None
    observe: Switch = False
    max_concurrent: Limit | None = None
    max_queue: Count = 16384
    queue_timeout: Duration | None = None
    reject_status: Annotated[Literal[503, 429], accepts("503 or 429", units.whole_number)] = 503
    routes: fields.SomeRoutes | None = None
    exempt_routes: Annotated[tuple[str, ...], fields.routes] = DEFAULT_EXEMPT
    on_disconnect: Annotated[Literal["auto", "cancel", "wait", "release"], choice] = "auto"
    disconnect_grace: Duration = 1.0
    max_body: Bytes = 128 << 20
    max_buffered: Bytes = 512 << 20
    body_timeout: Timeout = 60.0
    send_timeout: Timeout = 60.0
    stall_warning: Timeout = 120.0
    run_timeout: Timeout | None = None
    keepalive: Timeout | None = None
    drain_on_sigterm: Switch = True
    log: Annotated[str, accepts(fields.LOG_TARGETS, units.log_target)] = "stderr"
    log_format: Annotated[Literal["json", "text"], choice] = "json"
    log_client: Switch = False
    policy: Annotated[PolicyName, choice] = "adaptive"
    overload: Annotated[Literal["auto", "off"], choice] = "auto"
    ttft_target: Timeout | None = None
    tpot_target: Timeout | None = None
    starvation_timeout: Duration = 120.0
    deadlines: Switch = True
    priority_header: fields.Header | None = None
    tenant_header: fields.Header | None = None
    tenant_max_concurrent: Limit | None = None
    tenant_weights: Annotated[dict[str, float] | None, accepts(_WEIGHTS, units.weights)] = None
    classes: dict[str, fields.ClassSettings] = {}  # in the order in which they are tried
    tenants: dict[str, fields.TenantSettings] = {}
    classify: Annotated[
        str | None, accepts("module:function, such as my_app.hooks:classify", units.function_name)
    ] = None
    cache_tokens: Annotated[
        int | Literal["off"] | None,
        accepts("a number of tokens, such as 500000, 500k or 1.5M, or off", units.tokens_or_off),
    ] = None
    cache_wait: Duration | None = None
    cached_weight: Annotated[float, Field(le=1), accepts("a number from 0 to 1", units.number)] = (
        0.1
    )
    token_budget: Limit | None = None
    memory: Annotated[Literal["off", "nvml", "mlx"], choice] = "off"
    headroom: Annotated[int, accepts(f"a size, {fields.SIZE}", units.size)] = 1 << 30
    model: Annotated[str | None, accepts("a config.json, its folder or a cached hub name")] = None
    kv_bytes_per_token: Bytes | None = None
    request_memory: Bytes | None = None
    consumers: Annotated[
        str | dict[str, Any] | None, accepts("the path of a TOML file, or [consumers.NAME] tables")
    ] = Field(None, repr=False)
    shared: Annotated[SecretStr | None, accepts(_STORES, units.store_url)] = None
    pool: Annotated[str, Field(max_length=100), accepts("up to 100 characters")] = "default"
    shared_fallback: Annotated[Literal["local", "reject"], choice] = "local"
    shared_lease: Annotated[
        float, Field(ge=0.1), accepts(f"100ms or more, {fields.DURATION}", units.duration)
    ] = 10.0
    admin_prefix: Annotated[
        str, accepts("a path such as /admission, or off", units.path_prefix)
    ] = "/admission"
    admin_token: Annotated[
        SecretStr | None, accepts("printable ASCII characters with no spaces", units.bearer_token)
    ] = None

    def __init__(self, **keywords: Any) -> None:
        if options := [name for name in keywords if name.startswith("_")]:  # the library's own
            places = f"keywords, {PREFIX}* variables and {PREFIX}CONFIG"
            raise SettingsError(f"{options[0]} is not supported. Settings come from {places}.")
        try:
            super().__init__(**keywords)
            errors, conflicts = [], list(self._conflicts())
        except ValidationError as error:
            errors, conflicts = error.errors(), []
        if errors or conflicts:  # out here, since pydantic's error holds the values
            sources = Sources(type(self), keywords)
            problems = [_problem(each, sources) for each in errors]
            problems += [f"{sources.describe(place)} {what}" for place, what in conflicts]
            raise SettingsError("\n".join(problems))

    def __hash__(self) -> int:
        return hash(tuple(value for _, value in self if not isinstance(value, dict)))

    @property
    def names_tenants(self) -> bool:
        """Whether a header or a hook may give a request any text at all as its tenant."""
        header = self.tenant_header
        return bool(self.classify or (header and not is_credential_header(header)))

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        tables = Sources(settings_cls, init_settings()).by_strength
        return tuple(InitSettingsSource(settings_cls, each) for each in tables)

    def _conflicts(self) -> Iterator[tuple[KeyPath, str]]:
        is_key = functools.partial(looks_like_key, may_be_an_id=self.names_tenants)
        a_key = (
            f"what looks like an API key. Use its digest; {HOW_TO_DIGEST}. "
            "If it is an id, set TENANT_HEADER or CLASSIFY."
        )
        for name, each in self.classes.items():
            tenants = ("classes", name, "tenants")
            if any(map(is_key, each.tenants or ())):
                yield tenants, f"holds {a_key}"
        owners = {name: name for name in self.tenants}
        for name, tenant in self.tenants.items():
            table, keys = ("tenants", name), ("tenants", name, "keys")
            if is_key(name):
                yield table, f"is named by {a_key}"
            if name == DEFAULT and tenant.keys:
                yield keys, "cannot be set: that table is for each tenant that is not listed."
            for key in tenant.keys:
                if (owner := owners.setdefault(key, name)) != name:
                    taken = f"holds {key}, which is already the tenant {without_keys(owner)}."
                    yield keys, f"{taken} A key belongs to one tenant."


def _problem(error: Any, sources: Sources) -> str:
    place = error["loc"]
    if (field := TABLES.get(place[0], Settings).model_fields.get(place[-1])) is None:
        return sources.unknown(place)
    value = "not usable" if place[-1] in _NEVER_SHOWN else repr(sources.written[place])
    accepted = error.get("ctx", {}).get("error") or fields.one_of(field.annotation)
    return f"{sources.describe(place)} is {without_keys(value)}. It accepts {accepted}."


def unknown_variables() -> list[str]:
    return list(misspelt_variables(Settings.model_fields))


def load_classify(name: str) -> Callable[..., Any]:
    """The function that `CLASSIFY` names. Raises SettingsError."""
    subject = f"{PREFIX}CLASSIFY is {name!r}"
    try:
        function: object = pkgutil.resolve_name(name)
    except Exception as error:
        module = name.partition(":")[0]
        is_absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(
            f"{error.name}."
        )
        raise SettingsError(
            f"{subject}, which cannot be loaded: {type(error).__name__}: {error}."
            + " Install the module, or add its folder to PYTHONPATH." * is_absent
        ) from error
    if not callable(function):
        raise SettingsError(f"{subject}, which is a {type(function).__name__}, not a function.")
    return function
