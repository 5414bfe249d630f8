"""Every row of a request's life: one line, the permit back once, and no task left."""

import asyncio
import contextvars
import gc
import itertools
import weakref

import pytest

from asgi_admission import AdmissionMiddleware, current_request
from tests.harness import DONE, Call, HeldApp, chunk, event, start, token, turns

pytestmark = pytest.mark.anyio


class Stage:
    """One permit. The request named `a` runs the script; any other is held."""

    def __init__(self, script, **settings):
        self.script, self.others = script, HeldApp()
        self.app = AdmissionMiddleware(self, **{"max_concurrent": 1, **settings})
        self._tasks_before = asyncio.all_tasks()

    async def __call__(self, scope, receive, send):
        app = self.script if current_request().id == "a" else self.others
        await app(scope, receive, send)

    async def assert_clean(self):
        """Exactly one permit is there again, as the app sees it."""
        assert asyncio.all_tasks() == self._tasks_before
        probes = [Call(self.app, name) for name in ("probe-1", "probe-2")]
        await turns()
        assert self.others.running == {"probe-1"}
        self.others.finish_all()
        await asyncio.gather(*(probe.task for probe in probes))


def sends(*steps):
    async def script(scope, receive, send):
        for step in steps:
            if isinstance(step, BaseException):
                raise step
            await (send(step) if isinstance(step, dict) else step(receive))

    return script


async def forever(_):
    await asyncio.Event().wait()


async def until_disconnect(receive):
    while (await receive())["type"] != "http.disconnect":
        pass


def ending(line):
    return line["outcome"], line["reason"], line["status"]


LAST = chunk(more=False)
ERROR_EVENT = chunk(event(error={"type": "Overloaded", "message": "secret"}))
PATHSEND = {"type": "http.response.pathsend", "path": "/file"}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ((start(), chunk(token()), LAST), ("completed", None, 200)),
        ((start(), PATHSEND), ("completed", None, 200)),
        ((start(404), LAST), ("failed", "http_error", 404)),
        ((start(), ERROR_EVENT, LAST), ("failed", "stream_error", 200)),
        ((start(), chunk(token())), ("failed", "truncated", 200)),
        ((), ("failed", "truncated", None)),
    ],
)
async def test_the_app_returns(log, steps, expected):
    stage = Stage(sends(*steps))
    await Call(stage.app)
    await stage.assert_clean()
    assert ending(log.only(request_id="a")) == expected


@pytest.mark.parametrize("sent", [(), (start(), chunk(token())), (start(), LAST)])
async def test_an_exception_goes_on_outwards_and_only_its_class_is_logged(log, sent):
    stage = Stage(sends(*sent, KeyError("secret")))
    with pytest.raises(KeyError, match="secret"):
        await Call(stage.app)
    await stage.assert_clean()
    line = log.only(request_id="a")
    assert (line["outcome"], line["reason"]) == ("failed", "exception")
    assert line["error_type"] == "KeyError"
    assert "secret" not in str(line)


@pytest.mark.parametrize("last_step", [LAST, OSError("midway")])
async def test_the_next_request_starts_only_when_the_body_ends(log, last_step):
    go_on = asyncio.Event()
    stage = Stage(sends(start(), chunk(token()), lambda _: go_on.wait(), last_step))
    first = Call(stage.app)
    await first.got_bytes.wait()
    second = Call(stage.app, "b")
    await turns()
    assert stage.others.started == []
    go_on.set()
    await second.got_bytes.wait()
    stage.others.finish_all()
    await asyncio.wait([first.task, second.task])
    assert first.task.exception() is (None if last_step is LAST else last_step)
    line = log.only(request_id="b")
    assert (line["waited_for"], line["queue_depth"], line["peak_in_flight"]) == ("permit", 0, 1)


@pytest.mark.parametrize("sent", [(), (start(), chunk(token()), chunk(token()))])
async def test_after_a_disconnect_sends_are_dropped(log, sent):
    stage = Stage(sends(*sent, until_disconnect, until_disconnect, chunk(token()), LAST))
    call = Call(stage.app)
    await turns()
    call.leave()
    await call
    await stage.assert_clean()
    assert len(call.sent) == len(sent)
    line = log.only(request_id="a")
    assert ending(line) == ("disconnected", None, 200 if sent else None)
    assert line["phase"] == ("streaming" if sent else "running")
    assert line["bytes_sent"] == len(call.body)
    assert line["overrun_ms"] is not None


async def test_an_abandoned_stream_gets_a_labelled_estimate(log):
    call = Call(Stage(sends(start(), *[chunk(token())] * 5, until_disconnect)).app)
    await turns()
    call.leave()
    await call
    line = log.only()
    assert (line["completion_tokens"], line["tokens_exact"]) == (5, False)
    assert line["prompt_tokens"] > 0
    assert line["finish_reason"] is None


async def test_a_client_that_leaves_while_uploading_never_reaches_the_app(log):
    stage = Stage(sends(AssertionError()))
    call = Call(stage.app, body=b"{", more=True)
    call.leave()
    await call
    await stage.assert_clean()
    line = log.only(request_id="a")
    assert (*ending(line), line["phase"]) == ("disconnected", None, None, "receiving")
    assert line["queue_ms"] is None


@pytest.mark.parametrize(
    "sent",
    [
        (start(), chunk(token()), chunk(DONE)),
        (start(), chunk(event(type="message_stop"))),
        (start(headers=[(b"content-length", b"2")]), chunk(b"{}")),
    ],
)
async def test_leaving_after_the_end_marker_is_a_success(log, sent):
    flags = []

    async def note_flag(_):
        flags.append(current_request().disconnected)

    stage = Stage(sends(*sent, until_disconnect, note_flag))
    call = Call(stage.app)
    await turns()
    call.leave()
    await call
    await stage.assert_clean()
    assert (ending(log.only(request_id="a")), flags) == (("completed", None, 200), [False])


@pytest.mark.parametrize("blocked", [chunk(token()), chunk(DONE, more=False)])
async def test_a_client_that_stops_reading_counts_as_gone(log, blocked):
    async def stop_reading(_):
        call.reading.clear()

    stage = Stage(sends(start(), stop_reading, blocked, until_disconnect), send_timeout="10ms")
    call = Call(stage.app)
    await call
    await stage.assert_clean()
    assert ending(log.only(request_id="a")) == ("disconnected", "slow_client", 200)


@pytest.mark.parametrize(
    "error", [OSError(), RuntimeError("<TCPTransport>; the handler is closed")]
)
async def test_a_send_that_raises_for_a_closed_socket_is_a_disconnect(log, error):
    stage = Stage(sends(start(), chunk(token()), until_disconnect), on_disconnect="wait")
    call = Call(stage.app, asgi={"spec_version": "2.4"})
    call.send_error = error
    await call
    await stage.assert_clean()
    assert ending(log.only(request_id="a")) == ("disconnected", None, None)
    assert call.scope["asgi"]["spec_version"] == "2.3", "our send() does not raise"


@pytest.mark.parametrize(
    ("earlier", "last", "outcome"), [(DONE, b"", "completed"), (b"", DONE, "disconnected")]
)
async def test_a_last_chunk_that_cannot_be_sent(log, earlier, last, outcome):
    async def close_socket(_):
        call.send_error = OSError()

    call = Call(Stage(sends(start(), chunk(earlier), close_socket, chunk(last, more=False))).app)
    await call
    assert log.only()["outcome"] == outcome


async def test_a_send_that_raises_for_the_apps_mistake_still_raises(log):
    call = Call(Stage(sends(start())).app)
    call.send_error = RuntimeError("Unexpected ASGI message")
    with pytest.raises(RuntimeError, match="Unexpected"):
        await call
    assert log.only()["reason"] == "exception"


@pytest.mark.parametrize("after_turns", range(8))
async def test_a_cancel_by_the_server_in_any_turn(log, after_turns):
    stage = Stage(sends(start(), chunk(token()), forever))
    call = Call(stage.app)
    await turns(after_turns + 1)
    call.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    await stage.assert_clean()
    assert ending(log.only(request_id="a"))[:2] == ("failed", "cancelled")


@pytest.mark.parametrize("lead", range(-4, 5))
async def test_the_last_chunk_and_a_disconnect_at_about_the_same_turn(log, lead):
    go_on = asyncio.Event()
    stage = Stage(sends(start(), chunk(token()), lambda _: go_on.wait(), LAST))
    call = Call(stage.app)
    await call.got_bytes.wait()
    first, second = (go_on.set, call.leave) if lead >= 0 else (call.leave, go_on.set)
    first()
    await turns(abs(lead))
    second()
    await call
    await stage.assert_clean()
    delivered = call.sent[-1] == LAST
    assert log.only(request_id="a")["outcome"] == ("completed" if delivered else "disconnected")


@pytest.mark.parametrize(
    ("how", "lead"), list(itertools.product(("leave", "cancel"), range(-3, 6)))
)
async def test_a_grant_and_a_departure_at_about_the_same_turn(log, how, lead):
    stage = Stage(sends(until_disconnect))
    holder = Call(stage.app, "holder")
    await holder.got_bytes.wait()
    call = Call(stage.app)
    await turns()
    steps = [
        lambda: stage.others.finish("holder"),
        call.leave if how == "leave" else call.task.cancel,
    ]
    first, second = steps if lead >= 0 else steps[::-1]
    first()
    await turns(abs(lead))
    second()
    await asyncio.wait([call.task, holder.task])
    await stage.assert_clean()
    assert log.only(request_id="a")["outcome"] == ("disconnected" if how == "leave" else "failed")


@pytest.mark.parametrize("offset", [-0.0005, 0, 0.0005])
async def test_a_grant_and_a_timeout_at_about_the_same_turn(log, offset):
    stage = Stage(sends(start(), LAST), queue_timeout=0.02)
    holder = Call(stage.app, "holder")
    await holder.got_bytes.wait()
    call = Call(stage.app)
    asyncio.get_running_loop().call_later(0.02 + offset, stage.others.finish, "holder")
    await asyncio.gather(call.task, holder.task)
    assert ending(log.only(request_id="a")) in {
        ("completed", None, 200),
        ("rejected", "queue_timeout", 503),
    }
    assert log.only(request_id="a")["status"] == call.status
    await stage.assert_clean()


async def test_work_after_the_last_chunk_delays_neither_permit_nor_line(log):
    background = asyncio.Event()
    stage = Stage(sends(start(), LAST, lambda _: background.wait()))
    first, second = Call(stage.app), Call(stage.app, "b")
    await second.got_bytes.wait()
    assert (await log.wait(request_id="a"))["outcome"] == "completed"
    assert not first.task.done()
    background.set()
    stage.others.finish_all()
    await asyncio.gather(first.task, second.task)
    assert len(log.all(request_id="a")) == 1


async def test_a_silent_request_is_reported_as_stalled(log):
    call = Call(Stage(sends(start(), until_disconnect), stall_warning="10ms").app)
    stalled = await log.wait("stalled")
    assert (stalled["request_id"], stalled["phase"]) == ("a", "streaming")
    assert stalled["silent_ms"] >= 10
    call.leave()
    await call


async def test_middleware_outside_sees_the_context_that_the_app_set(log):
    user, seen = contextvars.ContextVar("user"), []

    async def log_in(_):
        user.set("someone")

    async def outside(scope, receive, send):
        await Stage(sends(log_in, start(), LAST)).app(scope, receive, send)
        seen.extend((user.get(), current_request().id))

    await Call(outside)
    assert seen == ["someone", None]


async def test_nothing_keeps_a_finished_request_alive(log):
    requests = []

    async def remember(_):
        requests.append(weakref.ref(current_request()))

    stage = Stage(sends(remember, start(), chunk(token()), LAST))
    await Call(stage.app)
    await turns()
    gc.collect()
    assert requests[0]() is None


async def test_a_fault_between_the_grant_and_the_app_gives_the_permit_back(log):
    stage = Stage(sends(start(), LAST))
    with pytest.raises(TypeError):
        await Call(stage.app, state=None)
    await stage.assert_clean()
    assert ending(log.only(request_id="a")) == ("failed", "exception", None)


@pytest.mark.parametrize("more_chunks", [0, 3])
async def test_a_finished_request_does_not_wait_for_the_garbage_collector(log, more_chunks):
    requests = weakref.WeakSet()

    async def app(scope, receive, send):
        requests.add(current_request())
        await send(start())
        for left in range(more_chunks, -1, -1):
            await send(chunk(token(), more=bool(left)))

    middleware = AdmissionMiddleware(app)
    gc.disable()
    try:
        await Call(middleware)
        await turns()
        assert (len(requests), log.only()["outcome"]) == (0, "completed")
    finally:
        gc.enable()
