import sys

import pytest

from asgi_admission import AdmissionMiddleware
from asgi_admission.host.workers import declared_workers
from tests.harness import HeldApp, client_of


@pytest.mark.parametrize(
    ("command", "environment", "workers"),
    [
        ("/bin/uvicorn app:app --workers 4", {}, 4),
        ("/lib/uvicorn/__main__.py --workers=3 app:app", {"WEB_CONCURRENCY": "9"}, 3),
        ("gunicorn -w2 app:app", {}, 2),
        ("uvicorn app:app", {"WEB_CONCURRENCY": " 5 "}, 5),
        ("uvicorn app:app --workers 1", {}, 1),
        ("train.py --workers 4", {"WEB_CONCURRENCY": "auto"}, 1),
    ],
)
def test_the_number_of_workers(monkeypatch, command, environment, workers):
    monkeypatch.setattr(sys, "argv", command.split())
    monkeypatch.setattr("os.environ", environment)
    assert declared_workers() == workers


@pytest.mark.anyio
@pytest.mark.parametrize(("scope", "warnings"), [("process", 1), ("shared", 0)])
@pytest.mark.parametrize("variable", [("WEB_CONCURRENCY", "4"), ("LITSERVE_WORKER_ID", "1")])
async def test_several_workers_with_no_store_get_a_warning(
    log, monkeypatch, tmp_path, scope, warnings, variable
):
    monkeypatch.setenv(*variable)
    shared = tmp_path.as_uri() if scope == "shared" else None
    async with client_of(AdmissionMiddleware(HeldApp(), shared=shared)):
        assert log.only("started")["limits"] == {"max_concurrent": scope}
    assert len(log.all("warning", code="limits_not_shared")) == warnings
