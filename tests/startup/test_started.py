"""What the `started` line says is in force."""

import pytest

from asgi_admission import AdmissionMiddleware, Settings
from tests.harness import HeldApp, client_of

pytestmark = pytest.mark.anyio
BATCH = {"models": "m", "priority": 1}


@pytest.fixture
def start(log):
    async def start(**settings):
        known = len(log.all("warning"))
        async with client_of(AdmissionMiddleware(HeldApp(), **settings)):
            pass
        return log.all("started")[-1], [each["message"] for each in log.all("warning")[known:]]

    return start


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"overload": "off"},
        {"classes": {"batch": BATCH}, "tenants": {"t": {}}, "classify": "builtins:print"},
        {"shared": True, "admin_token": "token", "cache_tokens": "1M"},
    ],
)
async def test_a_dump_of_the_settings_passed_back_changes_nothing(start, tmp_path, settings):
    if "shared" in settings:
        settings = settings | {"shared": f"file://{tmp_path}"}
    plain, plain_warnings = await start(**settings)
    dumped, dumped_warnings = await start(**Settings(**settings).model_dump())
    assert plain_warnings == dumped_warnings == []
    assert (plain["message"], plain["settings"]) == (dumped["message"], dumped["settings"])
