"""Shapes and sizes that the recordings do not have."""

import gzip
import json
from operator import attrgetter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asgi_admission.protocols.events import ReplyFacts
from asgi_admission.protocols.reply import (
    MAX_DOCUMENT,
    JsonLines,
    ReplyReader,
    ServerSentEvents,
    WholeBody,
)
from asgi_admission.protocols.shapes import Delta, Event
from asgi_admission.protocols.tokens import Usage
from tests.harness import event, token

SSE, JSON, NDJSON = "text/event-stream", "application/json", "application/x-ndjson"
USAGE = {"prompt_tokens": 7, "completion_tokens": 9}
CACHED = {"cached_tokens": 5}


def read(content_type, *chunks, encoding=""):
    reader = ReplyReader(content_type, encoding)
    for chunk in chunks:
        reader.feed(chunk if isinstance(chunk, bytes) else json.dumps(chunk).encode() + b"\n")
    reader.close()
    return reader.facts


def delta(**fields):
    return event(choices=[{"index": 0, "delta": fields}])


@pytest.mark.parametrize(
    ("first", "is_token"),
    [
        (delta(role="assistant", content=""), False),
        (b": keep-alive\n\n", False),
        (event(type="response.created", response={"status": "in_progress"}), False),
        (event(type="content_block_start", content_block={"type": "text", "text": ""}), False),
        (delta(content="Hi"), True),
        (delta(reasoning="Hm"), True),
        (delta(reasoning_content="Hm"), True),
        (delta(tool_calls=[{"function": {"name": "f"}}]), True),
        (event(type="content_block_delta", delta={"thinking": "Hm"}), True),
        (event(type="content_block_delta", delta={"partial_json": "{"}), True),
        (event(type="response.function_call_arguments.delta", delta="{"), True),
    ],
)
def test_what_counts_as_a_first_token(first, is_token):
    reader = ReplyReader(SSE, "")
    reader.feed(first)
    assert reader.has_first_token == is_token


@pytest.mark.parametrize(
    ("body", "usage"),
    [
        ({"data": [], "usage": {"prompt_tokens": 8, "total_tokens": 8}}, Usage(8, 0)),
        (
            {"response": "", "done": True, "prompt_eval_count": 3, "eval_count": 4},
            Usage(3, 4),
        ),
        (
            {
                "stop_reason": "tool_use",
                "usage": {"input_tokens": 1, "cache_read_input_tokens": 20, "output_tokens": 5},
            },
            Usage(21, 5, None, 20, "tool_calls"),
        ),
        (
            {"object": "response", "status": "completed", "output": [{"type": "function_call"}]},
            Usage(finish_reason="tool_calls"),
        ),
        ({"usage": {"prompt_tokens": "7", "completion_tokens": -1}}, Usage()),
        ({"choices": [{"finish_reason": "my secret"}]}, Usage()),
        ({"choices": [{"logprobs": float("nan")}], "usage": USAGE}, Usage(7, 9)),
    ],
)
def test_plain_replies(body, usage):
    assert read(JSON, body).reported() == usage


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("text/plain", event(usage=USAGE)),
        (SSE, b"data: hello\n\n"),
        (JSON, {"id": "row-1", "text": "hi", "error": None, "done": True}),
        (JSON, [{"error": "an item's", "usage": USAGE}]),
        (JSON, b"[" * 100_000),
        (JSON, b'{"usage":{"a":' + b"[" * 100_000),
        (NDJSON, b"\xff\xfe\n"),
    ],
    ids=range(7),
)
def test_any_other_body_has_no_facts(content_type, body):
    facts = read(content_type, body)
    assert facts.response_id is None
    assert (facts.reported(), facts.has_output, facts.failed) == (Usage(), False, False)


@pytest.mark.parametrize(
    ("failure", "error_type"),
    [
        (event(error="my prompt was bad"), None),
        (event(error={"code": "my prompt was bad"}), None),
        (event(error={"type": "x\ny", "code": "busy"}), "busy"),
        (event(type="error", code="server_error", message="m"), "server_error"),
        (event(type="response.failed", response={"error": {"code": "boom"}}), "boom"),
        (event(choices=[{"finish_reason": "error"}]), None),
        (b"event: error\ndata: not json\n\n", None),
    ],
)
def test_an_error_inside_a_stream(failure, error_type):
    facts = read(SSE, token(), failure)
    assert (facts.failed, facts.error_type) == (True, error_type)


def test_a_running_count_that_output_has_overtaken_is_no_longer_exact():
    opening = event(
        type="message_start", message={"usage": {"input_tokens": 5, "output_tokens": 0}}
    )
    assert read(SSE, opening).reported() == Usage(5, None)
    facts = read(SSE, event(choices=[], usage=USAGE), token(), token("several words in one event"))
    assert facts.reported() == Usage(7, None)
    assert 9 + 1 + 5 <= facts.estimated_output() <= 9 + 1 + 7


@pytest.mark.parametrize("piece", [65_536, 10**9])
def test_a_huge_reply_or_event_still_gives_its_counts(piece):
    text = 'a "usage": {"prompt_tokens": 1} ' * (MAX_DOCUMENT // 16)
    reply = {"choices": [{"text": text, "finish_reason": "length"}], "usage": USAGE}
    last = event(type="response.completed", response={"output": text, "usage": USAGE})
    for content_type, body, reason in (
        (JSON, json.dumps(reply).encode(), "length"),
        (SSE, token(text) + event(**reply), "length"),
        (SSE, last, "stop"),
    ):
        facts = read(content_type, *(body[i : i + piece] for i in range(0, len(body), piece)))
        assert facts.reported() == Usage(7, 9, finish_reason=reason)


@pytest.mark.parametrize(
    ("framer", "piece"),
    [
        (WholeBody, b"x"),
        (JsonLines, b"x"),
        (ServerSentEvents, b"data:"),
        (ServerSentEvents, b"data:\n"),
    ],
)
def test_a_document_never_grows_past_the_limit(framer, piece):
    framer, piece = framer(), piece.replace(b"\n", b"x" * 1000 + b"\n") * 2000
    for _ in range(4 * MAX_DOCUMENT // len(piece)):
        assert list(framer.feed(piece)) == []
    (document,) = framer.close()
    assert b"\0" in document, "it is marked as cut"
    assert len(document) <= MAX_DOCUMENT


def test_unreadable_encodings_give_no_counts():
    body = event(usage=USAGE)
    assert read(SSE, gzip.compress(token()) + gzip.compress(body), encoding="gzip").usage == Usage(
        7, 9
    )
    assert read(SSE, body, encoding="br").usage == Usage()
    assert read(SSE, body, encoding="gzip").usage == Usage()


NAMES = [*Event.__struct_fields__, *Delta.__struct_fields__, "finish_reason", "completion_tokens"]
ODD = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "response.x.delta", "error"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from(NAMES), ODD, max_size=3))
def test_an_event_of_odd_types_spoils_no_other(odd):
    assert read(SSE, event(**odd), event(usage=USAGE)).usage.completion_tokens == 9


def test_of_a_bulk_export_only_the_ends_are_read():
    rows = event(row=1) * 50_000
    facts = read(SSE, rows + event(error="in the middle") + rows + b"data: [DONE]\n\n")
    assert (facts.failed, facts.ended) == (False, True)


def messages_usage(fresh, read, written=None, **more):
    cache = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return {"input_tokens": fresh, **cache, **more}


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ((10, 990), (10, None)),
        ((10, 990), (None, None)),
        ((10, 990), (0, 0, 0)),
        ((10, 990), (10, 990)),
        ((10, None), (None, 990)),
        ((1000, None), (10, 990)),
        ((0, 0), (4, 990, 6)),
    ],
)
def test_the_cache_is_counted_once_whichever_event_has_it(first, last):
    facts = read(
        SSE,
        event(type="message_start", message={"usage": messages_usage(*first, output_tokens=1)}),
        event(type="content_block_delta", delta={"text": "Hi"}),
        event(type="message_delta", delta={}, usage=messages_usage(*last, output_tokens=5)),
    )
    assert facts.reported() == Usage(1000, 5, cached_tokens=990)


FIFTY_WORDS = "one " * 50


@pytest.mark.parametrize("count", [0, None])
@pytest.mark.parametrize("api", ["chat", "stream", "messages", "responses", "sglang", "ollama"])
def test_no_count_beside_real_output_is_not_exact(api, count):
    chat = {"prompt_tokens": count, "completion_tokens": count, "total_tokens": count}
    usage = {"input_tokens": count, "output_tokens": count}
    blocks = [{"type": "text", "text": FIFTY_WORDS}]
    message = {"content": FIFTY_WORDS}
    body = {
        "chat": {"choices": [{"message": message, "finish_reason": "stop"}], "usage": chat},
        "stream": event(choices=[{"delta": {"content": "one"}}], usage=chat) * 50,
        "messages": {"type": "message", "content": blocks, "usage": usage},
        "responses": {"object": "response", "output": [{"content": blocks}], "usage": usage},
        "sglang": {"text": FIFTY_WORDS, "meta_info": chat},
        "ollama": {
            "done": True,
            "message": message,
            "prompt_eval_count": count,
            "eval_count": count,
        },
    }[api]
    reader = ReplyReader(SSE if api == "stream" else JSON, "")
    reader.close(body if api == "stream" else json.dumps(body).encode())
    usage = reader.facts.reported()
    assert (usage.prompt_tokens, usage.completion_tokens) == (None, None)
    assert reader.facts.estimated_output() == pytest.approx(50, abs=1)


def test_a_repeated_count():
    zeros = dict.fromkeys(USAGE, 0)
    for again in (USAGE, zeros, dict.fromkeys(USAGE)):
        assert read(SSE, token(), event(usage=USAGE), event(usage=again)).reported() == Usage(7, 9)
        sglang = read(SSE, event(meta_info=USAGE), event(meta_info=again))
        assert sglang.reported() == Usage(7, 9)
    stuck = event(choices=[{"delta": {"content": "one"}}], usage={**USAGE, "completion_tokens": 1})
    facts = read(SSE, stuck * 50)
    assert (facts.reported(), facts.estimated_output()) == (Usage(7, None), 50)


@pytest.mark.parametrize(
    "filler", [[float("nan")] * 20_000, ["x" * 99] * 25_000], ids=["NaN", "huge"]
)
def test_counts_far_from_both_ends(filler):
    choice = {"logprobs": filler, "finish_reason": "length"}
    ollama = {"done_reason": "length", "prompt_eval_count": 7, "eval_count": 9}
    meta = {"id": "a", "finish_reason": {"type": "length"}, "before": filler, **USAGE, "z": filler}
    for body, times in (
        ({"id": "a", "choices": [choice], "usage": USAGE, "prompt_logprobs": filler}, 1),
        ({"id": "a", "response": filler, **ollama, "context": filler}, 1),
        ({"meta_info": meta}, 1),
        ([{"meta_info": meta}] * 2, 2),
    ):
        facts = read(JSON, body)
        assert facts.reported() == Usage(7 * times, 9 * times, finish_reason="length")
        assert facts.response_id == "a"


def test_embeddings_that_count_no_tokens_have_not_counted():
    facts = read(JSON, {"data": [], "usage": {"prompt_tokens": 0, "total_tokens": 0}})
    assert facts.reported() == Usage()


def test_anthropics_cached_tokens_may_come_before_its_fresh_ones():
    first = {"usage": {"input_tokens": None, "cache_read_input_tokens": 990}}
    last = event(type="message_delta", usage={"input_tokens": 10, "output_tokens": 1})
    assert read(SSE, event(type="message_start", message=first), last).usage.prompt_tokens == 1000


@pytest.mark.parametrize(
    "more",
    [
        {"output_tokens_details": {"thinking_tokens": 4}, "cache_read_input_tokens": 5},
        {"completion_tokens_details": {"thinking_tokens": 4}, "prompt_cache_hit_tokens": 5},
        {"thinking_tokens": 4, "cached_tokens": 5},
        {"thinking_tokens": 4, "cached_tokens": 5, "prompt_tokens_details": {}},
        {"reasoning_tokens": 4, "completion_tokens_details": {}, "num_cached_tokens": 5},
        {"output_tokens_details": {"reasoning_tokens": 4}, "input_token_details": CACHED},
        {"reasoning_tokens": 4, "prompt_tokens_details": CACHED, "cache_read_input_tokens": 0},
    ],
)
def test_the_dialects_of_reasoning_and_cached_tokens(more):
    assert read(JSON, {"usage": USAGE | more}).reported() == Usage(7, 9, 4, 5)


@pytest.mark.parametrize("filler", ["", "x" * 2 * MAX_DOCUMENT], ids=["small", "huge"])
@pytest.mark.parametrize(
    "counts",
    [
        {"done": True, "prompt_eval_count": 7, "prompt_eval_cached_count": 5, "eval_count": 9},
        {"tokens_evaluated": 7, "tokens_predicted": 9, "timings": {"cache_n": 5, "prompt_n": 2}},
    ],
    ids=["Ollama", "llama.cpp"],
)
def test_a_servers_own_names_for_its_counts(counts, filler):
    assert read(JSON, {"response": filler, **counts}).reported() == Usage(7, 9, cached_tokens=5)


def test_ollamas_embeddings():
    assert read(JSON, {"embeddings": [[0.5]], "prompt_eval_count": 7}).reported() == Usage(7, 0)


TEXTS = st.none() | st.text(st.sampled_from('ab \n"é語\u2028'), max_size=20)
DELTAS = st.fixed_dictionaries({}, optional=dict.fromkeys(("content", "reasoning"), TEXTS))
ODD_EVENTS = [
    event(choices=[{"delta": {}, "finish_reason": "length"}]),
    event(choices=[{"delta": {"content": "a"}}], usage={"completion_tokens": 9}),
    event(meta_info={}, text="Paris"),
    b"event: error\n" + token(),
    token()[:-2] + b"," + token()[6:],
    token().replace(b",", b",\ndata:", 1),
    b": ping\n\n",
    b"\n",
    b"data: [DONE]\n\n",
]


@given(st.lists(DELTAS.map(lambda fields: delta(**fields)) | st.sampled_from(ODD_EVENTS)))
def test_events_say_the_same_in_a_batch_as_one_by_one(events):
    batched, one_by_one = read(SSE, b"".join((token(), *events))), ReplyReader(SSE, "")
    for each in (token(), *events):
        one_by_one.feed(each)
    for fact in (ReplyFacts.reported, ReplyFacts.estimated_output, attrgetter("ended", "failed")):
        assert fact(batched) == fact(one_by_one.facts)
