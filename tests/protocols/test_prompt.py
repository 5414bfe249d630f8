import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asgi_admission.protocols.prompt import read_prompt

IMAGE = "A" * 2_000_000


def size(**body):
    return read_prompt(json.dumps(body).encode(), "/").size


def message(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    "cap",
    [
        {"max_tokens": 16},
        {"max_tokens": "16"},
        {"max_tokens": 16.0},
        {"max_completion_tokens": 16, "max_tokens": None},
        {"max_completion_tokens": 1, "max_tokens": 16},
        {"max_output_tokens": 16},
        {"sampling_params": {"max_new_tokens": 16}},
        {"sampling_params": [{"max_new_tokens": 1}, {"max_new_tokens": 16}]},
        {"parameters": {"max_new_tokens": 16}},
        {"options": {"num_predict": 16}},
        {"max_tokens": 16, "options": {"max_tokens": 1}},
    ],
)
def test_every_spelling_of_the_cap(cap):
    assert size(prompt="x", **cap).max_tokens == 16


@pytest.mark.parametrize("cap", [None, 0, -1, True, 10**30, 10**400, "nan", "inf", [], {}])
def test_a_senseless_cap_is_no_cap(cap):
    assert size(prompt="x", max_tokens=cap) == size(prompt="x")


def test_text_in_any_script_whether_escaped_or_not():
    assert size(prompt="word" * 100).text == 100
    body = {"prompt": "日本語です" * 20}
    raw = read_prompt(json.dumps(body, ensure_ascii=False).encode("utf-8-sig"), "/").size
    assert raw == size(**body)
    assert 80 < raw.text + raw.non_ascii < 120


@pytest.mark.parametrize(
    "body",
    [
        {"messages": message([{"type": "image_url", "image_url": {"url": IMAGE}}])},
        {"messages": message([{"image_url": {"url": "data:image/png;base64," + IMAGE}}])},
        {"messages": message([{"type": "image", "source": {"type": "base64", "data": IMAGE}}])},
        {"input": message([{"type": "input_image", "image_url": IMAGE}])},
        {"messages": [{"role": "user", "content": "", "images": [IMAGE]}]},
        {"text": "", "image_data": IMAGE},
    ],
    ids=range(6),
)
def test_an_image_counts_as_an_image(body):
    assert (size(**body).media, size(**body).text < 5) == (1000, True)


def test_token_ids_batches_choices_and_tools():
    assert (size(prompt=[1, 2, 3]).token_ids, size(prompt=[1, 2, 3]).prompts) == (3, 1)
    assert size(input_ids=[7] * 200_000).token_ids == 200_000
    batch = size(prompt=[[1, 2], [3]], n=3)
    assert (batch.token_ids, batch.prompts, batch.choices) == (3, 2, 6)
    assert size(input=["a", "b"]).prompts == 2
    assert size(messages=message("a") * 2).prompts == 1
    assert size(prompt="", tools=[{"description": "word" * 100}]).text > 100
    assert (size(prompt="", n=-5).choices, size(prompt="", n=10**9).choices) == (1, 10_000)


def test_ollama_streams_unless_told_not_to():
    assert read_prompt(b"{}", "/api/chat").stream
    assert not read_prompt(b'{"stream": false}', "/api/chat").stream
    assert read_prompt(b"{}", "/v1/completions").stream is False
    assert read_prompt(b"?", "/v1/completions").stream is None


KEYS = st.sampled_from(
    [
        "messages",
        "prompt",
        "input",
        "n",
        "max_tokens",
        "type",
        "images",
        "options",
        "stream",
        "model",
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=10,
)


@given(st.dictionaries(KEYS, JSON))
def test_any_json_gives_a_sane_size(body):
    read = size(**body)
    assert min(read.text, read.non_ascii, read.media, read.token_ids, read.choices - 1) >= 0
    assert read.max_tokens is None or read.max_tokens > 0


def test_half_an_emoji_spoils_nothing():
    assert size(prompt="cut \ud83d", max_tokens=5).max_tokens == 5


def test_less_common_shapes():
    assert size(text="x", sampling_params={"ignore_eos": True}).runs_to_cap
    assert size(query="", items=["word" * 100]).text == 100
    assert size(prompt=["a"] * 60_000).choices == size(prompt=["a"] * 40_000).choices
