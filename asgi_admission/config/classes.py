"""Which tenant and which class a request belongs to."""

from collections.abc import Callable

from starlette.types import Scope

from ..gate.rules import DEFAULT
from .fields import ClassSettings
from .keys import (
    PROCESS_SECRET,
    has_address,
    is_credential_header,
    is_digest_or_address,
    key_digest,
    pseudonym,
)
from .routes import Routes
from .settings import Settings

Header = Callable[[bytes], bytes | None]  # by its name in lower case


class Classifier:
    """For one set of settings: `renewed` makes the next."""

    def __init__(self, settings: Settings, secret: bytes = PROCESS_SECRET) -> None:
        self.secret = secret
        of_classes = (name for each in settings.classes.values() for name in each.tenants or ())
        named = filter(is_digest_or_address, (*(settings.tenant_weights or ()), *of_classes))
        self._tenants = {name: name for name in (*named, *settings.tenants)}
        self._tenants |= {key: name for name, each in settings.tenants.items() for key in each.keys}
        self._shown: dict[str, str] = {}
        for name, tenant in list(self._tenants.items()):
            if name == tenant and has_address(name):
                self._hide(name)
        # A class with no condition is only for `classify` to name.
        self.classes = {
            name: Conditions(each, self.tenant_of)
            for name, each in settings.classes.items()
            if each.has_conditions
        }

    def renewed(self, settings: Settings, secret: bytes) -> "Classifier":
        """What was private stays so: requests under way may still have that name."""
        classifier = Classifier(settings, secret)
        for tenant in list(self._shown):
            classifier._hide(tenant)
        return classifier

    def tenant_of(self, name: str, is_private: bool = False) -> str:
        """The name that the gate knows it by: the settings' name for it, if they have one.

        Otherwise it is the name as it is, or a pseudonym if that is private or an address."""
        if (tenant := self._tenants.get(name.lower())) is None:
            return pseudonym(name, self.secret) if is_private or has_address(name) else name
        if is_private and tenant == name:  # only a request shows that a digest is a password's
            self._hide(name)
        return tenant

    def shown(self, tenant: str) -> str:
        """For the log, status and metrics. It differs where the settings' name is private."""
        return self._shown.get(tenant, tenant)

    def _hide(self, tenant: str) -> None:
        shown = self._shown[tenant] = pseudonym(tenant, self.secret)
        if self._tenants.get(tenant) == tenant:
            self._tenants[shown] = tenant

    def class_of(
        self,
        scope: Scope,
        header: Header,
        model: str | None,
        tenant: str | None,
        service_tier: str | None,
    ) -> str:
        """`tenant` is what `tenant_of` gave."""
        facts = model, tenant, service_tier
        for name, conditions in self.classes.items():
            if conditions.hold(scope, header, facts):
                return name
        return DEFAULT


class Conditions:
    """Of one class."""

    def __init__(self, given: ClassSettings, tenant_of: Callable[[str], str]) -> None:
        names = given.models, map(tenant_of, given.tenants or ()), given.service_tiers
        self._names = [set(each or ()) for each in names]  # an empty one accepts anything
        self._headers = (given.headers or {}).items()
        self._listed_routes, self._routes = given.routes, given.routes and Routes(given.routes)

    def hold(self, scope: Scope, header: Header, facts: tuple[str | None, ...]) -> bool:
        """The facts are a request's model, tenant and service tier."""
        for accepted, fact in zip(self._names, facts, strict=True):
            if accepted and (fact or "").lower() not in accepted:
                return False
        if any(_value_of(name, header) != wanted for name, wanted in self._headers):
            return False
        return not self._routes or ("method" in scope and self._routes.match(scope))

    def follow_from(self, other: "Conditions") -> bool:
        """Whether they hold for every request for which the other's do."""
        names = zip(self._names, other._names, strict=True)
        return (
            all(not ours or (theirs and theirs <= ours) for ours, theirs in names)
            and self._headers <= other._headers
            and (not self._routes or all(map(self._routes.cover, other._listed_routes or ["* /*"])))
        )


def _value_of(name: str, header: Header) -> str:
    # The setting cannot tell `-` from `_`. The usual spelling wins.
    found = (header(name.encode()) or header(name.replace("-", "_").encode()) or b"").strip()
    is_secret = found and is_credential_header(name)
    return key_digest(found) if is_secret else found.decode(errors="replace").lower()
