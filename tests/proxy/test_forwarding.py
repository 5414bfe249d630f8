import asyncio
import base64
import gzip
import json
import random

import pytest

from tests.harness import CHAT, DONE, QUESTION, event, token

from .wire import STREAM, FakeUpstream, chunked, proxy_to, whole

pytestmark = pytest.mark.anyio

UNFRAMED = b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n"
GATED_OR_NOT = pytest.mark.parametrize("path", [CHAT, "/api/pull"])


@GATED_OR_NOT
async def test_a_request_and_its_reply_pass_as_they_are(proxy, upstream, path):
    ours = [b"authorization: Bearer k", b"x-twice: 1", b"x-twice: 2", "x-name: Zoë".encode()]
    of_one_hop = [b"connection: x-hop", b"x-hop: 1", b"te: trailers", b"proxy-authorization: p"]
    target, body = f"{path}?a=%2f+%7E&b=[1]&b", gzip.compress(b"{}")
    client = await proxy.send(target, *ours, b"content-encoding: gzip", *of_one_hop, body=body)
    request = await (await upstream.next()).read()
    assert (request.target, request.body) == (target.encode(), body)
    assert {b": ".join(each) for each in request.headers} == {
        *ours,
        b"content-encoding: gzip",
        b"content-length: %d" % len(body),
        b"host: 127.0.0.1:%d" % upstream.port,
        b"connection: close",
    }

    theirs = [b"server: s", b"date: d", b"set-cookie: a=1", b"set-cookie: b=2", b"x-raw: \xff"]
    theirs += [b"content-encoding: gzip", b"x-long: " + b"x" * 20_000]
    request.write(whole(body, 418, *theirs, b"Connection: X-Hop", b"X-Hop: 1", b"Keep-Alive: 5"))
    await client.read()
    assert (client.status, client.body) == (418, body)
    got = [b": ".join(each) for each in client.headers if each[0] != b"x-request-id"]
    assert got == [b"content-length: %d" % len(body), *theirs]


async def test_nothing_is_added_to_a_request_not_even_an_earlier_cookie(upstream):
    async with proxy_to(f"http://localhost:{upstream.port}") as proxy:
        for _ in range(2):
            client = await proxy.send("/v1/models/org%2Fname", method="GET", body=None)
            request = await upstream.next()
            assert request.target == b"/v1/models/org%2Fname"
            assert [name for name, _ in request.headers] == [b"host", b"connection"]
            request.write(whole(b"", 200, b"set-cookie: a=1; Path=/"))
            await client.read()


@GATED_OR_NOT
async def test_each_chunk_is_passed_on_before_the_next_exists(proxy, upstream, path):
    client, request, sent = await proxy.send(path), await upstream.next(), b""
    request.write(STREAM)
    await client.read(lambda end: end.has_head)
    for piece in (b"d", token()[1:], token("é"), DONE):
        request.write(chunked(piece))
        sent += piece
        await client.read(lambda end, sent=sent: end.body == sent)
    assert not client.is_whole
    request.write(chunked(b""))
    assert (await client.read()).is_whole


@pytest.mark.parametrize("is_chunked", [False, True])
async def test_an_upload_is_passed_on_as_it_comes(proxy, upstream, is_chunked):
    first, rest = b"first", random.Random(0).randbytes(3 << 20)
    length = b"content-length: %d" % len(first + rest)
    framing, frame = (b"transfer-encoding: chunked", chunked) if is_chunked else (length, bytes)
    client = await proxy.send("/api/blobs/a", framing, body=None)
    client.write(frame(first))
    request = await (await upstream.next()).read(lambda end: end.body == first)
    client.write(frame(rest) + frame(b""))
    assert (await request.read()).body == first + rest
    assert tuple(framing.split(b": ")) in request.headers


@pytest.mark.parametrize("head", [STREAM, b"HTTP/1.0 200 OK\r\n\r\n"])
async def test_a_large_reply_outlasts_its_connection(proxy, upstream, head):
    body = random.Random(0).randbytes(8 << 20)
    client, request = await proxy.send("/file"), await (await upstream.next()).read()
    request.write(head + (chunked(body) + chunked(b"") if head is STREAM else body))
    request.close()
    assert ((await client.read()).is_whole, client.body == body) == (True, True)


async def test_a_large_prompt_arrives_whole(proxy, upstream):
    body = json.dumps({"prompt": "word " * 500_000}).encode()
    await proxy.send("/completion", body=body)
    assert (await (await upstream.next()).read()).body == body


async def test_a_client_that_offers_http_2_is_served_with_its_body(proxy, upstream):
    """As Java's does, by default."""
    offer = (b"connection: Upgrade, HTTP2-Settings", b"upgrade: h2c", b"http2-settings: AA")
    await proxy.send(CHAT, *offer)
    request = await (await upstream.next()).read()
    assert (json.loads(request.body), request.header(b"upgrade")) == (QUESTION, None)


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 304), ("DELETE", 204)])
async def test_a_reply_without_a_body(proxy, upstream, caplog, method, status):
    client = await proxy.send("/", b"connection: close", method=method, body=None)
    length = b"content-length: 17\r\n" * (status != 204)
    (await upstream.next()).write(b"HTTP/1.1 %d X\r\n%b\r\n" % (status, length))
    await client.closed()
    assert (client.status, client.body) == (status, b"")
    assert [each.message for each in caplog.records if each.levelname == "ERROR"] == []


async def test_other_routes_pass_while_the_queue_is_full(upstream, log):
    async with proxy_to(upstream.url, max_concurrent=1, max_queue=0) as proxy:
        await proxy.send()
        await upstream.next()
        for path in ("/completion", "/api/chat", "/infill", "/v1/embeddings", "/%63ompletion"):
            assert (await (await proxy.send(path)).read()).status == 503
        for method, path in (("GET", "/v1/models"), ("POST", "/tokenize"), ("POST", "/api/show")):
            client = await proxy.send(path, method=method)
            (await upstream.next()).write(whole())
            assert (await client.read()).status == 200


async def test_no_pool_limits_the_requests(upstream):
    async with proxy_to(upstream.url, max_concurrent=120) as proxy:
        for _ in range(120):
            await proxy.send()
            await upstream.next()
        assert (await proxy.status())["in_flight"] == 120


async def test_no_timeout_cuts_a_silent_request(proxy, upstream):
    client, request, loop = await proxy.send(), await upstream.next(), asyncio.get_running_loop()
    real_time = loop.time
    loop.time = lambda: real_time() + 7200
    await proxy.status()
    request.write(whole(b"late"))
    assert (await client.read()).body == b"late"


@GATED_OR_NOT
@pytest.mark.parametrize("so_far", [b"", STREAM, STREAM + chunked(token())])
async def test_a_client_that_leaves_closes_its_request(upstream, log, path, so_far):
    async with proxy_to(upstream.url, disconnect_grace=3600) as proxy:
        client, request = await proxy.send(path), await upstream.next()
        request.write(so_far)
        await client.read(lambda end: end.has_head or not so_far)
        client.close()
        await request.closed()
        if path == CHAT:
            assert (await log.wait())["outcome"] == "disconnected"
        await proxy.has(in_flight=0)


async def test_an_upload_that_breaks_off_does_not_look_whole(proxy, upstream):
    client = await proxy.send("/api/blobs/a", b"transfer-encoding: chunked", body=None)
    client.write(chunked(b"half"))
    request = await upstream.next()
    client.close()
    await request.closed()
    assert not request.is_whole


async def test_a_waiter_that_leaves_never_reaches_the_upstream(upstream, log):
    async with proxy_to(upstream.url, max_concurrent=1) as proxy:
        first, request = await proxy.send(), await upstream.next()
        leaver = await proxy.send(CHAT, b"x-request-id: leaver")
        await proxy.has(queued=1)
        leaver.close()
        await log.wait(request_id="leaver", phase="queued")
        request.write(whole())
        await first.read()
        await proxy.has(in_flight=0)
    assert upstream.requests == [request]


async def test_a_request_that_runs_too_long_is_closed(upstream):
    async with proxy_to(upstream.url, run_timeout="50ms", disconnect_grace=3600) as proxy:
        client = await proxy.send()
        await (await upstream.next()).closed()
        assert (await client.read()).status == 504


@pytest.mark.parametrize(
    ("sent", "then"),
    [
        (STREAM + chunked(token()), b""),
        (STREAM + chunked(token()), b"not a chunk\r\n"),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 999\r\n\r\n" + token(), b""),
        (UNFRAMED + token(), b""),
    ],
)
async def test_a_reply_that_breaks_off_does_not_look_whole(proxy, upstream, log, sent, then):
    client, request = await proxy.send(), await (await upstream.next()).read()
    request.write(sent)
    await client.read(lambda end: end.body == token())
    request.write(then)
    request.close()
    await client.closed()
    assert not client.is_whole
    line = await log.wait()
    assert (line["outcome"], line["reason"]) == ("failed", "truncated")
    assert upstream.requests == [request]


@pytest.mark.parametrize("body", [token() + DONE, event(progress=1)])
async def test_a_reply_may_end_by_closing_its_connection(proxy, upstream, log, body):
    client, request = await proxy.send(), await (await upstream.next()).read()
    request.write(UNFRAMED + body)
    request.close()
    assert ((await client.read()).is_whole, client.body) == (True, body)
    assert (await log.wait())["outcome"] == "completed"


@pytest.mark.parametrize("answer", [b"", b"not HTTP\r\n\r\n"])
@pytest.mark.parametrize(("method", "path"), [("POST", CHAT), ("PUT", "/generate"), ("GET", "/a")])
async def test_a_request_without_an_answer_is_not_sent_again(proxy, upstream, method, path, answer):
    client, request = await proxy.send(path, method=method), await (await upstream.next()).read()
    request.write(answer)
    request.close()
    await client.read()
    assert (client.status, json.loads(client.body)["error"]["code"]) == (
        502,
        "upstream_unavailable",
    )
    assert upstream.requests == [request]


async def test_it_talks_to_no_other_server(upstream, monkeypatch):
    async with FakeUpstream() as other:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, other.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        host, moved = f"127.0.0.1:{other.port}", f"{other.url}/a".encode()
        upstream.pages["/props"] = whole(b"", 307, b"location: " + moved)
        async with proxy_to(upstream.url) as proxy:
            for target in (f"//{host}/a", f"/@{host}/a", f"/{other.url}", "/"):
                client = await proxy.send(target, b"host: " + host.encode())
                request = await upstream.next()
                assert request.target == target.encode()
                assert request.header(b"host") == b"127.0.0.1:%d" % upstream.port
                request.write(whole(b"", 307, b"location: " + moved))
                assert ((await client.read()).status, client.header(b"location")) == (307, moved)
            assert (await (await proxy.send(f"{other.url}/a")).read()).status == 400
        assert other.requests == other.asked == []


@pytest.mark.parametrize(("moved_to", "shown"), [("/a?b", b"/a?b"), ("//a.test", b"/a.test")])
async def test_a_redirect_does_not_lead_around_the_proxy(proxy, upstream, moved_to, shown):
    client = await proxy.send()
    (await upstream.next()).write(whole(b"", 307, f"Location: {upstream.url}{moved_to}".encode()))
    assert (await client.read()).header(b"location") == shown


@pytest.mark.parametrize(
    "path", ["/../a", "/a/%2e%2E/completion", "/./completion", "/a/..", "/%u0063ompletion", "*"]
)
async def test_a_path_that_may_mean_another_is_refused(proxy, upstream, path):
    client = await (await proxy.send(path)).read()
    assert (client.status, json.loads(client.body)["error"]["code"]) == (400, "bad_path")
    assert upstream.requests == []


async def test_the_urls_path_and_login_go_with_each_request(upstream, log):
    url = f"http://someone:se%2Fcret@127.0.0.1:{upstream.port}/base/"
    async with proxy_to(url, admin_token="t") as proxy:
        await proxy.send(CHAT, b"authorization: Bearer unused")
        request = await upstream.next()
        assert request.target == f"/base{CHAT}".encode()
        for each in (request, *upstream.asked):
            assert each.header(b"authorization") == b"Basic " + base64.b64encode(b"someone:se/cret")
        upstream.stop()
        await log.wait("warning", code="upstream_unavailable")
        shown = [await proxy.status(), (await (await proxy.send()).read()).body]
    shown += [log.all(each) for each in ("started", "warning", "request")]
    assert "cret" not in str(shown)
    assert "someone" not in str(shown)
