"""Each quick way gives what the general one does."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asgi_admission.protocols import fast_decoder
from asgi_admission.protocols.events import Choice, Delta, Event
from asgi_admission.protocols.reply import ReplyReader
from tests.harness import DONE, event, token

TEXTS = st.none() | st.text(st.sampled_from('ab \n"é語\u2028'), max_size=20)
DELTAS = st.fixed_dictionaries({}, optional=dict.fromkeys(("content", "reasoning"), TEXTS))
ODD_EVENTS = [
    event(choices=[{"delta": {}, "finish_reason": "length"}]),
    event(choices=[{"delta": {"tool_calls": [{}]}}]),
    event(choices=[{"delta": {"content": "a"}}], usage={"completion_tokens": 9}),
    event(choices=[{"delta": {"content": "a"}}], error="down"),
    b"event: error\n" + token(),
    token()[:-2] + b"," + token()[6:],
    event(object="text_completion", choices=[{"text": " two words"}]),
    event(choices=[{"text": "a", "delta": {}}]),
    token().replace(b"{", b'{"id": "\x8d", ', 1),
    b": ping\n\n",
    DONE,
]
EVENTS = DELTAS.map(lambda delta: event(choices=[{"delta": delta}]))


def facts(reader):
    found = reader.facts
    return found.reported(), found.estimated_output(), found.ended, found.failed, found.response_id


@given(st.lists(st.one_of(EVENTS, EVENTS, EVENTS, st.sampled_from(ODD_EVENTS)), max_size=12))
def test_a_batch_of_chunks(events):
    batched, one_by_one = (ReplyReader("text/event-stream", "") for _ in range(2))
    for each in (token(), *events):
        batched.feed(each)
        one_by_one.feed(each[:3])
        one_by_one.catch_up()
        one_by_one.feed(each[3:])
        one_by_one.catch_up()
    batched.catch_up()
    assert facts(batched) == facts(one_by_one)


@pytest.mark.parametrize(
    ("general", "anchor"), [(Event, b'"choices"'), (Choice, b'"delta"'), (Delta, b'"content"')]
)
def test_no_field_that_the_general_reader_knows_passes_the_quick_one_unread(general, anchor):
    usual = event(choices=[{"delta": {"content": "a"}}])
    assert fast_decoder.tokens_of_chunks(usual) == 1
    for name in general.__struct_fields__:
        odd = usual.replace(anchor, b'"%b": ["\xff"], %b' % (name.encode(), anchor))
        assert fast_decoder.tokens_of_chunks(odd) is None, name


def test_usual_chunks_do_take_the_quick_way():
    assert fast_decoder.tokens_of_chunks(token("one") + token(" two three") + token("\n")) == 4


@pytest.mark.parametrize(
    ("changes", "is_usual"),
    [
        ({}, True),
        ({"usage": {"prompt_tokens_details": {"cached_tokens": 2}, "reasoning_tokens": 1}}, True),
        ({"usage": {"completion_tokens_details": {"reasoning_tokens": 0}}}, True),
        ({"usage": {"completion_tokens": -1}}, False),
        ({"choices": [{"finish_reason": "error"}]}, False),
        ({"error": {"type": "Down"}}, False),
        ({"object": "error"}, False),
    ],
)
def test_a_plain_reply(changes, is_usual):
    usage = {"prompt_tokens": 5, "completion_tokens": 3, **changes.get("usage", {})}
    choices = [{"message": {"content": "Hi"}, "finish_reason": "stop"}]
    body = json.dumps({"id": "c" * 300, "choices": choices, **changes, "usage": usage}).encode()
    whole, in_pieces = (ReplyReader("application/json", "") for _ in range(2))
    whole.close(body)
    in_pieces.feed(body)
    in_pieces.close()
    assert facts(whole) == facts(in_pieces)
    assert (fast_decoder.usage_of_reply(body) is not None) == is_usual
