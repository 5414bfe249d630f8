"""The file changes under a running middleware."""

import asyncio
import itertools

import pytest

from asgi_admission import runtime

from .harness import turns, until
from .request.test_preemption import PlainApp
from .test_classes import BATCH, ask, costing, serving, status

pytestmark = pytest.mark.anyio
WITH_BATCH = '[classes.batch]\nheaders = { x-kind = "batch" }\n'


class ConfigMap:
    """As the kubelet keeps one: the file is a link, through a link that it swaps."""

    def __init__(self, folder):
        self.path, self._folder, self._numbers = folder / "gate.toml", folder, itertools.count()
        self.path.symlink_to("..data/gate.toml")

    def write(self, text):
        (version := self._folder / f"..{next(self._numbers)}").mkdir()
        (version / "gate.toml").write_text(text)
        (self._folder / "..new").symlink_to(version.name)
        (self._folder / "..new").replace(self._folder / "..data")
        return str(self.path)


@pytest.fixture
def file(tmp_path, monkeypatch, log):
    async def change(text, event="reloaded"):
        known = len(log.all(event))
        config.write(text)
        (line,) = await until(lambda: log.all(event)[known:])
        await turns()
        return line

    monkeypatch.setattr(runtime, "_READ_FILE_EVERY", 0.003)
    config = ConfigMap(tmp_path)
    config.change = change
    return config


async def test_raising_a_limit_starts_waiters_and_lowering_it_cuts_nothing(log, file):
    async with serving(config=file.write("max_concurrent = 1\n")) as app:
        calls = [await ask(app, name) for name in "abcd"]
        assert (await file.change("max_concurrent = 3\n"))["changed"] == ["max_concurrent"]
        assert app.app.running == set("abc")
        await file.change("max_concurrent = 1\n")
        app.app.finish("a"), app.app.finish("b")
        await turns()
        assert (app.app.running, (await status(app))["max_concurrent"]) == ({"c"}, 1)
    assert [call.status for call in calls] == [200] * 4
    assert len(log.all(outcome="completed")) == 4


@pytest.mark.parametrize("text", ["max_concurrent = \n", "max_concurent = 5\n", ""])
async def test_a_bad_file_changes_nothing_and_a_good_one_follows(log, file, text):
    async with serving(config=file.write("max_concurrent = 2\n")) as app:
        assert (await file.change(text, "warning"))["code"] == "reload_failed"
        assert (await status(app))["max_concurrent"] == 2
        await file.change("max_concurrent = 3\n")
        assert (await status(app))["max_concurrent"] == 3


async def test_a_keyword_still_wins_and_a_restart_is_asked_for(log, file):
    async with serving(config=file.write("max_queue = 1\n"), max_concurrent=2) as app:
        line = await file.change('max_concurrent = 9\nmax_queue = 5\nmax_body = "1MiB"\n')
        assert (line["changed"], (await status(app))["max_concurrent"]) == (["max_queue"], 2)
    assert "ADMISSION_MAX_BODY" in log.only("warning", code="restart_needed")["message"]


async def test_a_class_that_is_removed_keeps_its_requests_and_loses_its_cap(log, file):
    capped = f"max_concurrent = 2\n{WITH_BATCH}max_concurrent = 1\n"
    async with serving(config=file.write(capped)) as app:
        for name in "abc":
            await ask(app, name, headers=BATCH)
        await file.change("max_concurrent = 2\n")
        await ask(app, "d", headers=BATCH)
        classes = (await status(app))["classes"]
        counts = {name: (each["running"], each["waiting"]) for name, each in classes.items()}
        assert counts == {"batch": (2, 1), "default": (0, 1)}
    assert [line["class"] for line in log.all(outcome="completed")] == ["batch"] * 3 + ["default"]


async def test_a_shorter_timeout_reaches_those_that_wait(log, file):
    async with serving(config=file.write("max_concurrent = 1\n")) as app:
        _, waiter = await ask(app, "a"), await ask(app, "b")
        await file.change('max_concurrent = 1\nqueue_timeout = "50ms"\n')
        assert (await waiter).error_code == "queue_timeout"


async def test_a_run_timeout_reaches_new_requests(log, file):
    async with serving(config=file.write("max_queue = 5\n"), disconnect_grace=0) as app:
        await file.change('run_timeout = "20ms"\n')
        await asyncio.wait_for(await ask(app, "a"), 10)
    assert log.only()["reason"] == "run_timeout"


async def test_a_quota_comes_and_goes_while_requests_run(log, file):
    async with serving(config=file.write("max_queue = 5\n"), classify=costing(400)) as app:
        calls = [await ask(app, "a")]
        await file.change("[tenants.t]\ntokens_per_minute = 600\n")
        calls += [await ask(app, "b"), await ask(app, "c")]
        await file.change("max_queue = 5\n")
        calls += [await ask(app, "d")]
    assert [call.status for call in calls] == [200, 200, 429, 200]


async def test_a_pause_outlasts_a_reload(log, file):
    async with serving(config=file.write(WITH_BATCH)) as app:
        await app.client.post("/admission/pause?class=batch")
        await ask(app, "a", headers=BATCH)
        await file.change(WITH_BATCH + "priority = 3\n")
        assert app.app.started == []
        await app.client.delete("/admission/pause?class=batch")
        await turns()
        assert app.app.started == ["a"]


async def test_those_that_wait_become_preemptible_with_their_class(log, file):
    later = f"max_concurrent = 1\n{WITH_BATCH}priority = 10\n"
    async with serving(PlainApp(), config=file.write(later), disconnect_grace=0) as app:
        await ask(app, "first")
        batch = await ask(app, "batch", headers=BATCH)
        await file.change(later + "preemptible = true\n")
        app.app.finish("first")
        await until(lambda: app.app.running == {"batch"})
        await ask(app, "chat")
        await until(lambda: app.app.running == {"chat"})
    assert (app.app.started, batch.status) == (["first", "batch", "chat", "batch"], 200)
