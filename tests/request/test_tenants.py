"""Who a request is counted for, and what is shown of them."""

import base64
import json

import pytest

from asgi_admission import AdmissionMiddleware
from asgi_admission.config.classes import Classifier
from asgi_admission.config.keys import key_digest
from asgi_admission.config.settings import Settings
from tests.harness import Call, HeldApp, turns
from tests.test_classes import serving

from .test_callers import served

pytestmark = pytest.mark.anyio
ADDRESS = "192.0.2.1"
LOGIN = "Basic " + base64.b64encode(b"user:hunter2").decode()
DIGEST = key_digest(LOGIN.encode())


@pytest.mark.parametrize(
    ("headers", "settings", "secret"),
    [
        ({}, {}, ADDRESS),
        ({"authorization": LOGIN}, {}, DIGEST),
        ({"x-forwarded-for": "192.0.2.9, ::1"}, {"tenant_header": "x-forwarded-for"}, "192.0.2.9"),
        ({}, {"tenants": {ADDRESS: {"max_concurrent": 1}}}, ADDRESS),
        ({"authorization": LOGIN}, {"tenants": {DIGEST: {"max_concurrent": 1}}}, DIGEST),
    ],
)
async def test_no_address_or_login_shows_in_the_log_status_or_metrics(
    log, headers, settings, secret
):
    async with serving(disconnect_grace=0, **settings) as app:
        calls = [Call(app, name, headers=headers) for name in "ab"]
        await turns()
        assert len(app.app.running) == (1 if "tenants" in settings else 2)
        app.app.finish("a")
        await calls[0]
        pages = [
            (await app.client.get(f"/admission/{name}")).text for name in ("status", "metrics")
        ]
        tenant = log.only()["tenant"]
        assert tenant.startswith("anon-")
        assert tenant in pages[0]
        assert not any(secret in text for text in (*pages, json.dumps(log.only())))
        cancelled = await app.client.delete(f"/admission/requests?tenant={tenant}")
        assert cancelled.json() == {"cancelled": 1}
        await calls[1]


@pytest.mark.parametrize(
    ("name", "is_hidden"),
    [
        *((each, True) for each in ("192.0.2.9:80", "[2001:db8::1]:80", "unknown, 192.0.2.9")),
        *((each, True) for each in ("192.0.2.9 , a", "for=192.0.2.9;by=a", 'for="[2001:db8::1]"')),
        *((each, False) for each in ("team:search", "app/1.2.3.4", "v1.2", "12345", "a@b.example")),
    ],
)
def test_an_address_is_hidden_however_a_proxy_writes_it(name, is_hidden):
    assert (Classifier(Settings()).tenant_of(name) != name) is is_hidden


@pytest.mark.parametrize("is_still_listed", [True, False])
@pytest.mark.parametrize(("name", "headers"), [(ADDRESS, {}), (DIGEST, {"authorization": LOGIN})])
async def test_a_reload_shows_nothing_of_a_request_under_way(log, name, headers, is_still_listed):
    tenants = {name: {"max_concurrent": 1}}
    app = AdmissionMiddleware(held := HeldApp(), tenants=tenants)
    call = Call(app, headers=headers)
    await turns()
    app._runtime.reload(Settings(max_queue=5, tenants=tenants if is_still_listed else {}))
    held.finish_all()
    await call
    assert log.only()["tenant"].startswith("anon-")


def test_a_pseudonym_cannot_be_made_without_the_secret():
    names = {Classifier(Settings(), secret).tenant_of(ADDRESS) for secret in (b"a", b"a", b"b")}
    assert len(names) == 2


@pytest.mark.parametrize("scheme", ["Bearer", "Bearer ", "bearer  ", "Basic", ""])
async def test_a_scheme_without_a_key_hides_no_key_and_joins_no_clients(log, scheme):
    *_, line = await served(log, headers={"authorization": scheme, "x-api-key": "sk-1"})
    assert line["tenant"] == key_digest(b"sk-1")
    keyless = [
        (await served(log, headers={"authorization": scheme}, client=(address, 1)))[-1]["tenant"]
        for address in (ADDRESS, "192.0.2.2")
    ]
    assert len(set(keyless)) == 2
