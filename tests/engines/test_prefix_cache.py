"""What the mirror is told of a real engine's prefix cache. Run by `tests/engines/run`."""

import os
import uuid

import pytest

from tests.processes import RawClient, eventually

from .launch import MODEL, RealEngine

NAME, PROCESSES = os.environ["ENGINE"], int(os.environ["ENGINE_PROCESSES"])
CACHE_TOKENS = 8192
RESET = {"vllm": "/reset_prefix_cache", "sglang": "/flush_cache"}[NAME]
PATHS = ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses")


@pytest.fixture(scope="module")
def running_engine(tmp_path_factory):
    """With no flag that makes the engine report cached tokens."""
    folder, for_reset = tmp_path_factory.mktemp(NAME), {"VLLM_SERVER_DEV_MODE": "1"}
    with RealEngine(
        NAME, folder, processes=PROCESSES, cache_tokens=CACHE_TOKENS, variables=for_reset
    ) as engine:
        eventually(lambda: len(engine.lines("started")) == PROCESSES, 300)
        yield engine


def new_request(path):
    """Of about 450 tokens, which begins like no other."""
    text = f"{uuid.uuid4().hex} " + "The river runs past the old mill. " * 50
    if path == "/v1/responses":
        return {"model": MODEL, "input": text, "max_output_tokens": 4}
    if path == "/v1/completions":
        return {"model": MODEL, "prompt": text, "max_tokens": 4}
    return {"model": MODEL, "messages": [{"role": "user", "content": text}], "max_tokens": 4}


def line_of(engine, path, body):
    request_id = uuid.uuid4().hex
    engine.client.post(path, json=body, headers={"x-request-id": request_id}).raise_for_status()
    return engine.line(request_id)


def assert_cached(engine, line):
    """All but the last block, which the engine computes again."""
    block = engine.lines("started")[0]["engine"]["cache_block"]
    assert line["prompt_tokens"] - block <= line["cached_tokens"] < line["prompt_tokens"]
    assert line["cached_tokens"] % block == 0


def test_the_started_line_has_the_size_that_the_engine_was_given(engine):
    found = engine.lines("started")[0]["engine"]
    assert found["prefix_cache_tokens"] == pytest.approx(CACHE_TOKENS, abs=found["cache_block"])
    assert found["missing"] == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_prompt_is_logged_as_cached_the_second_time(engine, path, stream):
    body = {**new_request(path), "stream": stream}
    assert line_of(engine, path, body)["cached_tokens"] < 50, "only the template can be"
    assert_cached(engine, line_of(engine, path, body))


def test_an_abandoned_request_has_its_cached_tokens(engine):
    path = "/v1/completions"
    line_of(engine, path, body := new_request(path))
    endless = {**body, "stream": True, "max_tokens": 400, "ignore_eos": True}
    RawClient(engine.port, path, endless, "abandoned").read_until(b"data:", times=3).leave()
    assert engine.line("abandoned")["outcome"] == "disconnected"
    assert_cached(engine, engine.line("abandoned"))


@pytest.mark.skipif(PROCESSES > 1, reason="each process has a mirror of its own")
def test_a_reset_empties_the_mirror_with_the_cache(engine):
    path = "/v1/completions"
    line_of(engine, path, body := new_request(path))
    assert line_of(engine, path, body)["expected_cached_tokens"] > 0

    def has_reset():
        """The engine turns it down until the last request has let go of its blocks."""
        reply = engine.client.post(RESET)
        return reply.is_success and (NAME == "sglang" or reply.json()["success"])

    eventually(has_reset)
    line = line_of(engine, path, body)
    assert (line["cached_tokens"], line["expected_cached_tokens"] or 0) == (0, 0)


@pytest.mark.skipif(NAME != "vllm", reason="vLLM's")
def test_beam_search_is_logged_with_one_prompt(engine):
    path = "/v1/completions"
    plain = line_of(engine, path, body := new_request(path))
    line = line_of(engine, path, {**body, "use_beam_search": True, "n": 2})
    assert line["prompt_tokens"] == plain["prompt_tokens"]
    assert_cached(engine, line)
