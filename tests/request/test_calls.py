"""`admit()`."""

import asyncio
import contextlib
import json
import subprocess
import sys
import threading

import anyio
import pytest
from starlette.applications import Starlette

from asgi_admission import Demand, Refused, admit, current_request, middleware
from tests.harness import HeldApp, turns, until
from tests.test_classes import ask, serving, status, virtual


@pytest.fixture(autouse=True)
def no_other_middleware():
    middleware._started.clear()


class Job:
    """A block that lasts until it may end."""

    def __init__(self, demand=None, name="job"):
        self.request, self.may_end = None, asyncio.Event()
        self.task = asyncio.create_task(self._run(demand, name))

    async def _run(self, demand, name):
        async with admit(demand, name=name) as self.request:
            assert current_request() is self.request
            await self.may_end.wait()


def run_script(script, **settings):
    variables = [f"ADMISSION_{name.upper()}={value}" for name, value in settings.items()]
    command = ["env", *variables, sys.executable, "-c", script]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@virtual
async def test_it_queues_beside_requests_and_leaves_a_line(log):
    async with serving(max_concurrent=1, classes={"batch": {"priority": 5}}) as app:
        await ask(app, "a")
        job = Job(Demand(request_class="batch", tenant="night"), "reindex")
        await ask(app, "b")
        assert [row["method"] for row in (await status(app))["requests"]].count("CALL") == 1
        app.app.finish("a"), app.app.finish("b")
        await turns()
        await ask(app, "c")
        assert app.app.started == ["a", "b"]
        job.request.report(completion_tokens=7)
        job.may_end.set()
        await job.task
    expected = {"path": "reindex", "class": "batch", "tenant": "night", "completion_tokens": 7}
    assert log.only(method="CALL", outcome="completed", **expected)["status"] is None


@virtual
async def test_a_refusal_has_its_code_and_hint(log):
    async with serving(max_concurrent=1, queue_timeout=5) as app:
        await ask(app, "a")
        with pytest.raises(Refused) as refused:
            await Job().task
    assert (refused.value.code, refused.value.retry_after > 0) == ("queue_timeout", True)
    assert log.only(method="CALL")["outcome"] == "rejected"


@pytest.mark.parametrize("permits", [1, 2])
@pytest.mark.parametrize("after", range(1, 9))
@virtual
async def test_a_cancel_at_any_moment_leaves_nothing_behind(log, after, permits):
    async with serving(max_concurrent=permits) as app:
        await ask(app, "a")
        job = Job()
        await turns(after)
        job.task.cancel()
        await turns()
        seen = await status(app)
        assert (job.task.cancelled(), seen["in_flight"], seen["queued"]) == (True, 1, 0)
        assert log.only(method="CALL")["outcome"] in ("disconnected", "failed")


@virtual
async def test_what_the_block_raises_passes_and_is_logged(log):
    async with serving(max_concurrent=1) as app:
        with pytest.raises(KeyError):
            async with admit():
                raise KeyError
        assert (await status(app))["in_flight"] == 0
    assert log.only(outcome="failed", reason="exception")["error_type"] == "KeyError"


@virtual
async def test_within_a_request_or_a_block_it_shares_the_permit(log):
    jobs = []

    class Spawning(HeldApp):
        async def __call__(self, scope, receive, send):
            if scope.get("method") == "POST":
                jobs.append(Job())
                await turns(10)
            await super().__call__(scope, receive, send)

    async with serving(Spawning(), max_concurrent=1) as app:
        async with admit() as outer, admit() as inner:
            assert inner is outer
        app.app.finish_all()
        await (await ask(app, "a"))
        assert (jobs[0].request.id, (await status(app))["in_flight"]) == ("a", 1)
        jobs[0].may_end.set()
        await turns()
        assert (await status(app))["in_flight"] == 0
    assert [line["method"] for line in log.all()] == ["CALL", "POST"]


@pytest.mark.parametrize("code", ["run_timeout", "cancelled"])
@virtual
async def test_a_block_on_a_requests_permit_is_stopped_too_and_keeps_it_until_it_ends(log, code):
    jobs, cleaned_up = [], asyncio.Event()

    async def job():
        async with admit():
            try:
                await asyncio.Event().wait()
            finally:
                await cleaned_up.wait()

    class Spawning(HeldApp):
        async def __call__(self, scope, receive, send):
            if scope.get("method") == "POST":
                jobs.append(asyncio.create_task(job()))
                await turns(10)
            await super().__call__(scope, receive, send)

    async with serving(Spawning(), run_timeout=30 if code == "run_timeout" else 300) as app:
        app.app.finish_all()
        await (await ask(app, "a"))
        if code == "cancelled":
            await app.client.delete("/admission/requests/a")
        await asyncio.sleep(40)
        assert (await status(app))["in_flight"] == 1
        cleaned_up.set()
        with pytest.raises(Refused, match=code):
            await jobs[0]
        await turns()
        assert (await status(app))["in_flight"] == 0


@pytest.mark.anyio
async def test_a_thread_that_a_block_gave_up_on_keeps_the_permit(log):
    has_begun, may_end = threading.Event(), threading.Event()
    async with serving() as app:
        try:
            async with admit():
                thread = asyncio.create_task(
                    asyncio.to_thread(lambda: (has_begun.set(), may_end.wait()))
                )
                await until(has_begun.is_set)
                thread.cancel()
                await asyncio.wait([thread])
            assert (await status(app))["in_flight"] == 1
        finally:
            may_end.set()
        async with admit(Demand(permits=8)):
            assert (await status(app))["in_flight"] == 8


@pytest.mark.anyio
async def test_threads_that_wait_leave_the_frameworks_pool_to_those_with_a_permit(log):
    def job():
        with admit():
            pass

    async def queued():
        return (await status(app))["queued"] == 3

    pool = anyio.to_thread.current_default_thread_limiter()
    pool.total_tokens = 2
    async with serving(max_concurrent=1) as app:
        await ask(app, "a")
        jobs = asyncio.gather(*(anyio.to_thread.run_sync(job) for _ in range(3)))
        try:
            await until(queued)
            await anyio.to_thread.run_sync(int)
        finally:
            app.app.finish("a")
            await jobs
    assert pool.total_tokens == 2


@pytest.mark.parametrize("code", ["run_timeout", "cancelled"])
@virtual
async def test_a_block_that_is_stopped_raises_refused(log, code):
    async with serving(run_timeout=30, ttft_target=1) as app:
        job = Job(Demand(tenant="night"))
        await asyncio.sleep(5)
        if code == "cancelled":
            await app.client.delete("/admission/requests?tenant=night")
        with pytest.raises(Refused, match=code):
            await job.task
        assert (await status(app))["in_flight"] == 0
    assert log.only(outcome="failed", reason=code)["within_target"] is None


@pytest.mark.parametrize("after", range(2, 10))
@virtual
async def test_an_operators_cancel_at_any_moment_is_never_a_cancelled_error(log, after):
    async def brief():
        with contextlib.suppress(Refused):
            async with admit():
                pass
        await turns(5)

    async with serving() as app:
        task = asyncio.create_task(brief())
        await turns(after)
        await app._runtime._commands.cancel(None, "")
        await task
        assert (await status(app))["in_flight"] == 0
    assert log.only()


@pytest.mark.anyio
async def test_a_thread_waits_and_keeps_its_permit_until_it_ends_even_if_cancelled(log):
    inside, may_end = [], threading.Event()

    def work():
        with admit(name="thread") as request:
            inside.append(request)
            assert may_end.wait(30)

    async def queued():
        return (await status(app))["queued"]

    async with serving(max_concurrent=1, disconnect_grace=0) as app:
        await ask(app, "a")
        thread = asyncio.create_task(asyncio.to_thread(work))
        await until(queued)
        await ask(app, "b")
        app.app.finish("a")
        await until(lambda: inside)
        await app.client.delete(f"/admission/requests/{inside[0].id}")
        await inside[0].wait_disconnected()
        await turns()
        assert app.app.started == ["a"]
        may_end.set()
        await thread
        await until(lambda: "b" in app.app.started)
    assert log.only(path="thread")["reason"] == "cancelled"


@pytest.mark.anyio
@pytest.mark.parametrize("in_thread", [False, True])
async def test_during_the_apps_start_up_it_is_already_the_apps_gate(log, in_thread):
    def warm_up():
        with admit(Demand(request_class="batch")):
            pass

    @contextlib.asynccontextmanager
    async def lifespan(app):
        if in_thread:
            await asyncio.to_thread(warm_up)
        else:
            async with admit(Demand(request_class="batch")):
                pass
        yield

    async with serving(Starlette(lifespan=lifespan), classes={"batch": {"priority": 1}}) as app:
        assert (await status(app))["outcomes"]["completed"] == 1
    assert (log.only()["class"], len(log.all("started"))) == ("batch", 1)


@pytest.mark.anyio
async def test_misuse_is_named(log):
    with pytest.raises(TypeError, match="takes a Demand"):
        admit("batch")
    with pytest.raises(ValueError, match="permits"):
        admit(Demand(permits=0))
    with pytest.raises(RuntimeError, match="async with"), admit():
        pass


def test_with_no_middleware_it_makes_a_gate_from_the_environment():
    script = """
import asyncio, concurrent.futures, time
from asgi_admission import admit

def work(number):
    with admit(name="thread"):
        time.sleep(0.005)

async def task():
    async with admit(name="task"):
        await asyncio.sleep(0.005)

asyncio.run(task()), asyncio.run(task())
list(concurrent.futures.ThreadPoolExecutor(4).map(work, range(8)))
"""
    process = run_script(script, max_concurrent=1)
    events = [json.loads(line) for line in process.communicate()[1].splitlines()]
    assert [each["event"] for each in events] == ["started"] + ["request"] * 10
    assert {(each["outcome"], each["peak_in_flight"]) for each in events[1:]} == {("completed", 1)}


def test_a_process_that_ends_without_its_exit_handlers_has_written_its_line():
    script = """
import os
from asgi_admission import admit

for _ in range(2):
    with admit():
        pass
os._exit(0)  # as the children of multiprocessing do
"""
    lines = run_script(script).communicate()[1].splitlines()
    assert [json.loads(line)["event"] for line in lines] == ["started", "request", "request"]


@pytest.mark.anyio
async def test_blocks_that_are_under_way_at_shutdown_have_their_lines_by_its_end(log):
    has_begun, may_end = threading.Event(), threading.Event()

    def in_a_thread():
        with admit(name="thread"):
            has_begun.set()
            may_end.wait()

    thread = threading.Thread(target=in_a_thread)
    try:
        async with serving(max_concurrent=2):
            thread.start()
            await until(has_begun.is_set)
            jobs = [Job(name="running").task, Job(name="waiting").task]
            await turns()
        lines = {(line["path"], line["reason"]) for line in log.all()}
    finally:
        may_end.set()
    assert lines == {(name, "cancelled") for name in ("thread", "running", "waiting")}
    assert {type(each) for each in await asyncio.gather(*jobs, return_exceptions=True)} == {Refused}
    await asyncio.to_thread(thread.join)
    assert len(log.all()) == 3


def test_a_block_before_the_apps_start_is_warned_of():
    script = """
from starlette.applications import Starlette
from starlette.testclient import TestClient
from asgi_admission import AdmissionMiddleware, admit

with admit(), TestClient(AdmissionMiddleware(Starlette())):
    pass
"""
    events = [json.loads(line) for line in run_script(script).communicate()[1].splitlines()]
    assert [each["code"] for each in events if "code" in each] == ["limits_not_shared"]
