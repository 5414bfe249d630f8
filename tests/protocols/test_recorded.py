"""Responses recorded from real servers, with their chunk boundaries."""

import gzip
import json
import re
from pathlib import Path

import pytest

from asgi_admission import AdmissionMiddleware
from asgi_admission.protocols.reply import ReplyReader
from tests.harness import Call, chunk, start

FOLDER = Path(__file__).parent / "recorded"
_ = None
# Prompt, completion, reasoning and cached tokens, and the finish reason.
EXACT = {
    "llamacpp_chat": (94, 3, _, 0, "length"),
    "llamacpp_chat_stream": (94, 3, _, 93, "length"),
    "llamacpp_chat_stream_n2": (94, 6, _, 93, "length"),
    "llamacpp_chat_stream_usage": (94, 3, _, 93, "length"),
    "llamacpp_completion_batch": (40, 6, _, 30, "length"),
    "llamacpp_completion_stream": (31, 3, _, 30, "length"),
    "llamacpp_messages_stream": (94, 3, _, 93, "length"),
    "ollama_chat": (44, 3, _, _, "length"),
    "ollama_generate_stream": (17, 3, _, _, "length"),
    "sglang_chat": (37, 8, 0, _, "stop"),
    "sglang_chat_reasoning_stream": (37, 8, 8, _, "stop"),
    "sglang_chat_stream_aborted": (37, 4, 4, _, "abort"),
    "sglang_chat_stream_n2": (37, 6, 0, _, "length"),
    "sglang_chat_stream_usage": (37, 8, 0, _, "stop"),
    "sglang_completions": (5, 5, 0, _, "length"),
    "sglang_generate": (5, 5, 0, 2, "length"),
    "sglang_generate_batch": (3, 10, 0, 0, "length"),
    "sglang_generate_stream": (5, 5, 0, 4, "length"),
    "sglang_messages": (37, 8, _, _, "stop"),
    "sglang_messages_stream": (37, 8, _, _, "stop"),
    "sglang_responses": (34, 6, 0, 24, "length"),
    "transformers_chat": (37, 8, _, _, "stop"),
    "transformers_chat_stream": (37, 8, _, _, "stop"),
    "vllm_chat_nonstream": (37, 8, _, _, "stop"),
    "vllm_chat_nonstream_tool_required": (34, 70, _, _, "length"),
    "vllm_chat_stream_continuous_usage": (37, 8, _, _, "stop"),
    "vllm_chat_stream_finish_length": (36, 6, _, _, "length"),
    "vllm_chat_stream_finish_stop": (37, 8, _, _, "stop"),
    "vllm_chat_stream_include_usage": (37, 8, _, _, "stop"),
    "vllm_chat_stream_merged_slow_consumer": (36, 24, _, _, "length"),
    "vllm_chat_stream_multibyte": (37, 12, _, _, "stop"),
    "vllm_chat_stream_tool_auto": (34, 42, _, _, "tool_calls"),
    "vllm_chat_stream_tool_required": (34, 70, _, _, "length"),
    "vllm_completions_stream_include_usage": (4, 6, _, _, "length"),
    "vllm_messages_nonstream": (37, 8, _, _, "stop"),
    "vllm_messages_stream": (37, 8, _, _, "stop"),
    "vllm_responses_nonstream": (37, 8, 0, 0, "stop"),
    "vllm_responses_stream": (37, 8, 0, 0, "stop"),
    "vllm_responses_stream_length": (37, 3, 0, 0, "length"),
    "vllm_v033_chat_nonstream_reasoning": (38, 14, 0, 0, "length"),
    "vllm_v033_chat_stream_include_usage": (37, 8, _, _, "stop"),
    "vllm_v033_chat_stream_reasoning": (38, 14, 0, 0, "length"),
    "vllm_v033_chat_stream_reasoning_length": (38, 6, 0, 0, "length"),
    "vllm_v033_responses_stream_reasoning": (38, 2, 0, 0, "stop"),
}
# Completion tokens and the finish reason.
ESTIMATED = {
    "llamacpp_chat_n2": (2, "length"),  # its `usage` is that of the first choice alone
    "sglang_chat_stream": (7, "stop"),
    "sglang_completions_stream": (5, "length"),
    "sglang_ollama_chat_stream": (3, "stop"),
    "vllm_chat_stream_no_usage": (7, "stop"),
    "vllm_completions_stream": (6, "length"),
    "vllm_responses_background": (_, _),
    "vllm_v033_chat_stream_no_usage": (7, "stop"),
    "vllm_v033_chat_stream_reasoning_no_usage": (13, "length"),
    "vllm_v033_chat_stream_return_token_ids": (2, "stop"),
}
# The reason and the error's type.
FAILED = {
    "llamacpp_error_too_long": ("http_error", "exceed_context_size_error"),
    "sglang_error_chat_stream_too_long": ("http_error", "BadRequestError"),
    "sglang_error_chat_too_long": ("http_error", "BadRequestError"),
    "sglang_error_chat_validation": ("http_error", "Bad Request"),
    "sglang_error_generate": ("http_error", _),
    "sglang_error_queue_full_chat": ("http_error", "503"),
    "sglang_error_queue_full_chat_stream": ("stream_error", "SERVICE_UNAVAILABLE"),
    "sglang_error_queue_full_generate_stream": ("stream_error", "abort"),
    "transformers_error": ("http_error", _),
    "vllm_error_400_context_length": ("http_error", "BadRequestError"),
    "vllm_error_400_messages": ("http_error", "BadRequestError"),
    "vllm_error_400_stream_options_without_stream": ("http_error", "BadRequestError"),
    "vllm_error_400_validation": ("http_error", "Bad Request"),
    "vllm_error_401": ("http_error", _),
    "vllm_v033_chat_stream_inband_503": ("stream_error", "Service Unavailable"),
    "vllm_v033_error_503_messages": ("http_error", "overloaded_error"),
    "vllm_v033_error_503_queue_full": ("http_error", "Service Unavailable"),
}
COUNTS = ("prompt_tokens", "completion_tokens", "reasoning_tokens", "cached_tokens")
VARIANTS = {
    "as recorded": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no space": lambda text: re.sub(r"^(data|event): ", r"\1:", text, flags=re.MULTILINE),
    "comments": lambda text: re.sub(r"^data:", ": ping\ndata:", text, flags=re.MULTILINE),
    "CJK and U+2028": lambda text: text.replace("Paris", "巴\u2028").replace('{"', '{"語\x85":1,"'),
}
each_recording = pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.iterdir()))


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


@each_recording
@pytest.mark.anyio
async def test_it_is_logged_right_and_passes_unchanged(log, name):
    recording = load(name)
    text = "".join(recording["chunks"])
    forms = [([piece.encode() for piece in recording["chunks"]], [])]
    forms += [([variant(text).encode()], []) for variant in VARIANTS.values()]
    forms += [([gzip.compress(text.encode())], [("content-encoding", "gzip")])]

    async def replay(scope, receive, send):
        pieces, more_headers = forms[int(dict(scope["headers"])[b"x-request-id"])]
        headers = [("content-type", dict(recording["headers"])["content-type"]), *more_headers]
        await send(start(recording["status"], [(k.encode(), v.encode()) for k, v in headers]))
        for piece in pieces:
            await send(chunk(piece))
        await send(chunk(more=False))

    app = AdmissionMiddleware(replay)
    for number, (pieces, _) in enumerate(forms):
        call = await Call(app, str(number), recording["path"], recording["request"])
        assert [message["body"] for message in call.sent[1:-1]] == pieces
        line = log.only(request_id=str(number))
        assert (line["status"], line["bytes_sent"]) == (recording["status"], len(call.body))
        assert line["tokens_exact"] == (name in EXACT)
        if name in FAILED:
            assert (line["outcome"], line["reason"], line["error_type"]) == (
                "failed",
                *FAILED[name],
            )
            assert (line["prompt_tokens"], line["ttft_ms"]) == (None, None)
            continue
        assert (line["outcome"], line["reason"], line["error_type"]) == ("completed", None, None)
        assert (line["ttft_ms"] is not None) == ("_stream" in name) == line["stream"]
        if name in EXACT:
            assert (*(line[count] for count in COUNTS), line["finish_reason"]) == EXACT[name]
        else:
            assert (line["completion_tokens"], line["finish_reason"]) == ESTIMATED[name]


@each_recording
def test_it_may_be_cut_at_any_byte(name):
    recording = load(name)
    content_type, text = dict(recording["headers"])["content-type"], "".join(recording["chunks"])

    def facts(pieces, encoding=""):
        reader = ReplyReader(content_type, encoding)
        for piece in pieces:
            reader.feed(piece)
        reader.close()
        read = reader.facts
        return read.reported(), read.estimated_output(), read.ended, read.failed, read.error_type

    def bytewise(body):
        return [body[i : i + 1] for i in range(len(body))]

    whole = facts([text.encode()])
    assert whole[2] == ("stream" in content_type or "ndjson" in content_type), "its end marker"
    for variant in VARIANTS.values():
        assert facts(bytewise(variant(text).encode())) == whole
    assert facts(bytewise(gzip.compress(text.encode())), "gzip") == whole


@each_recording
def test_cut_short_at_any_byte_it_claims_no_more_than_it_has_seen(name):
    recording = load(name)
    reader = ReplyReader(dict(recording["headers"])["content-type"], "")
    for byte in "".join(recording["chunks"]).encode():
        reader.feed(bytes([byte]))
        reported = reader.facts.reported()
        if name in EXACT:
            assert reported.prompt_tokens in (None, EXACT[name][0])
            assert (reported.completion_tokens or 0) <= EXACT[name][1]
        assert name in FAILED or not reader.facts.failed


@pytest.mark.parametrize("name", sorted({*EXACT, *ESTIMATED}))
def test_the_replys_own_id_is_read(name):
    recording = load(name)
    *chunks, last = (piece.encode() for piece in recording["chunks"])
    reader = ReplyReader(dict(recording["headers"])["content-type"], "")
    for piece in chunks:
        reader.feed(piece)
    reader.close(last)
    first_id = re.search(r'"id": ?"([^"]+)"', "".join(recording["chunks"]))
    assert reader.facts.response_id == (first_id and first_id[1])
