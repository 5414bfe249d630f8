"""Bodies that are slow, large or refused."""

import asyncio
import json
import tracemalloc

import pytest
from starlette.responses import Response

from asgi_admission import AdmissionMiddleware
from tests.harness import Call, HeldApp, block_the_loop, chunk, start, turns, until

from .test_clean_up import now
from .test_endings import LAST, sends

pytestmark = pytest.mark.anyio
VIRTUAL_TIME = True
MIB = 1 << 20


async def counts_bytes(scope, receive, send):
    size, message = 0, {"more_body": True}
    while message["more_body"]:
        size += len((message := await receive())["body"])
    await Response(str(size))(scope, receive, send)


@pytest.mark.parametrize("blocks", [[2], [2, 2, 2], [0.3] * 8])
async def test_time_in_which_the_loop_was_blocked_is_not_the_uploads(log, blocks):
    app = AdmissionMiddleware(counts_bytes, body_timeout=1)
    steady, silent = (Call(app, name, body=b"x", more=True) for name in "ab")
    await asyncio.sleep(0.2)
    for seconds in blocks:
        block_the_loop(seconds)
        await asyncio.sleep(0.001)
    steady.upload(b"x")
    assert ((await steady).body, (await silent).status) == (b"2", 408)


async def test_nor_is_it_the_readers(log):
    call = Call(AdmissionMiddleware(sends(start(), chunk(b"x"), LAST), send_timeout=1))
    call.reading.clear()
    await asyncio.sleep(0.2)
    block_the_loop(2)
    await asyncio.sleep(0.2)
    call.reading.set()
    await call
    assert log.only()["outcome"] == "completed"


async def test_nor_does_it_make_an_upload_yield_its_room(log):
    app = AdmissionMiddleware(counts_bytes, body_timeout=1, max_buffered=100)
    steady = Call(app, body=b"x" * 40, more=True)
    await asyncio.sleep(0.2)
    block_the_loop(2)
    await asyncio.sleep(0.1)
    assert (await Call(app, "b", body=b"x" * 70)).error_code == "queue_full"
    steady.upload(b"x")
    assert (await steady).body == b"41"


async def test_uploads_that_trickle_yield_their_room_even_to_a_larger_body(log):
    app = AdmissionMiddleware(counts_bytes, max_body=1000, max_buffered=2000, body_timeout=60)
    await Call(app, path="/admission/metrics", method="GET")  # time flies while it is imported
    slow = [Call(app, str(number), body=b"x" * 490, more=True) for number in range(4)]
    await asyncio.sleep(50)
    assert (await Call(app, "early", body=b"x" * 500)).error_code == "queue_full"
    status = await Call(app, path="/admission/status", method="GET")
    assert json.loads(status.body)["buffered_bytes"] == 4 * 490
    metrics = await Call(app, path="/admission/metrics", method="GET")
    assert b"admission_buffered_bytes 1960" in metrics.body
    for upload in slow:
        upload.upload(b"x", more=True)
    await asyncio.sleep(20)
    assert (await Call(app, "late", body=b"x" * 500)).body == b"500"
    for upload in slow:
        upload.upload(b"x")
    assert sorted([(await upload).status for upload in slow]) == [200, 200, 200, 408]
    status = await Call(app, path="/admission/status", method="GET")
    assert json.loads(status.body)["buffered_bytes"] == 0


@pytest.mark.parametrize("other_client", ["192.0.2.1", "192.0.2.2"])
async def test_uploads_that_stall_one_byte_short_give_way_at_once(log, other_client):
    app = AdmissionMiddleware(counts_bytes, max_body=1000, max_buffered=4000)
    stalled = [Call(app, str(number), body=b"x" * 999, more=True) for number in range(4)]
    await turns()
    assert (await Call(app, body=b"x" * 100, client=(other_client, 1))).body == b"100"
    for upload in stalled:
        upload.upload(b"x")
    assert [(await upload).status for upload in stalled] == [200, 200, 200, 503]


async def test_the_tenant_that_holds_the_most_gives_way_though_its_bodies_are_smaller(log):
    held = HeldApp()
    app = AdmissionMiddleware(held, max_concurrent=1, max_buffered=4000)
    await Call(app, "holder").got_bytes.wait()
    many = [Call(app, str(number), body=b"x" * 100) for number in range(40)]
    await turns()
    other = Call(app, "other", body=b"x" * 1000, client=("192.0.2.2", 1))
    await turns()
    held.finish_all()
    assert (await other).status == 200
    assert [(await each).status for each in many] == [200] * 30 + [503] * 10


async def test_a_batch_of_5000_and_a_chat_behind_it_are_all_served_on_defaults(tmp_path):
    async def answers(scope, receive, send):
        await asyncio.sleep(2)
        await Response()(scope, receive, send)

    app = AdmissionMiddleware(answers, log=str(tmp_path / "log"))
    body = json.dumps({"prompt": "x" * 8000}).encode()
    calls = [Call(app, str(number), body=body) for number in range(5000)]
    calls.append(Call(app, "chat", client=("192.0.2.2", 1)))
    assert {(await call).status for call in calls} == {200}


@pytest.mark.parametrize(("pause", "ends_after"), [(1, 30), (4, 30), (100, 5)])
async def test_an_early_refusal_goes_at_once_and_the_upload_is_read_on(log, pause, ends_after):
    call, began = Call(AdmissionMiddleware(counts_bytes, max_body=10), more=True), now()
    await turns()
    assert (call.status, call.error_code) == (413, "body_too_large")
    while not (await asyncio.wait([call.task], timeout=pause))[0]:
        call.upload(b"x", more=True)
    assert now() - began == pytest.approx(ends_after, abs=0.1)


async def test_a_large_body_is_held_once(log):
    app = AdmissionMiddleware(counts_bytes, body_timeout="1h", queue_timeout="1000h")
    await Call(app, "first")
    piece = b"x" * (MIB // 16)
    tracemalloc.start()
    try:
        call = Call(app, body=b"--boundary\r\n", more=True)
        for _ in range(20 * 16):
            call.upload(piece, more=True)
        call.upload(b"")
        await call
        await until(lambda: tracemalloc.get_traced_memory()[0] < MIB)  # a thread has read it
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert int(call.body) == 20 * MIB + 12
    assert peak < 25 * MIB
