import json
import ssl
import subprocess

import pytest

from asgi_admission.engines import upstream as upstream_module
from tests.harness import CHAT, until
from tests.programs import needs_program

from .wire import STREAM, proxy_to, whole

pytestmark = pytest.mark.anyio

LLAMA_CPP = b"server: llama.cpp"
CACHE_INFO = (
    'vllm:cache_config_info{block_size="16",enable_prefix_caching="%s",engine="%d",'
    'kv_cache_size_tokens="%s",sliding_window="None"} 1.0\n'
)


def props(slots):
    page = {
        "total_slots": slots,
        "default_generation_settings": {"n_ctx": 1000},
        "build_info": "b1",
    }
    return whole(page, 200, LLAMA_CPP)


def vllm(caches=True, engines=1, tokens=8192):
    return whole("".join(CACHE_INFO % (caches, n, tokens) for n in range(engines)).encode())


def loads(*sizes):
    return whole(
        {"loads": [{"max_running_requests": n, "max_total_num_tokens": 99} for n in sizes]}
    )


@pytest.fixture
def quick_looks(monkeypatch):
    monkeypatch.setattr(upstream_module, "LOOK_EVERY", 0.01)


async def is_ready(proxy):
    return (await proxy.get("/admission/ready")).status_code == 200


@pytest.mark.parametrize(
    ("path", "page", "name", "permits", "cache"),
    [
        ("/props", props(3), "llama.cpp", 3 + 2, 3000),
        ("/metrics", vllm(), "vllm", None, 8192),
        ("/metrics", vllm(caches=False), "vllm", None, None),
        ("/metrics", vllm(tokens=None), "vllm", None, None),
        ("/v1/loads", loads(16, 16), "sglang", 32 + 8, 99),
        ("/api/version", whole({"version": "0.24.0"}), "ollama", None, None),
        ("/props", whole({"role": "router"}, 200, LLAMA_CPP), "upstream", None, None),
        ("/props", props(0), "upstream", None, None),
        ("/props", whole(b"<html>"), "upstream", None, None),
        ("/props", b"", "upstream", None, None),
        ("/metrics", whole(b"vllm:cache_config_info{\xff"), "upstream", None, None),
        ("/metrics", whole(b'vllm:cache_config_info{a="'), "upstream", None, None),
        ("/v1/loads", loads(), "upstream", None, None),
    ],
)
async def test_it_is_sized_by_what_the_upstream_tells(
    upstream, log, path, page, name, permits, cache
):
    upstream.pages[path] = page
    async with proxy_to(upstream.url) as proxy:
        status = await proxy.status()
        assert await is_ready(proxy)
    assert (status["engine"], status["max_concurrent"]) == (name, permits or 8)
    assert status["max_concurrent_source"] == ("engine" if permits else "found")
    assert log.only("started")["engine"].get("prefix_cache_tokens") == cache
    assert log.all("warning") == []


async def test_a_setting_wins_over_what_it_tells(upstream):
    upstream.pages["/props"] = props(3)
    async with proxy_to(upstream.url, max_concurrent=1) as proxy:
        assert (await proxy.status())["max_concurrent"] == 1


@pytest.mark.parametrize(("key", "permits"), [("right,other", 5), ("wrong", 8), ("", 8)])
async def test_llama_cpp_is_asked_with_its_own_key(upstream, log, monkeypatch, key, permits):
    monkeypatch.setenv("LLAMA_API_KEY", key)
    upstream.pages["/props"] = lambda asked: (
        props(3) if asked.header(b"authorization") == b"Bearer right" else whole({}, 401, LLAMA_CPP)
    )
    async with proxy_to(upstream.url) as proxy:
        assert (await proxy.status())["max_concurrent"] == permits
        await proxy.send()
        assert (await upstream.next()).header(b"authorization") is None
    assert ["LLAMA_API_KEY" in each["message"] for each in log.all("warning")] == [True] * (
        permits == 8
    )


async def test_another_server_is_not_shown_that_key(upstream, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "key")
    upstream.pages["/props"] = whole({}, 401)
    async with proxy_to(upstream.url):
        assert {each.header(b"authorization") for each in upstream.asked} == {None}


@pytest.mark.parametrize("observe", [False, True])
async def test_an_upstream_that_is_down_gets_a_502_in_the_routes_shape(upstream, log, observe):
    upstream.stop()
    async with proxy_to(upstream.url, observe=observe, reject_status=429) as proxy:
        assert not await is_ready(proxy)
        assert (await proxy.get("/admission/live")).status_code == 200
        for path in (CHAT, "/v1/messages", "/api/show"):
            client = await (await proxy.send(path)).read()
            body = json.loads(client.body)
            assert (client.status, body["error"]["code"]) == (502, "upstream_unavailable")
            assert (body.get("type") == "error") == (path == "/v1/messages")
    assert [line["status"] for line in log.all()] == [502, 502]
    assert "connection refused" in log.only("warning", code="upstream_unavailable")["message"]


async def test_a_certificate_that_is_not_trusted_is_named(upstream, log, tmp_path):
    make = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -keyout k -out c"
    )
    subprocess.run([needs_program("openssl"), *make.split()], cwd=tmp_path, check=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "c", tmp_path / "k")
    upstream.stop()
    await upstream.start(context)
    async with proxy_to(upstream.url.replace("http://", "https://me:secret@")) as proxy:
        assert (await (await proxy.send()).read()).status == 502
        assert not await is_ready(proxy)
    message = log.only("warning", code="upstream_unavailable")["message"]
    assert ("certificate verify failed" in message, "secret" in message) == (True, False)


async def test_the_first_request_after_it_comes_up_is_served(upstream, log):
    upstream.stop()
    async with proxy_to(upstream.url) as proxy:
        upstream.pages["/props"] = props(3)
        await upstream.start()
        client = await proxy.send()
        (await upstream.next()).write(whole())
        assert (await client.read()).status == 200
        await proxy.has(max_concurrent=5, engine="llama.cpp", max_concurrent_source="engine")
    assert "runs 3 requests" in log.only("warning", code="upstream_recovered")["message"]


async def test_llama_cpp_is_not_up_until_its_model_is_loaded(upstream, quick_looks):
    upstream.pages["/props"] = whole({}, 503, LLAMA_CPP)
    async with proxy_to(upstream.url) as proxy:
        assert not await is_ready(proxy)
        upstream.pages["/props"] = props(1)
        await until(lambda: is_ready(proxy))
        await proxy.has(max_concurrent=3)


async def test_a_restart_is_followed_without_any_request(upstream, log, quick_looks):
    upstream.pages["/props"] = props(1)
    async with proxy_to(upstream.url) as proxy:
        for outages, slots in enumerate((8, 2), 1):
            upstream.stop()
            await until(lambda n=outages: len(log.all("warning", code="upstream_unavailable")) == n)
            assert not await is_ready(proxy)
            upstream.pages["/props"] = props(slots)
            await upstream.start()
            await proxy.has(max_concurrent=slots + 2)
            assert await is_ready(proxy)
    codes = [line["code"] for line in log.all("warning")]
    assert codes == ["upstream_unavailable", "upstream_recovered"] * 2


@pytest.mark.parametrize("answer", [b"", STREAM, whole({}, 503)])
async def test_a_restart_between_two_looks_shows_by_a_failure(upstream, quick_looks, answer):
    upstream.pages["/props"] = props(1)
    async with proxy_to(upstream.url) as proxy:
        await proxy.send()
        upstream.pages["/props"] = props(8)
        (request := await upstream.next()).write(answer)
        request.close()
        await proxy.has(max_concurrent=10)


async def test_a_restart_empties_the_mirror(upstream, log, quick_looks):
    async def expects_a_hit(name):
        client = await proxy.send("/completion", b"x-request-id: " + name.encode(), body=prompt)
        (await (await upstream.next()).read()).write(whole())
        await client.read()
        return (await log.wait(request_id=name))["expected_cached_tokens"] > 0

    upstream.pages["/props"], prompt = props(4), {"prompt": "word " * 800}
    async with proxy_to(upstream.url) as proxy:
        assert [await expects_a_hit("first"), await expects_a_hit("again")] == [False, True]
        upstream.stop()
        await log.wait("warning", code="upstream_unavailable")
        await upstream.start()
        assert not await expects_a_hit("after")


async def test_those_that_run_and_wait_get_a_502_when_it_dies(upstream, log):
    async with proxy_to(upstream.url, max_concurrent=1) as proxy:
        clients = [await proxy.send() for _ in range(4)]
        await upstream.next()
        await proxy.has(queued=3)
        upstream.stop()
        assert [(await each.read()).status for each in clients] == [502] * 4
        assert not await is_ready(proxy)
        await proxy.has(in_flight=0, queued=0)
    assert len(log.all(outcome="rejected", reason="upstream_unavailable")) == 3
    assert len(upstream.requests) == 1


async def test_its_metrics_count_our_waiters_and_carry_ours(upstream):
    page = b"llamacpp:requests_processing 1\nllamacpp:requests_deferred 1\n"
    upstream.pages["/metrics"] = whole(page, 200, b"content-type: text/plain")
    async with proxy_to(upstream.url, max_concurrent=1) as proxy:
        for _ in range(3):
            await proxy.send()
        await proxy.has(queued=2)
        shown = (await proxy.get("/metrics")).text
    assert shown.startswith("llamacpp:requests_processing 1\nllamacpp:requests_deferred 3.0\n")
    assert "\nadmission_queued" in shown
