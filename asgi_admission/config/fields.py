"""The kinds of value that settings take, and the tables for one class and for one tenant."""

from collections.abc import Callable
from typing import Annotated, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator

from ..gate.rules import PolicyName
from . import units
from .keys import HOW_TO_DIGEST

SIZE = "such as 1048576, 512MiB or 1.5 GB"
DURATION = "such as 30, 30s, 500ms or 2m"
LOG_TARGETS = "stderr, stdout, logging or the path of a file"


def accepts(what: str, read: Callable[[object], object] = lambda value: value) -> WrapValidator:
    """Reads a value before its type and bounds are checked. If any of that fails, the error is
    `what`, which completes the sentence "It accepts ..." and never holds the value."""

    def validate(value: object, check: Callable[[object], object]) -> object:
        try:
            return check(read(value))
        except ValueError:
            raise ValueError(what) from None

    return WrapValidator(validate)


def one_of(choices: object) -> str:
    *others, last = get_args(choices)
    return f"{', '.join(others)} or {last}"


choice = BeforeValidator(units.choice)
Limit = Annotated[int, Field(ge=1), accepts("a whole number, 1 or more", units.whole_number)]
Count = Annotated[int, accepts("a whole number, 0 or more", units.whole_number)]
Duration = Annotated[float, Field(ge=0), accepts(f"a duration, {DURATION}", units.duration)]
Timeout = Annotated[
    float, Field(gt=0), accepts(f"a duration above zero, {DURATION}", units.duration)
]
Bytes = Annotated[int, Field(gt=0), accepts(f"a size above zero, {SIZE}", units.size)]
Switch = Annotated[bool, accepts("true or false", units.choice)]
Header = Annotated[str, accepts("the name of an HTTP header", units.header_name)]
routes = accepts("routes with commas between them, such as POST /v1/*, GET /stream", units.routes)
SomeRoutes = Annotated[tuple[str, ...], Field(min_length=1), routes]
Names = Annotated[
    tuple[str, ...],
    Field(min_length=1),
    accepts('one name or more, such as ["a", "b"]', units.names),
]
_HEADER_VALUES = (
    'a value for each header, such as { x-kind = "batch" }. For a header that holds a credential '
    f"it accepts only a digest; {HOW_TO_DIGEST}"
)
_DIGESTS = f'only digests, such as ["key-3f9a0c1b22de"]; {HOW_TO_DIGEST}'

_TABLE = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)


class ClassSettings(BaseModel):
    """`[classes.NAME]`. None stands for what is omitted. Names and values are in lower case."""

    model_config = _TABLE

    routes: SomeRoutes | None = None
    models: Names | None = None
    tenants: Names | None = None
    service_tiers: Names | None = None
    headers: Annotated[
        dict[str, str] | None, Field(min_length=1), accepts(_HEADER_VALUES, units.header_values)
    ] = None
    priority: Annotated[int, accepts("a whole number; lower goes first", units.integer)] = 0
    reserved: Count = 0
    max_concurrent: Count | None = None
    max_queue: Count | None = None
    queue_timeout: Duration | None = None
    cache_wait: Duration | None = None
    policy: Annotated[PolicyName | None, accepts(one_of(PolicyName), units.choice)] = None
    ttft_target: Timeout | None = None
    tpot_target: Timeout | None = None
    preemptible: Switch = False

    @property
    def has_conditions(self) -> bool:
        return any((self.routes, self.models, self.tenants, self.service_tiers, self.headers))


class TenantSettings(BaseModel):
    """`[tenants.NAME]`. None stands for what is omitted."""

    model_config = _TABLE

    keys: Annotated[tuple[str, ...], accepts(_DIGESTS, units.digests)] = ()
    weight: Annotated[float | None, Field(gt=0), accepts("a number above zero", units.number)] = (
        None
    )
    max_concurrent: Count | None = None
    tokens_per_minute: Limit | None = None


TABLES: dict[str, type[BaseModel]] = {"classes": ClassSettings, "tenants": TenantSettings}
