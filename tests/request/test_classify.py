"""The wait for a thread to call a plain `classify` in."""

import asyncio
import threading

import pytest
from starlette.responses import Response

from asgi_admission import AdmissionMiddleware, Demand
from asgi_admission.protocols.large_json import MAX_DECODED
from asgi_admission.request import classify
from tests.harness import Call, turns, until

pytestmark = pytest.mark.anyio
THREADS = 16


class Hook:
    def __init__(self):
        self.calls, self.may_return = [], threading.Semaphore(0)

    def __call__(self, scope, body):
        self.calls.append(scope)
        assert self.may_return.acquire(timeout=30)
        return Demand(tenant="known")


async def test_the_wait_for_a_thread_is_not_the_hooks_time(log, monkeypatch):
    monkeypatch.setattr(classify, "HOOK_TIMEOUT", 100)
    loop, skipped, begun = asyncio.get_running_loop(), [0], []
    rounds = [threading.Event() for _ in range(4)]

    def hook(scope, body):
        begun.append(may_return := next(each for each in rounds if not each.is_set()))
        assert may_return.wait(30)
        return Demand(tenant="known")

    monkeypatch.setattr(loop, "time", lambda real=loop.time: real() + skipped[0])
    app = AdmissionMiddleware(Response(), classify=hook, max_queue=100, queue_timeout="1h")
    calls = [Call(app, str(number)) for number in range(4 * THREADS)]
    for number, may_return in enumerate(rounds, 1):
        done = number * THREADS
        await until(lambda done=done: len(begun) == done)
        skipped[0] += 60
        await turns()
        may_return.set()
        await until(lambda done=done: sum(call.task.done() for call in calls) == done)
    assert len(log.all(tenant="known", outcome="completed")) == len(calls)


@pytest.mark.parametrize("size", [10, MAX_DECODED + 1])
async def test_that_wait_counts_against_the_queue(log, size):
    hook = Hook()
    app = AdmissionMiddleware(Response(), classify=hook, max_concurrent=100, max_queue=4)
    calls = [Call(app, str(number), body=b"x" * size) for number in range(THREADS + 10)]
    await until(lambda: sum(call.task.done() for call in calls) == 6)
    hook.may_return.release(len(calls))
    await asyncio.gather(*(call.task for call in calls))
    assert (len(log.all(reason="queue_full")), len(log.all(tenant="known"))) == (6, THREADS + 4)


async def test_clients_that_leave_during_the_hook_do_not_make_it_look_hung(log):
    hook = Hook()
    app = AdmissionMiddleware(Response(), classify=hook)
    for number in range(100):
        leaver = Call(app, str(number))
        await turns(20)
        leaver.leave()
        await leaver
    patient = Call(app, "patient")
    await turns()
    hook.may_return.release(101)
    await patient
    assert (log.only(request_id="patient")["tenant"], len(hook.calls)) == ("known", THREADS + 1)


async def test_a_large_body_does_not_wait_behind_far_larger_ones(monkeypatch):
    may_end, threads = threading.Event(), {}

    def read(body, *_):
        threads[len(body)] = threading.current_thread()
        return len(body) <= 2 * MAX_DECODED or may_end.wait(30)

    monkeypatch.setattr(classify, "read_prompt", read)
    assessor = classify.Assessor(None, None)
    huge = asyncio.ensure_future(assessor.prompt(bytes(20 * MAX_DECODED), "/", ""))
    await until(lambda: threads)
    for size in (MAX_DECODED, 2 * MAX_DECODED):
        await assessor.prompt(bytes(size), "/", "")
    assert not huge.done()
    assert threads[MAX_DECODED] is threading.current_thread(), "an everyday one takes no thread"
    may_end.set()
    await huge
