"""What the status and the metrics say of the limit, the config file and observing."""

import json

import msgspec
import pytest

from asgi_admission.admin.worker import WorkerStatus
from tests.engine_adapters import vllm_double
from tests.engine_adapters.conftest import one_quick_server  # noqa: F401
from tests.harness import until
from tests.test_classes import ask, serving, status
from tests.test_reload import WITH_BATCH, file  # noqa: F401

from .test_routes import samples

pytestmark = pytest.mark.anyio
# As version 0.1.0 writes it to a store.
STORED = b"""{"worker":"a:1","server":"a:1","in_flight":1,"queued":0,"tokens_in_flight":31,
"oldest_wait_ms":null,"stalled":0,"promised_bytes":0,"leased_bytes":0,"dropped_lines":0,
"totals":{"requests":{"completed":{"":1}},
"wait":{"counts":[1,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0],"seconds":0.0},
"first_token":{"counts":[1,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0],"seconds":0.0005},
"duration":{"counts":[1,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0],"seconds":0.0011},
"prompt_tokens":5,"completion_tokens":1,"abandoned_tokens":0,"abandoned_seconds":0,"stalls":0,
"classes":{"default":{"outcomes":{"completed":1},"within_target":0,"missed_target":0,
"preemptions":0,"tokens":6}},"tenants":{"search":{"outcomes":{"completed":1},"within_target":0,
"missed_target":0,"preemptions":0,"tokens":6}}},"live":1,"requests":[{"request_id":"b",
"method":"POST","path":"/v1/chat/completions","model":"m","tenant":"search","priority":0,
"phase":"streaming","age_ms":1.6,"queue_ms":0.0,"completion_tokens":1,"silent_ms":1.2,
"waiting_for":null,"disconnected":false,"stalled":false,"worker":"a:1","class":"default"}],
"leases":[],"buffered_bytes":0,"classes":{"default":[1,0]},"tenants":{"search":[1,0]},
"limit":[1,"max_concurrent"],"tokens_left":{"search":5963}}"""


async def metrics(app):
    return samples((await app.client.get("/admission/metrics")).text)


def test_what_a_released_worker_left_in_a_store_is_read():
    worker = msgspec.json.decode(STORED, type=WorkerStatus)
    assert (worker.totals.tenants["search"].tokens, worker.requests[0].request_id) == (6, "b")


async def test_it_says_where_the_limit_came_from(log, tmp_path):
    sources = {"setting": {"max_concurrent": 8}, "default": {"shared": tmp_path.as_uri()}}
    for source, settings in sources.items():
        async with serving(**settings) as app:
            seen = await status(app)
        assert (seen["max_concurrent"], seen["max_concurrent_source"]) == (8, source)
    seen = json.loads((await vllm_double.Double(batch=4).get("/admission/status")).body)
    assert (seen["max_concurrent"], seen["max_concurrent_source"]) == (6, "engine")


async def test_every_series_of_a_new_class_and_tenant_starts_at_zero(log, file):  # noqa: F811
    async with serving(config=file.write("max_queue = 5\n")) as app:
        await file.change(WITH_BATCH + "[tenants.Search]\nweight = 2\n")
        before = await metrics(app)
        app.app.finish_all()
        await (await ask(app, "a", "SEARCH", {"x-kind": "batch"}))
        after = await metrics(app)
    assert before.keys() == after.keys()
    for series in (
        ("admission_tenant_tokens_total", "search"),
        ("admission_tenant_requests_total", "completed", "search"),
        ("admission_wait_seconds_count", "batch"),
    ):
        assert before[series] == 0 < after[series]


@pytest.mark.parametrize(
    ("text", "code", "named"),
    [
        ("max_concurent = 5\n", "reload_failed", "max_concurent"),
        ('max_queue = 5\nmax_body = "1MiB"\n', "restart_needed", "MAX_BODY"),
    ],
)
async def test_a_rejected_change_shows_until_it_is_undone(log, file, text, code, named):  # noqa: F811
    async def is_mended():
        return (await status(app))["config_rejected"] is None

    async with serving(config=file.write("max_queue = 5\n")) as app:
        assert (await metrics(app))["admission_config_rejected", code] == 0
        await file.change(text, "warning")
        assert named in (await status(app))["config_error"]
        del app.client.headers["authorization"]
        seen = await status(app)
        assert (seen["config_rejected"], named in str(seen)) == (code, False)
        assert (await metrics(app))["admission_config_rejected", code] == 1
        file.write("max_queue = 5\n")
        await until(is_mended)
        assert (await metrics(app))["admission_config_rejected", code] == 0


async def test_a_drain_comes_into_force_only_when_observing_ends(log, file):  # noqa: F811
    async def signs():
        seen, ready = await status(app), await app.client.get("/admission/ready")
        gauge = (await metrics(app))["admission_observe",]
        return seen["observe"], gauge, seen["draining"], ready.status_code

    async with serving(config=file.write("observe = true\n")) as app:
        await app.client.post("/admission/drain")
        assert await signs() == (True, 1, False, 200)
        await file.change("observe = false\n")
        assert await signs() == (False, 0, True, 503)
