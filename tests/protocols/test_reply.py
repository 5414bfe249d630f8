"""Shapes and sizes that the recordings do not have."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asgi_admission.protocols.events import Delta, Event
from asgi_admission.protocols.framing import MAX_DOCUMENT, Lines, ServerSentEvents, WholeBody
from asgi_admission.protocols.reply import ReplyReader
from asgi_admission.protocols.tokens import Usage
from tests.harness import event, token

SSE, JSON, NDJSON = "text/event-stream", "application/json", "application/x-ndjson"
USAGE = {"prompt_tokens": 7, "completion_tokens": 9}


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
        (JSON, {"text": "hi", "error": None, "done": True}),
        (JSON, [{"error": "an item's", "usage": USAGE}]),
        (JSON, b"[" * 100_000),
        (JSON, b'{"usage":{"a":' + b"[" * 100_000),
        (NDJSON, b"\xff\xfe\n"),
    ],
    ids=range(7),
)
def test_any_other_body_has_no_facts(content_type, body):
    facts = read(content_type, body)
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
        (Lines, b"x"),
        (ServerSentEvents, b"data:"),
        (ServerSentEvents, b"data:\n"),
    ],
)
def test_a_document_never_grows_past_the_limit(framer, piece):
    framer, piece = framer(), piece.replace(b"\n", b"x" * 1000 + b"\n") * 2000
    for _ in range(4 * MAX_DOCUMENT // len(piece)):
        assert list(framer.feed(piece)) == []
    (document,) = framer.close()
    assert not document.whole
    assert len(document.data) <= MAX_DOCUMENT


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
