"""The hashes of a prompt, by which the mirror knows a conversation's next turn."""

import gzip
import json

import pytest

from asgi_admission.gate.ticket import PIECE_BYTES
from asgi_admission.protocols.prompt import read_prompt

SCHEMA = {"type": "object", "properties": {"path": {"description": "語 " * 200}}}
MARKER = {"cache_control": {"type": "ephemeral"}}


def result(step):
    return f'{step}: say "語" 😀\n' * 60


def chat(steps):
    messages = [{"role": "system", "content": "Be brief. " * 99}]
    for step in range(steps):
        function = {"name": "read", "arguments": json.dumps({"path": step})}
        call = {"id": "c", "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": result(step)},
        ]
    tool = {"type": "function", "function": {"name": "read", "parameters": SCHEMA}}
    return {"messages": messages, "tools": [tool]}


def anthropic(steps, signature="S", billing="1"):
    messages = []
    for step in range(steps):
        thinking = {"type": "thinking", "thinking": "Hm", "signature": signature}
        hidden = {"type": "redacted_thinking", "data": signature}
        use = {"type": "tool_use", "id": "c", "name": "read", "input": {"path": step}}
        block = {"type": "tool_result", "tool_use_id": "c", "content": result(step)}
        messages += [
            {"role": "assistant", "content": [thinking, use] if step else [hidden]},
            {"role": "user", "content": [block | (MARKER if step == steps - 1 else {})]},
        ]
    texts = (f"x-anthropic-billing-header: cch={billing}", "Be brief. " * 99)
    tool = {"name": "read", "input_schema": SCHEMA} | (MARKER if steps % 2 else {})
    system = [{"type": "text", "text": text} for text in texts]
    return {"messages": messages, "system": system, "tools": [tool]}


def responses(steps, signature="S"):
    items = []
    for step in range(steps):
        summary = [{"type": "summary_text", "text": "Hm"}]
        items += [
            {"type": "reasoning", "summary": summary, "encrypted_content": signature},
            {"type": "function_call", "call_id": "c", "name": "read", "arguments": f"{step}"},
            {"type": "function_call_output", "call_id": "c", "output": result(step)},
        ]
    text = {"format": {"type": "json_schema", "schema": {"title": f"{steps}" * 999}}}
    return {"input": items, "instructions": "Be brief. " * 99, "text": text}


def ollama(steps):
    call = {"function": {"name": "read", "arguments": {"path": "a"}}}
    step = {"role": "assistant", "thinking": "Hm", "tool_calls": [call], "images": ["AAAA"]}
    return {"messages": [step | {"content": result(number)} for number in range(steps)]}


def transcript(steps):
    return "".join(map(result, range(steps)))


APIS = {
    "/v1/chat/completions": chat,
    "/v1/messages": anthropic,
    "/v1/responses": responses,
    "/api/chat": ollama,
    "/api/generate": lambda steps: {"prompt": transcript(steps), "system": "Be brief."},
    "/v1/completions": lambda steps: {"prompt": [transcript(steps)]},
    "/completion": lambda steps: {"prompt": list(range(300 * steps))},
    "/generate": lambda steps: {"text": transcript(steps)},
    "/inference/v1/generate": lambda steps: {"token_ids": [list(range(300 * steps))]},
}
each_api = pytest.mark.parametrize("path", APIS)


def read(body, path="/v1/chat/completions", **style):
    return read_prompt(json.dumps(body, **style).encode(), path, hashes=True)


def pieces(body, path="/v1/chat/completions", **style):
    return list(read(body, path, **style).pieces)


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


def in_reverse(value):
    """But for a schema, which templates print in the order of its keys."""
    if isinstance(value, dict) and value is not SCHEMA:
        return {key: in_reverse(value[key]) for key in reversed(value)}
    return list(map(in_reverse, value)) if isinstance(value, list) else value


@each_api
def test_each_turn_begins_as_the_last_did_at_any_everyday_size(path):
    before = []
    for steps in (2, 3, 9, 60, 400, 1500):
        turn = pieces(APIS[path](steps), path)
        assert len(turn) > len(before)
        assert turn[: len(before)] == before
        before = turn


@each_api
def test_the_pieces_cover_what_the_size_counts(path):
    prompt = read(APIS[path](40), path)
    size = prompt.size
    text = 4 * (size.text + size.non_ascii + size.media)
    ids = len(",".join(map(str, range(size.token_ids))))
    assert len(prompt.pieces) * PIECE_BYTES == pytest.approx(text + ids, rel=0.1)
    assert read_prompt(json.dumps(APIS[path](40)).encode(), path).pieces == ()


@each_api
def test_how_the_json_is_written_and_sampled_changes_nothing(path):
    body = APIS[path](5)
    usual = pieces(body, path)
    assert pieces(body, path, indent=2, ensure_ascii=False) == usual
    assert pieces(body | {"temperature": 1, "n": 2, "cache_salt": None}, path) == usual
    packed = gzip.compress(json.dumps(body).encode())
    assert list(read_prompt(packed, path, "gzip", hashes=True).pieces) == usual
    assert pieces(in_reverse(body), path) == usual


def test_what_does_not_reach_the_model_changes_nothing():
    assert read(anthropic(3, "T" * 9000, billing="22")) == read(anthropic(3))
    assert read(responses(3, "T" * 9000)) == read(responses(3))
    assert read(said([{"type": "text", "text": result(1), **MARKER}])) == read(said(result(1)))


@pytest.mark.parametrize(
    ("api", "old", "new"),
    [
        (chat, '"system"', '"assist"'),
        (chat, '"object"', '"string"'),
        (chat, '\\"path\\": 1', '\\"path\\": 7'),
        (chat, '"Hm"', '"Ha"'),
        (anthropic, '"path": 1', '"path": 7'),
        (anthropic, '"Hm"', '"Ha"'),
        (anthropic, "brief", "quick"),
        (responses, '"arguments": "1"', '"arguments": "7"'),
        (responses, '"Hm"', '"Ha"'),
        (ollama, "AAAA", "BBBB"),
    ],
)
def test_what_does_reach_it_changes_all_later_pieces(api, old, new):
    body = json.dumps(api(9))
    assert old in body
    assert set(pieces(json.loads(body.replace(old, new)))[-5:]).isdisjoint(pieces(api(9)))


@pytest.mark.parametrize(
    "name", ["model", "lora", "lora_path", "cache_salt", "extra_key", "previous_response_id"]
)
@pytest.mark.parametrize("length", [1, 9000])
def test_prompts_that_a_cache_keeps_apart_share_no_piece(name, length):
    one, other = (pieces(chat(3) | {name: "a" * length + end}) for end in "12")
    assert one
    assert set(one).isdisjoint(other + pieces(chat(3)))


@pytest.mark.parametrize(
    "block",
    [
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"type": "image", "source": {"type": "base64", "data": data}},
        lambda data: {"type": "input_image", "image_url": f"https://example.com/{data}"},
    ],
)
def test_an_image_takes_the_pieces_of_its_tokens_whatever_its_bytes(block):
    small, large = (pieces(said([block(data)])) for data in ("Ab", "Ab" * 500_000))
    assert len(small) == len(large) == 4000 // PIECE_BYTES
    assert set(small).isdisjoint(large)


def test_half_an_emoji_in_a_later_turn_leaves_the_earlier_pieces():
    body = chat(5)
    body["messages"][1]["tool_calls"][0]["function"]["arguments"] = json.dumps({"say": "😀"})
    before = pieces(body)
    body["messages"].append({"role": "tool", "content": "cut \ud83d and \\\ude00"})
    assert pieces(body)[: len(before)] == before


@pytest.mark.parametrize(
    "message",
    [
        {"tool_calls": [{"type": "custom", "custom": {"name": "sh", "input": result(7)}}]},
        {"tool_calls": [{"function": {"name": None, "arguments": {"text": result(7)}}}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": result(7)}]}]},
        {"content": "f({ a }) { b }" * 20_000},
        {"content": [{"type": "image_url", "image_url": {"url": "AbCd" * 2_000_000}}]},
    ],
    ids=["custom call", "nameless call", "thinking in parts", "braces", "8 MB of image"],
)
def test_a_rarer_turn_adds_to_the_earlier_pieces(message):
    body = chat(5)
    before = pieces(body)
    body["messages"].append({"role": "assistant", **message})
    after = pieces(body)
    assert (after[: len(before)], len(after) > len(before) + 1) == (before, True)


def test_an_input_that_was_a_string_comes_back_as_a_message():
    first, second = {"input": result(1)}, {"input": said(result(1))["messages"]}
    assert pieces(first, "/v1/responses") == pieces(second, "/v1/responses") != []


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [result(1), result(2)]}),
        ("/v1/completions", {"prompt": [[1] * 999] * 2}),
        ("/v1/completions", {"prompt": "a", "prompt_embeds": [[0.5] * 999]}),
        ("/v1/chat/completions/batch", {"messages": [chat(2)["messages"]] * 2}),
        ("/v1/embeddings", {"input": result(1)}),
        ("/invocations", {"input": result(1)}),
        ("/v1/chat/completions", said("word " * 1_000_000)),
    ],
    ids=range(7),
)
def test_batches_embeddings_and_huge_bodies_have_a_size_but_no_pieces(path, body):
    prompt = read(body, path)
    assert (len(prompt.pieces), prompt.size.prompts > 0) == (0, True)


@pytest.mark.parametrize(("steps", "length"), [(200, 300), (200, 9000), (900, 6000), (9000, 500)])
@pytest.mark.parametrize("api", [anthropic, responses])
def test_a_signature_is_not_prompt_at_any_size(api, steps, length):
    signed, unsigned = (read(api(steps, "SigN" * (n // 4))).size for n in (length, 0))
    assert signed.text + signed.media == pytest.approx(unsigned.text, rel=0.1)


@pytest.mark.parametrize(("given", "kept"), [("r_1", "r_1"), ("r" * 999, "r" * 200), (7, None)])
def test_the_response_that_a_request_continues(given, kept):
    body = json.dumps({"input": "word", "previous_response_id": given}).encode()
    prompt = read_prompt(body, "/v1/responses")
    assert (prompt.previous_response_id, prompt.size.text) == (kept, 1)
