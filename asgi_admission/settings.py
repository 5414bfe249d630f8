"""Every setting: `ADMISSION_<NAME>` in the environment, or a keyword, which wins."""

import difflib
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from . import forms
from .gate.rules import PolicyName
from .routes import DEFAULT_EXEMPT

PREFIX = "ADMISSION_"

_choice = BeforeValidator(forms.choice)
_whole = BeforeValidator(forms.whole_number)
_DURATION = "such as 30, 30s, 500ms or 2m"
_ROUTES = "routes with commas between them, such as POST /v1/*, GET /stream"

# A description completes the sentence "It accepts ...".
Limit = Annotated[int | None, _whole, Field(ge=1, description="a whole number, 1 or more")]
Duration = Annotated[
    float, BeforeValidator(forms.duration), Field(ge=0, description=f"a duration, {_DURATION}")
]
Timeout = Annotated[
    float,
    BeforeValidator(forms.duration),
    Field(gt=0, description=f"a duration above zero, {_DURATION}"),
]
Bytes = Annotated[
    int,
    BeforeValidator(forms.size),
    Field(gt=0, description="a size above zero, such as 1048576, 512MiB or 1.5 GB"),
]
Switch = Annotated[bool, _choice, Field(description="true or false")]
Header = Annotated[
    str | None, BeforeValidator(forms.header_name), Field(description="the name of an HTTP header")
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
        BeforeValidator(forms.routes),
        Field(min_length=1, description=_ROUTES),
    ] = None
    exempt_routes: Annotated[
        tuple[str, ...], BeforeValidator(forms.routes), Field(description=_ROUTES)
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
        BeforeValidator(forms.log_target),
        Field(description="stderr, stdout, logging or the path of a file"),
    ] = "stderr"
    log_format: Annotated[Literal["json", "text"], _choice, Field(description="json or text")] = (
        "json"
    )
    policy: Annotated[
        PolicyName, _choice, Field(description="fifo, shortest_first, priority, fair or adaptive")
    ] = "fifo"
    starvation_timeout: Duration = 120.0
    deadlines: Switch = True
    priority_header: Header = None
    tenant_header: Header = None
    tenant_max_concurrent: Limit = None
    tenant_weights: Annotated[
        dict[str, float] | None,
        BeforeValidator(forms.weights),
        Field(description="a weight above zero for each tenant, once, such as gold=4,free=1"),
    ] = None
    token_budget: Limit = None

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


def origin(name: str, keywords: Mapping[str, object]) -> str | None:
    """Where a setting's value came from, unless it is the default."""
    if name in _cleaned(keywords):
        return "keyword"
    return "environment" if name in _cleaned(_environment()) else None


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
    names = sorted(os.environ, key=lambda name: name == forms.folded(name).upper())
    return {
        folded.removeprefix(PREFIX.lower()): os.environ[name]
        for name in names
        if (folded := forms.folded(name.lstrip("\ufeff"))).startswith(PREFIX.lower())
    }


def _cleaned(values: Mapping[str, object]) -> dict[str, Any]:
    cleaned = {}
    for name, value in values.items():
        if isinstance(value, str | os.PathLike):
            value = forms.unquoted(os.fspath(value)) or None
        if value is not None:
            cleaned[forms.folded(name)] = value
    return cleaned


def _nearest(name: str) -> str:
    return difflib.get_close_matches(name, Settings.model_fields, n=1, cutoff=0)[0]


def _problem(name: str, value: object, is_keyword: bool) -> str:
    field = Settings.model_fields.get(name)
    if field is None:
        return f"The keyword {name} is not a setting. The nearest is {_nearest(name)}."
    variable = PREFIX + name.upper()
    subject = f"The keyword {name} ({variable})" if is_keyword else variable
    return f"{subject} is {value!r}. It accepts {field.description}."
