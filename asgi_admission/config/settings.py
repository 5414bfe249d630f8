"""Every setting: `ADMISSION_<NAME>` in the environment, or a keyword, which wins."""

import difflib
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from ..scheduler.rules import PolicyName
from . import units
from .routes import DEFAULT_EXEMPT

PREFIX = "ADMISSION_"

_choice = BeforeValidator(units.choice)
_whole = BeforeValidator(units.whole_number)
_size = BeforeValidator(units.size)
_SIZE = "such as 1048576, 512MiB or 1.5 GB"
_SECRETS = ("shared", "admin_token")
_DURATION = "such as 30, 30s, 500ms or 2m"
_ROUTES = "routes with commas between them, such as POST /v1/*, GET /stream"

# A description completes the sentence "It accepts ...".
Limit = Annotated[int | None, _whole, Field(ge=1, description="a whole number, 1 or more")]
Duration = Annotated[
    float, BeforeValidator(units.duration), Field(ge=0, description=f"a duration, {_DURATION}")
]
Timeout = Annotated[
    float,
    BeforeValidator(units.duration),
    Field(gt=0, description=f"a duration above zero, {_DURATION}"),
]
OptionalTimeout = Annotated[
    float | None,
    BeforeValidator(units.duration),
    Field(gt=0, description=f"a duration above zero, {_DURATION}"),
]
Bytes = Annotated[int, _size, Field(gt=0, description=f"a size above zero, {_SIZE}")]
OptionalBytes = Annotated[int | None, _size, Field(gt=0, description=f"a size above zero, {_SIZE}")]
Switch = Annotated[bool, _choice, Field(description="true or false")]
Header = Annotated[
    str | None, BeforeValidator(units.header_name), Field(description="the name of an HTTP header")
]


class SettingsError(ValueError):
    """Its message names each bad setting and what it accepts."""


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, frozen=True, extra="forbid", validate_default=False
    )

    max_concurrent: Limit = None
    max_queue: Annotated[int, _whole, Field(description="a whole number, 0 or more")] = 1024
    queue_timeout: Duration = 600.0
    reject_status: Annotated[Literal[503, 429], _whole, Field(description="503 or 429")] = 503
    routes: Annotated[
        tuple[str, ...] | None,
        BeforeValidator(units.routes),
        Field(min_length=1, description=_ROUTES),
    ] = None
    exempt_routes: Annotated[
        tuple[str, ...], BeforeValidator(units.routes), Field(description=_ROUTES)
    ] = DEFAULT_EXEMPT
    on_disconnect: Annotated[
        Literal["auto", "cancel", "wait", "release"],
        _choice,
        Field(description="auto, cancel, wait or release"),
    ] = "auto"
    disconnect_grace: Duration = 1.0
    max_body: Bytes = 128 << 20
    max_buffered: Bytes = 512 << 20
    body_timeout: Timeout = 60.0
    send_timeout: Timeout = 60.0
    stall_warning: Timeout = 120.0
    drain_on_sigterm: Switch = True
    log: Annotated[
        str,
        BeforeValidator(units.log_target),
        Field(description="stderr, stdout, logging or the path of a file"),
    ] = "stderr"
    log_format: Annotated[Literal["json", "text"], _choice, Field(description="json or text")] = (
        "json"
    )
    policy: Annotated[
        PolicyName, _choice, Field(description="fifo, shortest_first, priority, fair or adaptive")
    ] = "fifo"
    overload: Annotated[Literal["auto", "off"], _choice, Field(description="auto or off")] = "auto"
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
    token_budget: Limit = None
    memory: Annotated[
        Literal["off", "nvml", "mlx"], _choice, Field(description="off, nvml or mlx")
    ] = "off"
    headroom: Annotated[int, _size, Field(description=f"a size, {_SIZE}")] = 1 << 30
    model: Annotated[
        str | None, Field(description="a config.json, its folder or a cached hub name")
    ] = None
    kv_bytes_per_token: OptionalBytes = None
    request_memory: OptionalBytes = None
    consumers: Annotated[str | None, Field(description="the path of a TOML file")] = None
    shared: Annotated[
        SecretStr | None,
        BeforeValidator(units.store_url),
        Field(description="file:///dir, redis://host:port/db or rediss://host:port/db"),
    ] = None
    pool: Annotated[str, Field(max_length=100, description="a name of up to 100 characters")] = (
        "default"
    )
    shared_fallback: Annotated[
        Literal["local", "reject"], _choice, Field(description="local or reject")
    ] = "local"
    shared_lease: Annotated[
        float,
        BeforeValidator(units.duration),
        Field(ge=0.1, description=f"a duration of 100ms or more, {_DURATION}"),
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
        given = _cleaned(keywords)
        try:
            super().__init__(**given)
        except ValidationError as error:
            values = {**_cleaned(_environment()), **given}
            names = dict.fromkeys(str(problem["loc"][0]) for problem in error.errors())
            problems = (_problem(name, values[name], name in given) for name in names)
            raise SettingsError("\n".join(problems)) from None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # The stock source insists on JSON for lists, and would merge a keyword's weights.
        wanted = cls.model_fields.keys() - init_settings().keys()
        values = {name: v for name, v in _cleaned(_environment()).items() if name in wanted}
        return init_settings, InitSettingsSource(settings_cls, values)


def origins(keywords: Mapping[str, object]) -> dict[str, str]:
    """Where each setting's value came from, unless it is the default."""
    found = dict.fromkeys(_cleaned(_environment()), "environment")
    found |= dict.fromkeys(_cleaned(keywords), "keyword")
    return {name: found[name] for name in Settings.model_fields if name in found}


def unknown_variables() -> list[str]:
    """A warning for each `ADMISSION_*` that is no setting."""
    return [
        f"{PREFIX}{name.upper()} is not a setting, and is ignored. "
        f"The nearest is {PREFIX}{_nearest(name).upper()}."
        for name in _environment()
        if name not in Settings.model_fields
    ]


def _environment() -> dict[str, str]:
    # Of two spellings of one name, the documented one comes last and wins.
    names = sorted(os.environ, key=lambda name: name == units.folded(name).upper())
    return {
        folded.removeprefix(PREFIX.lower()): os.environ[name]
        for name in names
        if (folded := units.folded(name.lstrip("\ufeff"))).startswith(PREFIX.lower())
    }


def _cleaned(values: Mapping[str, object]) -> dict[str, Any]:
    cleaned = {}
    for name, value in values.items():
        if isinstance(value, SecretStr):
            value = value.get_secret_value()
        if isinstance(value, str | os.PathLike):
            value = units.unquoted(os.fspath(value)) or None
        if value is not None:
            cleaned[units.folded(name)] = value
    return cleaned


def _nearest(name: str) -> str:
    return difflib.get_close_matches(name, Settings.model_fields, n=1, cutoff=0)[0]


def _problem(name: str, value: object, is_keyword: bool) -> str:
    field = Settings.model_fields.get(name)
    if field is None:
        return f"The keyword {name} is not a setting. The nearest is {_nearest(name)}."
    variable = PREFIX + name.upper()
    subject = f"The keyword {name} ({variable})" if is_keyword else variable
    shown = "not usable" if name in _SECRETS else repr(value)
    return f"{subject} is {shown}. It accepts {field.description}."
