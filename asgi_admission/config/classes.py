"""Which tenant and which class a request belongs to.

A set of classes is an integer, in which bit n stands for the nth class. Each kind of condition
then takes one look-up, however many classes there are.
"""

from collections.abc import Callable, Iterable, Sequence

from starlette.types import Scope

from ..gate.rules import DEFAULT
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

_REMEMBERED_PATHS = 1024
_LONGEST_REMEMBERED_PATH = 256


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
        self._names = [name for name, each in settings.classes.items() if each.has_conditions]
        classes = [settings.classes[name] for name in self._names]
        self._by_model = _Condition([each.models for each in classes])
        self._by_tier = _Condition([each.service_tiers for each in classes])
        self._by_tenant = _Condition(
            [each.tenants and map(self.tenant_of, each.tenants) for each in classes]
        )
        headers = [each.headers or {} for each in classes]
        self._by_header = [
            _HeaderCondition(name, [[each[name]] if name in each else None for each in headers])
            for name in dict.fromkeys(name for each in headers for name in each)
        ]
        self._by_route = _RouteCondition([each.routes for each in classes])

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
        header: Callable[[bytes], bytes | None],
        model: str | None,
        tenant: str | None,
        service_tier: str | None,
    ) -> str:
        """`header` is asked for lower-case names, and `tenant` is what `tenant_of` gave."""
        if not self._names:
            return DEFAULT
        left = self._by_model.met_by(model) & self._by_tenant.met_by(tenant)
        left &= self._by_tier.met_by(service_tier)
        if left & ~self._by_route.indifferent:
            left &= self._by_route.met_by(scope)
        for condition in self._by_header:
            if left & ~condition.indifferent:
                left &= condition.met_by(condition.value(header))
        return self._names[(left & -left).bit_length() - 1] if left else DEFAULT


class _Condition:
    """Made from what each class accepts, which is None if it accepts anything."""

    def __init__(self, accepted: Sequence[Iterable[str] | None]) -> None:
        self.indifferent = sum(1 << n for n, values in enumerate(accepted) if values is None)
        self._classes: dict[str, int] = {}
        for n, values in enumerate(accepted):
            for value in values or ():
                self._classes[value] = self._classes.get(value, self.indifferent) | 1 << n

    def met_by(self, value: str | None) -> int:
        if value and self._classes:
            return self._classes.get(value.lower(), self.indifferent)
        return self.indifferent


class _HeaderCondition(_Condition):
    def __init__(self, name: str, accepted: Sequence[Iterable[str] | None]) -> None:
        super().__init__(accepted)
        # The setting cannot tell `-` from `_`. The usual spelling wins.
        self._usual, self._other = name.encode(), name.replace("-", "_").encode()
        self._is_credential = is_credential_header(name)

    def value(self, header: Callable[[bytes], bytes | None]) -> str | None:
        if not (found := header(self._usual) or header(self._other)):
            return None
        found = found.strip()
        return key_digest(found) if self._is_credential else found.decode(errors="replace")


class _RouteCondition:
    def __init__(self, accepted: Sequence[Sequence[str] | None]) -> None:
        self.indifferent = sum(1 << n for n, routes in enumerate(accepted) if routes is None)
        self._routes = {1 << n: Routes(routes) for n, routes in enumerate(accepted) if routes}
        self._remembered: dict[tuple[str, str, str], int] = {}

    def met_by(self, scope: Scope) -> int:
        if "method" not in scope:
            return self.indifferent
        key = scope["method"], scope["path"], scope.get("root_path", "")
        if (met := self._remembered.get(key)) is None:
            met = self.indifferent | sum(n for n, each in self._routes.items() if each.match(scope))
            if len(self._remembered) >= _REMEMBERED_PATHS:
                self._remembered.clear()
            if sum(map(len, key)) <= _LONGEST_REMEMBERED_PATH:
                self._remembered[key] = met
        return met
