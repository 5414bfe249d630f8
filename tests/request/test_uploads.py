"""Bodies that are slow, large or refused."""

import asyncio
import json
import threading
import tracemalloc

import pytest
from starlette.responses import Response

from asgi_admission import AdmissionMiddleware
from tests.harness import Call, block_the_loop, chunk, start, turns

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
    steady = Call(app, body=b"x" * 90, more=True)
    await asyncio.sleep(0.2)
    block_the_loop(2)
    await asyncio.sleep(0.1)
    assert (await Call(app, "b", body=b"x" * 20)).error_code == "queue_full"
    steady.upload(b"x")
    assert (await steady).body == b"91"


async def test_uploads_that_trickle_yield_their_room_when_it_is_short(log):
    app = AdmissionMiddleware(counts_bytes, max_body=1000, max_buffered=4000, body_timeout=60)
    await Call(app, path="/admission/metrics", method="GET")  # time flies while it is imported
    slow = [Call(app, str(number), body=b"x" * 990, more=True) for number in range(4)]
    await asyncio.sleep(50)
    assert (await Call(app, "early", body=b"x" * 100)).error_code == "queue_full"
    status = await Call(app, path="/admission/status", method="GET")
    assert json.loads(status.body)["buffered_bytes"] == 4 * 990
    metrics = await Call(app, path="/admission/metrics", method="GET")
    assert b"admission_buffered_bytes 3960" in metrics.body
    for upload in slow:
        upload.upload(b"x", more=True)
    await asyncio.sleep(20)
    assert (await Call(app, "late", body=b"x" * 100)).body == b"100"
    for upload in slow[1:]:
        upload.upload(b"x")
    assert [(await upload).status for upload in slow] == [408, 200, 200, 200]
    status = await Call(app, path="/admission/status", method="GET")
    assert json.loads(status.body)["buffered_bytes"] == 0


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
        for thread in threading.enumerate():
            if thread.name == "admission-read":  # it has the body until it has ended
                thread.join()
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert int(call.body) == 20 * MIB + 12
    assert (peak < 25 * MIB, left < MIB) == (True, True)
