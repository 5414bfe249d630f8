import json
import traceback

import pytest

from asgi_admission import AdmissionMiddleware, Settings
from asgi_admission.config.keys import key_digest
from asgi_admission.config.settings import SettingsError
from asgi_admission.config.shown import shown
from asgi_admission.config.warnings import without_effect
from tests.harness import HeldApp, client_of

KEYS = [
    "sk-1234",
    "sk-proj-Ab3dEf6hIj9kLm2nOp5q",
    "token-abc123",
    "9f86d081884c7d659a2feaa0c55ad015",
    "123e4567-e89b-12d3-a456-426614174000",
]


def test_the_digest_is_that_of_the_key_alone():
    assert key_digest(b"test") == key_digest(b"bearer  test") == "key-9f86d081884c"


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize(
    "text",
    [
        "[tenants.a]\nkeys = ['key-3f9a0c1b22de', 'KEY']",
        "[tenants.a]\nkey = 'KEY'",
        "[tenants.a]\nKEY = 1",
        "[tenants]\na = 'KEY'",
        "[tenants.KEY]",
        "[tenants.KEY]\nweight = 0",
        "[tenants.KEY]\n[tenants.KEY]",
        "[classes.a]\ntenants = ['KEY']",
        "[classes.a]\nheaders = { Authorization = 'Bearer KEY' }",
        "[classes.a]\nheaders = { x-api-key = 'KEY' }",
        "tenant_weights = 'KEY=0'",
    ],
)
def test_a_raw_key_is_refused_without_being_printed(from_file, text, key):
    with pytest.raises(SettingsError) as raised:
        from_file(text.replace("KEY", key))
    assert key.lower() not in "".join(traceback.format_exception(raised.value)).lower()


def test_names_and_ids_are_not_taken_for_keys():
    names = ["hf-team", "team2024production", "ann@example.com", "10.0.0.1", "key-3f9a0c1b22de"]
    assert list(Settings(tenants={name: {} for name in names}).tenants) == names
    assert list(Settings(tenant_header="x-org", tenants={KEYS[3]: {}}).tenants) == [KEYS[3]]


@pytest.mark.parametrize("key", [*KEYS, "mysecret", "x7Qp2"])
def test_a_raw_key_among_the_weights_starts_hidden_and_with_a_warning(key):
    settings = Settings(policy="fair", tenant_weights=f"{key}=4,key-3f9a0c1b22de=2")
    assert shown(settings)["tenant_weights"] == {"***1": 4, "key-3f9a0c1b22de": 2}
    [warning] = without_effect(settings, has_classify=False)
    assert warning.startswith("Entry 1 of ADMISSION_TENANT_WEIGHTS")
    assert key.lower() not in warning.lower()


@pytest.mark.anyio
async def test_the_started_line_holds_no_secret(log):
    gated = AdmissionMiddleware(
        HeldApp(),
        tenant_weights="sk-hush=4;free=1",
        admin_token="hush",
        classes={"a": {"tenants": "hush-9x"}},
    )
    async with client_of(gated):
        pass
    [started] = log.all("started")
    assert started["settings"]["tenant_weights"] == {"***1": 4, "free": 1}
    assert "hush" not in json.dumps(log.all())


def test_addresses_are_hidden_and_many_tenants_are_counted():
    settings = Settings(
        shared="redis://:hush@localhost",
        consumers={"tts": {"url": "http://a:hush@localhost"}},
        tenants={f"t{n}": {"weight": 2} for n in range(103)},
    )
    assert "hush" not in json.dumps(shown(settings)) + repr(settings)
    assert list(shown(settings)["tenants"].items())[-2:] == [
        ("t99", {"weight": 2}),
        ("(omitted)", 3),
    ]


def test_a_url_in_the_wrong_setting_is_shown_without_its_login():
    with pytest.raises(SettingsError) as raised:
        Settings(max_queue="redis://user:hunter/2@cache:6379/0")
    assert "is 'redis://***@cache:6379/0'" in str(raised.value)
