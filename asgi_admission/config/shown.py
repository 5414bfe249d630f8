"""The settings as a log or a terminal may show them: with no secret."""

import re
from collections.abc import Mapping
from typing import Any

from .keys import HIDDEN, is_credential_header, is_digest_or_address, without_keys
from .settings import Settings

_TENANTS_IN_A_LINE = 100
_PLAIN_NAME = re.compile(r"[^\W\d][\D]{0,15}\d{0,2}")


def shown(settings: Settings, *, most_tenants: int | None = _TENANTS_IN_A_LINE) -> dict[str, Any]:
    """Of a class or a tenant, only what is not the default. The store's whole address is hidden."""
    values = settings.model_dump(exclude={"classes", "tenants"})
    for name in ("shared", "admin_token"):
        values[name] = values[name] and HIDDEN
    if isinstance(settings.consumers, Mapping):
        values["consumers"] = list(settings.consumers)  # their addresses may hold credentials
    if settings.tenant_weights:
        values["tenant_weights"] = {
            f"{HIDDEN}{number}" if _may_be_a_key(settings, name) else name: weight
            for number, (name, weight) in enumerate(settings.tenant_weights.items(), 1)
        }
    values["classes"] = {name: _class(settings, name) for name in settings.classes}
    tenants = list(settings.tenants.items())[:most_tenants]
    values["tenants"] = {name: each.model_dump(exclude_defaults=True) for name, each in tenants}
    if omitted := len(settings.tenants) - len(tenants):
        values["tenants"]["(omitted)"] = omitted
    return values


def _class(settings: Settings, name: str) -> dict[str, Any]:
    each = settings.classes[name]
    values = each.model_dump(exclude_defaults=True)
    if each.tenants:
        values["tenants"] = [HIDDEN if _may_be_a_key(settings, t) else t for t in each.tenants]
    if each.headers:
        values["headers"] = {header: without_keys(text) for header, text in each.headers.items()}
    return values


def _may_be_a_key(settings: Settings, tenant: str) -> bool:
    if tenant in settings.tenants or is_digest_or_address(tenant):
        return False
    if without_keys(tenant) != tenant:
        return True
    # Where no header names tenants, anything but a plain word is more likely a home-made key.
    is_plain = _PLAIN_NAME.fullmatch(tenant) and not is_credential_header(tenant)
    return not (settings.names_tenants or is_plain)
