"""Every setting: a keyword, `ADMISSION_<NAME>` in the environment, or a line of the file."""

import functools
import operator
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from ..gate.rules import DEFAULT, PolicyName
from . import units
from .fields import (
    DURATION,
    POLICIES,
    ROUTES,
    SIZE,
    TABLES,
    Bytes,
    ClassSettings,
    Count,
    Duration,
    Header,
    Limit,
    OptionalBytes,
    OptionalDuration,
    OptionalRoutes,
    OptionalTimeout,
    Switch,
    TenantSettings,
    Timeout,
    choice,
    size,
    whole,
)
from .keys import HOW_TO_DIGEST, is_credential_header, looks_like_key, without_keys
from .routes import DEFAULT_EXEMPT
from .sources import PREFIX, Place, SettingsError, Sources, misspelt_variables

__all__ = [
    "PREFIX",
    "ClassSettings",
    "Settings",
    "SettingsError",
    "TenantSettings",
    "load_classify",
    "origins",
    "unknown_variables",
]

_NEVER_SHOWN = ("shared", "admin_token", "consumers", "keys", "tenants", "headers")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, frozen=True, extra="forbid", validate_default=False
    )

    config: Annotated[str | None, Field(description="the path of a TOML file")] = None
    observe: Switch = False
    max_concurrent: Limit = None
    max_queue: Count = 16384
    queue_timeout: OptionalDuration = None
    reject_status: Annotated[Literal[503, 429], whole, Field(description="503 or 429")] = 503
    routes: OptionalRoutes = None
    exempt_routes: Annotated[
        tuple[str, ...], BeforeValidator(units.routes), Field(description=ROUTES)
    ] = DEFAULT_EXEMPT
    on_disconnect: Annotated[
        Literal["auto", "cancel", "wait", "release"],
        choice,
        Field(description="auto, cancel, wait or release"),
    ] = "auto"
    disconnect_grace: Duration = 1.0
    max_body: Bytes = 128 << 20
    max_buffered: Bytes = 512 << 20
    body_timeout: Timeout = 60.0
    send_timeout: Timeout = 60.0
    stall_warning: Timeout = 120.0
    run_timeout: OptionalTimeout = None
    keepalive: OptionalTimeout = None
    drain_on_sigterm: Switch = True
    log: Annotated[
        str,
        BeforeValidator(units.log_target),
        Field(description="stderr, stdout, logging or the path of a file"),
    ] = "stderr"
    log_format: Annotated[Literal["json", "text"], choice, Field(description="json or text")] = (
        "json"
    )
    log_client: Switch = False
    policy: Annotated[PolicyName, choice, Field(description=POLICIES)] = "adaptive"
    overload: Annotated[Literal["auto", "off"], choice, Field(description="auto or off")] = "auto"
    ttft_target: OptionalTimeout = None
    tpot_target: OptionalTimeout = None
    starvation_timeout: Duration = 120.0
    deadlines: Switch = True
    priority_header: Header = None
    tenant_header: Header = None
    tenant_max_concurrent: Limit = None
    tenant_weights: Annotated[
        dict[str, float] | None,
        BeforeValidator(units.weights),
        Field(description="a weight above zero for each tenant, once, such as gold=4,free=1"),
    ] = None
    classes: dict[str, ClassSettings] = {}  # in the order in which they are tried
    tenants: dict[str, TenantSettings] = {}
    classify: Annotated[
        str | None,
        BeforeValidator(units.function_name),
        Field(description="module:function, such as my_app.hooks:classify"),
    ] = None
    cache_tokens: Annotated[
        int | Literal["off"] | None,
        BeforeValidator(units.tokens_or_off),
        Field(description="a number of tokens, such as 500000, 500k or 1.5M, or off"),
    ] = None
    cache_wait: OptionalDuration = None
    cached_weight: Annotated[
        float, BeforeValidator(units.number), Field(le=1, description="a number from 0 to 1")
    ] = 0.1
    token_budget: Limit = None
    memory: Annotated[
        Literal["off", "nvml", "mlx"], choice, Field(description="off, nvml or mlx")
    ] = "off"
    headroom: Annotated[int, size, Field(description=f"a size, {SIZE}")] = 1 << 30
    model: Annotated[
        str | None, Field(description="a config.json, its folder or a cached hub name")
    ] = None
    kv_bytes_per_token: OptionalBytes = None
    request_memory: OptionalBytes = None
    consumers: Annotated[
        str | dict[str, Any] | None,
        Field(repr=False, description="the path of a TOML file, or [consumers.NAME] tables"),
    ] = None
    shared: Annotated[
        SecretStr | None,
        BeforeValidator(units.store_url),
        Field(
            description="file:///dir, redis://host:port/db, rediss://host:port/db or "
            "redis+sentinel://host:port,host:port/service/db"
        ),
    ] = None
    pool: Annotated[str, Field(max_length=100, description="a name of up to 100 characters")] = (
        "default"
    )
    shared_fallback: Annotated[
        Literal["local", "reject"], choice, Field(description="local or reject")
    ] = "local"
    shared_lease: Annotated[
        float,
        BeforeValidator(units.duration),
        Field(ge=0.1, description=f"a duration of 100ms or more, {DURATION}"),
    ] = 10.0
    admin_prefix: Annotated[
        str,
        BeforeValidator(units.path_prefix),
        Field(description="a path such as /admission, or off"),
    ] = "/admission"
    admin_token: Annotated[
        SecretStr | None,
        BeforeValidator(units.bearer_token),
        Field(description="printable ASCII characters with no spaces"),
    ] = None

    def __init__(self, **keywords: Any) -> None:
        sources = Sources(type(self), keywords)
        try:
            super().__init__(**sources.values)
            problems = list(self._conflicts(sources))
        except ValidationError as error:
            locations = (tuple(map(str, problem["loc"])) for problem in error.errors())
            places = dict.fromkeys(at[: 3 if at[0] in TABLES else 1] for at in locations)
            problems = [self._problem(place, sources) for place in places]
        if problems:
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
        # `Sources` has merged them: the stock ones insist on JSON for lists, and merge weights.
        return (init_settings,)

    @classmethod
    def _problem(cls, place: Place, sources: Sources) -> str:
        field = TABLES.get(place[0], cls).model_fields.get(place[-1])
        if field is None:
            return sources.unknown(place)
        value = functools.reduce(operator.getitem, place, sources.values)
        shown = "not usable" if place[-1] in _NEVER_SHOWN else without_keys(repr(value))
        return f"{sources.describe(place)} is {shown}. It accepts {field.description}."

    def _conflicts(self, sources: Sources) -> Iterator[str]:
        is_key = functools.partial(looks_like_key, may_be_an_id=self.names_tenants)
        advice = f"Use its digest; {HOW_TO_DIGEST}. If it is an id, set TENANT_HEADER or CLASSIFY."
        for name, each in self.classes.items():
            if any(map(is_key, each.tenants or ())):
                subject = sources.describe(("classes", name, "tenants"))
                yield f"{subject} holds what looks like an API key. {advice}"
        owners = {name: name for name in self.tenants}
        for name, tenant in self.tenants.items():
            if is_key(name):
                subject = sources.describe(("tenants", name))
                yield f"{subject} is named by what looks like an API key. {advice}"
            if name == DEFAULT and tenant.keys:
                subject = sources.describe(("tenants", name, "keys"))
                yield f"{subject} cannot be set: that table is for each tenant that is not listed."
            for key in tenant.keys:
                if (owner := owners.setdefault(key, name)) != name:
                    subject = sources.describe(("tenants", name, "keys"))
                    yield (
                        f"{subject} holds {key}, which is already the tenant "
                        f"{without_keys(owner)}. A key belongs to one tenant."
                    )


def origins(keywords: Mapping[str, object]) -> dict[str, str]:
    """Where each setting's value came from, unless it is the default. It reads the file.

    For classes and tenants, this is the strongest source that has a part in them.
    """
    found = Sources(Settings, keywords).origins
    return {name: found[name,] for name in Settings.model_fields if (name,) in found}


def unknown_variables() -> list[str]:
    """A warning for each `ADMISSION_*` that is no setting."""
    return [
        f"{wrong} is not a setting, and is ignored. The nearest is {right}."
        for wrong, right in misspelt_variables(Settings.model_fields)
    ]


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
