"""The kinds of value that settings take, and the tables for one class and for one tenant."""

from typing import Annotated, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ..gate.rules import PolicyName
from . import units
from .keys import HOW_TO_DIGEST

choice = BeforeValidator(units.choice)
whole = BeforeValidator(units.whole_number)
size = BeforeValidator(units.size)
duration = BeforeValidator(units.duration)
SIZE = "such as 1048576, 512MiB or 1.5 GB"
DURATION = "such as 30, 30s, 500ms or 2m"
ROUTES = "routes with commas between them, such as POST /v1/*, GET /stream"

# A description completes the sentence "It accepts ...".
Limit = Annotated[int | None, whole, Field(ge=1, description="a whole number, 1 or more")]
Count = Annotated[int, whole, Field(description="a whole number, 0 or more")]
OptionalCount = Annotated[int | None, whole, Field(description="a whole number, 0 or more")]
Duration = Annotated[float, duration, Field(ge=0, description=f"a duration, {DURATION}")]
OptionalDuration = Annotated[
    float | None, duration, Field(ge=0, description=f"a duration, {DURATION}")
]
Timeout = Annotated[float, duration, Field(gt=0, description=f"a duration above zero, {DURATION}")]
OptionalTimeout = Annotated[
    float | None, duration, Field(gt=0, description=f"a duration above zero, {DURATION}")
]
Bytes = Annotated[int, size, Field(gt=0, description=f"a size above zero, {SIZE}")]
OptionalBytes = Annotated[int | None, size, Field(gt=0, description=f"a size above zero, {SIZE}")]
Switch = Annotated[bool, choice, Field(description="true or false")]
Header = Annotated[
    str | None, BeforeValidator(units.header_name), Field(description="the name of an HTTP header")
]
OptionalRoutes = Annotated[
    tuple[str, ...] | None, BeforeValidator(units.routes), Field(min_length=1, description=ROUTES)
]
Names = Annotated[
    tuple[str, ...] | None,
    BeforeValidator(units.names),
    Field(min_length=1, description='one name or more, such as ["a", "b"]'),
]

_TABLE = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)


def one_of(choices: object) -> str:
    *others, last = map(str, get_args(choices))
    return f"{', '.join(others)} or {last}"


class ClassSettings(BaseModel):
    """`[classes.NAME]`. None stands for what is omitted. Names and values are in lower case."""

    model_config = _TABLE

    routes: OptionalRoutes = None
    models: Names = None
    tenants: Names = None
    service_tiers: Names = None
    headers: Annotated[
        dict[str, str] | None,
        BeforeValidator(units.header_values),
        Field(
            min_length=1,
            description='a value for each header, such as { x-kind = "batch" }. For a header that '
            f"holds a credential it accepts only a digest; {HOW_TO_DIGEST}",
        ),
    ] = None
    priority: Annotated[
        int, BeforeValidator(units.integer), Field(description="a whole number; lower goes first")
    ] = 0
    reserved: Count = 0
    max_concurrent: OptionalCount = None
    max_queue: OptionalCount = None
    queue_timeout: OptionalDuration = None
    cache_wait: OptionalDuration = None
    policy: Annotated[PolicyName | None, choice, Field(description=one_of(PolicyName))] = None
    ttft_target: OptionalTimeout = None
    tpot_target: OptionalTimeout = None
    preemptible: Switch = False

    @property
    def has_conditions(self) -> bool:
        return any((self.routes, self.models, self.tenants, self.service_tiers, self.headers))


class TenantSettings(BaseModel):
    """`[tenants.NAME]`. None stands for what is omitted."""

    model_config = _TABLE

    keys: Annotated[
        tuple[str, ...],
        BeforeValidator(units.digests),
        Field(description=f'only digests, such as ["key-3f9a0c1b22de"]; {HOW_TO_DIGEST}'),
    ] = ()
    weight: Annotated[
        float | None, BeforeValidator(units.number), Field(gt=0, description="a number above zero")
    ] = None
    max_concurrent: OptionalCount = None
    tokens_per_minute: Limit = None


TABLES: dict[str, type[BaseModel]] = {"classes": ClassSettings, "tenants": TenantSettings}
